"""Each hour in the ICU, the risk of invasive ventilation; and when it first crosses the threshold, HFNC against NIV."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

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
from wardwire.models.respiratory import advice, cohort, evaluation, features
from wardwire.models.respiratory.cohort import arrival
from wardwire.models.respiratory.features import COLUMN
from wardwire.models.wording import band
from wardwire.timeline.facts import Coding, Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, HOUR, Instant, iso
from wardwire.timeline.results import Decision, NotScored, Risk

FIRST_HOUR = 4
HORIZON = DAY


class RespiratorySettings(Settings):
    icu_locations: frozenset[str] = frozenset()  # by default, those whose names say so
    max_hours_without_vitals: float = Field(default=6, gt=0, le=24)
    preference: Literal["cautious", "paper"] = "cautious"
    confounding_odds_ratio: float = Field(default=1.5, ge=1, le=100)


class RespiratorySupport(Model):
    outcome = Coding("urn:wardwire:outcome", "invasive-ventilation", "Invasive ventilation")
    feature_version = 1
    feature_names = MappingProxyType({"inputs": features.NAMES})
    intended_use = (
        "For adults in the ICU who are not ventilated: each hour, the risk of invasive ventilation within 24 hours. "
        "When that first reaches the threshold, it also estimates the risk after HFNC and after NIV. "
        "That estimate is observational, and is never an order."
    )
    baseline_name = "the respiratory rate"
    starter = STARTERS / "respiratory"
    triggers = frozenset({("encounter", "")})
    is_scheduled = True
    settings_type = RespiratorySettings
    settings: RespiratorySettings
    inputs = Inputs(
        recent=frozenset({*features.SOURCES, *features.GCS_PARTS, *features.DRUGS}),
        lookback=features.BASELINE_HOURS * HOUR + HOUR,
        lasting=frozenset(
            {
                "oxygen_device",
                cohort.DNR,
                *cohort.SUPPORT_GROUPS,
                *cohort.SURGERY_GROUPS,
                *cohort.CONTRAINDICATIONS,
                *features.COMORBIDITIES,
            }
        ),
    )

    def opens(self, fact: Fact) -> bool:
        location, named = fact.details.get("location") or "", self.settings.icu_locations
        return location in named if named else bool(cohort.ICU_NAMES.search(location))

    def _stay(self, timeline: Timeline) -> Fact | None:
        stays = [it for it in timeline.of_kind("encounter") if self.opens(it) and it.status != "planned"]
        # A FHIR server may give the admission and, as a part of it, the stay. The inner one is the stay.
        latest = max(
            (it for it in stays if not any(cohort.holds(it, inner) for inner in stays)),
            key=lambda it: (arrival(it), "part_of" in it.details, it.key),
            default=None,
        )
        return latest if latest and cohort.is_open(latest, timeline.now) and not timeline.has_died else None

    def occasions(self, timeline: Timeline) -> list[Occasion]:
        stay = self._stay(timeline)
        if stay is None or (hour := (timeline.now - arrival(stay)) // HOUR) < FIRST_HOUR:
            return []
        if (ventilated_at := cohort.ventilated_at(timeline, stay)) is not None:
            if ventilated_at > arrival(stay) + FIRST_HOUR * HOUR:
                return []
            hour = FIRST_HOUR  # one decision, which says why there will be no score
        return [Occasion(stay, due_at := arrival(stay) + hour * HOUR, due_at + HOUR)]

    def exclusion(self, timeline: Timeline) -> str:
        stays, stay = [it for it in timeline.of_kind("encounter") if self.opens(it)], self._stay(timeline)
        if stay is None:
            return (
                "no ICU stay is known"
                if not stays
                else "the patient has died"
                if timeline.has_died
                else "the ICU stay is over"
            )
        return (
            "the patient has been intubated"
            if cohort.ventilated_at(timeline, stay) is not None
            else "it is less than 4 hours into the stay"
        )

    def next_due(self, timeline: Timeline) -> Instant | None:
        if (stay := self._stay(timeline)) is None:
            return None
        hour = max((timeline.now - arrival(stay)) // HOUR + 1, FIRST_HOUR)
        # With nothing to score, a look each day is enough. A vital sign or a correction brings it forward.
        is_idle = (
            cohort.ventilated_at(timeline, stay) is not None or timeline.now - timeline.latest(["heart_rate"]) > DAY
        )
        return arrival(stay) + (hour + 23 * (is_idle and hour > FIRST_HOUR)) * HOUR

    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored:
        stay, now, hours = occasion.anchor, timeline.now, self.settings.max_hours_without_vitals
        if (age := timeline.age_at(arrival(stay))) is not None and age < 18:
            return NotScored("the patient is under 18", awaits_input=False)
        if cohort.ventilated_at(timeline, stay) is not None:
            return NotScored("the patient was ventilated before hour 4 of the stay", awaits_input=False)
        if cohort.in_force(timeline, frozenset({cohort.DNR}), DAWN):
            return NotScored("there is a do-not-resuscitate order", awaits_input=False)
        if cohort.is_near_surgery(timeline, now):
            return NotScored("it is within 24 hours of surgery", awaits_input=False)
        if now - min(timeline.latest(["heart_rate"]), timeline.latest(features.PRESSURES)) > hours * HOUR:
            return NotScored(f"there is no heart rate or no blood pressure from the last {hours:g} hours")
        if (
            now - timeline.latest(it for it, name in features.SOURCES.items() if name not in features.VITALS)
            >= features.BASELINE_HOURS * HOUR
        ):
            return NotScored("there is no laboratory result from the last 72 hours")
        return features.sample(timeline, stay)

    def predict(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        return np.asarray(bundle.run(inputs=np.stack([it["inputs"] for it in batch])).mean(0), np.float32)

    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Risk:
        inputs, settings = features.arrays["inputs"], self.settings
        members = bundle.run(inputs=inputs[None])[:, 0]
        risk, effect = float(members.mean()), None
        is_over = risk >= bundle.manifest.parameters["threshold"]
        crossed_at = occasion.crossed_at
        # An earlier stay's T0 is not this one's, and a T0 that is being amended must cross again.
        if crossed_at is None or not arrival(occasion.anchor) <= crossed_at < occasion.due_at:
            crossed_at = occasion.due_at if is_over else None
        rationale = (
            f"This is the risk within 24 hours, at hour {(occasion.due_at - arrival(occasion.anchor)) // HOUR} in "
            "the ICU."
        )
        if crossed_at == occasion.due_at:
            if why_not := evaluation.why_no_estimate(bundle, inputs):
                rationale += f" HFNC and NIV are not compared, because {why_not}."
            else:
                found = advice.estimate(bundle, inputs[None])
                effect = advice.advise(
                    found, settings.confounding_odds_ratio, is_cautious=settings.preference == "cautious"
                )
        if crossed_at is not None:
            rationale += f" It first reached the threshold at {iso(crossed_at)}."
        return Risk(
            risk,
            occasion.due_at + HORIZON,
            float(members.min()),
            float(members.max()),
            rationale + bundle.caveat,
            band(risk, bundle),
            data_at=max(it.observed_at or DAWN for it in features.basis if it.kind == "observation"),
            crossed_at=crossed_at,
            effect=effect,
        )

    def is_overtaken(self, timeline: Timeline, decision: Decision) -> bool:
        if not isinstance(decision.result, Risk):
            return False
        stay, ventilated_at = decision.anchor, cohort.ventilated_at(timeline, decision.anchor)
        if decision.result.effect is None:
            return ventilated_at is not None and ventilated_at <= decision.decided_at
        is_barred = cohort.in_force(timeline, frozenset({cohort.DNR}), DAWN) or features.contraindications(
            timeline, stay
        )
        return bool(is_barred) or ventilated_at is not None or features.has_had_therapy(timeline, stay)

    def closes_at(self, occasion: Occasion) -> Instant:
        return occasion.due_at + HORIZON

    def label(self, later: Timeline, occasion: Occasion) -> Outcome | None:
        stay, due_at = occasion.anchor, occasion.due_at
        onset = cohort.ventilated_at(later, stay)
        # Ventilation for an operation is not respiratory failure.
        if cohort.is_near_surgery(later, due_at) or (onset is not None and onset <= due_at):
            return None
        ending = next(it for it in later.facts if it.key == stay.key)
        left_at = arrival(ending) if arrival(ending) > due_at else ending.ended_at
        if onset is not None and left_at is not None and onset > left_at:
            onset = None
        details: dict[str, float] = {}
        if onset is not None or left_at is not None:
            first = next(
                (it for it in cohort.support(later, arrival(stay)) if it.at <= (onset or left_at or DAWN)), None
            )
            details["ventilated"] = onset is not None
            if first and first.at > due_at and first.kind != cohort.VENTILATION:
                details["got_niv"] = first.kind == cohort.NIV
        if (died := cohort.died_or_hospice(later, stay)) is not None:
            details["died"] = died
        return Outcome(onset is not None and onset <= due_at + HORIZON, details=details)

    def baseline(self, arrays: Arrays) -> float:
        return float(arrays["inputs"][COLUMN["respiratory_rate"]])

    def train(self, examples: Sequence[Example], training: Training) -> Trained:
        from wardwire.models.respiratory.training import train

        return train(examples, training)

    def tables(self, bundle: Bundle, examples: Sequence[Example], decisions: Sequence[Decision]) -> list[Table]:
        chain = [evaluation.stays_table(decisions)]
        if examples and advice.EFFECT_FILES[0] in bundle.files:
            treated = evaluation.treated_at_t0(
                examples, self.predict(bundle, [it.arrays for it in examples]), bundle.manifest.parameters["threshold"]
            )
            if len(treated.outcomes):
                found = advice.estimate(bundle, treated.inputs)
                chain += evaluation.effect_tables(
                    treated, {"RepFlow-CFR": found.difference}, {"RepFlow-CFR": found.risks}
                )
        return chain

    def compare(self, train: Sequence[Example], test: Sequence[Example], training: Training) -> list[Table]:
        from wardwire.models.respiratory.comparison import compare

        return compare(train, test, training)
