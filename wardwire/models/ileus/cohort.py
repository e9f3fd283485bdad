"""Which operation a patient is being followed after, and from when."""

from msgspec.structs import replace

from wardwire.timeline.facts import Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, HOUR, Instant

SURGERY = "colorectal_surgery"
# Procedure codes that are this close together describe one visit to the theatre.
_ONE_OPERATION = 12 * HOUR
_AS_BOOKED = 36 * HOUR  # an operation that starts this near a booking is the one that was booked


def _start(surgery: Fact) -> Instant:
    return surgery.known_at if surgery.observed_at is None else surgery.observed_at


def time_zero(surgery: Fact) -> Instant:
    """The end of surgery, or the only time that it has. A bare date counts from the end of that day."""
    return (surgery.ended_at or _start(surgery)) + (DAY if "date_only" in surgery.flags else 0)


def is_booking(fact: Fact) -> bool:
    return fact.kind == "appointment" or fact.status == "planned"


def surgeries(timeline: Timeline) -> list[Fact]:
    """Performed or booked. A booking with no date is a waiting list."""
    found = (it for it in timeline.milestones if SURGERY in it.groups and it.kind in ("procedure", "appointment"))
    return [it for it in found if it.observed_at is not None or not is_booking(it)]


def operation(timeline: Timeline, surgery: Fact) -> list[Fact]:
    """The procedures of one visit to the theatre or, until there are any, its bookings."""
    near = [it for it in surgeries(timeline) if abs(_start(it) - _start(surgery)) <= _AS_BOOKED]
    performed = [it for it in near if not is_booking(it)]
    exact = [it for it in performed if abs(_start(it) - _start(surgery)) <= _ONE_OPERATION]
    return exact or (performed if is_booking(surgery) else []) or [it for it in near if is_booking(it)]


def latest_surgery(timeline: Timeline) -> Fact | None:
    """The last to have begun, else the next; a second operation starts again from zero.

    A booking stays the anchor once it is performed, so that its episode goes on. It then takes the real times.
    """
    known = surgeries(timeline)
    latest = next((it for it in reversed(known) if _start(it) <= timeline.now), next(iter(known), None))
    if latest is None:
        return None
    over = [
        it for it in operation(timeline, latest) if not is_booking(it) and (it.status != "in-progress" or it.ended_at)
    ]
    done = min(over, key=lambda it: ("date_only" in it.flags, it.ended_at is None, it.known_at, it.key), default=None)
    bookings = (it for it in known if is_booking(it) and abs(_start(it) - _start(done or latest)) <= _AS_BOOKED)
    # One that was entered after the operation is paperwork, unless it has the time of day that the operation lacks.
    booking = min(
        (
            it
            for it in bookings
            if not done or it.seq < done.seq or "date_only" in done.flags or it.known_at <= done.known_at
        ),
        key=lambda it: (it.known_at, it.key),
        default=None,
    )
    if booking is None or done is None:
        return booking or done
    if "date_only" in done.flags and 0 <= _start(booking) - _start(done) < DAY:
        return booking
    length = 0 if "date_only" in done.flags else (booking.ended_at or _start(booking)) - _start(booking)
    return replace(
        booking, observed_at=done.observed_at, ended_at=done.ended_at or _start(done) + length, flags=done.flags
    )


def open_surgery(timeline: Timeline) -> Fact | None:
    surgery = latest_surgery(timeline)
    return surgery if surgery and not timeline.has_died and onset(timeline, surgery) is None else None


def onset(timeline: Timeline, surgery: Fact) -> Instant | None:
    onsets = (
        # A diagnosis with only a date began at some time in that day.
        max(fact.observed_at, _start(surgery))
        for fact in timeline.of_kind("condition", "ileus")
        if fact.status != "provisional"
        and fact.observed_at is not None
        and fact.observed_at + (DAY if "date_only" in fact.flags else 0) > _start(surgery)
    )
    return min(onsets, default=None)


def is_discharged(timeline: Timeline, surgery: Fact) -> bool:
    stays = timeline.of_kind("encounter")
    ended = [
        stay
        for stay in stays
        if stay.status == "finished"
        and (stay.ended_at or DAWN) <= timeline.now
        and (
            (stay.encounter is not None and stay.encounter == surgery.encounter)
            or (stay.details.get("class") == "inpatient" and (stay.ended_at or DAWN) >= _start(surgery))
        )
    ]
    still_in = (
        stay
        for stay in stays
        if stay.status not in ("finished", "planned")
        and stay.details.get("class") != "outpatient"
        and (stay.observed_at or DAWN) > _start(surgery) - 90 * DAY  # older ones were never closed by their sender
    )
    return bool(ended) and not any(still_in)
