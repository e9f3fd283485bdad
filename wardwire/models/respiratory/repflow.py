"""RepFlow-CFR: the outcome under each of two treatments, learned from observed care in three separate stages.

Stage 0 is counterfactual regression: a shared representation, balanced by a Wasserstein penalty, and two heads.
Stage 1 is a conditional flow from a standard normal to the outcome. Stage 2 is a second flow, ahead of the first.

Both flows maximise the likelihood of the same observed outcomes. The second can therefore mend what the first fitted
badly, and no more: no fit to observed data can tell what a hidden confounder did.

A binary outcome is dequantised as the sign of a continuous one. Its likelihood is then the flow's mass on that side
of zero, which has a closed form. A continuous outcome's mean is by fixed quadrature. So nothing is ever sampled.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from joblib import Parallel, delayed
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, elu

from wardwire.models.networks import reproducibly
from wardwire.models.respiratory.layers import Dense, Gated, Regimen, fit_members, weighted_mean

MEMBERS = 5
_WIDTH, _BLOCKS = 64, 2
_PROBIT = 1.702  # a logit over this is nearly a probit
_POINTS, _WEIGHTS = (torch.tensor(it, dtype=torch.float32) for it in np.polynomial.hermite_e.hermegauss(16))


@dataclass(frozen=True)
class Choice:
    balance: float = 0.01  # the weight of the Wasserstein penalty
    weight_decay: float = 0.3
    sparsity: float = 1e-3  # of the group lasso that lets it drop an input


CHOICES = (Choice(0.001, 0.1, 1e-3), Choice(0.01, 0.1, 4e-3), Choice(0.03, 0.2, 2e-2))


class Cfr(nn.Module):
    def __init__(self, width: int, measures: int) -> None:
        super().__init__()
        self.inputs = Gated(MEMBERS, width, measures)
        self.first, self.second = Dense(MEMBERS, width, _WIDTH, 0.5), Dense(MEMBERS, _WIDTH, _WIDTH)
        # The heads start alike: no effect until the data shows one, and no matter which treatment is called which.
        head = nn.Sequential(Dense(MEMBERS, _WIDTH, _WIDTH // 2), nn.ELU(), Dense(MEMBERS, _WIDTH // 2, 1, 0.1))
        self.heads = nn.ModuleList([head, copy.deepcopy(head)])

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The representation, and [member, row, treatment]."""
        representation = elu(self.second(elu(self.first(self.inputs(inputs)))))
        return representation, torch.cat([head(representation) for head in self.heads], -1)


class Flow(nn.Module):
    """Blocks of shift, scale, skew and tail weight, each a function of the representation and the treatment."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes = Dense(MEMBERS, _WIDTH, 2 * _BLOCKS * 4, gain=0)  # the identity, to begin with

    def _blocks(self, representation: Tensor) -> list[Sequence[Tensor]]:
        shapes = torch.unflatten(torch.tanh(self.shapes(representation)), -1, (_BLOCKS, 4, 2))
        return [block.unbind(-2) for block in shapes.unbind(-3)]

    def push(self, latent: Tensor, representation: Tensor) -> Tensor:
        for shift, log_scale, skew, log_tail in self._blocks(representation):
            latent = shift + log_scale.exp() * torch.sinh((torch.asinh(latent) + skew / 2) * (log_tail / 4).exp())
        return latent

    def pull(self, value: Tensor, representation: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `push`, and the log of its slope."""
        log_slope = torch.zeros_like(value)
        for shift, log_scale, skew, log_tail in reversed(self._blocks(representation)):
            scaled = (value - shift) / log_scale.exp()
            value = torch.sinh(torch.asinh(scaled) / (log_tail / 4).exp() - skew / 2)
            log_slope = log_slope + (value.square().log1p() - scaled.square().log1p()) / 2 - log_scale - log_tail / 4
        return value, log_slope


