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


class Course(NamedTuple):
    """One patient's sequence."""

    values: Array  # [step, feature], NaN where not observed
    static: Array
    label: bool
    first_scored: int  # the loss is over this step and those after it


@dataclass(frozen=True)
class Regimen:
    epochs: int = 40
    patience: int = 4
    batch: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    dropout: float = 0.2
    device: str = "cpu"


class _Batch(NamedTuple):
    rows: Tensor
    carried: Tensor
    age: Tensor
    static: Tensor
    scored: Tensor  # [batch, step]


def _batches(
    courses: Sequence[Course], size: int, device: str, rng: np.random.Generator | None = None
) -> Iterator[_Batch]:
    """Of like lengths, so that little is padding."""
    lengths = np.array([len(course.values) for course in courses])
    order = np.argsort(lengths + (rng.uniform(0, 6, len(lengths)) if rng else 0), kind="stable")
    starts = np.arange(0, len(order), size)
    for start in rng.permutation(starts) if rng else starts:
        rows = order[start : start + size]
        values = np.full((len(rows), lengths[rows].max(), courses[0].values.shape[1]), np.nan, np.float32)
        scored = np.zeros(values.shape[:2], np.float32)
        for at, row in enumerate(rows):
            values[at, : lengths[row]] = courses[row].values
            scored[at, courses[row].first_scored : lengths[row]] = 1
        filled = carry_forward(values)
        static = np.stack([courses[row].static for row in rows])
        yield _Batch(
            *(torch.from_numpy(it).to(device) for it in (rows, filled["carried"], filled["age"], static, scored))
        )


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
    device, rng = regimen.device, np.random.default_rng(seed)
    prevalence = float(np.mean([course.label for course in courses]))
    steps_per_batch = regimen.batch * np.mean([len(course.values) - course.first_scored for course in courses])

    def loss(of: list[Course], batch: _Batch, dropout: float) -> Tensor:
        labels = torch.tensor([of[row].label for row in batch.rows.tolist()], device=device)[:, None]
        logits = network.logits(batch.carried, batch.age, batch.static, dropout)[0]
        weights = batch.scored * torch.where(labels, 0.5 / prevalence, 0.5 / (1 - prevalence))
        targets = labels.float().expand_as(logits)
        return nn.functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")

    with reproducibly(seed):
        network.to(device)
        optimizer = torch.optim.AdamW(
            network.parameters(), regimen.learning_rate, weight_decay=regimen.weight_decay, fused=True
        )
        checks = list(_batches(held_out, 256, device))
        best, best_loss, best_epoch = network, float("inf"), 0
        # The weights that it starts from are a candidate too, so that a warm start cannot be made worse.
        for epoch in range(regimen.epochs + 1):
            with torch.no_grad():
                if (held_out_loss := sum(loss(held_out, batch, 0).item() for batch in checks)) < best_loss:
                    best, best_loss, best_epoch = copy.deepcopy(network), held_out_loss, epoch
            if epoch in (best_epoch + regimen.patience, regimen.epochs):
                break
            for batch in _batches(courses, regimen.batch, device, rng):
                optimizer.zero_grad()
                torch.autograd.backward(loss(courses, batch, regimen.dropout) / steps_per_batch)
                nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimizer.step()
    return best.cpu()


def last_logits(network: GruD, courses: Sequence[Course]) -> Tensor:
    """[member, course], at each course's last step."""
    found = torch.empty(len(network.readout), len(courses))
    with torch.no_grad():
        for batch in _batches(courses, 256, "cpu"):
            last = [len(courses[row].values) - 1 for row in batch.rows.tolist()]
            found[:, batch.rows] = network.logits(batch.carried, batch.age, batch.static)[:, range(len(last)), last]
    return found


def held_out_logits(network: GruD, courses: Sequence[Course], folds: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each course's last logit, from the member that did not train on it."""
    found = np.empty(len(courses), np.float32)
    for k in range(len(network.readout)):
        rows = np.flatnonzero(folds == k)
        found[rows] = last_logits(network.member(k), [courses[row] for row in rows.tolist()])[0].numpy()
    return found
