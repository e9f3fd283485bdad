"""The contract that every model must keep, checked on real histories."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from wardwire.engine.announcing import Verdict
from wardwire.engine.registry import Deployment
from wardwire.engine.replay import Story, replay
from wardwire.engine.review import FAILED, is_the_engines, score
from wardwire.mappings.mapper import Mapper
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Features, Model, Occasion, same_arrays
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import History
from wardwire.timeline.identity import AsOf
from wardwire.timeline.results import NotScored


def check_model(model: Model, bundle: Bundle, mapper: Mapper, histories: Iterable[History]) -> tuple[int, list[str]]:
    """How many scored decisions were checked, and each rule that was broken. `histories` must be whole."""
    broken: set[str] = set()
    scored: list[Verdict] = []
    for story in map(Story, histories):
        for verdict in replay(Deployment(model, bundle, "shadow"), mapper, story, b""):
            if not is_the_engines(verdict.decision.result):
                broken.update(
                    _check_decision(
                        model, bundle, mapper, replace(story.history, alias=verdict.decision.alias), verdict
                    )
                )
                scored += [verdict] if verdict.arrays and not isinstance(verdict.decision.result, NotScored) else []
    if not scored:
        return 0, sorted({*broken, "no decision was scored, so little could be checked"})
    alone = [getattr(verdict.decision.result, "probability", None) for verdict in scored]
    if None in alone or not np.allclose(
        model.predict(bundle, [it.arrays for it in scored]), np.array(alone, float), atol=1e-6
    ):
        broken.add("`predict` on a batch must give each item the probability that `conclude` gives it alone")
    if not 0 <= bundle.manifest.parameters.get("threshold", -1) <= 1:
        broken.add("the bundle must have a threshold from 0 to 1")
    return len(scored), sorted(broken)


def _check_decision(model: Model, bundle: Bundle, mapper: Mapper, history: History, verdict: Verdict) -> Iterator[str]:
    decision, arrays = verdict.decision, verdict.arrays
    occasion = Occasion.of(decision)
    timeline = history.timeline(AsOf(decision.decided_at, decision.seq))
    if decision.result == FAILED:
        yield "`features` and `conclude` must not raise"
    if (next_due := model.next_due(timeline)) is not None and (next_due <= timeline.now or not model.is_scheduled):
        yield "`next_due` must be in the future, and only a scheduled model has one"
    if model.closes_at(occasion) < occasion.due_at:
        yield "`closes_at` must not be before the occasion"
    empty = replace(timeline, facts=[])
    if model.occasions(empty) or not model.exclusion(empty):
        yield "an empty chart must have no occasion, and an `exclusion`"
    if not arrays:
        return
    widths = {name: len(names) for name, names in model.feature_names.items()}
    if {name: it.shape[-1] for name, it in arrays.items()} != widths or any(
        it.dtype != np.float32 for it in arrays.values()
    ):
        yield "features must be float32 arrays as wide as `feature_names`"

    def features_from(facts: Sequence[Fact]) -> Features:
        return score(model, bundle, replace(timeline, facts=facts), occasion)[1] or Features({}, ())

    whole = features_from(timeline.facts)
    given = [fact for fact in timeline.facts if fact.kind in ("patient", "encounter", "appointment")]
    inputs, since = model.inputs, timeline.now - model.inputs.lookback
    declared = {
        id(fact)
        for fact in timeline.facts
        if (names := mapper.meaning(fact.term).names) & inputs.lasting
        or (inputs.all_diagnoses and fact.kind == "condition")
        or (names & inputs.recent and (fact.observed_at is None or fact.observed_at >= since))
    }
    cited = {id(fact) for fact in timeline.facts if fact.key == decision.anchor.key} | set(map(id, whole.basis))
    if not same_arrays(arrays, whole.arrays):
        yield "the same timeline must give the same features"
        return
    for kept, rule in (
        (declared, "features must come only from the declared `inputs`, within their lookback"),
        (cited, "`basis` must hold every fact that the features depend on"),
    ):
        kept |= set(map(id, given))
        if not same_arrays(arrays, features_from([fact for fact in timeline.facts if id(fact) in kept]).arrays):
            yield rule
