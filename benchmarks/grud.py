"""The ileus model's network and trainer on real data: death in hospital, from the first 48 hours in the ICU.

Inputs and settings were chosen on set A's cross-validation alone. PyPOTS is given the same inputs.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from benchmarks.physionet2012 import Stay, training_and_test
from benchmarks.troponins import data_folder
from wardwire.engine.cases import workers
from wardwire.models.grud import GruD
from wardwire.models.grud_training import Course, Regimen, fit, last_logits
from wardwire.models.metrics import Ranking
from wardwire.models.networks import reproducibly
from wardwire.models.splits import patient_folds

STEPS, HIDDEN, FOLDS = 12, 64, 10
SKEWED = "ALP ALT AST BUN Bilirubin Creatinine Glucose Lactate PaO2 Platelets TroponinI TroponinT Urine WBC".split()
PRESSURES = ["DiasABP", "MAP", "SysABP"]
OTHERS = "Albumin Cholesterol FiO2 GCS HCO3 HCT HR K MechVent Mg Na PaCO2 RespRate SaO2 Temp Weight pH".split()
NAMES = [*SKEWED, *PRESSURES, *(f"NI{name}" for name in PRESSURES), *OTHERS]
PLAUSIBLE = {"pH": (6.3, 8), "Temp": (25, 45), "Weight": (20, 300), "HR": (10, 300), "K": (1, 12)}
PLAUSIBLE |= {prefix + name: (10, 300) for name in PRESSURES for prefix in ("", "NI")}
# Too high and too low are both bad, so the distance from normal is an input of its own.
NORMAL = {"Na": 139, "Temp": 37.2, "pH": 7.41, "PaCO2": 42, "HCO3": 25, "WBC": np.log(10), "Glucose": np.log(120)}


def course(stay: Stay) -> Course:
    """Each 4 hours' mean, and for urine its sum. The loss is over the second day."""
    totals, counts = ({name: np.zeros(STEPS) for name in NAMES} for _ in range(2))
    for minute, name, value in stay.rows:
        low, high = PLAUSIBLE.get(name, (0, np.inf))
        if name in totals and low <= value <= high:
            totals[name][step := min(minute // 240, STEPS - 1)] += value
            counts[name][step] += 1
    counts["Urine"] = np.minimum(counts["Urine"], 1)
    series = {name: totals[name] / np.where(counts[name], counts[name], np.nan) for name in NAMES}
    series |= {name: np.log(series[name] + (20 if name == "Urine" else 0.1)) for name in SKEWED}
    series |= {f"NI{it}": np.where(np.isnan(series[it]), series[f"NI{it}"], series[it]) for it in PRESSURES}
    derived = [abs(series[name] - normal) for name, normal in NORMAL.items()]
    derived += [
        series["HR"] / series["NISysABP"],
        series["BUN"] - series["Creatinine"],
        np.heaviside(8 - series["GCS"], 1),
    ]
    known = stay.descriptors
    static = [
        known.get("Age", np.nan),
        known.get("Gender", np.nan),
        *(known.get("ICUType") == it for it in (1, 2, 3, 4)),
    ]
    values = np.stack([*series.values(), *derived], 1).astype(np.float32)
    return Course(values, np.array(static, np.float32), bool(stay.died), STEPS // 2)


def folds_of(courses: list[Course], folds: int) -> np.ndarray:
    return patient_folds([(str(at), it.label) for at, it in enumerate(courses)], folds, 0)


def trained(courses: list[Course], members: int) -> GruD:
    with reproducibly(0):
        network = GruD(courses[0].values.shape[1], len(courses[0].static), HIDDEN, members, steps_per_unit=6)
    network.scale_values.fit(torch.from_numpy(np.stack([it.values for it in courses])))
    network.scale_static.fit(torch.from_numpy(np.stack([it.static for it in courses])))
    fit(network, courses, folds_of(courses, FOLDS), Regimen(), 0)
    return network


def auroc(scores, courses: list[Course]) -> float:
    return round(Ranking(scores, [it.label for it in courses]).auroc(), 4)


def cross_validated(courses: list[Course]) -> float:
    folds, found = folds_of(courses, 5), []
    for k in range(5):
        train, test = ([it for it, fold in zip(courses, folds, strict=True) if (fold == k) == side] for side in (0, 1))
        found.append(auroc(last_logits(trained(train, 1), test)[0], test))
    return round(float(np.mean(found)), 4)


def beside_pypots(train: list[Course], test: list[Course]) -> dict[str, float]:
    """One network each, stopped early on the same tenth of the training stays."""
    started = time.perf_counter()
    network = trained(train, 1)
    seconds = time.perf_counter() - started

    def grid(courses: list[Course]) -> np.ndarray:
        values, static = (torch.from_numpy(np.stack([it[at] for it in courses])) for at in (0, 1))
        scaled = torch.where(values.isnan(), values, network.scale_values(values))
        return torch.cat([scaled, network.scale_static(static)[:, None].expand(-1, STEPS, -1)], -1).numpy()

    arrays, labels, is_check = (
        {"test": grid(test)},
        np.array([it.label for it in train], int),
        folds_of(train, FOLDS) == 0,
    )
    for name, rows in (("train", ~is_check), ("check", is_check)):
        arrays |= {name: grid(train)[rows], f"{name}_labels": labels[rows]}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "stays.npz", **arrays)
        peer = peers.run("pypots_grud", "fit", path, HIDDEN)
    return {
        "auroc_test_one_model": auroc(last_logits(network, test)[0], test),
        "auroc_test_pypots": auroc(peer["scores"], test),
        "fit_seconds": round(seconds, 1),
        "fit_seconds_pypots": round(peer["seconds"], 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data_folder("physionet-2012"))
    set_a, train, test = (
        [course(it) for it in stays if it.died is not None] for stays in training_and_test(parser.parse_args().data)
    )
    figures = {"trained_on": len(train), "tested_on": len(test), "auroc_set_a_cv": cross_validated(set_a)}
    with workers(jobs=-1):
        figures["auroc_test"] = auroc(last_logits(trained(train, FOLDS), test).sigmoid().mean(0), test)
    print(json.dumps(figures | beside_pypots(train, test)))
