"""Splitting examples by patient, so that nobody is on both sides."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def patient_folds(patients: Iterable[str], folds: int, seed: int) -> NDArray[np.int64]:
    """The fold of each item. Folds are of equal size in patients, and do not depend on the order of the items."""
    names = list(patients)
    shuffled = sorted(set(names), key=lambda name: hashlib.sha256(f"{seed}|{name}".encode()).digest())
    fold = {name: rank % folds for rank, name in enumerate(shuffled)}
    return np.array([fold[name] for name in names], dtype=np.int64)
