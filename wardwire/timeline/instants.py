"""Time as whole microseconds since 1970 in UTC, so that clock changes cannot bend an interval."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple, TypeAlias

Instant: TypeAlias = int

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def from_datetime(moment: datetime) -> Instant:
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(instant: Instant) -> datetime:
    return _EPOCH + timedelta(microseconds=instant)


# Bounds for "has always been known" and "is not known yet". Every time that we read lies strictly between them.
DAWN = from_datetime(datetime(1700, 1, 1, tzinfo=UTC))
NEVER = from_datetime(datetime(9000, 1, 1, tzinfo=UTC))


@lru_cache(maxsize=4096)
def iso(instant: Instant) -> str:
    return to_datetime(instant).isoformat()[:-6] + "Z"


class When(NamedTuple):
    """A time as a sender wrote it. A date stands for the whole day, from `at` to `until`."""

    at: Instant
    until: Instant
    flags: tuple[str, ...] = ()


def when(parts: list[int], zone: tzinfo, written_at: Instant | None = None) -> When:
    """Place year, month, ... microsecond (as many as were written) in a zone; ValueError if there is no such time.

    An autumn clock change repeats an hour. Its second pass is meant only if the time was written down within an
    hour of that pass; otherwise we take the first. Both are flagged.
    """
    if not 1800 <= parts[0] <= 8000:
        raise ValueError("year is out of range")
    if len(parts) <= 3:
        return _whole_days(parts, zone)
    year, month, day, hour, minute, second, microsecond = (*parts, 0, 0, 0)[:7]
    # A leap second is legal in both standards and absent from Python's calendar.
    local = datetime(year, month, day, hour, minute, 59 if second == 60 else second, microsecond, zone)
    first = from_datetime(local)
    repeat = from_datetime(local.replace(fold=1))
    if repeat <= first:
        return When(first, first)
    chosen = repeat if written_at is not None and -5 * MINUTE <= written_at - repeat < HOUR else first
    return When(chosen, chosen, ("repeated_hour",))


def _whole_days(parts: list[int], zone: tzinfo) -> When:
    year, month, day = (*parts, 1, 1)[:3]
    start = datetime(year, month, day, tzinfo=zone)
    if len(parts) == 3:
        end = start + timedelta(days=1)
    else:
        end = (start + timedelta(days=31 if len(parts) == 2 else 366)).replace(day=1)
    return When(from_datetime(start), from_datetime(end), ("date_only",))


_ISO_DATE = re.compile(r"(\d{4})(?:-(\d\d)(?:-(\d\d))?)?", re.ASCII)


def parse_iso(text: str, zone: tzinfo, written_at: Instant | None = None) -> When:
    """Read an ISO 8601 date, or date and time. `zone` applies where the text has no offset."""
    if len(text) <= 10:
        date = _ISO_DATE.fullmatch(text)
        if not date:
            raise ValueError("not an ISO 8601 date")
        return when([int(part) for part in date.groups() if part], zone)
    moment = datetime.fromisoformat(text if text[16:19] != ":60" else text[:17] + "59" + text[19:])
    if moment.tzinfo is None or not 1800 <= moment.year <= 8000:
        return when([*moment.timetuple()[:6], moment.microsecond], zone, written_at)
    instant = from_datetime(moment)
    return When(instant, instant)
