"""An elastic net of the site's own, or a calibration of the coefficients that it starts from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_matrix

from wardwire.models.bundle import WEIGHTS, Trained
from wardwire.models.calibration import platt, require_both_outcomes
from wardwire.models.contract import Example, SparseArrays, Training, TrainingError
from wardwire.models.distress import elastic_net
from wardwire.models.distress.evaluation import SPECIFICITY
from wardwire.models.distress.vocabulary import NAMES
from wardwire.models.metrics import Floats, Ranking
from wardwire.models.splits import patient_folds

FOLDS = 5
_HIGH_SPECIFICITY = 0.9


def as_matrix(examples: Sequence[Example]) -> Any:
    """With NaN where a value is missing."""
    rows = [it.arrays for it in examples if isinstance(it.arrays, SparseArrays)]
    starts = np.r_[0, np.cumsum([len(row.columns) for row in rows])]
    values, columns = (
        np.frombuffer(b"".join(it.numbers for it in rows), np.float32),
        np.frombuffer(b"".join(it.columns for it in rows), np.uint16),
    )
    matrix = csr_matrix((values.astype(float), columns.astype(np.int32), starts), (len(examples), len(NAMES)))
    matrix.eliminate_zeros()
    return matrix


def column_means(matrix: Any) -> Floats:
    is_missing = np.isnan(matrix.data)
    present = matrix.shape[0] - np.bincount(matrix.indices[is_missing], minlength=matrix.shape[1])
    return np.asarray(np.bincount(matrix.indices, np.nan_to_num(matrix.data), matrix.shape[1]) / np.maximum(present, 1))


def filled(matrix: Any, means: ArrayLike) -> Any:
    data = np.where(np.isnan(matrix.data), np.asarray(means)[matrix.indices], matrix.data)
    return csr_matrix((data, matrix.indices, matrix.indptr), matrix.shape)


def folds_of(examples: Sequence[Example], seed: int) -> NDArray[np.int64]:
    return patient_folds([(it.patient, it.label) for it in examples], FOLDS, seed)


def packed(coefficients: ArrayLike, means: ArrayLike, ranking: Ranking, **parameters: float) -> Trained:
    """`ranking` is of the scores that it will give."""
    arrays = {"coefficients": np.asarray(coefficients, np.float32), "means": np.asarray(means, np.float32)}
    # Just under the score, so that the last bit of a sum cannot move a common score across it.
    cuts = {
        name: ranking.threshold_at(it) * (1 - 1e-5)
        for name, it in (("threshold", SPECIFICITY), ("high_band", _HIGH_SPECIFICITY))
    }
    metrics = {"out_of_fold_auroc": round(ranking.auroc(), 4), "coefficients": float(np.count_nonzero(coefficients))}
    return Trained({WEIGHTS: safetensors.numpy.save(arrays)}, parameters | cuts, metrics)


def train(examples: Sequence[Example], training: Training) -> Trained:
    require_both_outcomes(examples, 2 * FOLDS)
    means, labels, learned = column_means(matrix := as_matrix(examples)), [it.label for it in examples], {}
    matrix = filled(matrix, means)
    if training.variant == "calibrate":
        if training.start_from is None:
            raise TrainingError("calibrate needs --from, with the bundle whose coefficients are to be kept")
        fit = elastic_net.Fit(training.start_from.weights["coefficients"].astype(float), 0)
        held_out = fit.logits(matrix)
    else:
        outcomes = np.array(labels, float)
        alpha, penalty, held_out = elastic_net.tune(matrix, outcomes, folds_of(examples, training.seed))
        (fit,), learned = elastic_net.path(matrix, outcomes, alpha, [penalty]), {"alpha": alpha, "lambda": penalty}
    # The penalty pulls every risk towards the mean, which this undoes.
    slope, intercept, risks = platt(held_out, labels)
    if slope <= 0:
        raise TrainingError("the scores do not rank these patients better than chance, so they cannot be calibrated")
    return packed(
        fit.coefficients,
        means,
        Ranking(risks, labels),
        slope=slope,
        intercept=intercept + slope * fit.intercept,
        is_calibrated=1,
        **learned,
    )
