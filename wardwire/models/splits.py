"""Splitting examples by patient, so that nobody is on both sides."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def patient_folds(items: Iterable[tuple[str, bool]], folds: int, seed: int) -> NDArray[np.int64]:
    """The fold of each patient and label. Patients with an event are spread evenly, whatever the order of the items."""
    pairs = list(items)
    with_event = {name for name, label in pairs if label}
    shuffled = sorted(
        {name for name, _ in pairs},
        key=lambda name: (name in with_event, hashlib.sha256(f"{seed}|{name}".encode()).digest()),
    )
    fold = {name: rank % folds for rank, name in enumerate(shuffled)}
    return np.array([fold[name] for name, _ in pairs], dtype=np.int64)
