"""Turning a grid with holes into what GRU-D reads. Training and serving both use this."""

import numpy as np

from wardwire.models.contract import Array


def carry_forward(values: Array) -> dict[str, Array]:
    """From [..., step, feature] with NaN holes: the last value seen, whether it is from this step, and the gap.

    The gap is the number of steps since the last observation before this step, and is 0 at the first.
    """
    steps = np.arange(values.shape[-2], dtype=np.int16)[:, None]
    is_seen = values == values
    seen_at = np.maximum.accumulate(steps * is_seen, axis=-2)
    gap = np.zeros_like(values)
    gap[..., 1:, :] = steps[1:] - seen_at[..., :-1, :]
    return {"carried": np.take_along_axis(values, seen_at, axis=-2), "mask": is_seen.astype(np.float32), "gap": gap}
