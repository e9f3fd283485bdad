"""RXA, DG1, PRB, PR1 and SCH: drugs given, diagnoses, procedures and appointments."""

from msgspec.structs import replace

from wardwire.adapters.hl7v2.datatypes import codings
from wardwire.adapters.hl7v2.message import Segment
from wardwire.adapters.hl7v2.orders import Order
from wardwire.adapters.hl7v2.section import Section, refusal
from wardwire.timeline.facts import Coding, Details, Domain, Fact, Term
from wardwire.timeline.instants import HOUR, MINUTE, SECOND
from wardwire.timeline.numbers import read_number
from wardwire.timeline.systems import system_uri

_DURATION_UNITS = {"s": SECOND, "sec": SECOND, "m": MINUTE, "min": MINUTE, "minutes": MINUTE, "h": HOUR, "hr": HOUR}
# SCH-25, table 0278.
_BOOKINGS = {"started": "arrived", "arrived": "arrived", "complete": "completed", "completed": "completed"}
_BOOKINGS |= dict.fromkeys(("cancelled", "canceled", "deleted", "dc", "noshow", "discontinued"), "cancelled")


def read_administration(section: Section, rxa: Segment, order: Order) -> None:
    term = section.term("drug", rxa, 5, 7)
    if not term.codings:
        raise refusal("missing", "an administration needs a drug", rxa, 5)
    moment, end = section.time_or_message(section.time(rxa, 3), rxa), section.side_time(rxa, 4)
    # RXA-21 is table 0323, and RXA-20 is table 0322: refused, or not administered.
    status = "withdrawn" if rxa.get(21) == "D" else "cancelled" if rxa.get(20) in ("RE", "NA") else "completed"
    dose = read_number(rxa.get(6), decimal_comma=section.envelope.source.decimal_comma)
    details = dict(order.numbers)
    details.pop("specimen", None)
    if route := order.first("RXR").get(1):
        details["route"] = route
    number = details.get("placer") or details.get("filler") or section.patient
    fact = Fact(
        "medication",
        section.key("given", number, term.coding.code or term.display, str(moment.at)),
        term,
        status,
        ended_at=end.at if end and end.at > moment.at else None,
        # 999 is the standard's way to say that the amount is not known.
        value=dose.value if dose and (dose.value != 999 or term.units) else None,
        details=details,
    )
    entered = section.side_time(rxa, 22)
    section.add(fact, moment, entered.at if entered and "date_only" not in entered.flags else None)


def _classified(section: Section, domain: Domain, segment: Segment) -> Term:
    """DG1 and PR1 give a code in field 3. Before v2.3 its system was in field 2 and its name in field 4."""
    found = codings(segment, 3) or (Coding("", ""),)
    first = Coding(found[0].system or system_uri(segment.get(2)), found[0].code, found[0].display or segment.text(4))
    if not first.code and not first.display:
        raise refusal("missing", f"a {domain} needs a code or a description", segment, 3)
    return Term(domain, section.envelope.reading.source, (first, *found[1:]))


def read_diagnosis(section: Section, dg1: Segment) -> None:
    term = _classified(section, "diagnosis", dg1)
    role = {"A": "admitting", "W": "working", "F": "final"}.get(dg1.get(6))
    key = f"hl7|diagnosis|{section.visit or section.patient}|{dg1.get(20) or term.coding.code or term.display}"
    fact = Fact("condition", key, term, "withdrawn" if dg1.get(21) == "D" else "active")
    fact.details = {"role": role} if role else {}
    section.add(fact, section.time_or_message(section.time(dg1, 5), dg1))


def read_problem(section: Section, prb: Segment) -> None:
    term = section.term("diagnosis", prb, 3)
    if not term.codings:
        raise refusal("missing", "a problem needs a code or a description", prb, 3)
    resolved = section.side_time(prb, 9)
    status = "withdrawn" if prb.get(1) == "DE" else "resolved" if resolved else "active"
    key = f"hl7|problem|{prb.get(4) or f'{section.patient}|{term.coding.code or term.display}'}"
    fact = Fact("condition", key, term, status, ended_at=resolved.at if resolved else None)
    fact.details = {"role": "problem-list"}
    acted = section.side_time(prb, 2)
    onset = section.time(prb, 16) or section.time(prb, 7)
    section.add(fact, section.time_or_message(onset, prb), acted.at if acted and not acted.flags else None)


def read_procedure(section: Section, pr1: Segment) -> None:
    term = _classified(section, "procedure", pr1)
    moment, minutes = section.time(pr1, 5), read_number(pr1.get(7))
    # The day is part of the key, so that a second operation of the same kind is not taken for a correction.
    name = pr1.get(19) or f"{term.coding.code or term.display}|{pr1.get(5)[:8]}"
    fact = Fact("procedure", f"hl7|procedure|{section.visit or section.patient}|{name}", term)
    fact.status = "withdrawn" if pr1.get(20) == "D" else "completed"
    if moment and "date_only" not in moment.flags and minutes and 0 < minutes.value < 10_000:
        fact.ended_at = moment.at + round(minutes.value * MINUTE)
    section.add(fact, moment)


def read_appointment(section: Section, sch: Segment) -> None:
    number = sch.get(2) or sch.get(1)
    if not number:
        raise refusal("missing", "an appointment needs a placer or filler number", sch, 2)
    tq1, ais = section.first("TQ1"), section.first("AIS")
    start = section.time(tq1, 7) or section.time(sch, 11, 4) or section.time(ais, 4)
    end = section.side_time(tq1, 8) if tq1.get(7) else section.side_time(sch, 11, 5)
    ended_at = end.at if end else None
    for segment, field in ((ais, 7), (sch, 9)):
        length, unit = read_number(segment.get(field)), _DURATION_UNITS.get(segment.get(field + 1).lower())
        if ended_at is None and start and length and unit and 0 < length.value < 1e6:
            ended_at = start.at + round(length.value * unit)
    services = tuple(coding for it in section.segments if it.name == "AIS" for coding in codings(it, 3))
    term = replace(section.term("visit", sch, 7), codings=services or codings(sch, 7) or codings(sch, 8))
    is_cancelled = section.envelope.event in ("S15", "S16", "S17", "S26")
    status = "cancelled" if is_cancelled else _BOOKINGS.get(sch.get(25).lower(), "booked")
    location = section.first("AIL").get(3) or section.first("PV1").get(3)
    details: Details = {"location": location} if location else {}
    key = f"hl7|appointment|{section.envelope.reading.source}|{number}"
    section.add(Fact("appointment", key, term, status, ended_at=ended_at, details=details), start)
