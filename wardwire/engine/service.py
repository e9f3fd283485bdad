"""The running engine: one thread writes the journal, one works through it, and one serves each other system."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

from sqlalchemy.exc import DBAPIError

from wardwire.adapters.analyzers import Work
from wardwire.adapters.files import Item
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.outbound import Receipt, Transport
from wardwire.engine import retention, routes
from wardwire.engine.clock import Clock, wall_time
from wardwire.engine.connections import SiteError, mllp_client, split_address
from wardwire.engine.courier import Courier
from wardwire.engine.faults import describe
from wardwire.engine.instructions import analyzer_destination
from wardwire.engine.intake import Arrival, Intake, admit
from wardwire.engine.monitoring import monitor
from wardwire.engine.polling import Historian, Poller
from wardwire.engine.site import Site
from wardwire.engine.store import journal, outbox
from wardwire.engine.store.statements import get_setting, put_setting
from wardwire.engine.worker import Worker
from wardwire.engine.worklist import Worklist
from wardwire.timeline.instants import DAWN, DAY

log = logging.getLogger(__name__)

# Work that another node has left is found only by looking.
_TICK_SECONDS, _SHARED_TICK_SECONDS = 0.5, 0.05
# A transaction costs as much for one message as for fifty, so those that nobody is waiting on are gathered.
_GATHER_SECONDS = 0.05
_DRAIN_SECONDS = 15
OnStored: TypeAlias = Callable[["NotStored | None"], object]


class NotStored(Exception):
    """The journal could not be written, or the backlog is full, so the sender must keep its copy."""


class _Loop(threading.Thread):
    """Repeats a step while it finds work, then sleeps. What is due is in the store, so a missed tick loses nothing."""

    def __init__(self, name: str, step: Callable[[], bool], tick_seconds: float) -> None:
        super().__init__(name=name, daemon=True)
        self._step, self._tick_seconds = step, tick_seconds
        self._woken, self._hurried, self._stopping = threading.Event(), threading.Event(), threading.Event()
        self.fault = ""

    def wake(self, *, at_once: bool = True) -> None:
        if at_once:
            self._hurried.set()
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self._hurried.set()
        self._woken.set()

    def run(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            self._hurried.clear()
            try:
                has_more, self.fault = self._step(), ""
                if not has_more and not self._stopping.is_set() and self._woken.wait(self._tick_seconds):
                    self._hurried.wait(_GATHER_SECONDS)
            except Exception as error:  # such as a full disk; the work is still in the database when it mends
                if self.fault != (fault := describe(error)):
                    log.error("%s will try again: %s", self.name, fault)
                self.fault = fault
                self._stopping.wait(0.5)


class Service:
    def __init__(self, site: Site, clock: Clock) -> None:
        if clock.follows_feed and not site.is_test:
            raise SiteError("only a test site can take its clock from the messages")
        self.site, self.clock, self.intake, self.worklist = site, clock, Intake(site, clock), Worklist(site)
        self.astm = {name: AstmTransport() for name, it in site.config.analyzers.items() if it.protocol == "astm"}
        self._queue: SimpleQueue[tuple[Sequence[Arrival], OnStored] | None] = SimpleQueue()
        self._journal_thread, self._refusal = threading.Thread(target=self._journal, name="journal", daemon=True), ""
        with site.database.read() as connection:
            self._admitted = journal.last_seq(connection)
        with ExitStack() as stack:
            stack.enter_context(site.held(is_exclusive=False))
            self._loops = self._make_loops(stack)
            self._stack = stack.pop_all()

    def _make_loops(self, stack: ExitStack) -> dict[str, _Loop]:
        site, loops, destinations = self.site, {}, self._transports()
        tick = _SHARED_TICK_SECONDS if site.database.is_shared else _TICK_SECONDS
        for name, transport in destinations.items():
            is_local = isinstance(transport, AstmTransport)
            stack.callback(
                (courier := Courier(site.database, name, transport, self.clock, is_shared=not is_local)).close
            )
            loops[name] = _Loop(f"delivery to {name}", courier.step, tick)
        self.worker = Worker(site, self.clock, list(destinations), lambda destination: self._loops[destination].wake())
        stack.callback(self.worker.close)
        loops[" worker"] = _Loop("the worker", lambda: self.worker.step() and self.worker.is_behind, tick)
        loops[" watch"] = _Loop("the daily watch", self.watch, 60)
        self._pollers = {
            name: Poller(site, name, self._accept_polled) for name, it in site.config.servers.items() if it.poll_seconds
        }
        historians = {name: Historian(site, name) for name, it in site.config.servers.items() if it.fetch_history}
        for job, readers in (("polling of", self._pollers), ("histories from", historians)):
            for name, reader in readers.items():
                stack.callback(reader.close)
                loops[f"{job} {name}"] = _Loop(f"{job} {name}", reader.step, _TICK_SECONDS / 2)
        return loops

    def _transports(self) -> dict[str, Transport]:
        config = self.site.config
        found = {name: routes.transport(self.site, route) for name, route in config.routes.items()}
        if config.lis:
            found["lis"] = mllp_client(config.lis, self.site.folder)
        for name, analyzer in config.analyzers.items():
            found[analyzer_destination(name)] = self.astm.get(name) or MllpClient(*split_address(analyzer.address))
        return found

    def __enter__(self) -> "Service":
        for thread in (self._journal_thread, *self._loops.values()):
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Work off the backlog and send what can be sent, for a while. The rest waits in the database."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        for name in (name for name in self._loops if " " in name[1:]):
            self._loops[name].stop()
        with suppress(DBAPIError):
            while self._has_work() and time.monotonic() < deadline:
                self._loops[" worker"].wake()
                time.sleep(0.02)
        for loop in self._loops.values():
            loop.stop()
        for loop in self._loops.values():
            loop.join(max(deadline + 10 - time.monotonic(), 0))
        self._queue.put(None)
        self._journal_thread.join(10)
        self._stack.close()

    def _has_work(self) -> bool:
        with self.site.database.read() as connection:
            return journal.filed_through(connection) < self._admitted or outbox.is_moving(connection, self._loops)

    @property
    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in (self._journal_thread, *self._loops.values()))

    def why_not_ready(self) -> str:
        """A balancer sends nothing to a node that is not ready, so after a refusal this tries a write of its own."""
        try:
            with self.site.database.write() if self._refusal else self.site.database.read() as connection:
                if self._refusal:
                    put_setting(connection, "probed_at", str(wall_time()))
                is_full = journal.backlog_size(connection) >= self.site.config.limits.backlog
        except DBAPIError as error:
            return describe(error)
        self._refusal = ""
        return (
            "the backlog is full" if is_full else self._loops[" worker"].fault if self.is_alive else "a thread has died"
        )

    def watch(self) -> bool:
        """Once a day, by the service's clock: monitor the models, and prune what is past keeping."""
        now = self.clock.now()
        with self.site.database.write() as connection:
            if now == DAWN or abs(now - int(get_setting(connection, "monitored_at") or DAWN)) < DAY:
                return False
            put_setting(connection, "monitored_at", str(now))
        for report in monitor(self.site, now):
            for alarm in report["alarms"]:
                log.warning("model %s, bundle %s: %s", report["model"], report["bundle"], alarm)
        retention.prune(self.site, now)
        return False

    def poll_soon(self, source: str) -> bool:
        """Says whether that server is polled."""
        if poller := self._pollers.get(source):
            poller.hurry()
            self._loops[f"polling of {source}"].wake()
        return poller is not None

    async def work_for(self, specimen: str, analyzer: str, wait_seconds: float) -> list[Work]:
        """What to run on a tube, given all that has been acknowledged so far; undiluted if that takes too long."""
        admitted, deadline = self._admitted, time.monotonic() + wait_seconds
        if self.site.database.is_shared:
            admitted = await asyncio.to_thread(self._last_enqueued)
        while self.worker.done_through < admitted and time.monotonic() < deadline:
            self._loops[" worker"].wake()
            await asyncio.sleep(0.002)
        is_settled = self.worker.done_through >= admitted
        return await asyncio.to_thread(self.worklist.work, specimen, self.clock.now(), analyzer, is_settled=is_settled)

    def _last_enqueued(self) -> int:
        with self.site.database.read() as connection:
            return journal.last_enqueued(connection)

    def submit(self, arrivals: Sequence[Arrival], on_stored: OnStored) -> None:
        """Call back, from another thread, once they are synced to disk. All who wait on one commit share the next."""
        self._queue.put((arrivals, on_stored))

    def _stored(self, arrivals: Sequence[Arrival]) -> Future[None]:
        (done := Future[None]()).set_running_or_notify_cancel()
        self.submit(arrivals, lambda failure: done.set_exception(failure) if failure else done.set_result(None))
        return done

    async def accept(self, arrivals: Sequence[Arrival]) -> None:
        await asyncio.wrap_future(self._stored(arrivals))

    def _accept_polled(self, items: Sequence[Item], source: str) -> None:
        self._stored(list(map(partial(self.intake.receive, source=source), items))).result()

    def _journal(self) -> None:
        for first in iter(self._queue.get, None):
            waiting = [first, *(self._queue.get() for _ in range(self._queue.qsize()))]
            group, failure = [it for it in waiting if it], None
            try:
                self._commit([arrival for arrivals, _ in group for arrival in arrivals])
                self._refusal = ""
            except Exception as error:
                failure = error if isinstance(error, NotStored) else NotStored(describe(error))
                if self._refusal != str(failure):
                    log.error("messages are being refused: %s", failure)
                self._refusal = str(failure)
            for _, on_stored in group:
                with suppress(RuntimeError):  # its event loop has ended
                    on_stored(failure)
            if len(group) < len(waiting):
                return

    def _commit(self, arrivals: list[Arrival]) -> None:
        limit = self.site.config.limits.backlog
        with self.site.database.write() as connection:
            if self._admitted - self.worker.done_through >= limit and journal.backlog_size(connection) >= limit:
                raise NotStored("the backlog is full")
            new = admit(connection, arrivals)
        if new:
            self._admitted = new[-1].entry.seq
            self.worker.hand_over(new)
            self._loops[" worker"].wake(at_once=self.worker.is_urgent(new))


class AstmTransport:
    """An ASTM analyzer connects to us, so work for it can go only while it is connected."""

    def __init__(self) -> None:
        self._send: Callable[[bytes], Receipt] = lambda payload: Receipt("failed", "the analyzer is not connected")

    def connect(self, send: Callable[[bytes], Receipt]) -> None:
        self._send = send

    def send(self, payload: bytes, *, in_doubt: bool = False) -> Receipt:
        return self._send(payload)

    def close(self) -> None:
        pass
