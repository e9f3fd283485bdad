"""On each troponin I order, decide whether the analyzer should dilute at once, and save itself a run.

A dilution raises the lowest value that can be measured, so a needless one can hide a small true rise.
The guards here stand outside the network, and any doubt leaves the tube undiluted.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from wardwire.models.bundle import Bundle, Trained
from wardwire.models.contract import Example, Features, Inputs, Model, Occasion, Settings
from wardwire.timeline.facts import Coding, Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, HOUR, MINUTE
from wardwire.timeline.results import Dilution, NotScored

ANALYTE = "troponin_i"
_RECENT_EVENT = 7 * DAY


class DilutionSettings(Settings):
    range_top_ng_per_ml: float = Field(default=40, gt=0)
    factor: int = Field(default=5, ge=2, le=1000)  # one that the analyzer makes on board
    prior_floor: float = Field(default=0.25, gt=0, le=1)  # as a share of the range's top
    prior_max_hours: float = Field(default=48, gt=0, le=144)
    deadline_minutes: float = Field(default=30, gt=0)
    cardiac_icu_locations: frozenset[str] = frozenset({"CICU", "CCU"})


class TroponinDilution(Model):
    name = "dilution"
    outcome = Coding("urn:wardwire:outcome", "over-range", "Troponin I above the analyzer's range")
    feature_version = 1
    feature_names: ClassVar[Mapping[str, Sequence[str]]] = {
        "inputs": ("log_prior_over_range_top", "log_hours_since_prior", "cardiac_icu", "cardiac_event")
    }
    triggers = frozenset({("order", ANALYTE)})
    settings_type = DilutionSettings
    settings: DilutionSettings
    inputs = Inputs(recent=frozenset({ANALYTE, "cardiac_event"}), lookback=_RECENT_EVENT + DAY)

    def occasions(self, timeline: Timeline) -> list[Occasion]:
        answered = {number for result in _results(timeline) for number in _numbers(result)}
        deadline = round(self.settings.deadline_minutes * MINUTE)
        return [
            # The deadline runs from when the order was sent: one that sat in an engine's queue is already late.
            Occasion(order, order.observed_at or order.known_at, min(order.revised_at, order.known_at) + deadline)
            for order in timeline.of_kind("order")
            if order.concept == ANALYTE and order.status in ("active", "") and answered.isdisjoint(_numbers(order))
        ]

    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored:
        order, settings = occasion.anchor, self.settings
        if not order.details.get("placer") and not order.details.get("filler"):
            return NotScored("the order has no placer or filler number to change it by")
        results = _results(timeline)
        if not results:
            return NotScored("there is no earlier troponin I")
        # All that share the latest time, since two that disagree leave us in doubt.
        latest = [result for result in results if result.observed_at == results[-1].observed_at]
        if reason := next(filter(None, (self._doubt(prior, timeline) for prior in latest)), None):
            return NotScored(reason)
        prior = min(latest, key=lambda result: result.value or 0)
        hours = max(timeline.now - (prior.observed_at or DAWN), 0) / HOUR
        events = [
            fact
            for fact in timeline.facts
            if "cardiac_event" in fact.groups
            and fact.status in ("active", "completed", "in-progress")
            and 0 <= timeline.now - (fact.observed_at or DAWN) <= _RECENT_EVENT
        ]
        stays = [stay for stay in timeline.of_kind("encounter") if stay.status == "in-progress"]
        location = order.details.get("location") or (stays[-1].details.get("location") if stays else None)
        values = (
            math.log((prior.value or 0) / settings.range_top_ng_per_ml),
            math.log1p(hours),
            math.nan if location is None else location in settings.cardiac_icu_locations,
            1 if events else math.nan,  # that none was recorded does not mean that there was none
        )
        return Features({"inputs": np.array(values, np.float32)}, [prior, *events])

    def _doubt(self, prior: Fact, timeline: Timeline) -> str | None:
        settings = self.settings
        if prior.concept is None:
            return f"the last troponin I could not be used ({prior.set_aside})"
        if prior.status not in ("final", "corrected"):
            return "the last troponin I is not final"
        if prior.observed_at is None or prior.observed_at > timeline.now + 10 * MINUTE:
            return "the last troponin I has no time, or one in the future"
        if timeline.now - prior.observed_at > settings.prior_max_hours * HOUR:
            return "the last troponin I is too old"
        if prior.comparator in ("<", "<=") or (prior.value or 0) <= settings.prior_floor * settings.range_top_ng_per_ml:
            return "the last troponin I was not high"
        return None

    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Dilution:
        probability = float(bundle.run(inputs=features.arrays["inputs"][None])[0])
        prior = features.basis[0]
        rationale = (
            f"The last troponin I was {prior.comparator or ''}{prior.value:g} {prior.unit}. "
            f"The chance that this sample is over range is {100 * probability:.0f}%."
        )
        factor = self.settings.factor if probability >= bundle.manifest.parameters["threshold"] else 1
        return Dilution(factor, probability, rationale)

    def label(self, outcome: Timeline, occasion: Occasion) -> bool | None:
        numbers = _numbers(occasion.anchor)
        result = next((it for it in reversed(outcome.series(ANALYTE)) if numbers & _numbers(it)), None)
        if result is None or result.value is None:
            return None
        return result.comparator not in ("<", "<=") and result.value >= self.settings.range_top_ng_per_ml

    def train(self, examples: Sequence[Example], seed: int) -> Trained:
        from wardwire.models.dilution.training import train

        return train(examples, seed)


def _results(timeline: Timeline) -> list[Fact]:
    """Including those set aside: a later result that we cannot read makes an earlier one no guide."""
    return [fact for fact in timeline.of_kind("observation") if fact.candidate == ANALYTE]


def _numbers(fact: Fact) -> set[tuple[str, str]]:
    return {
        (role, number) for role in ("placer", "filler", "specimen", "request") if (number := fact.details.get(role))
    }
