"""OBX: one result."""

from msgspec.structs import replace

from wardwire.adapters.hl7v2.datatypes import read_value
from wardwire.adapters.hl7v2.message import NULL, Segment
from wardwire.adapters.hl7v2.orders import Order
from wardwire.adapters.hl7v2.section import Section, refusal
from wardwire.timeline.facts import Coding, Fact
from wardwire.timeline.instants import iso

# OBX-11, table 0085.
STATUSES = {
    "F": "final",
    "V": "final",
    "P": "preliminary",
    "R": "preliminary",
    "S": "preliminary",
    "C": "corrected",
    "A": "corrected",
    "B": "corrected",
    "U": "confirmed",
    "D": "withdrawn",
    "W": "withdrawn",
    "X": "cancelled",
    "N": "cancelled",
    "I": "pending",
    "": "unknown",
}
_SUPPLEMENTAL = frozenset({"S_OTHER", "S_RAW", "S_IMAGE", "S_GRAPH"})


def read_observation(section: Section, obx: Segment, order: Order) -> None:
    code = obx.get(11).upper()
    if reason := _not_a_result(obx, order, code):
        section.skip(f"OBX: {reason}")
        return
    status = STATUSES.get(code or order.obr.get(25).upper(), None if code else "unknown")
    if status is None:
        raise refusal("table", "is not a result status of table 0085", obx, 11)
    term = section.term("observation", obx, 3, 6, order.specimen_type)
    if not term.codings:
        if obx.get(2) not in ("TX", "FT", "ST", "ED", "RP"):
            raise refusal("missing", "a result needs a code", obx, 3)
        # A line of a report. It does not take the order's code, which would make it that test's value.
        term = replace(term, codings=(Coding("", "", f"Report text: {order.obr.get(4, 2) or order.obr.get(4)}"),))
    envelope = section.envelope
    if analyzer := envelope.sources.analyzers.get(envelope.reading.source.partition("@")[0]):
        term = replace(
            term, codings=(*term.codings, *(Coding("", it) for it in analyzer.order_codes(term.codings[0].code)))
        )
    value = read_value(obx, envelope.zone, envelope.source.decimal_comma)
    if value.unit:
        term = replace(term, units=(value.unit,))
    comparator = value.comparator
    if comparator is None and (value.number is not None or not value.text) and obx.raw(8):
        # Table 0078: off the instrument's scale, so the number is the end of that scale.
        comparator = next((repeat[0] for repeat in obx.repeats(8) if repeat[0] in ("<", ">")), None)
    if obx.raw(5) == NULL:
        status = "withdrawn"

    own_time = section.time(obx, 14)
    collected = section.side_time(order.obr, 7) if own_time else section.time(order.obr, 7)
    moment = section.time_or_message(own_time or collected or section.time(order.spm, 17), obx)
    resulted = section.side_time(order.obr, 22)
    if resulted and "date_only" in resulted.flags:
        resulted = None

    details = dict(order.numbers)
    if collected:
        details["collected_at"] = iso(collected.at)
    if container := order.sac.get(3):
        details["container"] = container
    if dilution := order.dilution_of(obx):
        details["dilution"] = str(dilution)
    if value.code:
        details["value_code"] = value.code
    name = term.codings[0].code or term.codings[0].display
    of = details.get("filler") or details.get("placer") or details.get("specimen") or f"{section.patient}|{moment.at}"
    fact = Fact(
        "observation",
        section.key(envelope.reading.source, of, name, obx.raw(4), at=moment.at),
        term,
        status,
        value=value.number,
        comparator=comparator,
        text=value.text,
        details=details,
        flags=() if resulted else ("no_result_time",),
    )
    section.add(fact, moment, resulted.at if resulted else None)


def _not_a_result(obx: Segment, order: Order, status: str) -> str | None:
    if order.is_quality_control:
        return "quality control"
    if "S_" in obx.raw(3) and obx.get(3, 4) in _SUPPLEMENTAL:
        return "analyzer's supplemental data"
    if status == "O" or obx.get(29) in ("QST", "SCI"):
        return "order question or detail"
    if order.is_prior:
        return "prior result in an order"
    return None
