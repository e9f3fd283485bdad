"""Running the models on what has been filed, and on what has fallen due, within one transaction."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

from msgspec.structs import replace
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from wardwire.engine import routes, tasks
from wardwire.engine.announcing import Verdict
from wardwire.engine.clock import wall_time
from wardwire.engine.faults import describe
from wardwire.engine.feeds import Feeds
from wardwire.engine.filing import Filed
from wardwire.engine.instructions import as_work
from wardwire.engine.registry import Deployment
from wardwire.engine.review import Reviewer, concerns, opens_episode
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, outbox, tables
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.patients import Patients
from wardwire.engine.store.statements import count, insert_rows
from wardwire.engine.watchdog import Hung, Watchdog
from wardwire.models.contract import Model
from wardwire.timeline.facts import Alias, Fact
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import DAWN, DAY, HOUR, NEVER, Instant
from wardwire.timeline.results import Decision, NotScored, Withdrawn

log = logging.getLogger(__name__)

_ELSEWHERE = Withdrawn("it is another patient's")
_REFETCH = 7 * DAY


class Scoring:
    def __init__(
        self,
        site: Site,
        connection: Connection,
        patients: Patients,
        facts: Facts,
        deployments: Sequence[Deployment],
        feeds: Feeds,
        destinations: Collection[str],
        watchdog: Watchdog,
    ) -> None:
        self._watchdog = watchdog
        self._site, self._connection, self._patients, self._facts = site, connection, patients, facts
        self._deployments, self._feeds, self._destinations = deployments, feeds, destinations
        self._models = {deployment.model.name: deployment.model for deployment in deployments}
        self._mapper = site.mapper(connection)
        self._openers = {kind for model in self._models.values() for kind, _ in model.triggers}
        self._lookback = max((model.inputs.lookback for model in self._models.values()), default=0)
        self._standing: defaultdict[Alias, dict[str, Decision]] = defaultdict(dict)  # by episode
        self._scheduled: defaultdict[int, dict[str, Instant]] = defaultdict(dict)  # by alias id and model
        self._loaded: set[int] = set()
        self._next_due: Instant | None = None
        self.written_to: set[str] = set()  # the destinations that have something new in the outbox

    def prepare(self, now: Instant) -> None:
        """Load, in one go, what stands for all the patients that the transaction has met so far."""
        if ids := self._patients.aliases.keys() - self._loaded:
            self._loaded |= ids
            for (alias_id, name), due_at in decisions.scheduled(self._connection, ids).items():
                self._scheduled[alias_id][name] = due_at
            for decision in decisions.current(self._connection, ids, now - self._lookback):
                self._standing[decision.alias][decision.episode] = decision

    def after(self, filed: Filed) -> None:
        """Review each patient and model that an entry bears on, as of that entry."""
        as_of = AsOf(filed.entry.received_at, filed.entry.seq)
        relinked = filed.relinked
        for alias in filed.aliases:
            facts = [fact for fact in filed.facts if fact.alias == alias]
            openers = [fact for fact in facts if fact.kind in self._openers]
            following = self._following(alias)
            for model in self._models.values() if openers or following else ():
                if not any(opens_episode(model, fact, self._mapper) for fact in openers) and not (
                    model.name in following
                    and self._bears_on(filed, facts, alias, model, is_relinked=alias in relinked)
                ):
                    continue
                if model.is_scheduled and self._feeds.is_catching_up(as_of.time):
                    alias_id = self._patients.ids[alias]
                    self._note_schedule(
                        alias_id, model, decisions.schedule_by(self._connection, alias_id, model.name, as_of.time)
                    )
                else:
                    self._review(model, alias, as_of, on_schedule=False)

    def _following(self, alias: Alias) -> set[str]:
        """The models that have the patient on their schedule, or have lately decided about them."""
        names = set[str]()
        for relative in self._patients.register.relatives(alias):
            names.update(self._scheduled.get(self._patients.ids[relative], ()))
            names.update([decision.model for decision in self._standing[relative].values()])
        return names

    def _bears_on(self, filed: Filed, facts: list[Fact], alias: Alias, model: Model, *, is_relinked: bool) -> bool:
        standing = self._standing_for(alias, model, filed.entry.received_at)
        if not standing and not any(model.name in self._scheduled[it] for it in self._patients.relative_ids(alias)):
            return False
        return is_relinked or any(concerns(model, it, self._mapper, it.key in filed.revised, standing) for it in facts)

    def before(self, filed: Filed) -> None:
        """Review those of an entry's patients who were due before it came. Nobody else's score can depend on it."""
        as_of = AsOf(filed.entry.received_at - 1, filed.entry.seq - 1)
        for alias_id in sorted({it for alias in filed.aliases for it in self._patients.relative_ids(alias)}):
            for name, due_at in list(self._scheduled.get(alias_id, {}).items()):
                if due_at <= as_of.time and name in self._models:
                    self._review(self._models[name], self._patients.aliases[alias_id], as_of, on_schedule=True)

    def run_due(self, until: Instant, not_before: Instant, seq: int, most: int) -> bool:
        """Review those who are due by `until`, each at their own time or `not_before`. False if some are left."""
        for _ in range(most):
            if self._next_due is not None and self._next_due > until:
                return True
            alias_id, name, self._next_due = decisions.earliest(self._connection, self._models) or (0, "", NEVER)
            if self._next_due <= until:
                as_of = AsOf(max(self._next_due, min(not_before, until)), seq)
                self._patients.load_ids([alias_id])
                self._review(self._models[name], self._patients.aliases[alias_id], as_of, on_schedule=True)
                if self._site.database.is_wanted:
                    break
        return False

    def _standing_for(self, alias: Alias, model: Model, now: Instant) -> list[Decision]:
        return [
            decision
            for relative in sorted(self._patients.register.relatives(alias))
            for decision in self._standing[relative].values()
            # An anchor older than the lookback is not loaded, and must not be taken for a cancelled one.
            if decision.model == model.name and min(decision.decided_at, decision.due_at) >= now - model.inputs.lookback
        ]

    def _review(self, model: Model, alias: Alias, as_of: AsOf, *, on_schedule: bool) -> None:
        self.prepare(as_of.time)
        next_due: Instant | None = as_of.time + HOUR  # if the model's cohort logic fails, to try again
        try:
            history = self._facts.history(
                self._connection, self._patients, alias, self._mapper, model.inputs, as_of.time
            )
            if self._feeds.clock.follows_feed and not on_schedule:
                # A replay may start each patient's story afresh, but within a story time does not run backwards.
                known = (fact.known_at for fact in history.versions if fact.seq <= as_of.seq)
                as_of = AsOf(max([as_of.time, *known]), as_of.seq)
            outside = DAWN if self._feeds.clock.follows_feed else self._feeds.clock.now()
            silent, standing = (
                self._feeds.silent(model.settings.feeds, as_of.time),
                self._standing_for(alias, model, as_of.time),
            )
            for deployment in (it for it in self._deployments if it.model is model):
                reviewer = Reviewer(deployment, self._site.secret, self._mapper.version, now=outside, silent=silent)
                own = [decision for decision in standing if decision.track == deployment.track]
                verdicts, next_due = self._watchdog.call(
                    model.name, partial(reviewer.review, history, as_of, own, on_schedule=on_schedule)
                )
                if model.is_scheduled and not standing and (verdicts or next_due):
                    self._want_history(alias)
                for verdict in verdicts:
                    self._store(deployment, verdict)
        except (SQLAlchemyError, Hung):
            raise
        except Exception as error:  # one model's fault must not stop the feed, or the other models
            log.error("model %s failed: %s", model.name, describe(error))
            count(self._connection, {("notes", f"model {model.name} failed"): 1})
        if model.is_scheduled or on_schedule:
            next_due = None if next_due is None else max(next_due, as_of.time + 1)
            decisions.schedule(self._connection, self._patients.ids[alias], model.name, next_due)
            self._note_schedule(self._patients.ids[alias], model, next_due)

    def _note_schedule(self, alias_id: int, model: Model, due_at: Instant | None) -> None:
        self._scheduled[alias_id][model.name] = NEVER if due_at is None else due_at
        self._next_due = None

    def _want_history(self, alias: Alias) -> None:
        servers = [name for name, it in self._site.config.servers.items() if it.fetch_history]
        again = (
            "ON CONFLICT (alias_id, server) DO UPDATE SET is_fetched = false WHERE wanted.asked_at < "
            f"{wall_time() - _REFETCH}"
        )
        rows = [(min(self._patients.relative_ids(alias)), name, False, wall_time()) for name in servers]
        insert_rows(self._connection, tables.wanted, ("alias_id", "server", "is_fetched", "asked_at"), rows, again)

    def _store(self, deployment: Deployment, verdict: Verdict) -> None:
        if old := verdict.displaces:
            gone = replace(
                old,
                result=_ELSEWHERE,
                amends=True,
                is_alert=False,
                decided_at=verdict.decision.decided_at,
                seq=verdict.decision.seq,
            )
            self._store(deployment, Verdict(gone, {}, True, is_retraction=True))
        decision = verdict.decision
        # Written first, so that a fault in writing them leaves no decision that claims to have been sent.
        payloads = routes.letters(self._site, decision, self._destinations) if verdict.is_news else {}
        alias_id, is_shadow = self._patients.ids[decision.alias], deployment.mode != "live"
        number = decisions.add(
            self._connection, decision, verdict.arrays, alias_id, verdict.entries, is_shadow=is_shadow
        )
        for episodes in (self._standing[it] for it in self._patients.register.relatives(decision.alias)):
            episodes.pop(decision.episode, None)
        self._standing[decision.alias][decision.episode] = decision
        if not verdict.is_news:
            return
        if decision.is_instruction:
            tasks.raise_for(self._connection, decision, as_work(decision))
        # These are said once, and stay true until something newer is said.
        is_lasting = verdict.is_retraction or isinstance(decision.result, NotScored)
        expires_at = decision.decided_at + deployment.model.inputs.lookback if is_lasting else decision.expires_at
        patient = min(self._patients.relative_ids(decision.alias))
        outbox.add(
            self._connection, number, decision, payloads, expires_at, patient, is_retraction=verdict.is_retraction
        )
        self.written_to.update(payloads)
