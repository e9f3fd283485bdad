"""Sending load, and timing a service until it has caught up."""

import multiprocessing
import selectors
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.processes import new_site
from wardwire.adapters.hl7v2.framing import frame
from wardwire.engine.site import Site
from wardwire.engine.store import journal
from wardwire.simulator import receivers


def send(ports: Sequence[int], feed: Iterable[bytes], connections: int, per_second: float = 0) -> float:
    """Each connection waits for an ACK before its next message. Returns the seconds that it took."""
    remaining, selector, sent = map(frame, feed), selectors.DefaultSelector(), 0
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", ports[at % len(ports)])))
            for at in range(connections)
        ]
        for wire in idle:
            selector.register(wire, selectors.EVENT_READ, bytearray())
        started = time.perf_counter()
        while True:
            while idle and (message := next(remaining, None)):
                if per_second and (early := started + sent / per_second - time.perf_counter()) > 0:
                    time.sleep(early)
                idle.pop().sendall(message)
                sent += 1
            if len(idle) == connections:
                return time.perf_counter() - started
            for (wire, _, _, reply), _ in selector.select():
                reply += wire.recv(65536) or b"closed\x1c\r"
                if reply.endswith(b"\x1c\r"):
                    assert b"MSA|AA|" in reply, reply
                    reply.clear()
                    idle.append(wire)


def caught_up(site: Site) -> None:
    while True:
        with site.database.read() as connection:
            if not journal.last_enqueued(connection):
                return
        time.sleep(0.01)


def rates(site: Site, ports: Sequence[int], feed: Sequence[bytes], connections: int) -> tuple[int, int]:
    """Messages a second until they are acknowledged, and until the backlog is 0."""
    started, acked = time.perf_counter(), send(ports, feed, connections)
    caught_up(site)
    return round(len(feed) / acked), round(len(feed) / (time.perf_counter() - started))


@contextmanager
def beside(work: Callable[[], object]) -> Iterator[multiprocessing.Process]:
    """In a process of its own, so that it does not share the timer's interpreter."""
    (process := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    try:
        yield process
    finally:
        process.kill()


@contextmanager
def site_with_receivers(on_instruction: Callable[[bytes], object] = len, database: str = "") -> Iterator[Site]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        receivers.lis(on_instruction) as lis,
        receivers.fhir_server(len) as url,
        closing(Site.open(new_site(Path(scratch) / "site", lis=lis, fhir_url=url, database=database))) as site,
    ):
        yield site


def resident_mb(pid: int, which: str = "VmRSS") -> int:
    """Of a process and its children, on Linux."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line[:2] == "Vm")
    children = (it for task in Path(f"/proc/{pid}/task").iterdir() for it in (task / "children").read_text().split())
    return int(status[which].split()[0]) // 1024 + sum(resident_mb(int(it), which) for it in children)
