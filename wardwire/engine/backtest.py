"""Judging a bundle on the site's own patients, other than those that it was trained on."""

from collections.abc import Sequence
from functools import partial
from random import Random

import msgspec
import numpy as np
from sqlalchemy import insert

from wardwire.engine.cases import Case, Cohort, patient_records, step
from wardwire.engine.clock import wall_time
from wardwire.engine.site import Site
from wardwire.engine.store import tables
from wardwire.engine.training import trained_on
from wardwire.models import evaluation
from wardwire.models.attribution import permutation_importance
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Model
from wardwire.models.evaluation import Json, Scored
from wardwire.timeline.instants import DAY, iso

_SAMPLE_FOR_IMPORTANCE = 1000


def as_row(model: Model, bundle: Bundle, case: Case) -> Scored:
    assert case.outcome is not None
    decision = case.decision
    probability = getattr(decision.result, "probability", None) or 0.0
    # An instruction has guards of its own. A risk is a warning even within the cool-down.
    is_warning = (
        decision.is_alert if decision.is_instruction else probability >= bundle.manifest.parameters["threshold"]
    )
    return Scored(
        case.patient,
        decision.episode,
        probability,
        model.baseline(case.arrays),
        case.outcome.happened,
        is_warning,
        case.strata,
    )


def backtest(site: Site, model: Model, bundle: Bundle, cohort: Cohort, *, labels_from: str) -> tuple[Json, list[Case]]:
    """The report, which names no patient, and the cases that it rests on."""
    labelled, attrition = cohort.labelled(patient_records(site))
    seen = trained_on(site, bundle.id)
    cases = [case for case in labelled if seen.isdisjoint(case.aliases)]
    attrition.append(step("Not seen in training", cases))
    rows = [as_row(model, bundle, case) for case in cases]
    counts, metrics = evaluation.assess(rows, model.settings.criteria)
    verdict, checks = evaluation.judge(counts, metrics, model.settings.criteria)
    followed = [
        it for it in cohort.cases if seen.isdisjoint(it.aliases) and it.decision.decided_at <= cohort.known_through
    ]
    tables_of_model = model.tables(
        bundle, [it.example() for it in cases] if metrics else [], [it.decision for it in followed]
    )
    report = {
        "model": model.name,
        "outcome": model.outcome.display,
        "intended_use": model.intended_use,
        "bundle": bundle.id,
        "provenance": bundle.manifest.provenance.model_dump(),
        "site": "test" if site.is_test else "production",
        "map_version": site.settle_maps().version,
        "labels": labels_from,
        "period": [iso(cases[at].decision.decided_at)[:10] for at in (0, -1)] if cases else None,
        "verdict": verdict,
        "criteria": checks,
        "attrition": [it._asdict() for it in attrition],
        "counts": counts,
        "threshold": bundle.manifest.parameters["threshold"],
        "baseline": model.baseline_name,
        "metrics": metrics,
        "load": load(followed),
        "tables": [it._asdict() for it in tables_of_model],
    }
    if metrics:
        sample = Random(0).sample(range(len(cases)), min(len(cases), _SAMPLE_FOR_IMPORTANCE))
        batch, outcomes = [dict(cases[at].arrays) for at in sample], np.array([rows[at].label for at in sample])
        importance = permutation_importance(
            partial(model.predict, bundle), model.feature_names, batch, outcomes, model.main_inputs(bundle)
        )
        report |= {"curves": evaluation.curves(rows), "subgroups": evaluation.subgroups(rows), "importance": importance}
    return report, cases


def load(cases: Sequence[Case]) -> Json:
    """A patient-day is a calendar day, in UTC, on which the model made a decision about that patient."""
    days = len({(case.patient, case.decision.decided_at // DAY) for case in cases})
    alerts = sum(case.decision.is_alert for case in cases)
    return {
        "patient_days": days,
        "alerts": alerts,
        "alerts_per_100_patient_days": round(100 * alerts / days, 1) if days else None,
        "not_scored_share": round(sum(not case.is_scored for case in cases) / len(cases), 4) if cases else None,
    }


def keep_report(site: Site, kind: str, report: Json) -> None:
    """In the database, where a promotion looks for it, since a file could be edited."""
    row = {
        "kind": kind,
        "model": report["model"],
        "bundle": report["bundle"],
        "at": wall_time(),
        "body": msgspec.json.encode(report),
    }
    with site.database.write() as connection:
        connection.execute(insert(tables.report), row)
