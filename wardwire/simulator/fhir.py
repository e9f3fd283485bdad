"""Simulated events as FHIR R4 transaction Bundles."""

from collections.abc import Iterator

import msgspec

from wardwire.adapters.fhir.writer import TEST_LABEL, Json, codeable, typed_identifier
from wardwire.simulator.dialects import Dialect
from wardwire.simulator.events import MRN_SYSTEM, Admission, Diagnosis, Discharge, Dose, Event, Order, Results, Surgery
from wardwire.timeline.instants import MINUTE, iso


def write(event: Event, dialect: Dialect, is_test: bool) -> bytes:
    meta = {"lastUpdated": iso(event.at)} | ({"security": [TEST_LABEL]} if is_test else {})
    entries = [
        {
            "resource": resource | {"meta": meta},
            "request": {"method": "PUT", "url": f"{resource['resourceType']}/{resource['id']}"},
        }
        for resource in _resources(event, dialect)
    ]
    bundle = {"resourceType": "Bundle", "type": "transaction", "timestamp": iso(event.at)}
    return msgspec.json.encode(bundle | ({"entry": entries} if entries else {}))


def _resources(event: Event, dialect: Dialect) -> Iterator[Json]:
    patient, now = event.patient, iso(event.at)
    visit = {"reference": f"Encounter/{patient.visit}"}

    def resource(kind: str, name: str, **elements: object) -> Json:
        return {"resourceType": kind, "id": name, "subject": {"reference": f"Patient/p{patient.mrn}"}} | elements

    if isinstance(event, Admission):
        yield {
            "resourceType": "Patient",
            "id": f"p{patient.mrn}",
            "identifier": [typed_identifier("MR", patient.mrn) | {"system": MRN_SYSTEM}],
            "name": [{"family": "Simulated", "given": [patient.mrn]}],
            "gender": patient.sex,
            "birthDate": patient.birth_date,
        }
    if isinstance(event, Admission | Discharge):
        period = {"start": iso(patient.admitted_at)} | ({"end": now} if isinstance(event, Discharge) else {})
        status = "finished" if "end" in period else "in-progress"
        stay = resource(
            "Encounter", patient.visit, status=status, period=period, location=[{"location": {"display": patient.ward}}]
        )
        yield stay | {"class": {"system": "http://terminology.hl7.org/CodeSystem/v3-ActCode", "code": "IMP"}}
    elif isinstance(event, Order):
        numbers = [typed_identifier("PLAC", f"P{event.number}"), typed_identifier("FILL", f"F{event.number}")]
        order = resource(
            "ServiceRequest", event.number, status="active", intent="order", authoredOn=now, encounter=visit
        )
        yield order | {"identifier": numbers, "code": codeable(dialect.coding(event.concept))}
    elif isinstance(event, Results):
        for concept, value in event.values.items():
            result = resource("Observation", f"{event.number}-{concept.replace('_', '-')}", status="final", issued=now)
            result |= {
                "code": codeable(dialect.coding(concept)),
                "effectiveDateTime": iso(event.observed_at),
                "encounter": visit,
            }
            result["basedOn"] = [{"identifier": typed_identifier("PLAC", f"P{event.number}")}]
            if isinstance(value, str):
                yield result | {"valueCodeableConcept": {"text": dialect.wording(concept, value, event.number)}}
            else:
                quantity: Json = dict(zip(("value", "unit"), dialect.quantity(concept, value), strict=True))
                yield result | {"valueQuantity": quantity | ({"comparator": ">"} if event.above_range else {})}
    elif isinstance(event, Dose):
        name = f"{patient.mrn}-{event.drug}-{event.at // MINUTE}"
        given = resource("MedicationAdministration", name, status="completed", effectiveDateTime=now, context=visit)
        yield given | {
            "medicationCodeableConcept": {"text": event.drug},
            "dosage": {"dose": {"value": event.milligrams, "unit": "mg"}},
        }
    elif isinstance(event, Surgery):
        period = {"start": iso(event.started_at), "end": iso(event.ended_at)}
        yield resource(
            "Procedure",
            f"{patient.mrn}-surgery",
            status="completed",
            code=codeable(event.code),
            performedPeriod=period,
            encounter=visit,
        )
    elif isinstance(event, Diagnosis):
        dates = {"onsetDateTime": iso(event.onset), "recordedDate": now}
        yield resource(
            "Condition", f"{patient.mrn}-{event.code.code}", code=codeable(event.code), encounter=visit, **dates
        )
