"""Which inputs matter, found with forward passes only, so that it works for any model and without torch."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from wardwire.models.contract import Array, Arrays
from wardwire.models.metrics import Ranking

Predict: TypeAlias = Callable[[Sequence[Arrays]], Array]
FeatureNames: TypeAlias = Mapping[str, Sequence[str]]


def inputs_of(feature_names: FeatureNames) -> dict[str, tuple[str, list[int]]]:
    """Each input's array and columns. The categories of one input go together."""
    found: dict[str, tuple[str, list[int]]] = {}
    for array, names in feature_names.items():
        for column, name in enumerate(names):
            found.setdefault(name.partition("=")[0], (array, []))[1].append(column)
    return found


def _with_columns(arrays: Arrays, array: str, columns: list[int], values: Array | float) -> Arrays:
    changed = arrays[array].copy()
    changed[..., columns] = values
    return {**arrays, array: changed}


def contributors(predict: Predict, feature_names: FeatureNames, arrays: Arrays) -> list[tuple[str, float]]:
    """By how much each input moves this probability from what it would be if that input were missing."""
    present = {
        name: at for name, at in inputs_of(feature_names).items() if not np.isnan(arrays[at[0]][..., at[1]]).all()
    }
    whole, *without = predict([arrays, *(_with_columns(arrays, *at, np.nan) for at in present.values())]).tolist()
    return sorted(
        ((name, whole - other) for name, other in zip(present, without, strict=True)), key=lambda it: -abs(it[1])
    )


def permutation_importance(
    predict: Predict,
    feature_names: FeatureNames,
    batch: Sequence[Arrays],
    labels: NDArray[np.bool_],
    only: Collection[str] | None = None,
) -> dict[str, float]:
    """The AUROC lost when an input is shuffled among decisions at the same step, largest first."""
    rng = np.random.default_rng(0)
    alike: defaultdict[tuple[tuple[int, ...], ...], list[int]] = defaultdict(list)
    for at, arrays in enumerate(batch):
        alike[tuple(array.shape for array in arrays.values())].append(at)
    whole, lost = Ranking(predict(batch), labels).auroc(), {}
    for name, (array, columns) in inputs_of(feature_names).items():
        if only is not None and name not in only:
            continue
        donors = {
            at: donor for group in alike.values() for at, donor in zip(group, rng.permutation(group), strict=True)
        }
        shuffled = [
            _with_columns(it, array, columns, batch[donors[at]][array][..., columns]) for at, it in enumerate(batch)
        ]
        lost[name] = round(whole - Ranking(predict(shuffled), labels).auroc(), 4)
    return dict(sorted(lost.items(), key=lambda it: -it[1]))
