"""The evening before an eye-clinic visit, and at its check-in: whether to offer a screen for depression and anxiety."""

from collections.abc import Collection, Mapping, Sequence
from datetime import time
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal
from zoneinfo import ZoneInfo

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
from wardwire.models.distress import evaluation, phenotype, vocabulary
from wardwire.models.distress.areas import read_areas
from wardwire.models.distress.features import EVER, Moment, Record, day_of, first_known, local_instant, race_of
from wardwire.models.distress.vocabulary import COLUMN, NAMES, in_words, specialty_of
from wardwire.timeline.facts import Coding, Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAY, HOUR, Instant
from wardwire.timeline.results import Decision, NotScored, Risk

OPT_OUT = "screening_opt_out"
_EYE_DISEASES = {
    "eye:open_angle_glaucoma": "Open-angle glaucoma",
    "eye:diabetic_retinopathy": "Diabetic retinopathy",
    "eye:macular_degeneration": "Macular degeneration",
    "ccs:86": "Cataract",
}
_MOST_REASONS = 5
_HISTORY = [column for name, column in COLUMN.items() if name.startswith("problem:") and name.endswith("5 years")]


class DistressSettings(Settings):
    timezone: ZoneInfo = ZoneInfo("UTC")  # the site's, unless it is set here
    nightly_at: time = time(20)
    min_history_days: int = Field(default=365, ge=0)
    use_race: bool = True
    zip_table: Path | None = None
    specialties: dict[Literal[*vocabulary.SPECIALTIES], frozenset[str]] = Field(default_factory=dict)  # type: ignore[valid-type]


