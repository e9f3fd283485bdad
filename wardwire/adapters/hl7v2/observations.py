"""OBX: one result."""

from msgspec.structs import replace

from wardwire.adapters.hl7v2 import datatypes
from wardwire.adapters.hl7v2.datatypes import PLAIN_NUMBER, read_value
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


class Results:
    """Reads the results of one order. What they share is worked out once."""

    def __init__(self, section: Section, order: Order) -> None:
        self._order = order
        envelope, obr = section.envelope, order.obr
        self._source, self._specimen = envelope.reading.source, order.specimen_type
        self._analyzer = envelope.sources.analyzers.get(self._source.partition("@")[0])
        self._collected, resulted = section.side_time(obr, 7), section.side_time(obr, 22)
        self._resulted_at = None if resulted is None or "date_only" in resulted.flags else resulted.at
        self._details = dict(order.numbers)
        if self._collected:
            self._details["collected_at"] = iso(self._collected.at)
        if container := order.sac.get(3):
            self._details["container"] = container
        self._may_be_diluted, self._is_unused = (
            bool(order.sac or order.tcds),
            order.is_prior or order.is_quality_control,
        )
        self._number = self._details.get("filler") or self._details.get("placer") or self._details.get("specimen")

    def read(self, section: Section, obx: Segment) -> None:
        order, envelope, raw = self._order, section.envelope, obx.first_fields(30)
        code = raw[11] if raw[11] in STATUSES else obx.get(11).upper()
        if (raw[29] or code == "O" or "S_" in raw[3] or self._is_unused) and (
            reason := _not_a_result(obx, order, code)
        ):
            section.skip(f"OBX: {reason}")
            return
        status = STATUSES.get(code or order.obr.get(25).upper(), None if code else "unknown")
        if status is None:
            raise refusal("table", "is not a result status of table 0085", obx, 11)
        term = datatypes.term("observation", self._source, obx.delimiters, raw[3], raw[6], self._specimen)
        if not term.codings:
            if obx.get(2) not in ("TX", "FT", "ST", "ED", "RP"):
                raise refusal("missing", "a result needs a code", obx, 3)
            # A line of a report. It does not take the order's code, which would make it that test's value.
            term = replace(term, codings=(Coding("", "", f"Report text: {order.obr.get(4, 2) or order.obr.get(4)}"),))
        first = term.codings[0]
        if self._analyzer:
            term = replace(
                term, codings=(*term.codings, *(Coding("", it) for it in self._analyzer.order_codes(first.code)))
            )

        number: float | None
        comparator, text, value_code = None, None, ""
        if raw[2] == "NM" and not envelope.source.decimal_comma and PLAIN_NUMBER.fullmatch(raw[5]):
            number = float(raw[5])  # as most are
        else:
            number, comparator, text, unit, value_code = read_value(obx, envelope.zone, envelope.source.decimal_comma)
            term = replace(term, units=(unit,)) if unit else term
        if comparator is None and ("<" in raw[8] or ">" in raw[8]) and (number is not None or not text):
            # Table 0078: off the instrument's scale, so the number is the end of that scale.
            comparator = next((repeat[0] for repeat in obx.repeats(8) if repeat[0] in ("<", ">")), None)
        moment = (section.time(obx, 14) if raw[14] else None) or self._collected
        moment = moment or section.time_or_message(section.time(order.obr, 7) or section.time(order.spm, 17), obx)
        details = self._details.copy()
        if self._may_be_diluted and (dilution := order.dilution_of(obx)):
            details["dilution"] = str(dilution)
        if value_code:
            details["value_code"] = value_code
        of = self._number or f"{section.patient}|{moment.at}"
        fact = Fact(
            "observation",
            section.key(self._source, of, first.code or first.display, raw[4], at=moment.at),
            term,
            "withdrawn" if raw[5] == NULL else status,
            value=number,
            comparator=comparator,
            text=text,
            details=details,
            flags=() if self._resulted_at else ("no_result_time",),
        )
        section.add(fact, moment, self._resulted_at)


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
