"""`wardwire serve` with its default settings, which sync before each ACK. The peers store nothing."""

import asyncio
import itertools
import queue
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.speed.senders import beside, caught_up, rates, resident_mb, send, site_with_receivers
from benchmarks.speed.traffic import Traffic, surgical_ward
from tests import postgresql
from tests.processes import COMMAND, Server, Wire, serve, settled
from wardwire.engine.clock import wall_time
from wardwire.engine.site import Site
from wardwire.engine.store import decisions
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.timeline.instants import HOUR, SECOND

_MEDPLUM = Path(__file__).parents[2] / "tests/peers/fhir-server"
_REPEATS = 3


@contextmanager
def _peer(name: str) -> Iterator[int]:
    command = ["node", "mllp_receive.mjs", "--quiet"] if name == "medplum" else peers.command("python_hl7", "serve")
    with subprocess.Popen(command, cwd=_MEDPLUM, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


@contextmanager
def running(site: Site, traffic: Traffic, log: str = "serve.log") -> Iterator[Server]:
    with serve(site.folder, log=log) as server:
        send([server.mllp_port], traffic.admissions() + traffic.mixed(2 * traffic.patients), 16)
        settled(site.folder)
        yield server


def mllp() -> dict:
    """The median of three turns, in which each server gets the same messages."""
    traffic, figures = Traffic(), {}
    with (
        site_with_receivers() as site,
        running(site, traffic) as ours,
        _peer("python_hl7") as theirs,
        _peer("medplum") as node,
    ):
        for kind, connections in itertools.product(("oru", "mixed"), (16, 1)):
            turns = []
            for _ in range(_REPEATS):
                count = 12_000 if connections > 1 else 4000
                feed = [traffic.result() for _ in range(count)] if kind == "oru" else traffic.mixed(count)
                others = [round(count / send([port], feed, connections)) for port in (theirs, node)]
                turns.append((*others, *rates(site, [ours.mllp_port], feed, connections)))
                settled(site.folder)
            found = dict(
                zip(
                    ("python_hl7", "medplum", "acked", "scored"),
                    map(statistics.median, zip(*turns, strict=True)),
                    strict=True,
                )
            )
            figures[f"{kind}_{connections}"] = found | {
                f"{it}_ratio": round(found[it] / found["python_hl7"], 2) for it in ("acked", "scored")
            }
        return figures | {"peak_mb": resident_mb(ours.process.pid, "VmHWM")}


def dilution() -> dict:
    """From sending an order until the LIS has its instruction."""
    traffic, arrived = Traffic(), queue.SimpleQueue()
    figures, waits, trips = {}, {}, []

    def time_the_peer() -> None:
        """Between our turns, while the service has no load."""
        with _peer("python_hl7") as port, Wire(port) as wire:
            trips.extend(_timed(wire.exchange, traffic.result()) for _ in range(2000))

    time_the_peer()
    with site_with_receivers(arrived.put) as site, running(site, traffic) as server, Wire(server.mllp_port) as wire:
        patients = itertools.count(10_000)

        def order_one() -> float:
            wire.exchange(traffic.troponin(patient := next(patients)))
            time.sleep(0.02)
            order, started = traffic.order(patient), time.perf_counter()
            wire.exchange(order)
            while b"|%d^" % (700_000 + patient) not in arrived.get(timeout=60):
                pass
            return 1000 * (time.perf_counter() - started)

        waits["idle"] = [order_one() for _ in range(300)]
        time_the_peer()
        half = figures["half_rate"] = rates(site, [server.mllp_port], traffic.mixed(10_000), 16)[1] // 2
        load = itertools.chain.from_iterable(map(Traffic(seed=14).mixed, itertools.repeat(20)))
        (file := site.folder / "ward.hl7").write_bytes(b"\n".join(surgical_ward(1000, traffic.now)))
        with beside(lambda: send([server.mllp_port], load, 16, half)) as loading:
            waits["at_half_rate"] = [order_one() for _ in range(300)]
            with subprocess.Popen(
                [*COMMAND, "ingest", file, "--site", site.folder], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ) as importing:
                waits["during_an_import"] = [order_one() for _ in iter(importing.poll, 0)]
            # Every scheduled score, the 1,000 imported patients' among them, falls due at once.
            with site.database.write() as connection:
                decisions.retire_after(connection, traffic.now - HOUR, began := wall_time())
            waits["during_a_round"] = [order_one() for _ in iter(lambda: _next_due(site) > began, True)]
            figures["round_seconds"] = round((wall_time() - began) / SECOND, 1)
            assert loading.is_alive()
    time_the_peer()
    figures["python_hl7_round_trip_ms"] = round(trip := 1000 * statistics.median(trips), 3)
    for name, some in waits.items():
        median, p99 = np.percentile(some, (50, 99)).tolist()
        figures[name] = {"orders": len(some), "median_ms": round(median, 2), "p99_ms": round(p99, 1)}
        figures[name] |= {"median_ratio": round(median / trip, 1), "p99_ratio": round(p99 / trip, 1)}
    return figures


def _next_due(site: Site) -> int:
    with site.database.read() as connection:
        return decisions.earliest(connection, site.models)[2]


def _timed(work, *arguments, **options) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def start() -> dict:
    """Ready is when the first message has been acknowledged."""
    ours, theirs = [], []
    with site_with_receivers() as site:
        for traffic in (Traffic(seed=seed) for seed in range(5)):
            theirs.append(_timed(subprocess.run, [sys.executable, "-c", "import torch"], check=True))
            first, started = traffic.result(), time.perf_counter()
            with serve(site.folder) as server, Wire(server.mllp_port) as wire:
                wire.exchange(first)
                ours.append(time.perf_counter() - started)
    return {
        "ready_seconds": round(statistics.median(ours), 2),
        "import_torch_seconds": round(statistics.median(theirs), 2),
    }


def http() -> dict:
    """Bundles of the simulated hospital, posted."""

    async def post(port: int, remaining: Iterator[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in remaining:
            writer.write(b"POST /fhir HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 20"), head
            await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
        writer.close()

    async def post_all(port: int, feed: list[bytes], connections: int) -> None:
        remaining = iter(feed)
        await asyncio.gather(*(post(port, remaining) for _ in range(connections)))

    figures = {}
    with site_with_receivers() as site, running(site, Traffic(200)) as server:
        for connections in (1, 16):
            story = hospital.simulate(cardiac=60, surgical=60, seed=connections)
            feed = [raw for _, raw in hospital.speak(story, "fhir", DIALECTS["standard"])]
            started = time.perf_counter()
            asyncio.run(post_all(int(server.url.rpartition(":")[2]), feed, connections))
            acked = time.perf_counter() - started
            caught_up(site)
            figures[connections] = {
                "acked": round(len(feed) / acked),
                "scored": round(len(feed) / (time.perf_counter() - started)),
            }
    return figures | {"resources_a_request": round(sum(it.count(b'"resource"') for it in feed) / len(feed), 1)}


def on_postgresql() -> dict:
    """The database, the nodes and the sender share the machine."""
    traffic, figures = Traffic(), {}
    with (
        postgresql.cluster() as cluster,
        site_with_receivers(database=cluster.new_database()) as site,
        ExitStack() as stack,
    ):
        ports = []
        for nodes in (1, 2):
            ports.append(stack.enter_context(running(site, traffic, f"{nodes}.log")).mllp_port)
            for connections in (1, 16) if nodes == 1 else (16,):
                found = rates(site, ports, traffic.mixed(6000 if connections > 1 else 1500), connections)
                figures[f"nodes_{nodes}_connections_{connections}"] = dict(zip(("acked", "scored"), found, strict=True))
    return figures
