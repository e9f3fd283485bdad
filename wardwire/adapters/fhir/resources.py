"""Patients, encounters, drugs, orders, diagnoses, procedures and appointments; and what they refer to."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from wardwire.adapters.fhir import views
from wardwire.adapters.fhir.itinerary import Place, itinerary
from wardwire.adapters.fhir.scope import Scope, codings, resource_key
from wardwire.timeline.facts import Coding, Details, Fact, Term
from wardwire.timeline.identity import Change
from wardwire.timeline.instants import DAWN, MINUTE, NEVER, iso
from wardwire.timeline.reading import Chart, Referent, Refusal

_EVENT = {
    **dict.fromkeys(("completed", "stopped"), "completed"),
    **dict.fromkeys(("in-progress", "on-hold"), "in-progress"),
    **dict.fromkeys(("unknown", ""), "unknown"),
    "preparation": "planned",
    "not-done": "cancelled",
}
_REQUEST = {
    **dict.fromkeys(("completed", "stopped"), "completed"),
    **dict.fromkeys(("revoked", "cancelled"), "cancelled"),
    **dict.fromkeys(("unknown", ""), "unknown"),
    "active": "active",
    "on-hold": "on-hold",
    "draft": "planned",
}
_ENCOUNTER = {
    **dict.fromkeys(("arrived", "triaged", "in-progress", "onleave"), "in-progress"),
    **dict.fromkeys(("unknown", ""), "unknown"),
    **{status: status for status in ("planned", "finished", "cancelled")},
}
_APPOINTMENT = {
    **dict.fromkeys(("proposed", "pending", "waitlist"), "planned"),
    **dict.fromkeys(("arrived", "checked-in"), "arrived"),
    **dict.fromkeys(("cancelled", "noshow"), "cancelled"),
    **dict.fromkeys(("booked", ""), "booked"),
    "fulfilled": "completed",
}
_CLASSES = {"AMB": "outpatient", "EMER": "emergency", "PRENC": "preadmit"}
_CLASSES |= dict.fromkeys(("IMP", "ACUTE", "NONAC"), "inpatient")


def _status(scope: Scope, resource: views.Resource, statuses: Mapping[str, str]) -> str:
    sent = resource.status.strip().lower()
    status = "withdrawn" if sent == "entered-in-error" else statuses.get(sent)
    if status is None:
        raise Refusal("table", f"is not a status of {scope.own.type}", scope.at("status"))
    return status


def _said(**details: str | None) -> Details:
    return {name: detail for name, detail in details.items() if detail}


def _coded(scope: Scope, fact: Fact, element: str) -> Fact:
    if not fact.term.codings and "medication" not in fact.references and fact.status not in ("withdrawn", "cancelled"):
        raise Refusal("missing", f"a {scope.own.type} needs a code or a text", scope.at(element))
    return fact


def _us_core(patient: views.Patient, name: str) -> str | None:
    parts = (part for it in patient.extension if it.url.endswith(f"/us-core-{name}") for part in it.extension)
    codes = [part.value_coding.code for part in parts if part.url == "ombCategory"]
    return "multiracial" if len(codes) > 1 else next(iter(codes), None)


def read_patient(scope: Scope, patient: views.Patient) -> Chart:
    # An old number may since have been given to another record, so it joins nothing.
    sent = (scope.identifier(identifier) for identifier in patient.identifier if identifier.use != "old")
    identifiers = [*filter(None, sent), scope.resource_identifier(scope.own)]
    name = next((name for name in patient.name if name.use in ("official", "usual")), next(iter(patient.name), None))
    scope.time(patient.birth_date, "birthDate")
    details = _said(
        name=", ".join(filter(None, (name.family, *name.given[:1]))) if name else None,
        birth_date=(patient.birth_date or "")[:10],
        sex=patient.gender,
        race=_us_core(patient, "race"),
        ethnicity=_us_core(patient, "ethnicity"),
        marital_status=next((it.code for it in patient.marital_status.coding), patient.marital_status.text),
        zip=next((it.postal_code for it in patient.address if it.use != "old"), None),
    )
    fact = Fact("patient", scope.key, details=details, flags=("known_at_estimated",))
    if died := scope.time(patient.deceased_date_time, "deceasedDateTime"):
        fact.status, fact.ended_at, fact.opened_at, fact.known_at = "deceased", died.at, DAWN, died.until
    elif patient.deceased_boolean:
        fact.status, fact.opened_at, fact.known_at = "deceased", DAWN, NEVER
    changes = []
    for number, link in enumerate(patient.link):
        if link.type in ("replaced-by", "replaces"):
            others = tuple(scope.patient(link.other, f"link[{number}].other"))
            changes.append(Change("merge" if link.type == "replaces" else "merge_into", others))
    if not any(change.kind == "merge_into" for change in changes):
        changes.append(Change("stands_alone"))
    scope.version(fact, patient.meta)
    # A record's own identifiers have always been its own. A merge is known from the version that states it.
    return Chart(identifiers, [fact], changes, changed_at=fact.revised_at)


def read_encounter(scope: Scope, encounter: views.Encounter) -> Chart:
    began, ended = scope.time(encounter.period.start, "period.start"), scope.time(encounter.period.end, "period.end")
    status = _status(scope, encounter, _ENCOUNTER)
    ended = ended if status in ("finished", "unknown") else None
    parent = scope.target(encounter.part_of, "Encounter")
    term = scope.term("encounter", next(iter(encounter.type), views.Concept()))

    def version(place: Place, moves_later: int = 0) -> Fact:
        fact = Fact("encounter", scope.key, term, status, encounter=scope.own.id)
        fact.details = _said(
            location=place.location.display,
            disposition=encounter.hospitalization.discharge_disposition.label,
            moved_at=iso(place.since.at) if place.since else None,
            part_of=parent.id if parent else None,
            **{"class": _CLASSES.get(encounter.class_.code or "", encounter.class_.code)},
        )
        fact.flags, fact.moves_later = ("transferred",) if place.is_undated else (), moves_later
        if not place.location.display:
            fact.references = scope.referent("location", place.location, "Location")
        scope.date(fact, encounter, began, ended=ended, changed=place.since)
        return replace(fact.unfinished(), opened_at=None) if moves_later else fact

    *earlier, last = itinerary(scope, encounter, began, status)
    chart = Chart(scope.patient(encounter.subject), [version(last)])
    if status in ("in-progress", "finished", "unknown"):
        chart.earlier = [version(place, len(earlier) - at) for at, place in enumerate(earlier)]
    referent = Referent(scope.key, started_at=began.at if began else None, ended_at=ended.until if ended else None)
    scope.reading.referents.append(referent)
    return chart


def _drug(scope: Scope, use: views.MedicationUse, fact: Fact) -> Fact:
    dose, named = use.dosage.dose, use.medication_reference
    concept = views.Concept(text=named.display) if named.display else use.medication_codeable_concept
    fact.term = scope.term("drug", concept, dose.code, dose.unit)
    fact.references = scope.referent("medication", named, "Medication")
    return _coded(scope, fact, "medication")


def read_administration(scope: Scope, given: views.MedicationUse) -> Chart:
    period, dose = given.effective_period, given.dosage.dose.value
    fact = _drug(scope, given, Fact("medication", scope.key, status=_status(scope, given, _EVENT)))
    fact.value = dose if dose is not None and math.isfinite(dose) else None
    fact.details = _said(route=given.dosage.route.label)
    began = scope.time(given.effective_date_time or period.start or period.end, "effective")
    scope.date(
        fact, replace(given, encounter=given.context), began, ended=scope.time(period.end, "effectivePeriod.end")
    )
    return Chart(scope.patient(given.subject), [fact])


def read_prescription(scope: Scope, request: views.MedicationUse) -> Chart:
    status = "cancelled" if request.do_not_perform else _status(scope, request, _REQUEST)
    fact = _drug(scope, request, Fact("order", scope.key, status=status))
    authored = scope.time(request.authored_on, "authoredOn")
    return Chart(scope.patient(request.subject), [scope.date(fact, request, authored, recorded=authored)])


def read_request(scope: Scope, request: views.ServiceRequest) -> Chart:
    status = "cancelled" if request.do_not_perform else _status(scope, request, _REQUEST)
    if status == "active" and request.intent in ("proposal", "plan", "option"):
        status = "planned"
    fact = _coded(scope, Fact("order", scope.key, scope.term("test", request.code), status), "code")
    filler = next((it for it in request.identifier if it.type.has("FILL")), views.Identifier())
    untyped = (it for it in request.identifier if not it.type.coding)
    placer = next((it for it in request.identifier if it.type.has("PLAC")), next(untyped, views.Identifier()))
    specimen = next(iter(request.specimen), views.Reference())
    fact.details = _said(
        placer=placer.value,
        filler=filler.value,
        specimen=(specimen.identifier.value if specimen.identifier else None) or filler.value,
        priority=request.priority,
        request=scope.own.id,
    )
    fact.references = scope.referent("specimen", specimen, "Specimen")
    authored = scope.time(request.authored_on, "authoredOn")
    began = authored or scope.time(request.occurrence_date_time, "occurrenceDateTime")
    scope.date(fact, request, began, recorded=authored)
    if status == "completed" and authored:
        # It was open when it was placed, and that is when a replay must see it.
        fact.opened_at = fact.known_at
        fact.known_at = max(fact.revised_at, authored.until + max(scope.source.delay_minutes, 1) * MINUTE)
    return Chart(scope.patient(request.subject), [fact])


def read_procedure(scope: Scope, procedure: views.Procedure) -> Chart:
    fact = Fact("procedure", scope.key, scope.term("procedure", procedure.code), _status(scope, procedure, _EVENT))
    period = procedure.performed_period
    began = scope.time(procedure.performed_date_time or period.start or period.end, "performed")
    scope.date(_coded(scope, fact, "code"), procedure, began, ended=scope.time(period.end, "performedPeriod.end"))
    if began is None:
        fact.flags += ("undated",)
    return Chart(scope.patient(procedure.subject), [fact])


def read_condition(scope: Scope, condition: views.Condition) -> Chart:
    status = "resolved" if condition.clinical_status.has("inactive", "remission", "resolved") else "active"
    if condition.verification_status.has("entered-in-error", "refuted"):
        status = "withdrawn"
    elif condition.verification_status.has("unconfirmed", "provisional", "differential"):
        status = "provisional"
    fact = _coded(scope, Fact("condition", scope.key, scope.term("diagnosis", condition.code), status), "code")
    if any(category.has("problem-list-item") for category in condition.category):
        fact.details = {"role": "problem-list"}
    recorded = scope.time(condition.recorded_date, "recordedDate")
    onset = scope.time(condition.onset_date_time or condition.onset_period.start, "onset")
    ended = scope.time(condition.abatement_date_time, "abatementDateTime")
    scope.date(fact, condition, onset or recorded, ended=ended, recorded=recorded)
    if status == "withdrawn":
        fact.opened_at = None
    return Chart(scope.patient(condition.subject), [fact])


def read_appointment(scope: Scope, appointment: views.Appointment) -> Chart:
    actors = [participant.actor for participant in appointment.participant]
    patients = [actor for actor in actors if actor.type == "Patient" or scope.target(actor, "Patient")]
    patients = [
        actor for actor in patients if actor.type == "Patient" or "urn:" not in (actor.reference or "")
    ] or patients
    if len(patients) != 1:
        raise Refusal("missing", "must name exactly one Patient", scope.at("participant"))
    kinds = (*appointment.service_type, *appointment.specialty, appointment.appointment_type)
    term = Term("visit", scope.reading.source, tuple(coding for kind in kinds for coding in codings(kind)))
    fact = Fact("appointment", scope.key, term, _status(scope, appointment, _APPOINTMENT))
    for actor in actors:
        if actor is not patients[0] and (location := scope.referent("location", actor, "Location")):
            fact.details, fact.references = _said(location=actor.display), {} if actor.display else location
    start, end = scope.time(appointment.start, "start"), scope.time(appointment.end, "end")
    # An arrival or a completion was not known when the appointment was made.
    created = scope.time(appointment.created, "created") if fact.status in ("planned", "booked") else None
    scope.date(fact, appointment, start, recorded=created)
    fact.ended_at = end.at if end else None
    return Chart(scope.patient(patients[0], "participant"), [fact])


def read_medication(scope: Scope, medication: views.Medication) -> None:
    found = list(codings(medication.code))
    # Some servers give the name and the formulary code as identifiers.
    found += [
        Coding(it.system or "", it.value) for it in medication.identifier if it.value and not medication.ingredient
    ]
    found += [coding for part in medication.ingredient for coding in codings(part.item_codeable_concept)]
    parts = (scope.target(part.item_reference, "Medication") for part in medication.ingredient)
    ingredients = tuple(resource_key(scope.reading.source, part) for part in parts if part)
    scope.reading.referents.append(Referent(scope.key, tuple(dict.fromkeys(found)), ingredients=ingredients))


def read_specimen(scope: Scope, specimen: views.Specimen) -> None:
    number = next((it.value for it in (*specimen.identifier, specimen.accession_identifier) if it.value), "")
    scope.reading.referents.append(Referent(scope.key, name=specimen.type.label or "", identifier=number))


def read_location(scope: Scope, location: views.Location) -> None:
    scope.reading.referents.append(Referent(scope.key, name=location.name or scope.own.id))
