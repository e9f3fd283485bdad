"""The figures of a validation report, and the verdict on them. The same for every model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from wardwire.models.contract import Criteria
from wardwire.models.metrics import Floats, Ranking, ratio, with_interval

Json: TypeAlias = dict[str, Any]

PASSED, FAILED, INSUFFICIENT = "passed", "failed", "insufficient evidence"
_CURVE_POINTS = 100
_FEWEST_IN_SUBGROUP = 10  # events, and as many without


class Scored(NamedTuple):
    patient: str
    episode: str
    probability: float
    baseline: float
    label: bool
    is_warning: bool
    strata: Mapping[str, str]


def events(rows: Sequence[Scored]) -> dict[str, int]:
    """By episode, since forty scores of one patient are not forty events."""
    with_event = {row.episode for row in rows if row.label}
    return {
        "decisions": len(rows),
        "patients": len({row.patient for row in rows}),
        "events": len(with_event),
        "non_events": len({row.episode for row in rows} - with_event),
    }


def _columns(rows: Sequence[Scored]) -> tuple[list[str], Floats, Floats]:
    return (
        [row.patient for row in rows],
        np.array([row.probability for row in rows], float),
        np.array([row.label for row in rows], float),
    )


def headline(rows: Sequence[Scored]) -> Json:
    patients, probability, label = _columns(rows)
    ranking, baseline = Ranking(probability, label), Ranking([row.baseline for row in rows], label)
    flagged, each = np.array([row.is_warning for row in rows], float), np.ones(len(rows))
    statistics = {
        "auroc": ranking.auroc,
        "baseline_auroc": baseline.auroc,
        "auroc_gain": lambda weights: ranking.auroc(weights) - baseline.auroc(weights),
        "average_precision": ranking.average_precision,
        "prevalence": ratio(label, each),
        "brier": ratio((probability - label) ** 2, each),
        "observed_over_expected": ratio(label, probability),
        "sensitivity": ratio(flagged * label, label),
        "specificity": ratio((1 - flagged) * (1 - label), 1 - label),
        "precision": ratio(flagged * label, flagged),
    }
    return {name: with_interval(statistic, patients) for name, statistic in statistics.items()}


def curves(rows: Sequence[Scored]) -> Json:
    _, probability, label = _columns(rows)

    def thinned(x: Floats, y: Floats) -> list[list[float]]:
        # Evenly along the curve, so that a sharp corner keeps its points.
        length = np.cumsum(np.abs(np.diff(x, prepend=0)) + np.abs(np.diff(y, prepend=y[0])))
        keep = np.unique(np.searchsorted(length, np.linspace(0, length[-1], _CURVE_POINTS)).clip(0, len(x) - 1))
        return [[round(float(x[at]), 4), round(float(y[at]), 4)] for at in keep]

    def roc(scores: Sequence[float] | Floats) -> list[list[float]]:
        true, false = Ranking(scores, label).counts()
        return thinned(np.r_[0, false / false[-1]], np.r_[0, true / true[-1]])

    true, false = Ranking(probability, label).counts()
    tenths = np.array_split(np.argsort(probability, kind="stable"), min(10, len(rows)))
    odds = {round(cut, 2): cut / (1 - cut) for cut in np.linspace(0.01, 0.8, 80).tolist()}
    net = label - (1 - label) * np.array(list(odds.values()))[:, None]  # [threshold, decision]
    return {
        "roc": roc(probability),
        "baseline_roc": roc([row.baseline for row in rows]),
        "precision_recall": thinned(true / true[-1], true / (true + false)),
        "calibration": [[round(float(it[tenth].mean()), 4) for it in (probability, label)] for tenth in tenths],
        "net_benefit": [
            [cut, round(float((row * (probability >= cut)).mean()), 4)] for cut, row in zip(odds, net, strict=True)
        ],
        "net_benefit_of_all": [[cut, round(float(row.mean()), 4)] for cut, row in zip(odds, net, strict=True)],
    }


def subgroups(rows: Sequence[Scored]) -> Json:
    members: defaultdict[str, defaultdict[str, list[Scored]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for kind, name in row.strata.items():
            members[kind][name].append(row)

    def figures(group: list[Scored]) -> Json:
        counts: Json = events(group)
        if _fewer(counts) < _FEWEST_IN_SUBGROUP:
            return counts
        patients, probability, label = _columns(group)
        statistics = {"auroc": Ranking(probability, label).auroc, "observed_over_expected": ratio(label, probability)}
        return counts | {name: with_interval(statistic, patients) for name, statistic in statistics.items()}

    return {kind: {name: figures(groups[name]) for name in sorted(groups)} for kind, groups in members.items()}


def assess(rows: Sequence[Scored], criteria: Criteria) -> tuple[dict[str, int], Json | None]:
    """The counts and the headline figures. Figures from a handful of events would be read as evidence, so are None."""
    counts = events(rows)
    return counts, headline(rows) if _fewer(counts) >= criteria.min_events else None


def _fewer(counts: Mapping[str, int]) -> int:
    return min(counts["events"], counts["non_events"])


def judge(counts: Mapping[str, int], figures: Json | None, criteria: Criteria) -> tuple[str, list[Json]]:
    """The verdict, and each criterion with what was found."""
    fewer = _fewer(counts)
    checks = [
        (
            f"At least {criteria.min_events} episodes with the outcome, and as many without",
            fewer,
            fewer >= criteria.min_events,
        )
    ]
    verdict = INSUFFICIENT
    if figures and checks[0][2]:
        low, gain = figures["auroc"]["low"], figures["auroc_gain"]["value"]
        calibration, most = figures["observed_over_expected"]["value"] or 0, criteria.max_calibration_ratio
        checks += [
            (
                f"The lower end of the AUROC's interval is at least {criteria.min_auroc:g}",
                low,
                low >= criteria.min_auroc,
            ),
            (
                f"Observed over expected events is from {1 / most:.2f} to {most:g}",
                calibration,
                1 / most <= calibration <= most,
            ),
            (
                f"The AUROC minus the baseline's is at least {-criteria.max_auroc_below_baseline:g}",
                gain,
                gain >= -criteria.max_auroc_below_baseline,
            ),
        ]
        verdict = PASSED if all(is_met for _, _, is_met in checks) else FAILED
    return verdict, [{"criterion": text, "found": found, "met": is_met} for text, found, is_met in checks]
