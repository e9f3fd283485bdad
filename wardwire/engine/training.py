"""From a site's cases to a new bundle, with some patients kept back to judge it on."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from sqlalchemy import select

from wardwire.engine.cases import Case, Step, step
from wardwire.engine.registry import make_bundle
from wardwire.engine.roster import Roster
from wardwire.engine.site import Site
from wardwire.engine.store import tables
from wardwire.engine.store.statements import upsert
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Example, Model, Training
from wardwire.timeline.facts import Alias
from wardwire.timeline.instants import iso

SplitBy: TypeAlias = Literal["patient", "time"]


@dataclass(frozen=True)
class Split:
    by: SplitBy = "patient"
    held_out: float = 0.3

    def training_cases(self, cases: list[Case], secret: bytes) -> list[Case]:
        """`cases` are in time order. No patient is on both sides."""
        if self.by == "patient":
            # Not by the seed or by who else is there: however often a site trains, the same patients are kept back.
            return [
                it for it in cases if hashlib.sha256(secret + it.patient.encode()).digest()[0] / 256 >= self.held_out
            ]
        first_seen = {case.patient: case.decision.decided_at for case in reversed(cases)}
        if not cases or not self.held_out:
            return cases
        cut = sorted(first_seen.values())[min(round(len(first_seen) * (1 - self.held_out)), len(first_seen) - 1)]
        # As if it had been trained on that day, when later outcomes were still open.
        return [case for case in cases if case.closes_at < cut]


def trained_on(site: Site, bundle_id: str) -> set[Alias]:
    """Kept in the site's database, so that a bundle can leave the site without naming anybody."""
    alias, seen = tables.alias.c, tables.trained_on.c
    query = select(alias.authority, alias.value, alias.source).join(tables.trained_on, seen.alias_id == alias.id)
    with site.database.read() as connection:
        return {Alias(*row) for row in connection.execute(query.where(seen.bundle == bundle_id))}


def split_off(site: Site, cases: list[Case], split: Split) -> tuple[list[Case], list[Step]]:
    chosen = split.training_cases(cases, site.secret)
    patients = {case.patient for case in chosen}
    return chosen, [
        step(f"Kept back for the backtest, by {split.by}", [case for case in cases if case.patient not in patients]),
        step("Trained on", chosen),
        step("Trained on, with the outcome", [case for case in chosen if case.outcome and case.outcome.happened]),
    ]


def train(site: Site, model: Model, cases: list[Case], training: Training, foreign: Sequence[Example] = ()) -> Bundle:
    """`foreign` are examples from other sites."""
    examples = sorted([*(case.example() for case in cases), *foreign], key=lambda it: it.decided_at)
    sites = len({it.source for it in foreign})
    trained, parent = model.train(examples, training), training.start_from
    period = " to ".join(iso(examples[at].decided_at)[:7] for at in (0, -1))
    bundle = make_bundle(
        model,
        shipped(),
        trained,
        examples,
        origin="test" if site.is_test else "site",
        description=f"Decisions from {period} at a {'test' if site.is_test else 'production'} site."
        + (
            f" With those of {sites} other sites{', marked by site' if training.marks_sources else ''}."
            if sites
            else ""
        )
        + (f" Variant: {training.variant}." if training.variant else ""),
        seed=training.seed,
        parent=parent.id if parent else "",
        map_version=site.settle_maps().version,
    )
    # A warm start has seen whatever its parent saw.
    aliases = {alias for case in cases for alias in case.aliases} | (trained_on(site, parent.id) if parent else set())
    _remember(site, bundle, aliases)
    Roster(site).add(bundle)
    return bundle


def _remember(site: Site, bundle: Bundle, aliases: Iterable[Alias]) -> None:
    with site.database.write() as connection:
        patients = site.patients(connection)
        patients.load(aliases)
        upsert(connection, tables.trained_on, [{"bundle": bundle.id, "alias_id": patients.ids[it]} for it in aliases])
