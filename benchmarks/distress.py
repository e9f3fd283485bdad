"""The distress model at the paper's size, from stored timelines of simulated patients.

`feature_seconds` is from the database to the whole sparse matrix with its labels, in one process. `fit_seconds` is one
fit by scikit-learn's saga, at its default tolerance and the penalty that our tuning chose.
"""

import argparse
import json
import resource
import time
from collections.abc import Iterator

import msgspec
import numpy as np
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from wardwire.adapters.files import Item
from wardwire.cli.common import collect_garbage_seldom, progress
from wardwire.engine import cases, replay
from wardwire.engine.config import Config
from wardwire.engine.importing import ingest
from wardwire.engine.registry import Deployment
from wardwire.engine.site import Site
from wardwire.models.distress import elastic_net, training
from wardwire.models.distress.published import ODDS_RATIOS
from wardwire.models.distress.vocabulary import COLUMN
from wardwire.models.metrics import Ranking
from wardwire.models.splits import patient_folds
from wardwire.simulator import events, hospital
from wardwire.simulator.eye_clinic import eye_history
from wardwire.timeline.facts import Alias, Coding, Fact, Term
from wardwire.timeline.identity import Identifier
from wardwire.timeline.reading import Chart
from wardwire.timeline.systems import CONCEPTS, system_uri

PATIENTS, ENCOUNTERS = 40_326, 358_135


def facts_of(event: events.Event, key: str) -> Iterator[Fact]:
    """What the HL7 adapter makes of it. Two million messages would take far longer to import than to learn from."""
    times = {"observed_at": getattr(event, "onset", event.at), "known_at": event.at}
    match event:
        case events.Visit():
            details = {"class": "outpatient", "location": event.clinic}
            yield Fact("encounter", key, Term("encounter"), "in-progress", encounter=key, details=details, **times)
        case events.Diagnosis():
            details = {"role": "problem-list"} if event.is_problem else {}
            yield Fact("condition", key, Term("diagnosis", codings=(event.code,)), "active", details=details, **times)
        case events.Surgery():
            yield Fact("procedure", key, Term("procedure", codings=(event.code,)), "completed", **times)
        case events.Dose():
            yield Fact(
                "medication", key, Term("drug", codings=(Coding(system_uri("ATC"), event.atc),)), "completed", **times
            )
        case events.Results():
            for concept, text in event.values.items():
                term = Term("observation", codings=(Coding(CONCEPTS, concept),))
                yield Fact("observation", key + concept, term, "final", text=text, **times)


def charts(patients: int) -> Iterator[Item]:
    for number, admitted in enumerate(hospital.admissions(4, patients, seed=17)):
        story = list(
            eye_history(*admitted, visits=(number + 1) * ENCOUNTERS // PATIENTS - number * ENCOUNTERS // PATIENTS)
        )
        who = story[0].patient
        details = {
            "birth_date": who.birth_date,
            "sex": who.sex,
            "race": who.race,
            "marital_status": "SM"[who.is_married],
        }
        facts = [fact for at, event in enumerate(story) for fact in facts_of(event, f"sim|{who.mrn}|{at}")]
        chart = Chart(
            [Identifier(Alias(events.AUTHORITY, who.mrn), "MR")], [Fact("patient", who.mrn, details=details), *facts]
        )
        yield Item("operator", msgspec.json.encode(chart))


def stored_features(patients: int) -> tuple[dict, object, np.ndarray, list[str]]:
    with Site.temporary(Config()) as site:
        ingest(site, progress(charts(patients), "patients stored"), "", print)
        started, model = time.perf_counter(), site.models["distress"]
        with cases.workers(jobs=1):
            cohort = cases.gather(
                site, Deployment(model, None, "shadow"), replay.cohort(site, model, site.settle_maps())
            )
        examples = [case.example() for case in cohort.labelled(0)[0]]
        matrix = training.filled(matrix := training.as_matrix(examples), training.column_means(matrix))
        figures = {"patients": cohort.patients, "encounters": len(cohort.cases), "scored": len(examples)}
        figures["feature_seconds"] = round(time.perf_counter() - started, 1)
    return figures, matrix, np.array([it.label for it in examples], float), [it.patient for it in examples]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=PATIENTS)
    collect_garbage_seldom()
    figures, matrix, labels, patients = stored_features(parser.parse_args().patients)
    folds, started = patient_folds(zip(patients, labels > 0, strict=True), 6, 0), time.perf_counter()
    known, outcomes = matrix[folds < 5], labels[folds < 5]
    alpha, penalty, _ = elastic_net.tune(known, outcomes, folds[folds < 5])
    (fit,) = elastic_net.path(known, outcomes, alpha, [penalty])
    figures |= {"tuning_seconds": round(time.perf_counter() - started, 1), "alpha": alpha, "lambda": round(penalty, 5)}

    scaled, started = StandardScaler(with_mean=False).fit_transform(matrix), time.perf_counter()
    saga = LogisticRegression(solver="saga", l1_ratio=alpha, C=1 / (penalty * len(labels)), random_state=0).fit(
        scaled, labels
    )
    figures |= {"fit_seconds": round(time.perf_counter() - started, 1), "saga_epochs": int(saga.n_iter_[0])}

    exposed = np.bincount(matrix.indices, minlength=matrix.shape[1])
    planted = {
        name: fit.coefficients[COLUMN[name]]
        for name, it in ODDS_RATIOS.items()
        if it >= 1.2 and exposed[COLUMN[name]] >= 500
    }
    figures |= {
        "features": int((exposed > 0).sum()),
        "prevalence": round(labels.mean(), 4),
        "auroc": round(Ranking(fit.logits(matrix[folds == 5]), labels[folds == 5]).auroc(), 4),
        "planted": len(planted),
        "signs_recovered": int(sum(it > 0 for it in planted.values())),
        "signs_wrong": [name for name, it in planted.items() if it < 0],
        "shrunk_to_zero": [name for name, it in planted.items() if it == 0],
        "rank_correlation": round(spearmanr(list(planted.values()), [ODDS_RATIOS[name] for name in planted])[0], 3),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print(json.dumps({"simulated": True} | figures))
