"""Completing a fact from the resources that it refers to, which may arrive before or after it."""

from collections.abc import Mapping

from msgspec.structs import replace

from wardwire.timeline.facts import Fact
from wardwire.timeline.instants import NEVER
from wardwire.timeline.reading import Referent


def complete(fact: Fact, referents: Mapping[str, Referent]) -> Fact:
    """Take what the known referents add. Those still missing stay in `references`."""
    waiting: dict[str, str] = {}
    pending = list(fact.references.items())
    while pending:
        role, key = pending.pop(0)
        referent = referents.get(key)
        if referent is None:
            waiting[role] = key
        elif role == "encounter":
            fact = _dated_by(fact, referent)
            if referent.ended_at is None:
                waiting[role] = key
        elif role == "specimen":
            fact = replace(
                fact,
                term=replace(fact.term, specimen=referent.name),
                details={**fact.details, "specimen": referent.identifier} if referent.identifier else fact.details,
            )
        elif role == "location":
            fact = replace(fact, details={**fact.details, "location": referent.name})
        else:
            fact = replace(fact, term=replace(fact.term, codings=fact.term.codings + referent.codings))
            # One level is enough for a mixture, and cannot loop.
            if role == "medication":
                pending += [(f"ingredient {n}", part) for n, part in enumerate(referent.ingredients)]
    return replace(fact, references=waiting)


def _dated_by(fact: Fact, encounter: Referent) -> Fact:
    """An undated fact belongs to its encounter. Diagnoses are coded at discharge, so history knows it only then."""
    if encounter.started_at is not None:
        fact = replace(fact, observed_at=encounter.started_at)
    if encounter.ended_at is not None and (fact.known_at == NEVER or "known_at_import" in fact.flags):
        flags = tuple(flag for flag in fact.flags if flag != "known_at_import")
        fact = replace(fact, known_at=encounter.ended_at, flags=flags)
    return fact
