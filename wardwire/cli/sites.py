"""Commands that make, run and look at a site: init, serve, status, timeline and rebuild."""

import json
import sys
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

import typer

from wardwire.cli import common
from wardwire.cli.common import JsonOption, SiteOption

if TYPE_CHECKING:
    from wardwire.timeline.facts import Fact

app = typer.Typer()


class ClockChoice(StrEnum):
    WALL = "wall"
    MESSAGES = "messages"


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False)],
    timezone: Annotated[
        ZoneInfo,
        typer.Option(metavar="ZONE", parser=common.parse_zone, help="The zone of times that come without one."),
    ],
    test: Annotated[bool, typer.Option("--test", help="Starter models are live, and test messages are taken.")] = False,
    fhir_url: Annotated[str | None, typer.Option(metavar="URL", help="Where RiskAssessments go.")] = None,
    lis: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where dilution instructions go.")] = None,
    database: common.DatabaseOption = "",
) -> None:
    """Make a new site. Whether it is for tests or for production cannot be changed later."""
    from wardwire.engine.roster import Roster
    from wardwire.engine.site import Site

    with closing(
        Site.create(folder, timezone.key, is_test=test, fhir_url=fhir_url, lis=lis, database=database)
    ) as site:
        Roster(site).states()
    kind = "a test site: its starter models are live" if test else "a production site: its models run in shadow"
    print(f"{folder} is {kind}. Start it with: wardwire serve --site {folder}")


@app.command()
def serve(
    site: SiteOption = Path(),
    mllp_port: Annotated[int | None, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = None,
    http_port: Annotated[int | None, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = None,
    clock: Annotated[
        ClockChoice, typer.Option(help='At a test site, "now" can come from the feed.')
    ] = ClockChoice.WALL,
) -> None:
    """Listen, score and write back, until stopped."""
    import gc
    import signal
    import threading

    from wardwire.cli.logs import start_log
    from wardwire.engine.clock import Clock, FeedClock
    from wardwire.engine.service import Service
    from wardwire.web.server import Ports, serving

    log, stopping = start_log(), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with common.open_site(site) as opened:
        common.warn_of_unapplied_maps(opened)
        listen = opened.config.listen
        ports = Ports(
            listen.mllp_port if mllp_port is None else mllp_port, listen.http_port if http_port is None else http_port
        )
        service = Service(opened, FeedClock() if clock == ClockChoice.MESSAGES else Clock())
        with serving(service, ports) as ports:
            log.info(", ".join(f"{it.model.name} is {it.mode}" for it in service.worker.deployments if not it.track))
            for name, port in ports.astm.items():
                log.info("listening: ASTM for %s on %s:%d", name, listen.host, port)
            url = f"http{'s' if listen.http_tls else ''}://{listen.host}:{ports.http}"
            log.info(
                "listening: MLLP on %s:%d, FHIR on %s/fhir and the console on %s", listen.host, ports.mllp, url, url
            )
            gc.freeze()  # what has been loaded is here to stay, and need not be looked through again and again
            while not stopping.wait(0.5):
                pass


@app.command()
def status(site: SiteOption = Path(), as_json: JsonOption = False) -> None:
    """Print what has been received, filed, decided and sent."""
    from wardwire.engine.status import status as site_status

    with common.open_site(site) as opened:
        counts = site_status(opened)
    if as_json:
        print(json.dumps(counts))
        return
    for name, value in counts.items():
        if not isinstance(value, dict):
            print(f"{name.replace('_', ' '):16}{value}")
        elif value:
            print(f"\n{name.replace('_', ' ')}")
            for key, total in value.items():
                print(common.printable(f"  {total:>9,}  {key}" if isinstance(total, int) else f"  {key}: {total}"))


@app.command()
def timeline(
    patient: Annotated[str, typer.Argument(help="AUTHORITY|ID, or Patient/<id>.")],
    site: SiteOption = Path(),
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="ISO 8601; in the site's zone if it has none.")
    ] = None,
    as_json: JsonOption = False,
    versions: Annotated[bool, typer.Option("--versions", help="Every version, withdrawn ones too.")] = False,
) -> None:
    """Print a patient's current facts, or those known at a time."""
    import msgspec

    from wardwire.engine.charts import read_history
    from wardwire.timeline.documents import fact_document
    from wardwire.timeline.identity import AsOf
    from wardwire.timeline.instants import NEVER, iso

    with common.open_site(site) as opened:
        point = AsOf(common.parse_time(as_of, opened.zone, "--as-of") or NEVER)
        history = read_history(opened, patient)
        opened.audit("read timeline", history.register.person(history.alias).name)
    view = history.timeline(point)
    facts = [it for fact in history.known(point) for it in history.mapping(fact)] if versions else view.facts
    if as_json:
        sys.stdout.buffer.writelines(msgspec.json.encode(fact_document(view.person.name, it)) + b"\n" for it in facts)
        return
    print(common.printable(str(view.person.name)))
    rows = (
        (
            it.observed_at and iso(it.observed_at),
            it.kind,
            it.concept or it.term.display or it.term.coding.code,
            _said(it),
            it.status,
            iso(it.known_at) if it.kind != "patient" else "",
        )
        for it in facts
    )
    common.print_table(("observed", "kind", "what", "value", "status", "known"), rows)


def _said(fact: "Fact") -> str:
    if fact.kind in ("patient", "encounter", "order"):
        return " ".join(filter(None, map(fact.details.get, ("birth_date", "sex", "class", "location", "placer"))))
    value = (fact.text or "")[:60] if fact.value is None else f"{fact.comparator or ''}{fact.value:g} {fact.unit or ''}"
    return f"{value} (set aside: {fact.set_aside})" if fact.set_aside else value


@app.command()
def rebuild(site: SiteOption = Path()) -> None:
    """Make the timelines again from the journal, after a change to a sender's settings. Sends nothing."""
    from wardwire.engine import repairs

    with common.open_site(site) as opened:
        print(f"{sum(1 for _ in common.progress(repairs.rebuild(opened), 'read')):,} journal entries filed again")
