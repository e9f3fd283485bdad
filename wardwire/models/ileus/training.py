"""Six GRU-D members on the paper's class-weighted loss, then calibration."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from wardwire.models.bundle import Bundle, Trained
from wardwire.models.calibration import platt, require_both_outcomes
from wardwire.models.contract import Example, Training
from wardwire.models.grud import GruD
from wardwire.models.grud_training import Course, Regimen, fit, held_out_logits
from wardwire.models.ileus.evaluation import ALERT_SENSITIVITY, last_of_episodes
from wardwire.models.ileus.features import DIAGNOSES, DRUGS, MEASURES, SERIES_NAMES, STATIC_NAMES, STEP
from wardwire.models.ileus.serving import HIDDEN, MEMBERS
from wardwire.models.metrics import Ranking
from wardwire.models.networks import bundle_files, check_device, load_weights, reproducibly
from wardwire.models.splits import patient_folds
from wardwire.timeline.instants import DAY

_CONTINUOUS = {"days_since_surgery", *MEASURES, "surgery_hours"}


def new_network(sources: int = 0) -> GruD:
    return GruD(len(SERIES_NAMES), len(STATIC_NAMES) + sources, HIDDEN, MEMBERS, steps_per_unit=DAY / STEP)


def course(example: Example) -> Course:
    """The loss is over every step, which is a prediction from what came before it."""
    return Course(example.arrays["values"], example.arrays["static"], example.label, 0)


def folds_of(examples: Sequence[Example], seed: int) -> NDArray[np.int64]:
    return patient_folds([(example.patient, example.label) for example in examples], MEMBERS, seed)


def starting_from(bundle: Bundle) -> GruD:
    load_weights(network := new_network(), bundle)
    return network


def fitted(examples: Sequence[Example], training: Training, start: GruD | None = None) -> dict[str, GruD]:
    """The ensemble for each source. They differ only if it is told each example's source."""
    require_both_outcomes(examples, MEMBERS)
    check_device(training.device)
    # An episode's last decision before onset holds all its earlier steps.
    last = [examples[at] for at in last_of_episodes(examples)]
    sources = sorted({example.source for example in examples})
    marks = dict(
        zip(sources, np.eye(len(sources), len(sources) * training.marks_sources, dtype=np.float32), strict=True)
    )
    courses = [course(it)._replace(static=np.r_[it.arrays["static"], marks[it.source]]) for it in last]
    with reproducibly(training.seed):
        network = copy.deepcopy(start) if start else new_network(len(sources) * training.marks_sources)
    _fit_scaling(network, courses)
    fit(network, courses, folds_of(last, training.seed), Regimen(device=training.device), training.seed)
    return {source: network.fold_static(torch.from_numpy(mark)) for source, mark in marks.items()}


def train(examples: Sequence[Example], training: Training) -> Trained:
    network = fitted(examples, training, starting_from(training.start_from) if training.start_from else None)[""]
    # Class weights inflate the raw output. Each of this site's decisions is calibrated as it was known at its time.
    last = [examples[at] for at in last_of_episodes(examples)]
    fold = dict(zip((it.patient for it in last), folds_of(last, training.seed), strict=True))
    own = [example for example in examples if not example.source]
    require_both_outcomes(own, MEMBERS)
    with reproducibly(training.seed):
        logits = held_out_logits(network, [course(it) for it in own], np.array([fold[it.patient] for it in own]))
    labels = [example.label for example in own]
    slope, intercept, risks = platt(logits, labels)
    network.calibration.copy_(torch.tensor([slope, intercept]))

    ranking = Ranking(risks, labels)
    sample = {name: torch.zeros(3, 5, len(SERIES_NAMES)) for name in ("carried", "mask", "gap")}
    sample |= {"static": torch.zeros(3, len(STATIC_NAMES)), "state": torch.zeros(3, MEMBERS * HIDDEN)}
    return Trained(
        bundle_files(network, sample),
        {"threshold": round(ranking.threshold_for(ALERT_SENSITIVITY), 4)},
        {"out_of_fold_auroc": round(ranking.auroc(), 4)},
    )


def _fit_scaling(network: GruD, courses: Sequence[Course]) -> None:
    """After a warm start too, as the paper's parameter transfer does."""
    values, static = np.concatenate([it.values for it in courses]), np.stack([it.static for it in courses])
    # A drug or a diagnosis that is not recorded is taken as absent, so these decay to none and not to their mean.
    counted = [name in DRUGS or name in DIAGNOSES for name in SERIES_NAMES]
    values[:, counted] = np.nan_to_num(values[:, counted])
    network.scale_values.fit(torch.from_numpy(values), torch.tensor([name in _CONTINUOUS for name in SERIES_NAMES]))
    network.scale_static.fit(torch.from_numpy(static), torch.zeros(static.shape[1], dtype=torch.bool))
