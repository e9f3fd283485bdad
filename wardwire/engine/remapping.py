"""What a change of maps would do, and making it. Stored facts are as they were sent, so none is rewritten."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import delete

from wardwire.engine.review import is_the_engines, score
from wardwire.engine.roster import Roster
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, tables
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.statements import count
from wardwire.engine.survey import Code
from wardwire.mappings.catalogue import SiteMaps
from wardwire.mappings.mapper import Mapper, source_names
from wardwire.timeline.facts import VOID, Fact
from wardwire.timeline.identity import AsOf
from wardwire.timeline.results import Decision, NotScored, Result

OUT_OF_COHORT = NotScored("the patient would not be in the cohort")


class Change(NamedTuple):
    code: Code
    name: str
    before: str
    after: str


@dataclass
class Impact:
    rows: Counter[Change] = field(default_factory=Counter)
    holders: set[int] = field(default_factory=set)  # the aliases that have a changed fact


def stored_facts(site: Site) -> Iterator[tuple[int, Fact]]:
    with site.database.read() as connection:
        yield from Facts().scan(connection)


def unheard_sources(site: Site, maps: SiteMaps) -> list[str]:
    """Those that rows of the maps are limited to, and that no stored fact has come from."""
    facts = Facts()
    with site.database.read() as connection:
        facts.refresh(connection)
    heard = {name for term in facts.terms.values() for name in source_names(term.source)}
    named = {rule.source for rule in maps.codes} | {rule.source for rule in maps.categories}
    return sorted(source for source in named if heard and source.casefold() not in heard)


def _outcome(mapper: Mapper, fact: Fact) -> tuple[str, list[float | None]]:
    mapped = mapper(fact)
    names = [f"{it.concept} = {it.text}" if it.value is None and it.text else it.concept for it in mapped if it.concept]
    reason = mapped[0].set_aside
    described = ", ".join([*names, *sorted(mapped[0].groups)]) or (f"set aside: {reason}" if reason else "unmapped")
    return described, [it.value for it in mapped]


def impact(facts: Iterable[tuple[int, Fact]], old: Mapper, new: Mapper) -> Impact:
    found = Impact()
    for alias_id, fact in facts:
        meaning = new.meaning(fact.term)
        may_differ = meaning != old.meaning(fact.term) or (meaning.concept and meaning.concept.type == "category")
        if may_differ and fact.status not in VOID and (before := _outcome(old, fact)) != (after := _outcome(new, fact)):
            described = after[0] if after[0] != before[0] else f"{after[0]}, with other values"
            found.rows[Change(Code.of(fact.term), fact.term.display, before[0], described)] += 1
            found.holders.add(alias_id)
    return found


def rescored(site: Site, new: Mapper) -> list[tuple[Decision, Result]]:
    """Each current result that the new maps would have made otherwise, from the same facts at the same time."""
    deployments, facts, changed = (
        {it.model.name: it for it in Roster(site).deployments() if it.bundle and not it.track},
        Facts(),
        [],
    )
    with site.database.read() as connection:
        patients = site.patients(connection)
        for decision, _ in decisions.standing_at(connection, None, site.now(connection)):
            if decision.model not in deployments or decision.track or is_the_engines(decision.result):
                continue
            model, bundle = deployments[decision.model].model, deployments[decision.model].bundle
            patients.load([decision.alias])
            history = facts.history(connection, patients, decision.alias, new, model.inputs, decision.decided_at)
            timeline = history.timeline(AsOf(decision.decided_at, decision.seq))
            result: Result = OUT_OF_COHORT
            for occasion in model.occasions(timeline):
                if occasion.anchor.key == decision.anchor.key:
                    result = score(model, bundle, timeline, occasion)[0]
            if result != decision.result:
                changed.append((decision, result))
    return changed


def apply(site: Site, maps: SiteMaps, facts: Iterable[tuple[int, Fact]]) -> tuple[Mapper, Impact]:
    """Put maps in force for all of history. Stored decisions keep theirs, and nothing is sent."""
    with site.database.read() as connection:
        old = site.mapper(connection)
    new, set_aside = site.apply_maps(maps), Counter[tuple[str, str]]()

    def counted() -> Iterator[tuple[int, Fact]]:
        for alias_id, fact in facts:
            if reason := new.why_unmapped(fact):
                set_aside["set_aside", reason] += 1
            yield alias_id, fact

    found, store = impact(counted(), old, new), Facts()
    # A patient whose surgery has only now been recognised joins the schedule at their next step.
    due = []
    with site.database.read() as connection:
        patients, now = site.patients(connection), site.now(connection)
        for model in (model for model in site.models.values() if model.is_scheduled):
            for alias_id in found.holders.intersection(store.holders_of(connection, new, model)):
                patients.load_ids([alias_id])
                history = store.history(connection, patients, patients.aliases[alias_id], new, model.inputs, now)
                if (due_at := model.next_due(history.timeline(AsOf(now)))) is not None:
                    due.append((alias_id, model.name, due_at))
    with site.database.write() as connection:
        for row in due:
            decisions.schedule_by(connection, *row)
        connection.execute(delete(tables.tally).where(tables.tally.c.family == "set_aside"))
        count(connection, set_aside)
    return new, found
