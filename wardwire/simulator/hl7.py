"""Simulated events as HL7 v2.5.1."""

from collections.abc import Iterator

from wardwire.adapters.hl7v2.datatypes import write_time
from wardwire.adapters.hl7v2.message import escape
from wardwire.adapters.hl7v2.writer import join, segment
from wardwire.simulator.dialects import Dialect
from wardwire.simulator.events import (
    AUTHORITY,
    Admission,
    Booking,
    Diagnosis,
    Discharge,
    Dose,
    Event,
    Order,
    Results,
    Surgery,
    Visit,
)
from wardwire.timeline.facts import Coding
from wardwire.timeline.instants import MINUTE
from wardwire.timeline.systems import hl7_system

_TYPES = {
    Admission: "ADT^A01^ADT_A01",
    Discharge: "ADT^A03^ADT_A03",
    Surgery: "ADT^A08^ADT_A01",
    Diagnosis: "ADT^A08^ADT_A01",
    Visit: "ADT^A04^ADT_A01",
    Booking: "SIU^S12^SIU_S12",
    Order: "ORM^O01^ORM_O01",
    Results: "ORU^R01^ORU_R01",
    Dose: "RAS^O17^RAS_O17",
}


def write(event: Event, dialect: Dialect, control_id: str, is_test: bool) -> bytes:
    patient, now, message_type = event.patient, write_time(event.at), _TYPES[type(event)]
    if isinstance(event, Booking) and event.is_cancelled:
        message_type = "SIU^S15^SIU_S12"
    elif isinstance(event, Diagnosis) and event.is_problem:
        message_type = "PPR^PC1^PPR_PC1"
    header = {2: "^~\\&", 3: "SIM", 4: AUTHORITY, 7: now, 9: message_type, 10: control_id}
    visit = {1: "1", 2: "I", 3: patient.ward, 19: patient.visit, 44: write_time(patient.admitted_at)}
    if isinstance(event, Visit):
        visit = {1: "1", 2: "O", 3: event.clinic, 19: f"{patient.visit}-{event.at // MINUTE}", 44: now}
    elif isinstance(event, Discharge):
        visit |= {45: now, 36: "20" if event.has_died else ""}
    person = {
        10: patient.race,
        16: {True: "M", False: "S", None: ""}[patient.is_married],
        3: f"{patient.mrn}^^^{AUTHORITY}^MR",
        5: f"Simulated^{patient.mrn}",
        7: patient.birth_date.replace("-", ""),
    }
    segments = [
        segment("MSH", header | {11: "T" if is_test else "P", 12: "2.5.1", 18: "UNICODE UTF-8"}),
        *([segment("EVN", {2: now})] if message_type.startswith("ADT") else []),
        *(_schedule(event) if isinstance(event, Booking) else []),
        segment("PID", {1: "1", 8: patient.sex[0].upper()} | person),
        # An ADT message with a PV1 would be a visit of its own.
        *([segment("PV1", visit)] if patient.ward or isinstance(event, Visit) else []),
        *_body(event, dialect),
    ]
    return ("\r".join(segments) + "\r").encode()


def _coded(coding: Coding) -> str:
    return join(coding.code, coding.display, hl7_system(coding.system))


def _schedule(booking: Booking) -> list[str]:
    number = f"B{booking.patient.mrn}-{booking.starts_at // MINUTE}"
    times = {1: "1", 7: write_time(booking.starts_at), 8: write_time(booking.ends_at)}
    return [segment("SCH", {1: number, 2: number}), segment("TQ1", times)]


def _body(event: Event, dialect: Dialect) -> Iterator[str]:
    now = write_time(event.at)
    if isinstance(event, Order):
        numbers = {2: f"P{event.number}", 3: f"F{event.number}"}
        yield segment("ORC", {1: "NW", 9: now} | numbers)
        yield segment("OBR", {1: "1", 4: _coded(dialect.coding(event.concept))} | numbers)
    elif isinstance(event, Results):
        panel = _coded(dialect.coding(*event.values)) if len(event.values) == 1 else "PANEL^Panel^L"
        numbers = {2: f"P{event.number}", 3: f"F{event.number}"}
        yield segment("OBR", {1: "1", 4: panel, 7: write_time(event.observed_at), 22: now, 25: "F"} | numbers)
        for at, (concept, value) in enumerate(event.values.items(), 1):
            if isinstance(value, str):
                stated = {2: "ST", 5: escape(dialect.wording(concept, value, event.number))}
            else:
                number, unit = dialect.quantity(concept, value)
                stated = {2: "SN", 5: f">^{number:.7g}"} if event.above_range else {2: "NM", 5: f"{number:.7g}"}
                stated[6] = escape(unit)
            yield segment("OBX", {1: str(at), 3: _coded(dialect.coding(concept)), 11: "F"} | stated)
    elif isinstance(event, Dose):
        yield segment("ORC", {1: "RE", 2: f"{event.patient.mrn}{event.drug[:4].upper()}"})
        yield segment(
            "RXA",
            {
                1: "0",
                2: "1",
                3: now,
                4: now,
                5: f"{event.drug.upper()}^{event.drug}^L" + (f"^{event.atc}^^WC" if event.atc else ""),
                6: f"{event.milligrams:g}",
                7: "mg",
                20: "CP",
            },
        )
        yield segment("RXR", {1: "PO"})
    elif isinstance(event, Surgery):
        minutes = (event.ended_at - event.started_at) // MINUTE
        yield segment("PR1", {1: "1", 3: _coded(event.code), 5: write_time(event.started_at), 7: str(minutes)})
    elif isinstance(event, Booking):
        yield segment("RGS", {1: "1"})
        yield segment("AIS", {1: "1", 3: _coded(event.code)})
        yield segment("AIL", {1: "1", 3: event.location})
    elif isinstance(event, Diagnosis):
        name = f"{event.patient.mrn}-{event.code.code}-{event.onset // MINUTE}"
        if event.is_problem:
            yield segment("PRB", {1: "AD", 2: now, 3: _coded(event.code), 4: name, 16: write_time(event.onset)})
        else:
            yield segment("DG1", {1: "1", 3: _coded(event.code), 5: write_time(event.onset), 6: "W", 20: name})
