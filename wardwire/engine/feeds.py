"""Whether the feeds are alive, and whether they are up to date."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from wardwire.engine.clock import Clock
from wardwire.engine.intake import Arrival
from wardwire.engine.store import tables
from wardwire.engine.store.statements import upsert
from wardwire.timeline.instants import DAWN, MINUTE, SECOND, Instant

_LATE = 15 * MINUTE
_QUIET = 2 * SECOND  # after a late message, in case more of the sender's queue follows
_RECONNECT = 10 * SECOND  # after downtime, for senders to notice that we are back
_LONGEST_WAIT = 10 * MINUTE  # since a sender whose clock is slow always looks late


class Feeds:
    def __init__(self, connection: Connection, clock: Clock) -> None:
        self.clock = clock
        self._heard: dict[str, Instant] = dict(connection.execute(select(tables.feed)).all())
        self._unsaved: set[str] = set()
        now = clock.now()
        was_down = bool(self._heard) and now - max(self._heard.values()) > _LATE and not clock.follows_feed
        self._behind_from, self._behind_until = (now, now + _RECONNECT) if was_down else (DAWN, DAWN)

    def hear(self, arrival: Arrival) -> None:
        entry, reading = arrival
        self._heard[entry.source] = max(entry.received_at, self._heard.get(entry.source, DAWN))
        self._unsaved.add(entry.source)
        if reading.sent_at is not None and entry.received_at - reading.sent_at > _LATE:
            if entry.received_at > self._behind_until:
                self._behind_from = entry.received_at
            self._behind_until = max(self._behind_until, entry.received_at + _QUIET)

    def save(self, connection: Connection) -> None:
        upsert(connection, tables.feed, [{"source": it, "heard_at": self._heard[it]} for it in self._unsaved])
        self._unsaved.clear()

    def is_catching_up(self, now: Instant) -> bool:
        """While a sender empties its queue, the schedule waits, so that one score is made from all of it."""
        return self._behind_from <= now < min(self._behind_until, self._behind_from + _LONGEST_WAIT)

    def silent(self, limits: Mapping[str, float], now: Instant) -> list[str]:
        """Of these sources, each with its minutes, those not heard from in that time."""
        return [
            name
            for name, minutes in limits.items()
            if not any(
                name in (it, it.partition("@")[0]) and now - at <= minutes * MINUTE for it, at in self._heard.items()
            )
        ]
