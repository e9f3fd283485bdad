"""What each way of choosing the first run would have done to a lab's turnaround times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wardwire.models.dilution.assay import Assay

TARGET_MINUTES = 60


class Sample(NamedTuple):
    assay: Assay
    ratio: float  # of its result to the top of the range
    minutes: float  # from order to result, as it happened
    actual: int  # the factor of its first run, as it happened
    by_rule: int
    by_model: int

    def modelled_minutes(self, start: int) -> float:
        """Its real time, with the reruns that it had taken off and those that `start` would have needed put on."""
        own, other = (self.assay.expected_minutes(it, lambda level: self.ratio >= level) for it in (self.actual, start))
        return self.minutes - own + other


def compare(samples: Sequence[Sample]) -> dict[str, dict[str, float]]:
    policies = {
        "no_model": [1] * len(samples),
        "rule": [it.by_rule for it in samples],
        "model": [it.by_model for it in samples],
    }
    return {name: _figures(samples, starts) for name, starts in policies.items()}


def _figures(samples: Sequence[Sample], starts: Sequence[int]) -> dict[str, float]:
    pairs = list(zip(samples, starts, strict=True))
    minutes = np.array([sample.modelled_minutes(start) for sample, start in pairs])
    figures: dict[str, float] = {
        "diluted_at_once": sum(start > 1 for start in starts),
        "reruns_avoided": sum(
            sample.ratio >= step for sample, start in pairs for step in sample.assay.steps if step < start
        ),
        "needless_dilutions": sum(start > 1 and sample.ratio < 1 for sample, start in pairs),
        "minutes_saved": round(sum(sample.modelled_minutes(1) for sample in samples) - float(minutes.sum())),
    }
    for prefix, some in (("", minutes), ("over_range_", minutes[[sample.ratio >= 1 for sample in samples]])):
        if len(some):
            median, high = np.percentile(some, [50, 90]).round(1).tolist()
            late = round(float((some > TARGET_MINUTES).mean()), 4)
            figures |= {f"{prefix}median": median, f"{prefix}p90": high, f"{prefix}share_over_60": late}
    return figures
