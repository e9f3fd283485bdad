"""`wardwire demo`: a test site, a simulated hospital and two receivers, over real sockets."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardwire.cli.common import REFUSED, fail, say

if TYPE_CHECKING:
    from wardwire.engine.site import Site
    from wardwire.simulator.events import Event

app = typer.Typer()

_DEMO_SECONDS = 50
_HEAD_START_HOURS, _SECONDS_FOR_AN_HOUR = 72, 20
_SETTINGS = """
[fhir]
url = "{url}"
models = ["ileus", "respiratory", "distress"]

[identity.authorities]
SIMHOSP = ["urn:wardwire:simulator:mrn"]
"""


@app.command()
def demo(
    seed: Annotated[int, typer.Option(min=0)] = 1,
    serve: Annotated[bool, typer.Option("--serve", help="Keep it running, and print the console's address.")] = False,
    http_port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="By default any free port.")] = 0,
) -> None:
    """Run a test site, a simulated hospital and two receivers over real sockets, and show what arrives."""
    import signal

    from wardwire.engine.status import status
    from wardwire.simulator import hospital

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _hospital(http_port, is_quiet=serve) as (site, url, send), suppress(KeyboardInterrupt):
        if serve:
            _keep_running(site, url, send, seed)
        for event in hospital.simulate(cardiac=10, surgical=3, icu=2, eye=2, seed=seed):
            send(event)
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


@contextmanager
def _hospital(http_port: int, *, is_quiet: bool) -> Iterator[tuple["Site", str, Callable[["Event"], None]]]:
    import tempfile
    from itertools import count

    from wardwire.adapters.sending import Sender
    from wardwire.engine.clock import FeedClock
    from wardwire.engine.config import FILE_NAME
    from wardwire.engine.service import Service
    from wardwire.engine.site import Site
    from wardwire.simulator import hospital, receivers
    from wardwire.simulator.dialects import DIALECTS
    from wardwire.web.server import Ports, serving

    with ExitStack() as stack:
        lis = stack.enter_context(receivers.lis((lambda raw: None) if is_quiet else _show_instruction))
        fhir_url = stack.enter_context(receivers.fhir_server((lambda raw: None) if is_quiet else _show_assessment))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wardwire-demo-")))
        Site.create(folder, "UTC", is_test=True, lis=lis).close()
        with (folder / FILE_NAME).open("a") as file:
            file.write(_SETTINGS.format(url=fhir_url))
        site = stack.enter_context(closing(Site.open(folder)))
        ports = stack.enter_context(serving(Service(site, FeedClock()), Ports(0, http_port)))
        url, numbers = f"http://127.0.0.1:{ports.http}", count(1)
        sender = stack.enter_context(closing(Sender(("127.0.0.1", ports.mllp), f"{url}/fhir")))
        say(f"Sending simulated messages to MLLP port {ports.mllp} and HTTP port {ports.http}.")
        say(f"Results go to an LIS at {lis} and a FHIR server at {fhir_url}.\n")

        def send(event: "Event") -> None:
            ((kind, message),) = hospital.speak([event], "both", DIALECTS["standard"], first=next(numbers))
            if (receipt := sender.send(kind, message)).outcome != "accepted":
                fail(f"a simulated message was {receipt.outcome}: {receipt.detail}", REFUSED)

        yield site, url, send


def _keep_running(site: "Site", url: str, send: Callable[["Event"], None], seed: int) -> None:
    from wardwire.adapters.files import Item
    from wardwire.cli.common import report_problem
    from wardwire.engine.importing import ingest
    from wardwire.simulator import hospital
    from wardwire.simulator.dialects import DIALECTS
    from wardwire.timeline.instants import HOUR

    now, past, open_at = hospital.START, list["Event"](), hospital.START + _HEAD_START_HOURS * HOUR
    for event in hospital.endless(seed):
        if event.at < now:
            past.append(event)
            continue
        if past:
            ingest(site, (Item(*it) for it in hospital.speak(past, "hl7", DIALECTS["standard"])), "", report_problem)
        if now < open_at <= event.at:
            print(
                f"The console is at {url}/ . An hour passes in {_SECONDS_FOR_AN_HOUR} seconds; Ctrl-C ends it.",
                flush=True,
            )
        time.sleep(max(event.at - max(now, open_at), 0) / HOUR * _SECONDS_FOR_AN_HOUR)
        now, past = event.at, []
        send(event)


def _show(receiver: str, at: str, patient: str, text: str) -> None:
    # One write, since the two receivers are on different threads.
    sys.stdout.write(f"{receiver:4} <- {at[:16].replace('T', ' ')}  patient {patient}  {text}\n")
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
    text = resource["prediction"][0]["rationale"] if "prediction" in resource else resource["note"][0]["text"]
    _show(
        "FHIR",
        resource["occurrenceDateTime"],
        resource["subject"]["identifier"]["value"],
        f"RiskAssessment  {'. '.join(text.split('. ')[:2])}",
    )
