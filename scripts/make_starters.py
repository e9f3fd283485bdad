"""Rebuild the shipped starter bundles from a seed, through the same import and replay that a site's data takes."""

import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.special import expit

from benchmarks import troponins
from wardwire.adapters.files import Item
from wardwire.cli.common import progress
from wardwire.engine import cases, replay
from wardwire.engine.cases import Case
from wardwire.engine.config import Config
from wardwire.engine.importing import ingest
from wardwire.engine.registry import Deployment, make_bundle
from wardwire.engine.site import Site
from wardwire.mappings.catalogue import SiteMaps, shipped
from wardwire.models.bundle import STARTERS, Trained
from wardwire.models.contract import Example, Model, Training
from wardwire.models.distress import training as distress
from wardwire.models.distress.published import INTERCEPT_ODDS, ODDS_RATIOS
from wardwire.models.metrics import Ranking
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.simulator.events import Event
from wardwire.simulator.eye_clinic import eye_history

SEED = 7
SURGERIES, ICU_STAYS, EYE_PATIENTS = 2000, 4000, 1000


def cases_from(
    name: str, messages: Iterable[bytes], maps: SiteMaps | None = None, **settings
) -> tuple[Model, list[Case]]:
    def stop(item, problem):
        raise SystemExit(f"a training message was refused: {problem}")

    with Site.temporary(Config(models={name: settings}), maps) as site:
        ingest(site, (Item("hl7", raw) for raw in progress(messages, "messages")), "", stop)
        model, mapper = site.models[name], site.settle_maps()
        histories = progress(replay.cohort(site, model, mapper), "patients")
        return model, cases.gather(site, Deployment(model, None, "shadow"), histories).labelled(0)[0]


def examples_from(name: str, messages: Iterable[bytes], **settings) -> tuple[Model, list[Example]]:
    model, labelled = cases_from(name, messages, **settings)
    return model, [case.example() for case in labelled]


def spoken(events: Iterable[Event]) -> Iterable[bytes]:
    return (raw for _, raw in hospital.speak(events, "hl7", DIALECTS["standard"]))


def simulated_surgeries(patients: int, seed: int) -> Iterable[bytes]:
    return spoken(hospital.simulate(surgical=patients, seed=seed))


def real_troponins() -> Iterable[bytes]:
    return troponins.messages(troponins.read_samples(troponins.data_folder("physionet-2019") / "hospital_B.csv.gz"))


RECIPES = {
    "dilution": (
        real_troponins,
        "public",
        "Serial troponin I of hospital B in the PhysioNet/CinC Challenge 2019 (Reyna et al., doi:10.13026/v64v-d857, "
        "CC BY 4.0), with 40 ng/mL and more as over range. The data has neither the cardiac event nor the cardiac "
        "ICU flag, and no STAT priority, so those inputs have no effect.",
    ),
    "ileus": (
        lambda: simulated_surgeries(SURGERIES, SEED),
        "simulator",
        f"{SURGERIES} simulated colorectal resections. It shows that the path works, and says nothing about patients.",
    ),
    "respiratory": (
        lambda: spoken(hospital.simulate(icu=ICU_STAYS, seed=SEED)),
        "simulator",
        f"{ICU_STAYS} simulated ICU stays. It shows that the path works, and says nothing about patients.",
    ),
    "distress": (
        lambda: spoken(it for admitted in hospital.admissions(4, EYE_PATIENTS, SEED) for it in eye_history(*admitted)),
        "simulator",
        "Partial and uncalibrated: the 33 published odds ratios of the paper's 292. Its rank bands are cut on "
        f"{EYE_PATIENTS} simulated patients.",
    ),
}


def published_odds_ratios(model: Model, examples: list[Example]) -> Trained:
    coefficients = np.log([ODDS_RATIOS.get(name, 1) for name in model.feature_names["inputs"]])
    means = distress.column_means(matrix := distress.as_matrix(examples))
    scores = expit(distress.filled(matrix, means) @ coefficients + np.log(INTERCEPT_ODDS))
    ranking = Ranking(scores, [it.label for it in examples])
    packed = distress.packed(coefficients, means, ranking, slope=1, intercept=np.log(INTERCEPT_ODDS), is_calibrated=0)
    return replace(packed, metrics={})


def main(names: list[str]) -> None:
    for name in names or RECIPES:
        messages, origin, description = RECIPES[name]
        model, examples = examples_from(name, messages())
        trained = (
            published_odds_ratios(model, examples) if name == "distress" else model.train(examples, Training(SEED))
        )
        bundle = make_bundle(model, shipped(), trained, examples, origin=origin, description=description, seed=SEED)
        bundle.save(STARTERS / name)
        print(f"{name}: bundle {bundle.id}, from {len(examples):,} decisions", flush=True)


if __name__ == "__main__":
    with cases.workers(jobs=-1):
        main(sys.argv[1:])
