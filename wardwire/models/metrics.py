"""Discrimination and calibration, with weights, so that a bootstrap by patient sorts only once.

Monitoring runs these inside the service, which has numpy and not scikit-learn.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.float64]

RESAMPLES = 400
T_95 = {5: 2.776, 6: 2.571}  # Student's t, by the number of models


class Ranking:
    def __init__(self, scores: ArrayLike, labels: ArrayLike) -> None:
        """Equal scores are one step of the curves. A missing score ranks last."""
        self._labels = np.asarray(labels, bool)
        descending, self._step = np.unique(-np.nan_to_num(np.asarray(scores, float), nan=-np.inf), return_inverse=True)
        self.thresholds = -descending

    def counts(self, weights: Floats | None = None) -> tuple[Floats, Floats]:
        """True and false positives, at and above each threshold."""
        weights = np.ones(len(self._labels)) if weights is None else weights
        hits, misses = (
            np.bincount(self._step, weights * it, len(self.thresholds)) for it in (self._labels, ~self._labels)
        )
        return np.cumsum(hits, dtype=np.float64), np.cumsum(misses, dtype=np.float64)

    def auroc(self, weights: Floats | None = None) -> float:
        true, false = self.counts(weights)
        if not len(true) or not true[-1] or not false[-1]:
            return math.nan
        return float(np.trapezoid(np.r_[0, true], np.r_[0, false]) / (true[-1] * false[-1]))

    def average_precision(self, weights: Floats | None = None) -> float:
        true, false = self.counts(weights)
        if not len(true) or not true[-1]:
            return math.nan
        return float((np.diff(true, prepend=0) * true / np.maximum(true + false, 1e-12)).sum() / true[-1])

    def threshold_for(self, sensitivity: float) -> float:
        """The highest that reaches it."""
        true = self.counts()[0]
        return float(self.thresholds[np.searchsorted(true, sensitivity * true[-1])])

    def threshold_at(self, specificity: float) -> float:
        """The lowest that keeps it."""
        false = self.counts()[1]
        return float(self.thresholds[max(np.searchsorted(false, (1 - specificity) * false[-1], "right") - 1, 0)])

    def f_score(self) -> float:
        """At the threshold where sensitivity times specificity is highest."""
        true, false = self.counts()
        if not len(true) or not true[-1] or not false[-1]:
            return math.nan
        best = np.argmax(true * (false[-1] - false))
        return float(2 * true[best] / (true[best] + false[best] + true[-1]))


def ratio(numerator: Floats, denominator: Floats) -> Callable[[Floats], float]:
    """A statistic that is one weighted sum over another."""
    return lambda weights: float(weights @ numerator / total) if (total := weights @ denominator) else math.nan


def with_interval(
    statistic: Callable[[Floats], float], patients: Sequence[str], seed: int = 0
) -> dict[str, float | None]:
    """Its value and 95% interval. Patients are resampled whole, since one patient's decisions are not independent."""
    names, of_row = np.unique(patients, return_inverse=True)
    rng = np.random.default_rng(seed)
    draws = (np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names)) for _ in range(RESAMPLES))
    resampled = [value for draw in draws if not math.isnan(value := statistic(draw[of_row].astype(float)))]
    low, high = np.percentile(resampled, [2.5, 97.5]) if resampled else (math.nan, math.nan)
    figures = {"value": statistic(np.ones(len(of_row))), "low": low, "high": high}
    return {name: None if math.isnan(figure) else round(float(figure), 4) for name, figure in figures.items()}


def figure(value: float, digits: int = 3) -> float | None:
    """For a table."""
    return None if math.isnan(value) else round(float(value), digits)
