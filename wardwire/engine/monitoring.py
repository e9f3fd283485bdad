"""Watching a running model: its inputs against those of training, its load, and its results as outcomes come in."""

import numpy as np
from sqlalchemy import Connection

from wardwire.engine.backtest import as_row, keep_report, load
from wardwire.engine.cases import Case, outcome_of
from wardwire.engine.labels import Labels
from wardwire.engine.registry import Deployment
from wardwire.engine.roster import Roster, reports
from wardwire.engine.site import Site
from wardwire.engine.store import decisions
from wardwire.engine.store.facts import Facts
from wardwire.models import evaluation, profiles
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Model, Occasion
from wardwire.models.evaluation import Json
from wardwire.timeline.history import Timeline
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import DAY, Instant, iso

RECENT, MATURED = 7 * DAY, 180 * DAY
_MOST_DECISIONS = 10_000
_FEWEST_PATIENTS = 30  # below this, a week differs from any other by chance
_MOST_PSI, _MOST_MISSING, _MOST_ABSTENTIONS, _MOST_LOAD = 0.25, 0.25, 0.2, 2
# What chance alone adds to the index, at about its 99.9th percentile for five bins, times the number of patients.
_PSI_BY_CHANCE = 18


def monitor(site: Site, now: Instant) -> list[Json]:
    """Check each bundle that is running, and store what was found."""
    found = [_check(site, it, it.bundle, now) for it in Roster(site).deployments() if it.bundle]
    for report in found:
        keep_report(site, "monitoring", report)
    return found


def _check(site: Site, deployment: Deployment, bundle: Bundle, now: Instant) -> Json:
    model = deployment.model
    labels = Labels.read(site, site.folder / model.settings.labels) if model.settings.labels else None
    with site.database.read() as connection:
        recent = _cases(connection, model, bundle, now - RECENT, now)
        matured = _with_outcomes(
            site, connection, model, _cases(connection, model, bundle, now - MATURED, now), labels, now
        )
        validated = next((report["load"] for _, report in reversed(reports(connection, bundle.id))), None)
    with_inputs = [case for case in recent if case.arrays]
    patients = len({case.patient for case in with_inputs})
    inputs = np.array([profiles.latest(case.arrays) for case in with_inputs])
    drift = profiles.drift(bundle.manifest.reference, inputs) if with_inputs else {}
    rows = [as_row(model, bundle, case) for case in matured]
    counts, metrics = evaluation.assess(rows, model.settings.criteria)
    verdict, checks = evaluation.judge(counts, metrics, model.settings.criteria)

    alarms = [
        f"retrain: not met: {it['criterion']} (found {it['found']})" for it in checks if metrics and not it["met"]
    ]
    if patients >= _FEWEST_PATIENTS:
        alarms += _input_alarms(drift, patients)
    if validated and len({case.patient for case in recent}) >= _FEWEST_PATIENTS:
        alarms += _load_alarms(load(recent), validated)
    return {
        "model": model.name,
        "bundle": bundle.id,
        "mode": deployment.mode,
        "as_of": iso(now),
        "decisions": len(recent),
        "load": load(recent),
        "drift": drift,
        "performance": {"verdict": verdict, "counts": counts, "metrics": metrics},
        "alarms": alarms,
    }


def _cases(connection: Connection, model: Model, bundle: Bundle, since: Instant, now: Instant) -> list[Case]:
    """The last score on each occasion, or the reason that there was none."""
    stored = decisions.between(connection, bundle.id, since, now, _MOST_DECISIONS)
    last = {
        (decision.episode, decision.due_at): (decision, arrays)
        for decision, arrays in stored
        if not decision.amends or arrays
    }
    return [
        Case(
            it,
            arrays,
            str(it.person.name),
            it.person.aliases,
            None,
            model.closes_at(Occasion.of(it)),
            {},
        )
        for it, arrays in last.values()
    ]


def _with_outcomes(
    site: Site, connection: Connection, model: Model, cases: list[Case], labels: Labels | None, now: Instant
) -> list[Case]:
    patients, facts, mapper = site.patients(connection), Facts(), site.mapper(connection)
    found: list[Case] = []
    later: Timeline | None = None
    for case in sorted(cases, key=lambda case: case.decision.alias):
        if case.arrays and case.is_scored and case.closes_at <= now:
            if later is None or case.decision.alias not in later.person.aliases:
                patients.load([case.decision.alias])
                history = facts.history(connection, patients, case.decision.alias, mapper, model.inputs, now - MATURED)
                later = history.timeline(AsOf(now))
            if outcome := outcome_of(model, case.decision, later, labels):
                found.append(case._replace(outcome=outcome))
    return found


def _input_alarms(drift: dict[str, dict[str, float]], patients: int) -> list[str]:
    def inputs(names: list[str]) -> str:
        return ", ".join(dict.fromkeys(name.partition("=")[0] for name in names))

    lost = [name for name, it in drift.items() if it["missing"] - it["missing_in_training"] > _MOST_MISSING]
    moved = [
        name
        for name, it in drift.items()
        if it.get("psi", 0) > _MOST_PSI + _PSI_BY_CHANCE / max(patients * (1 - it["missing"]), 1)
    ]
    return [
        f"{text}: {inputs(names)}"
        for text, names in (("missing more often than in training", lost), ("drift", moved))
        if names
    ]


def _load_alarms(now: Json, validated: Json) -> list[str]:
    alarms = []
    if now["not_scored_share"] > (then := validated["not_scored_share"] or 0) + _MOST_ABSTENTIONS:
        alarms.append(f"not scored: {now['not_scored_share']:.0%} of decisions, against {then:.0%} in the backtest")
    rate = "alerts_per_100_patient_days"
    if now["alerts"] >= 10 and now[rate] > _MOST_LOAD * (validated[rate] or 0):
        alarms.append(f"alert load: {now[rate]} in 100 patient-days, against {validated[rate]} in the backtest")
    return alarms
