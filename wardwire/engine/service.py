"""The running engine: one thread writes the journal, one works through it, and one delivers to each destination."""

import asyncio
import logging
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC

from apscheduler.schedulers.background import BackgroundScheduler

from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.outbound import Transport
from wardwire.engine.clock import Clock
from wardwire.engine.config import SiteError, split_address
from wardwire.engine.courier import Courier
from wardwire.engine.faults import describe
from wardwire.engine.intake import Arrival, Intake, record
from wardwire.engine.site import Site
from wardwire.engine.store import journal
from wardwire.engine.worker import Worker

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
        self._couriers = {name: Courier(site.database, name, it, clock) for name, it in _transports(site).items()}
        self._loops = {name: _Loop(f"delivery to {name}", courier.step) for name, courier in self._couriers.items()}
        self.worker = Worker(site, clock, lambda destination: self._loops[destination].wake())
        self._loops["worker"] = _Loop("the worker", lambda: self.worker.step() and self.worker.is_behind)
        # The job holds no state: what is due is in the store, so a restart or a missed tick loses nothing.
        self._scheduler = BackgroundScheduler(timezone=UTC)
        self._scheduler.add_job(self._tick, "interval", seconds=_TICK_SECONDS, coalesce=True, misfire_grace_time=None)
        self._journal_thread = ThreadPoolExecutor(1, "journal")
        self._queue: list[tuple[Sequence[Arrival], asyncio.Future[None]]] = []
        self._committing: asyncio.Task[None] | None = None

    def __enter__(self) -> "Service":
        for loop in self._loops.values():
            loop.start()
        self._scheduler.add_job(self.worker.warm_up)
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
            new = record(connection, arrivals)
            journal.enqueue(connection, (entry for entry, _ in new))
        self.worker.hand_over(new)
        self._loops["worker"].wake(at_once=self.worker.is_urgent(new))


def _transports(site: Site) -> dict[str, Transport]:
    config, found = site.config, dict[str, Transport]()
    if config.lis:
        found["lis"] = MllpClient(*split_address(config.lis.address))
    if config.fhir:
        found["fhir"] = FhirClient(config.fhir.url)
    return found


def hold_site(site: Site) -> sqlite3.Connection:
    """A lock that the system lets go of when the process dies, however it dies. Close it to let go sooner."""
    lock = sqlite3.connect(site.folder / "serve.lock", timeout=2, isolation_level=None, check_same_thread=False)
    try:
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError:
        lock.close()
        raise SiteError(f"`wardwire serve` is running on {site.folder}; two would send every result twice") from None
    return lock
