"""ICU stays with known treatment effects. NIV helps in hypercapnia and heart failure, and harms in pneumonia.

Clinicians lean the right way, which confounds the record. They also give NIV for a work of breathing that is never
charted and that leads to intubation, so NIV looks worse than it is however much is adjusted for.
"""

import math
from collections.abc import Iterator, Mapping
from random import Random
from typing import NamedTuple

from wardwire.simulator.events import Admission, Diagnosis, Discharge, Dose, Event, Patient, Results
from wardwire.timeline.facts import Coding
from wardwire.timeline.instants import MINUTE, Instant
from wardwire.timeline.systems import system_uri


class Unit(NamedTuple):
    niv_log_odds: float = -0.7
    severity: float = 1.0
    respiratory_rate_offset: float = 0  # of how it is counted


UNITS = {"development": Unit(), "external": Unit(-1.3, 1.1, 3)}


class _Cause(NamedTuple):
    share: float
    diagnosis: tuple[str, str]
    drug: str
    leaning: float  # towards NIV, in log odds
    effect: float  # of NIV against HFNC on intubation, in log odds
    changes: dict[str, float]  # at full severity


_CAUSES = (
    _Cause(
        0.27,
        ("J44.1", "COPD with exacerbation"),
        "albuterol",
        0.9,
        -1.8,
        {"arterial_pco2": 22, "arterial_ph": -0.12, "bicarbonate": 6},
    ),
    _Cause(
        0.2,
        ("I50.23", "Acute heart failure"),
        "furosemide",
        0.6,
        -1.2,
        {"systolic_bp": 25, "nt_probnp": 5000, "creatinine": 0.4},
    ),
    _Cause(0.33, ("J18.9", "Pneumonia"), "ceftriaxone", -0.2, 1.5, {"temperature": 1.5, "wbc": 8, "arterial_po2": -15}),
    _Cause(0.2, ("E11.10", "Diabetic ketoacidosis"), "insulin", 0, 0, {"glucose": 150, "bicarbonate": -6}),
)
# Mean, spread between patients, noise, change at full severity, decimals.
_VITALS = {
    "heart_rate": (88, 10, 5, 20, 0),
    "respiratory_rate": (19, 2.5, 2, 11, 0),
    "systolic_bp": (122, 14, 8, -4, 0),
    "diastolic_bp": (66, 8, 6, 0, 0),
    "spo2": (96, 1.2, 1, -6, 0),
    "temperature": (37, 0.3, 0.2, 0.1, 1),
}
_LABS = {
    "arterial_ph": (7.4, 0.025, 0.015, -0.02, 2),
    "arterial_pco2": (40, 4, 2, 0, 0),
    "arterial_po2": (88, 10, 6, -15, 0),
    "bicarbonate": (24, 2.5, 1, 0, 0),
    "lactate": (1.5, 0.35, 0.2, 1, 1),
    "wbc": (10, 2.5, 0.8, 1, 1),
    "platelets": (220, 55, 12, -15, 0),
    "creatinine": (1.1, 0.25, 0.06, 0.1, 2),
    "sodium": (138, 3, 1, 0, 0),
    "glucose": (135, 25, 15, 10, 0),
    "nt_probnp": (1200, 300, 100, 300, 0),
}


class IcuStay:
    def __init__(self, patient: Patient, rng: Random, unit: Unit = UNITS["development"]) -> None:
        self._patient, self._rng, self._unit = patient, rng, unit
        cause = self._cause = rng.choices(_CAUSES, [it.share for it in _CAUSES])[0]
        self._fails = rng.random() < (0.7 if cause.effect else 0.15)
        self._severity = max(rng.gauss(unit.severity, 0.2), 0.3) if self._fails else rng.uniform(0, 0.45)
        self._traits = {concept: rng.gauss(0, 1) for concept in (*_VITALS, *_LABS)}
        work_of_breathing = rng.gauss(0, 1)
        odds = -0.7 + 1.5 * (self._severity - 1) + 0.5 * work_of_breathing
        # Of intubation, if HFNC or NIV is given first.
        self.risks = tuple(_chance(odds + side * cause.effect / 2) for side in (-1, 1))
        self._gets_niv = rng.random() < _chance(unit.niv_log_odds + cause.leaning + 0.6 * work_of_breathing)
        self._support_hour = rng.uniform(9, 15)
        is_intubated = self._fails and rng.random() < self.risks[self._gets_niv]
        self._intubation_hour = self._support_hour + rng.uniform(2, 6) if is_intubated else math.inf
        self._last_hour = min(
            self._support_hour + rng.uniform(3, 7) if self._fails else rng.uniform(6, 14), self._intubation_hour
        )
        self._dies = rng.random() < (0.35 if is_intubated else 0.06)

    def _time(self, hour: float) -> Instant:
        return self._patient.admitted_at + round(hour * 60) * MINUTE

    def _distress(self, hour: float) -> float:
        """It builds up over some hours. Either therapy eases it for a while, even one that is going to fail."""
        return self._severity * (
            0.4 if self._fails and hour >= self._support_hour else min(0.3 + hour / (self._support_hour - 3), 1)
        )

    def events(self) -> Iterator[Event]:
        patient, rng = self._patient, self._rng
        yield Admission(patient, patient.admitted_at)
        if rng.random() < 0.8:
            yield Diagnosis(
                patient, self._time(0.2), Coding(system_uri("I10C"), *self._cause.diagnosis), patient.admitted_at
            )
        if rng.random() < 0.7:
            yield Dose(patient, self._time(1.5), self._cause.drug, 10)
        hour = rng.uniform(0.3, 1)
        while hour < self._last_hour:
            yield self._measure(_VITALS, hour, "V", 5)
            hour += rng.uniform(0.7, 2)
        yield from (self._measure(_LABS, at, "L", 40) for at in (1, rng.uniform(5, 9)) if at < self._last_hour)
        devices = {0.5: "Nasal cannula"}
        devices |= {self._support_hour: "NIV" if self._gets_niv else "HFNC"} if self._fails else {}
        devices |= {self._intubation_hour: "Invasive ventilation"} if self._intubation_hour < math.inf else {}
        for number, (at, device) in enumerate(devices.items()):
            yield Results(
                patient, self._time(at + 0.05), self._time(at), f"{patient.mrn}D{number}", {"oxygen_device": device}
            )
        yield Discharge(
            patient, self._time(self._last_hour + (30 if self._intubation_hour < math.inf else 0.2)), self._dies
        )

    def _measure(
        self, panel: Mapping[str, tuple[float, float, float, float, int]], hour: float, kind: str, minutes: int
    ) -> Results:
        values: dict[str, float | str] = {}
        for concept, (mean, spread, noise, change, decimals) in panel.items():
            value = mean + spread * self._traits[concept] + self._rng.gauss(0, noise)
            value += change * self._distress(hour) + self._cause.changes.get(concept, 0) * max(
                self._distress(hour), 0.6
            )
            value += self._unit.respiratory_rate_offset * (concept == "respiratory_rate")
            values[concept] = round(min(max(value, mean / 8), 100 if concept == "spo2" else math.inf), decimals)
        at = self._time(hour)
        return Results(self._patient, at + minutes * MINUTE, at, f"{self._patient.mrn}{kind}{round(hour * 60)}", values)


def _chance(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
