"""Where the marks of a small chart go."""

from collections.abc import Sequence
from typing import NamedTuple

from wardwire.timeline.instants import Instant

WIDTH, HEIGHT = 300, 80
_MOST_POINTS = 400


class Point(NamedTuple):
    at: Instant
    value: float
    link: str = ""
    is_replaced: bool = False  # by a correction, or withdrawn


class Chart(NamedTuple):
    title: str
    last: str
    low: str
    high: str
    marks: list[tuple[float, float, Point]]

    @property
    def line(self) -> str:
        return " ".join(f"{x},{y}" for x, y, point in self.marks if not point.is_replaced)


def chart(
    title: str, unit: str, points: Sequence[Point], since: Instant, until: Instant, floor: float | None = None
) -> Chart:
    points = sorted(points)
    last = next((f"{it.value:.4g} {unit}".strip() for it in reversed(points) if not it.is_replaced), "withdrawn")
    if (step := len(points) // _MOST_POINTS) > 1:  # thinned, with each stretch's extremes and every correction kept
        stretches = (points[at : at + 2 * step] for at in range(0, len(points), 2 * step))
        kept = {extreme(some, key=lambda it: it.value) for some in stretches for extreme in (min, max)}
        points = sorted(kept.union(it for it in points if it.is_replaced))
    values = [it.value for it in points]
    low, high = min(values) if floor is None else floor, max(values)
    marks = [
        (
            round(WIDTH * (it.at - since) / max(until - since, 1), 1),
            round(HEIGHT * ((high - it.value) / (high - low) if high > low else 0.5), 1),
            it,
        )
        for it in points
    ]
    return Chart(title, last, f"{low:.4g}", f"{high:.4g}", marks)
