"""Fitting a GRU-D ensemble. Each member leaves out one fold, and stops early on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wardwire.models.contract import Array
from wardwire.models.grud import GruD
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
    patience: int = 5
    batch: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    dropout: float = 0.2


class _Batch(NamedTuple):
    rows: Tensor
    carried: Tensor
    age: Tensor
    static: Tensor
    scored: Tensor  # [batch, step]


def _batches(courses: Sequence[Course], size: int, rng: np.random.Generator | None = None) -> Iterator[_Batch]:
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
        yield _Batch(*map(torch.from_numpy, (rows, filled["carried"], filled["age"], static, scored)))


def fit(network: GruD, courses: Sequence[Course], folds: NDArray[np.int64], regimen: Regimen, seed: int) -> None:
    """Member k is fitted to the courses outside fold k, and ends with its best weights on that fold."""
    rng = np.random.default_rng(seed)
    members = len(network.readout)
    labels = torch.tensor([course.label for course in courses]).float()
    class_weights = torch.where(labels > 0, 0.5 / labels.mean(), 0.5 / (1 - labels.mean()))
    is_held_out = torch.from_numpy(folds) == torch.arange(members)[:, None]

    def losses(batch: _Batch, counts: Tensor, dropout: float) -> Tensor:
        logits = network.logits(batch.carried, batch.age, batch.static, dropout)
        targets = labels[batch.rows, None].expand_as(logits)
        by_step = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return ((by_step * batch.scored).sum(-1) * class_weights[batch.rows] * counts[:, batch.rows]).sum(-1)

    steps_per_batch = regimen.batch * np.mean([len(course.values) - course.first_scored for course in courses])
    optimizer = torch.optim.AdamW(network.parameters(), regimen.learning_rate, weight_decay=regimen.weight_decay)
    best = [parameter.detach().clone() for parameter in network.parameters()]
    best_loss, since_best = torch.full((members,), torch.inf), torch.zeros(members)
    for _ in range(regimen.epochs):
        for batch in _batches(courses, regimen.batch, rng):
            optimizer.zero_grad()
            torch.autograd.backward(losses(batch, ~is_held_out, regimen.dropout).sum() / steps_per_batch)
            # By value, since a norm over all weights would tie the members together.
            nn.utils.clip_grad_value_(network.parameters(), 0.5)
            optimizer.step()
        with torch.no_grad():
            loss = torch.stack([losses(batch, is_held_out, 0) for batch in _batches(courses, 256)]).sum(0)
            improved = loss < best_loss
            for kept, parameter in zip(best, network.parameters(), strict=True):
                kept[improved] = parameter[improved]
        best_loss, since_best = torch.minimum(loss, best_loss), torch.where(improved, 0, since_best + 1)
        if since_best.min() >= regimen.patience:
            break
    with torch.no_grad():
        for kept, parameter in zip(best, network.parameters(), strict=True):
            parameter.copy_(kept)


def last_logits(network: GruD, courses: Sequence[Course]) -> Tensor:
    """[member, course], at each course's last step."""
    found = torch.empty(len(network.readout), len(courses))
    with torch.no_grad():
        for batch in _batches(courses, 256):
            last = [len(courses[row].values) - 1 for row in batch.rows]
            found[:, batch.rows] = network.logits(batch.carried, batch.age, batch.static)[:, range(len(last)), last]
    return found
