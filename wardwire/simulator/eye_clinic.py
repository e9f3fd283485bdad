"""Years of an eye clinic patient's record. The chance of distress at each visit follows the paper's odds ratios.

Visits are over 200 days apart, so that what is recorded after one is outside the 180 days around any other.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate
from random import Random

from wardwire.mappings.ccs import example_codes
from wardwire.models.distress.published import ODDS_RATIOS
from wardwire.models.distress.vocabulary import DRUG_GROUPS, SPECIALTIES
from wardwire.simulator.events import Booking, Diagnosis, Dose, Event, Patient, Results, Surgery, Visit
from wardwire.timeline.facts import Coding
from wardwire.timeline.instants import DAY, HOUR, Instant
from wardwire.timeline.systems import system_uri

_LOG_ODDS = -3.1  # for about the paper's 7% of visits
_CLINICS = {
    "Retina": ("H35.31", "E11.319"),
    "Glaucoma": ("H40.1131",),
    "Cornea": ("H18.51",),
    "Eye General": ("H25.13",),
}
_RACES = {"2106-3": 68, "2054-5": 26, "2028-9": 3, "2131-1": 3}
_DAYS = {"3 months": 90, "1 year": 365, "5 years": 1826}
_PLANTED = [(*name.partition("=")[::2], math.log(ratio)) for name, ratio in ODDS_RATIOS.items() if ":" in name]
_HIDDEN_FOR_180_DAYS = ("ccs:650", "ccs:651", "ccs:657", "ccs_procedure:218", "atc:N06")
# The chance of each between two visits, for a patient of average burden.
_RATES = {
    "ccs:138": 0.1,
    "ccs:95": 0.14,
    "ccs:259": 0.25,
    "ccs:84": 0.04,
    "ccs:45": 0.02,
    "ccs:2615": 0.0002,
    "ccs:662": 0.002,
}
_PSYCHIATRIC_RATES = {
    "encounter:psychiatry": 0.02,
    "problem:anxiety": 0.015,
    "problem:depression": 0.015,
    "ccs:650": 0.006,
    "ccs:651": 0.02,
    "ccs:657": 0.02,
    "ccs:652": 0.008,
    "ccs:670": 0.012,
    "ccs_procedure:218": 0.008,
    "atc:N06": 0.025,
}
_CODES = {
    "ccs:650": "F43.20",
    "ccs:651": "F41.1",
    "ccs:657": "F32.9",
    "problem:anxiety": "F41.1",
    "problem:depression": "F32.9",
}


@cache
def _background() -> tuple[list[str], list[float]]:
    """Every other group, with running weights: a few are common and most are rare."""
    groups = [*example_codes(), *DRUG_GROUPS, *(f"encounter:{name}" for name in SPECIALTIES)]
    groups = [it for it in groups if it not in (*_RATES, *_PSYCHIATRIC_RATES, "encounter:ophthalmology")]
    Random(0).shuffle(groups)
    return groups, list(accumulate(1 / (rank + 10) for rank in range(len(groups))))


def _event(patient: Patient, at: Instant, group: str) -> Event:
    family, _, member = group.partition(":")
    if family == "encounter":
        return Visit(patient, at, member.replace("_", " "))
    if family == "atc":
        return (
            Dose(patient, at, "sertraline", 50, "N06AB06")
            if member == "N06"
            else Dose(patient, at, f"drug {member}", 1, member)
        )
    if family == "ccs_procedure":
        code = (
            Coding(system_uri("CPT"), "90791")
            if member == "218"
            else Coding(system_uri("I10P"), example_codes()[group])
        )
        return Surgery(patient, at, code, at - HOUR, at)
    return Diagnosis(
        patient, at, Coding(system_uri("I10C"), _CODES.get(group) or example_codes()[group]), at, family == "problem"
    )


def eye_history(patient: Patient, rng: Random, visits: int = 9, *, is_booked: bool = False) -> Iterator[Event]:
    """The last visit is on the day of `admitted_at`."""
    race = rng.choices(list(_RACES), list(_RACES.values()))[0]
    patient, clinic = replace(patient, race=race, is_married=rng.random() < 0.58), rng.choice(list(_CLINICS))
    habits = {"smoking_status": ("Former", 0.41), "alcohol_use": ("Yes", 0.49), "drug_use": ("Yes", 0.03)}
    said: dict[str, float | str] = {name: answer for name, (answer, share) in habits.items() if rng.random() < share}
    traits = [
        *said,
        *["female"] * (patient.sex == "female"),
        *["single"] * (not patient.is_married),
        *["race=black"] * (race == "2054-5"),
    ]
    own_odds = _LOG_ODDS + sum(math.log(ODDS_RATIOS[name]) for name in traits)
    burden, noon = rng.gammavariate(0.7, 1 / 0.7), patient.admitted_at // DAY * DAY + 12 * HOUR
    rates = _RATES | {group: rate * burden for group, rate in _PSYCHIATRIC_RATES.items()}
    days = list(accumulate((-rng.randint(201, 240) for _ in range(visits - 1)), initial=0))[::-1]
    since = days[0] - rng.randint(400, 700)
    yield Visit(patient, noon + since * DAY, "general medicine")
    if said:
        yield Results(patient, noon + since * DAY + HOUR, noon + since * DAY, f"{patient.mrn}H", said)

    record: dict[str, list[int]] = {}
    groups, weights = _background()
    for day in days:
        between = [group for group, rate in rates.items() if rng.random() < rate] + rng.choices(
            groups, cum_weights=weights, k=rng.randint(1, 5)
        )
        for number, group in enumerate(between):
            record.setdefault(group, []).append(on := rng.randint(since + 20, day - 1))
            yield _event(patient, noon + on * DAY + number * HOUR // 6, group)
        at, since = noon + day * DAY, day
        if is_booked:
            yield Booking(patient, at - 2 * DAY, Coding("L", "EYE", "Eye examination"), at, at + HOUR, clinic)
        yield Visit(patient, at, clinic)
        if rng.random() < 0.3:
            yield Diagnosis(patient, at + HOUR, Coding(system_uri("I10C"), rng.choice(_CLINICS[clinic])), at)
        odds = own_odds + sum(
            log_ratio
            for group, window, log_ratio in _PLANTED
            if group in record
            and any(180 * (group in _HIDDEN_FOR_180_DAYS) < day - on <= _DAYS[window] for on in record[group])
        )
        if rng.random() < 1 / (1 + math.exp(-odds)):
            on = day + rng.randint(1, 15)
            found = ["ccs_procedure:218"] if rng.random() < 0.3 else [rng.choice(("ccs:651", "ccs:657")), "atc:N06"]
            for group in found:
                record.setdefault(group, []).append(on)
                event = _event(patient, noon + on * DAY, group)
                yield replace(event, code=Coding(system_uri("CPT"), "90834")) if isinstance(event, Surgery) else event
