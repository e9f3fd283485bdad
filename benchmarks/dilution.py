"""The dilution model against the rule "the last result was over range", on real serial troponins.

By default the model is trained and scored in folds by patient on hospital B. With --data, the shipped starter is
scored on that folder's hospital B. The examples take a site's path: HL7, import, replay, and the live guards.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.troponins import OVER_RANGE, Sample, data_folder, messages, read_samples
from wardwire.adapters.files import Item
from wardwire.engine import cases, replay
from wardwire.engine.config import Config
from wardwire.engine.importing import ingest
from wardwire.engine.registry import Deployment, make_bundle
from wardwire.engine.site import Site
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Training
from wardwire.models.metrics import Ranking
from wardwire.models.splits import patient_folds

FOLDS, MINUTES = 5, 12


def figures(scores, dilutes, is_over) -> dict[str, float]:
    return {
        "auroc": round(Ranking(scores, is_over).auroc(), 4),
        "sensitivity": round(float(dilutes[is_over].mean()), 4),
        "specificity": round(1 - float(dilutes[~is_over].mean()), 4),
        "minutes_saved": MINUTES * int(dilutes[is_over].sum() - dilutes[~is_over].sum()),
    }


def decide(samples: list[Sample], variant: str | None, seed: int) -> dict[str, tuple[float, bool]]:
    """For each sample's number, its chance and whether it is diluted. Without a variant, by the starter."""

    def stop(item, problem):
        raise SystemExit(f"a message was refused: {problem}")

    with Site.temporary(Config()) as site:
        ingest(site, (Item("hl7", raw) for raw in messages(samples)), "", stop)
        model = site.models["dilution"]
        histories = list(replay.cohort(site, model, site.settle_maps()))

        def replayed(bundle, some):
            return cases.gather(site, Deployment(model, bundle, "shadow"), some).cases

        if variant is None:
            decided = replayed(Bundle.load(model.starter), histories)
        else:
            known = [case for case in replayed(None, histories) if case.is_scored and case.outcome]
            folds, decided = patient_folds([(it.patient, it.outcome.happened) for it in known], FOLDS, seed), []
            for fold in range(FOLDS):
                examples = [case.example() for case, its in zip(known, folds, strict=True) if its != fold]
                kept_back = {case.decision.alias for case, its in zip(known, folds, strict=True) if its == fold}
                trained = model.train(examples, Training(seed, variant=variant))
                bundle = make_bundle(model, shipped(), trained, examples, origin="public", description="", seed=seed)
                decided += replayed(bundle, [history for history in histories if history.alias in kept_back])
    return {
        case.decision.anchor.details["placer"].removeprefix("P"): (
            case.decision.result.probability,
            case.decision.result.factor > 1,
        )
        for case in decided
        if case.is_scored
    }


def measure(samples: list[Sample], variant: str | None, seed: int) -> dict[str, object]:
    decided = decide(samples, variant, seed)
    repeats = [sample for sample in samples if sample.prior is not None]
    is_over, priors = np.array([it.value >= OVER_RANGE for it in repeats]), np.array([it.prior for it in repeats])
    # A sample that the model declines to score runs undiluted, and counts against it as the lowest chance.
    chances, dilutes = map(np.array, zip(*(decided.get(it.number, (0.0, False)) for it in repeats), strict=True))
    rule = figures(priors, priors >= OVER_RANGE, is_over)
    counts = {"samples": len(repeats), "over_range": int(is_over.sum())}
    counts["not_scored"] = sum(it.number not in decided for it in repeats)
    return figures(chances, dilutes, is_over) | {f"rule_{name}": value for name, value in rule.items()} | counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder that has a hospital_B.csv.gz")
    parser.add_argument("--variant", default="trend", help="which form to cross-validate")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    samples = read_samples((options.data or data_folder("physionet-2019")) / "hospital_B.csv.gz")
    print(json.dumps(measure(samples, None if options.data else options.variant, options.seed)))
