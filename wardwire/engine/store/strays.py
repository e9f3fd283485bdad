"""A count and a sample of what reached no concept, so that the worklist need not read every fact."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, select

from wardwire.engine.store import tables
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.statements import ITEMS, count, insert_rows, select_in
from wardwire.timeline.facts import Fact

_SAMPLE = 200
_TOTALS = select(tables.tally.c.name, tables.tally.c.total).where(tables.tally.c.family == "stray")
_SOME_TOTALS = _TOTALS.where(tables.tally.c.name.in_(ITEMS))


def add(connection: Connection, facts: Facts, strays: Sequence[Fact]) -> None:
    if not strays:
        return
    numbers = [facts.ids[fact.term] for fact in strays]
    totals = Counter({int(name): total for name, total in select_in(connection, _SOME_TOTALS, map(str, set(numbers)))})
    rows = []
    for number, fact in zip(numbers, strays, strict=True):
        totals[number] += 1
        if totals[number] <= _SAMPLE:
            # A long text is a note about one patient, and no help in choosing a concept.
            rows.append(
                (number, fact.value, fact.text if len(fact.text or "") < 40 and "\0" not in (fact.text or "") else None)
            )
    insert_rows(connection, tables.stray, ("term_id", "value", "text"), rows)
    count(connection, Counter(("stray", str(number)) for number in numbers))


def totals(connection: Connection) -> dict[int, int]:
    """By term."""
    return {int(name): total for name, total in connection.execute(_TOTALS)}


def sample(connection: Connection, facts: Facts) -> Iterator[Fact]:
    facts.refresh(connection)
    for number, value, text in connection.execute(
        select(tables.stray.c.term_id, tables.stray.c.value, tables.stray.c.text)
    ):
        term = facts.terms[number]
        yield Fact("order" if term.domain == "test" else "observation", "", term, "final", value=value, text=text)
