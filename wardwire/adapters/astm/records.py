"""LIS2 records: results and host queries in, and work out. Fields are numbered with the record's letter as 1."""

import re
from collections.abc import Sequence
from datetime import tzinfo

from wardwire.adapters.analyzers import Analyzer, Work
from wardwire.adapters.hl7v2.datatypes import read_time
from wardwire.adapters.hl7v2.message import Delimiters, Segment
from wardwire.adapters.sources import APPLICATION, Sources
from wardwire.timeline.facts import Coding, Fact, Term
from wardwire.timeline.instants import DAWN, NEVER, Instant, When, to_datetime
from wardwire.timeline.numbers import read_number
from wardwire.timeline.reading import Chart, Reading, Refusal

#
_STATUSES = {
    "F": "final",
    "V": "final",
    "R": "final",
    "C": "corrected",
    "X": "cancelled",
    "I": "pending",
    "": "unknown",
}
_STATUSES |= dict.fromkeys("PSWMN", "preliminary")
_TO_ESCAPE = str.maketrans(
    {"&": "&E&", "|": "&F&", "\\": "&R&", "^": "&S&"} | dict.fromkeys(map(chr, (*range(32), 127)), " ")
)


def tokenize(raw: bytes, encoding: str | None = None) -> list[Segment]:
    """As HL7 segments, with a spare first field so that the numbers are the standard's."""
    try:
        lines = re.split(r"\r\n?|\n", raw.decode(encoding or "latin-1"))
    except UnicodeDecodeError as error:
        raise Refusal("datatype", f"byte {error.start} is not {encoding}; set this analyzer's encoding") from None
    marks = lines[0][1:5]
    if lines[0][:1] != "H" or len(set(marks)) < 4 or any(mark.isalnum() for mark in marks):
        raise Refusal("structure", "a message must begin with an H record that gives four delimiters, such as |\\^&")
    # The order is field, repeat, component, escape, which is not HL7's.
    delimiters = Delimiters(marks[0], marks[2], marks[1], marks[3], "\r", encoding=encoding or "latin-1")
    return [
        Segment([line[0].upper(), *line.split(marks[0])], delimiters, number, number + 1)
        for number, line in enumerate(lines)
        if line
    ]


def read(raw: bytes, sources: Sources, name: str, arrived_at: Instant | None) -> Reading:
    """Never raises for bad input. A result goes to the patient whose order has its tube, whatever P says."""
    reading, source = Reading(name, "ASTM"), sources.get(name)
    analyzer, zone = sources.analyzers.get(name), sources.zone(source)
    try:
        if analyzer is None:
            raise Refusal("missing", f"there is no [analyzers.{name}] in wardwire.toml")
        records = tokenize(raw, source.encoding)
        sent = _time(records[0], 14, zone, arrived_at)
    except Refusal as refused:
        return reading.refuse(refused.problem)
    reading.sent_at, reading.is_test = sent.at if sent else None, records[0].get(12).upper() in ("T", "D")
    order = None
    for record in records:
        try:
            if record.name in ("P", "O"):
                order = record if record.name == "O" else None
            elif record.name == "Q" and record.get(13) != "A":  # A cancels a query
                reading.queries += filter(
                    None, (_component(it, analyzer.query_component) for it in _repeats(record, 3))
                )
            elif record.name == "R" and order and (order.get(12) == "Q" or records[0].get(12) == "Q"):
                reading.skipped["R: quality control"] += 1
            elif record.name == "R":
                if order is None or not order.get(3):
                    raise Refusal(
                        "missing", "a result must follow an order with a specimen id", record.place(), record.line
                    )
                fact = _result(record, order, reading, analyzer, zone, source.decimal_comma, arrived_at)
                reading.charts.append(Chart([], [fact], place=order.place(3), specimen=order.get(3)))
        except Refusal as refused:
            reading.problems.append(refused.problem)
    return reading


