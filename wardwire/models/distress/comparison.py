"""Nested cross-validation: the elastic net, whole and on parts of its inputs, a random forest and CatBoost."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from catboost import CatBoostClassifier
from sklearn.ensemble import ExtraTreesClassifier

from wardwire.models.calibration import require_both_outcomes
from wardwire.models.contract import Example, Table
from wardwire.models.distress import elastic_net, evaluation
from wardwire.models.distress.training import FOLDS, as_matrix, column_means, filled, folds_of
from wardwire.models.distress.vocabulary import NAMES, PERSONAL, WINDOWS
from wardwire.models.metrics import Floats

WHOLE, NO_RACE = "Elastic net", "Elastic net, without race or ethnicity"
_SUBSETS = {
    WHOLE: [True] * len(NAMES),
    NO_RACE: [not name.startswith(("race", "hispanic")) for name in NAMES],
    **{f"Elastic net, {window} alone": [it.endswith(window) or it in PERSONAL for it in NAMES] for window in WINDOWS},
}


def compare(examples: Sequence[Example], seed: int) -> list[Table]:
    require_both_outcomes(examples, 4 * FOLDS)
    whole, labels, folds = as_matrix(examples), np.array([it.label for it in examples], float), folds_of(examples, seed)
    scores: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(examples)))
    coefficients = []
    for is_test in (folds == k for k in range(FOLDS)):
        means, outcomes = column_means(whole[~is_test]), labels[~is_test]
        train, test = filled(whole[~is_test], means), filled(whole[is_test], means)
        inner = folds_of([it for it, is_out in zip(examples, is_test, strict=True) if not is_out], seed + 1)
        alpha, penalty, _ = elastic_net.tune(train, outcomes, inner)
        for name, columns in _SUBSETS.items():
            (fit,) = elastic_net.path(train[:, columns], outcomes, alpha, [penalty])
            scores[name][is_test] = fit.logits(test[:, columns])
            coefficients += [fit.coefficients] if name == WHOLE else []
        comparators = {
            # The paper's forest tries one random split for each candidate, which is this estimator.
            "Random forest": ExtraTreesClassifier(
                500, min_samples_leaf=10, bootstrap=True, n_jobs=-1, random_state=seed
            ),
            "CatBoost": CatBoostClassifier(random_seed=seed, verbose=False, allow_writing_files=False),
        }
        for name, comparator in comparators.items():
            scores[name][is_test] = comparator.fit(train, outcomes).predict_proba(test)[:, 1]
    note = (
        f"Out of fold, in {FOLDS} folds by patient over all of the site's patients. The penalty is tuned within each."
    )
    return [
        evaluation.accuracy_table("Methods", note, examples, scores),
        evaluation.subgroup_table(examples, {"": scores[WHOLE], ", without race": scores[NO_RACE]}),
        *evaluation.odds_ratio_tables(np.mean(coefficients, 0), examples),
    ]
