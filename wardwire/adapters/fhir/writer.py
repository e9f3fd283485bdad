"""Decisions as FHIR R4 resources: a RiskAssessment or an Observation, or for a dilution a ServiceRequest."""

from typing import Any, TypeAlias
from urllib.parse import quote

from wardwire.adapters.outbound import Letterhead, narrative
from wardwire.adapters.sources import ORIGIN_SYSTEM
from wardwire.timeline.facts import RESOURCE_KEY, UCUM, Coding
from wardwire.timeline.identity import Person
from wardwire.timeline.instants import iso
from wardwire.timeline.results import Decision, Dilution, Rerun, Risk, Withdrawn
from wardwire.timeline.systems import system_uri

Json: TypeAlias = dict[str, Any]

DECISION_SYSTEM = "urn:wardwire:decision"
UNKNOWN_AUTHORITY = "urn:wardwire:authority:"
_MODELS, _EXTENSIONS = "urn:wardwire:model", "urn:wardwire:extension:"
_HL7 = "http://terminology.hl7.org/CodeSystem/"
_IDENTIFIER_TYPES = f"{_HL7}v2-0203"
TEST_LABEL = {"system": f"{_HL7}v3-ActReason", "code": "HTEST"}
_SENSITIVE = [{"system": f"{_HL7}v3-Confidentiality", "code": "R"}, {"system": f"{_HL7}v3-ActCode", "code": "PSY"}]
_SURVEY = Coding(f"{_HL7}observation-category", "survey", "Survey")
_NOT_PERFORMED = Coding(f"{_HL7}data-absent-reason", "not-performed", "Not Performed")


def write_resource(decision: Decision, letterhead: Letterhead) -> Json:
    if decision.is_instruction:
        return _resource("ServiceRequest", decision, letterhead) | _service_request(decision)
    return (
        _resource("RiskAssessment", decision, letterhead)
        | _assessed(decision, letterhead)
        | _risk_assessment(decision, letterhead)
    )


def write_observation(decision: Decision, letterhead: Letterhead, code: str = "") -> Json:
    """For an EHR that has no RiskAssessment. `code` is the site's own for the row, as SYSTEM|CODE or CODE."""
    result, (system, _, local) = decision.result, code.rpartition("|")
    row = Coding(_MODELS, decision.model, f"{decision.outcome.display}: risk")
    resource = _resource("Observation", decision, letterhead) | _assessed(decision, letterhead)
    # Not the outcome's code, which on an Observation would say that the patient has it.
    resource |= {
        "code": codeable(Coding(system_uri(system), local), row),
        "effectiveDateTime": iso(decision.decided_at),
    }
    resource |= {"category": [codeable(_SURVEY)], "note": [{"text": narrative(decision)}]}
    if not isinstance(result, Risk):
        return resource | {"dataAbsentReason": codeable(_NOT_PERFORMED)}
    if not result.is_calibrated:
        return resource | {"valueCodeableConcept": _band(result)}
    arms = zip(result.effect.treatments, result.effect.risks, strict=True) if result.effect else ()
    parts = [
        {"code": {"text": f"Risk if {name} is given first"}, "valueQuantity": _quantity(risk)} for name, risk in arms
    ]
    return resource | {"valueQuantity": _quantity(result.probability)} | ({"component": parts} if parts else {})


def _resource(kind: str, decision: Decision, letterhead: Letterhead) -> Json:
    meta: Json = {"tag": [{"system": ORIGIN_SYSTEM, "code": "wardwire"}]}
    if decision.is_alert and not decision.is_instruction:
        meta["tag"].append({"system": "urn:wardwire:alert", "code": "alert"})
    if labels := [TEST_LABEL] * letterhead.is_test + _SENSITIVE * decision.is_sensitive:
        meta["security"] = labels
    return {
        "resourceType": kind,
        "id": decision.id,
        "meta": meta,
        "identifier": [{"system": DECISION_SYSTEM, "value": decision.id}],
        "subject": _subject(decision.person, letterhead),
    }


def _assessed(decision: Decision, letterhead: Letterhead) -> Json:
    method = codeable(Coding(_MODELS, decision.model, f"Wardwire {decision.model}, bundle {decision.bundle}"))
    if decision.bundle:
        method["coding"][0]["version"] = decision.bundle
    status = "entered-in-error" if isinstance(decision.result, Withdrawn) else "amended" if decision.amends else "final"
    found, anchor = {"status": status, "method": method}, decision.anchor
    if anchor.encounter:
        is_theirs = _reference(anchor.key, letterhead)
        found["encounter"] = (
            {"reference": f"Encounter/{anchor.encounter}"}
            if is_theirs
            else {"type": "Encounter", "identifier": typed_identifier("VN", anchor.encounter)}
        )
    return found


def _reference(key: str, letterhead: Letterhead) -> Json:
    """Only to a resource that came from the destination itself."""
    source, _, path = key.removeprefix(RESOURCE_KEY).partition("|")
    return (
        {"reference": path} if key.startswith(RESOURCE_KEY) and source == letterhead.source and "#" not in path else {}
    )


def _subject(person: Person, letterhead: Letterhead) -> Json:
    subject: Json = {"type": "Patient"}
    # Another server's Patient/7 is somebody else.
    for identifier in person.identifiers:
        if identifier.alias.is_resource and identifier.alias.source == letterhead.source:
            subject["reference"] = f"Patient/{identifier.alias.value}"
            break
    named = [
        {
            "system": letterhead.systems.get(it.authority) or _uri("authority", it.source or it.authority),
            "value": it.value,
        }
        for it in (identifier.alias for identifier in person.identifiers if identifier.identifies)
        if it not in person.retired and not (it.is_resource and "reference" in subject)
    ]
    # By preference one that a server can be searched for.
    if named or "reference" not in subject:
        fallback = {
            "system": _uri("authority", person.name.source or person.name.authority),
            "value": person.name.value,
        }
        subject["identifier"] = min(named, key=lambda it: it["system"].startswith(UNKNOWN_AUTHORITY), default=fallback)
    return subject


