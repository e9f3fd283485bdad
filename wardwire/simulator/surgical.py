"""Patients who have a colorectal resection.

Age, sex, an open or long operation and opioid need set the chance of ileus. The gut then slows for a day or three
before the diagnosis, which shows faintly in vitals, labs and nursing. Some who never get ileus have such a spell too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from wardwire.simulator.events import Admission, Booking, Diagnosis, Discharge, Dose, Event, Patient, Results, Surgery
from wardwire.timeline.facts import Coding
from wardwire.timeline.instants import DAY, MINUTE, Instant, to_datetime
from wardwire.timeline.systems import system_uri

_ILEUS = Coding(system_uri("I10C"), "K56.7", "Ileus")
# ICD-10-PCS without its approach, with a share of the cases, and an addition to the log odds.
_RESECTIONS = {
    ("0DTF", "right colectomy"): (26, 0.2),
    ("0DTL", "transverse colectomy"): (4, 0.0),
    ("0DTG", "left colectomy"): (10, 0.0),
    ("0DTN", "sigmoid colectomy"): (24, -0.3),
    ("0DBE", "partial colectomy"): (16, 0.0),
    ("0DTE", "total colectomy"): (10, 0.6),
    ("0DTP", "resection of rectum"): (10, 0.4),
}
# Mean, spread between patients, noise, change just after surgery, change at the onset of ileus, decimals.
_VITALS = {
    "heart_rate": (76, 9, 6, 8, 13, 0),
    "systolic_bp": (126, 12, 9, -8, -4, 0),
    "diastolic_bp": (73, 7, 6, -5, 0, 0),
    "respiratory_rate": (16, 1.3, 1.5, 1, 1.5, 0),
    "temperature": (36.8, 0.2, 0.25, 0.4, 0.2, 1),
    "spo2": (97, 0.9, 1, -1, -0.8, 0),
    "pain_score": (2, 1.2, 1.2, 3, 2, 0),
}
_LABS = {
    "wbc": (7.5, 1.5, 0.9, 4, 1.5, 1),
    "hemoglobin": (12.6, 1.3, 0.4, -1.6, 0.2, 1),
    "platelets": (260, 50, 18, -35, 20, 0),
    "sodium": (139, 1.8, 1.3, -1, -2.5, 0),
    "potassium": (4.2, 0.25, 0.2, 0.1, -0.45, 1),
    "chloride": (103, 2, 1.4, 0, -3.5, 0),
    "bicarbonate": (25, 1.6, 1.2, -1, 2, 0),
    "bun": (16, 3, 1.6, 0, 6, 0),
    "creatinine": (0.95, 0.15, 0.06, 0.05, 0.15, 2),
    "glucose": (108, 13, 12, 25, 6, 0),
    "magnesium": (2.0, 0.14, 0.1, -0.2, -0.1, 1),
    "albumin": (3.9, 0.3, 0.12, -0.6, -0.3, 1),
    "crp": (14, 4, 4, 90, 40, 0),
}
_CEILINGS = {"spo2": 100, "pain_score": 10}


# With its share of the cases, and an addition to the log odds.
_INDICATIONS = {
    ("C18.9", "Colon cancer"): (45, 0.0),
    ("K57.32", "Diverticulitis"): (25, -0.3),
    ("K50.90", "Crohn's disease"): (20, 0.5),
    ("D12.6", "Polyp of colon"): (10, -0.3),
}


@dataclass(frozen=True)
class SiteSystem:
    """A hospital on one EHR."""

    surgeries: int = 0
    log_odds: float = -2.55
    median_hours: float = 3.4
    dialect: str = "standard"
    lab_share: float = 1  # of the usual postoperative labs


# The paper's sizes, lengths of surgery, and shares with ileus: 7.6%, 19.1%, 20.1% and 23.3%.
SITE_SYSTEMS = {
    "a-centricity": SiteSystem(3598, -3.40, 3.1, "centricity", 0.25),
    "a-epic": SiteSystem(2493, -2.46, 4.0, "epic", 0.25),
    "b-epic": SiteSystem(932, -2.21, 3.3, "epic", 0.35),
    "c-epic": SiteSystem(326, -2.15, 3.9, "epic", 0.2),
}
USUAL = SiteSystem()


def surgical_stay(patient: Patient, rng: Random, site: SiteSystem = USUAL) -> Iterator[Event]:
    return _Stay(patient, rng, site).events()


class _Stay:
    def __init__(self, patient: Patient, rng: Random, site: SiteSystem) -> None:
        self._patient, self._rng, self._site = patient, rng, site
        indication, (_, indication_odds) = rng.choices(
            list(_INDICATIONS.items()), [it[0] for it in _INDICATIONS.values()]
        )[0]
        self._indication = Coding(system_uri("I10C"), *indication)
        (stem, name), (_, resection_odds) = rng.choices(
            list(_RESECTIONS.items()), [it[0] for it in _RESECTIONS.values()]
        )[0]
        is_open = rng.random() < 0.45
        self._code = Coding(
            system_uri("I10P"), f"{stem}{'0' if is_open else '4'}ZZ", f"{'Open' if is_open else 'Laparoscopic'} {name}"
        )
        hours = min(rng.lognormvariate(math.log(site.median_hours), 0.45), 11)
        self._started_at = patient.admitted_at + rng.randint(120, 300) * MINUTE
        self._ended_at = self._started_at + round(hours * 60) * MINUTE
        self._opioid_need = rng.gauss(0, 1)
        self._traits = {concept: rng.gauss(0, 1) for concept in (*_VITALS, *_LABS)}
        self._dressing = rng.choice(
            ("Gauze", "Gauze", "Negative pressure") if is_open else ("Skin adhesive", "Transparent")
        )
        self._has_stoma = stem in ("0DTE", "0DTP")

        age = to_datetime(patient.admitted_at).year - int(patient.birth_date[:4])
        odds = (
            site.log_odds
            + indication_odds
            + 0.02 * (age - 59)
            + 0.4 * (patient.sex == "male")
            + 0.6 * is_open
            + 0.22 * (hours - 3.4)
        )
        odds += resection_odds + 0.45 * self._opioid_need - 0.3 * self._traits["albumin"]
        self._has_ileus = rng.random() < 1 / (1 + math.exp(-odds))
        self._worst_day = min(1 + rng.gammavariate(3, 1.3), 25)
        self._slowing_days = rng.uniform(1, 3.5)
        self._severity = rng.uniform(0.5, 1.2) if self._has_ileus else rng.uniform(0.3, 0.8) * (rng.random() < 0.25)
        self._home_day = rng.uniform(2.5, 5.5) + 1.5 * is_open
        if self._severity and self._worst_day - self._slowing_days / 2 < self._home_day:
            self._home_day = max(self._home_day, self._worst_day + rng.uniform(1.5, 4))

    def _time(self, day: float) -> Instant:
        return self._ended_at + round(day * DAY / MINUTE) * MINUTE

    def _slowing(self, day: float) -> float:
        distance = (day - self._worst_day) / (self._slowing_days if day < self._worst_day else 2.5)
        return self._severity * max(1 - abs(distance), 0)

    def events(self) -> Iterator[Event]:
        patient, rng = self._patient, self._rng
        yield Admission(patient, patient.admitted_at)
        yield Diagnosis(patient, patient.admitted_at + 5 * MINUTE, self._indication, patient.admitted_at)
        if rng.random() < 0.6:  # the rest reach us only as a procedure
            starts_at = self._started_at - rng.randint(0, 60) * MINUTE
            yield Booking(
                patient, patient.admitted_at + 10 * MINUTE, self._code, starts_at, starts_at + 210 * MINUTE, "OR"
            )
        arrival = (patient.admitted_at + 20 * MINUTE - self._ended_at) / DAY
        yield self._measure(_VITALS, arrival, "V", 5)
        if rng.random() < 2 * self._site.lab_share:
            yield self._measure(_LABS, arrival, "L", 60)
        yield Surgery(patient, self._ended_at + 10 * MINUTE, self._code, self._started_at, self._ended_at)
        day = 0.03
        while day < self._home_day - 0.1:
            yield self._measure(_VITALS, day, "V", rng.randint(1, 15))
            yield from self._doses(day + 0.01)
            day += rng.uniform(3, 8) / 24
        for half_days in range(1, int(2 * self._home_day)):
            day = half_days / 2 - rng.uniform(0.1, 0.3)
            if assessed := self._assess(day):
                yield Results(
                    patient, self._time(day) + 10 * MINUTE, self._time(day), f"{patient.mrn}N{half_days}", assessed
                )
            # Labs are ordered more often for a patient who looks unwell, so their presence is itself a sign.
            if half_days % 2 and rng.random() < self._site.lab_share * ((0.7 if day < 2 else 0.3) + self._slowing(day)):
                yield self._measure(_LABS, day, "L", rng.randint(40, 110))
        if self._has_ileus:
            onset = self._time(self._worst_day)
            yield Diagnosis(patient, onset + rng.randint(60, 360) * MINUTE, _ILEUS, onset)
        yield Discharge(patient, self._time(self._home_day))
        # A visit to the clinic, so that the record reaches past the 30 days in which ileus counts.
        yield self._measure(_VITALS, rng.uniform(31, 35), "V", 5)

    def _measure(
        self, panel: dict[str, tuple[float, float, float, float, float, int]], day: float, kind: str, minutes: int
    ) -> Results:
        stress = math.exp(-day / 2) if day >= 0 else 0
        values: dict[str, float | str] = {}
        for concept, (mean, spread, noise, after_surgery, at_ileus, decimals) in panel.items():
            if self._rng.random() < (0.3 if concept in ("albumin", "crp", "magnesium") else 0.95):
                value = mean + spread * self._traits[concept] + self._rng.gauss(0, noise)
                value += after_surgery * stress + at_ileus * self._slowing(day)
                values[concept] = round(min(max(value, 0), _CEILINGS.get(concept, math.inf)), decimals)
        at = self._time(day)
        number = f"{self._patient.mrn}{kind}{(at - self._patient.admitted_at) // MINUTE}"
        return Results(self._patient, at + minutes * MINUTE, at, number, values)

    def _assess(self, day: float) -> dict[str, float | str]:
        rng = self._rng

        def graded(level: float, *categories: str) -> str:
            return categories[min(max(int((level + rng.gauss(0, 0.22)) * len(categories)), 0), len(categories) - 1)]

        slowing, early = self._slowing(day), math.exp(-day / 1.5)
        assessed: dict[str, float | str] = {
            "diet": graded(0.1 + 0.65 * early + 0.6 * slowing, "Diet 100", "Diet 50", "Nothing by mouth"),
            "bowel_sounds": graded(0.1 + 0.5 * early + 0.55 * slowing, "Active", "Hypoactive", "Absent"),
            "nausea": graded(0.05 + 0.2 * early + 0.6 * slowing, "None", "Nausea", "Vomiting"),
            "pain_location": graded(0.3 + 0.2 * early + 0.4 * slowing, "None", "Incision", "Abdomen"),
            "skin_condition": graded(0.1 + 0.3 * slowing, "Warm and dry", "Pale", "Diaphoretic"),
            "urine_status": graded(0.1 + 0.45 * early + 0.3 * slowing, "Voiding", "Catheter", "Low output"),
            "assisted_living": graded(
                0.15 + 0.5 * early + 0.3 * slowing, "Independent", "Needs assistance", "Dependent"
            ),
            "dressing_type": self._dressing if day < 3 or slowing > 0.3 else "Open to air",
        }
        if self._has_stoma:
            assessed["stoma_color"] = graded(0.05 + 0.2 * slowing, "Pink or red", "Pale", "Dusky")
        return {concept: category for concept, category in assessed.items() if rng.random() < 0.6}

    def _doses(self, day: float) -> Iterator[Dose]:
        slowing = self._slowing(day)
        chances = {
            ("oxycodone", 5): (0.45 + 0.18 * self._opioid_need) * math.exp(-day / 4) + 0.2 * slowing,
            ("ondansetron", 4): 0.04 + 0.4 * slowing,
            ("metoclopramide", 10): 0.01 + 0.1 * slowing,
            ("ketorolac", 15): 0.15 * (day < 3),
            ("docusate", 100): 0.08,
        }
        for (drug, milligrams), chance in chances.items():
            if self._rng.random() < chance:
                yield Dose(self._patient, self._time(day), drug, milligrams)
