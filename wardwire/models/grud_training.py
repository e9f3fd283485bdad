"""Fitting a GRU-D ensemble. Each member leaves out one fold, and stops early on it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from joblib import Parallel, delayed
from numpy.typing import NDArray
from torch import Tensor, nn

from wardwire.models.contract import Array
from wardwire.models.grud import GruD
from wardwire.models.networks import reproducibly
from wardwire.models.sequences import carry_forward

_MOST_AT_ONCE = 4096


class Course(NamedTuple):
    """One patient's sequence."""

    values: Array  # [step, feature], NaN where not observed
    static: Array
    label: bool
    first_scored: int  # the loss is over this step and those after it


@dataclass(frozen=True)
class Regimen:
    epochs: int = 40
    patience: int = 3
    batch: int = 64
    learning_rate: float = 1e-2
    weight_decay: float = 0.3
    dropout: float = 0.1
    averaged_epochs: float = 2  # what is kept is a running mean of the weights, over about this long
    device: str = "cpu"


class _Batch(NamedTuple):
    rows: Tensor
    inputs: tuple[Tensor, Tensor, Tensor, Tensor]
    scored: Tensor  # [batch, step]


class _Courses:
    """Laid end to end, so that a batch is one look-up."""

    def __init__(self, courses: Sequence[Course], device: str = "cpu") -> None:
        filled = [carry_forward(course.values) for course in courses]
        self._series = [torch.from_numpy(np.concatenate([it[name] for it in filled])).to(device) for name in filled[0]]
        self._static = torch.from_numpy(np.stack([course.static for course in courses])).to(device)
        self._first = torch.tensor([course.first_scored for course in courses])
        self.lengths = torch.tensor([len(course.values) for course in courses])
        self._starts, self._device = self.lengths.cumsum(0) - self.lengths, device

    def batches(self, size: int, *, shuffled: bool = False) -> Iterator[_Batch]:
        """Of like lengths, so that little is padding."""
        jitter = 6 * torch.rand(len(self.lengths)) if shuffled else 0
        groups = torch.split((self.lengths + jitter).argsort(stable=True), size)
        for at in torch.randperm(len(groups)).tolist() if shuffled else range(len(groups)):
            rows = groups[at]
            lengths = self.lengths[rows, None]
            steps = torch.arange(int(lengths.max()))
            where = self._starts[rows, None] + torch.minimum(steps, lengths - 1)
            scored = (steps >= self._first[rows, None]) & (steps < lengths)
            carried, mask, gap = (it[where] for it in self._series)
            yield _Batch(rows, (carried, mask, gap, self._static[rows]), scored.to(self._device))


def fit(ensemble: GruD, courses: Sequence[Course], folds: NDArray[np.int64], regimen: Regimen, seed: int) -> None:
    """Member k goes on from its weights, on the courses outside fold k."""
    tasks = (
        delayed(_fit_member)(
            ensemble.member(k),
            [course for course, fold in zip(courses, folds, strict=True) if fold != k],
            [course for course, fold in zip(courses, folds, strict=True) if fold == k],
            regimen,
            seed * 1000 + k,
        )
        for k in range(len(ensemble.readout))
    )
    members = Parallel()(tasks)
    with torch.no_grad():
        for name, parameter in ensemble.named_parameters():
            parameter.copy_(torch.cat([member.get_parameter(name) for member in members]))


def _fit_member(network: GruD, courses: list[Course], held_out: list[Course], regimen: Regimen, seed: int) -> GruD:
    device = regimen.device
    prevalence = float(np.mean([course.label for course in courses]))
    steps_per_batch = regimen.batch * np.mean([len(course.values) - course.first_scored for course in courses])
    labels, held_out_labels = (torch.tensor([it.label for it in some], device=device) for some in (courses, held_out))

    def loss(of: GruD, batch: _Batch, all_labels: Tensor, dropout: float) -> Tensor:
        logits, targets = of.logits(*batch.inputs, dropout=dropout)[0][0], all_labels[batch.rows, None]
        weights = batch.scored * torch.where(targets, 0.5 / prevalence, 0.5 / (1 - prevalence))
        return nn.functional.binary_cross_entropy_with_logits(
            logits, targets.float().expand_as(logits), weights, reduction="sum"
        )

    with reproducibly(seed):
        network.to(device)
        averaged, share = copy.deepcopy(network), min(regimen.batch / (len(courses) * regimen.averaged_epochs), 1)
        weights, means = list(network.parameters()), list(averaged.parameters())
        optimizer = torch.optim.AdamW(weights, regimen.learning_rate, weight_decay=regimen.weight_decay, fused=True)
        lessons, checks = _Courses(courses, device), list(_Courses(held_out, device).batches(256))
        best, best_loss, best_epoch = network, float("inf"), 0
        # The weights that it starts from are a candidate too, so that a warm start cannot be made worse.
        for epoch in range(regimen.epochs + 1):
            with torch.no_grad():
                if (found := sum(loss(averaged, it, held_out_labels, 0).item() for it in checks)) < best_loss:
                    best, best_loss, best_epoch = copy.deepcopy(averaged), found, epoch
            if epoch in (best_epoch + regimen.patience, regimen.epochs):
                break
            for batch in lessons.batches(regimen.batch, shuffled=True):
                optimizer.zero_grad()
                torch.autograd.backward(loss(network, batch, labels, regimen.dropout) / steps_per_batch)
                nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                optimizer.step()
                with torch.no_grad():
                    for mean, weight in zip(means, weights, strict=True):
                        mean.lerp_(weight, share)
    return best.cpu()


def last_logits(network: GruD, courses: Sequence[Course]) -> Tensor:
    """[member, course], at each course's last step."""
    found = torch.empty(len(network.readout), len(courses))
    with torch.no_grad():
        for start in range(0, len(courses), _MOST_AT_ONCE):
            some = _Courses(courses[start : start + _MOST_AT_ONCE])
            for rows, inputs, _ in some.batches(128):
                found[:, start + rows] = network.logits(*inputs)[0][:, torch.arange(len(rows)), some.lengths[rows] - 1]
    return found


def held_out_logits(network: GruD, courses: Sequence[Course], folds: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each course's last logit, from the member that did not train on it."""
    found = np.empty(len(courses), np.float32)
    for k in range(len(network.readout)):
        rows = np.flatnonzero(folds == k)
        found[rows] = last_logits(network.member(k), [courses[row] for row in rows.tolist()])[0].numpy()
    return found
