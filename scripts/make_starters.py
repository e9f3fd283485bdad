"""Rebuild the shipped starter bundles from a seed, through the same import and replay that a site's data takes."""

import sys
from collections.abc import Iterable

from benchmarks import troponins
from wardwire.adapters.files import Item
from wardwire.cli.common import progress
from wardwire.engine import cases, replay
from wardwire.engine.config import Config
from wardwire.engine.importing import ingest
from wardwire.engine.registry import Deployment, make_bundle
from wardwire.engine.site import Site
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import STARTERS
from wardwire.models.contract import Example, Model, Training
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS

SEED = 7
SURGERIES = 3000


def examples_from(name: str, messages: Iterable[bytes], **settings) -> tuple[Model, list[Example]]:
    def stop(item, problem):
        raise SystemExit(f"a training message was refused: {problem}")

    with Site.temporary(Config(models={name: settings})) as site:
        ingest(site, (Item("hl7", raw) for raw in progress(messages, "messages")), "", stop)
        model, mapper = site.models[name], site.settle_maps()
        histories = progress(replay.cohort(site, model, mapper), "patients")
        labelled, _ = cases.gather(site, Deployment(model, None, "shadow"), histories).labelled(0)
        return model, [case.example() for case in labelled]


def simulated_surgeries(patients: int, seed: int) -> Iterable[bytes]:
    events = hospital.simulate(cardiac=0, surgical=patients, seed=seed)
    return (raw for _, raw in hospital.speak(events, "hl7", DIALECTS["standard"]))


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
}


def main(names: list[str]) -> None:
    for name in names or RECIPES:
        messages, origin, description = RECIPES[name]
        model, examples = examples_from(name, messages())
        trained = model.train(examples, Training(SEED))
        bundle = make_bundle(model, shipped(), trained, examples, origin=origin, description=description, seed=SEED)
        bundle.save(STARTERS / name)
        print(f"{name}: bundle {bundle.id}, from {len(examples):,} decisions", flush=True)


if __name__ == "__main__":
    with cases.workers(jobs=-1):
        main(sys.argv[1:])
