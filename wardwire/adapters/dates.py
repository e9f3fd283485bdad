"""Dates as spreadsheets and warehouses spell them, to ISO 8601. What could be two dates is refused."""

import re
from datetime import UTC
from functools import lru_cache

from wardwire.timeline.instants import parse_iso

_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_TIME = re.compile(
    r"(?:[T\s]|,\s|(?<=\d{4}):)\s*(\d{1,2}):(\d\d)(?::(\d\d)([.,]\d+)?)?"
    r"\s*(?:([AP])\.?M\.?)?\s*(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?$",
    re.IGNORECASE | re.ASCII,
)
_COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)(?:T?(\d\d)(\d\d)(\d\d)?)?(Z|[+-]\d{4})?", re.ASCII)


@lru_cache(maxsize=65536)
def to_iso(text: str, order: str | None) -> str:
    """`order` is "dmy" or "mdy", for a date that has its year last. ValueError says what is wrong."""
    if compact := _COMPACT.fullmatch(text):
        year, month, day, hour, minute, second, offset = compact.groups()
        iso = f"{year}-{month}-{day}" + (f"T{hour}:{minute}:{second or '00'}{offset or ''}" if hour else "")
    else:
        time = _TIME.search(text)
        iso = _date(text[: time.start()] if time else text, order) + (_time(time) if time else "")
    try:
        parse_iso(iso, UTC)
    except (ValueError, OverflowError):
        raise ValueError("is not a date or time that exists") from None
    return iso


def _date(text: str, order: str | None) -> str:
    words = re.findall(r"\d+|[a-z]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.lower()), re.ASCII)
    numbers = [word for word in words if word.isdigit()]
    named = [at for word in words for at, month in enumerate(_MONTHS, 1) if len(word) >= 3 and month.startswith(word)]
    if len(words) != 3 or len(numbers) + len(named) != 3 or len(named) > 1:
        raise ValueError("is not a date, such as 2026-03-01 16:55")
    if 4 not in (len(numbers[0]), len(numbers[-1])):
        raise ValueError("has no four-digit year")
    if named:
        (day, year), month = sorted(map(int, numbers)), named[0]
    elif len(numbers[0]) == 4:
        year, month, day = map(int, numbers)
    else:
        first, second, year = map(int, numbers)
        if order is None and first != second and max(first, second) <= 12 and "." not in text:
            raise ValueError('could be day first or month first; set date_order = "dmy" or "mdy" in the column map')
        day, month = (second, first) if order == "mdy" or (order is None and second > 12) else (first, second)
    return f"{year:04}-{month:02}-{day:02}"


def _time(time: re.Match[str]) -> str:
    hour, minute, second, fraction, half, offset = time.groups()
    hours = int(hour) % 12 + 12 * (half.upper() == "P") if half and int(hour) <= 12 else int(hour)
    zone = "" if not offset else "Z" if offset.isalpha() else offset
    return f"T{hours:02}:{minute}:{second or '00'}{(fraction or '').replace(',', '.').rstrip('0').rstrip('.')}{zone}"
