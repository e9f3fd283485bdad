"""Comparing the decisions that stand with those that a timeline calls for. Live scoring and replay both use this."""

import hmac
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from wardwire.engine.announcing import CHANGED, Verdict, announce, instruction
from wardwire.engine.faults import describe
from wardwire.engine.registry import Deployment
from wardwire.mappings.mapper import Mapper
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Arrays, Features, Model, Occasion
from wardwire.models.profiles import is_far
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import History, Timeline
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import DAWN, Instant
from wardwire.timeline.results import Citation, Decision, Dilution, NotScored, Rerun, Result, Risk, Withdrawn

log = logging.getLogger(__name__)

LATE = NotScored("the order was past its deadline when it arrived")
FAILED = NotScored("the model failed")
FAR = NotScored("the inputs are far from those that the model was trained on")
_MOST_CITED = 12
_SILENT = "a feed has gone silent: "
# Training walks the same path as scoring, before there is a bundle to score with.
_FEATURES_ONLY = Risk(0.0, DAWN)


class Review(NamedTuple):
    verdicts: list[Verdict]
    next_due: Instant | None


def opens_episode(model: Model, fact: Fact, mapper: Mapper) -> bool:
    return any(
        fact.kind == kind and (name in mapper.meaning(fact.term).names if name else model.opens(fact))
        for kind, name in model.triggers
    )


def concerns(model: Model, fact: Fact, mapper: Mapper, is_revision: bool, standing: Collection[Decision]) -> bool:
    """Whether a fact about a patient whom the model is following calls for a look before the next one is due."""
    # Every message has a PID. Whether a repeat of it is filed depends on a restart, and no decision may.
    if "restated" in fact.flags:
        return False
    if is_revision or fact.kind in ("patient", "encounter") or fact.status in ("corrected", "withdrawn", "cancelled"):
        return True
    if not standing:
        return False
    names = mapper.meaning(fact.term).names
    awaits_input = model.settings.per_message or any(
        it.diluted > 1 or (model.is_scheduled and isinstance(it.result, NotScored) and it.result.awaits_input)
        for it in standing
    )
    return bool(names & model.inputs.lasting) or (awaits_input and bool(names & model.inputs.recent))


def score(
    model: Model, bundle: Bundle | None, timeline: Timeline, occasion: Occasion
) -> tuple[Result, Features | None]:
    """The one path from a timeline to a result, with the guards that all models share."""
    try:
        features = model.features(timeline, occasion)
        if isinstance(features, NotScored):
            return features, None
        if bundle is None:
            return _FEATURES_ONLY, features
        if is_far(bundle.manifest.reference, features.arrays):
            return FAR, features
        result = model.conclude(bundle, features, occasion)
        probability = getattr(result, "probability", None)
        if probability is not None and not 0 <= probability <= 1:
            raise ValueError("not a probability")
    except Exception as error:  # one model's fault must not stop the feed, or the other models
        log.error("model %s failed: %s", model.name, describe(error))
        return FAILED, None
    return result, features


def is_the_engines(result: Result) -> bool:
    """Whether it is a withdrawal, a follow-up, a missed deadline or a silent feed, and so not worked out by `score`."""
    if isinstance(result, Dilution):
        return bool(result.made_by_hand)
    return isinstance(result, Withdrawn | Rerun) or result == LATE or getattr(result, "reason", "").startswith(_SILENT)


