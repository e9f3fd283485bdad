"""What the trigger and RepFlow-CFR share: the gated inputs, and an ensemble whose members train side by side."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn

from wardwire.models.networks import Standardize

# From some rows, and each member's weight for each of them, to each member's mean loss.
Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
_MOST_AT_ONCE = 4096


class Dense(nn.Module):
    """A layer for each member: [member, row, inputs] or [row, inputs] to [member, row, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int, gain: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * gain / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return rows @ self.weight + self.bias

    def input_norms(self) -> Tensor:
        """Each member's group lasso, which lets it drop an input whole."""
        return self.weight.square().sum(-1).add(1e-8).sqrt().sum(-1)


class Gated(nn.Module):
    """Z-scores, in which a measurement fades towards the mean at a rate that is learned for it.

    The first columns are the values, baselines, trends and hours since measured, of `measures` measurements.
    """

    def __init__(self, members: int, width: int, measures: int) -> None:
        super().__init__()
        self.scale, self.measures = Standardize(width), measures
        self.log_rate = nn.Parameter(torch.zeros(members, 1, measures))

    def fit(self, inputs: Tensor) -> None:
        is_flag = ((inputs == 0) | (inputs == 1) | inputs.isnan()).all(0)
        self.scale.fit(inputs, ~is_flag)

    def forward(self, inputs: Tensor) -> Tensor:
        scaled: Tensor = self.scale(inputs).expand(len(self.log_rate), -1, -1)
        n = self.measures
        if not n:
            return scaled
        days = inputs[:, 3 * n : 4 * n] / 24
        gate = torch.exp(-torch.exp(self.log_rate) * torch.where(days.isnan(), 1, days))
        return torch.cat(
            [scaled[..., :n] * gate, scaled[..., n : 2 * n], scaled[..., 2 * n : 3 * n] * gate, scaled[..., 3 * n :]],
            -1,
        )


@dataclass(frozen=True)
class Regimen:
    checks: int = 40
    steps_between_checks: int = 25
    patience: int = 5
    batch: int = 128
    learning_rate: float = 5e-3
    weight_decay: float = 0.1


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(-1) / weights.sum(-1).clamp(min=1e-9)


def fit_members(
    module: nn.Module, loss: Loss, folds: Tensor, regimen: Regimen, chances: Tensor | None = None
) -> Tensor:
    """Member k learns outside fold k, and keeps the running mean of its weights that did best on that fold.

    `chances` are those of drawing each row. Returns each member's held-out loss, with the module in eval mode.
    """
    weights = list(module.parameters())
    is_held_out = (folds == torch.arange(len(weights[0]), device=folds.device)[:, None]).float()
    chances = torch.ones_like(folds, dtype=torch.float32) if chances is None else chances
    optimizer = torch.optim.AdamW(weights, regimen.learning_rate, weight_decay=regimen.weight_decay, fused=True)
    means, best = ([it.detach().clone() for it in weights] for _ in range(2))
    best_loss, best_check = torch.full((len(is_held_out),), math.inf, device=folds.device), 0

    @torch.no_grad()
    def load(values: list[Tensor]) -> None:
        for weight, value in zip(weights, values, strict=True):
            weight.copy_(value)

    # The weights that it starts from are a candidate too, so that a later stage or a warm start cannot do harm.
    for check in range(regimen.checks + 1):
        moving = copy.deepcopy([it.detach() for it in weights])
        load(means)
        module.eval()
        with torch.no_grad():
            parts = [
                (rows, is_held_out[:, rows] * chances[rows])
                for rows in torch.split(torch.arange(len(folds)), _MOST_AT_ONCE)
            ]
            found = torch.stack([loss(*it) * it[1].sum(-1) for it in parts]).sum(0) / (is_held_out @ chances)
        is_better = found < best_loss
        best_check = check if (found < best_loss - 1e-3 * found.abs()).any() else best_check
        best_loss = torch.where(is_better, found, best_loss)
        for kept, mean in zip(best, means, strict=True):
            kept[is_better] = mean[is_better]
        if check in (best_check + regimen.patience, regimen.checks):
            break
        load(moving)
        module.train()
        for rows in torch.multinomial(chances, regimen.steps_between_checks * regimen.batch, replacement=True).view(
            -1, regimen.batch
        ):
            optimizer.zero_grad()
            torch.autograd.backward(loss(rows, 1 - is_held_out[:, rows]).sum())
            optimizer.step()
            with torch.no_grad():
                for mean, weight in zip(means, weights, strict=True):
                    mean.lerp_(weight, 1 / regimen.steps_between_checks)
    load(best)
    return best_loss
