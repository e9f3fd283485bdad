"""Emptying the outbox for one destination."""

import logging
from collections.abc import Callable

from sqlalchemy import Connection

from wardwire.adapters.outbound import Transport
from wardwire.engine.clock import Clock, wall_time
from wardwire.engine.store import outbox
from wardwire.engine.store.database import Database
from wardwire.engine.store.outbox import Letter
from wardwire.timeline.instants import SECOND

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = SECOND // 2, 15 * SECOND


class Courier:
    """An attempt is recorded before it is made. After a crash the same bytes go again, under the same id."""

    def __init__(
        self,
        database: Database,
        destination: str,
        transport: Transport,
        clock: Clock,
        on_sent: Callable[[int], None] | None = None,
    ) -> None:
        self._on_sent = on_sent
        self._database, self._destination, self._transport, self._clock = database, destination, transport, clock
        self._failures = 0
        self._rests_until = 0
        # A replayed feed runs through hours while one letter is sent, which is no delay of the receiver's.
        # So on a feed's clock, a letter can go stale only if it has had to wait for a receiver that failed.
        self._stale_through = 0

    def step(self) -> bool:
        """Deal with one letter, and say whether there may be more to do at once."""
        if wall_time() < self._rests_until:
            return False
        with self._database.read() as connection:
            if outbox.next_letter(connection, self._destination, wall_time()) is None:
                return False
        with self._database.write() as connection:
            letter = self._claim(connection)
        if letter is None:
            return True
        receipt = self._transport.send(letter.payload)
        with self._database.write() as connection:
            if self._failures:
                self._stale_through = outbox.last_id(connection)
            if receipt.outcome == "failed":
                self._failures += 1
                self._rests_until = wall_time() + _pause(self._failures)
                # Longer than the courier's own rest, so that a letter that always fails lets others by.
                retry_at = wall_time() + 2 * _pause(letter.attempts + 1)
                outbox.postpone(connection, letter, retry_at, receipt.detail)
            else:
                self._failures = 0
                state = "sent" if receipt.outcome == "accepted" else "refused"
                outbox.settle(connection, letter, self._destination, state, receipt.detail)
        if receipt.outcome == "accepted" and self._on_sent:
            self._on_sent(letter.id)
        if receipt.outcome != "accepted":
            log.warning("delivery %d to %s %s: %s", letter.id, self._destination, receipt.outcome, receipt.detail)
        return True

    def _claim(self, connection: Connection) -> Letter | None:
        for _ in range(100):
            letter = outbox.next_letter(connection, self._destination, wall_time())
            if letter is None:
                break
            if state := self._reason_to_drop(connection, letter):
                outbox.settle(connection, letter, self._destination, state)
            else:
                outbox.mark_tried(connection, letter)
                return letter
        return None

    def _reason_to_drop(self, connection: Connection, letter: Letter) -> str | None:
        if letter.is_retraction and not outbox.follows_an_attempt(connection, letter):
            return "needless"
        if not self._clock.follows_feed or self._failures or letter.attempts > 1 or letter.id <= self._stale_through:
            if letter.is_superseded:
                return "superseded"
            if letter.expires_at <= self._clock.now():
                return "expired"
        return None

    def close(self) -> None:
        self._transport.close()


def _pause(failures: int) -> int:
    return min(_FIRST_PAUSE << min(failures - 1, 16), _LONGEST_PAUSE)
