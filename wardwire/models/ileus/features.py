"""The paper's sampling: 4-hour steps from 4 days before the end of surgery, with the last value in each.

The paper's feature list is in a supplement that we do not have. This one is our reconstruction from its text.
"""

import math
from collections.abc import Sequence

import numpy as np

from wardwire.models.contract import Arrays, Features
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
# CCS groups. 145 (obstruction) and 238 (surgical complications) hold the outcome's own codes, and so are left out.
DIAGNOSES = tuple(
    f"ccs:{it}"
    for it in (2, 14, 15, 47, 49, 50, 52, 55, 58, 59, 98, 106, 108, 127, 144, 146, 148, 157, 158, 250, 251, 661)
)
RESECTIONS = ("right", "transverse", "left", "sigmoid", "partial", "total", "rectal")

SERIES_NAMES = (
    "days_since_surgery",
    "surgery_hours",
    *MEASURES,
    *(f"{concept}={category}" for concept, categories in ASSESSMENTS.items() for category in categories),
    *DRUGS,
    *DIAGNOSES,
)
STATIC_NAMES = (
    "age",
    "male",
    *(f"{approach}_{resection}" for resection in RESECTIONS for approach in ("open", "laparoscopic")),
)
COLUMN = {name: column for column, name in enumerate(SERIES_NAMES)}
_CATEGORIES = {concept: COLUMN[f"{concept}={categories[0]}"] for concept, categories in ASSESSMENTS.items()}
_DRUGS, _DIAGNOSES = frozenset(DRUGS), frozenset(DIAGNOSES)


def sample(timeline: Timeline, operation: Sequence[Fact], time_zero: Instant) -> Features:
    """From the first step that has a value up to the one that holds `timeline.now`: 109 at most.

    Step k ends at k steps after the start of the grid, inclusive.
    """
    now, end_of_grid = timeline.now, time_zero + STEPS_AFTER * STEP

    def step_of(instant: Instant) -> int:
        return STEPS_BEFORE - (time_zero - min(instant, end_of_grid)) // STEP

    steps = step_of(now) + 1
    values = np.full((steps, len(SERIES_NAMES)), np.nan, np.float32)
    basis, diagnoses, first = list(operation), [], min(STEPS_BEFORE, steps - 1)
    for fact in timeline.facts:
        at, concept = fact.observed_at, fact.concept
        if fact.kind == "condition":
            diagnoses += [fact] if fact.status != "provisional" and fact.groups & _DIAGNOSES else []
            continue
        if at is None or at > now or at > end_of_grid or (step := STEPS_BEFORE - (time_zero - at) // STEP) < 0:
            continue
        if fact.kind == "observation" and concept in COLUMN:
            values[step, COLUMN[concept]] = fact.value
        elif fact.kind == "observation" and concept in ASSESSMENTS:
            flags = [fact.text == category for category in ASSESSMENTS[concept]]
            values[step, _CATEGORIES[concept] : _CATEGORIES[concept] + len(flags)] = flags
        elif fact.kind == "medication" and (classes := fact.groups & _DRUGS):
            for column in map(COLUMN.__getitem__, classes):
                values[step, column] = 1 + (doses if (doses := values[step, column]) > 0 else 0)
        else:
            continue
        basis.append(fact)
        first = step if step < first else first

    # Training takes a loss at each step, so these two count from when they were posted, and not from their dates.
    for fact in diagnoses:
        posted = max(step_of(fact.first_known_at), first)
        values[posted:, [COLUMN[group] for group in fact.groups & _DIAGNOSES]] = 1
    for part in operation:
        began, ended = part.observed_at, part.ended_at
        if (
            part.kind == "procedure"
            and part.status != "planned"
            and "date_only" not in part.flags
            and began
            and ended
            and began < ended <= now
        ):
            known = values[max(step_of(part.known_at), STEPS_BEFORE) :, COLUMN["surgery_hours"]]
            known[:] = np.fmax(known, (ended - began) / HOUR)
    values[:, 0] = (np.arange(steps) - STEPS_BEFORE) * STEP / DAY
    basis += [*diagnoses, *filter(None, [timeline.patient])]
    return Features(
        {"values": values[first:], "static": np.array(_static(timeline, operation, time_zero), np.float32)}, basis
    )


def hours_after_surgery(arrays: Arrays) -> int:
    """At the end of the last step."""
    return round(24 * float(arrays["values"][-1, 0]))


def _static(timeline: Timeline, operation: Sequence[Fact], time_zero: Instant) -> list[float]:
    age = timeline.age_at(time_zero)
    sex = timeline.patient.details.get("sex") if timeline.patient else None
    subtypes = [
        any(
            f"colorectal:{resection}" in it.groups and ("laparoscopic" in it.groups) == laparoscopic for it in operation
        )
        for resection in RESECTIONS
        for laparoscopic in (False, True)
    ]
    return [
        math.nan if age is None else age / 100,
        math.nan if sex not in ("male", "female") else sex == "male",
        *(subtypes if any(subtypes) else [math.nan] * len(subtypes)),
    ]
