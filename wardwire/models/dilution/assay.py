"""One assay on one analyzer: its range, its dilutions, and what each costs in time."""

from collections.abc import Callable
from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from wardwire.settings import Section


class Assay(Section):
    """Concentrations are in the analyte's catalogue unit. The defaults are the paper's, for troponin I."""

    range_low: float = Field(default=0.02, gt=0)  # the paper does not give one; this is a usual figure
    range_top: float = Field(default=40, gt=0)
    factors: tuple[int, ...] = (5, 10)  # in the order that the lab tries them
    on_board: frozenset[int] = frozenset({5})  # the rest are made by hand
    # For a factor, the lowest result to believe, if that is above range_low times the factor.
    valid_from: dict[int, float] = Field(default_factory=dict)
    minutes: tuple[float, ...] = (48, 60, 113)  # to a result that needs no dilution, the first factor, and so on
    needless_minutes: float = Field(default=12, ge=0)  # the cost put on diluting a sample that was within range

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.factors or any(low >= high for low, high in pairwise(self.steps)):
            raise ValueError("factors must rise, from 2 or more")
        if not self.on_board | self.valid_from.keys() <= set(self.factors):
            raise ValueError("on_board and valid_from may name only factors that are in factors")
        if len(self.minutes) != len(self.steps) or any(low >= high for low, high in pairwise((0, *self.minutes))):
            raise ValueError("minutes needs one rising figure for no dilution, and one for each factor")
        if self.range_low >= self.range_top:
            raise ValueError("range_low must be below range_top")
        return self

    @property
    def steps(self) -> tuple[int, ...]:
        return 1, *self.factors

    def lowest_valid(self, factor: int) -> float:
        """Dilution raises the lowest value that can be measured by its own factor."""
        return float(f"{max(self.range_low * factor, self.valid_from.get(factor, 0)):.12g}")

    def next_factor(self, factor: int) -> int | None:
        return next((it for it in self.factors if it > factor), None)

    def expected_minutes(self, start: int, exceeds: Callable[[float], float]) -> float:
        """From order to result, if the first run is at `start`.

        `exceeds(k)` is the chance that the sample is at least k times the top of the range.
        """
        at = self.steps.index(start)
        reruns = [later - earlier for earlier, later in pairwise(self.minutes)]
        # The quickest rerun is taken to be the analyzer's run alone. What a step takes beyond that is preparation.
        first = self.minutes[0] + (reruns[at - 1] - min(reruns) + self.needless_minutes * (1 - exceeds(1)) if at else 0)
        return first + sum(exceeds(self.steps[step]) * reruns[step] for step in range(at, len(reruns)))

    def best_factor(self, exceeds: Callable[[float], float], *, by_hand: bool) -> int:
        """Of equal choices, the least dilution."""
        choices = (it for it in self.steps if it == 1 or by_hand or it in self.on_board)
        return min(choices, key=lambda factor: round(self.expected_minutes(factor, exceeds), 6))

    @property
    def break_even(self) -> float:
        """The chance of being over range above which the first factor pays."""
        return self.needless_minutes / (self.needless_minutes + self.minutes[1] - self.minutes[0])
