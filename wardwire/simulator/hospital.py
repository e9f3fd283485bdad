"""A run of admissions. Each patient has a seed of their own, so a larger hospital contains a smaller one."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from random import Random
from typing import Literal, TypeAlias

from wardwire.simulator import fhir, hl7
from wardwire.simulator.cardiac import cardiac_stay
from wardwire.simulator.dialects import Dialect
from wardwire.simulator.events import Event, Patient
from wardwire.simulator.surgical import surgical_stay
from wardwire.timeline.instants import MINUTE, Instant, from_datetime, to_datetime

Protocol: TypeAlias = Literal["hl7", "fhir", "both"]

START = from_datetime(datetime(2026, 3, 2, 6, tzinfo=UTC))
_MINUTES_BETWEEN_ADMISSIONS = 180


def simulate(*, cardiac: int, surgical: int, seed: int, start: Instant = START) -> list[Event]:
    """Every event, in the order that it is reported."""
    events: list[Event] = []
    for series, patients, stay in ((1, cardiac, cardiac_stay), (2, surgical, surgical_stay)):
        for number in range(patients):
            rng = Random(f"{seed}/{series}/{number}")
            admitted_at = start + round((number + rng.random()) * _MINUTES_BETWEEN_ADMISSIONS) * MINUTE
            born = to_datetime(admitted_at) - timedelta(days=365.25 * min(max(rng.gauss(60, 15), 19), 95))
            ward = "SURG" if stay is surgical_stay else "CICU" if rng.random() < 0.5 else "ED"
            mrn = f"{seed}{series}{number:05}"
            events += stay(
                Patient(mrn, born.date().isoformat(), rng.choice(("female", "male")), ward, admitted_at), rng
            )
    return sorted(events, key=lambda event: event.at)


def speak(
    events: Iterable[Event], protocol: Protocol, dialect: Dialect, *, is_test: bool = True
) -> Iterator[tuple[Literal["hl7", "fhir"], bytes]]:
    """With "both", every other surgical patient is charted in FHIR."""
    for number, event in enumerate(events, 1):
        patient = event.patient
        if protocol == "fhir" or (protocol == "both" and patient.ward == "SURG" and int(patient.mrn[-1]) % 2):
            yield "fhir", fhir.write(event, dialect, is_test)
        else:
            yield "hl7", hl7.write(event, dialect, f"{patient.mrn}-{number}", is_test)
