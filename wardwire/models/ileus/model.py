"""Every 4 hours around a colorectal resection, the risk of ileus within 30 days of it."""

from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
from pydantic import Field

from wardwire.models.bundle import STARTERS, Bundle, Trained
from wardwire.models.contract import (
    Array,
    Arrays,
    Example,
    Features,
    Inputs,
    Model,
    Occasion,
    Outcome,
    Settings,
    Table,
    Training,
)
from wardwire.models.ileus import cohort, evaluation, features, serving
from wardwire.models.ileus.cohort import SURGERY, time_zero
from wardwire.models.ileus.features import STEP, STEPS_AFTER, STEPS_BEFORE
from wardwire.models.wording import band, main_contributors
from wardwire.timeline.facts import SNOMED, Coding, Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, HOUR, Instant
from wardwire.timeline.results import Decision, NotScored, Risk

HORIZON = 30 * DAY
_STEADY = 0.02


class IleusSettings(Settings):
    max_hours_without_vitals: float = Field(default=12, gt=0)


class PostoperativeIleus(Model):
    outcome = Coding(SNOMED, "235833007", "Postoperative ileus")
    feature_version = 1
    feature_names = MappingProxyType({"values": features.SERIES_NAMES, "static": features.STATIC_NAMES})
    intended_use = (
        "For adults in hospital after a colorectal resection: the risk of ileus within 30 days of the operation, "
        "every 4 hours until day 14. It prompts a clinician to look, and is not a diagnosis or a reason to treat."
    )
    baseline_name = "the length of the operation"
    starter = STARTERS / "ileus"
    triggers = frozenset({("procedure", SURGERY), ("appointment", SURGERY)})
    is_scheduled = can_mark_sources = True
    settings_type = IleusSettings
    settings: IleusSettings
    inputs = Inputs(
        recent=frozenset({*features.MEASURES, *features.ASSESSMENTS, *features.DRUGS}),
        lookback=19 * DAY,
        lasting=frozenset({SURGERY, "ileus", *features.DIAGNOSES}),
    )

    def occasions(self, timeline: Timeline) -> list[Occasion]:
        surgery = cohort.open_surgery(timeline)
        if surgery is None:
            return []
        step = (timeline.now - time_zero(surgery)) // STEP
        if not _first_step(surgery) <= step <= STEPS_AFTER or cohort.is_discharged(timeline, surgery):
            return []
        due_at, vitals = time_zero(surgery) + step * STEP, map(timeline.series, features.VITALS)
        # Until then, a patient with no vital signs is at home. The first ones wait for a step, whatever else comes.
        if step < 1 and not (
            self._has_vitals(timeline) and any(it.known_at <= due_at for some in vitals for it in some)
        ):
            return []
        return [Occasion(surgery, due_at, due_at + STEP)]

    def _has_vitals(self, timeline: Timeline) -> bool:
        return timeline.now - timeline.latest(features.VITALS) <= self.settings.max_hours_without_vitals * HOUR

    def exclusion(self, timeline: Timeline) -> str:
        surgery = cohort.latest_surgery(timeline)
        if surgery is None:
            return "the surgery is not over" if cohort.surgeries(timeline) else "no colorectal resection is known"
        if timeline.has_died:
            return "the patient has died"
        if cohort.onset(timeline, surgery) is not None:
            return "ileus has been diagnosed"
        if cohort.is_discharged(timeline, surgery):
            left = max(stay.ended_at or DAWN for stay in timeline.of_kind("encounter"))
            return (
                "the surgery was first reported at or after discharge"
                if surgery.known_at >= left
                else "the patient has been discharged"
            )
        if timeline.now < time_zero(surgery):
            return "the surgery is still to come"
        return "it is less than 4 hours since surgery" if self.next_due(timeline) else "the 14 days are over"

    def next_due(self, timeline: Timeline) -> Instant | None:
        # The schedule runs on through a discharge, which may be cancelled or followed by a readmission.
        found, current = [], None if timeline.has_died else cohort.open_surgery(timeline)
        if current:
            step = max((timeline.now - time_zero(current)) // STEP + 1, _first_step(current))
            found += [time_zero(current) + step * STEP] if step <= STEPS_AFTER else []
        to_come = (it.observed_at for it in cohort.surgeries(timeline) if not timeline.has_died)
        return min([*found, *(at for at in to_come if at and at > timeline.now)], default=None)

    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored:
        surgery, zero = occasion.anchor, time_zero(occasion.anchor)
        if surgery.observed_at is None or "undated" in surgery.flags:
            return NotScored("the surgery has no date", awaits_input=False)
        if (age := timeline.age_at(zero)) is not None and age < 18:
            return NotScored("the patient is under 18", awaits_input=False)
        if occasion.due_at >= zero + STEP and timeline.latest((*features.MEASURES, *features.ASSESSMENTS)) <= zero:
            return NotScored("there are no observations after surgery")
        if not self._has_vitals(timeline):
            return NotScored(f"there are no vital signs from the last {self.settings.max_hours_without_vitals:g} hours")
        return features.sample(timeline, cohort.operation(timeline, surgery), zero)

    def predict(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        return np.asarray(serving.member_risks(bundle, batch).mean(axis=1), np.float32)

    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Risk:
        members, change, contributors = serving.last_day(bundle, features.arrays)
        risk, zero = float(np.mean(members)), time_zero(occasion.anchor)
        hours = (occasion.due_at - zero) // HOUR
        rationale = f"{hours} hours after surgery." if hours >= 0 else f"{-hours} hours before the end of surgery."
        if "date_only" in occasion.anchor.flags:
            rationale += " The surgery has a date and no time, so hours count from the end of that day."
        elif not any(it.kind == "procedure" and not cohort.is_booking(it) for it in features.basis):
            rationale += " Hours count from its scheduled end."
        if change is not None:
            trend = "steady" if abs(change) < _STEADY else "rising" if change > 0 else "falling"
            rationale += f" The trend is {trend}: {100 * change:+.1f} points in 24 hours."
        return Risk(
            risk,
            zero + HORIZON,
            float(members.min()),
            float(members.max()),
            rationale + main_contributors(contributors) + bundle.caveat,
            band(risk, bundle),
            change,
            max(it.observed_at or DAWN for it in features.basis if it.kind == "observation"),
        )

    def closes_at(self, occasion: Occasion) -> Instant:
        return time_zero(occasion.anchor) + HORIZON

    def label(self, later: Timeline, occasion: Occasion) -> Outcome | None:
        onset = cohort.onset(later, occasion.anchor)
        if onset is None:
            return Outcome(False)
        if onset <= occasion.due_at:
            return None  # it had begun, though it had not been written down
        return Outcome(onset <= self.closes_at(occasion), details={"hours_to_onset": (onset - occasion.due_at) / HOUR})

    def baseline(self, arrays: Arrays) -> float:
        return float(arrays["values"][-1, features.COLUMN["surgery_hours"]])

    def strata(self, later: Timeline, occasion: Occasion) -> dict[str, str]:
        day = (occasion.due_at - time_zero(occasion.anchor) - 1) // DAY + 1
        return {"Day after surgery": "0 or before" if day < 1 else str(day) if day < 5 else "5 to 14"}

    def tables(self, bundle: Bundle, examples: Sequence[Example], decisions: Sequence[Decision]) -> list[Table]:
        entry = evaluation.entry_table(decisions)
        if not examples:
            return [entry]
        return [*evaluation.step_tables(examples, serving.member_risks(bundle, [it.arrays for it in examples])), entry]

    def compare(self, train: Sequence[Example], test: Sequence[Example], training: Training) -> list[Table]:
        from wardwire.models.ileus.transfer import Transfer

        return Transfer(train, training).tables("", test)

    def train(self, examples: Sequence[Example], training: Training) -> Trained:
        from wardwire.models.ileus.training import train

        return train(examples, training)


def _first_step(surgery: Fact) -> int:
    return -STEPS_BEFORE if cohort.is_booking(surgery) else 1
