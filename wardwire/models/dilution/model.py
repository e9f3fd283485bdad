"""On each order for an analyte, decide whether the analyzer should dilute at once, and save itself a run.

A dilution raises the lowest value that can be measured, so a needless one can hide a small true rise.
The guards here stand outside the network, and any doubt leaves the tube undiluted.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from wardwire.models.bundle import STARTERS, Bundle, Trained
from wardwire.models.contract import (
    Array,
    Arrays,
    Example,
    Features,
    Inputs,
    Model,
    Occasion,
    Outcome,
    Settings,
    Training,
)
from wardwire.models.dilution import features
from wardwire.models.dilution.assay import Assay
from wardwire.timeline.facts import Coding, Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, MINUTE, Instant
from wardwire.timeline.orders import is_open, results_of
from wardwire.timeline.results import Decision, Dilution, NotScored, Rerun

TROPONIN = "troponin_i"
# The multiples of the range's top at which a network gives its chances. Others are interpolated.
LEVELS = (1.0, 2.0, 5.0, 10.0)
_WEEK = 7 * DAY
_ANSWERS = dict.fromkeys(("y", "yes", "1", "true", "373066001"), 1.0) | dict.fromkeys(
    ("n", "no", "0", "false", "373067005"), 0.0
)
_BELOW, _ABOVE = ("<", "<="), (">", ">=")


class Analyzer(Assay):
    locations: frozenset[str] = Field(min_length=1)  # the wards whose orders it runs


class DilutionSettings(Settings, Assay):
    analyte: str = TROPONIN
    analyzers: dict[str, Analyzer] = Field(default_factory=dict)
    prior_floor: float = Field(default=0.25, gt=0, le=1)  # as a share of the range's top
    prior_max_hours: float = Field(default=48, gt=0, le=144)
    deadline_minutes: float = Field(default=30, gt=0)
    cardiac_icu_locations: frozenset[str] = frozenset({"CICU", "CCU"})
    event_question: str = ""  # the OBX-3 of an order's question "cardiac event or surgery?"

    @model_validator(mode="after")
    def _check_analyte(self) -> Self:
        assays: list[Assay] = [self, *self.analyzers.values()]
        for assay in assays if self.analyte != TROPONIN else ():
            if missing := {"range_low", "range_top", "factors", "on_board", "minutes"} - assay.model_fields_set:
                raise ValueError(f"the defaults are troponin I's; for {self.analyte}, set {', '.join(sorted(missing))}")
        return self


class SampleDilution(Model):
    feature_version = 1
    feature_names = MappingProxyType({"inputs": features.NAMES})
    settings_type = DilutionSettings
    settings: DilutionSettings
    variants: ClassVar[tuple[str, ...]] = (
        "trend",
        "paper",
        "paper_factors",
        "paper_stat",
        "paper_no_event",
        "rule",
        "threshold",
    )
    baseline_name = "the last result"

    def __init__(self, name: str, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, settings)
        analyte = self._analyte = self.settings.analyte
        self.analyte_name = "troponin I" if analyte == TROPONIN else analyte.replace("_", " ")
        self.outcome = Coding("urn:wardwire:outcome", "over-range", f"A {self.analyte_name} above the analyzer's range")
        self.intended_use = (
            f"For repeat {self.analyte_name} orders: whether to dilute the sample on its first run, to save the time "
            "of a rerun. It chooses how a tube is run, and says nothing about the patient. "
            "A first sample is never diluted."
        )
        self.triggers = frozenset({("order", analyte)})
        self.inputs = Inputs(recent=frozenset({analyte, "cardiac_event"}), lookback=_WEEK + DAY)
        self.starter = STARTERS / "dilution" if (name, analyte) == ("dilution", TROPONIN) else None

    def assay_for(self, order: Fact) -> tuple[str, Assay]:
        """The analyzer's name, if the order's ward has one of its own."""
        location = order.details.get("location")
        return next(
            ((name, it) for name, it in self.settings.analyzers.items() if location in it.locations),
            ("", self.settings),
        )

    def _orders(self, timeline: Timeline) -> list[Fact]:
        return [order for order in timeline.of_kind("order") if order.concept == self._analyte]

    def _results(self, timeline: Timeline) -> list[Fact]:
        """Including those set aside: a later result that we cannot read makes an earlier one no guide."""
        return [fact for fact in timeline.of_kind("observation") if fact.candidate == self._analyte]

    def occasions(self, timeline: Timeline) -> list[Occasion]:
        results, deadline = self._results(timeline), round(self.settings.deadline_minutes * MINUTE)
        return [
            # The deadline runs from when the order was sent: one that sat in an engine's queue is already late.
            Occasion(order, order.observed_at or order.known_at, _sent_at(order) + deadline)
            for order in self._orders(timeline)
            if is_open(order) and not results_of(order, results)
        ]

    def exclusion(self, timeline: Timeline) -> str:
        return f"no recent {self.analyte_name} order is open"

    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored:
        order, settings = occasion.anchor, self.settings
        results = [
            it for it in self._results(timeline) if it.observed_at is None or it.observed_at >= timeline.now - _WEEK
        ]
        if reason := self._doubt(timeline, order, results):
            return NotScored(reason)
        # Of results that share the latest time the lowest counts, since two that disagree leave us in doubt.
        usable = sorted((it for it in results if it.concept), key=lambda it: (it.observed_at, -(it.value or 0)))
        events = [
            fact
            for fact in timeline.facts
            if "cardiac_event" in fact.groups
            and fact.status in ("active", "completed", "in-progress")
            and 0 <= timeline.now - (fact.observed_at or DAWN) <= _WEEK
        ]
        answer = _ANSWERS.get((order.details.get(f"answer:{settings.event_question}") or "").lower())
        stays = [stay for stay in timeline.of_kind("encounter") if stay.status == "in-progress"]
        location = order.details.get("location") or (stays[-1].details.get("location") if stays else None)
        assay, priority = self.assay_for(order)[1], order.details.get("priority")
        values = features.trend(usable, assay.range_top, assay.factors, timeline.now) | {
            "cardiac_icu": math.nan if location is None else location in settings.cardiac_icu_locations,
            # That none was recorded does not mean that there was none.
            "cardiac_event": answer if answer is not None else 1 if events else math.nan,
            "stat": math.nan if priority is None else priority == "stat",
        }
        return Features({"inputs": features.as_array(values)}, [*events, *usable])

    def _doubt(self, timeline: Timeline, order: Fact, results: list[Fact]) -> str | None:
        if not order.details.get("placer") and not order.details.get("filler"):
            return "the order has no placer or filler number to change it by"
        specimen = order.details.get("specimen")
        if specimen and any(
            it.details.get("specimen") == specimen and it.entry < order.entry for it in self._orders(timeline)
        ):
            return "this test has already been ordered on this specimen"
        if not results:
            return f"there is no {self.analyte_name} from the last week"
        for prior in (it for it in results if it.observed_at in (None, results[-1].observed_at)):
            if prior.concept is None:
                return f"the last {self.analyte_name} could not be used ({prior.set_aside})"
            if prior.status not in ("final", "corrected"):
                return f"the last {self.analyte_name} is not final"
            if prior.observed_at is None or prior.observed_at > timeline.now + 10 * MINUTE:
                return f"the last {self.analyte_name} has no time, or one in the future"
        return None

    def _chances(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        """[item, level]: that the sample is at least each of LEVELS times the top of the range."""
        inputs, parameters = np.stack([arrays["inputs"] for arrays in batch]), bundle.manifest.parameters
        if "cutoff" not in parameters:
            return np.minimum(bundle.run(inputs=inputs), 1)  # a sum of shares can round to just over 1
        over = 1 / (1 + np.exp(-parameters["slope"] * np.nan_to_num(inputs[:, :1]) - parameters["intercept"]))
        return np.pad(over, ((0, 0), (0, len(LEVELS) - 1))).astype(np.float32)

    def predict(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        return self._chances(bundle, batch)[:, 0]

    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Dilution:
        settings, prior, (analyzer, assay) = self.settings, features.basis[-1], self.assay_for(occasion.anchor)
        chances = self._chances(bundle, [features.arrays])[0]
        probability, ratio = float(chances[0]), (prior.value or 0) / assay.range_top
        rationale = (
            f"The last {self.analyte_name} was {prior.comparator or ''}{prior.value:g} {prior.unit}. "
            f"The chance that this sample is over range is {100 * probability:.0f}%."
        )
        if prior.comparator in _BELOW or ratio <= settings.prior_floor:
            return Dilution(1, probability, f"{rationale} That result is not high enough for a dilution to be safe.")
        if features.arrays["inputs"][1] > np.float32(math.log1p(settings.prior_max_hours)):
            return Dilution(1, probability, f"{rationale} That result is too old to dilute by.")
        if (cutoff := bundle.manifest.parameters.get("cutoff")) is not None:
            chances = np.array([ratio >= cutoff, *chances[1:]], np.float32)
        exceeds = partial(_interpolated, chances)
        factor, best = (assay.best_factor(exceeds, by_hand=by_hand) for by_hand in (False, True))
        # The on-board factor is asked for even so, in case nobody takes up the task.
        return Dilution(factor, probability, rationale, by_hand=best if best != factor else None, analyzer=analyzer)

    def follow_up(self, timeline: Timeline, decision: Decision) -> Rerun | None:
        """Check each new result of a tube that we may have had diluted. Its value is already multiplied back."""
        assay = self.assay_for(decision.anchor)[1]
        results = [it for it in results_of(decision.anchor, self._results(timeline)) if it.seq > decision.seq]
        if not results or ((result := max(results, key=lambda it: it.seq)).value is None and not result.comparator):
            return None
        by_hand = getattr(decision.result, "made_by_hand", None) or 1
        factor, source = max(int(result.details.get("dilution") or decision.diluted), by_hand), result.term.source
        if factor <= 1:
            return None
        is_above = result.comparator in _ABOVE
        if result.comparator in _BELOW or (
            not is_above and not (result.concept and (result.value or 0) >= assay.lowest_valid(factor))
        ):
            limit = f"{assay.lowest_valid(factor):g}, the lowest that is valid at 1:{factor}"
            finding = f"is below {limit}" if result.concept else f"cannot be checked against {limit}"
            return Rerun(
                1, f"Hold this result: it {finding}. Run the sample again undiluted.", is_held=True, reported_by=source
            )
        # ">40" from a tube that we asked to have at 1:5 is from an earlier step, and the lab's own rule applies.
        earlier_top = assay.range_top * max(it for it in assay.steps if it < factor)
        is_at_its_limit = result.value is None or not result.concept or result.value > earlier_top
        if is_above and is_at_its_limit and (further := assay.next_factor(factor)):
            text = f"Still over range at 1:{factor}. Run the sample again at 1:{further}."
            return (
                Rerun(further, text, reported_by=source)
                if further in assay.on_board
                else Rerun(1, text, by_hand=further, reported_by=source)
            )
        return None

    def minutes_saved(self, later: Timeline, decision: Decision) -> float | None:
        if (outcome := self.label(later, Occasion.of(decision))) is None or not isinstance(decision.result, Dilution):
            return None
        assay, ratio = self.assay_for(decision.anchor)[1], outcome.value or 0
        usual, told = (assay.expected_minutes(it, lambda level: ratio >= level) for it in (1, decision.result.factor))
        return usual - told

    def closes_at(self, occasion: Occasion) -> Instant:
        return occasion.due_at

    def label(self, later: Timeline, occasion: Occasion) -> Outcome | None:
        results = results_of(occasion.anchor, later.series(self._analyte))
        # Of a run and its rerun, the one that gave a number.
        result = max(results, key=lambda it: (it.comparator is None, it.known_at), default=None)
        if result is None or result.value is None:
            return None
        assay = self.assay_for(occasion.anchor)[1]
        ratio = result.value / assay.range_top
        if result.comparator in _BELOW:
            return Outcome(False, min(ratio, 0.99))
        return Outcome(ratio >= 1, ratio, features.is_lower_bound(result, assay.range_top, assay.factors))

    def baseline(self, arrays: Arrays) -> float:
        return float(arrays["inputs"][0])

    def train(self, examples: Sequence[Example], training: Training) -> Trained:
        from wardwire.models.dilution.training import train

        return train(examples, training, self.settings)


def _interpolated(chances: Array, multiple: float) -> float:
    """Past the last level it is taken as 0, which errs towards less dilution."""
    return float(np.interp(math.log(multiple), np.log(LEVELS), chances, right=0))


def _sent_at(order: Fact) -> Instant:
    return order.known_at if order.revised_at == DAWN else min(order.revised_at, order.known_at)
