"""Logistic regression under glmnet's penalty, on a sparse matrix, tuned by cross-validation.

    mean log loss + lambda * ((1 - alpha) / 2 * |b|^2 + alpha * |b|_1),  where b is for standardised columns

Each coefficient is split into two that cannot be negative, which makes the penalty smooth for L-BFGS-B. That takes a
warm start, so a whole path costs about as much as one fit by saga.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize
from scipy.special import expit

from wardwire.models.metrics import Floats

ALPHAS = (0.08, 0.5, 1.0)  # the first is the paper's optimum
_PATH = np.geomspace(0.5, 0.002, 10)  # as shares of the lambda that leaves no coefficient


class Fit(NamedTuple):
    coefficients: Floats
    intercept: float

    def logits(self, matrix: Any) -> Floats:
        return np.asarray(matrix @ self.coefficients + self.intercept)


class Tuned(NamedTuple):
    alpha: float
    penalty: float  # lambda
    held_out_logits: Floats


def _moments(matrix: Any) -> tuple[Floats, Floats]:
    """Each column's mean, and one over its deviation; 0 if it does not vary."""
    mean, square = (
        np.bincount(matrix.indices, it, matrix.shape[1]) / matrix.shape[0] for it in (matrix.data, matrix.data**2)
    )
    variance = square - mean**2
    return mean, np.where(variance > 1e-9, 1 / np.sqrt(np.maximum(variance, 1e-9)), 0)


def path(matrix: Any, labels: Floats, alpha: float, penalties: Sequence[float]) -> Iterator[Fit]:
    (mean, scale), (rows, width) = _moments(matrix), matrix.shape

    def unpacked(point: Floats) -> Fit:
        coefficients = (point[:width] - point[width:-1]) * scale
        return Fit(coefficients, float(point[-1] - mean @ coefficients))

    def objective(point: Floats, penalty: float) -> tuple[float, Floats]:
        logits, beta = unpacked(point).logits(matrix), point[:width] - point[width:-1]
        errors = (expit(logits) - labels) / rows
        slope = (errors @ matrix - mean * errors.sum()) * scale + penalty * (1 - alpha) * beta
        value = log_loss(logits, labels) + penalty * ((1 - alpha) / 2 * beta @ beta + alpha * point[:-1].sum())
        return value, np.r_[penalty * alpha + slope, penalty * alpha - slope, errors.sum()]

    point = np.r_[np.zeros(2 * width), np.log(labels.mean() / (1 - labels.mean()))]
    bounds = Bounds(np.r_[np.zeros(2 * width), -np.inf], np.inf)
    for penalty in penalties:
        point = minimize(
            objective, point, (penalty,), "L-BFGS-B", jac=True, bounds=bounds, options={"ftol": 1e-9, "gtol": 1e-5}
        ).x
        yield unpacked(point)


def log_loss(logits: Floats, labels: Floats) -> float:
    return float(np.mean(np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))) - labels * logits))


def _held_out(matrix: Any, labels: Floats, is_held_out: NDArray[np.bool_], alpha: float, penalties: Floats) -> Floats:
    """[penalty, row]. A path that has begun to overfit is not followed further."""
    unseen, found, losses = matrix[is_held_out], [], []
    for fit in path(matrix[~is_held_out], labels[~is_held_out], alpha, penalties.tolist()):
        found.append(fit.logits(unseen))
        losses.append(log_loss(found[-1], labels[is_held_out]))
        if len(losses) > 2 and losses[-1] > losses[-2]:
            break
    return np.array(found + found[-1:] * (len(penalties) - len(found)))


def one_standard_error(losses: Floats) -> tuple[int, int]:
    """Of [alpha, penalty, fold], penalties falling: the best alpha, and its largest penalty that is about as good.

    The error is that of each fold's difference from the best. glmnet takes that of the loss itself, which mostly
    measures how the folds' patients differ, and at the paper's size drops real odds ratios as large as 1.6.
    """
    means = losses.mean(-1)
    alpha, best = divmod(int(means.argmin()), means.shape[1])
    margin = (losses[alpha] - losses[alpha, best]).std(-1, ddof=1) / np.sqrt(losses.shape[-1])
    return alpha, int(np.argmax(means[alpha] <= means[alpha, best] + margin))


def tune(matrix: Any, labels: Floats, folds: NDArray[np.int64]) -> Tuned:
    steepest = np.abs((labels - labels.mean()) @ matrix * _moments(matrix)[1]).max() / len(labels)
    penalties, sides = [steepest / alpha * _PATH for alpha in ALPHAS], [folds == k for k in np.unique(folds)]
    tasks = (
        delayed(_held_out)(matrix, labels, side, *grid)
        for grid in zip(ALPHAS, penalties, strict=True)
        for side in sides
    )
    found = iter(Parallel()(tasks))
    logits = np.empty((len(ALPHAS), len(_PATH), len(labels)))
    for of_alpha in logits:
        for side in sides:
            of_alpha[:, side] = next(found)
    losses = np.array(
        [[[log_loss(row[side], labels[side]) for side in sides] for row in of_alpha] for of_alpha in logits]
    )
    alpha, penalty = one_standard_error(losses)
    return Tuned(ALPHAS[alpha], float(penalties[alpha][penalty]), logits[alpha, penalty])
