"""Six GRU-D members on the paper's class-weighted loss, then calibration."""

from collections.abc import Sequence

import numpy as np
import torch

from wardwire.models.bundle import Trained
from wardwire.models.calibration import platt, require_both_outcomes
from wardwire.models.contract import Example, Training
from wardwire.models.grud import GruD
from wardwire.models.grud_training import Course, Regimen, fit, held_out_logits
from wardwire.models.ileus.features import DRUGS, MEASURES, SERIES_NAMES, STATIC_NAMES, STEP, STEPS_BEFORE
from wardwire.models.metrics import Ranking
from wardwire.models.networks import bundle_files, check_device, load_weights, reproducibly
from wardwire.models.splits import patient_folds
from wardwire.timeline.instants import DAY

MEMBERS = 6
_HIDDEN = 32
_ALERT_SENSITIVITY = 0.6  # at which the paper reports its flag rate
_CONTINUOUS = {"days_since_surgery", *MEASURES, "surgery_hours"}


def new_network() -> GruD:
    return GruD(len(SERIES_NAMES), len(STATIC_NAMES), _HIDDEN, MEMBERS, steps_per_unit=DAY / STEP)


def _course(example: Example) -> Course:
    return Course(example.arrays["values"], example.arrays["static"], example.label, STEPS_BEFORE + 1)


def train(examples: Sequence[Example], training: Training) -> Trained:
    require_both_outcomes(examples, MEMBERS)
    check_device(training.device)
    folds = patient_folds([(example.patient, example.label) for example in examples], MEMBERS, training.seed)
    # An episode's last decision before onset holds all its earlier steps, and the loss is over each of them.
    in_time = sorted(range(len(examples)), key=lambda at: examples[at].decided_at)
    last = list({examples[at].episode: at for at in in_time}.values())
    courses = [_course(examples[at]) for at in last]

    with reproducibly(training.seed):
        network = new_network()
    if training.start_from:
        load_weights(network, training.start_from)
    _fit_scaling(network, courses)
    fit(network, courses, folds[last], Regimen(device=training.device), training.seed)

    # Class weights inflate the raw output. Each decision is calibrated as it was known at its own time.
    with reproducibly(training.seed):
        logits = held_out_logits(network, [_course(example) for example in examples], folds)
    labels = [example.label for example in examples]
    slope, intercept, risks = platt(logits, labels)
    network.calibration.copy_(torch.tensor([slope, intercept]))
    ranking, shape = Ranking(risks, labels), (3, 5, len(SERIES_NAMES))
    sample = {"carried": torch.zeros(shape), "age": torch.ones(shape), "static": torch.zeros(3, len(STATIC_NAMES))}
    return Trained(
        bundle_files(network, sample),
        {"threshold": round(ranking.threshold_for(_ALERT_SENSITIVITY), 4)},
        {"out_of_fold_auroc": round(ranking.auroc(), 4)},
    )


def _fit_scaling(network: GruD, courses: Sequence[Course]) -> None:
    """After a warm start too, as the paper's parameter transfer does."""
    values, static = np.concatenate([it.values for it in courses]), np.stack([it.static for it in courses])
    # A drug that is not recorded was not given, so doses decay to none and not to their mean.
    doses = [name in DRUGS for name in SERIES_NAMES]
    values[:, doses] = np.nan_to_num(values[:, doses])
    network.scale_values.fit(torch.from_numpy(values), torch.tensor([name in _CONTINUOUS for name in SERIES_NAMES]))
    network.scale_static.fit(torch.from_numpy(static), torch.tensor([name in _CONTINUOUS for name in STATIC_NAMES]))
