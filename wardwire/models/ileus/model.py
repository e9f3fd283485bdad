"""Every 4 hours after a colorectal resection, the risk of ileus within 30 days of it."""

from collections.abc import Sequence
from itertools import groupby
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
    Training,
)
from wardwire.models.ileus import features
from wardwire.models.ileus.features import STEP, STEPS_AFTER
from wardwire.models.sequences import carry_forward
from wardwire.timeline.facts import SNOMED, Coding, Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, HOUR, Instant
from wardwire.timeline.results import NotScored, Risk

SURGERY = "colorectal_surgery"
HORIZON = 30 * DAY
# Procedure codes that are this close together describe one visit to the theatre.
_ONE_OPERATION = 12 * HOUR
_MOST_AT_ONCE = 16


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
    triggers = frozenset({("procedure", SURGERY)})
    is_scheduled = True
    settings_type = IleusSettings
    settings: IleusSettings
    inputs = Inputs(
        recent=frozenset({*features.MEASURES, *features.ASSESSMENTS, *features.DRUGS}),
        lookback=19 * DAY,
        lasting=frozenset({SURGERY, "ileus"}),
    )

    def occasions(self, timeline: Timeline) -> list[Occasion]:
        surgery = _open_surgery(timeline)
        if surgery is None:
            return []
        step = (timeline.now - _time_zero(surgery)) // STEP
        due_at = _time_zero(surgery) + step * STEP
        is_due = 1 <= step <= STEPS_AFTER and not _is_discharged(timeline, surgery)
        return [Occasion(surgery, due_at, due_at + STEP)] if is_due else []

    def exclusion(self, timeline: Timeline) -> str:
        surgeries, surgery = timeline.of_kind("procedure", SURGERY), _open_surgery(timeline)
        if not surgeries:
            return "no colorectal resection is known"
        if timeline.has_died:
            return "the patient has died"
        if surgery is None:
            return "ileus has been diagnosed" if _onset(timeline, surgeries[-1]) else "the surgery is not over"
        if _is_discharged(timeline, surgery):
            return "the patient has been discharged"
        return "it is less than 4 hours since surgery" if self.next_due(timeline) else "the 14 days are over"

    def next_due(self, timeline: Timeline) -> Instant | None:
        # The schedule runs on through a discharge, which may be cancelled or followed by a readmission.
        surgery = _open_surgery(timeline)
        if surgery is None:
            return None
        step = max((timeline.now - _time_zero(surgery)) // STEP, 0) + 1
        return _time_zero(surgery) + step * STEP if step <= STEPS_AFTER else None

    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored:
        surgery = occasion.anchor
        time_zero = _time_zero(surgery)
        if surgery.observed_at is None or "undated" in surgery.flags:
            return NotScored("the surgery has no date")
        if (age := timeline.age_at(time_zero)) is not None and age < 18:
            return NotScored("the patient is under 18")

        def latest(*concepts: str) -> Instant:
            return max((it[-1].observed_at or DAWN for it in map(timeline.series, concepts) if it), default=DAWN)

        if latest(*features.MEASURES, *features.ASSESSMENTS) <= time_zero:
            return NotScored("there are no observations after surgery")
        if timeline.now - latest(*features.VITALS) > self.settings.max_hours_without_vitals * HOUR:
            return NotScored(f"there are no vital signs from the last {self.settings.max_hours_without_vitals:g} hours")
        return features.sample(timeline, _operation(timeline, surgery), time_zero)

    def predict(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        return np.asarray(_member_risks(bundle, batch).mean(axis=1), np.float32)

    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Risk:
        members = _member_risks(bundle, [features.arrays])[0]
        time_zero = _time_zero(occasion.anchor)
        rationale = f"{(occasion.due_at - time_zero) // HOUR} hours after surgery."
        if "date_only" in occasion.anchor.flags:
            rationale += " The surgery has a date and no time, so hours count from the end of that day."
        if bundle.manifest.provenance.origin == "simulator":
            rationale += " This model was trained on simulated patients, and is not for clinical use."
        return Risk(float(np.mean(members)), time_zero + HORIZON, float(members.min()), float(members.max()), rationale)

    def closes_at(self, occasion: Occasion) -> Instant:
        return _time_zero(occasion.anchor) + HORIZON

    def label(self, later: Timeline, occasion: Occasion) -> Outcome | None:
        onset = _onset(later, occasion.anchor)
        if onset is not None and onset <= occasion.due_at:
            return None  # it had begun, though it had not been written down
        return Outcome(onset is not None and onset <= self.closes_at(occasion))

    def baseline(self, arrays: Arrays) -> float:
        return float(arrays["static"][features.STATIC_NAMES.index("surgery_hours")])

    def strata(self, occasion: Occasion) -> dict[str, str]:
        day = (occasion.due_at - _time_zero(occasion.anchor) - 1) // DAY + 1
        return {"Day after surgery": str(day) if day < 5 else "5 to 14"}

    def train(self, examples: Sequence[Example], training: Training) -> Trained:
        from wardwire.models.ileus.training import train

        return train(examples, training)


def _member_risks(bundle: Bundle, batch: Sequence[Arrays]) -> Array:
    """[item, member], at each item's last step. Items of one length go through together, so that none is padded."""
    found: dict[int, Array] = {}
    for _, alike in groupby(
        sorted(range(len(batch)), key=lambda at: len(batch[at]["values"])), lambda at: len(batch[at]["values"])
    ):
        rows = list(alike)
        for some in (rows[start : start + _MOST_AT_ONCE] for start in range(0, len(rows), _MOST_AT_ONCE)):
            values, static = (np.stack([batch[at][name] for at in some]) for name in ("values", "static"))
            found |= zip(some, bundle.run(**carry_forward(values), static=static)[:, :, -1].T, strict=True)
    return np.stack([found[at] for at in range(len(batch))])


def _start(surgery: Fact) -> Instant:
    return surgery.known_at if surgery.observed_at is None else surgery.observed_at


def _time_zero(surgery: Fact) -> Instant:
    """The end of surgery, or the only time that it has. A bare date counts from the end of that day."""
    return (surgery.ended_at or _start(surgery)) + (DAY if "date_only" in surgery.flags else 0)


def _operation(timeline: Timeline, surgery: Fact) -> list[Fact]:
    performed = (it for it in timeline.of_kind("procedure", SURGERY) if it.status != "planned")
    return [it for it in performed if abs(_start(it) - _start(surgery)) <= _ONE_OPERATION]


def _open_surgery(timeline: Timeline) -> Fact | None:
    """The latest operation, once it is over; a second one starts again from zero. None after death or ileus."""
    begun = [
        it for it in timeline.of_kind("procedure", SURGERY) if it.status != "planned" and _start(it) <= timeline.now
    ]
    if not begun:
        # Booked by a message that does not say so; the schedule must be there when its time comes.
        begun = [it for it in timeline.of_kind("procedure", SURGERY) if it.status != "planned"][:1]
    if not begun or timeline.has_died:
        return None
    over = [it for it in _operation(timeline, begun[-1]) if it.status != "in-progress" or it.ended_at]
    surgery = min(
        over, key=lambda it: ("date_only" in it.flags, it.ended_at is None, it.known_at, it.key), default=None
    )
    return surgery if surgery and _onset(timeline, surgery) is None else None


def _onset(timeline: Timeline, surgery: Fact) -> Instant | None:
    onsets = (
        # A diagnosis with only a date began at some time in that day.
        max(fact.observed_at, _start(surgery))
        for fact in timeline.of_kind("condition", "ileus")
        if fact.status != "provisional"
        and fact.observed_at is not None
        and fact.observed_at + (DAY if "date_only" in fact.flags else 0) > _start(surgery)
    )
    return min(onsets, default=None)


def _is_discharged(timeline: Timeline, surgery: Fact) -> bool:
    stays = timeline.of_kind("encounter")
    ended = [
        stay
        for stay in stays
        if stay.status == "finished"
        and (stay.ended_at or DAWN) <= timeline.now
        and (
            (stay.encounter is not None and stay.encounter == surgery.encounter)
            or (stay.details.get("class") == "inpatient" and (stay.ended_at or DAWN) >= _start(surgery))
        )
    ]
    still_in = (
        stay
        for stay in stays
        if stay.status not in ("finished", "planned")
        and stay.details.get("class") != "outpatient"
        and (stay.observed_at or DAWN) > _start(surgery) - 90 * DAY  # older ones were never closed by their sender
    )
    return bool(ended) and not any(still_in)
