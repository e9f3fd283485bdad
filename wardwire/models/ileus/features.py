"""The paper's sampling: 4-hour steps from 4 days before the end of surgery, with the last value in each.

The paper's feature list is in a supplement that we do not have. This one is our reconstruction from its text.
"""

import math
from collections.abc import Sequence

import numpy as np

from wardwire.models.contract import Features
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAY, HOUR, Instant

STEP = 4 * HOUR
STEPS_BEFORE = 4 * DAY // STEP
STEPS_AFTER = 14 * DAY // STEP

VITALS = ("heart_rate", "systolic_bp", "diastolic_bp", "respiratory_rate", "temperature", "spo2")
MEASURES = (
    *VITALS,
    *("pain_score", "wbc", "hemoglobin", "platelets", "sodium", "potassium", "chloride", "bicarbonate"),
    *("bun", "creatinine", "glucose", "magnesium", "albumin", "crp"),
)
ASSESSMENTS = {
    "diet": ("Nothing by mouth", "Diet 50", "Diet 100"),
    "pain_location": ("Abdomen", "Incision", "Perineum", "Other", "None"),
    "dressing_type": ("Gauze", "Transparent", "Skin adhesive", "Negative pressure", "Open to air"),
    "skin_condition": ("Warm and dry", "Diaphoretic", "Pale", "Flushed", "Edematous"),
    "urine_status": ("Voiding", "Catheter", "Retention", "Low output"),
    "assisted_living": ("Independent", "Needs assistance", "Dependent"),
    "stoma_color": ("Pink or red", "Pale", "Dusky"),
    "bowel_sounds": ("Active", "Hypoactive", "Absent", "Hyperactive"),
    "nausea": ("None", "Nausea", "Vomiting"),
}
DRUGS = ("opioid", "antiemetic", "prokinetic", "laxative", "opioid_antagonist_gut", "nsaid")
RESECTIONS = ("right", "transverse", "left", "sigmoid", "partial", "total", "rectal")

SERIES_NAMES = (
    "days_since_surgery",
    *MEASURES,
    *(f"{concept}={category}" for concept, categories in ASSESSMENTS.items() for category in categories),
    *DRUGS,
)
STATIC_NAMES = (
    "age",
    "surgery_hours",
    "male",
    *(f"{approach}_{resection}" for resection in RESECTIONS for approach in ("open", "laparoscopic")),
)
_COLUMN = {name: column for column, name in enumerate(SERIES_NAMES)}


def sample(timeline: Timeline, operation: Sequence[Fact], time_zero: Instant) -> Features:
    """Up to the step that holds `timeline.now`. Step k ends at k steps after the start of the grid, inclusive."""

    def step_of(instant: Instant) -> int:
        return STEPS_BEFORE - (time_zero - instant) // STEP

    steps = min(step_of(timeline.now), STEPS_BEFORE + STEPS_AFTER) + 1
    values = np.full((steps, len(SERIES_NAMES)), np.nan, np.float32)
    values[:, 0] = (np.arange(steps) - STEPS_BEFORE) * STEP / DAY
    basis = list(operation)
    for fact in timeline.facts:
        if (
            fact.observed_at is None
            or fact.observed_at > timeline.now
            or not 0 <= (step := step_of(fact.observed_at)) < steps
        ):
            continue
        if fact.kind == "observation" and fact.concept in _COLUMN:
            values[step, _COLUMN[fact.concept]] = fact.value
        elif fact.kind == "observation" and fact.concept in ASSESSMENTS:
            categories = ASSESSMENTS[fact.concept]
            first = _COLUMN[f"{fact.concept}={categories[0]}"]
            values[step, first : first + len(categories)] = [fact.text == category for category in categories]
        elif fact.kind == "medication" and (classes := [_COLUMN[name] for name in DRUGS if name in fact.groups]):
            values[step, classes] = np.nan_to_num(values[step, classes]) + 1  # doses in the step
        else:
            continue
        basis.append(fact)
    if timeline.patient:
        basis.append(timeline.patient)
    return Features({"values": values, "static": np.array(_static(timeline, operation, time_zero), np.float32)}, basis)


def _static(timeline: Timeline, operation: Sequence[Fact], time_zero: Instant) -> list[float]:
    age = timeline.age_at(time_zero)
    sex = timeline.patient.details.get("sex") if timeline.patient else None
    hours = [
        (part.ended_at - part.observed_at) / HOUR
        for part in operation
        if part.ended_at and part.observed_at and part.ended_at > part.observed_at and "date_only" not in part.flags
    ]
    subtypes = [
        any(
            f"colorectal:{resection}" in it.groups and ("laparoscopic" in it.groups) == laparoscopic for it in operation
        )
        for resection in RESECTIONS
        for laparoscopic in (False, True)
    ]
    return [
        math.nan if age is None else age / 100,
        max(hours, default=math.nan),
        math.nan if sex not in ("male", "female") else sex == "male",
        *(subtypes if any(subtypes) else [math.nan] * len(subtypes)),
    ]
