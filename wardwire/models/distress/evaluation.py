"""The paper's tables."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from wardwire.models.contract import Example, Table
from wardwire.models.distress.vocabulary import NAMES, PERSONAL, in_words
from wardwire.models.metrics import Ranking, figure

SPECIFICITY = 0.7
_FEWEST = 10  # with distress, and as many without


def accuracy_table(title: str, note: str, examples: Sequence[Example], scores: Mapping[str, ArrayLike]) -> Table:
    labels, is_new = (
        np.array([it.label for it in examples]),
        np.array([bool(it.details.get("is_new")) for it in examples]),
    )
    rows = []
    for name, found in scores.items():
        ranking = Ranking(found, labels)
        is_flagged = np.asarray(found) >= ranking.threshold_at(SPECIFICITY)
        caught = (is_flagged[among].mean() if among.any() else math.nan for among in (labels, is_new))
        rows.append([name, *map(figure, (ranking.auroc(), ranking.average_precision(), *caught))])
    counts = (
        f"Of {len(labels):,} visits, {labels.sum():,} had distress, and {is_new.sum():,} of those no psychiatric "
        "history."
    )
    columns = ("", "ROC AUC", "PR AUC", "Sensitivity, all", "Sensitivity, new")
    return Table(title, f"{note} Sensitivity is at 70% specificity. {counts}".strip(), columns, rows)


def subgroup_table(examples: Sequence[Example], scores: Mapping[str, ArrayLike]) -> Table:
    members: dict[tuple[str, str], list[int]] = {}
    for at, example in enumerate(examples):
        for stratum in example.strata.items():
            members.setdefault(stratum, []).append(at)
    labels, rows = np.array([it.label for it in examples]), []
    thresholds = [Ranking(found, labels).threshold_at(SPECIFICITY) for found in scores.values()]
    for (kind, name), some in sorted(members.items()):
        row: list[object] = [f"{kind}: {name}", len(some), events := int(labels[some].sum())]
        for found, threshold in zip(scores.values(), thresholds, strict=True):
            ranking = Ranking(own := np.asarray(found)[some], labels[some])
            figures = ranking.auroc(), ranking.average_precision(), float(np.mean(own >= threshold))
            row += map(figure, figures) if _FEWEST <= events <= len(some) - _FEWEST else [None] * 3
        rows.append(row)
    columns = (f"{metric}{name}" for name in scores for metric in ("ROC AUC", "PR AUC", "Share prompted"))
    return Table("By subgroup", "Age and sex are those of the record.", ("", "Visits", "Distress", *columns), rows)


def odds_ratio_tables(coefficients: ArrayLike, examples: Sequence[Example]) -> list[Table]:
    betas, exposed = np.asarray(coefficients), np.zeros((2, len(NAMES)), int)
    for example in examples:
        exposed[int(example.label)] += example.arrays["inputs"] > 0
    ranked = [at for at in np.argsort(-np.abs(betas), kind="stable").tolist() if betas[at]]
    columns, note = ("", "Odds ratio", "Visits with distress", "Other visits"), "Shrunk by the penalty, and not causes."
    return [
        Table(
            title,
            note,
            columns,
            [(in_words(NAMES[at]), figure(math.exp(betas[at]), 2), *exposed[::-1, at].tolist()) for at in rows],
        )
        for title, rows in (
            ("The largest odds ratios", ranked[:25]),
            ("Odds ratios of demographics and habits", [at for at in ranked if NAMES[at] in PERSONAL]),
        )
    ]
