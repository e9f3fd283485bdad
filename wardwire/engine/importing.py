"""Importing history. It is journaled and filed in one transaction, and no model runs, so nothing is sent."""

import time
from collections.abc import Iterable, Iterator

from wardwire.adapters.files import Item
from wardwire.engine.filing import Filed, Filer
from wardwire.engine.intake import Arrival, Intake, record
from wardwire.engine.reader import OnProblem, Summary
from wardwire.engine.review import opens_episode
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, journal

_FEWEST_ITEMS, _MOST_ITEMS, _MOST_BYTES = 24, 2000, 8 * 1024 * 1024
_LIVE_SECONDS = 60


class _Pace:
    """Live messages wait while a batch is written. Once one has been seen, batches are small, with rests between."""

    def __init__(self) -> None:
        self.items, self._last_seq, self._live_until = _FEWEST_ITEMS, -1, 0.0

    def batches(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        batch: list[Item] = []
        size = 0
        for item in items:
            batch.append(item)
            size += len(item.raw)
            if len(batch) >= self.items or size >= _MOST_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def rest(self, seq_before: int, seq_after: int, seconds_held: float) -> None:
        if 0 <= self._last_seq < seq_before:
            self._live_until = time.monotonic() + _LIVE_SECONDS
        self._last_seq, is_live = seq_after, time.monotonic() < self._live_until
        self.items = _FEWEST_ITEMS if is_live else min(2 * self.items, _MOST_ITEMS)
        if is_live:
            time.sleep(3 * seconds_held)


def ingest(site: Site, items: Iterable[Item], source: str, on_problem: OnProblem) -> Summary:
    """What is already in the journal is passed over, so running it again after an interruption resumes it."""
    intake, summary, pace = Intake(site), Summary(), _Pace()
    filer, mapper = Filer(site.config.limits.future_minutes), site.settle_maps()
    scheduled = [model for model in site.models.values() if model.is_scheduled]
    for batch in pace.batches(items):
        arrivals = [intake.receive(item, source) for item in batch]
        with site.database.write() as connection:
            before, started = journal.last_seq(connection), time.monotonic()
            patients = site.patients(connection)
            new = record(connection, [arrival for arrival in arrivals if arrival.entry.raw])
            filed = filer.file(connection, patients, mapper, new)
            # A patient who is still in a cohort is taken up by the schedule when the service next runs.
            for model in scheduled:
                kinds = {kind for kind, _ in model.triggers}
                for fact in (fact for it in filed for fact in it.facts if fact.kind in kinds):
                    if opens_episode(model, fact, mapper):
                        decisions.schedule_by(connection, patients.ids[fact.alias], model.name, fact.known_at)
            held = journal.findings(connection, is_held=True, seqs=[it.entry.seq for it in arrivals])
        pace.rest(before, max(before, *(entry.seq for entry, _ in arrivals)), time.monotonic() - started)
        _summarize(summary, arrivals, new, filed, before)
        for item, (entry, reading) in zip(batch, arrivals, strict=True):
            problems = reading.problems if reading.refused else held.get(entry.seq, [])
            summary.refused += bool(problems)
            for problem in problems:
                on_problem(item, problem)
    return summary


def _summarize(summary: Summary, arrivals: list[Arrival], new: list[Arrival], filed: list[Filed], before: int) -> None:
    seqs = [entry.seq for entry, _ in arrivals if entry.raw]
    summary.read += len(seqs)
    summary.resent += len(seqs) - len({seq for seq in seqs if seq > before})
    for (_, reading), added in zip(new, filed, strict=True):
        summary.facts.update(added.new_kinds)
        summary.add(reading)