class Reviewer:
    def __init__(
        self,
        deployment: Deployment,
        secret: bytes,
        map_version: str,
        *,
        now: Instant = DAWN,
        silent: Sequence[str] = (),
    ) -> None:
        """`now` is the time outside, which in a backlog is later than the decisions. `silent` are the dead feeds."""
        self._deployment, self._model, self._bundle = deployment, deployment.model, deployment.bundle
        self._secret, self._map_version = secret, map_version
        self._now, self._silent = now, silent

    def review(self, history: History, as_of: AsOf, standing: Sequence[Decision], *, on_schedule: bool) -> Review:
        """`standing` is the last decision of each episode, for this patient and any relatives."""
        # A message that was delayed cannot undo a decision by looking at the time before it.
        as_of = AsOf(max([as_of.time, *(decision.decided_at for decision in standing)]), as_of.seq)
        timeline = history.timeline(as_of)
        last = {it.anchor.key: it for it in standing if it.alias in timeline.person.aliases}
        verdicts: list[Verdict | None] = []
        # A stopped model decides nothing. It keeps its schedule, and puts right what it has said.
        for occasion in self._model.occasions(timeline) if self._deployment.mode != "stopped" else ():
            before = last.get(occasion.anchor.key)
            if self._is_settled(before, timeline.now, on_schedule=on_schedule):
                continue
            last.pop(occasion.anchor.key, None)
            # A timer fires a little late, or much later after downtime. The decision is still that of its own time.
            view = timeline.rewound(occasion.due_at) if on_schedule and self._model.is_scheduled else timeline
            verdicts.append(self._consider(history, view, occasion, before))
        verdicts += [self._reconsider(history, timeline, before) for before in last.values()]
        return Review(list(filter(None, verdicts)), self._model.next_due(timeline))

    def _is_settled(self, before: Decision | None, now: Instant, *, on_schedule: bool) -> bool:
        """Whether an open occasion is past being scored."""
        if before is None:
            return on_schedule and not self._model.is_scheduled
        result = before.result
        # Its tube has been run undiluted. Each order that never gets a result would otherwise be scored anew each time.
        if (
            not self._model.is_scheduled
            and isinstance(result, Dilution | NotScored)
            and now >= before.expires_at
            and instruction(result)[0] == 1
            and not before.is_told
        ):
            return True
        # One instruction for a tube: none after a rerun, a dilution by hand, or a cancel that was undone.
        is_made = isinstance(result, Dilution) and bool(result.made_by_hand)
        return is_made or isinstance(result, Rerun) or (isinstance(result, Withdrawn) and before.diluted > 1)

    def _reconsider(self, history: History, timeline: Timeline, before: Decision) -> Verdict | None:
        """For an episode that calls for no new score: take its result back, or follow it up."""
        later = replace(before, decided_at=timeline.now, seq=timeline.as_of.seq, amends=True, is_alert=False)
        if all(fact.key != before.anchor.key for fact in timeline.of_kind(before.anchor.kind)):
            gone = Withdrawn(f"the {before.anchor.kind} was cancelled, withdrawn or moved to another patient")
            is_new = not isinstance(before.result, Withdrawn)
            return Verdict(replace(later, result=gone), {}, before.is_told, is_retraction=True) if is_new else None
        if before.diluted > 1 and (rerun := self._model.follow_up(timeline, before)):
            return Verdict(
                replace(later, result=rerun, is_told=True, diluted=rerun.factor), {}, True, is_retraction=True
            )
        is_stopped = self._deployment.mode == "stopped"
        is_in_force = isinstance(before.result, Risk) or (is_stopped and instruction(before.result)[0] > 1)
        if is_in_force and timeline.now < before.expires_at and self._has_changed(history, timeline, before):
            return Verdict(replace(later, result=CHANGED), {}, before.is_told, is_retraction=True)
        return None

    def _consider(
        self, history: History, timeline: Timeline, occasion: Occasion, before: Decision | None
    ) -> Verdict | None:
        model = self._model
        is_first = before is None or isinstance(before.result, Withdrawn)
        if is_first and not model.is_scheduled:
            if occasion.anchor.seq != timeline.as_of.seq:
                return None  # it was imported, and an import sends nothing
            if timeline.now >= occasion.expires_at:
                return self._record(timeline, occasion, before, LATE, None)
        if before and not is_first and model.is_scheduled and before.expires_at == occasion.expires_at:
            occasion = self._within_step(history, timeline, occasion, before)
        occasion = occasion._replace(crossed_at=before.crossed_at if before else None)
        if before and not is_first and (before.due_at == occasion.due_at or not model.is_scheduled):
            if isinstance(before.result, NotScored):
                # An order's decision sees only what came before the order, unless some of that is put right.
                if not model.is_scheduled and not _was_revised(history, timeline, before):
                    return None
            elif not self._has_changed(history, timeline, before) and not self._is_overtaken(
                history, timeline, occasion, before
            ):
                return None
        result, features = score(model, self._bundle, timeline, occasion)
        if self._silent and not isinstance(result, NotScored):
            result = NotScored(_SILENT + ", ".join(self._silent))
        if before and result == before.result and before.due_at == occasion.due_at and isinstance(result, NotScored):
            return None
        return self._record(timeline, occasion, before, result, features)

    def _within_step(self, history: History, timeline: Timeline, occasion: Occasion, before: Decision) -> Occasion:
        """Scored per message, a new input makes a new result, and a correction amends the last one."""
        if not self._model.settings.per_message:
            return occasion
        now, then = self._model.features(timeline, occasion), self._basis_of(history, before)
        is_news = isinstance(now, Features) and then is not None and then < set(map(_substance, now.basis))
        return occasion._replace(
            due_at=max(timeline.now, before.due_at + 1) if is_news else max(before.due_at, occasion.due_at)
        )

    def _basis_of(self, history: History, before: Decision) -> set[tuple[object, ...]] | None:
        then = history.timeline(AsOf(before.decided_at, before.seq))
        features = self._model.features(then, Occasion.of(before))
        return set(map(_substance, features.basis)) if isinstance(features, Features) else None

    def _has_changed(self, history: History, timeline: Timeline, before: Decision) -> bool:
        """Whether the patient, or any fact that the decision rested on, is now other than it was."""
        if before.person.name != timeline.person.name or self._model.is_overtaken(timeline, before):
            return True
        basis = self._basis_of(history, before)
        return basis is None or not basis <= set(map(_substance, timeline.facts))

    def _is_overtaken(self, history: History, timeline: Timeline, occasion: Occasion, before: Decision) -> bool:
        """Whether a result that came after an instruction, and before its deadline, speaks against diluting."""
        if instruction(before.result)[0] == 1 or timeline.now >= before.expires_at:
            return False
        result, features = score(self._model, self._bundle, timeline, occasion)
        is_news = features is None or set(map(_substance, features.basis)) != self._basis_of(history, before)
        return is_news and instruction(result)[0] == 1

    def unscored(
        self, timeline: Timeline, occasion: Occasion, at: Instant, features: Features | NotScored
    ) -> tuple[Decision, Arrays]:
        """An episode's only decision, for training."""
        result, arrays = (features, {}) if isinstance(features, NotScored) else (_FEATURES_ONLY, features.arrays)
        episode, (anchor, due_at, expires_at, _), model = self._episode(occasion.anchor), occasion, self._model
        about = model.name, model.outcome, anchor, episode, due_at, timeline.person
        return Decision(
            episode, *about, at, expires_at, anchor.seq, self._map_version, "", result, model.written_settings
        ), arrays

    def _episode(self, anchor: Fact) -> str:
        """From the alias that the anchor was sent with, which no merge changes."""
        return self._sign(self._model.name, self._deployment.track, anchor.alias.source, str(anchor.alias), anchor.key)

    def _record(
        self, timeline: Timeline, occasion: Occasion, before: Decision | None, result: Result, features: Features | None
    ) -> Verdict:
        anchor, model, track = occasion.anchor, self._model, self._deployment.track
        episode = before.episode if before else self._episode(anchor)
        decision_id = self._sign(episode, str(occasion.due_at) if model.is_scheduled else "")
        is_repeat = before is not None and before.result == result and before.person.name == timeline.person.name
        if before and is_repeat and isinstance(result, NotScored):
            decision_id = before.id  # it is sent once for each change of reason
        decision = Decision(
            id=decision_id,
            model=model.name,
            track=track,
            outcome=model.outcome,
            anchor=anchor,
            episode=episode,
            due_at=occasion.due_at,
            person=timeline.person,
            decided_at=timeline.now,
            expires_at=occasion.expires_at,
            seq=timeline.as_of.seq,
            map_version=self._map_version,
            bundle=self._bundle.id if self._bundle else "",
            settings=model.written_settings,
            result=result,
            amends=before is not None and before.id == decision_id,
            patient_name=(timeline.patient.details.get("name") if timeline.patient else None) or "",
            crossed_at=result.crossed_at if isinstance(result, Risk) else occasion.crossed_at,
            is_sensitive=model.is_sensitive,
            basis=_citations(features.basis) if features and self._bundle and isinstance(result, Risk) else (),
        )
        verdict = announce(self._deployment, decision, features.arrays if features else {}, before, self._now)
        is_elsewhere = (
            before
            and before.is_told
            and not before.is_instruction
            and before.person.name not in timeline.person.aliases
        )
        return verdict._replace(
            entries={fact.entry for fact in features.basis} if features and self._bundle else (),
            displaces=before if is_elsewhere and before and not isinstance(before.result, Withdrawn) else None,
        )

    def _sign(self, *parts: str) -> str:
        return hmac.digest(self._secret, "\n".join(parts).encode(), "sha256")[:16].hex()


def _citations(basis: Sequence[Fact]) -> tuple[Citation, ...]:
    """The latest of each kind of input."""
    latest = {fact.concept or fact.term: fact for fact in basis if fact.kind != "patient"}
    newest = sorted(latest.values(), key=lambda it: it.observed_at or DAWN)[-_MOST_CITED:]
    return tuple(
        Citation(
            it.key if it.is_resource else "", it.term.display or it.term.coding.code, it.observed_at or it.known_at
        )
        for it in newest
    )


def _was_revised(history: History, timeline: Timeline, before: Decision) -> bool:
    then = history.timeline(AsOf(before.decided_at, before.seq))
    results = {_substance(fact) for fact in then.of_kind("observation")}
    return before.result != LATE and not results <= set(map(_substance, timeline.facts))


def _substance(fact: Fact) -> tuple[object, ...]:
    """All of a fact that a model can see, without how it got here."""
    if fact.kind == "patient":
        return tuple(map(fact.details.get, ("birth_date", "sex", "race", "ethnicity", "marital_status", "zip")))
    value = fact.value, fact.comparator, fact.text
    return fact.key, fact.part, fact.concept, fact.groups, fact.status, value, fact.observed_at, fact.ended_at
