"""Orders, and the results that answer them."""

from collections.abc import Iterable

from wardwire.timeline.facts import Fact

_NUMBERS = ("placer", "filler", "specimen", "request")


def is_open(order: Fact) -> bool:
    return order.status in ("active", "")


def tube_numbers(fact: Fact) -> set[str]:
    """What an analyzer may know a tube by."""
    return {number for role in ("specimen", "container") if (number := fact.details.get(role))}


def results_of(order: Fact, results: Iterable[Fact]) -> list[Fact]:
    """Of `results`, which the caller has narrowed to the ordered test, those that name the order or its tube."""
    numbers, tubes = {(role, it) for role in _NUMBERS if (it := order.details.get(role))}, tube_numbers(order)
    return [
        result
        for result in results
        if any(result.details.get(role) == number for role, number in numbers)
        or not tubes.isdisjoint(tube_numbers(result))
    ]
