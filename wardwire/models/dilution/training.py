"""The paper's networks, ours, and the two rules that they have to beat."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from joblib import Parallel, delayed
from numpy.typing import NDArray
from torch import Tensor, nn

from wardwire.models.bundle import Trained
from wardwire.models.calibration import platt, require_both_outcomes
from wardwire.models.contract import Array, Example, Training
from wardwire.models.dilution.features import NAMES, PAPER
from wardwire.models.dilution.model import LEVELS, DilutionSettings
from wardwire.models.metrics import Floats, Ranking
from wardwire.models.networks import Standardize, bundle_files, check_device, load_weights, reproducibly
from wardwire.models.splits import patient_folds

_FOLDS, _RESTARTS = 5, 3
_WEIGHT_PENALTY = 0.25  # times the squared weights, beside the loss summed over all samples


class Shape(NamedTuple):
    inputs: tuple[str, ...]
    hidden: int
    levels: tuple[float, ...]  # the borders between its classes, in multiples of the range's top
    members: int = 1  # networks side by side, each fitted by itself, whose logits are averaged


SHAPES = {
    "trend": Shape(NAMES, 8, LEVELS, members=5),
    "paper": Shape(PAPER, 2, (1.0,)),
    "paper_factors": Shape(PAPER, 4, (1.0, 5.0)),
    "paper_stat": Shape((*PAPER, "stat"), 6, (1.0, 5.0)),
    "paper_no_event": Shape(PAPER[:3], 2, (1.0,)),
}


class Perceptron(nn.Module):
    """One layer of tanh units, and a softmax over how far over range the sample is."""

    calibration: Tensor
    at_least: Tensor  # [class, level]: whether all of a class is at or above a level

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.members = shape.members
        self.standardize = Standardize(len(NAMES))
        self.hidden = nn.Linear(len(NAMES), shape.members * shape.hidden)
        self.output = nn.Linear(shape.members * shape.hidden, len(shape.levels) + 1)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.register_buffer("at_least", (torch.tensor([0.0, *shape.levels])[:, None] >= torch.tensor(LEVELS)).float())

    def member_logits(self, inputs: Tensor) -> Tensor:
        """[member, item, class]"""
        units = torch.unflatten(torch.tanh(self.hidden(self.standardize(inputs))), 1, (self.members, -1))
        return units.transpose(0, 1) @ torch.unflatten(self.output.weight.T, 0, (self.members, -1)) + self.output.bias

    def logits(self, inputs: Tensor) -> Tensor:
        return self.member_logits(inputs).mean(0)

    def over_range_logit(self, inputs: Tensor) -> Tensor:
        logits = self.logits(inputs)
        return logits[:, 1:].logsumexp(-1) - logits[:, 0]

    def forward(self, inputs: Tensor) -> Tensor:
        over = torch.sigmoid(self.calibration[0] * self.over_range_logit(inputs) + self.calibration[1])
        return over[:, None] * (self.logits(inputs)[:, 1:].softmax(-1) @ self.at_least[1:])

    def garson(self) -> dict[str, float]:
        """Each input's share of the absolute weights into each unit, weighted by that unit's way out (Garson 1991)."""
        into = self.hidden.weight.detach().abs() * (self.standardize.inverse_scale > 0)
        # Adding a constant to all of a softmax's inputs changes nothing, so only their differences count.
        out = (self.output.weight - self.output.weight.mean(0)).detach().abs().sum(0)
        shares = out @ (into / into.sum(1, keepdim=True).clamp(min=1e-12))
        return {
            name: round(share, 3) for name, share in zip(NAMES, (shares / shares.sum()).tolist(), strict=True) if share
        }


def _possible_classes(examples: Sequence[Example], shape: Shape) -> NDArray[np.bool_]:
    """[example, class]. ">40" is in the class of 40 or any higher one, and a plain "yes" in any but the first."""
    ratios = [float(it.label) if it.value is None else it.value for it in examples]
    is_bound = np.array([it.is_lower_bound or (it.value is None and it.label) for it in examples])
    offset = np.arange(len(shape.levels) + 1) - np.searchsorted(shape.levels, ratios, side="right")[:, None]
    return np.where(is_bound[:, None], offset >= 0, offset == 0)


def _fit(inputs: Array, possible: NDArray[np.bool_], shape: Shape, training: Training) -> Perceptron:
    values, allowed = torch.from_numpy(inputs).to(training.device), torch.from_numpy(possible).to(training.device)

    def descend() -> tuple[float, Perceptron]:
        network = Perceptron(shape)
        if training.start_from:
            load_weights(network, training.start_from)
        network.to(training.device).standardize.fit(values)
        network.standardize.inverse_scale[[name not in shape.inputs for name in NAMES]] = 0
        optimizer = torch.optim.LBFGS(
            network.parameters(), max_iter=200, history_size=20, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            likelihood = network.member_logits(values).log_softmax(-1).masked_fill(~allowed, -1e4).logsumexp(-1).sum()
            penalty = network.hidden.weight.square().sum() + network.output.weight.square().sum()
            torch.autograd.backward(loss := (_WEIGHT_PENALTY * penalty - likelihood) / len(values))
            return loss

        optimizer.step(objective)  # type: ignore[no-untyped-call]
        return objective().item(), network.cpu()

    with reproducibly(training.seed):
        # So few units have poor local minima. Averaging evens those out, and a lone network takes its best start.
        starts = 1 if training.start_from or shape.members > 1 else _RESTARTS
        return min((descend() for _ in range(starts)), key=lambda it: it[0])[1]


def train(examples: Sequence[Example], training: Training, settings: DilutionSettings) -> Trained:
    require_both_outcomes(examples, _FOLDS)
    check_device(training.device)
    inputs, labels = np.stack([it.arrays["inputs"] for it in examples]), [it.label for it in examples]
    folds = patient_folds([(it.patient, it.label) for it in examples], _FOLDS, training.seed)
    contest = _Contest(inputs, np.array(labels), folds, settings)
    metrics = contest.rules()
    if training.variant in ("rule", "threshold"):
        cutoff = 1.0 if training.variant == "rule" else metrics["threshold_cutoff"]
        # The cutoff decides. The curve only puts a probability on it, for the reports.
        slope, intercept, _ = platt(inputs[:, 0], labels)
        threshold = 1 / (1 + math.exp(-slope * math.log(cutoff) - intercept))
        return Trained({}, {"cutoff": cutoff, "slope": slope, "intercept": intercept, "threshold": threshold}, metrics)

    shape = SHAPES[training.variant or "trend"]
    possible = _possible_classes(examples, shape)
    # One for each fold, and a last that leaves nothing out.
    *partial, network = Parallel()(
        delayed(_fit)(inputs[folds != k], possible[folds != k], shape, training) for k in range(_FOLDS + 1)
    )
    logits = np.empty(len(examples))
    for k, other in enumerate(partial):
        logits[folds == k] = other.over_range_logit(torch.from_numpy(inputs[folds == k])).detach().numpy()
    slope, intercept, chances = platt(logits, labels)
    network.calibration.copy_(torch.tensor([slope, intercept]))
    metrics = contest.figures("network", chances, chances > settings.break_even) | metrics
    metrics |= {f"garson_{name}": share for name, share in network.garson().items()}
    return Trained(
        bundle_files(network, {"inputs": torch.zeros(3, len(NAMES))}), {"threshold": settings.break_even}, metrics
    )


class _Contest:
    """Out-of-fold figures for each way of deciding, all behind the same guards."""

    def __init__(
        self, inputs: Array, labels: NDArray[np.bool_], folds: NDArray[np.int64], settings: DilutionSettings
    ) -> None:
        self._ratios, self._labels, self._folds = np.exp(inputs[:, 0].astype(float)), labels, folds
        self._allowed = (self._ratios > settings.prior_floor) & (
            inputs[:, 1] <= np.float32(math.log1p(settings.prior_max_hours))
        )
        self._gain = (
            np.where(labels, settings.minutes[1] - settings.minutes[0], -settings.needless_minutes) * self._allowed
        )

    def figures(self, name: str, scores: Floats, dilutes: NDArray[np.bool_]) -> dict[str, float]:
        dilutes = dilutes & self._allowed
        return {
            f"{name}_auroc": round(Ranking(scores, self._labels).auroc(), 4),
            f"{name}_sensitivity": round(float(dilutes[self._labels].mean()), 4),
            f"{name}_specificity": round(1 - float(dilutes[~self._labels].mean()), 4),
            f"{name}_minutes_saved": float(self._gain[dilutes].sum()),
        }

    def _best_cutoff(self, rows: NDArray[np.bool_]) -> float:
        cutoffs, step = np.unique(-self._ratios[rows], return_inverse=True)
        # Rounded down, so that the result that set it still reaches it.
        return math.floor(-cutoffs[np.bincount(step, self._gain[rows]).cumsum().argmax()] * 1e4 + 0.01) / 1e4 or 1.0

    def rules(self) -> dict[str, float]:
        cutoffs = np.array([self._best_cutoff(self._folds != k) for k in range(_FOLDS)])[self._folds]
        return (
            self.figures("rule", self._ratios, self._ratios >= 1)
            | self.figures("threshold", self._ratios, self._ratios >= cutoffs - 1e-6)
            | {"threshold_cutoff": self._best_cutoff(self._folds >= 0)}
        )
