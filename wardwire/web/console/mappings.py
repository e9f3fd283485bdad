"""The unmapped worklist: approve, preview, apply. An approval is a row of maps/console.csv."""

import contextvars
import threading
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from wardwire.engine import remapping
from wardwire.engine.roster import Refused
from wardwire.engine.site import Site
from wardwire.engine.store import strays
from wardwire.engine.store.facts import Facts
from wardwire.engine.survey import Code, Survey
from wardwire.mappings.catalogue import IGNORE, Tables, shipped
from wardwire.mappings.mapper import Mapper
from wardwire.mappings.sitemaps import MapError
from wardwire.spreadsheets import read_sheet, write_sheet

_COLUMNS = {
    "console.csv": ("source", "system", "code", "name", "concept", "unit"),
    "console-categories.csv": ("source", "concept", "value", "category"),
}
_MOST_ROWS = 60
_ONE_EDITOR = threading.Lock()


def _edited(site: Site) -> Mapper:
    return Mapper(Tables(shipped(), site.edited_maps()))


def worklist(site: Site) -> dict[str, Any]:
    facts, totals = Facts(), Counter[Code]()
    with site.database.read() as connection:
        sample, in_force = list(strays.sample(connection, facts)), site.mapper(connection)
        for number, total in strays.totals(connection).items():
            totals[Code.of(facts.terms[number])] += total
    try:
        edited, faults = _edited(site), []
    except MapError as error:
        edited, faults = in_force, error.faults
    survey = Survey(sample, edited, site.models.values())
    unmapped = survey.unmapped()
    return {
        "faults": faults,
        "version": in_force.version,
        "is_edited": edited.tables.site != in_force.tables.site,
        "total": len(unmapped),
        "rows": [(it, totals[it.code], _histogram(survey.usage[it.term].numbers)) for it in unmapped[:_MOST_ROWS]],
        "categories": [(*it, shipped().categories_of(it[1])) for it in survey.unknown_categories()[:_MOST_ROWS]],
        "concepts": [IGNORE, *shipped().concepts],
    }


def _histogram(numbers: list[float], bins: int = 12) -> list[float]:
    """Each bar's height, from 0 to 1."""
    if not numbers:
        return []
    low, width = min(numbers), (max(numbers) - min(numbers)) or 1
    counts = Counter(min(int(bins * ((it - low) / width if width < float("inf") else 0)), bins - 1) for it in numbers)
    return [counts[at] / max(counts.values()) for at in range(bins)]


def approve(site: Site, fields: Mapping[str, str]) -> None:
    """A row that `maps check` would fault is not kept."""
    name = "console-categories.csv" if "value" in fields else "console.csv"
    path, columns = site.folder / "maps" / name, _COLUMNS[name]
    if not fields.get("category" if "value" in fields else "concept"):
        raise Refused("choose what it is first")
    with _ONE_EDITOR:
        site.edited_maps()
        before = path.read_bytes() if path.exists() else None
        rows = (
            [
                it.cells
                for it in read_sheet(
                    before.decode("utf-8-sig").splitlines(True), name, set(columns).issubset, ", ".join(columns)
                ).rows
            ]
            if before
            else []
        )
        with path.open("w", encoding="utf-8", newline="") as file:
            write_sheet(file, columns, ([row.get(it, "") for it in columns] for row in (*rows, fields)))
        try:
            site.edited_maps()
        except MapError:
            path.unlink() if before is None else path.write_bytes(before)
            raise
    site.audit("approve mapping", detail=" ".join(fields.get(it, "") for it in columns))


def preview(site: Site, models: Collection[str]) -> dict[str, Any]:
    new = _edited(site)
    with site.database.read() as connection:
        old = site.mapper(connection)
        impact = remapping.impact(((0, it) for it in strays.sample(connection, Facts())), old, new)
    before, after = ([*maps.codes, *maps.categories, *maps.groups] for maps in (old.tables.site, new.tables.site))
    rescored = [it for it in remapping.rescored(site, new) if it[0].model in models]
    site.audit("preview maps", *(made.person.name for made, _ in rescored))
    rules = [
        (sign, it)
        for sign, some, others in (("Added", after, set(before)), ("Removed", before, set(after)))
        for it in some
        if it not in others
    ]
    described = [
        (sign, ", ".join(f"{name} {value}" for name in it.__struct_fields__ if (value := getattr(it, name))))
        for sign, it in rules
    ]
    return {"version": new.version, "rules": described, "changes": impact.rows.most_common(), "rescored": rescored}


def apply(site: Site, version: str) -> None:
    """The maps are in force at once. Counting stored facts again under them goes on in the background."""
    if (new := _edited(site)).version != version:
        raise Refused("maps/ has changed since that preview; look at it again")
    work = (remapping.apply, site, new.tables.site, remapping.stored_facts(site))
    (
        thread := threading.Thread(target=contextvars.copy_context().run, args=work, name="applying maps", daemon=True)
    ).start()
    thread.join(1)
