"""Wardwire inside another Python program, with no server: feed it bytes, and get results."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo

from wardwire.adapters.fhir.writer import write_resource
from wardwire.adapters.files import split_bytes
from wardwire.adapters.outbound import Receipt
from wardwire.engine.charts import read_history
from wardwire.engine.clock import Clock, FeedClock
from wardwire.engine.config import Config
from wardwire.engine.connections import SiteError
from wardwire.engine.courier import Courier
from wardwire.engine.instructions import as_work
from wardwire.engine.intake import Intake, admit
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, journal
from wardwire.engine.worker import Worker
from wardwire.engine.worklist import Worklist, work_document
from wardwire.timeline.documents import fact_document
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import NEVER, from_datetime, to_datetime
from wardwire.timeline.results import shown_probability

__all__ = ["Engine", "Outcome", "Result"]

_DESTINATIONS = ("lis", "fhir")


@dataclass(frozen=True)
class Result:
    id: str  # a correction or withdrawal comes with the same one
    model: str
    patient: str
    decided_at: datetime
    probability: float | None  # from 0 to 1
    dilution: int | None  # for a laboratory order; 1 takes an earlier instruction back
    reason: str | None  # why it is not scored, or is withdrawn
    resource: dict[str, Any]  # a FHIR RiskAssessment or ServiceRequest
    payload: bytes  # what `serve` would have sent: that RiskAssessment, or an HL7 message for the LIS


@dataclass(frozen=True)
class Outcome:
    results: list[Result]
    problems: list[str]  # what was refused or held, each with its place


class _Handover:
    def send(self, payload: bytes, *, in_doubt: bool = False) -> Receipt:
        return Receipt("accepted", "handed to the caller")

    def close(self) -> None:
        pass


class _CallersClock(Clock):
    def __init__(self, now: Callable[[], datetime]) -> None:
        self._now = now

    def now(self) -> int:
        return from_datetime(self._now())


class Engine:
    """The same journal, guards and shadow mode as `wardwire serve`. Results are returned, and never sent."""

    def __init__(
        self,
        site: str | PathLike[str] | None = None,
        *,
        timezone: str = "UTC",
        clock: str | Callable[[], datetime] = "wall",
    ) -> None:
        """Without a site it is a test site in `timezone`, with the starter models, that is gone when it is closed.

        `clock` is "wall", "messages", or a function that gives the time with its zone.
        """
        if isinstance(clock, str) and clock not in ("wall", "messages"):
            raise ValueError('clock must be "wall", "messages" or a function')
        ticks = _CallersClock(clock) if callable(clock) else FeedClock() if clock == "messages" else Clock()
        with ExitStack() as stack:
            opening = closing(Site.open(Path(site))) if site else Site.temporary(Config(timezone=ZoneInfo(timezone)))
            self._site: Site = stack.enter_context(opening)
            if clock != "wall" and not self._site.is_test:
                raise SiteError("only a test site can run on another clock than the wall's")
            stack.enter_context(self._site.held(is_exclusive=False))
            self._intake, self._worker = Intake(self._site, ticks), Worker(self._site, ticks, _DESTINATIONS)
            self._clock, self._worklist = ticks, Worklist(self._site)
            self._handed: list[int] = []
            self._couriers = [
                Courier(self._site.database, it, _Handover(), ticks, self._handed.append) for it in _DESTINATIONS
            ]
            for close in (self._worker.close, *(courier.close for courier in self._couriers)):
                stack.callback(close)
            self._stack = stack.pop_all()
        self._lock = threading.Lock()

    def feed(self, data: bytes | str, *, source: str = "fhir") -> Outcome:
        """Take HL7 v2 messages, or FHIR JSON or NDJSON. They are on disk on return. Bad input does not raise."""
        with self._lock:
            items = split_bytes(
                data.encode() if isinstance(data, str) else data, self._site.config.limits.message_bytes
            )
            arrivals = [self._intake.receive(item, source) for item in items]
            with self._site.database.write() as connection:
                self._worker.hand_over(admit(connection, arrivals))
            results = self._collect()
            with self._site.database.read() as connection:
                held = journal.findings(connection, is_held=True, seqs=[entry.seq for entry, _ in arrivals])
        return Outcome(results, [str(problem) for problems in held.values() for problem in problems])

    def poll(self) -> list[Result]:
        """The results that have fallen due on schedule. Call it every minute or so."""
        with self._lock:
            return self._collect()

    def orders(self, specimen: str) -> list[dict[str, Any]]:
        """How to run each open order on a tube now, as GET /dilution gives it. In doubt, `dilution` is 1."""
        with self._lock:
            return [work_document(specimen, it) for it in self._worklist.work(specimen, self._clock.now())]

    def timeline(self, patient: str, as_of: datetime | None = None) -> list[dict[str, Any]]:
        """A patient's facts, as `wardwire timeline --json` prints them. Raises LookupError for an unknown patient."""
        view = read_history(self._site, patient).timeline(AsOf(from_datetime(as_of) if as_of else NEVER))
        return [fact_document(view.person.name, fact) for fact in view.facts]

    def _collect(self) -> list[Result]:
        self._worker.drain()
        for courier in self._couriers:
            while courier.step():
                pass
        with self._site.database.read() as connection:
            handed = decisions.of_letters(connection, sorted(self._handed))
        self._handed.clear()
        return [
            Result(
                id=it.id,
                model=it.model,
                patient=str(it.person.name),
                decided_at=to_datetime(it.decided_at),
                probability=shown_probability(it.result),
                dilution=as_work(it).factor if it.is_instruction else None,
                reason=getattr(it.result, "reason", None),
                resource=write_resource(it, self._site.letterhead),
                payload=payload,
            )
            for it, payload in handed
        ]

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
