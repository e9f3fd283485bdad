"""RepFlow-CFR's error in individual effects, as root mean square on rows kept back (sqrt-PEHE), beside three others.

IHDP is Hill's (JCGS 2011), ACIC 2016 is Dorie et al.'s, and Twins is Almond, Chay and Lee's. Only observed outcomes
reach an estimator. CFR is the first stage of the same fit.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed

from benchmarks.troponins import data_folder
from scripts.make_starters import cases_from, spoken
from wardwire.engine.cases import workers
from wardwire.engine.training import Split
from wardwire.models.bundle import STARTERS, Bundle
from wardwire.models.contract import Training
from wardwire.models.metrics import Ranking
from wardwire.models.networks import reproducibly
from wardwire.models.respiratory import repflow
from wardwire.models.respiratory.baselines import baseline_effects
from wardwire.models.respiratory.comparison import run_trial
from wardwire.simulator import hospital
from wardwire.simulator.intensive import UNITS, IcuStay

KEYS = {"RepFlow-CFR": "pehe", "CFR": "pehe_cfr", "Causal forest": "pehe_causal_forest", "X-learner": "pehe_x_learner"}


class Problem(NamedTuple):
    inputs: np.ndarray
    treated: np.ndarray
    outcomes: np.ndarray
    effects: np.ndarray
    is_test: np.ndarray


def ihdp(folder: Path) -> Iterator[Problem]:
    for path in sorted(folder.glob("ihdp*.csv*")):
        rows = pd.read_csv(path)
        columns = rows.filter(regex=r"^x\d"), rows.treatment, rows.y_factual, rows.mu1 - rows.mu0, rows.split == "test"
        yield Problem(*(it.to_numpy() for it in columns))


def acic(folder: Path) -> Iterator[Problem]:
    for path in sorted(folder.glob("zymu_*")):
        inputs, rows = pd.get_dummies(pd.read_csv(next(folder.glob("x.csv*")))).to_numpy(float), pd.read_csv(path)
        seen = np.where(rows.z, rows.y1, rows.y0)
        yield Problem(inputs, rows.z.to_numpy(), seen, (rows.mu1 - rows.mu0).to_numpy(), np.arange(len(rows)) % 5 == 0)


def twins(folder: Path) -> Iterator[Problem]:
    """Which twin is seen is simulated, and depends on the covariates. The effect is that of one pair: -1, 0 or 1."""
    for path in folder.glob("twins*"):
        rows, rng = pd.read_csv(path).to_numpy(float), np.random.default_rng(0)
        inputs, died = rows[:, :-2], (rows[:, -2:] < 9999).astype(float)
        leaning = (inputs - inputs.mean(0)) / inputs.std(0) @ rng.normal(0, 0.15, inputs.shape[1])
        treated = rng.random(len(rows)) < 1 / (1 + np.exp(-leaning))
        yield Problem(
            inputs,
            treated,
            np.where(treated, died[:, 1], died[:, 0]),
            died[:, 1] - died[:, 0],
            rng.random(len(rows)) < 0.2,
        )


def errors(effects: dict[str, np.ndarray], truth: np.ndarray) -> dict[str, float]:
    return {KEYS[name]: round(float(np.sqrt(np.mean((it - truth) ** 2))), 4) for name, it in effects.items()}


def solve(problem: Problem) -> dict[str, float]:
    inputs, treated, outcomes = (torch.tensor(it[~problem.is_test], dtype=torch.float32) for it in problem[:3])
    unseen = torch.tensor(problem.inputs[problem.is_test], dtype=torch.float32)
    with reproducibly(0):
        network = repflow.RepFlowCfr(inputs.shape[1], is_binary=len(outcomes.unique()) == 2)
        folds = torch.randperm(len(inputs)) % repflow.MEMBERS
    network.cfr.inputs.fit(inputs)
    with workers(jobs=1):
        network = repflow.fit(network, inputs, treated, outcomes, folds, repflow.CHOICES, 0)[0]
    with torch.no_grad():
        effects = {
            name: it.mean(0).diff()[:, 0].numpy()
            for name, it in (("RepFlow-CFR", network(unseen)[0]), ("CFR", network.plain(unseen)))
        }
    known, others = (network.cfr.inputs.scale(it).numpy() for it in (inputs, unseen))
    return errors(
        effects | baseline_effects(known, treated.numpy(), outcomes.numpy(), others, 0),
        problem.effects[problem.is_test],
    )


def mean_errors(problems: list[Problem]) -> dict[str, float]:
    found = pd.DataFrame(Parallel()(map(delayed(solve), problems)))
    return {"replications": len(found)} | found.mean().round(4).to_dict()


def simulated(unit: str, stays: int, held_out: float, start_from: Bundle | None) -> dict[str, float]:
    """The whole chain, from messages. The truth includes the hidden confounder's part."""
    made = {patient.mrn: IcuStay(patient, rng, UNITS[unit]) for patient, rng in hospital.admissions(3, stays, seed=41)}
    events = sorted((event for stay in made.values() for event in stay.events()), key=lambda it: it.at)
    cases = cases_from("respiratory", spoken(events))[1]
    chosen = {case.patient for case in Split(held_out=held_out).training_cases(cases, b"")}
    train, test = ([it.example() for it in cases if (it.patient in chosen) == side] for side in (True, False))
    trial = run_trial(train, test, Training(start_from=start_from))
    truth = np.array([np.diff(made[name.partition("|")[2]].risks)[0] for name in trial.treated.patients])
    found, stated = trial.estimates, trial.estimates.is_clear
    shares = {
        "auc": Ranking(np.where(trial.treated.got_niv, *found.risks.T[::-1]), trial.treated.outcomes).auroc(),
        "bias": np.mean(found.difference - truth),
        "interval_holds_truth": np.mean(abs(found.difference - truth) <= found.margin),
        "preference_stated": stated.mean(),
        "stated_preference_right": np.mean(found.difference[stated] * truth[stated] > 0) if stated.any() else 0,
    }
    return (
        {"stays_tested": len(truth)}
        | errors(trial.differences, truth)
        | {name: round(float(it), 3) for name, it in shares.items()}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="IHDP replications; nothing else is then run")
    folder = parser.parse_args().data
    with workers(jobs=-1):
        if not (problems := list(ihdp(folder or data_folder("ihdp")))):
            parser.error("there is no ihdp*.csv there")
        figures = mean_errors(problems)
        if folder is None:
            print(json.dumps(figures), flush=True)
            figures |= {
                name: mean_errors(list(read(data_folder(name))))
                for name, read in (("acic-2016", acic), ("twins", twins))
            }
            runs = {
                "simulated": ("development", 3000, 0.3, None),
                "simulated_fine_tuned": ("external", 1000, 0.75, Bundle.load(STARTERS / "respiratory")),
            }
            figures |= zip(runs, Parallel()(delayed(simulated)(*it) for it in runs.values()), strict=True)
    print(json.dumps(figures))
