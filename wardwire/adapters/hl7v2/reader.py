"""One HL7 v2 message to a Reading."""

import re

from wardwire.adapters.hl7v2 import care, header, patients
from wardwire.adapters.hl7v2.datatypes import read_time
from wardwire.adapters.hl7v2.message import Message, Segment
from wardwire.adapters.hl7v2.observations import Results
from wardwire.adapters.hl7v2.orders import Order, order_groups, read_order, state_order
from wardwire.adapters.hl7v2.section import Envelope, Section, refusal
from wardwire.adapters.sources import APPLICATION, Sources
from wardwire.timeline.identity import Change
from wardwire.timeline.instants import DAWN, Instant
from wardwire.timeline.reading import Chart, Reading, Refusal

_RESULTS = frozenset({"ORU", "OUL"})
_ORDERS = frozenset({"ORM", "ORR", "OML", "ORL", "OMG", "OMP", "RDE"})
_USED = _RESULTS | _ORDERS | {"ADT", "RAS", "SIU", "DFT", "BAR", "PPR"}
_MESSAGE_TYPE = re.compile(r"[A-Z][A-Z0-9]{2}")


def read(raw: bytes, sources: Sources, arrived_at: Instant | None = None) -> Reading:
    """Never raises for bad input: the Reading says what was refused. `arrived_at` is None for history."""
    reading = Reading()
    try:
        message = header.decode(raw, sources)
        _read_message(message, _open(message, reading, sources, arrived_at))
    except Refusal as refused:
        reading.source = reading.source or header.sender(header.peek(raw))
        reading.refuse(refused.problem)
    return reading


def _open(message: Message, reading: Reading, sources: Sources, arrived_at: Instant | None) -> Envelope:
    msh = message.msh
    message_type = msh.get(9).upper()
    # Version 2.1 has the event in EVN-1 only.
    event = (msh.get(9, 2) or message.first("EVN").get(1)).upper()[:3]
    reading.source = header.sender(msh)
    reading.control_id = msh.get(10)
    reading.is_test = msh.get(11).upper() in ("T", "D")
    if not _MESSAGE_TYPE.fullmatch(message_type):
        raise refusal("missing", "is not a message type, such as ORU^R01", msh, 9)
    reading.message_type = f"{message_type}^{event}" if event else message_type
    if (version := msh.get(12)) and not version.startswith("2."):
        raise refusal("version", "is not an HL7 version from 2.1 to 2.9", msh, 12)
    if message.stray_breaks:
        reading.notes["line breaks inside a field"] += message.stray_breaks

    source = sources.get(reading.source)
    zone, offset, known_at = sources.zone(source), None, None
    if msh.get(7):
        try:
            sent, offset = read_time(msh.get(7), zone, arrived_at)
        except ValueError:
            raise refusal("datatype", "is not a time of the form YYYYMMDDHHMMSS+ZZZZ", msh, 7) from None
        reading.sent_at, known_at = sent.at, sent.until
    return Envelope(reading, sources, source, offset or zone, bool(offset), message_type, event, known_at, arrived_at)


def _read_message(message: Message, envelope: Envelope) -> None:
    reading = envelope.reading
    if "MSH" in [segment.name for segment in message.segments[1:]]:
        raise Refusal("structure", "a second MSH segment is inside the message")
    if reading.message_type == "QBP^Q11" and (specimen := message.first("QPD").get(3)):
        reading.queries.append(specimen)
    unused = None
    if message.msh.get(3) == APPLICATION:
        unused = "our own output, echoed back"
    elif envelope.message_type not in _USED:
        unused = "message type is not used"
    elif message.msh.get(11).upper() == "Q":
        unused = "quality control"
    if unused:
        reading.skipped[f"message: {unused}"] += 1
        _skip_results(reading, message.segments, unused)
        return
    for segments in _patient_sections(message.segments):
        try:
            _read_section(Section(envelope, segments))
        except Refusal as refused:
            reading.problems.append(refused.problem)
            _skip_results(reading, segments, "its patient was refused")
    if reading.problems and not reading.charts:
        reading.refuse(reading.problems[0])
    elif envelope.event in ("A24", "A37") and len(reading.charts) == 2:
        first, second = reading.charts
        first.changes.append(Change("merge" if envelope.event == "A24" else "unmerge", tuple(second.identifiers)))


