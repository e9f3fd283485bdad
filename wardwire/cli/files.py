"""Commands that read files: convert, score, ingest and send."""

import sys
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from wardwire.cli import common
from wardwire.cli.common import (
    REFUSED,
    WRONG_CALL,
    ColumnsOption,
    Files,
    Input,
    OptionalSite,
    SiteOption,
    SourceOption,
    ZoneOption,
    fail,
    progress,
    say,
)

app = typer.Typer()


@app.command()
def convert(
    files: Files,
    timezone: ZoneOption = None,
    site: OptionalSite = None,
    source: SourceOption = "fhir",
    columns: ColumnsOption = None,
) -> None:
    """Print the facts in files as JSON Lines. Needs no site."""
    from dataclasses import replace

    import msgspec

    from wardwire.adapters.sources import Sources
    from wardwire.engine.convert import Converter
    from wardwire.mappings.catalogue import Tables, shipped
    from wardwire.mappings.mapper import Mapper
    from wardwire.timeline.documents import fact_document

    sources, priority, mapper = Sources(timezone), tuple[str, ...](), Mapper(Tables(shipped()))
    if site:
        with common.open_site(site) as opened:
            common.warn_of_unapplied_maps(opened)
            sources = replace(opened.config.senders, timezone=timezone or opened.config.timezone)
            priority, mapper = opened.config.identity.priority, opened.settle_maps()
    items, converter = Input(files, columns), Converter(sources, priority, mapper, source)
    converter.look_ahead(chain(items.messages(only_fhir=True), items.rows(only_encounters=True)))
    write, encode = sys.stdout.buffer.write, msgspec.json.Encoder().encode
    for patient, fact in converter.convert(progress(items, "converted"), common.report_problem):
        write(encode(fact_document(patient, fact)) + b"\n")
    sys.stdout.flush()
    say(common.describe_summary(converter.summary))
    raise typer.Exit(REFUSED if converter.summary.refused else 0)


@app.command()
def score(
    files: Files,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    timezone: ZoneOption = None,
    site: OptionalSite = None,
    source: SourceOption = "fhir",
    columns: ColumnsOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Also the decisions that would not be sent.")] = False,
) -> None:
    """Replay files on their own clock, and print each result as FHIR NDJSON. Needs no site, and sends nothing."""
    from collections import Counter
    from dataclasses import replace

    import msgspec

    from wardwire.adapters.fhir.writer import write_resource
    from wardwire.engine import replay
    from wardwire.engine.config import Config
    from wardwire.engine.importing import ingest
    from wardwire.engine.roster import Roster
    from wardwire.engine.site import Site
    from wardwire.engine.status import status
    from wardwire.timeline.results import NotScored

    config, maps, deployments = Config(), None, None
    if site:
        with common.open_site(site) as opened:
            common.warn_of_unapplied_maps(opened)
            config, maps, deployments = opened.config, opened.settle_maps().tables.site, Roster(opened).deployments()
    with Site.temporary(config.model_copy(update={"timezone": timezone or config.timezone}), maps) as scratch:
        running = [it for it in deployments or Roster(scratch).deployments() if it.bundle and not it.track]
        # As a test site would, whether or not the site itself sends them.
        chosen = [replace(it, mode="live") for it in running if model in (None, it.model.name)]
        if not chosen:
            fail(
                f'there is no model "{model}" running; there are {", ".join(it.model.name for it in running)}',
                WRONG_CALL,
            )
        summary = ingest(scratch, progress(Input(files, columns), "read"), source, common.report_problem)
        mapper, outcomes, lines = scratch.settle_maps(), Counter[str](), []
        for deployment in chosen:
            for history in progress(replay.cohort(scratch, deployment.model, mapper), "patients scored"):
                for decision, _, is_news, *_ in replay.replay(
                    deployment, mapper, replay.Story(history), scratch.secret
                ):
                    result = decision.result
                    outcome = f"not scored, because {result.reason}" if isinstance(result, NotScored) else "decided"
                    outcomes[f"{decision.model}: {outcome}"] += 1
                    if is_news or everything:
                        lines.append(
                            (decision.decided_at, msgspec.json.encode(write_resource(decision, scratch.letterhead)))
                        )
        unmapped = status(scratch)["unmapped_codes"]
    lines.sort(key=lambda line: line[0])
    sys.stdout.buffer.writelines(line + b"\n" for _, line in lines)
    sys.stdout.flush()
    say(common.describe_summary(summary))
    say(
        "\n".join(f"{name} ({total:,})" for name, total in sorted(outcomes.items()))
        or "no patient is in a model's cohort"
    )
    if unmapped:
        say(f"{unmapped:,} codes reach no concept, so no model saw them. To map them: `wardwire maps unmapped --help`")
    raise typer.Exit(REFUSED if summary.refused else 0)


@app.command()
def ingest(
    files: Files, site: SiteOption = Path(), source: SourceOption = "fhir", columns: ColumnsOption = None
) -> None:
    """Import history into a site. Sends nothing, and resumes where it was interrupted."""
    from wardwire.engine import importing

    with common.open_site(site) as opened:
        common.warn_of_unapplied_maps(opened)
        summary = importing.ingest(opened, progress(Input(files, columns), "read"), source, common.report_problem)
    print(*map(common.printable, common.describe_summary(summary).split("\n")), sep="\n")
    raise typer.Exit(REFUSED if summary.refused else 0)


@app.command()
def send(
    files: Files,
    mllp: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where HL7 goes.")] = "127.0.0.1:2575",
    fhir_url: Annotated[str, typer.Option(metavar="URL", help="Where FHIR goes.")] = "http://127.0.0.1:8080/fhir",
    token: Annotated[str, typer.Option(metavar="env:NAME|file:PATH", help="Where the token for FHIR is.")] = "",
    ca: Annotated[Path | None, typer.Option(metavar="PEM", help="Use TLS, and trust this authority.")] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="PEM", help="Use TLS, with this certificate and key.")
    ] = None,
) -> None:
    """Send files to an MLLP listener or a FHIR endpoint, a message at a time, and report each refusal."""
    from collections import Counter
    from contextlib import closing

    from wardwire.adapters.fhir.access import Credentials
    from wardwire.adapters.sending import Sender
    from wardwire.engine.connections import Tls, check_url, read_secret, split_address

    if token and not token.startswith(("env:", "file:")):
        fail("--token names the place of the token, as env:NAME or file:PATH", WRONG_CALL)
    tls = Tls(certificate=certificate, ca=ca).context(Path()) if ca or certificate else None
    try:
        sender = Sender(
            split_address(mllp), check_url(fhir_url), Credentials(token and read_secret(token, Path()), tls=tls)
        )
    except ValueError as error:
        fail(str(error), WRONG_CALL)
    counts = Counter[str]()
    with closing(sender):
        for item in progress(Input(files), "sent"):
            outcome, detail = ("refused", str(item.problem)) if item.problem else sender.send(item.format, item.raw)[:2]
            counts[outcome] += 1
            if outcome != "accepted":
                say(f"{item.path} line {item.line}: {detail}")
            if outcome == "failed":
                say("stopped here, so that no message overtakes another; sending the same files again is safe")
                break
    print(f"{counts['accepted']:,} accepted, {counts['refused']:,} refused")
    raise typer.Exit(REFUSED if counts.keys() - {"accepted"} else 0)