class RepFlowCfr(nn.Module):
    outcome_scale: Tensor  # mean and deviation
    residual_scale: Tensor  # [member, 1, 1]

    def __init__(self, width: int, measures: int = 0, *, is_binary: bool = True) -> None:
        super().__init__()
        self.is_binary = is_binary
        self.cfr, self.outcome_flow, self.latent_flow = Cfr(width, measures), Flow(), Flow()
        self.propensity = Dense(MEMBERS, width, 1, gain=0)
        self.register_buffer("outcome_scale", torch.tensor([0.0, 1.0]))
        self.register_buffer("residual_scale", torch.full((MEMBERS, 1, 1), _PROBIT))

    def latent(self, outcome: Tensor, representation: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
        """The standard normal value that both flows take to this outcome, and the log of that map's inverse slope."""
        between, first_slope = self.outcome_flow.pull((outcome - centre) / self.residual_scale, representation)
        latent, second_slope = self.latent_flow.pull(between, representation)
        return latent, first_slope + second_slope

    def plain(self, inputs: Tensor) -> Tensor:
        """Stage 0's own estimate, which is CFR's."""
        centre: Tensor = self.cfr(inputs)[1]
        return centre.sigmoid() if self.is_binary else self.outcome_scale[0] + self.outcome_scale[1] * centre

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The expected outcomes as [member, row, treatment], and each member's chance of the second treatment."""
        representation, centre = self.cfr(inputs)
        propensity = self.propensity(self.cfr.inputs(inputs)).sigmoid()[..., 0]
        if self.is_binary:
            return torch.erf(
                -self.latent(torch.zeros_like(centre), representation, centre)[0] / 2**0.5
            ) / 2 + 0.5, propensity
        pushed = self.outcome_flow.push(
            self.latent_flow.push(_POINTS.view(-1, 1, 1, 1), representation), representation
        )
        mean = centre + self.residual_scale * torch.tensordot(_WEIGHTS / _WEIGHTS.sum(), pushed, 1)
        return self.outcome_scale[0] + self.outcome_scale[1] * mean, propensity


def wasserstein(points: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """For each member, between two weightings of its points, by Sinkhorn's iteration. Shrinking them gains nothing."""
    points = points / points.square().mean((1, 2), keepdim=True).sqrt() / points.shape[-1] ** 0.5
    squares = points.square().sum(-1, keepdim=True)
    distance = (squares + squares.mT - 2 * points @ points.mT).clamp(min=1e-6).sqrt()
    with torch.no_grad():
        kernel = torch.exp(-10 * distance / distance.mean((1, 2), keepdim=True))
        masses = torch.stack([it / it.sum(-1, keepdim=True).clamp(min=1e-9) for it in (first, second)], -1)
        scalings = masses
        for _ in range(8):  # both sides at once, so that neither treatment comes first
            scalings = (scalings * masses / (kernel @ scalings.flip(-1) + 1e-12)).sqrt()
        plan = scalings[..., :1] * kernel * scalings[..., 1:].mT
    return torch.sum(plan * distance, (1, 2))


def _given(both: Tensor, treated: Tensor) -> Tensor:
    return torch.lerp(both[..., 0], both[..., 1], treated)


def _fit_cfr(network: RepFlowCfr, data: Sequence[Tensor], choice: Choice, seed: int) -> tuple[float, RepFlowCfr]:
    inputs, treated, outcomes, folds = data
    cfr = (network := copy.deepcopy(network)).cfr
    # Each arm counts alike, as in CFR.
    arm_weights = torch.where(treated > 0, 0.5 / treated.mean(), 0.5 / (1 - treated.mean()))

    def loss(rows: Tensor, weights: Tensor) -> Tensor:
        representation, both = cfr(inputs[rows])
        factual, seen = _given(both, treated[rows]), outcomes[rows].expand(MEMBERS, -1)
        errors = (
            binary_cross_entropy_with_logits(factual, seen, reduction="none")
            if network.is_binary
            else (factual - seen).square()
        )
        found = weighted_mean(errors * arm_weights[rows], weights)
        if not cfr.training:
            return found
        imbalance = wasserstein(representation, weights * treated[rows], weights * (1 - treated[rows]))
        return found + choice.balance * imbalance + choice.sparsity * cfr.first.input_norms()

    with reproducibly(seed):
        return fit_members(cfr, loss, folds, Regimen(weight_decay=choice.weight_decay)).mean().item(), network


def _fit_flows(network: RepFlowCfr, data: Sequence[Tensor]) -> None:
    inputs, treated, outcomes, folds = data
    with torch.no_grad():
        representation, centre = network.cfr(inputs)
        scaled = network.cfr.inputs(inputs)
        if not network.is_binary:
            is_held_out = (folds == torch.arange(MEMBERS, device=folds.device)[:, None]).float()
            network.residual_scale[:, 0, 0] = weighted_mean(
                (_given(centre, treated) - outcomes).square(), is_held_out
            ).sqrt()

    def likelihood(rows: Tensor, weights: Tensor) -> Tensor:
        boundary = outcomes[rows, None] * (not network.is_binary)
        latent, log_slope = (
            _given(it, treated[rows]) for it in network.latent(boundary, representation[:, rows], centre[:, rows])
        )
        if network.is_binary:
            return weighted_mean(-torch.special.log_ndtr(latent * (1 - 2 * outcomes[rows])), weights)
        return weighted_mean(latent.square() / 2 - log_slope, weights)

    def assignment(rows: Tensor, weights: Tensor) -> Tensor:
        logits = network.propensity(scaled[:, rows])[..., 0]
        return weighted_mean(
            binary_cross_entropy_with_logits(logits, treated[rows].expand_as(logits), reduction="none"), weights
        )

    gently = Regimen(checks=12, steps_between_checks=10, patience=2, learning_rate=1e-3)
    for flow in (network.outcome_flow, network.latent_flow):
        fit_members(flow, likelihood, folds, gently)
    fit_members(network.propensity, assignment, folds, Regimen(steps_between_checks=10, patience=2))


def fit(
    network: RepFlowCfr,
    inputs: Tensor,
    treated: Tensor,
    outcomes: Tensor,
    folds: Tensor,
    choices: Sequence[Choice],
    seed: int,
) -> tuple[RepFlowCfr, Choice]:
    """The choice is the one that predicts held-out observed outcomes best. The inputs' scaling is the caller's."""
    if not network.is_binary:
        network.outcome_scale.copy_(torch.stack([outcomes.mean(), outcomes.std()]))
        outcomes = (outcomes - outcomes.mean()) / outcomes.std()
    data = inputs, treated, outcomes, folds
    tried = Parallel()(delayed(_fit_cfr)(network, data, choice, seed) for choice in choices)
    best = min(range(len(choices)), key=lambda at: tried[at][0])
    with reproducibly(seed):
        _fit_flows(network := tried[best][1], data)
    return network.eval(), choices[best]
