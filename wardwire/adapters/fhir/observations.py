"""Observation and DiagnosticReport."""

import math

from msgspec.structs import replace

from wardwire.adapters.fhir import views
from wardwire.adapters.fhir.scope import Scope
from wardwire.timeline.facts import Details, Fact
from wardwire.timeline.numbers import read_number
from wardwire.timeline.reading import Chart, Refusal

_STATUSES = {
    "registered": "pending",
    "partial": "preliminary",
    "preliminary": "preliminary",
    "final": "final",
    "amended": "corrected",
    "appended": "corrected",
    "corrected": "corrected",
    "cancelled": "cancelled",
    "entered-in-error": "withdrawn",
    "unknown": "unknown",
    "": "unknown",
}


def read_observation(scope: Scope, observation: views.Observation) -> Chart:
    """One fact for its own value and one for each component. A panel with no value of its own is only its parts."""
    status = _STATUSES.get(observation.status.strip().lower())
    if status is None:
        raise Refusal("table", "is not an observation status", scope.at("status"))
    patient = scope.patient(observation.subject)
    period = observation.effective_period
    effective = observation.effective_date_time or observation.effective_instant or period.start or period.end
    issued = scope.time(observation.issued, "issued")
    began, ended = scope.time(effective, "effective"), scope.time(period.end, "effectivePeriod.end")
    if began is None and issued:
        began = issued._replace(flags=("time_of_message",))
    details: Details = {}
    for request in observation.based_on:
        if target := scope.target(request, "ServiceRequest"):
            details["request"] = target.id
        if request.identifier and request.identifier.value:
            details["filler" if request.identifier.type.has("FILL") else "placer"] = request.identifier.value
    base = Fact("observation", scope.key, status=status, details=details)
    if isinstance(observation.specimen, views.Reference):
        base.references = scope.referent("specimen", observation.specimen, "Specimen")
    if issued:
        base.revised_at = issued.at
    scope.date(base, observation, began, ended=ended, recorded=issued)
    base.opened_at = None  # a value is not known in part

    facts = []
    own = _valued(scope, base, observation, "")
    if not observation.component or own.value is not None or own.text:
        facts.append(own)
    for number, component in enumerate(observation.component):
        facts.append(_valued(scope, base, component, f"component[{number}]."))
    return Chart(patient, facts)


def read_report(scope: Scope, report: views.DiagnosticReport) -> Chart | None:
    """A report's results are Observations of their own. Only its conclusion is a further fact."""
    if not report.conclusion and _STATUSES.get(report.status) not in ("withdrawn", "cancelled"):
        scope.reading.skipped["DiagnosticReport: has no conclusion; its results are read as Observations"] += 1
        return None
    return read_observation(scope, replace(report, value_string=report.conclusion))


def _valued(scope: Scope, base: Fact, holder: views.Component, part: str) -> Fact:
    fact = replace(base, part=part.rstrip("."))
    units: tuple[str | None, ...] = ()
    if quantity := holder.value_quantity:
        if quantity.comparator not in (None, "<", "<=", ">", ">="):
            raise Refusal("table", "is not one of < <= >= >", scope.at(f"{part}valueQuantity.comparator"))
        if quantity.value is not None and not math.isfinite(quantity.value):
            raise Refusal("datatype", "is not a finite number", scope.at(f"{part}valueQuantity.value"))
        fact.value, fact.comparator, units = quantity.value, quantity.comparator, (quantity.code, quantity.unit)
    elif holder.value_integer is not None and abs(holder.value_integer) < 2**53:
        fact.value = float(holder.value_integer)
    elif holder.value_string is not None:
        fact.text = holder.value_string.strip() or None
        if number := read_number(holder.value_string, decimal_comma=scope.source.decimal_comma):
            fact.value, fact.comparator, units = number.value, number.comparator, (number.unit,)
    elif coded := holder.value_codeable_concept:
        fact.text = coded.label
        if code := next((coding.code for coding in coded.coding if coding.code), None):
            fact.details = fact.details | {"value_code": code}
    else:
        fact.text = _as_text(holder)
    if fact.comparator is None and not fact.text:
        off_scale = (it.code for concept in holder.interpretation for it in concept.coding if it.code in ("<", ">"))
        fact.comparator = next(off_scale, None)
    if absent := holder.data_absent_reason:
        fact.details = fact.details | {"absent": absent.label}
    fact.term = scope.term("observation", holder.code, *units)
    if not fact.term.codings and fact.status not in ("withdrawn", "cancelled"):
        raise Refusal("missing", "a result needs a code", scope.at(f"{part}code"))
    return fact


def _as_text(holder: views.Component) -> str | None:
    def shown(quantity: views.Quantity) -> str:
        return "" if quantity.value is None else f"{quantity.comparator or ''}{quantity.value:.15g}"

    if holder.value_boolean is not None:
        return "true" if holder.value_boolean else "false"
    if span := holder.value_range:
        return f"{shown(span.low)}-{shown(span.high)} {span.high.unit or span.low.unit or ''}".strip()
    if ratio := holder.value_ratio:
        return f"{shown(ratio.numerator)}:{shown(ratio.denominator)}"
    if period := holder.value_period:
        return f"{period.start or ''}/{period.end or ''}"
    if holder.value_sampled_data:
        return "(sampled data, kept in the journal)"
    return holder.value_date_time or holder.value_time
