"""Where "now" comes from."""

import time

from wardwire.timeline.instants import DAWN, Instant


def wall_time() -> Instant:
    return time.time_ns() // 1000


class Clock:
    """The wall clock. A test passes one that it sets by hand."""

    follows_feed = False

    def now(self) -> Instant:
        return wall_time()

    def arrival(self, sent_at: Instant | None) -> Instant:
        """The time to stamp on a message that has just come."""
        return self.now()

    def reach(self, instant: Instant) -> None:
        """The engine has dealt with a message that arrived at this time."""


class FeedClock(Clock):
    """For replays: a message arrives at its own time, and it is the time of the last message dealt with."""

    follows_feed = True

    def __init__(self) -> None:
        self._now = DAWN

    def now(self) -> Instant:
        return self._now

    def arrival(self, sent_at: Instant | None) -> Instant:
        return DAWN if sent_at is None else sent_at

    def reach(self, instant: Instant) -> None:
        if instant != DAWN:
            self._now = instant
