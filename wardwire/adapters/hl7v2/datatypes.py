"""HL7 v2 data types: times, coded elements and observation values."""

import re
from datetime import timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple

from wardwire.adapters.hl7v2.message import Delimiters, Segment
from wardwire.timeline.facts import Coding, Domain, Term
from wardwire.timeline.instants import SECOND, Instant, When, iso, to_datetime, when
from wardwire.timeline.numbers import read_number
from wardwire.timeline.systems import system_uri

_DTM = re.compile(
    r"(\d{4})(?:(\d\d)(?:(\d\d)(?:(\d\d)(?:(\d\d)(?:(\d\d)(?:\.?(\d{1,9}))?)?)?)?)?)?(?:([+-]\d\d):?([0-5]\d)|(Z))?",
    re.ASCII,
)
PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(?:\.[0-9]{1,15})?")
_PUNCTUATION = re.compile(r"(?<=^\d{4})-(?=\d\d-)|(?<=^\d{4}-\d\d)-|(?<=^.{10})[T ]|(?<=^\d{8})[T ]|:(?=\d\d)")


def read_time(text: str, zone: tzinfo, written_at: Instant | None) -> tuple[When, tzinfo | None]:
    """A DTM, and its own offset if it has one. ValueError if it is not a time."""
    # When it was written matters only in the hour that autumn repeats.
    found = _read_time(text, zone, None)
    return _read_time(text, zone, written_at) if "repeated_hour" in found[0].flags else found


@lru_cache(maxsize=16384)
def _read_time(text: str, zone: tzinfo, written_at: Instant | None) -> tuple[When, tzinfo | None]:
    # The standard has no punctuation in a time. Some senders add ISO 8601's, which leaves no doubt of the meaning.
    match = _DTM.fullmatch(text) or _DTM.fullmatch(_PUNCTUATION.sub("", text[:19]) + text[19:])
    if not match:
        raise ValueError("not a DTM")
    *digits, fraction, hours, minutes, zulu = match.groups()
    parts = [int(part) for part in digits if part]
    if fraction:
        parts.append(int(fraction.ljust(6, "0")[:6]))
    offset = None
    if hours or zulu:
        offset = timezone(timedelta(hours=int(hours or 0), minutes=int(hours[0] + minutes if hours else 0)))
    return when(parts, offset or zone, written_at), offset


def write_time(instant: Instant) -> str:
    return _write_second(instant // SECOND)


@lru_cache(maxsize=16)
def _write_second(second: int) -> str:
    return to_datetime(second * SECOND).strftime("%Y%m%d%H%M%S+0000")


def _codings(raw: str, marks: Delimiters) -> tuple[Coding, ...]:
    parts = [marks.unescape(part).strip() for part in raw.partition(marks.repeat)[0].split(marks.component)] + [""] * 12
    codings = [
        Coding(system_uri(parts[at + 2]), parts[at], parts[at + 1]) for at in (0, 3, 9) if parts[at] or parts[at + 1]
    ]
    return tuple(codings) or ((Coding("", "", parts[8]),) if parts[8] else ())


def codings(segment: Segment, field: int) -> tuple[Coding, ...]:
    """A CE, CWE or CNE: up to three codes for one thing."""
    return _codings(segment.raw(field), segment.delimiters)


@lru_cache(maxsize=16384)
def term(domain: Domain, source: str, marks: Delimiters, code: str, unit: str = "", specimen: str = "") -> Term:
    """From raw fields, since a feed repeats a few hundred of them without end."""
    if re.match(r"x?10\W\d", unit) and marks.component in unit[2:4]:
        # "10^9/L" with its caret left unescaped.
        unit = unit.replace(marks.component, "*", 1)
    spellings = (spelling for coding in _codings(unit, marks) for spelling in (coding.code, coding.display))
    return Term(domain, source, _codings(code, marks), tuple(dict.fromkeys(filter(None, spellings))), specimen)


class Value(NamedTuple):
    number: float | None = None
    comparator: str | None = None
    text: str | None = None
    unit: str = ""  # if it was written after the number
    code: str = ""


def read_value(obx: Segment, zone: tzinfo, decimal_comma: bool | None) -> Value:
    """OBX-5 by its type in OBX-2. Whatever is not plainly one number is kept as text."""
    raw = obx.raw(5)
    value_type, marks = obx.get(2).upper(), obx.delimiters
    if not raw:
        return Value()
    if value_type in ("CE", "CWE", "CNE", "CF"):
        answers = [found for repeat in raw.split(marks.repeat) if (found := _codings(repeat, marks))]
        text = "; ".join(next((it.display for it in answer if it.display), answer[0].code) for answer in answers)
        return Value(text=text or None, code=answers[0][0].code if len(answers) == 1 else "")
    if value_type == "ED" or (len(raw) > 100_000 and value_type not in ("TX", "FT")):
        return Value(text=f"(embedded data of {len(raw)} characters, kept in the journal)")
    if value_type in ("SN", "NM") and marks.component in raw and marks.repeat not in raw:
        comparator, first, separator, second = (obx.get(5, component) for component in (1, 2, 3, 4))
        text = comparator + first + separator + second
        # A number without the leading empty comparator must not run into what follows it.
        if comparator.strip("<>=") or separator.isdigit():
            return Value(text=obx.text(5).strip(marks.component) or None) if first else _number(comparator, obx, None)
        return Value(text=text) if separator or second else _number(text, obx, decimal_comma)
    text = obx.text(5)
    if value_type in ("TS", "DTM"):
        try:
            moment = read_time(obx.get(5), zone, None)[0]
        except ValueError:
            return Value(text=text or None)
        return Value(text=text if "date_only" in moment.flags else iso(moment.at))
    if value_type in ("NM", "SN", "ST", "TX", "FT", ""):
        value = _number(text, obx, decimal_comma)
        # A string of digits may be an identifier, whose leading zeros matter.
        return value if value_type in ("NM", "SN") else value._replace(text=text or None)
    return Value(text=text or None)


def _number(text: str, obx: Segment, decimal_comma: bool | None) -> Value:
    unit = obx.get(6)
    number = read_number(text, unit=unit, decimal_comma=decimal_comma)
    if number is None:
        return Value(text=text or None)
    return Value(number.value, number.comparator, unit="" if unit else number.unit)
