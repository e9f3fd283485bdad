"""`wardwire simulate`: the feed of a simulated hospital."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from wardwire.cli.common import WRONG_CALL, fail, parse_time, progress

app = typer.Typer()


class Format(StrEnum):
    HL7 = "hl7"
    FHIR = "fhir"


class DialectName(StrEnum):
    STANDARD = "standard"
    CENTRICITY = "centricity"
    EPIC = "epic"


@app.command()
def simulate(
    patients: Annotated[int, typer.Option(min=0, max=100_000, help="Half cardiac, and half surgical.")] = 20,
    icu: Annotated[int, typer.Option(metavar="N", min=0, max=100_000, help="ICU stays, as well.")] = 0,
    eye: Annotated[int, typer.Option(metavar="N", min=0, max=100_000, help="Eye clinic patients, as well.")] = 0,
    seed: Annotated[int, typer.Option(min=0)] = 1,
    system: Annotated[
        str, typer.Option(metavar="NAME", help="One of four surgical site-systems, such as b-epic.")
    ] = "",
    protocol: Annotated[Format, typer.Option("--format", help="HL7 v2 messages, or NDJSON of Bundles.")] = Format.HL7,
    dialect: Annotated[DialectName, typer.Option(help="Its codes, units and wording.")] = DialectName.STANDARD,
    start: Annotated[
        str, typer.Option(metavar="TIME", help="Of the first admission; UTC if no zone.")
    ] = "2026-03-02T06:00",
    site_map: Annotated[
        Path | None, typer.Option("--map", metavar="CSV", dir_okay=False, help="Write the dialect's site map here.")
    ] = None,
) -> None:
    """Print the feed of a simulated hospital, marked as test data."""
    from datetime import UTC

    from wardwire.simulator import hospital
    from wardwire.simulator.dialects import DIALECTS
    from wardwire.simulator.surgical import SITE_SYSTEMS, USUAL
    from wardwire.spreadsheets import write_sheet

    if system and system not in SITE_SYSTEMS:
        fail(f'there is no site-system "{system}"; there are {", ".join(SITE_SYSTEMS)}', WRONG_CALL)
    start_at, site = parse_time(start, UTC, "--start") or hospital.START, SITE_SYSTEMS.get(system, USUAL)
    spoken, cardiac = DIALECTS[site.dialect if system else dialect], 0 if system else patients // 2
    if site_map:
        with site_map.open("w", encoding="utf-8", newline="") as file:
            write_sheet(file, ("system", "code", "name", "concept", "ehr"), spoken.site_map())
    events = hospital.simulate(
        cardiac=cardiac, surgical=patients - cardiac, icu=icu, eye=eye, seed=seed, start=start_at, site=site
    )
    feed = hospital.speak(events, "hl7" if protocol == Format.HL7 else "fhir", spoken)
    sys.stdout.buffer.writelines(message + b"\n" for _, message in progress(feed, "messages"))
