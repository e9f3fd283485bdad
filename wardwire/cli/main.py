"""The entry point. Exit status: 0 done, 1 some input was refused or a check failed, 2 wrong call."""

import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

from wardwire import __version__
from wardwire.cli import (
    checks,
    demo,
    explaining,
    files,
    lab,
    learning,
    maps,
    models,
    operations,
    repairs,
    simulation,
    sites,
)
from wardwire.cli.common import REFUSED, WRONG_CALL, collect_garbage_seldom, say

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (
    demo.app,
    simulation.app,
    sites.app,
    files.app,
    learning.app,
    explaining.app,
    checks.app,
    operations.app,
):
    app.add_typer(commands)
app.add_typer(models.app, name="models")
app.add_typer(checks.fhir, name="fhir")
app.add_typer(operations.tokens, name="tokens")
app.add_typer(operations.outbox, name="outbox")
app.add_typer(lab.app, name="lab")
app.add_typer(maps.app, name="maps")
app.add_typer(repairs.quarantine, name="quarantine")
app.add_typer(repairs.patients, name="patients")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"wardwire {__version__}")
        raise typer.Exit


@app.callback()
def wardwire(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """HL7 v2 and FHIR R4 feeds in; patient timelines and clinical model results out."""


def _explain(error: Exception) -> tuple[str, int] | None:
    """The message and exit status for a fault that is the user's to mend."""
    from sqlalchemy.exc import DatabaseError

    from wardwire.adapters.fhir.access import ServerError
    from wardwire.engine.charts import NotFound
    from wardwire.engine.connections import SiteError
    from wardwire.engine.roster import Refused
    from wardwire.engine.store.database import SchemaError
    from wardwire.mappings.sitemaps import MapError
    from wardwire.models.bundle import BundleError
    from wardwire.models.contract import TrainingError
    from wardwire.spreadsheets import SheetError

    if isinstance(error, SiteError | SchemaError | SheetError):
        return str(error), WRONG_CALL
    if isinstance(error, MapError | BundleError | NotFound | Refused | TrainingError):
        return str(error), REFUSED
    if isinstance(error, ServerError):
        return f"the FHIR server: {error}", REFUSED
    if isinstance(error, DatabaseError):
        return f"the site's database: {error.orig}", REFUSED
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error), REFUSED
    return None


def main() -> None:
    collect_garbage_seldom()
    os.umask(0o077)  # nearly all that we write holds patient data
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="wardwire")
    except Exception as error:
        explained = _explain(error)
        if explained is None:
            raise
        say(f"wardwire: {explained[0]}")
        sys.exit(explained[1])
    finally:
        gc.freeze()  # or Python would spend tenths of a second looking for garbage on its way out
