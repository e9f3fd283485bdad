"""The paper's other estimators of a treatment effect, from econml."""

from typing import Any

import numpy as np
from econml.dml import CausalForestDML
from econml.metalearners import XLearner
from numpy.typing import NDArray
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression


def baseline_effects(
    inputs: NDArray[Any], treated: NDArray[Any], outcomes: NDArray[Any], unseen: NDArray[Any], seed: int
) -> dict[str, NDArray[np.float64]]:
    """For each row of `unseen`. The inputs are scaled, and have no gaps."""
    estimators = {
        "Causal forest": CausalForestDML(
            model_y=RandomForestRegressor(min_samples_leaf=5, max_features=0.5, random_state=seed),
            model_t=RandomForestClassifier(min_samples_leaf=10, random_state=seed),
            discrete_treatment=True,
            n_jobs=1,
            random_state=seed,
        ),
        "X-learner": XLearner(
            models=GradientBoostingRegressor(random_state=seed),
            propensity_model=LogisticRegression(C=0.1, max_iter=500),
        ),
    }
    for estimator in estimators.values():
        estimator.fit(outcomes, treated.astype(int), X=inputs)
    return {name: estimator.effect(unseen) for name, estimator in estimators.items()}
