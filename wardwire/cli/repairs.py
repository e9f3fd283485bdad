"""Commands that put a feed's faults right: quarantine and patients."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, WRONG_CALL, JsonOption, SiteOption, fail, say

quarantine = typer.Typer(help="List and reprocess what was refused or held.", no_args_is_help=True)
patients = typer.Typer(help="Merge records, undo a merge, record an opt-out, or purge a patient.", no_args_is_help=True)

Entries = Annotated[
    list[int] | None, typer.Argument(metavar="ENTRY...", min=1, max=2**62, help="From `quarantine list`.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Every entry in quarantine.")]


@quarantine.command("list")
def list_held(
    site: SiteOption = Path(),
    as_json: JsonOption = False,
    flagged: Annotated[
        bool, typer.Option("--flagged", help="Those that were used or released, with a remark.")
    ] = False,
) -> None:
    """Print each held entry with its reasons."""
    from wardwire.engine import repairs
    from wardwire.timeline.instants import iso

    with common.open_site(site) as opened:
        rows = [
            {
                "entry": entry.seq,
                "received_at": iso(entry.received_at),
                "source": entry.source,
                "type": entry.message_type,
                "origin": entry.origin,
                "reason": "; ".join(map(str, problems)),
            }
            for entry, problems in repairs.quarantined(opened, is_held=not flagged)
        ]
    common.print_rows(rows, as_json)


@quarantine.command()
def show(entry: Annotated[int, typer.Argument(min=1, max=2**62)], site: SiteOption = Path()) -> None:
    """Print a journal entry as it came, to be mended and sent again."""
    from wardwire.engine.charts import patients_of
    from wardwire.engine.store import journal

    with common.open_site(site) as opened:
        with opened.database.read() as connection:
            found, about = journal.fetch(connection, [entry]), patients_of(opened, connection, [entry])
        opened.audit("read message", *about[entry], detail=f"entry {entry}")
    if not found or not found[0].raw:
        fail(f"there is no entry {entry}, or it has been erased", REFUSED)
    if sys.stdout.isatty():
        print(*(common.printable(line.decode("utf-8", "replace")) for line in found[0].raw.splitlines()), sep="\n")
    else:
        sys.stdout.buffer.write(found[0].raw)


def _chosen(site: Path, entries: list[int] | None, everything: bool) -> list[int]:
    from wardwire.engine import repairs

    if bool(entries) == everything:
        fail("name the entries, or give --all", WRONG_CALL)
    with common.open_site(site) as opened:
        return entries or [entry.seq for entry, _ in repairs.quarantined(opened)]


@quarantine.command()
def reprocess(entries: Entries = None, everything: AllOption = False, site: SiteOption = Path()) -> None:
    """Read entries again under today's settings. What they add is known from now."""
    from wardwire.engine import repairs

    seqs = _chosen(site, entries, everything)
    with common.open_site(site) as opened:
        outcome = repairs.reprocess(opened, common.progress(seqs, "reprocessed"))
    for seq, problems in outcome.items():
        for problem in problems:
            say(f"entry {seq}: {problem}")
    held = sum(map(bool, outcome.values()))
    print(f"{len(outcome) - held:,} released, {held:,} still held")
    raise typer.Exit(REFUSED if held else 0)


@quarantine.command()
def dismiss(entries: Entries = None, everything: AllOption = False, site: SiteOption = Path()) -> None:
    """Take entries off the list. They stay in the journal."""
    from wardwire.engine import repairs

    seqs = _chosen(site, entries, everything)
    with common.open_site(site) as opened:
        repairs.dismiss(opened, seqs)
    print(f"{len(seqs):,} dismissed")


@patients.command()
def merge(retired: str, survivor: str, site: SiteOption = Path()) -> None:
    """Make two records one patient, shown by the survivor's identifier."""
    from wardwire.engine import repairs

    with common.open_site(site) as opened:
        repairs.relink(opened, retired, survivor, undo=False)
    print(f"{retired} is merged into {survivor}")


@patients.command()
def unmerge(retired: str, survivor: str, site: SiteOption = Path()) -> None:
    """Undo a merge. Each record gets back the facts that were sent under it."""
    from wardwire.engine import repairs

    with common.open_site(site) as opened:
        repairs.relink(opened, retired, survivor, undo=True)
    print(f"{retired} and {survivor} are two patients again")


@patients.command("opt-out")
def opt_out(
    patient: str,
    undo: Annotated[bool, typer.Option("--undo", help="They no longer decline.")] = False,
    site: SiteOption = Path(),
) -> None:
    """Record that a patient declines the distress pre-screen. A current result is withdrawn."""
    from wardwire.engine import repairs

    with common.open_site(site) as opened:
        repairs.opt_out(opened, patient, undo=undo)
    print(f"{patient} has {'no longer ' if undo else ''}opted out")


@patients.command()
def purge(
    patient: str,
    yes: Annotated[bool, typer.Option("--yes", help="It cannot be undone.")] = False,
    site: SiteOption = Path(),
) -> None:
    """Erase a patient's messages, facts and results, with those of every record that was ever joined to theirs."""
    from wardwire.engine import retention

    if not yes:
        fail("a purge cannot be undone; give --yes", WRONG_CALL)
    with common.open_site(site) as opened:
        print(f"{patient} is purged, with {retention.purge(opened, patient):,} messages")
