"""One result that reached us by two routes, such as HL7 and FHIR, or a feed and a warehouse extract, counts once."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from wardwire.timeline.facts import VOID, Fact
from wardwire.timeline.instants import MINUTE

# Two routes round a value differently once its unit has been converted.
_TOLERANCE_ACROSS_UNITS = 0.02
_FINALITY = {"pending": 0, "confirmed": 0, "preliminary": 1, "unknown": 1, "planned": 1, "in-progress": 1}


class Lineage(NamedTuple):
    """A current fact with its earlier versions. A copy of the value before a correction is still a twin."""

    fact: Fact
    earlier: list[Fact]


def without_twins(lineages: list[Lineage]) -> list[Fact]:
    if len({_route(lineage.fact) for lineage in lineages if lineage.fact.kind != "patient"}) < 2:
        return [lineage.fact for lineage in lineages]
    families: list[list[Lineage]] = []
    by_slot: defaultdict[tuple[object, ...], list[list[Lineage]]] = defaultdict(list)
    for lineage in sorted(lineages, key=lambda it: (it.fact.known_at, it.fact.seq)):
        slots = {slot for version in (lineage.fact, *lineage.earlier) for slot in _slots(version)}
        family = next((known for slot in slots for known in by_slot[slot] if _belongs(lineage, known)), None)
        if family is None:
            family = []
            families.append(family)
        family.append(lineage)
        for slot in slots:
            by_slot[slot].append(family)
    return [_best(family) for family in families]


def shared_minutes(versions: Sequence[Fact]) -> set[tuple[str, int]]:
    """Each kind and minute that has facts from more than one route. No other fact with a time can have a twin."""
    by_kind = Counter([kind for kind, *_ in {(fact.kind, fact.key[:3], fact.term.source) for fact in versions}])
    kinds = {kind for kind, routes in by_kind.items() if routes > 1}
    seen = {
        (it.kind, (it.observed_at or 0) // MINUTE, it.key[:3], it.term.source) for it in versions if it.kind in kinds
    }
    return {slot for slot, routes in Counter([it[:2] for it in seen]).items() if routes > 1}


def _route(fact: Fact) -> tuple[str, str]:
    return fact.key.partition("|")[0], fact.term.source


def _slots(fact: Fact) -> list[tuple[object, ...]]:
    if fact.kind == "patient":
        return []
    names: list[object] = [(coding.system, coding.code) for coding in fact.term.codings if coding.code]
    names = [fact.concept] if fact.concept else names
    if fact.kind == "order" and (placer := fact.details.get("placer")):
        return [("order", name, placer) for name in names]
    if fact.observed_at is None:
        return []
    # Some routes drop the seconds.
    return [(fact.kind, name, fact.observed_at // MINUTE) for name in (names if fact.kind != "encounter" else [""])]


def _belongs(lineage: Lineage, family: list[Lineage]) -> bool:
    # Equal values from one route are repeat measurements, not copies.
    if any(_route(member.fact) == _route(lineage.fact) for member in family):
        return False
    return any(
        _same_value(ours, theirs)
        for member in family
        for theirs in (member.fact, *member.earlier)
        for ours in (lineage.fact, *lineage.earlier)
    )


def _same_value(one: Fact, other: Fact) -> bool:
    if one.kind not in ("observation", "medication"):
        return True
    if one.value is None or other.value is None:
        return one.value == other.value and one.text == other.text
    converted = one.concept is not None and set(one.term.units).isdisjoint(other.term.units)
    tolerance = _TOLERANCE_ACROSS_UNITS if converted and one.unit != "Cel" else 1e-3
    return one.comparator == other.comparator and math.isclose(one.value, other.value, rel_tol=tolerance)


def _best(family: list[Lineage]) -> Fact:
    """A withdrawal or correction by either route holds for both. Otherwise the copy that came first stays."""

    def authority(lineage: Lineage) -> tuple[int, int]:
        fact = lineage.fact
        if fact.status == "corrected" or (fact.status in VOID and fact.status not in _FINALITY):
            return 4, fact.revised_at
        return _FINALITY.get(fact.status, 2) + (fact.ended_at is not None), 0

    return max(family, key=authority).fact
