"""The respiratory trigger on real ventilation onsets, beside gradient boosting on the same features.

It trains on set A of PhysioNet 2012 and tests on set B. Features end before the hour of the first MechVent, since FiO2
is charted with it. Stays end at 48 hours, so an hour counts only if its next 24 are within them.
RespRate is left out: this data has it only for stays that are never ventilated.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.physionet2012 import Stay, training_and_test
from benchmarks.troponins import data_folder
from wardwire.engine.cases import workers
from wardwire.mappings.catalogue import shipped
from wardwire.models.contract import Example, Features, Training
from wardwire.models.metrics import Ranking
from wardwire.models.respiratory.features import NAMES
from wardwire.models.respiratory.model import RespiratorySupport
from wardwire.models.respiratory.training import fit_trigger
from wardwire.simulator.hospital import START
from wardwire.timeline.facts import NOBODY, Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.identity import AsOf, Identifier, Person
from wardwire.timeline.instants import HOUR, MINUTE

PAIRS = (
    "ALP:alkaline_phosphatase ALT:alt AST:ast Albumin:albumin BUN:bun Bilirubin:bilirubin Creatinine:creatinine "
    "DiasABP:diastolic_bp FiO2:fio2 GCS:gcs Glucose:glucose HCO3:bicarbonate HCT:hematocrit HR:heart_rate K:potassium "
    "Lactate:lactate MAP:mean_bp Mg:magnesium NIDiasABP:diastolic_bp NIMAP:mean_bp NISysABP:systolic_bp Na:sodium "
    "PaCO2:pco2 PaO2:po2 Platelets:platelets SaO2:sao2 SysABP:systolic_bp Temp:temperature TroponinI:troponin_i "
    "TroponinT:troponin_t Urine:urine_output WBC:wbc Weight:weight pH:ph"
)
CONCEPTS = dict(pair.split(":") for pair in PAIRS.split())
FIO2 = [at for at, name in enumerate(NAMES) if name.startswith(("fio2", "sofa_respiratory")) or name == "sofa"]


def examples_of(stay: Stay) -> list[Example]:
    model, known = RespiratorySupport("respiratory"), stay.descriptors
    onset = min((minute // 60 for minute, name, _ in stay.rows if name == "MechVent"), default=None)
    details = {
        "birth_date": f"{2026 - int(known.get('Age', 60))}-01-01",
        "sex": {0: "female", 1: "male"}.get(known.get("Gender")),
    }
    facts = [
        Fact("patient", "", details=details),
        Fact("encounter", "stay", status="in-progress", observed_at=START, details={"location": "ICU"}),
    ]
    for minute, name, sent in stay.rows:
        if (concept := CONCEPTS.get(name)) and shipped().concepts[concept].admits(
            value := sent * (100 if name == "FiO2" else 1)
        ):
            facts.append(Fact("observation", "", observed_at=START + minute * MINUTE + 1, concept=concept, value=value))
    examples = []
    for hour in range(4, 25 if onset is None else min(onset, 24) + 1):
        now = START + hour * HOUR
        timeline = Timeline(
            Person((Identifier(NOBODY),), frozenset()), AsOf(now), [it for it in facts if (it.observed_at or 0) <= now]
        )
        if isinstance(found := model.features(timeline, *model.occasions(timeline)), Features):
            examples.append(
                Example(stay.record, stay.record, now, found.arrays, onset is not None and onset < hour + 24)
            )
    return examples


def without_fio2(examples: list[Example]) -> list[Example]:
    return [
        it._replace(arrays={"inputs": np.where(np.isin(range(len(NAMES)), FIO2), np.float32(0), it.arrays["inputs"])})
        for it in examples
    ]


def figures(train: list[Example], test: list[Example], suffix: str) -> dict[str, float]:
    known, unseen = (np.stack([it.arrays["inputs"] for it in some]) for some in (train, test))
    trigger, labels = fit_trigger(train, Training()), np.array([it.label for it in test])
    with torch.no_grad():
        ours = trigger.network(torch.from_numpy(unseen)).mean(0).numpy()
    # Its own early stopping would split by row, and so put one stay on both sides.
    boosting = HistGradientBoostingClassifier(
        learning_rate=0.03,
        max_iter=300,
        max_depth=4,
        min_samples_leaf=100,
        max_features=0.2,
        early_stopping=False,
        random_state=0,
    )
    varies = np.nan_to_num(known).std(0) > 0
    theirs = boosting.fit(known[:, varies], [it.label for it in train]).predict_proba(unseen[:, varies])[:, 1]
    caught = {it.episode for it, risk in zip(test, ours, strict=True) if it.label and risk >= trigger.threshold}
    found = {"stay_sensitivity": len(caught) / len({it.episode for it in test if it.label})}
    for name, scores in (("", ours), ("_boosting", theirs)):
        found |= {
            f"auroc{name}": Ranking(scores, labels).auroc(),
            f"pr_auc{name}": Ranking(scores, labels).average_precision(),
        }
    return {name + suffix: round(value, 4) for name, value in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data_folder("physionet-2012"))
    with workers(jobs=-1):
        train, test = (
            [it for found in Parallel(batch_size=200)(map(delayed(examples_of), stays)) for it in found]
            for stays in training_and_test(parser.parse_args().data)[1:]
        )
        runs = Parallel()(
            [
                delayed(figures)(train, test, ""),
                delayed(figures)(without_fio2(train), without_fio2(test), "_without_fio2"),
            ]
        )
    print(
        json.dumps(
            {"test_hours": len(test), "test_onsets": len({it.episode for it in test if it.label})} | runs[0] | runs[1]
        )
    )
