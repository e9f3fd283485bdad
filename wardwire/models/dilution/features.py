"""The paper's inputs, and the trend of the results before the last. A variant uses some of them."""

import math
from collections.abc import Sequence

import numpy as np

from wardwire.models.contract import Array
from wardwire.timeline.facts import Fact
from wardwire.timeline.instants import HOUR, Instant

PAPER = ("last_result", "hours_since", "cardiac_icu", "cardiac_event")
TREND = (
    "last_is_a_bound",
    "last_is_over_range",
    "change",
    "hours_between",
    "projected",
    "fall_from_peak",
    "hours_since_first",
)
NAMES = (*PAPER, "stat", *TREND)

_LOWEST_RATIO = 1e-4
_MOST_PROJECTED = math.log(10)


def is_lower_bound(result: Fact, range_top: float, factors: Sequence[int]) -> bool:
    """A result that sits exactly on a limit has usually lost its ">" on the way."""
    return result.comparator in (">", ">=") or any(result.value == range_top * factor for factor in (1, *factors))


def trend(results: Sequence[Fact], range_top: float, factors: Sequence[int], now: Instant) -> dict[str, float]:
    """Results are logarithms of their ratio to the top of the range, and hours are log(1 + hours)."""
    levels = [math.log(max((result.value or 0) / range_top, _LOWEST_RATIO)) for result in results]
    hours = [max(now - (result.observed_at or now), 0) / HOUR for result in results]
    last = results[-1]
    is_bound = is_lower_bound(last, range_top, factors)
    found = {
        "last_result": levels[-1],
        "hours_since": math.log1p(hours[-1]),
        "last_is_a_bound": float(is_bound),
        "last_is_over_range": float(levels[-1] >= 0 and last.comparator not in ("<", "<=")),
        "projected": levels[-1],
        "fall_from_peak": max(levels) - levels[-1],
        "hours_since_first": math.log1p(hours[0]),
    }
    # A rerun or a second report of one sample says nothing of the slope.
    earlier = next((at for at in reversed(range(len(results))) if hours[at] - hours[-1] >= 0.5), None)
    if earlier is not None:
        change, between = levels[-1] - levels[earlier], hours[earlier] - hours[-1]
        if is_bound:
            change = max(change, 0)  # it may be higher than the one before by any amount, so no fall has been seen
        onward = min(max(change * hours[-1] / between, -_MOST_PROJECTED), _MOST_PROJECTED)
        found |= {"change": change, "hours_between": math.log1p(between), "projected": levels[-1] + onward}
    return found


def as_array(values: dict[str, float]) -> Array:
    return np.array([values.get(name, math.nan) for name in NAMES], np.float32)
