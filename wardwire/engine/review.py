"""Comparing the decisions that stand with those that a timeline calls for. Live scoring and replay both use this."""

import hashlib
import hmac
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from wardwire.engine.faults import describe
from wardwire.engine.registry import Deployment
from wardwire.mappings.mapper import Mapper
from wardwire.models.contract import Array, Features, Model, Occasion
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import History, Timeline
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import Instant
from wardwire.timeline.results import Decision, Dilution, NotScored, Result, Risk, Withdrawn

log = logging.getLogger(__name__)

LATE = NotScored("the order was past its deadline when it arrived")
FAILED = NotScored("the model failed")


class Verdict(NamedTuple):
    decision: Decision
    arrays: Mapping[str, Array]
    is_news: bool  # whether the receiver is to hear of it
    is_retraction: bool = False


class Review(NamedTuple):
    verdicts: list[Verdict]
    next_due: Instant | None


def opens_episode(model: Model, fact: Fact, mapper: Mapper) -> bool:
    return any(fact.kind == kind and name in mapper.meaning(fact.term).names for kind, name in model.triggers)


def concerns(model: Model, fact: Fact, mapper: Mapper, is_revision: bool, standing: Collection[Decision]) -> bool:
    """Whether a fact about a patient whom the model is following calls for a look before the next one is due."""
    if is_revision or fact.kind in ("patient", "encounter") or fact.status in ("corrected", "withdrawn", "cancelled"):
        return True
    names = mapper.meaning(fact.term).names
    awaits_input = model.is_scheduled and any(isinstance(decision.result, NotScored) for decision in standing)
    return bool(names & model.inputs.lasting) or (awaits_input and bool(names & model.inputs.recent))


