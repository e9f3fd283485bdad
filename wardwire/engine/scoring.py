"""Running the models on what has been filed, and on what has fallen due, within one transaction."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from wardwire.adapters.fhir.writer import write_resource
from wardwire.adapters.hl7v2.writer import write_instruction
from wardwire.engine.faults import describe
from wardwire.engine.filing import Filed
from wardwire.engine.registry import Deployment
from wardwire.engine.review import Reviewer, Verdict, concerns, opens_episode
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, outbox
from wardwire.engine.store.database import count
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.patients import Patients
from wardwire.timeline.facts import Alias
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import HOUR, NEVER, Instant
from wardwire.timeline.results import Decision, NotScored

log = logging.getLogger(__name__)


class Scoring:
    def __init__(
        self, site: Site, connection: Connection, patients: Patients, facts: Facts, deployments: Sequence[Deployment]
    ) -> None:
        self._site, self._connection, self._patients, self._facts = site, connection, patients, facts
        self._deployments = {deployment.model.name: deployment for deployment in deployments}
        self._mapper = site.mapper(connection)
        self._lookback = max((it.model.inputs.lookback for it in deployments), default=0)
        self._standing: defaultdict[Alias, dict[str, Decision]] = defaultdict(dict)  # by episode
        self._scheduled: set[tuple[int, str]] = set()
        self._loaded: set[int] = set()
        self._next_due: Instant | None = None
        self.destinations: set[str] = set()  # that have something new in the outbox

    def prepare(self, now: Instant) -> None:
        """Load, in one go, what stands for all the patients that the transaction has met so far."""
        if ids := self._patients.aliases.keys() - self._loaded:
            self._loaded |= ids
            self._scheduled |= decisions.scheduled(self._connection, ids)
            for decision in decisions.current(self._connection, ids, now - self._lookback):
                self._standing[decision.alias][decision.episode] = decision

    def after(self, filed: Filed, *, on_patient_time: bool) -> None:
        """Review each patient and model that an entry bears on, as of that entry."""
        as_of = AsOf(filed.entry.received_at, filed.entry.seq)
        relinked = [end for link in filed.links if link.joins for end in (link.alias, link.to)]
        for name, deployment in self._deployments.items():
            model, mapper = deployment.model, self._mapper
            for alias in dict.fromkeys([*(fact.alias for fact in filed.facts), *relinked]):
                facts = [fact for fact in filed.facts if fact.alias == alias]
                is_called_for = any(opens_episode(model, fact, mapper) for fact in facts)
                if not is_called_for:
                    standing = self._standing_for(alias, deployment, as_of.time)
                    is_followed = standing or any(
                        (it, name) in self._scheduled for it in self._patients.relative_ids(alias)
                    )
                    is_called_for = bool(is_followed) and (
                        alias in relinked
                        or any(concerns(model, it, mapper, it.key in filed.revised, standing) for it in facts)
                    )
                if is_called_for:
                    self._review(deployment, alias, as_of, on_schedule=False, on_patient_time=on_patient_time)

    def run_due(self, until: Instant, not_before: Instant, seq: int, most: int) -> bool:
        """Review those who are due by `until`, each at their own time or `not_before`. False if some are left."""
        for _ in range(most):
            if self._next_due is not None and self._next_due > until:
                return True
            alias_id, name, self._next_due = decisions.earliest(self._connection, self._deployments) or (0, "", NEVER)
            if self._next_due <= until:
                as_of = AsOf(max(self._next_due, min(not_before, until)), seq)
                self._patients.load_ids([alias_id])
                self._review(self._deployments[name], self._patients.aliases[alias_id], as_of, on_schedule=True)
        return False

    def _standing_for(self, alias: Alias, deployment: Deployment, now: Instant) -> list[Decision]:
        model = deployment.model
        return [
            decision
            for relative in sorted(self._patients.register.relatives(alias))
            for decision in self._standing[relative].values()
            # An anchor older than the lookback is not loaded, and must not be taken for a cancelled one.
            if decision.model == model.name and min(decision.decided_at, decision.due_at) >= now - model.inputs.lookback
        ]

    def _review(
        self, deployment: Deployment, alias: Alias, as_of: AsOf, *, on_schedule: bool, on_patient_time: bool = False
    ) -> None:
        model, patients = deployment.model, self._patients
        self.prepare(as_of.time)
        next_due: Instant | None = as_of.time + HOUR  # if the model's cohort logic fails, to try again
        try:
            history = self._facts.history(self._connection, patients, alias, self._mapper, model.inputs, as_of.time)
            if on_patient_time:
                # A replay may start each patient's story afresh, but within a story time does not run backwards.
                known = (fact.known_at for fact in history.versions if fact.seq <= as_of.seq)
                as_of = AsOf(max([as_of.time, *known]), as_of.seq)
            standing = self._standing_for(alias, deployment, as_of.time)
            reviewer = Reviewer(deployment, self._site.secret, self._mapper.version)
            verdicts, next_due = reviewer.review(history, as_of, standing, on_schedule=on_schedule)
        except SQLAlchemyError:
            raise
        except Exception as error:  # one model's fault must not stop the feed, or the other models
            log.error("model %s failed: %s", model.name, describe(error))
            count(self._connection, {("notes", f"model {model.name} failed"): 1})
            verdicts = []
        for verdict in verdicts:
            self._store(deployment, verdict)
        if model.is_scheduled or on_schedule:
            next_due = None if next_due is None else max(next_due, as_of.time + 1)
            decisions.schedule(self._connection, patients.ids[alias], model.name, next_due)
            self._scheduled.add((patients.ids[alias], model.name))
            self._next_due = None

    def _store(self, deployment: Deployment, verdict: Verdict) -> None:
        decision, config, letterhead = verdict.decision, self._site.config, self._site.letterhead
        alias_id = self._patients.ids[decision.alias]
        decisions.add(self._connection, decision, verdict.arrays, alias_id, is_shadow=deployment.mode != "live")
        for episodes in (self._standing[it] for it in self._patients.register.relatives(decision.alias)):
            episodes.pop(decision.episode, None)
        self._standing[decision.alias][decision.episode] = decision
        if not verdict.is_news or deployment.mode != "live":
            return
        if decision.is_instruction and config.lis:
            # The same after a crash, so that the LIS can tell a resend from a new instruction.
            control_id = hashlib.sha256(f"{decision.id}|{decision.seq}".encode()).hexdigest()[:20]
            receiver = config.lis.application, config.lis.facility
            destination, payload = "lis", write_instruction(decision, letterhead, control_id, receiver)
        elif not decision.is_instruction and config.fhir:
            destination, payload = "fhir", msgspec.json.encode(write_resource(decision, letterhead))
        else:
            return
        # These are said once, and stay true until something newer is said.
        is_lasting = verdict.is_retraction or isinstance(decision.result, NotScored)
        expires_at = decision.decided_at + deployment.model.inputs.lookback if is_lasting else decision.expires_at
        outbox.add(self._connection, decision, destination, payload, expires_at, is_retraction=verdict.is_retraction)
        self.destinations.add(destination)
