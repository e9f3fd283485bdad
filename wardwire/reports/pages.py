"""Self-contained HTML: no script, font or image is fetched, so a page can be mailed, printed and filed."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def _percent(fraction: float | None, digits: int = 0) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.{digits}f}%"


def _points(curve: Sequence[Sequence[float]], x_top: float, y_bottom: float, y_top: float) -> list[tuple[float, float]]:
    """Into a plot of 300 by 240 units, whose origin is at the top left."""
    return [(round(300 * x / x_top, 1), round(240 * (y_top - y) / (y_top - y_bottom), 1)) for x, y in curve]


_pages = Environment(
    loader=PackageLoader("wardwire.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_pages.filters |= {"percent": _percent, "points": _points, "thousands": "{:,}".format}


def render(page: str, **values: Any) -> str:
    return _pages.get_template(f"{page}.html").render(values)
