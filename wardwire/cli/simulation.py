"""Commands that run the simulated hospital: simulate and demo."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from wardwire.cli.common import REFUSED, fail, parse_time, progress, say

app = typer.Typer()

_DEMO_SECONDS = 50


class Format(StrEnum):
    HL7 = "hl7"
    FHIR = "fhir"


class DialectName(StrEnum):
    STANDARD = "standard"
    CENTRICITY = "centricity"
    EPIC = "epic"


@app.command()
def simulate(
    patients: Annotated[int, typer.Option(min=1, max=100_000, help="Half cardiac, and half surgical.")] = 20,
    seed: Annotated[int, typer.Option(min=0)] = 1,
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
    from wardwire.spreadsheets import write_sheet

    start_at = parse_time(start, UTC, "--start") or hospital.START
    if site_map:
        with site_map.open("w", encoding="utf-8", newline="") as file:
            write_sheet(file, ("system", "code", "name", "concept", "ehr"), DIALECTS[dialect].site_map())
    events = hospital.simulate(cardiac=patients // 2, surgical=patients - patients // 2, seed=seed, start=start_at)
    feed = hospital.speak(events, "hl7" if protocol == Format.HL7 else "fhir", DIALECTS[dialect])
    sys.stdout.buffer.writelines(message + b"\n" for _, message in progress(feed, "messages"))


@app.command()
def demo(seed: Annotated[int, typer.Option(min=0)] = 1) -> None:
    """Run a test site, a simulated hospital and two receivers over real sockets, and show what arrives."""
    import tempfile
    import time
    from contextlib import ExitStack, closing

    from wardwire.adapters.sending import Sender
    from wardwire.engine.clock import FeedClock
    from wardwire.engine.service import Service
    from wardwire.engine.site import Site
    from wardwire.engine.status import status
    from wardwire.simulator import hospital, receivers
    from wardwire.simulator.dialects import DIALECTS
    from wardwire.web.server import Ports, serving

    events = hospital.simulate(cardiac=10, surgical=4, seed=seed)
    with ExitStack() as stack:
        lis = stack.enter_context(receivers.lis(_show_instruction))
        fhir_url = stack.enter_context(receivers.fhir_server(_show_assessment))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wardwire-demo-")))
        site = stack.enter_context(closing(Site.create(folder, "UTC", is_test=True, fhir_url=fhir_url, lis=lis)))
        ports = stack.enter_context(serving(Service(site, FeedClock()), Ports(0, 0)))
        sender = stack.enter_context(closing(Sender(("127.0.0.1", ports.mllp), f"http://127.0.0.1:{ports.http}/fhir")))
        say(f"Sending {len(events)} simulated messages to MLLP port {ports.mllp} and HTTP port {ports.http}.")
        say(f"Results go to an LIS at {lis} and a FHIR server at {fhir_url}.\n")
        for kind, message in hospital.speak(events, "both", DIALECTS["standard"]):
            if (receipt := sender.send(kind, message)).outcome != "accepted":
                fail(f"a simulated message was {receipt.outcome}: {receipt.detail}", REFUSED)
        deadline = time.monotonic() + _DEMO_SECONDS
        while (counts := status(site))["backlog"] or counts["outbox_pending"]:
            if time.monotonic() > deadline:
                fail(f"the results did not all arrive: {counts['failing']}", REFUSED)
            time.sleep(0.05)
    sent = counts["deliveries"]
    print(
        f"\n{counts['received']} messages in; {sent.get('lis sent', 0)} dilution instructions and "
        f"{sent.get('fhir sent', 0)} RiskAssessments out. The patients are simulated."
    )


def _show(receiver: str, time: str, patient: str, text: str) -> None:
    # One write, since the two receivers are on different threads.
    sys.stdout.write(f"{receiver:4} <- {time[:16].replace('T', ' ')}  patient {patient}  {text}\n")
    sys.stdout.flush()


def _show_instruction(raw: bytes) -> None:
    from datetime import UTC

    from wardwire.adapters.hl7v2.datatypes import read_time
    from wardwire.adapters.hl7v2.message import tokenize
    from wardwire.timeline.instants import iso

    message = tokenize(raw.decode())
    tcd, sent = message.first("TCD"), read_time(message.msh.get(7), UTC, None)[0]
    text = f"OML^O33         dilute 1:{tcd.get(2, 4)} for troponin I, order {message.first('ORC').get(2)}"
    _show("LIS", iso(sent.at), message.first("PID").get(3), text)


def _show_assessment(raw: bytes) -> None:
    resource = json.loads(raw)
    prediction = resource.get("prediction")
    text = (
        prediction[0]["rationale"].partition(" after surgery")[0] + " after surgery"
        if prediction
        else resource["note"][0]["text"]
    )
    _show("FHIR", resource["occurrenceDateTime"], resource["subject"]["identifier"]["value"], f"RiskAssessment  {text}")
