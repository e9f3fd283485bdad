"""The running engine: one thread writes the journal, one works through it, and one delivers to each destination."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC

from apscheduler.schedulers.background import BackgroundScheduler

from wardwire.adapters.analyzers import Work
from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.outbound import Receipt, Transport
from wardwire.engine.clock import Clock
from wardwire.engine.config import SiteError, split_address
from wardwire.engine.courier import Courier
from wardwire.engine.faults import describe
from wardwire.engine.instructions import analyzer_destination
from wardwire.engine.intake import Arrival, Intake, admit
from wardwire.engine.monitoring import monitor
from wardwire.engine.site import Site
from wardwire.engine.store import journal
from wardwire.engine.store.database import get_setting, put_setting
from wardwire.engine.worker import Worker
from wardwire.engine.worklist import Worklist
from wardwire.timeline.instants import DAWN, DAY

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# A transaction costs as much for one message as for fifty, so those that nobody is waiting on are gathered.
_GATHER_SECONDS = 0.05


class NotStored(Exception):
    """The journal could not be written, so the sender must keep its copy."""


class _Loop(threading.Thread):
    """Repeats a step while it finds work, then sleeps until it is woken."""

    def __init__(self, name: str, step: Callable[[], bool]) -> None:
        super().__init__(name=name, daemon=True)
        self._step = step
        self._woken, self._hurried, self._stopping = threading.Event(), threading.Event(), threading.Event()

    def wake(self, *, at_once: bool = True) -> None:
        if at_once:
            self._hurried.set()
        self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()

    def run(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            self._hurried.clear()
            try:
                if not self._step() and not self._stopping.is_set():
                    self._woken.wait()
                    self._hurried.wait(_GATHER_SECONDS)
            except Exception as error:  # such as a full disk; the work is still in the database when it mends
                log.error("%s will try again: %s", self.name, describe(error))
                self._stopping.wait(1)


class Service:
    def __init__(self, site: Site, clock: Clock) -> None:
        if clock.follows_feed and not site.is_test:
            raise SiteError("only a test site can take its clock from the messages")
        self.site, self.clock = site, clock
        self._lock = hold_site(site)
        self.intake = Intake(site, clock)
        self.astm = {name: AstmTransport() for name, it in site.config.analyzers.items() if it.protocol == "astm"}
        self._couriers = {name: Courier(site.database, name, it, clock) for name, it in self._transports().items()}
        self.worklist = Worklist(site)
        with site.database.read() as connection:
            self._admitted = journal.last_seq(connection)
        self._loops = {name: _Loop(f"delivery to {name}", courier.step) for name, courier in self._couriers.items()}
        self.worker = Worker(site, clock, list(self._couriers), lambda destination: self._loops[destination].wake())
        self._loops["worker"] = _Loop("the worker", lambda: self.worker.step() and self.worker.is_behind)
        # The job holds no state: what is due is in the store, so a restart or a missed tick loses nothing.
        self._scheduler = BackgroundScheduler(timezone=UTC)
        self._scheduler.add_job(self._tick, "interval", seconds=_TICK_SECONDS, coalesce=True, misfire_grace_time=None)
        self._journal_thread = ThreadPoolExecutor(1, "journal")
        self._queue: list[tuple[Sequence[Arrival], asyncio.Future[None]]] = []
        self._committing: asyncio.Task[None] | None = None

    def _transports(self) -> dict[str, Transport]:
        config, found = self.site.config, dict[str, Transport]()
        if config.lis:
            found["lis"] = MllpClient(*split_address(config.lis.address))
        if config.fhir:
            found["fhir"] = FhirClient(config.fhir.url)
        for name, analyzer in config.analyzers.items():
            found[analyzer_destination(name)] = self.astm.get(name) or MllpClient(*split_address(analyzer.address))
        return found

    def __enter__(self) -> "Service":
        for loop in self._loops.values():
            loop.start()
        self._scheduler.add_job(self.worker.warm_up)
        self._scheduler.add_job(self.watch, "interval", minutes=1, coalesce=True, misfire_grace_time=None)
        self._scheduler.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Finish what is in hand. The rest is in the database for the next start."""
        self._scheduler.shutdown()
        self._journal_thread.shutdown()
        for loop in self._loops.values():
            loop.stop()
        for loop in self._loops.values():
            loop.join()
        for courier in self._couriers.values():
            courier.close()
        self._lock.close()

    @property
    def is_healthy(self) -> bool:
        return all(loop.is_alive() for loop in self._loops.values())

    def _tick(self) -> None:
        for loop in self._loops.values():
            loop.wake()

    def watch(self) -> None:
        """Monitor the models once a day, by the service's clock."""
        now = self.clock.now()
        try:
            with self.site.database.write() as connection:
                if now == DAWN or abs(now - int(get_setting(connection, "monitored_at") or DAWN)) < DAY:
                    return
                put_setting(connection, "monitored_at", str(now))
            for report in monitor(self.site, now):
                for alarm in report["alarms"]:
                    log.warning("model %s, bundle %s: %s", report["model"], report["bundle"], alarm)
        except Exception as error:  # the scheduler would log its text
            log.error("monitoring failed: %s", describe(error))

    async def work_for(self, specimen: str, analyzer: str, wait_seconds: float) -> list[Work]:
        """What to run on a tube, given all that has been acknowledged so far; undiluted if that takes too long."""
        admitted, deadline = self._admitted, time.monotonic() + wait_seconds
        while self.worker.done_through < admitted and time.monotonic() < deadline:
            self._loops["worker"].wake()
            await asyncio.sleep(0.002)
        is_settled = self.worker.done_through >= admitted
        return await asyncio.to_thread(self.worklist.work, specimen, self.clock.now(), analyzer, is_settled=is_settled)

    async def accept(self, arrivals: Sequence[Arrival]) -> None:
        """Return once they are synced to disk. All who wait while one commit runs share the next."""
        done = asyncio.get_running_loop().create_future()
        self._queue.append((arrivals, done))
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_queue())
        await done

    async def _commit_queue(self) -> None:
        while self._queue:
            group, self._queue = self._queue, []
            arrivals = [arrival for some, _ in group for arrival in some]
            failure = None
            try:
                await asyncio.get_running_loop().run_in_executor(self._journal_thread, self._commit, arrivals)
            except Exception as error:
                failure = describe(error)
                log.error("%d messages were refused, since they could not be stored: %s", len(arrivals), failure)
            for _, done in group:
                if not done.cancelled():
                    done.set_exception(NotStored(failure)) if failure else done.set_result(None)

    def _commit(self, arrivals: list[Arrival]) -> None:
        with self.site.database.write() as connection:
            new = admit(connection, arrivals)
        self._admitted = max([self._admitted, *(entry.seq for entry, _ in new)])
        self.worker.hand_over(new)
        self._loops["worker"].wake(at_once=self.worker.is_urgent(new))


class AstmTransport:
    """An ASTM analyzer connects to us, so work for it can go only while it is connected."""

    def __init__(self) -> None:
        self._send: Callable[[bytes], Receipt] = lambda payload: Receipt("failed", "the analyzer is not connected")

    def connect(self, send: Callable[[bytes], Receipt]) -> None:
        self._send = send

    def send(self, payload: bytes) -> Receipt:
        return self._send(payload)

    def close(self) -> None:
        pass


def hold_site(site: Site) -> sqlite3.Connection:
    """A lock that the system lets go of when the process dies, however it dies. Close it to let go sooner."""
    lock = sqlite3.connect(site.folder / "serve.lock", timeout=2, isolation_level=None, check_same_thread=False)
    try:
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError:
        lock.close()
        raise SiteError(f"`wardwire serve` is running on {site.folder}; two would send every result twice") from None
    return lock
