"""`wardwire maps`: from a site's own codes to concepts."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, WRONG_CALL, JsonOption, SiteOption, fail, progress, say

if TYPE_CHECKING:
    from wardwire.engine.remapping import Impact
    from wardwire.engine.survey import Survey
    from wardwire.timeline.results import Result

app = typer.Typer(help="Find, check and apply a site's mappings.", no_args_is_help=True)

OutOption = Annotated[Path | None, typer.Option(metavar="CSV", dir_okay=False, help="A new file, for a spreadsheet.")]

_WORKLIST = (
    *("source", "system", "code", "name", "approve", "suggestion", "confidence", "concept", "unit", "ehr", "rows"),
    *("models", "reason", "sent_unit", "specimen", "p5", "median", "p95", "common_texts", "other_suggestions"),
)


def _write(out: Path | None, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from wardwire.spreadsheets import write_sheet

    if out is None:
        write_sheet(sys.stdout, columns, rows)
        return
    # Never over a file that may hold an afternoon's approvals. The byte-order mark tells Excel that it is UTF-8.
    with out.open("x", encoding="utf-8-sig", newline="") as file:
        write_sheet(file, columns, rows)


def _survey(folder: Path) -> "Survey":
    from wardwire.engine.remapping import stored_facts
    from wardwire.engine.survey import Survey

    with common.open_site(folder) as site:
        common.warn_of_unapplied_maps(site)
        facts = (fact for _, fact in progress(stored_facts(site), "facts read"))
        return Survey(facts, site.settle_maps(), site.models.values())


@app.command()
def unmapped(
    site: SiteOption = Path(),
    out: OutOption = None,
    categories: Annotated[bool, typer.Option("--categories", help="Unknown values of mapped codes instead.")] = False,
) -> None:
    """Write what reaches no concept as a CSV, with suggestions. Put x under `approve`, and save it in maps/."""
    survey = _survey(site)
    unknown = survey.unknown_categories()
    if categories:
        columns = ("source", "concept", "value", "approve", "suggestion", "category", "rows")
        _write(out, columns, ((*row[:3], "", row[3], "", row[4]) for row in unknown))
        return
    rows = []
    for it in survey.unmapped():
        best, others = next(iter(it.suggestions), None), it.suggestions[1:]
        cells = it.code._asdict() | {"name": it.term.display, "rows": it.rows, "models": " ".join(it.models)}
        cells |= {"reason": it.reason, "sent_unit": next(iter(it.term.units), ""), "specimen": it.term.specimen}
        cells |= dict(zip(("p5", "median", "p95"), (f"{value:.5g}" for value in it.spread), strict=False))
        cells |= {"common_texts": " | ".join(it.texts), "other_suggestions": " ".join(o.concept for o in others)}
        if best:
            cells |= {"suggestion": best.concept, "confidence": "high" if best.is_sure else "low", "unit": best.unit}
        rows.append([cells.get(column) for column in _WORKLIST])
    _write(out, _WORKLIST, rows)
    say(f"{len(rows):,} codes, {sum(bool(row[_WORKLIST.index('suggestion')]) for row in rows):,} with a suggestion")
    if rows:
        say("none counts until you put x under `approve` or write a concept, and run `wardwire maps apply`")
    if unknown:
        say(f"and {len(unknown):,} unknown categories; see --categories")


@app.command()
def coverage(
    site: SiteOption = Path(),
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print where each input of each model comes from, or that nothing reaches it."""
    found = [it for it in _survey(site).coverage() if model in (None, it[0])]
    if not found:
        fail(f'there is no model "{model}"', WRONG_CALL)
    rows = []
    for name, wanted, reached, lost in found:
        if as_json:
            sources = [code._asdict() | {"rows": total} for code, total in reached.most_common()]
            print(
                json.dumps(
                    {"model": name, "input": wanted, "rows": reached.total(), "sources": sources, "set_aside": lost}
                )
            )
        codes = [f"{code.source} {code.code}" for code, _ in reached.most_common(3)]
        listed = ", ".join(codes) + (f" and {len(reached) - 3} more" if len(reached) > 3 else "")
        rows.append(
            (name, wanted, reached.total(), listed or "GAP", ", ".join(f"{n} {why}" for why, n in lost.items()))
        )
    if not as_json:
        common.print_table(("model", "input", "rows", "from", "set aside"), rows)


