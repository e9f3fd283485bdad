"""The computable phenotype of depression or anxiety. Its code lists are in mappings/data/phenotype.csv."""

from collections.abc import Iterable
from typing import NamedTuple

DEPRESSION, ANXIETY, THERAPY = (f"phenotype:{it}" for it in ("depression", "anxiety", "psychotherapy"))
DRUGS_FOR = {DEPRESSION: "phenotype:antidepressant", ANXIETY: "phenotype:anxiolytic"}
GROUPS = frozenset({THERAPY, *DRUGS_FOR, *DRUGS_FOR.values()})
WINDOW_DAYS = 180
_APART_DAYS = 30  # a code that is not repeated after this long may only have been ruled out


class Mark(NamedTuple):
    day: int  # of the site's calendar
    group: str


def is_met(marks: Iterable[Mark], first_day: int, last_day: int) -> bool:
    """From the marks within those days alone."""
    days: dict[str, set[int]] = {}
    for day, group in marks:
        if first_day <= day <= last_day:
            days.setdefault(group, set()).add(day)
    return THERAPY in days or any(
        any(_APART_DAYS <= later - day <= WINDOW_DAYS for later in days[diagnosis])
        or any(abs(given - day) <= _APART_DAYS for given in days.get(drug, ()))
        for diagnosis, drug in DRUGS_FOR.items()
        for day in days.get(diagnosis, ())
    )
