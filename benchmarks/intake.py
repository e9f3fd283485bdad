"""Intake speed beside python-hl7 and fhir.resources, in one run. We sync before each ACK; they store nothing."""

import argparse
import asyncio
import gzip
import json
import multiprocessing
import socket
import tempfile
import time
from pathlib import Path

import hl7
from fhir.resources.R4B import get_fhir_model_class
from hl7.mllp import start_hl7_server

from benchmarks.troponins import data_folder
from tests.processes import run, serve, settled
from wardwire.adapters.hl7v2.framing import frame
from wardwire.simulator import hospital, receivers
from wardwire.simulator.dialects import DIALECTS


def python_hl7_server(listener: socket.socket) -> None:
    async def answer(reader, writer):
        while not reader.at_eof():
            try:
                writer.writemessage((await reader.readmessage()).create_ack())
            except asyncio.IncompleteReadError:
                return
            await writer.drain()

    async def main():
        await (await start_hl7_server(answer, sock=listener, encoding="utf-8")).serve_forever()

    asyncio.run(main())


def send(port: int, feed: list[bytes], connections: int) -> None:
    """Each connection waits for an ACK before its next message."""

    async def converse(remaining):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for message in remaining:
            writer.write(frame(message))
            assert b"MSA|AA|" in await reader.readuntil(b"\x1c\r")
        writer.close()

    async def main():
        remaining = iter(feed)
        await asyncio.gather(*(converse(remaining) for _ in range(connections)))

    asyncio.run(main())


def mllp_rates(feed: list[bytes], connections: int) -> dict[str, int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = multiprocessing.Process(target=python_hl7_server, args=(listener,))
        peer.start()
        started = time.perf_counter()
        send(listener.getsockname()[1], feed, connections)
        peer_seconds = time.perf_counter() - started
        peer.kill()
    with tempfile.TemporaryDirectory() as folder, receivers.lis(len) as lis, receivers.fhir_server(len) as fhir_url:
        run("init", folder, "--timezone", "UTC", "--test", "--lis", lis, "--fhir-url", fhir_url)
        with serve(Path(folder)) as server:
            started = time.perf_counter()
            send(server.mllp_port, feed, connections)
            acked = time.perf_counter() - started
            settled(Path(folder))
            scored = time.perf_counter() - started
    seconds = {"python_hl7": peer_seconds, "acked": acked, "scored": scored}
    return {f"mllp_{connections}_{name}_per_s": round(len(feed) / taken) for name, taken in seconds.items()}


def ingest_rates(folder: Path) -> dict[str, int]:
    started, resources = time.perf_counter(), 0
    for path in sorted(folder.glob("*.ndjson.gz")):
        for line in gzip.decompress(path.read_bytes()).splitlines():
            document = json.loads(line)
            get_fhir_model_class(document["resourceType"]).model_validate(document)
            resources += 1
    peer_seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as site:
        run("init", site, "--timezone", "UTC", "--test")
        started = time.perf_counter()
        run("ingest", folder, "--site", site)
        seconds = time.perf_counter() - started
    return {"fhir_resources_per_s": round(resources / peer_seconds), "ingest_per_s": round(resources / seconds)}


def convert_rates(feed: list[bytes]) -> dict[str, int]:
    started = time.perf_counter()
    for message in feed:
        hl7.parse(message.decode())
    peer_seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "feed.hl7").write_bytes(b"\n".join(feed))
        started = time.perf_counter()
        run("convert", folder)
        seconds = time.perf_counter() - started
    return {"python_hl7_parse_per_s": round(len(feed) / peer_seconds), "convert_per_s": round(len(feed) / seconds)}


def simulated_feed(patients: int) -> list[bytes]:
    events = hospital.simulate(cardiac=patients, surgical=patients, seed=13)
    return [raw for _, raw in hospital.speak(events, "hl7", DIALECTS["standard"])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data_folder("mimic-iv-demo"))
    parser.add_argument("--patients", type=int, default=200, help="of each kind, in the simulated feed")
    arguments = parser.parse_args()
    feed = simulated_feed(arguments.patients)
    figures = mllp_rates(feed, 1) | mllp_rates(feed, 16) | convert_rates(feed) | ingest_rates(arguments.data / "fhir")
    print(json.dumps({"messages": len(feed)} | figures))
