"""Platt scaling. Only training imports this."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression

from wardwire.models.contract import Example, TrainingError
from wardwire.models.metrics import Floats


def platt(held_out_logits: ArrayLike, labels: Sequence[bool]) -> tuple[float, float, Floats]:
    """The slope, the intercept and their probabilities. No logit may be from a model that saw its patient."""
    logits = np.asarray(held_out_logits, float)[:, None]
    fitted = LogisticRegression(C=100).fit(logits, labels)
    return float(fitted.coef_[0, 0]), float(fitted.intercept_[0]), fitted.predict_proba(logits)[:, 1]


def require_both_outcomes(examples: Sequence[Example], fewest: int) -> None:
    for label, which in ((True, "with"), (False, "without")):
        if (found := len({example.patient for example in examples if example.label == label})) < fewest:
            raise TrainingError(
                f"there are {found} patients {which} the outcome to train on, and at least {fewest} are needed"
            )
