"""The serial troponins of the PhysioNet/CinC Challenge 2019 data, as the orders and results that a lab would send.

Credit: Reyna et al., PhysioNet 2019, doi:10.13026/v64v-d857, CC BY 4.0.
The data has one row an hour. We place each order on its row's hour, and its result 45 minutes later.
"""

import csv
import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wardwire.simulator import hl7
from wardwire.simulator.dialects import DIALECTS
from wardwire.simulator.events import Order, Patient, Results
from wardwire.simulator.hospital import START
from wardwire.timeline.instants import HOUR, MINUTE

OVER_RANGE = 40


class Sample(NamedTuple):
    patient: str
    hour: int
    value: float
    prior: float | None

    @property
    def number(self) -> str:
        return f"{self.patient}H{self.hour}"


def data_folder(name: str) -> Path:
    return Path(os.environ.get("WARDWIRE_TEST_DATA", "../shared")) / "data" / name


def read_samples(path: Path) -> list[Sample]:
    samples, last = [], {}
    with gzip.open(path, "rt", newline="") as file:
        rows = csv.reader(file)
        header = next(rows)
        patient, hour, troponin = (header.index(name) for name in ("patient", "ICULOS", "TroponinI"))
        for row in rows:
            if row[troponin]:
                samples.append(Sample(row[patient], int(row[hour]), float(row[troponin]), last.get(row[patient])))
                last[row[patient]] = samples[-1].value
    return samples


def messages(samples: list[Sample]) -> Iterator[bytes]:
    """In time order, with a new patient admitted every hour."""
    events, admissions = [], {}
    for sample in samples:
        admitted_at = admissions.setdefault(sample.patient, START + len(admissions) * HOUR)
        patient, at = Patient(sample.patient, "", "female", "", admitted_at), admitted_at + sample.hour * HOUR
        events.append(Order(patient, at, "troponin_i", sample.number))
        events.append(Results(patient, at + 45 * MINUTE, at, sample.number, {"troponin_i": sample.value}))
    for number, event in enumerate(sorted(events, key=lambda event: event.at)):
        yield hl7.write(event, DIALECTS["standard"], str(number), is_test=True)
