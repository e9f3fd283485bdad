"""Answering HL7 frames: read, journal, sync, and only then acknowledge."""

import asyncio
import io
import socket
from collections.abc import Callable

from wardwire.adapters.files import Item, is_too_intricate
from wardwire.adapters.gate import Gate
from wardwire.adapters.hl7v2 import mllp
from wardwire.adapters.hl7v2.acks import ack_codes, write_ack
from wardwire.adapters.hl7v2.batches import split_messages
from wardwire.adapters.hl7v2.framing import Frame
from wardwire.adapters.hl7v2.header import peek
from wardwire.engine.clock import wall_time
from wardwire.engine.intake import Arrival
from wardwire.engine.queries import Queries
from wardwire.engine.service import NotStored, Service
from wardwire.engine.site import Site
from wardwire.timeline.reading import Problem

_NOT_STORED = Problem("internal", "the message could not be stored; send it again")


def gate_of(site: Site, name: str) -> Gate:
    return Gate(name, site.config.listen.allow, site.config.limits.connections, site.config.limits.buffered_bytes)


async def listen_mllp(service: Service, queries: Queries, bound: socket.socket) -> mllp.Listener:
    site, loop = service.site, asyncio.get_running_loop()
    limits, tls = site.config.limits, site.config.listen.mllp_tls

    def answer(frames: list[Frame], reply: Callable[[list[bytes]], None]) -> None:
        by_frame = [[service.intake.receive(item) for item in _items(frame)] for frame in frames]

        def acknowledge(failure: NotStored | None) -> None:
            reply(_replies(service, queries, frames, by_frame, _NOT_STORED if failure else None))

        service.submit(
            [it for arrivals in by_frame for it in arrivals],
            lambda failure: loop.call_soon_threadsafe(acknowledge, failure),
        )

    listener = mllp.Listener(
        answer, gate_of(site, "MLLP"), limit=limits.message_bytes, frame_timeout_s=limits.frame_seconds
    )
    await listener.start(bound, tls.context(site.folder, is_server=True) if tls else None)
    return listener


def _replies(
    service: Service, queries: Queries, frames: list[Frame], by_frame: list[list[Arrival]], failure: Problem | None
) -> list[bytes]:
    replies = []
    for frame, arrivals in zip(frames, by_frame, strict=True):
        if len(arrivals) == 1 and (analyzer := queries.law_analyzer(arrivals[0])):
            replies.append(queries.answer_law(analyzer, arrivals[0]))
            continue
        acks = [ack for arrival in arrivals for ack in _acks(service, arrival, failure)]
        if acks and (len(arrivals) > 1 or frame.content.startswith((b"FHS", b"BHS"))):
            # One frame gets one frame back, so a batch is answered with a batch.
            acks = [b"BHS|^~\\&\r" + b"".join(acks) + b"BTS|%d\r" % len(acks)]
        replies += acks
    return replies


def _items(frame: Frame) -> list[Item]:
    content = frame.content
    if (
        frame.problem
        or is_too_intricate("hl7", content)
        or b"\0" in content[:6]
        or (content.startswith(b"MSH") and content.count(b"MSH") == 1)
    ):
        return [Item("hl7", content, "mllp", 0, frame.problem)]
    lines = (line.encode("latin-1") for line in io.StringIO(content.decode("latin-1"), newline=""))
    pieces = [Item("hl7", piece.raw, "mllp", 0, piece.problem) for piece in split_messages(lines, len(content))]
    return pieces or [Item("hl7", content, "mllp", 0, Problem("missing", "the frame has no message in it"))]


def _acks(service: Service, arrival: Arrival, failure: Problem | None) -> list[bytes]:
    entry, reading = arrival
    msh, problems = peek(entry.raw), [failure] if failure else reading.problems
    policy = service.intake.senders.get(reading.source).ack
    return [
        write_ack(msh, code, problems, wall_time(), service.site.is_test) for code in ack_codes(msh, problems, policy)
    ]
