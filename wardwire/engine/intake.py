"""From an item to a journal entry, and back."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from wardwire.adapters.files import Item
from wardwire.adapters.sources import DEFAULT_SOURCE
from wardwire.engine.clock import Clock, wall_time
from wardwire.engine.reader import Reader
from wardwire.engine.site import Site
from wardwire.engine.store import journal
from wardwire.engine.store.journal import Entry
from wardwire.timeline.reading import Reading

_LONGEST_NAME = 200


class Arrival(NamedTuple):
    entry: Entry
    reading: Reading


class Intake:
    def __init__(self, site: Site, clock: Clock | None = None) -> None:
        """Without a clock, what comes in is history."""
        self.senders = site.config.senders
        self._reader = Reader(self.senders, takes_test_data=site.is_test)
        self._clock = clock

    def receive(self, item: Item, source: str = DEFAULT_SOURCE, request: str = "") -> Arrival:
        clock = self._clock
        arrived_at = None if clock is None or clock.follows_feed else clock.now()
        reading = self._reader.read(item, source, request, arrived_at)
        entry = Entry(
            received_at=wall_time() if clock is None else arrived_at or clock.arrival(reading.sent_at),
            is_live=clock is not None,
            is_refused=reading.refused,
            is_damaged=item.problem is not None,
            format=item.format,
            source=_name(reading.source),
            # Left out where it can be, so that a resource is the same entry by PUT, by POST or from a file.
            request=request.replace("\0", "") if reading.needs_request or reading.refused else "",
            origin=f"{item.path} line {item.line}" if item.line else item.path,
            message_type=_name(reading.message_type),
            control_id=_name(reading.control_id),
            repeats=None,
            raw=item.raw,
        )
        return Arrival(entry, reading)

    def read_again(self, entry: Entry) -> Arrival:
        arrived_at = entry.received_at if entry.is_live else None
        return Arrival(entry, self._reader.read(Item(entry.format, entry.raw), entry.source, entry.request, arrived_at))


def _name(text: str) -> str:
    """PostgreSQL takes no NUL in a text, and one bad entry would fail all that are committed with it."""
    return text[:_LONGEST_NAME].replace("\0", "")


def record(connection: Connection, arrivals: Sequence[Arrival]) -> list[Arrival]:
    """Journal them, with what was wrong with each. Returns those that are new and have something to file."""
    is_new = journal.append(connection, [arrival.entry for arrival in arrivals])
    new = [arrival for arrival, fresh in zip(arrivals, is_new, strict=True) if fresh]
    problems = ((entry.seq, problem) for entry, reading in new for problem in reading.problems)
    journal.add_findings(connection, problems, is_held=True)
    return [arrival for arrival in new if not arrival.reading.refused]


def admit(connection: Connection, arrivals: Sequence[Arrival]) -> list[Arrival]:
    """Journal live arrivals, and put the new ones in the backlog."""
    new = record(connection, arrivals)
    journal.enqueue(connection, (entry for entry, _ in new))
    return new
