"""The words that results of several models share."""

import csv
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Literal

from wardwire.models.bundle import Bundle

_WORTH_NAMING = 0.002
_MOST_NAMED = 4


@cache
def ccs_names() -> dict[str, str]:
    """AHRQ's names for its CCS groups, as of 2019."""
    rows = csv.DictReader((files(__package__) / "ccs_names.csv").read_text("utf-8").splitlines())
    return {row["group"]: row["name"] for row in rows}


def band(probability: float, bundle: Bundle) -> Literal["low", "moderate", "high"]:
    """High from the alert threshold, and moderate from half of it."""
    threshold = bundle.manifest.parameters["threshold"]
    return "high" if probability >= threshold else "moderate" if probability >= threshold / 2 else "low"


def main_contributors(changes: Iterable[tuple[str, float]]) -> str:
    largest = sorted(changes, key=lambda it: -abs(it[1]))[:_MOST_NAMED]
    named = [
        f"{ccs_names().get(name, name).lower().replace('_', ' ')} {100 * change:+.1f}"
        for name, change in largest
        if abs(change) >= _WORTH_NAMING
    ]
    return f" Main contributors, in points: {', '.join(named)}." if named else ""
