"""Emptying the outbox for one destination."""

import logging
import secrets
import time
from collections.abc import Callable

from sqlalchemy import Connection

from wardwire.adapters.outbound import Transport
from wardwire.engine.clock import Clock, wall_time
from wardwire.engine.store import outbox
from wardwire.engine.store.database import Database
from wardwire.engine.store.outbox import Letter
from wardwire.engine.store.statements import get_setting
from wardwire.timeline.instants import DAWN, SECOND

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
        *,
        is_shared: bool = True,
    ) -> None:
        """Unless `is_shared`, only this node can reach the destination, and so it needs no turn."""
        self._on_sent = on_sent
        self._database, self._destination, self._transport, self._clock = database, destination, transport, clock
        self._failures = 0
        self._rests_until = 0.0
        self._claim = database.claim(f"delivery to {destination}" if is_shared else secrets.token_hex())
        with database.read() as connection:
            self._restored_at = int(get_setting(connection, "restored_at") or DAWN)
        # A replayed feed runs through hours while one letter is sent, which is no delay of the receiver's.
        # So on a feed's clock, a letter can go stale only if it has had to wait for a receiver that failed.
        self._stale_through = 0

    def step(self) -> bool:
        """Deal with one letter, and say whether there may be more to do at once."""
        if time.monotonic() < self._rests_until or not self._claim.is_held():
            return False
        with self._database.read() as connection:
            if outbox.next_letter(connection, self._destination, wall_time()) is None:
                return False
        with self._database.write() as connection:
            letter = self._take(connection)
        if letter is None:
            return True
        receipt = self._transport.send(letter.payload, in_doubt=letter.in_doubt)
        with self._database.write() as connection:
            if self._failures:
                self._stale_through = outbox.last_id(connection)
            if receipt.was_unsent or receipt.outcome == "refused":
                outbox.mark_unsent(connection, letter)
            if receipt.outcome == "failed":
                self._failures += 1
                self._rests_until = time.monotonic() + max(_pause(self._failures) / SECOND, receipt.retry_after_s)
                # Longer than the courier's own rest, so that a letter that always fails lets others by.
                retry_at = wall_time() + max(2 * _pause(letter.attempts + 1), round(receipt.retry_after_s * SECOND))
                outbox.postpone(connection, letter, retry_at, receipt.detail)
            else:
                self._failures = 0
                state = "sent" if receipt.outcome == "accepted" else receipt.outcome
                outbox.settle(connection, letter, self._destination, state, receipt.detail)
        if receipt.outcome == "accepted" and self._on_sent:
            self._on_sent(letter.id)
        if receipt.outcome != "accepted":
            log.warning("delivery %d to %s %s: %s", letter.id, self._destination, receipt.outcome, receipt.detail)
        return True

    def _take(self, connection: Connection) -> Letter | None:
        for _ in range(100):
            letter = outbox.next_letter(connection, self._destination, wall_time())
            if letter is None:
                break
            if letter.called_for_at <= self._restored_at:
                outbox.mark_tried(connection, letter)
                outbox.settle(connection, letter, self._destination, "held", "it may have been sent before the restore")
            elif (state := self._reason_to_drop(connection, letter)) == "expired" and letter.is_retraction:
                outbox.settle(
                    connection, letter, self._destination, "held", "it takes a result back, and never got through"
                )
            elif state:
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
        self._claim.close()
        self._transport.close()


def _pause(failures: int) -> int:
    return min(_FIRST_PAUSE << min(failures - 1, 16), _LONGEST_PAUSE)
