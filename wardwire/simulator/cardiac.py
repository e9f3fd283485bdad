"""Patients with serial troponins: most stay low, and an infarct rises for about a day and then decays."""

import math
from collections.abc import Iterator
from random import Random

from wardwire.simulator.events import Admission, Diagnosis, Discharge, Event, Order, Patient, Results
from wardwire.timeline.facts import Coding
from wardwire.timeline.instants import HOUR, MINUTE
from wardwire.timeline.systems import system_uri

_INFARCT = Coding(system_uri("I10C"), "I21.9", "Acute myocardial infarction")
_HIGHEST_REPORTED = 400.0


def cardiac_stay(patient: Patient, rng: Random) -> Iterator[Event]:
    has_infarct = rng.random() < (0.85 if patient.ward == "CICU" else 0.15)
    peak = rng.lognormvariate(math.log(45 if patient.ward == "CICU" else 6), 1.0) if has_infarct else 0
    baseline = rng.lognormvariate(math.log(0.03), 0.8)
    hours_to_peak, half_life = rng.uniform(12, 24), rng.uniform(14, 36)
    onset = patient.admitted_at - round(rng.uniform(1, 8) * HOUR)

    def troponin(at: int) -> float:
        hours = (at - onset) / HOUR
        rise = min(hours / hours_to_peak, 1)
        level: float = peak * rise**2 * (3 - 2 * rise) * 0.5 ** (max(hours - hours_to_peak, 0) / half_life)
        return round((baseline + level) * rng.lognormvariate(0, 0.08), 2)

    yield Admission(patient, patient.admitted_at)
    if has_infarct and rng.random() < 0.7:  # the rest are coded only after the stay
        yield Diagnosis(patient, patient.admitted_at + rng.randint(30, 240) * MINUTE, _INFARCT, patient.admitted_at)
    at = patient.admitted_at + 10 * MINUTE
    for sample in range(rng.randint(4, 8) if has_infarct else rng.randint(2, 3)):
        number, drawn_at = f"{patient.mrn}T{sample}", at + rng.randint(3, 12) * MINUTE
        value = troponin(drawn_at)
        yield Order(patient, at, "troponin_i", number)
        turnaround = rng.randint(35, 55) + 12 * (value >= 40) + 50 * (value >= 200)
        reported: dict[str, float | str] = {"troponin_i": min(value, _HIGHEST_REPORTED)}
        yield Results(patient, at + turnaround * MINUTE, drawn_at, number, reported, value > _HIGHEST_REPORTED)
        at += rng.choice((3, 6, 6, 8, 12)) * HOUR + rng.randint(-30, 30) * MINUTE
    yield Discharge(patient, at)