class Reviewer:
    def __init__(self, deployment: Deployment, secret: bytes, map_version: str) -> None:
        self._model, self._bundle = deployment.model, deployment.bundle
        self._secret = secret
        self._map_version = map_version

    def review(self, history: History, as_of: AsOf, standing: Sequence[Decision], *, on_schedule: bool) -> Review:
        """`standing` is the last decision of each episode, for this patient and any relatives."""
        # A message that was delayed cannot undo a decision by looking at the time before it.
        as_of = AsOf(max([as_of.time, *(decision.decided_at for decision in standing)]), as_of.seq)
        timeline = history.timeline(as_of)
        last = {it.anchor.key: it for it in standing if it.alias in timeline.person.aliases}
        verdicts = []
        for occasion in self._model.occasions(timeline):
            before = last.pop(occasion.anchor.key, None)
            # A timer fires a little late, or much later after downtime. The decision is still that of its own time.
            view = timeline.rewound(occasion.due_at) if on_schedule and self._model.is_scheduled else timeline
            if on_schedule and before is None and not self._model.is_scheduled:
                continue
            if verdict := self._consider(history, view, occasion, before):
                verdicts.append(verdict)
        present = {fact.key for fact in timeline.facts} if last else set()
        for before in last.values():
            if before.anchor.key not in present and not isinstance(before.result, Withdrawn):
                reason = f"the {before.anchor.kind} was cancelled, withdrawn or moved to another patient"
                verdicts.append(self._withdraw(before, timeline, reason))
            elif _is_on_the_chart(before, timeline.now) and self._has_changed(history, timeline, before):
                verdicts.append(self._withdraw(before, timeline, "a fact behind it has changed"))
        return Review(verdicts, self._model.next_due(timeline))

    def _consider(
        self, history: History, timeline: Timeline, occasion: Occasion, before: Decision | None
    ) -> Verdict | None:
        model = self._model
        is_first = before is None or isinstance(before.result, Withdrawn)
        if is_first and not model.is_scheduled:
            if occasion.anchor.seq != timeline.as_of.seq:
                return None  # it was imported, and an import sends nothing
            if timeline.now >= occasion.expires_at:
                return self._record(timeline, occasion, before, LATE, {})
        if before and not is_first and (before.due_at == occasion.due_at or not model.is_scheduled):
            if isinstance(before.result, NotScored):
                # An order's decision sees only what came before the order, unless some of that is put right.
                if not model.is_scheduled and not _was_revised(history, timeline, before):
                    return None
            elif not self._has_changed(history, timeline, before):
                return None
        result, arrays = self._score(timeline, occasion)
        if before and result == before.result and before.due_at == occasion.due_at and isinstance(result, NotScored):
            return None
        return self._record(timeline, occasion, before, result, arrays)

    def _score(self, timeline: Timeline, occasion: Occasion) -> tuple[Result, Mapping[str, Array]]:
        try:
            features = self._model.features(timeline, occasion)
            if isinstance(features, NotScored):
                return features, {}
            result = self._model.conclude(self._bundle, features, occasion)
            probability = getattr(result, "probability", None)
            if probability is not None and not 0 <= probability <= 1:
                raise ValueError("not a probability")
        except Exception as error:  # one model's fault must not stop the feed, or the other models
            log.error("model %s failed: %s", self._model.name, describe(error))
            return FAILED, {}
        return result, features.arrays

    def _has_changed(self, history: History, timeline: Timeline, before: Decision) -> bool:
        """Whether the patient, or any fact that the decision rested on, is now other than it was."""
        then = history.timeline(AsOf(before.decided_at, before.seq))
        features = self._model.features(then, Occasion(before.anchor, before.due_at, before.expires_at))
        if not isinstance(features, Features) or before.person.name != timeline.person.name:
            return True
        return not set(map(_substance, features.basis)) <= set(map(_substance, timeline.facts))

    def _record(
        self,
        timeline: Timeline,
        occasion: Occasion,
        before: Decision | None,
        result: Result,
        arrays: Mapping[str, Array],
    ) -> Verdict:
        anchor, model = occasion.anchor, self._model
        # From the alias that the anchor was sent with, which no merge changes.
        episode = (
            before.episode if before else self._sign(model.name, anchor.alias.source, str(anchor.alias), anchor.key)
        )
        decision_id = self._sign(episode, str(occasion.due_at) if model.is_scheduled else "")
        is_repeat = before is not None and before.result == result and before.person.name == timeline.person.name
        if before and is_repeat and isinstance(result, NotScored):
            decision_id = before.id  # it is sent once for each change of reason
        decision = Decision(
            id=decision_id,
            model=model.name,
            outcome=model.outcome,
            anchor=anchor,
            episode=episode,
            due_at=occasion.due_at,
            person=timeline.person,
            decided_at=timeline.now,
            expires_at=occasion.expires_at,
            seq=timeline.as_of.seq,
            map_version=self._map_version,
            bundle=self._bundle.id,
            result=result,
            amends=before is not None and before.id == decision_id,
            patient_name=(timeline.patient.details.get("name") if timeline.patient else None) or "",
        )
        if decision.is_instruction:
            is_news = _factor(result) != _factor(before.result if before else None)
            return Verdict(decision, arrays, is_news, is_retraction=_factor(result) == 1)
        return Verdict(decision, arrays, is_news=not (is_repeat and decision.amends))

    def _withdraw(self, before: Decision, timeline: Timeline, reason: str) -> Verdict:
        decision = replace(
            before, result=Withdrawn(reason), decided_at=timeline.now, seq=timeline.as_of.seq, amends=True
        )
        return Verdict(decision, {}, not before.is_instruction or _factor(before.result) > 1, is_retraction=True)

    def _sign(self, *parts: str) -> str:
        return hmac.new(self._secret, "\n".join(parts).encode(), hashlib.sha256).hexdigest()[:32]


def _is_on_the_chart(decision: Decision, now: Instant) -> bool:
    """A risk stays valid until it expires, even if its episode has closed."""
    return isinstance(decision.result, Risk) and now < decision.expires_at


def _factor(result: Result | None) -> int:
    return result.factor if isinstance(result, Dilution) else 1


def _was_revised(history: History, timeline: Timeline, before: Decision) -> bool:
    then = history.timeline(AsOf(before.decided_at, before.seq))
    results = {_substance(fact) for fact in then.of_kind("observation")}
    return before.result != LATE and not results <= set(map(_substance, timeline.facts))


def _substance(fact: Fact) -> tuple[object, ...]:
    """All of a fact that a model can see, without how it got here."""
    if fact.kind == "patient":
        return fact.details.get("birth_date"), fact.details.get("sex")
    value = fact.value, fact.comparator, fact.text
    return fact.key, fact.part, fact.concept, fact.groups, fact.status, value, fact.observed_at, fact.ended_at
