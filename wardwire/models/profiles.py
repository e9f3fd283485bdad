"""What the inputs looked like in training, and how far one patient or one week is from that."""

from collections.abc import Mapping, Sequence

import numpy as np

from wardwire.models.bundle import Profile
from wardwire.models.contract import Array, Arrays
from wardwire.models.sequences import carry_forward

_FAR_DEVIATIONS = 3  # beyond the 1st or 99th percentile
_FAR_SHARE, _FAR_COUNT = 0.3, 3
_SMALLEST_SHARE = 0.005


def latest(arrays: Arrays) -> Array:
    """One value for each feature: of a sequence, the last that was seen."""
    return np.concatenate(
        [it if it.ndim == 1 else carry_forward(it)["carried"][-1] for _, it in sorted(arrays.items())]
    )


def flat_names(feature_names: Mapping[str, Sequence[str]]) -> list[str]:
    return [name for _, names in sorted(feature_names.items()) for name in names]


def _shares(values: Array, edges: Sequence[float]) -> Array:
    counts = np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
    return (counts / max(len(values), 1)).astype(np.float32)


def profile(names: Sequence[str], rows: Array) -> dict[str, Profile]:
    """Percentiles only, so that a bundle holds no single patient's extreme."""
    found = {}
    for name, column in zip(names, rows.T, strict=True):
        seen = column[~np.isnan(column)]
        low, *quintiles, high = np.percentile(seen, [1, 20, 40, 60, 80, 99]) if len(seen) else [0.0] * 6
        # Rounded up a little, so that a value that lies on an edge always falls on the same side of it.
        edges = sorted({round(float(edge) + 1e-4, 4) for edge in quintiles})
        found[name] = Profile(
            missing=round(1 - len(seen) / len(column), 4),
            low=round(float(low), 4),
            high=round(float(high), 4),
            deviation=round(float(seen.std()), 4) if len(set(seen.tolist())) > 2 else 0,
            edges=edges,
            shares=[round(float(share), 4) for share in _shares(seen, edges)],
        )
    return found


def is_far(reference: Mapping[str, Profile], arrays: Arrays) -> bool:
    """One wild value is a sick patient, whom the model should see. Many at once is another kind of data."""
    judged = [
        not it.low - _FAR_DEVIATIONS * it.deviation <= value <= it.high + _FAR_DEVIATIONS * it.deviation
        for it, value in zip(reference.values(), latest(arrays).tolist(), strict=True)
        if it.deviation and value == value
    ]
    return sum(judged) >= max(min(_FAR_COUNT, len(judged)), _FAR_SHARE * len(judged), 1)


def drift(reference: Mapping[str, Profile], rows: Array) -> dict[str, dict[str, float]]:
    """For each feature: the share missing, then and now, and the population stability index of what is present."""
    found = {}
    for (name, then), column in zip(reference.items(), rows.T, strict=True):
        seen = column[~np.isnan(column)]
        found[name] = {"missing": round(1 - len(seen) / len(column), 3), "missing_in_training": then.missing}
        if len(seen) and then.missing < 1:
            old, new = (np.maximum(it, _SMALLEST_SHARE) for it in (then.shares, _shares(seen, then.edges)))
            found[name]["psi"] = round(float(((new - old) * np.log(new / old)).sum()), 3)
    return found