@app.command()
def check(site: SiteOption = Path()) -> None:
    """Report every fault in maps/*.csv, by line."""
    from wardwire.engine import remapping

    with common.open_site(site) as opened:
        maps = opened.edited_maps()
        common.warn_of_unapplied_maps(opened)
        for source in remapping.unheard_sources(opened, maps):
            say(f'nothing has come from the source "{source}" yet; check its spelling')
    print(f"no faults in {len(maps.codes):,} codes, {len(maps.categories):,} categories, {len(maps.groups):,} groups")


def _print_impact(impact: "Impact") -> None:
    rows = [(*it.code[::2], it.name, total, it.before, it.after) for it, total in impact.rows.most_common()]
    if rows:
        common.print_table(("source", "code", "name", "rows", "before", "after"), rows)
    print(f"{impact.rows.total():,} facts change, in {len(impact.holders):,} patient records")


def _brief(result: "Result") -> str:
    from wardwire.timeline.results import Dilution, Rerun, Risk

    if isinstance(result, Risk):
        return f"{100 * result.probability:.2f}%" if result.is_calibrated else result.band
    return f"1:{result.factor}" if isinstance(result, Dilution | Rerun) else f"not scored: {result.reason}"


@app.command()
def diff(site: SiteOption = Path()) -> None:
    """Show what applying maps/ would do to timelines and to current scores. Changes nothing."""
    from wardwire.engine import remapping
    from wardwire.mappings.catalogue import Tables, shipped
    from wardwire.mappings.mapper import Mapper

    with common.open_site(site) as opened:
        new = Mapper(Tables(shipped(), opened.edited_maps()))
        with opened.database.read() as connection:
            old = opened.mapper(connection)
        _print_impact(remapping.impact(progress(remapping.stored_facts(opened), "facts read"), old, new))
        changed = remapping.rescored(opened, new)
    print(f"{len(changed):,} current results would have been different")
    if changed:
        rows = ((it.person.name, it.model, _brief(it.result), _brief(result)) for it, result in changed)
        common.print_table(("patient", "model", "before", "after"), rows)


@app.command()
def apply(site: SiteOption = Path()) -> None:
    """Put maps/ in force, for history too. Sends nothing, and needs no restart."""
    from wardwire.engine import remapping

    with common.open_site(site) as opened:
        mapper, impact = remapping.apply(
            opened, opened.edited_maps(), progress(remapping.stored_facts(opened), "facts read")
        )
    _print_impact(impact)
    print(f"map version {mapper.version} is in force")


@app.command()
def export(site: SiteOption = Path()) -> None:
    """Print the code and category maps in force as a FHIR ConceptMap."""
    from wardwire.mappings.conceptmaps import to_concept_map

    with common.open_site(site) as opened:
        common.warn_of_unapplied_maps(opened)
        mapper = opened.settle_maps()
    print(json.dumps(to_concept_map(mapper.tables.site, mapper.version), indent=1))


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A FHIR ConceptMap in JSON.")],
    site: SiteOption = Path(),
) -> None:
    """Turn a ConceptMap into CSV files in maps/, to be reviewed and applied."""
    from wardwire.mappings.catalogue import shipped
    from wardwire.mappings.conceptmaps import from_concept_map

    maps, left_out = from_concept_map(file.read_bytes(), str(file), shipped())
    with common.open_site(site) as opened:
        for kind, rules in (("codes", maps.codes), ("categories", maps.categories)):
            if rules:
                columns, path = rules[0].__struct_fields__, opened.folder / "maps" / f"{file.stem}-{kind}.csv"
                _write(path, columns, ([getattr(rule, column) for column in columns] for rule in rules))
                print(f"{len(rules):,} {kind} written to {path}")
        for reason in left_out:
            say(reason)
        opened.edited_maps()
    raise typer.Exit(REFUSED if left_out else 0)


@app.command()
def concepts() -> None:
    """Print the catalogue as CSV: what a site's codes and values can be mapped to. Needs no site."""
    from wardwire.mappings.catalogue import shipped

    catalogue = shipped()
    rows: list[Sequence[object]] = [
        (
            it.name,
            it.unit,
            it.low,
            it.high,
            it.specimen,
            " ".join(it.loinc),
            "; ".join(catalogue.categories_of(it.name)),
        )
        for it in catalogue.concepts.values()
    ]
    rows += [(name, "", "", "", "", "", "a drug class") for name in sorted(catalogue.drug_classes)]
    _write(None, ("concept", "unit", "low", "high", "specimen", "loinc", "values"), rows)