def _uri(kind: str, name: str) -> str:
    return (
        name
        if name.startswith(("http://", "https://", "urn:")) and " " not in name
        else f"urn:wardwire:{kind}:{quote(name)}"
    )


def codeable(*codings: Coding) -> Json:
    coded = [
        {"code": it.code}
        | ({"system": _uri("code", it.system)} if it.system else {})
        | ({"display": it.display} if it.display else {})
        for it in codings
        if it.code
    ]
    text = next((it.display for it in codings if it.display), None)
    return ({"coding": coded} if coded else {}) | ({"text": text} if text else {})


def typed_identifier(type_code: str, value: str) -> Json:
    return {"type": {"coding": [{"system": _IDENTIFIER_TYPES, "code": type_code}]}, "value": value}


def _quantity(fraction: float) -> Json:
    return {"value": round(100 * fraction, 2), "unit": "%", "system": UCUM, "code": "%"}


def _range(name: str, low: float, high: float) -> Json:
    return {"url": f"{_EXTENSIONS}{name}", "valueRange": {"low": _quantity(low), "high": _quantity(high)}}


def _band(risk: Risk) -> Json:
    return codeable(Coding(f"{_HL7}risk-probability", risk.band, f"{risk.band.capitalize()} likelihood"))


def _risk_assessment(decision: Decision, letterhead: Letterhead) -> Json:
    result = decision.result
    resource: Json = {"code": codeable(decision.outcome), "occurrenceDateTime": iso(decision.decided_at)}
    if not isinstance(result, Risk):
        # No prediction element at all: some validators fail one that has no probability.
        return resource | {"note": [{"text": narrative(decision)}]}

    def decimal(fraction: float) -> Json:
        return {"probabilityDecimal": round(100 * fraction, 2) if letterhead.scale == "percent" else round(fraction, 4)}

    prediction: Json = {
        "outcome": codeable(decision.outcome),
        "whenPeriod": {"start": iso(decision.decided_at), "end": iso(max(result.until, decision.decided_at))},
        "rationale": narrative(decision),
    }
    prediction |= decimal(result.probability) if result.is_calibrated else {}
    prediction |= {"qualitativeRisk": _band(result)} if result.band else {}
    # A prediction has a decimal or a range, and never both.
    extensions = (
        [_range("range", result.low, result.high)] if result.low is not None and result.high is not None else []
    )
    extensions += (
        [{"url": f"{_EXTENSIONS}change-in-24-hours", "valueQuantity": _quantity(result.change)}]
        if result.change is not None
        else []
    )
    extensions += [
        {"url": f"{_EXTENSIONS}{name}", "valueDateTime": iso(at)}
        for name, at in (("newest-data", result.data_at), ("t0", result.crossed_at))
        if at is not None
    ]
    resource["prediction"] = [prediction | ({"extension": extensions} if extensions else {})]
    if basis := [
        _reference(it.resource, letterhead) | {"display": f"{it.name} at {iso(it.observed_at)}".strip()}
        for it in decision.basis
    ]:
        resource["basis"] = basis
    if effect := result.effect:
        for name, risk in zip(effect.treatments, effect.risks, strict=True):
            text = f"{decision.outcome.display} in this stay, if {name} is given first"
            arm = {
                "outcome": {"text": text},
                "rationale": f"{text}: {100 * risk:.1f}%. This estimate is observational.",
            }
            resource["prediction"].append(arm | decimal(risk) | {"whenPeriod": {"start": iso(decision.decided_at)}})
        resource["mitigation"] = effect.rationale
        resource["extension"] = [
            {"url": f"{_EXTENSIONS}risk-difference", "valueQuantity": _quantity(effect.difference)},
            _range("risk-difference-interval", effect.low, effect.high),
            {"url": f"{_EXTENSIONS}preference", "valueString": effect.preferred or "no preference"},
        ]
    return resource | {"note": [{"text": f"Valid until {iso(decision.expires_at)}."}]}


def _service_request(decision: Decision) -> Json:
    """A proposal on the existing order, so that no server takes it for a second one."""
    result, order = decision.result, decision.anchor
    numbers = [
        {"identifier": typed_identifier(code, number)}
        for role, code in (("placer", "PLAC"), ("filler", "FILL"))
        if (number := order.details.get(role))
    ]
    resource: Json = {
        "status": "active"
        if isinstance(result, Rerun) or (isinstance(result, Dilution) and result.factor > 1)
        else "revoked",
        "intent": "proposal",
        "code": codeable(*order.term.codings),
        "authoredOn": iso(decision.decided_at),
        "note": [{"text": narrative(decision)}],
    }
    if numbers:
        resource["basedOn"] = numbers
    if specimen := order.details.get("specimen"):
        resource["specimen"] = [{"identifier": {"value": specimen}}]
    if isinstance(result, Dilution | Rerun):
        one = {"system": UCUM, "code": "1"}
        resource["orderDetail"] = [{"text": f"Dilute 1:{result.factor}" if result.factor > 1 else "Run undiluted"}]
        resource["quantityRatio"] = {"numerator": one | {"value": 1}, "denominator": one | {"value": result.factor}}
    return resource
