"""Simulated events as FHIR R4 transaction Bundles."""

from collections.abc import Iterator

import msgspec

from wardwire.adapters.fhir.writer import TEST_LABEL, Json, codeable, typed_identifier
from wardwire.simulator.dialects import Dialect
from wardwire.simulator.events import (
    MRN_SYSTEM,
    Admission,
    Booking,
    Diagnosis,
    Discharge,
    Dose,
    Event,
    Order,
    Patient,
    Results,
    Surgery,
    Visit,
)
from wardwire.timeline.facts import Coding
from wardwire.timeline.instants import MINUTE, iso
from wardwire.timeline.systems import system_uri

_CLASSES, _MARITAL, _CATEGORIES = (
    f"http://terminology.hl7.org/CodeSystem/{it}" for it in ("v3-ActCode", "v3-MaritalStatus", "condition-category")
)
_RACE = "http://hl7.org/fhir/us/core/StructureDefinition/us-core-race"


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

    if isinstance(event, Admission | Visit):
        yield {
            "resourceType": "Patient",
            "id": f"p{patient.mrn}",
            "identifier": [typed_identifier("MR", patient.mrn) | {"system": MRN_SYSTEM}],
            "name": [{"family": "Simulated", "given": [patient.mrn]}],
            "gender": patient.sex,
            "birthDate": patient.birth_date,
        } | _social(patient)
    if isinstance(event, Admission | Discharge):
        period = {"start": iso(patient.admitted_at)} | ({"end": now} if isinstance(event, Discharge) else {})
        status = "finished" if "end" in period else "in-progress"
        stay = resource(
            "Encounter", patient.visit, status=status, period=period, location=[{"location": {"display": patient.ward}}]
        )
        died = (
            {"hospitalization": {"dischargeDisposition": {"text": "Expired"}}}
            if isinstance(event, Discharge) and event.has_died
            else {}
        )
        yield stay | died | {"class": {"system": _CLASSES, "code": "IMP"}}
    elif isinstance(event, Visit):
        here = {"period": {"start": now}, "location": [{"location": {"display": event.clinic}}]}
        yield resource("Encounter", f"{patient.visit}-{event.at // MINUTE}", status="arrived", **here) | {
            "class": {"system": _CLASSES, "code": "AMB"}
        }
    elif isinstance(event, Booking):
        actors = ({"reference": f"Patient/p{patient.mrn}"}, {"reference": "Location/room", "display": event.location})
        yield {
            "resourceType": "Appointment",
            "id": f"B{patient.mrn}-{event.starts_at // MINUTE}",
            "status": "cancelled" if event.is_cancelled else "booked",
            "serviceType": [codeable(event.code)],
            "created": now,
            "start": iso(event.starts_at),
            "end": iso(event.ends_at),
            "participant": [{"actor": actor, "status": "accepted"} for actor in actors],
        }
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
            "medicationCodeableConcept": codeable(Coding(system_uri("ATC"), event.atc, event.drug)),
            "dosage": {"dose": {"value": event.milligrams, "unit": "mg"}},
        }
    elif isinstance(event, Surgery):
        period = {"start": iso(event.started_at), "end": iso(event.ended_at)}
        yield resource(
            "Procedure",
            f"{patient.mrn}-surgery-{event.started_at // MINUTE}",
            status="completed",
            code=codeable(event.code),
            performedPeriod=period,
            encounter=visit,
        )
    elif isinstance(event, Diagnosis):
        dates = {"onsetDateTime": iso(event.onset), "recordedDate": now}
        listed = {"category": [codeable(Coding(_CATEGORIES, "problem-list-item"))]} if event.is_problem else {}
        name = f"{patient.mrn}-{event.code.code}-{event.onset // MINUTE}"
        yield resource("Condition", name, code=codeable(event.code), encounter=visit, **dates, **listed)


def _social(patient: Patient) -> Json:
    found: Json = {}
    if patient.is_married is not None:
        found["maritalStatus"] = codeable(Coding(_MARITAL, "M" if patient.is_married else "S"))
    if patient.race:
        category = {
            "url": "ombCategory",
            "valueCoding": {"system": "urn:oid:2.16.840.1.113883.6.238", "code": patient.race},
        }
        found["extension"] = [{"url": _RACE, "extension": [category]}]
    return found
