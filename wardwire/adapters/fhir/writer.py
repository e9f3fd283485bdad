"""Decisions as FHIR R4 resources: a RiskAssessment, or for a dilution a ServiceRequest."""

from typing import Any, TypeAlias
from urllib.parse import quote

from wardwire.adapters.outbound import Letterhead
from wardwire.adapters.sources import ORIGIN_SYSTEM
from wardwire.timeline.facts import UCUM, Coding
from wardwire.timeline.identity import Person
from wardwire.timeline.instants import iso
from wardwire.timeline.results import Decision, Dilution, NotScored, Rerun, Risk, Withdrawn

Json: TypeAlias = dict[str, Any]

_IDENTIFIER_TYPES = "http://terminology.hl7.org/CodeSystem/v2-0203"
TEST_LABEL = {"system": "http://terminology.hl7.org/CodeSystem/v3-ActReason", "code": "HTEST"}


def write_resource(decision: Decision, letterhead: Letterhead) -> Json:
    meta: Json = {"tag": [{"system": ORIGIN_SYSTEM, "code": "wardwire"}]}
    if decision.is_alert and not decision.is_instruction:
        meta["tag"].append({"system": "urn:wardwire:alert", "code": "alert"})
    if letterhead.is_test:
        meta["security"] = [TEST_LABEL]
    kind = "ServiceRequest" if decision.is_instruction else "RiskAssessment"
    resource: Json = {
        "resourceType": kind,
        "id": decision.id,
        "meta": meta,
        "identifier": [{"system": "urn:wardwire:decision", "value": decision.id}],
        "subject": _subject(decision.person, letterhead),
    }
    return resource | (_service_request(decision) if decision.is_instruction else _risk_assessment(decision))


def _subject(person: Person, letterhead: Letterhead) -> Json:
    subject: Json = {"type": "Patient"}
    # Another server's Patient/7 is somebody else.
    for identifier in person.identifiers:
        if identifier.alias.is_resource and identifier.alias.source == letterhead.source:
            subject["reference"] = f"Patient/{identifier.alias.value}"
            break
    name = person.name
    if not name.is_resource or "reference" not in subject:
        subject["identifier"] = {
            "system": letterhead.systems.get(name.authority) or _uri("authority", name.source or name.authority),
            "value": name.value,
        }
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


def _percent(fraction: float) -> float:
    return round(100 * fraction, 2)


def _risk_assessment(decision: Decision) -> Json:
    result = decision.result
    method = Coding("urn:wardwire:model", decision.model, f"Wardwire {decision.model}, bundle {decision.bundle}")
    resource: Json = {
        "status": "entered-in-error" if isinstance(result, Withdrawn) else "amended" if decision.amends else "final",
        "method": codeable(method),
        "code": codeable(decision.outcome),
        "occurrenceDateTime": iso(decision.decided_at),
    }
    if not isinstance(result, Risk):
        # No prediction element at all: some validators fail one that has no probability.
        return resource | {"note": [{"text": _remark(decision)}]}
    text = f"{decision.outcome.display}: {100 * result.probability:.1f}%"
    if result.low is not None and result.high is not None:
        text += f" (range {100 * result.low:.1f}% to {100 * result.high:.1f}%)"
    prediction = {
        "outcome": codeable(decision.outcome),
        "probabilityDecimal": _percent(result.probability),
        "whenPeriod": {"start": iso(decision.decided_at), "end": iso(result.until)},
        "rationale": f"{text}. {result.rationale}".strip(),
    }
    return resource | {"prediction": [prediction], "note": [{"text": f"Valid until {iso(decision.expires_at)}."}]}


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
        "note": [{"text": _remark(decision)}],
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


def _remark(decision: Decision) -> str:
    result = decision.result
    if isinstance(result, NotScored):
        return f"Not scored, because {result.reason}."
    if isinstance(result, Withdrawn):
        return f"Withdrawn, because {result.reason}."
    return result.rationale or "No rationale was given."
