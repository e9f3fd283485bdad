"""Working through the backlog and the schedule, in the order that things happened."""

import logging
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from wardwire.engine.clock import Clock
from wardwire.engine.faults import describe
from wardwire.engine.feeds import Feeds
from wardwire.engine.filing import Filer
from wardwire.engine.intake import Arrival, Intake
from wardwire.engine.roster import HUNG, Roster, last_change, latest_changes
from wardwire.engine.scoring import Scoring
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, journal
from wardwire.engine.store.database import is_outage
from wardwire.engine.store.journal import Entry
from wardwire.engine.store.statements import get_setting, put_setting
from wardwire.engine.watchdog import Hung, Watchdog
from wardwire.models.bundle import BundleError
from wardwire.timeline.instants import DAWN, MINUTE, NEVER
from wardwire.timeline.reading import Problem

log = logging.getLogger(__name__)

# The journal waits while a transaction is open, so each is kept short.
_MOST_ENTRIES = 128
_MOST_REVIEWS = 32
_LATEST = 8  # of a batch's entries
_MOST_HANDED_OVER = 4096
_CLOCK_JUMP = 5 * MINUTE


class Worker:
    """An entry leaves the backlog in the transaction that stores its facts, decisions and outbox rows."""

    def __init__(
        self,
        site: Site,
        clock: Clock,
        destinations: Sequence[str],
        on_output: Callable[[str], None] = lambda destination: None,
    ) -> None:
        self._site, self._clock, self._destinations, self._on_output = site, clock, destinations, on_output
        self._intake, self._roster = Intake(site, clock), Roster(site)
        self._filer = Filer(site.config.limits.future_minutes)
        self._readings: dict[int, Arrival] = {}
        self._suspects = 0  # entries to take one at a time, to find the one that made a batch fail
        self.is_behind = False  # whether the last step may have left work
        site.settle_maps()
        self.deployments = self._roster.deployments()
        self._roster_version, self._watchdog = -1, Watchdog(site.config.limits.model_seconds)
        self._claim, self._term = site.database.claim("worker"), (0, "")
        self._latest = NEVER  # the time at the last step; at the first, the clock may have gone back while we were down
        with site.database.write() as connection:
            self._catch_up(connection)
            if not clock.follows_feed:
                put_setting(connection, "feed_time", "")
            self._feeds = Feeds(connection, clock)

    def _catch_up(self, connection: Connection) -> None:
        """With what an earlier run, or another node, has filed."""
        self._clock.reach(int(get_setting(connection, "feed_time") or DAWN))
        self.done_through = journal.filed_through(connection)

    def hand_over(self, arrivals: Sequence[Arrival]) -> None:
        """Save a second reading of entries that have just been journaled."""
        if len(self._readings) < _MOST_HANDED_OVER:
            self._readings.update({arrival.entry.seq: arrival for arrival in arrivals})

    def is_urgent(self, arrivals: Sequence[Arrival]) -> bool:
        """Whether any of them may call for a decision that somebody is waiting on, as a tube waits on its dilution."""
        kinds = {kind for it in self.deployments if not it.model.is_scheduled for kind, _ in it.model.triggers}
        return any(fact.kind in kinds for _, reading in arrivals for chart in reading.charts for fact in chart.facts)

    def warm_up(self) -> None:
        """Load what takes a second to load, so that the first order does not wait for it."""
        for bundle in filter(None, (deployment.bundle for deployment in self.deployments)):
            bundle.load_networks()

    def drain(self) -> None:
        while self.step():
            pass

    def step(self) -> bool:
        """Do one transaction's work, and say whether there was any. Raises only if the database does."""
        # Before looking at the backlog: whatever arrives after this look arrives after this time.
        now = self._clock.now()
        if not self._claim.is_held():
            with self._site.database.read() as connection:
                self._catch_up(connection)
            self._readings.clear()
            return False
        if now < self._latest - _CLOCK_JUMP and not self._clock.follows_feed:
            self._undo_the_future(now)
        self._latest = now
        with self._site.database.read() as connection:
            # Another node may have been the worker, or a patient may have been purged.
            if (term := (self._claim.terms, get_setting(connection, "purged_at") or "")) != self._term:
                self._term, self._filer, self._feeds = (
                    term,
                    Filer(self._site.config.limits.future_minutes),
                    Feeds(connection, self._clock),
                )
                self._catch_up(connection)
                now = self._clock.now()
            entries = journal.waiting(connection, 1 if self._suspects else _MOST_ENTRIES)
            self._follow_roster(connection)
            seq = journal.last_seq(connection)
            due = decisions.earliest(connection, (it.model.name for it in self.deployments))
        is_due = bool(due and due[2] <= now and not self._feeds.is_catching_up(now))
        self.is_behind = len(entries) == _MOST_ENTRIES or is_due or bool(self._suspects)
        if not entries and not is_due:
            return False
        arrivals = [self._readings.get(entry.seq) or self._intake.read_again(entry) for entry in entries]
        # Earlier ones too, since a hand-over can come just after the worker has read that entry for itself.
        for used in [seq for seq in list(self._readings) if entries and seq <= entries[-1].seq]:
            del self._readings[used]
        try:
            with self._site.database.write() as connection:
                # A node that has lost its claim may not know it yet.
                if self._site.database.is_shared and journal.filed_through(connection) + 1 != (
                    entries[0].seq if entries else seq + 1
                ):
                    return True
                scoring = self._work(connection, arrivals, now, seq)
        except Exception as error:
            self._filer = Filer(self._site.config.limits.future_minutes)
            if isinstance(error, Hung):
                log.error("model %s did not answer in time, and is stopped", error.model)
                self._roster.stop(error.model, HUNG)
            elif is_outage(error) or not entries:
                raise
            else:
                self._isolate(entries, error)
            self.is_behind = True
            return True
        self._suspects = max(self._suspects - 1, 0)
        for entry in entries:
            self._clock.reach(entry.received_at)
            self.done_through = entry.seq
        for destination in scoring.written_to:
            self._on_output(destination)
        return True

    def _undo_the_future(self, now: int) -> None:
        """What was decided while the clock ran ahead would otherwise stand, and block new scores, until that time."""
        with self._site.database.write() as connection:
            if retired := decisions.retire_after(connection, now + _CLOCK_JUMP, now):
                log.warning("the clock has gone back; %d decisions from the future no longer stand", retired)

    def close(self) -> None:
        self._watchdog.close()
        self._claim.close()

    def _follow_roster(self, connection: Connection) -> None:
        """Take up a promotion or a stop that another process has made."""
        if (version := last_change(connection)) == self._roster_version:
            return
        deployments = []
        for state in (it for it in latest_changes(connection).values() if it.model in self._site.models):
            try:
                deployments += self._roster.deploy(state)
            except BundleError as error:  # the feed and the other models must go on
                log.error("model %s is stopped: %s", state.model, error)
                deployments += self._roster.deploy(state._replace(mode="stopped"))
        self.deployments, self._roster_version = deployments, version

    def _work(self, connection: Connection, arrivals: list[Arrival], now: int, last_seq: int) -> Scoring:
        # Again under the write lock, so that nothing is queued after a stop has emptied the outbox.
        self._follow_roster(connection)
        patients, on_feed_time, feeds = self._site.patients(connection), self._clock.follows_feed, self._feeds
        scoring = Scoring(
            self._site,
            connection,
            patients,
            self._filer.facts,
            self.deployments,
            feeds,
            self._destinations,
            self._watchdog,
        )
        if not arrivals:
            scoring.run_due(now, now, last_seq, _MOST_REVIEWS)
            return scoring
        # The settings may have changed since it was acknowledged.
        refused = [(entry.seq, reading.problems[0]) for entry, reading in arrivals if reading.refused]
        journal.add_findings(connection, refused, is_held=True)
        batch = self._filer.file(connection, patients, self._site.mapper(connection), arrivals)
        scoring.prepare(min(entry.received_at for entry, _ in arrivals))
        for arrival, filed in zip(arrivals, batch, strict=True):
            arrived_at = filed.entry.received_at
            if on_feed_time:
                # A feed's clock jumps, and each step that it passes is decided at its own time.
                is_done = feeds.is_catching_up(arrived_at)
                while not is_done:
                    is_done = scoring.run_due(
                        arrived_at - 1, arrived_at if now == DAWN else now, filed.entry.seq - 1, _MOST_REVIEWS
                    )
            feeds.hear(arrival)
            if not on_feed_time and not feeds.is_catching_up(arrived_at):
                scoring.before(filed)
            scoring.after(filed)
            now = now if arrived_at == DAWN else arrived_at
        # Under a steady load the backlog is never empty, so the schedule gets a share. A tube does not wait for it.
        if not on_feed_time and not feeds.is_catching_up(now) and not self.is_urgent(arrivals[-_LATEST:]):
            scoring.run_due(now, now, batch[-1].entry.seq, _MOST_REVIEWS)
        feeds.save(connection)
        journal.dequeue(connection, batch[-1].entry.seq)
        if on_feed_time:
            put_setting(connection, "feed_time", str(now))
        return scoring

    def _isolate(self, entries: list[Entry], error: Exception) -> None:
        if len(entries) > 1:
            self._suspects = len(entries)
            return
        seq, self._suspects = entries[0].seq, 0
        log.error("journal entry %d is in quarantine: %s", seq, describe(error))
        with self._site.database.write() as connection:
            problem = Problem("internal", f"Wardwire failed to file it: {describe(error)}")
            journal.add_findings(connection, [(seq, problem)], is_held=True)
            journal.dequeue(connection, seq)
        self.done_through = seq
