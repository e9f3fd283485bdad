"""What a message costs, from its arrival to its scores, as the store and one patient's record grow."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from benchmarks.speed.traffic import Traffic
from tests.builders import T0
from tests.ward import Ward
from wardwire.timeline.instants import DAY, HOUR

_CARDIAC, _FEW = 5, 25


def _microseconds(ward: Ward, make: Callable[[], list[bytes]]) -> int:
    def one_turn(feed: list[bytes]) -> float:
        started = time.perf_counter()
        for at in range(0, len(feed), 16):
            ward.accept(0, *feed[at : at + 16])
        ward.worker.drain()
        return (time.perf_counter() - started) / len(feed)

    return round(1e6 * statistics.median(one_turn(make()) for _ in range(7)))


def _backfill(ward: Ward, traffic: Traffic, messages: int, patient: int | None = None) -> None:
    """Results from between one month and ten years ago."""

    def old(number: int) -> bytes:
        traffic.now = T0 - 30 * DAY - (messages - number) * (87_600 * HOUR // messages)
        return traffic.result(patient)

    ward.ingest(*map(old, range(messages)))
    traffic.now = T0


def growth() -> dict:
    figures = {}
    for name, messages in (("history_of_20000", 20_000), ("history_of_200000", 200_000)):
        with tempfile.TemporaryDirectory() as scratch, closing(Ward(Path(scratch) / "site")) as ward:
            _backfill(ward, traffic := Traffic(), messages)
            ward.feed(0, *traffic.admissions(), deliver=False)
            figures[name] = _microseconds(ward, lambda traffic=traffic: traffic.mixed(1000))
    with tempfile.TemporaryDirectory() as scratch, closing(Ward(Path(scratch) / "site")) as ward:
        _backfill(ward, traffic := Traffic(), 12_500, _CARDIAC)
        _backfill(ward, traffic, 12, _FEW)
        for name, who in (("patient_of_100_facts", _FEW), ("patient_of_100000_facts", _CARDIAC)):
            figures[name] = _microseconds(
                ward,
                lambda who=who: [traffic.troponin(who), traffic.order(who), *(traffic.result(who) for _ in range(14))],
            )
    usual, tenfold, few, many = figures.values()
    return {"microseconds": figures, "history_ratio": round(tenfold / usual, 2), "patient_ratio": round(many / few, 2)}