def _repeats(record: Segment, field: int) -> list[list[str]]:
    return [[record.delimiters.unescape(part).strip() for part in repeat] for repeat in record.repeats(field)]


def _component(components: Sequence[str], number: int) -> str:
    return components[number - 1] if number <= len(components) else ""


def _time(record: Segment, field: int, zone: tzinfo, written_at: Instant | None) -> When | None:
    try:
        return read_time(text, zone, written_at)[0] if (text := record.get(field)) else None
    except ValueError:
        raise Refusal(
            "datatype", "is not a time of the form YYYYMMDDHHMMSS", record.place(field), record.line
        ) from None


def _result(
    record: Segment,
    order: Segment,
    reading: Reading,
    analyzer: Analyzer,
    zone: tzinfo,
    comma: bool | None,
    arrived_at: Instant | None,
) -> Fact:
    code, status, text = record.get(3, 4) or record.get(3), _STATUSES.get(record.get(9).upper()), record.get(4)
    if not code or status is None:
        raise Refusal(
            "table", "needs a test code in field 3, and a known status in field 9", record.place(), record.line
        )
    completed = _time(record, 13, zone, arrived_at)
    moment = _time(order, 8, zone, arrived_at) or completed
    number, flag = read_number(text, unit=record.get(5), decimal_comma=comma), record.get(7)
    details: dict[str, str | None] = {"specimen": order.get(3)}
    reported = record.get(3, analyzer.dilution_component)
    if factor := next((it for it, said in analyzer.dilution_codes.items() if reported and said == reported), None):
        details["dilution"] = str(factor)
    codings = (Coding("", code), *(Coding("", it) for it in analyzer.order_codes(code)))
    return Fact(
        "observation",
        f"astm|{reading.source}|{order.get(3)}|{code}",
        Term("observation", reading.source, codings, (record.get(5),) if record.get(5) else ()),
        status,
        observed_at=moment.at if moment else reading.sent_at,
        known_at=reading.sent_at or NEVER,
        revised_at=completed.at if completed else reading.sent_at or DAWN,
        value=number.value if number else None,
        comparator=(number.comparator if number else None) or (flag if flag in ("<", ">") else None),
        text=None if number else text or None,
        details=details,
    )


def write_work(
    specimen: str, work: Sequence[Work], analyzer: Analyzer, now: Instant, zone: tzinfo, *, is_test: bool
) -> bytes:
    """H, P, O and L. With no work, the O record says that the tube is not known."""

    def test(it: Work) -> str:
        code, dilution = (
            text.translate(_TO_ESCAPE)
            for text in (analyzer.test_code(it.order) or "", analyzer.dilution_codes[it.factor])
        )
        return f"^^^{code}{'^' * (analyzer.dilution_component - 4)}{dilution}".rstrip("^")

    priority = "S" if any(it.order.details.get("priority") == "stat" for it in work) else "R"
    is_rerun = any(it.is_rerun for it in work)
    # O-12: N is a new order, A adds to a tube's tests. O-26: O is an order, Q answers a query, Y has no order.
    order = {2: "1", 3: specimen.translate(_TO_ESCAPE), 5: "\\".join(map(test, work)), 6: priority}
    order |= {12: "A" if is_rerun else "N", 26: "O" if is_rerun else "Q" if work else "Y"}
    stamp = to_datetime(now).astimezone(zone).strftime("%Y%m%d%H%M%S")
    header = {2: "\\^&", 5: APPLICATION, 12: "T" if is_test else "P", 13: "LIS2-A2", 14: stamp}
    records = (("H", header), ("P", {2: "1"}), ("O", order), ("L", {2: "1", 3: "N"}))
    lines = (
        "|".join([letter, *(fields.get(at, "") for at in range(2, max(fields) + 1))]) for letter, fields in records
    )
    return ("\r".join(lines) + "\r").encode("latin-1", "replace")
