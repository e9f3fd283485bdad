"""Commands for running a site: backups, retention, tokens, dead letters and the audit log."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, WRONG_CALL, DatabaseOption, JsonOption, SiteOption, fail, say

app = typer.Typer()
tokens = typer.Typer(help="Make, list and revoke the tokens of HTTP and the console.", no_args_is_help=True)
outbox = typer.Typer(help="List, resend and dismiss results that were refused or are held.", no_args_is_help=True)

Letters = Annotated[list[int] | None, typer.Argument(metavar="LETTER...", min=1, max=2**62, help="From `outbox list`.")]
AllOption = Annotated[bool, typer.Option("--all", help="Every dead letter.")]


class RoleName(StrEnum):
    FEED = "feed"
    VIEWER = "viewer"
    OPERATOR = "operator"


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="A new .tar.gz.")], site: SiteOption = Path()
) -> None:
    """Write the whole site to one file, while it runs. Keys and secrets are left out; patient data is not."""
    from wardwire.engine import backups

    with common.open_site(site) as opened:
        backups.backup(opened, file)
    print(f"{file}: {file.stat().st_size / 1e6:,.1f} MB")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False)],
    database: DatabaseOption = "",
) -> None:
    """Make a site from a backup. Results that may have been sent since then are held, and not sent again."""
    from wardwire.engine import backups

    backups.restore(file, folder, database)
    print(f"{folder} is restored. Have senders resend what came after the backup, and see `wardwire outbox list`.")


@app.command()
def move(
    to: Annotated[str, typer.Option(metavar="URL", help="An empty database; or env:NAME or file:PATH.")],
    site: SiteOption = Path(),
) -> None:
    """Move a SQLite site to PostgreSQL. Stop the service first."""
    from wardwire.engine import backups

    with common.open_site(site) as opened:
        print(f"the site is on PostgreSQL; delete {backups.move(opened, to)} once you have checked it")


@app.command()
def prune(site: SiteOption = Path()) -> None:
    """Apply [retention] now. The service does so daily."""
    from wardwire.engine import retention

    with common.open_site(site) as opened:
        with opened.database.read() as connection:
            now = opened.now(connection)
        print("{:,} messages and {:,} decisions pruned".format(*retention.prune(opened, now)))


@app.command()
def audit(
    patient: Annotated[str | None, typer.Option(metavar="AUTHORITY|ID", help="Only about this patient.")] = None,
    last: Annotated[int, typer.Option(metavar="N", min=1, max=2**31)] = 200,
    site: SiteOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Print who read which patient, and who changed what."""
    from wardwire.engine.store import audit as log

    with common.open_site(site) as opened, opened.database.read() as connection:
        patients = opened.patients(connection)
        names = (
            [patient, *(str(it) for alias in patients.find(patient) for it in patients.register.relatives(alias))]
            if patient
            else None
        )
        common.print_rows(log.latest(connection, last, names), as_json)


@tokens.command("add")
def add_token(
    name: Annotated[str, typer.Argument(help="Of the person or the system, for the audit log.")],
    role: Annotated[RoleName, typer.Option(help="feed sends data, viewer reads, and operator also changes things.")],
    distress: Annotated[bool, typer.Option("--distress", help="May see distress results.")] = False,
    site: SiteOption = Path(),
) -> None:
    """Print a new token. It is not stored, and cannot be shown again."""
    from wardwire.engine import tokens as store

    with common.open_site(site) as opened:
        print(store.add(opened, store.Holder(name, role.value, distress)))


@tokens.command("list")
def list_tokens(site: SiteOption = Path(), as_json: JsonOption = False) -> None:
    """Print each token's name and role."""
    from wardwire.engine import tokens as store

    with common.open_site(site) as opened, opened.database.read() as connection:
        common.print_rows(store.listed(connection), as_json)


@tokens.command()
def revoke(name: str, site: SiteOption = Path()) -> None:
    """End a token and its console sessions, within a second."""
    from wardwire.engine import tokens as store

    with common.open_site(site) as opened:
        store.revoke(opened, name)
    print(f"{name} is revoked")


@outbox.command("list")
def list_letters(site: SiteOption = Path(), as_json: JsonOption = False) -> None:
    """Print each dead letter with its reason."""
    from wardwire.engine import dead_letters

    with common.open_site(site) as opened:
        with opened.database.read() as connection:
            rows = dead_letters.listed(connection)
        opened.audit("read dead letters", *(row["patient"] for row in rows))
    common.print_rows(rows, as_json)


def _settle(site: Path, letters: list[int] | None, everything: bool, *, resend: bool) -> None:
    from wardwire.engine import dead_letters
    from wardwire.engine.charts import NotFound
    from wardwire.engine.roster import Refused

    if bool(letters) == everything:
        fail("name the letters, or give --all", WRONG_CALL)
    with common.open_site(site) as opened:
        with opened.database.read() as connection:
            chosen, done = sorted(letters or (it["letter"] for it in dead_letters.listed(connection))), 0
        for letter in chosen:
            try:
                dead_letters.settle(opened, letter, resend=resend)
                done += 1
            except (NotFound, Refused) as error:
                say(str(error))
    print(f"{done:,} {'queued again' if resend else 'dismissed'}")
    raise typer.Exit(REFUSED if done < len(chosen) else 0)


@outbox.command()
def resend(letters: Letters = None, everything: AllOption = False, site: SiteOption = Path()) -> None:
    """Queue letters again. Of one that may have arrived, first look whether it did."""
    _settle(site, letters, everything, resend=True)


@outbox.command()
def dismiss(letters: Letters = None, everything: AllOption = False, site: SiteOption = Path()) -> None:
    """Take letters off the list, unsent."""
    _settle(site, letters, everything, resend=False)
