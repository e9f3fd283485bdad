"""`wardwire check`, and `wardwire fhir`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from wardwire.cli import common
from wardwire.cli.common import REFUSED, WRONG_CALL, Input, SiteOption, fail, printable, progress, say

app = typer.Typer()
fhir = typer.Typer(help="Backfill from a FHIR server, or subscribe to one.", no_args_is_help=True)
ServerArgument = Annotated[str, typer.Argument(metavar="SERVER", help="Its name in [servers].")]


@app.command()
def check(
    targets: Annotated[list[str] | None, typer.Argument(metavar="[FILE... | fhir URL]", show_default=False)] = None,
    write: Annotated[
        bool, typer.Option("--write", help="With fhir: write marked test resources, and delete them.")
    ] = False,
    site: SiteOption = Path(),
) -> None:
    """Check the site and its connections; or which routes a FHIR server offers; or files, against the standards."""
    is_server = bool(targets and targets[0] == "fhir" and (not Path("fhir").exists() or "://" in targets[-1]))
    if (is_server and len(targets or ()) != 2) or (write and not is_server):
        fail("to check a server, write: wardwire check fhir URL [--write]", WRONG_CALL)
    faults = (
        _check_site(site)
        if not targets
        else _check_server(targets[1], site, write)
        if is_server
        else _check_files(targets)
    )
    raise typer.Exit(REFUSED if faults else 0)


def _check_site(folder: Path) -> int:
    from wardwire.engine.checking import check_site

    total = 0
    for name, faults in check_site(folder):
        total += len(faults)
        print(f"{'FAULT' if faults else 'ok':6} {name}", *(f"         {printable(it)}" for it in faults), sep="\n")
    print(f"{total} faults")
    return total


def _check_files(names: list[str]) -> int:
    from wardwire.adapters.validation import strict_faults

    if missing := [name for name in names if not Path(name).exists()]:
        fail(f"{missing[0]} does not exist", WRONG_CALL)
    checked = invalid = 0
    for item in progress(Input(list(map(Path, names))), "checked"):
        faults = strict_faults(item)
        checked, invalid = checked + 1, invalid + bool(faults)
        for fault in faults:
            print(printable(f"{item.path} line {item.line}: {fault}"))
    print(f"{checked:,} checked, {invalid:,} not valid")
    return invalid


def _check_server(url: str, folder: Path, write: bool) -> int:
    """With the credentials that the site has for that URL, if there is a site."""
    from wardwire.adapters.fhir.capabilities import Capabilities
    from wardwire.engine.config import FILE_NAME, Config, read_config
    from wardwire.engine.connections import Destination, check_url
    from wardwire.engine.registry import installed_models
    from wardwire.engine.trials import round_trips

    try:
        check_url(url)
    except ValueError as error:
        fail(f'"{url}" {error}', WRONG_CALL)
    config = read_config(folder) if (folder / FILE_NAME).exists() else Config()
    known = [it for it in (*config.routes.values(), *config.servers.values()) if it.url.rstrip("/") == url.rstrip("/")]
    route, faults = next((it for it in known if isinstance(it, Destination)), Destination(url=url)), 0
    with closing((known[0] if known else route).client(folder)) as client:
        offered = Capabilities.of(client)
        words = {True: "yes", False: "no", None: "not stated"}
        common.print_table(("route", "offered", ""), ((name, words[it.works], it.why) for name, it in offered.routes()))
        for name, fault in round_trips(client, route, installed_models(config)) if write else ():
            faults += bool(fault)
            print(f"{'FAULT' if fault else 'ok':6} {name}  {fault}".rstrip())
    return faults


@fhir.command()
def export(
    server: ServerArgument,
    group: Annotated[str | None, typer.Option(metavar="ID", help="Only this Group's patients.")] = None,
    site: SiteOption = Path(),
) -> None:
    """Import history by Bulk Data $export. Sends nothing, and polling goes on from where it ends."""
    from wardwire.engine.polling import backfill

    with common.open_site(site) as opened:
        summary, errors = backfill(
            opened,
            server,
            group,
            common.report_problem,
            lambda it: progress(it, "read"),
            lambda: say("waiting for the export"),
        )
    print(common.describe_summary(summary))
    if errors:
        say(f"the server lists {errors} files of errors, so the export may be incomplete")
    raise typer.Exit(REFUSED if summary.refused or errors else 0)


@fhir.command()
def subscribe(
    server: ServerArgument,
    url: Annotated[
        str, typer.Option("--url", metavar="URL", help="Where the server reaches this service's HTTP port.")
    ],
    payload: Annotated[
        bool, typer.Option(help="Whether a notice carries the resource, or only prompts a poll.")
    ] = True,
    site: SiteOption = Path(),
) -> None:
    """Create or renew a rest-hook Subscription for each type, with a new feed token. Polling still backs them up."""
    from contextlib import suppress

    from wardwire.adapters.fhir import fetching
    from wardwire.adapters.fhir.access import ServerError
    from wardwire.engine import tokens
    from wardwire.engine.charts import NotFound
    from wardwire.engine.polling import server_named

    with common.open_site(site) as opened, closing((settings := server_named(opened, server)).client(site)) as client:
        if not settings.poll_seconds:
            fail(f"a notice can be lost, so servers.{server}.poll_seconds must not be 0", WRONG_CALL)
        with suppress(NotFound):
            tokens.revoke(opened, f"subscription {server}")
        token, faults = tokens.add(opened, tokens.Holder(f"subscription {server}", "feed")), 0
        endpoint = f"{url.rstrip('/')}/sources/{server}/fhir"
        for kind in settings.types:
            try:
                print(printable(f"{kind}: {fetching.subscribe(client, kind, endpoint, token, with_payload=payload)}"))
            except ServerError as error:
                faults += 1
                print(f"{kind}: not made, {error}")
    raise typer.Exit(REFUSED if faults else 0)