class PsychiatricDistress(Model):
    outcome = Coding("urn:wardwire:outcome", "distress-screen", "Pre-screen for depression or anxiety")
    feature_version = 1
    feature_names = MappingProxyType({"inputs": NAMES})
    intended_use = (
        "For adults at an eye clinic: how likely the record is to show depression or anxiety within 180 days. "
        "It is a prompt to offer a screening questionnaire, and never a diagnosis."
    )
    baseline_name = "depression or anxiety on the problem list"
    starter = STARTERS / "distress"
    triggers = frozenset({("encounter", ""), ("appointment", "")})
    is_scheduled = is_sensitive = True
    variants: ClassVar[tuple[str, ...]] = ("elastic_net", "calibrate")
    settings_type = DistressSettings
    settings: DistressSettings
    inputs = Inputs(
        recent=frozenset(),
        lookback=3 * DAY,
        lasting=frozenset({OPT_OUT, *vocabulary.CODED, *vocabulary.HABITS, *phenotype.GROUPS, *_EYE_DISEASES}),
        all_diagnoses=True,
    )

    def __init__(self, name: str, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, settings)
        self._zone = self.settings.timezone
        self._areas = read_areas(self.settings.zip_table) if self.settings.zip_table else {}
        self._named = {place: name for name, places in self.settings.specialties.items() for place in places}

    def specialty(self, fact: Fact) -> str | None:
        location, codings = fact.details.get("location") or "", fact.term.codings
        if self._named and (
            named := next(filter(None, map(self._named.get, [location, *(it.code for it in codings)])), None)
        ):
            return str(named)
        found = specialty_of(location) or specialty_of(
            " ".join([*(it.display or it.code for it in codings), fact.details.get("class") or ""])
        )
        # Once a site has listed its eye clinics, no other place is one.
        return None if found == "ophthalmology" and found in self.settings.specialties else found

    def opens(self, fact: Fact) -> bool:
        return fact.details.get("class") not in ("inpatient", "emergency") and self.specialty(fact) == "ophthalmology"

    def _record(self, timeline: Timeline) -> Record:
        return timeline.remember(self, lambda: Record(timeline, self._zone, self.specialty))

    def _visits(self, timeline: Timeline) -> list[tuple[Occasion, Instant]]:
        """One for each day: its latest occasion, with the time from which that is due."""
        by_day: dict[int, list[Fact]] = {}
        for fact in timeline.milestones:
            if fact.kind in ("encounter", "appointment") and fact.observed_at is not None and self.opens(fact):
                by_day.setdefault(day_of(fact.observed_at, self._zone), []).append(fact)
        found = []
        for day, facts in by_day.items():
            anchor = min(facts, key=lambda it: (it.kind != "appointment", first_known(it)))
            # History learns of a visit only after a delay, and of a bare date only the next day.
            expires_at = local_instant(day + 1, time(), self._zone) + 3 * HOUR
            if any(it.status not in ("planned", "booked") for it in facts):
                found.append((Occasion(anchor, anchor.observed_at or 0, expires_at), first_known(anchor)[0]))
            else:
                evening = local_instant(day - 1, self.settings.nightly_at, self._zone)
                found.append((Occasion(anchor, evening, expires_at), evening))
        return found

    def occasions(self, timeline: Timeline) -> list[Occasion]:
        if timeline.has_died or _has_opted_out(timeline):
            return []
        return [it for it, due_from in self._visits(timeline) if due_from <= timeline.now < it.expires_at]

    def exclusion(self, timeline: Timeline) -> str:
        if _has_opted_out(timeline):
            return "the patient has opted out"
        return "the patient has died" if timeline.has_died else "there is no eye-clinic visit today or tomorrow"

    def next_due(self, timeline: Timeline) -> Instant | None:
        return min((due_from for _, due_from in self._visits(timeline) if due_from > timeline.now), default=None)

    def is_overtaken(self, timeline: Timeline, decision: Decision) -> bool:
        return _has_opted_out(timeline)

    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored:
        return self._features(timeline, occasion, EVER)

    def _features(self, timeline: Timeline, occasion: Occasion, known: Moment) -> Features | NotScored:
        record, start, settings = self._record(timeline), occasion.anchor.observed_at or 0, self.settings
        if (age := timeline.age_at(start)) is not None and age < 18:
            return NotScored("the patient is under 18")
        if record.had_distress(start, known):
            return NotScored("the record of the past 180 days already meets the definition of distress")
        if record.days_of_history(start, known) < settings.min_history_days:
            return NotScored(f"the record goes back less than {settings.min_history_days} days")
        return record.features(start, known, age, self._areas, use_race=settings.use_race)

    def in_hindsight(self, timeline: Timeline) -> list[tuple[Occasion, Instant, Features | NotScored]] | None:
        visits, patient = self._visits(timeline), timeline.patient
        if (
            timeline.series(OPT_OUT)
            or (patient and patient.status)
            or any(it.anchor.kind == "appointment" or it.anchor.status == "planned" for it, _ in visits)
        ):
            return None
        return [
            (it, at, self._features(timeline, it, first_known(it.anchor))) for it, at in visits if at < it.expires_at
        ]

    def _parts(self, bundle: Bundle, arrays: Arrays) -> Array:
        """What each feature adds to the log odds."""
        inputs, learned = arrays["inputs"], bundle.weights
        return np.asarray(np.where(np.isnan(inputs), learned["means"], inputs) * learned["coefficients"], np.float32)

    def predict(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        logits, learned = (
            np.array([self._parts(bundle, it).sum(dtype=float) for it in batch]),
            bundle.manifest.parameters,
        )
        return np.asarray(1 / (1 + np.exp(-learned["slope"] * logits - learned["intercept"])), np.float32)

    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Risk:
        score, learned = float(self.predict(bundle, [features.arrays])[0]), bundle.manifest.parameters
        parts, reasons = self._parts(bundle, features.arrays), dict[str, float]()
        # Who the patient is, is not given as a reason. A group's windows are one reason, named by the shortest.
        for group, windows in zip(
            vocabulary.GROUPS, parts[: 3 * len(vocabulary.GROUPS)].reshape(-1, 3).tolist(), strict=True
        ):
            if sum(windows) > 0.05:
                reasons[
                    next(f"{group}={name}" for name, part in zip(vocabulary.WINDOWS, windows, strict=True) if part > 0)
                ] = sum(windows)
        named = "; ".join(map(in_words, sorted(reasons, key=lambda it: -reasons[it])[:_MOST_REASONS]))
        is_over = score >= learned["threshold"]
        rationale = (
            "Consider offering a screening questionnaire."
            if is_over
            else "No screen is prompted, which does not rule distress out."
        )
        rationale += " This is not a diagnosis." + (f" Reasons in the record: {named}." if named else "")
        if not learned["is_calibrated"]:
            rationale += " The model is partial and uncalibrated, so it gives a rank and no probability."
        band: Literal["low", "moderate", "high"] = (
            "high" if score >= learned["high_band"] else "moderate" if is_over else "low"
        )
        return Risk(
            score,
            self.closes_at(occasion),
            rationale=rationale,
            band=band,
            is_calibrated=bool(learned["is_calibrated"]),
        )

    def closes_at(self, occasion: Occasion) -> Instant:
        return occasion.expires_at + phenotype.WINDOW_DAYS * DAY

    def label(self, later: Timeline, occasion: Occasion) -> Outcome | None:
        record, start = self._record(later), occasion.anchor.observed_at or 0
        if not record.has_distress(start):
            return Outcome(False)
        return Outcome(True, details={"is_new": not record.has_psychiatric_history(start)})

    def baseline(self, arrays: Arrays) -> float:
        return float(arrays["inputs"][_HISTORY].sum())

    def strata(self, later: Timeline, occasion: Occasion) -> dict[str, str]:
        visit, start = occasion.anchor, occasion.anchor.observed_at or 0
        coded = later.remember(
            "eye diseases", lambda: [it for it in later.of_kind("condition") if it.groups & _EYE_DISEASES.keys()]
        )
        near = {group for it in coded if abs((it.observed_at or 0) - start) <= 30 * DAY for group in it.groups}
        return {
            "Subspecialty": visit.details.get("location") or visit.term.display or "unknown",
            "Eye disease": next((name for group, name in _EYE_DISEASES.items() if group in near), "None of four"),
            "Race": later.remember("race", lambda: race_of(later.patient)) or "unknown",
        }

    def train(self, examples: Sequence[Example], training: Training) -> Trained:
        from wardwire.models.distress.training import train

        return train(examples, training)

    def main_inputs(self, bundle: Bundle) -> Collection[str]:
        return {NAMES[at].partition("=")[0] for at in np.argsort(-np.abs(bundle.weights["coefficients"]))[:25]}

    def tables(self, bundle: Bundle, examples: Sequence[Example], decisions: Sequence[Decision]) -> list[Table]:
        ratios = evaluation.odds_ratio_tables(bundle.weights["coefficients"], examples)
        if not examples:
            return ratios
        scores = self.predict(bundle, [it.arrays for it in examples])
        return [
            evaluation.accuracy_table("Accuracy", "", examples, {"This bundle": scores}),
            evaluation.subgroup_table(examples, {"": scores}),
            *ratios,
        ]

    def compare(self, train: Sequence[Example], test: Sequence[Example], training: Training) -> list[Table]:
        from wardwire.models.distress.comparison import compare

        return compare([*train, *test], training.seed)


def _has_opted_out(timeline: Timeline) -> bool:
    """An answer that cannot be read counts as yes."""
    answers = [it for it in timeline.of_kind("observation") if it.candidate == OPT_OUT]
    return bool(answers) and (answers[-1].concept is None or answers[-1].text != "No")