def _skip_results(reading: Reading, segments: list[Segment], reason: str) -> None:
    if count := sum(segment.name == "OBX" for segment in segments):
        reading.skipped[f"OBX: {reason}"] += count


def _patient_sections(segments: list[Segment]) -> list[list[Segment]]:
    """Each PID begins a section. What comes before the first, such as SCH or SPM, is part of that first one."""
    sections: list[list[Segment]] = [[]]
    for segment in segments:
        if segment.name == "PID" and segment.ordinal > 1:
            sections.append([it for it in sections[0] if it.name == "EVN"])
        sections[-1].append(segment)
    return sections


def _read_section(section: Section) -> None:
    envelope = section.envelope
    pid, pv1 = section.first("PID"), section.first("PV1")
    groups = order_groups(section)
    identifiers = patients.identifiers(section, pid, 3, 2, 4)
    if not identifiers:
        _read_anonymous(section, pid, groups)
        return
    section.patient = str(min(identifiers, key=lambda it: (not it.identifies, it.type != "MR")).alias)
    section.account = pid.get(18)
    section.visit = pv1.get(19) or section.account or None
    changes = patients.read_changes(section, identifiers)
    section.attempt(patients.read_patient, pid)
    if envelope.message_type == "ADT" and pv1:
        section.attempt(patients.read_visit, pv1)
    for previous, order in zip([Order(), *groups], groups, strict=False):
        _read_order_group(section, order, previous)
    section.each("DG1", care.read_diagnosis)
    section.each("PR1", care.read_procedure)
    if envelope.message_type == "PPR":
        section.each("PRB", care.read_problem)
    elif envelope.message_type == "SIU":
        section.each("SCH", care.read_appointment)
    envelope.reading.charts.append(Chart(identifiers, section.facts, changes, pid.place(3), envelope.known_at or DAWN))


def _read_order_group(section: Section, order: Order, previous: Order) -> None:
    message_type = section.envelope.message_type
    if message_type in _ORDERS:
        section.attempt(read_order, order, previous)
        return
    if message_type in _RESULTS and (order.obr or order.orc) and order.status == "cancelled" and order.numbers:
        section.attempt(state_order, order, {})
    results = None
    for segment in order.segments:
        if segment.name == "OBX":
            results = results or Results(section, order)
            section.attempt(results.read, segment)
        elif segment.name == "RXA" and message_type == "RAS":
            section.attempt(care.read_administration, segment, order)


def _read_anonymous(section: Section, pid: Segment, groups: list[Order]) -> None:
    """Controls have no patient, an analyzer may know only the tube, and a reply need not name one."""
    with_results = [order for order in groups if order.first("OBX")]
    if with_results and all(order.is_quality_control for order in with_results):
        _skip_results(section.envelope.reading, section.segments, "quality control")
    elif (
        section.envelope.message_type == "OUL"
        and with_results
        and all(it.numbers.get("specimen") for it in with_results)
    ):
        for order in with_results:
            section.facts, section.patient = [], order.sac.get(3) or order.numbers["specimen"] or ""
            _read_order_group(section, order, Order())
            place = (order.sac or order.spm or order.obr).place()
            if section.facts:
                section.envelope.reading.charts.append(Chart([], section.facts, place=place, specimen=section.patient))
    elif section.envelope.message_type in ("ORR", "ORL") and not pid:
        section.skip("message: a reply that names no patient")
        _skip_results(section.envelope.reading, section.segments, "order question or detail")
    elif pid:
        raise refusal("missing", "the patient has no identifier", pid, 3)
    else:
        raise Refusal("missing", "the message has no PID segment, so it names no patient", "PID[1]")
