"""A hospital's traffic as of now, with all four models following patients."""

import dataclasses
import itertools
from collections.abc import Iterator
from random import Random

from wardwire.adapters.hl7v2.datatypes import write_time
from wardwire.engine.clock import wall_time
from wardwire.mappings.catalogue import shipped
from wardwire.simulator import events, hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.simulator.surgical import surgical_stay
from wardwire.timeline.instants import HOUR, MINUTE, Instant

_PANELS = (
    {
        "sodium": 139,
        "potassium": 4.1,
        "chloride": 103,
        "bicarbonate": 25,
        "bun": 16,
        "creatinine": 1,
        "glucose": 110,
        "magnesium": 2,
    },
    {
        "heart_rate": 82,
        "systolic_bp": 122,
        "diastolic_bp": 70,
        "respiratory_rate": 17,
        "spo2": 88,
        "temperature": 37,
        "pain_score": 3,
        "glucose": 120,
    },
    {
        "wbc": 8,
        "hemoglobin": 12.5,
        "platelets": 240,
        "albumin": 3.6,
        "crp": 20,
        "lactate": 1.4,
        "sodium": 140,
        "potassium": 4,
    },
)
_TROPONIN = "10839-9^Troponin I^LN"


class Traffic:
    """Of each 20 patients, two have had a colectomy, one is in the ICU and one comes to the eye clinic."""

    def __init__(self, patients: int = 2000, seed: int = 13) -> None:
        self.patients, self._rng, self._numbers = patients, Random(seed), itertools.count(seed * 10**8)
        self._mixed = itertools.count()
        self.now, self.lateness = wall_time(), 0
        concepts = shipped().concepts
        self._panels = [
            [(f"{concepts[name].loinc[0]}^{name}^LN", concepts[name].unit, usual) for name, usual in panel.items()]
            for panel in _PANELS
        ]

    def _message(self, kind: str, patient: int, *segments: str) -> bytes:
        ward = {0: "MICU", 1: "SURG", 2: "SURG", 3: "Eye clinic"}.get(patient % 20, f"MED{patient % 7}")
        lines = (
            f"MSH|^~\\&|LAB|GENHOSP|WW|GENHOSP|{write_time(self.now)}||{kind}|{next(self._numbers)}|T|2.5.1",
            f"PID|1||{700000 + patient}^^^GENHOSP^MR||Family{patient}^Given||19{40 + patient % 55}0{1 + patient % 9}15|"
            + f"{'FM'[patient % 3 == 0]}|||{patient} Main St^^Town^MN^55901",
            f"PV1|1|{'O' if ward == 'Eye clinic' else 'I'}|{ward}^{patient % 40}^1{'|' * 16}V{patient}",
        )
        return ("\r".join([*lines, *segments]) + "\r").encode()

    def admission(self, patient: int) -> bytes:
        began = write_time(self.now - 9 * HOUR)
        operation = f"PR1|1||0DTF0ZZ^Right colectomy^I10P||{began}||180"
        return self._message("ADT^A01", patient, f"EVN|A01|{began}", *[operation] * (patient % 20 in (1, 2)))

    def admissions(self) -> list[bytes]:
        return list(map(self.admission, range(self.patients)))

    def _obr(self, code: str) -> str:
        number = next(self._numbers)
        drawn = self.now - self.lateness - self._rng.randint(5, 90) * MINUTE
        return f"OBR|1|P{number}|F{number}|{code}|||{write_time(drawn)}"

    def result(self, patient: int | None = None) -> bytes:
        rng = self._rng
        rows = (
            f"OBX|{at}|NM|{code}||{usual * rng.uniform(0.92, 1.08):.1f}|{unit}|||||F"
            for at, (code, unit, usual) in enumerate(rng.choice(self._panels), 1)
        )
        return self._message(
            "ORU^R01", rng.randrange(self.patients) if patient is None else patient, self._obr("PANEL"), *rows
        )

    def troponin(self, patient: int, value: float = 90) -> bytes:
        return self._message("ORU^R01", patient, self._obr(_TROPONIN), f"OBX|1|NM|{_TROPONIN}||{value}|ng/mL|||||F")

    def order(self, patient: int) -> bytes:
        number = next(self._numbers)
        return self._message(
            "ORM^O01", patient, f"ORC|NW|P{number}|F{number}", f"OBR|1|P{number}|F{number}|{_TROPONIN}"
        )

    def mixed(self, count: int) -> list[bytes]:
        """88% are results with 8 OBX, 8% ADT updates, 2% troponins and 2% troponin orders."""
        rng, feed = self._rng, []
        for roll in (rng.random() for _ in range(count)):
            # A hundred cardiac patients at a time, who each have about three troponins and then go home.
            patient, cardiac = (
                rng.randrange(self.patients),
                100_005 + 20 * (next(self._mixed) // 150 + rng.randrange(100)),
            )
            if roll < 0.88:
                feed.append(self.result())
            elif roll < 0.96:
                feed.append(self._message("ADT^A08", patient))
            else:
                feed.append(
                    self.troponin(cardiac, round(rng.lognormvariate(1.5, 1.6), 2))
                    if roll < 0.98
                    else self.order(cardiac)
                )
        return feed


def surgical_ward(patients: int, now: Instant) -> Iterator[bytes]:
    """The records of that many patients, who are in bed from 1 to 6 days after admission for a resection."""
    admitted = hospital.admissions(2, 100 * patients, seed=3)
    stays = (
        [
            it
            for it in surgical_stay(
                dataclasses.replace(patient, admitted_at=now - rng.randint(24 * 60, 144 * 60) * MINUTE), rng
            )
            if it.at <= now
        ]
        for patient, rng in admitted
    )
    followed = (stay for stay in stays if not any(map(_ends_the_cohort, stay)))
    story = itertools.chain.from_iterable(itertools.islice(followed, patients))
    return (raw for _, raw in hospital.speak(story, "hl7", DIALECTS["standard"]))


def _ends_the_cohort(event: events.Event) -> bool:
    return isinstance(event, events.Discharge) or (
        isinstance(event, events.Diagnosis) and event.code.code[:3] in ("K56", "K91")
    )
