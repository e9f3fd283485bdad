"""The trigger, after Vent.io; then RepFlow-CFR on the stays that its out-of-fold risks bring to T0."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, dropout, silu

from wardwire.models.bundle import Bundle, Trained
from wardwire.models.calibration import platt, require_both_outcomes
from wardwire.models.contract import Example, Training
from wardwire.models.metrics import Floats, Ranking
from wardwire.models.networks import bundle_files, check_device, load_weights, reproducibly
from wardwire.models.respiratory import repflow
from wardwire.models.respiratory.advice import EFFECT_FILES
from wardwire.models.respiratory.evaluation import Treated, treated_at_t0
from wardwire.models.respiratory.features import MEASURES, NAMES
from wardwire.models.respiratory.layers import Dense, Gated, Regimen, fit_members, weighted_mean
from wardwire.models.respiratory.repflow import MEMBERS, Choice, RepFlowCfr
from wardwire.models.splits import patient_folds

SENSITIVITY = 0.6
FEWEST_IN_ARM = 30
_FEWEST_TO_FINE_TUNE = 5
_WIDTH, _SPARSITY = 64, 5e-3


class Trigger(nn.Module):
    calibration: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.inputs = Gated(MEMBERS, len(NAMES), len(MEASURES))
        self.first, self.second = Dense(MEMBERS, len(NAMES), _WIDTH, 0.5), Dense(MEMBERS, _WIDTH, _WIDTH // 2)
        self.readout = Dense(MEMBERS, _WIDTH // 2, 1)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def logits(self, inputs: Tensor) -> Tensor:
        """[member, row]"""
        hidden = dropout(silu(self.first(self.inputs(inputs))), 0.2, self.training)
        return torch.squeeze(self.readout(silu(self.second(hidden))), -1)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.sigmoid(self.calibration[0] * self.logits(inputs) + self.calibration[1])


class FittedTrigger(NamedTuple):
    network: Trigger
    risks: Floats  # out of fold
    threshold: float


def fit_trigger(examples: Sequence[Example], training: Training) -> FittedTrigger:
    require_both_outcomes(examples, MEMBERS)
    check_device(training.device)
    labels = [example.label for example in examples]
    folds = torch.from_numpy(patient_folds([(it.patient, it.label) for it in examples], MEMBERS, training.seed)).to(
        training.device
    )
    inputs = torch.from_numpy(np.stack([it.arrays["inputs"] for it in examples]))
    targets = torch.tensor(labels, dtype=torch.float32, device=training.device)

    def loss(rows: Tensor, weights: Tensor) -> Tensor:
        logits = network.logits(inputs[rows])
        found = weighted_mean(
            binary_cross_entropy_with_logits(logits, targets[rows].expand_as(logits), reduction="none"), weights
        )
        return found + network.training * _SPARSITY * network.first.input_norms()

    with reproducibly(training.seed):
        network = Trigger()
        if training.start_from:
            load_weights(network, training.start_from)
        else:
            network.inputs.fit(inputs)
        network.to(training.device)
        inputs = inputs.to(training.device)
        fit_members(
            network,
            loss,
            folds,
            Regimen(steps_between_checks=50, patience=3, batch=256, learning_rate=2e-3),
            torch.where(targets > 0, 1 / targets.sum(), 2 / (1 - targets).sum()),
        )
        with torch.no_grad():
            logits = torch.cat([network.logits(rows) for rows in torch.split(inputs, 4096)], 1)[
                folds, torch.arange(len(folds))
            ]
    slope, intercept, risks = platt(logits.cpu().numpy(), labels)
    network.cpu().calibration.copy_(torch.tensor([slope, intercept]))

    # A stay is caught if any hour of the day before its ventilation reaches the threshold.
    highest: dict[tuple[str, str], float] = {}
    for example, risk in zip(examples, risks.tolist(), strict=True):
        if example.label:
            highest[example.source, example.episode] = max(risk, highest.get((example.source, example.episode), 0))
    return FittedTrigger(
        network, risks, Ranking(list(highest.values()), [True] * len(highest)).threshold_for(SENSITIVITY)
    )


def fit_effect(treated: Treated, training: Training) -> tuple[RepFlowCfr, Choice] | None:
    """None with too few in either arm. A warm start keeps its scaling and its hyperparameters, as in the paper."""
    parent: Bundle | None = (
        training.start_from if training.start_from and EFFECT_FILES[1] in training.start_from.files else None
    )
    is_enough = min(treated.got_niv.sum(), (1 - treated.got_niv).sum()) >= (
        _FEWEST_TO_FINE_TUNE if parent else FEWEST_IN_ARM
    )
    if not is_enough or len(set(treated.outcomes.tolist())) < 2:
        return None
    with reproducibly(training.seed):
        network = RepFlowCfr(len(NAMES), len(MEASURES))
    choices: Sequence[Choice] = repflow.CHOICES
    if parent:
        load_weights(network, parent, EFFECT_FILES[1])
        choices = [Choice(**{name: parent.manifest.parameters[name] for name in asdict(Choice())})]
    else:
        network.cfr.inputs.fit(torch.from_numpy(treated.inputs))
    folds = patient_folds(zip(treated.patients, (treated.outcomes > 0).tolist(), strict=True), MEMBERS, training.seed)
    inputs, got_niv, outcomes, by_fold = (
        torch.from_numpy(it).to(training.device) for it in (treated.inputs, treated.got_niv, treated.outcomes, folds)
    )
    network, choice = repflow.fit(
        network.to(training.device), inputs, got_niv, outcomes, by_fold, choices, training.seed
    )
    return network.cpu(), choice


def train(examples: Sequence[Example], training: Training) -> Trained:
    trigger, sample = fit_trigger(examples, training), {"inputs": torch.zeros(3, len(NAMES))}
    treated = treated_at_t0(examples, trigger.risks, trigger.threshold)
    files, parameters = bundle_files(trigger.network, sample), {"threshold": round(trigger.threshold, 4)}
    if fitted := fit_effect(treated, training):
        files |= bundle_files(fitted[0], sample, EFFECT_FILES)
        parameters |= asdict(fitted[1])
    metrics = {
        "out_of_fold_auroc": round(Ranking(trigger.risks, [it.label for it in examples]).auroc(), 4),
        "stays_given_niv_after_t0": float(treated.got_niv.sum()),
        "stays_given_hfnc_after_t0": float((1 - treated.got_niv).sum()),
    }
    return Trained(files, parameters, metrics)
