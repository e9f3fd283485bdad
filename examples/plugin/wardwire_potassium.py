"""An example plug-in: after each potassium result, the chance that the next one is low. Not for clinical use."""

from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from wardwire.models.bundle import Bundle, Trained
from wardwire.models.contract import Array, Arrays, Example, Features, Inputs, Model, Occasion, Outcome, Training
from wardwire.timeline.facts import Coding
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAY, Instant
from wardwire.timeline.results import NotScored, Risk

LOW = 3.5  # mmol/L, the catalogue's unit, whatever unit it was sent in
HORIZON = 2 * DAY


class LowPotassium(Model):
    outcome = Coding("urn:example:outcome", "low-potassium", "The next potassium is low")
    intended_use = "An example of a plug-in."
    feature_version = 1
    feature_names = MappingProxyType({"inputs": ("potassium",)})
    baseline_name = "the last potassium"
    triggers = frozenset({("observation", "potassium")})
    inputs = Inputs(recent=frozenset({"potassium"}), lookback=3 * DAY)

    def occasions(self, timeline: Timeline) -> list[Occasion]:
        return [Occasion(it, it.known_at, it.known_at + DAY) for it in timeline.series("potassium")[-1:]]

    def exclusion(self, timeline: Timeline) -> str:
        return "no potassium is known"

    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored:
        last = occasion.anchor
        if last.comparator:
            return NotScored("the last potassium is only a bound")
        return Features({"inputs": np.array([last.value], np.float32)}, basis=[last])

    def predict(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        learned, values = bundle.manifest.parameters, np.array([it["inputs"][0] for it in batch])
        return (1 / (1 + np.exp(-learned["slope"] * values - learned["intercept"]))).astype(np.float32)

    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Risk:
        return Risk(float(self.predict(bundle, [features.arrays])[0]), self.closes_at(occasion))

    def closes_at(self, occasion: Occasion) -> Instant:
        return occasion.due_at + HORIZON

    def label(self, later: Timeline, occasion: Occasion) -> Outcome | None:
        following = (it for it in later.series("potassium") if 0 < it.known_at - occasion.due_at <= HORIZON)
        return next((Outcome(it.value < LOW) for it in following if it.value is not None), None)

    def baseline(self, arrays: Arrays) -> float:
        return -float(arrays["inputs"][0])

    def train(self, examples: Sequence[Example], training: Training) -> Trained:
        from sklearn.linear_model import LogisticRegression

        fit = LogisticRegression(C=100).fit([it.arrays["inputs"] for it in examples], [it.label for it in examples])
        return Trained({}, {"slope": fit.coef_.item(), "intercept": fit.intercept_.item(), "threshold": 0.5})
