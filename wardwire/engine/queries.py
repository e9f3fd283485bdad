"""Giving analyzers their work: IHE LAW queries over MLLP, and ASTM connections."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import partial
from typing import Any

from sqlalchemy.exc import OperationalError

from wardwire.adapters.analyzers import Work
from wardwire.adapters.astm import records as astm
from wardwire.adapters.astm.link import Link, Timers
from wardwire.adapters.files import Item
from wardwire.adapters.gate import Gate
from wardwire.adapters.hl7v2 import writer as hl7
from wardwire.adapters.hl7v2.header import decode
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.outbound import Receipt
from wardwire.engine.clock import wall_time
from wardwire.engine.connections import split_address
from wardwire.engine.faults import describe
from wardwire.engine.instructions import analyzer_destination
from wardwire.engine.intake import Arrival
from wardwire.engine.service import NotStored, Service
from wardwire.engine.store import outbox
from wardwire.timeline.reading import Problem

log = logging.getLogger(__name__)

_CUT_SHORT = Problem("structure", "the session ended before the message's L record")
_SEND_SECONDS = 120


class Queries:
    """A query is answered even if it cannot be journaled, since reading the orders needs no space on the disk."""

    def __init__(self, service: Service, timers: Timers = Timers()) -> None:  # noqa: B008 (frozen)
        self._service, self._site, self._timers = service, service.site, timers
        self._answering: set[asyncio.Task[None]] = set()

    def law_analyzer(self, arrival: Arrival) -> str | None:
        """The name of the analyzer, if this is a query from one that we serve."""
        name = arrival.reading.source.partition("@")[0]
        analyzer = self._site.config.analyzers.get(name)
        return name if analyzer and analyzer.protocol == "law" and arrival.reading.message_type == "QBP^Q11" else None

    def answer_law(self, name: str, arrival: Arrival) -> bytes:
        """The RSP to send back. The work follows over a connection of our own."""
        entry, reading = arrival
        is_accepted = bool(reading.queries) and not reading.refused
        for specimen in reading.queries if is_accepted else ():
            self._in_background(self._send_law_work(name, specimen))
        return hl7.write_query_response(
            decode(entry.raw, self._service.intake.senders), self._stamp(), is_accepted=is_accepted
        )

    async def _send_law_work(self, name: str, specimen: str) -> None:
        analyzer, work = self._site.config.analyzers[name], await self._work(name, specimen)
        payload = hl7.write_work(specimen, work, name, analyzer, self._stamp())
        with closing(MllpClient(*split_address(analyzer.address))) as client:
            for pause in (0, 0.5, 2):
                await asyncio.sleep(pause)
                if (receipt := await asyncio.to_thread(client.send, payload)).outcome != "failed":
                    break
        await asyncio.to_thread(self._record, name, work, payload, receipt)

    async def listen_astm(self, name: str, listener: socket.socket, gate: Gate) -> asyncio.Server:
        loop, transport = asyncio.get_running_loop(), self._service.astm[name]

        async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if not gate.enter(writer.transport):
                writer.transport.abort()
                return

            async def store(raw: bytes, is_whole: bool) -> bool:
                arrival = self._service.intake.receive(
                    Item("astm", raw, "astm", 0, None if is_whole else _CUT_SHORT), name
                )
                try:
                    await self._service.accept([arrival])
                except NotStored:
                    if arrival.reading.charts:
                        return False
                for specimen in arrival.reading.queries:
                    self._in_background(self._send_astm_work(name, specimen, link))
                return True

            async def send(payload: bytes) -> bool:
                return await link.send(payload)

            link = Link(reader, writer, store, self._site.config.limits.message_bytes, self._timers)
            transport.connect(partial(_from_thread, send, loop))
            try:
                with suppress(asyncio.CancelledError):  # the service is stopping
                    await link.run()
            finally:
                gate.leave()

        return await asyncio.start_server(converse, sock=listener)

    async def _send_astm_work(self, name: str, specimen: str, link: Link) -> None:
        senders, work = self._service.intake.senders, await self._work(name, specimen)
        zone, analyzer = senders.zone(senders.get(name)), self._site.config.analyzers[name]
        payload = astm.write_work(specimen, work, analyzer, wall_time(), zone, is_test=self._site.is_test)
        receipt = Receipt("accepted") if await link.send(payload) else Receipt("failed", "not acknowledged")
        await asyncio.to_thread(self._record, name, work, payload, receipt)

    async def _work(self, name: str, specimen: str) -> list[Work]:
        return await self._service.work_for(specimen, name, self._site.config.analyzers[name].wait_seconds)

    def _record(self, name: str, work: list[Work], payload: bytes, receipt: Receipt) -> None:
        if receipt.outcome != "accepted":
            log.warning("work for analyzer %s %s: %s", name, receipt.outcome, receipt.detail)
        with suppress(OperationalError), self._site.database.write() as connection:
            outbox.note_answer(
                connection, analyzer_destination(name), [it.decision for it in work if it.decision], payload, receipt
            )

    def _stamp(self) -> hl7.Stamp:
        return hl7.Stamp(secrets.token_hex(10), wall_time(), self._site.is_test)

    def _in_background(self, answer: Coroutine[Any, Any, None]) -> None:
        def finished(done: asyncio.Task[None]) -> None:
            self._answering.discard(done)
            if not done.cancelled() and (error := done.exception()):
                log.error("answering an analyzer failed: %s", describe(error))

        self._answering.add(started := asyncio.create_task(answer))
        started.add_done_callback(finished)


def _from_thread(send: Any, loop: asyncio.AbstractEventLoop, payload: bytes) -> Receipt:
    if not loop.is_closed():
        sending = asyncio.run_coroutine_threadsafe(send(payload), loop)
        with suppress(CancelledError, TimeoutError):
            if sending.result(_SEND_SECONDS):
                return Receipt("accepted")
        sending.cancel()
    return Receipt("failed", "not acknowledged")
