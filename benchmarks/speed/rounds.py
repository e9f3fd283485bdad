"""A ward round: each patient from the store to the outbox, beside PyPOTS's `predict` on ready arrays."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.speed.traffic import surgical_ward
from tests.builders import T0
from tests.ward import Ward
from wardwire.models.ileus import features, serving
from wardwire.timeline.instants import HOUR


def timed_round(ward: Ward, hours: float) -> float:
    ward.clock.time, started = T0 + round(hours * HOUR), time.perf_counter()
    ward.worker.drain()
    return time.perf_counter() - started


def ileus_round(sizes: tuple[int, ...] = (100, 1000)) -> dict:
    """The peer gets the paper's grid of 109 steps, and also one that ends with the longest of these stays."""
    figures = {}
    for patients in sizes:
        with tempfile.TemporaryDirectory() as scratch, closing(Ward(Path(scratch) / "site")) as ward:
            ward.ingest(*surgical_ward(patients, T0))
            ward.restart()
            timed_round(ward, 0.1)
            before, ours = len(ward.logged()), timed_round(ward, 4.1)
            scored = [arrays for _, arrays in ward.logged()[before:] if arrays]
            found = figures[patients] = {"scored": len(scored), "seconds": round(ours, 2)}
            longest = max(len(it["values"]) for it in scored)
            for steps in (features.STEPS_BEFORE + features.STEPS_AFTER + 1, longest):
                grid = np.full(
                    (len(scored), steps, len(features.SERIES_NAMES) + len(features.STATIC_NAMES)), np.nan, np.float32
                )
                for row, it in zip(grid, scored, strict=True):
                    row[: len(it["values"])] = np.hstack([it["values"], np.tile(it["static"], (len(it["values"]), 1))])
                np.savez(file := Path(scratch) / "grid.npz", test=grid)
                theirs = peers.run("pypots_grud", "predict", file, serving.HIDDEN, serving.MEMBERS)["seconds"]
                found[f"pypots_{steps}_steps"] = {"seconds": round(theirs, 2), "ratio": round(theirs / ours, 2)}
    return figures
