"""A run of admissions. Each patient has a seed of their own, so a larger hospital contains a smaller one."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from random import Random
from typing import Literal, TypeAlias

from wardwire.simulator import fhir, hl7
from wardwire.simulator.cardiac import cardiac_stay
from wardwire.simulator.dialects import Dialect
from wardwire.simulator.events import Event, Patient
from wardwire.simulator.eye_clinic import eye_history
from wardwire.simulator.intensive import IcuStay
from wardwire.simulator.surgical import USUAL, SiteSystem, surgical_stay
from wardwire.timeline.instants import MINUTE, Instant, from_datetime, to_datetime

Protocol: TypeAlias = Literal["hl7", "fhir", "both"]

START = from_datetime(datetime(2026, 3, 2, 6, tzinfo=UTC))
_MINUTES_BETWEEN_ADMISSIONS, _BATCH = 180, 16


def admissions(series: int, patients: int, seed: int, start: Instant = START) -> Iterator[tuple[Patient, Random]]:
    """Series 1 is cardiac, 2 surgical, 3 intensive care and 4 the eye clinic."""
    for number in range(patients):
        rng = Random(f"{seed}/{series}/{number}")
        admitted_at = start + round((number + rng.random()) * _MINUTES_BETWEEN_ADMISSIONS) * MINUTE
        born = to_datetime(admitted_at) - timedelta(days=365.25 * min(max(rng.gauss(60, 15), 19), 95))
        ward = {2: "SURG", 3: "MICU", 4: ""}[series] if series > 1 else "CICU" if rng.random() < 0.5 else "ED"
        yield (
            Patient(
                f"{seed}{series}{number:05}", born.date().isoformat(), rng.choice(("female", "male")), ward, admitted_at
            ),
            rng,
        )


def simulate(
    *,
    cardiac: int = 0,
    surgical: int = 0,
    icu: int = 0,
    eye: int = 0,
    seed: int,
    start: Instant = START,
    site: SiteSystem = USUAL,
) -> list[Event]:
    """Every event, in the order that it is reported."""
    stories: list[tuple[int, Callable[[Patient, Random], Iterable[Event]]]] = [
        (cardiac, cardiac_stay),
        (surgical, partial(surgical_stay, site=site)),
        (icu, lambda patient, rng: IcuStay(patient, rng).events()),
        (eye, partial(eye_history, visits=3, is_booked=True)),
    ]
    events = (
        event
        for series, (patients, story) in enumerate(stories, 1)
        for admitted in admissions(series, patients, seed, start)
        for event in story(*admitted)
    )
    return sorted(events, key=lambda event: event.at)


def speak(
    events: Iterable[Event], protocol: Protocol, dialect: Dialect, *, is_test: bool = True, first: int = 1
) -> Iterator[tuple[Literal["hl7", "fhir"], bytes]]:
    """With "both", every other surgical patient is charted in FHIR."""
    for number, event in enumerate(events, first):
        patient = event.patient
        if protocol == "fhir" or (protocol == "both" and patient.ward == "SURG" and int(patient.mrn[-1]) % 2):
            yield "fhir", fhir.write(event, dialect, is_test)
        else:
            yield "hl7", hl7.write(event, dialect, f"{patient.mrn}-{number}", is_test)


def endless(seed: int) -> Iterator[Event]:
    """Two days of admissions of each kind after another. An eye patient's past comes when they are made."""
    waiting: list[Event] = []
    for batch in count():
        start = START + batch * _BATCH * _MINUTES_BETWEEN_ADMISSIONS * MINUTE
        waiting += simulate(
            cardiac=_BATCH, surgical=_BATCH, icu=_BATCH, eye=_BATCH, seed=1000 * seed + batch, start=start
        )
        end = start + _BATCH * _MINUTES_BETWEEN_ADMISSIONS * MINUTE
        yield from sorted((it for it in waiting if it.at < end), key=lambda it: it.at)
        waiting = [it for it in waiting if it.at >= end]
