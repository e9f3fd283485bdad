"""The paper's metrics. Each is worked out for each of six models, and given as their mean with a 95% interval."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from wardwire.models.contract import Array, Example, Table
from wardwire.models.ileus.cohort import time_zero
from wardwire.models.ileus.features import hours_after_surgery
from wardwire.models.metrics import T_95, Ranking
from wardwire.timeline.instants import HOUR
from wardwire.timeline.results import Decision

ALERT_SENSITIVITY = 0.6  # at which the paper reports its flag rate
METRICS = ("AUROC", "Average precision", "F-score", "Flag rate", "24-hour ileus")
_FEWEST = 5  # with ileus, and as many without
_LATENESS = {0: "Before the end of surgery", 4: "Within 4 hours", 24: "4 to 24 hours after", 72: "1 to 3 days after"}


def last_of_episodes(examples: Sequence[Example]) -> list[int]:
    in_time = sorted(range(len(examples)), key=lambda at: examples[at].decided_at)
    return list({(examples[at].source, examples[at].episode): at for at in in_time}.values())


def by_hour(examples: Sequence[Example]) -> dict[int, list[int]]:
    """One example of each episode at each step."""
    found: dict[int, dict[str, int]] = {}
    for at, example in enumerate(examples):
        found.setdefault(hours_after_surgery(example.arrays), {}).setdefault(example.episode, at)
    return {hour: list(found[hour].values()) for hour in sorted(found)}


def can_be_judged(examples: Sequence[Example]) -> bool:
    return _FEWEST <= sum(it.label for it in examples) <= len(examples) - _FEWEST


def metrics(examples: Sequence[Example], scores: Array) -> list[str | None]:
    """`scores` is [example, model]."""
    if not can_be_judged(examples) or np.isnan(scores).any():
        return [None] * len(METRICS)
    labels = np.array([it.label for it in examples])
    is_near = labels & np.array([it.details.get("hours_to_onset", math.inf) <= 24 for it in examples])
    found = []
    for column in scores.T:
        ranking = Ranking(column, labels)
        flagged = np.mean(column >= ranking.threshold_for(ALERT_SENSITIVITY))
        caught = np.sum(is_near & (column >= np.median(column)))
        found.append((ranking.auroc(), ranking.average_precision(), ranking.f_score(), flagged, caught))
    means, margins = np.mean(found, 0), T_95[len(found)] * np.std(found, 0, ddof=1) / math.sqrt(len(found))
    cells = [f"{mean:.3f} ± {margin:.3f}" for mean, margin in zip(means[:-1], margins, strict=False)]
    return [*cells, f"{means[-1]:.1f} of {is_near.sum()}"]


def step_tables(examples: Sequence[Example], scores: Array) -> list[Table]:
    def row(name: object, rows: list[int]) -> list[object]:
        some = [examples[at] for at in rows]
        return [name, len(rows), sum(it.label for it in some), *metrics(some, scores[rows])]

    steps = [it for it in (row(*step) for step in by_hour(examples).items()) if it[-1]]
    columns = ("Hours after surgery", "Patients", "With ileus", *METRICS)
    return [
        Table(
            "At fixed hours after surgery",
            "Among patients who are still in hospital without ileus; the mean of six models, with a 95% interval. "
            "The flag rate is the share to watch in order to catch 60% of those who will get ileus. 24-hour ileus is "
            "how many of the next day's cases are in the upper half of risk.",
            columns,
            steps,
        ),
        Table(
            "At each patient's last step",
            "This flatters: it sets the eve of ileus against the day of discharge, which only hindsight can do.",
            columns,
            [row("Last", last_of_episodes(examples))],
        ),
    ]


def entry_table(decisions: Sequence[Decision]) -> Table:
    anchors = {it.episode: it.anchor for it in reversed(decisions)}.values()
    hours = [(anchor.known_at - time_zero(anchor)) / HOUR for anchor in anchors]
    counts = Counter(next((name for most, name in _LATENESS.items() if it <= most), "Later") for it in hours)
    rows: list[Sequence[object]] = [(name, counts[name]) for name in (*_LATENESS.values(), "Later")]
    return Table(
        "When patients entered the cohort",
        "When each operation became known. Those reported only at discharge have no decision; see who was counted.",
        ("Known", "Operations"),
        [*rows, ("Of all these, with a date and no time", sum("date_only" in it.flags for it in anchors))],
    )
