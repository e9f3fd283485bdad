"""Options, errors and progress that the commands share."""

import gc
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, TypeVar
from zoneinfo import ZoneInfo

import typer

if TYPE_CHECKING:
    from wardwire.adapters.files import Item
    from wardwire.engine.reader import Summary
    from wardwire.engine.site import Site
    from wardwire.timeline.reading import Problem

T = TypeVar("T")

REFUSED, WRONG_CALL = 1, 2

SiteOption = Annotated[Path, typer.Option("--site", metavar="DIR", help="The site's folder.")]
OptionalSite = Annotated[Path | None, typer.Option("--site", metavar="DIR", help="Use this site's settings and maps.")]
Files = Annotated[
    list[Path],
    typer.Argument(metavar="FILE...", exists=True, help="HL7 v2, or FHIR JSON or NDJSON; gzipped or not; or a folder."),
]
SourceOption = Annotated[str, typer.Option(metavar="NAME", help="The FHIR server that the files came from.")]
ColumnsOption = Annotated[
    Path | None, typer.Option(metavar="MAP", exists=True, dir_okay=False, help="A column map, to read CSV extracts.")
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="dilution, ileus, respiratory or distress.")]
DatabaseOption = Annotated[str, typer.Option(metavar="URL", help="PostgreSQL, in place of SQLite; or env:NAME.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise typer.BadParameter(f'"{name}" is not a time zone, such as America/Chicago or UTC') from None


ZoneOption = Annotated[
    ZoneInfo | None, typer.Option(metavar="ZONE", parser=parse_zone, help="The zone of times that come without one.")
]


def parse_time(text: str | None, zone: tzinfo, option: str) -> int | None:
    from wardwire.timeline.instants import parse_iso

    try:
        return parse_iso(text, zone).at if text else None
    except (ValueError, OverflowError):
        fail(f'{option} "{text}" is not a time, such as 2026-03-01T17:00:00Z', WRONG_CALL)


def printable(text: str) -> str:
    """A sender's text must not be able to move the cursor or recolour the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)


def fail(text: str, status: int) -> NoReturn:
    say(f"wardwire: {text}")
    raise typer.Exit(status)


def print_table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [list(columns), *([printable("" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), 64) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_rows(rows: Sequence[Mapping[str, object]], as_json: bool) -> None:
    if as_json:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
    elif rows:
        print_table(rows[0], (row.values() for row in rows))
    else:
        say("there are none")


@contextmanager
def open_site(folder: Path) -> Iterator["Site"]:
    from wardwire.engine.site import Site

    with closing(Site.open(folder)) as site:
        yield site


def warn_of_unapplied_maps(site: "Site") -> None:
    from wardwire.mappings.sitemaps import MapError

    in_force = site.settle_maps().tables.site
    try:
        if site.edited_maps() != in_force:
            say("maps/ has changes that are not in force; see `wardwire maps diff`, then `wardwire maps apply`")
    except MapError:
        say("maps/ has faults, so the maps last applied stay in force; see `wardwire maps check`")


def progress(items: Iterable[T], noun: str) -> Iterator[T]:
    """A running count on standard error: in place on a terminal, and a line every ten seconds in a log."""
    from time import monotonic

    in_place = sys.stderr.isatty() and not (sys.stdout.isatty() and noun == "converted")
    interval = 0.2 if in_place else 10
    started = shown = monotonic()
    try:
        for count, item in enumerate(items, 1):
            yield item
            if (now := monotonic()) - shown >= interval:
                shown = now
                line = f"{count:,} {noun}, {count / (now - started):,.0f} a second"
                print(f"\x1b[K{line}\r" if in_place else f"{line}\n", end="", file=sys.stderr, flush=True)
    finally:
        if in_place:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


class Input:
    """The files named on the command line. It can be gone through more than once."""

    def __init__(self, paths: list[Path], columns: Path | None = None) -> None:
        from wardwire.adapters.files import find_files

        self._column_map = None
        if columns:
            from wardwire.adapters.extracts import ColumnMap

            self._column_map = ColumnMap.read(columns)
        files, passed_over = find_files(paths)
        self._tables = [
            path for path in (*files, *passed_over) if self._column_map and self._column_map.tables_in(path)
        ]
        self._files = [path for path in files if path not in self._tables]
        if unmapped := [path for path in self._files if {".csv", ".tsv"} & {it.lower() for it in path.suffixes}]:
            fail(f"{unmapped[0]} is a table, and needs a column map that names it; see --columns", WRONG_CALL)
        if passed_over := [path for path in passed_over if path not in self._tables]:
            names = ", ".join(path.name for path in passed_over[:5]) + (", ..." if len(passed_over) > 5 else "")
            say(f"passed over {len(passed_over)} files that hold no messages: {names}")
        if not self._files and not self._tables:
            fail("there is no HL7 or FHIR file to read", REFUSED)

    def messages(self, *, only_fhir: bool = False) -> Iterator["Item"]:
        from wardwire.adapters.files import read_file

        for path in self._files:
            for item in read_file(path):
                if only_fhir and item.format != "fhir":
                    break
                yield item

    def rows(self, *, only_encounters: bool = False) -> Iterator["Item"]:
        for path in self._tables:
            assert self._column_map
            if not only_encounters or any(table.kind == "encounter" for table in self._column_map.tables_in(path)):
                yield from self._column_map.items(path)

    def __iter__(self) -> Iterator["Item"]:
        yield from self.messages()
        yield from self.rows()


def report_problem(item: "Item", problem: "Problem") -> None:
    say(f"{item.place(problem)}: {problem}".removeprefix(": "))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{total:,} {name}" for name, total in counts.most_common())


def describe_summary(summary: "Summary") -> str:
    lines = [
        f"{summary.read:,} read, {summary.resent:,} seen before, {summary.refused:,} refused in whole or in part",
        f"facts: {_listed(summary.facts) or 'none'}",
        *(f"skipped {total:,}: {reason}" for reason, total in summary.skipped.most_common()),
        *(f"note, {total:,} times: {note}" for note, total in summary.notes.most_common()),
    ]
    return "\n".join(lines)


def collect_garbage_seldom() -> None:
    """Reading makes many small objects, and hardly any cycles."""
    gc.set_threshold(50_000, 10, 10)
