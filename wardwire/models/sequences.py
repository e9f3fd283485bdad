"""Turning a grid with holes into what GRU-D reads. Training and serving both use this."""

import numpy as np

from wardwire.models.contract import Array


def carry_forward(values: Array) -> dict[str, Array]:
    """From [..., step, feature] with NaN holes: the last value seen, and how many steps ago (0 if in this one)."""
    steps = np.arange(values.shape[-2])[:, None]
    seen_at = np.maximum.accumulate(np.where(np.isnan(values), -1, steps), axis=-2)
    carried = np.take_along_axis(values, np.maximum(seen_at, 0), axis=-2)
    return {"carried": carried, "age": (steps - seen_at).astype(np.float32)}
