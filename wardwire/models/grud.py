"""GRU-D (Che et al. 2018): a GRU whose inputs decay to their mean, and whose state decays to zero, while unobserved.

    gamma = exp(-max(0, W delta + b))
    x_hat = m x + (1 - m) (gamma_x x_last + (1 - gamma_x) x_mean)
    h_hat = gamma_h h

Inputs are z-scores, so x_mean is 0. The members of an ensemble are one more axis of every weight, and so are
served in one pass while sharing nothing but the scaling.
"""

import copy
import math

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan

from wardwire.models.networks import Standardize


class GruD(nn.Module):
    calibration: Tensor  # slope and intercept on the logit

    def __init__(self, features: int, statics: int, hidden: int, members: int, steps_per_unit: float = 1) -> None:
        """`steps_per_unit` sets the unit of time in which gaps are given to the decays."""
        super().__init__()

        def weights(*shape: int, bound: float = 1 / math.sqrt(hidden)) -> nn.Parameter:
            return nn.Parameter(torch.empty(members, *shape).uniform_(-bound, bound))

        self.steps_per_unit = steps_per_unit
        self.scale_values, self.scale_static = Standardize(features), Standardize(statics)
        # Decays start above zero, where the max() would pass no gradient.
        self.input_decay = nn.Parameter(torch.full((members, 1, features), 0.3))
        self.input_decay_bias = nn.Parameter(torch.zeros(members, 1, features))
        self.hidden_decay = weights(features, hidden, bound=0.01 / features)
        self.hidden_decay_bias = nn.Parameter(torch.full((members, 1, hidden), 0.03))
        self.from_values = weights(features, 3 * hidden, bound=1 / math.sqrt(2 * features))
        self.from_mask = weights(features, 3 * hidden, bound=1 / math.sqrt(2 * features))
        self.from_static, self.bias = weights(statics, 3 * hidden), weights(1, 3 * hidden)
        # Update gates start from half open to nearly shut, so that some units remember the whole course.
        self.bias.data[..., :hidden] -= torch.linspace(0, 3, hidden)
        self.to_gates, self.to_candidate = weights(hidden, 2 * hidden), weights(hidden, hidden)
        self.readout, self.readout_bias = weights(1, hidden), weights(1)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def member(self, k: int) -> "GruD":
        """A copy of one member, as an ensemble of one."""
        alone = copy.deepcopy(self)
        for parameter in alone.parameters():
            parameter.data = parameter.data[k : k + 1].clone()
        return alone

    def fold_static(self, last: Tensor) -> "GruD":
        """A copy without its last static inputs, which are held at these values."""
        folded, kept = copy.deepcopy(self), len(self.scale_static.mean) - len(last)
        scaled = self.scale_static(torch.cat([torch.zeros(kept), last]))[kept:]
        folded.bias.data += (scaled @ self.from_static.data[:, kept:])[:, None]
        folded.from_static.data = self.from_static.data[:, :kept].clone()
        folded.scale_static.mean = self.scale_static.mean[:kept].clone()
        folded.scale_static.inverse_scale = self.scale_static.inverse_scale[:kept].clone()
        return folded

    def logits(
        self,
        carried: Tensor,
        mask: Tensor,
        gap: Tensor,
        static: Tensor,
        state: Tensor | None = None,
        dropout: float = 0,
    ) -> tuple[Tensor, Tensor]:
        """From [batch, step, feature] and [batch, static] to [member, batch, step], and the state to go on from."""
        members, hidden = self.to_candidate.shape[:2]
        batch, steps = mask.shape[:2]
        # Steps come first, so that each one's slice is in one piece.
        scaled, mask, delta = (
            it.transpose(0, 1).flatten(0, 1) for it in (self.scale_values(carried), mask, gap / self.steps_per_unit)
        )
        gamma_x = torch.exp(-torch.relu(self.input_decay * (delta * (1 - mask)) + self.input_decay_bias * (1 - mask)))
        x_hat = scaled * gamma_x  # where a value is observed, gamma_x is exp(0)
        if dropout:
            # One draw for the whole course, since a value that is carried forward would get round any other.
            kept = torch.bernoulli(torch.full_like(mask[:batch], 1 - dropout)).repeat(steps, 1) / (1 - dropout)
            x_hat, mask = x_hat * kept, mask * kept
        driven = (x_hat @ self.from_values + mask @ self.from_mask).view(members, steps, batch, 3 * hidden)
        driven = driven + (self.scale_static(static) @ self.from_static + self.bias)[:, None]
        gamma_h = torch.exp(-torch.relu(delta @ self.hidden_decay + self.hidden_decay_bias))
        by_step = [it.transpose(0, 1) for it in (driven, gamma_h.view(members, steps, batch, hidden))]

        h = torch.zeros_like(by_step[1][0]) if state is None else state.view(batch, members, hidden).transpose(0, 1)
        if torch.compiler.is_exporting():
            h, states = scan(lambda h, step: (new := self.cell(h, *step), new.clone()), h.contiguous(), by_step)
        else:
            states = torch.stack(
                [h := self.cell(h, *step) for step in zip(*(it.unbind() for it in by_step), strict=True)]
            )
        logits = (states * self.readout).sum(-1) + self.readout_bias
        return logits.permute(1, 2, 0), h.transpose(0, 1).flatten(1)

    def cell(self, state: Tensor, driven: Tensor, gamma_h: Tensor) -> Tensor:
        hidden = self.to_candidate.shape[1]
        state = gamma_h * state
        for_gates, for_candidate = driven.split([2 * hidden, hidden], -1)  # type: ignore[no-untyped-call]
        update, reset = torch.sigmoid(torch.baddbmm(for_gates, state, self.to_gates)).chunk(2, -1)
        candidate = torch.tanh(torch.baddbmm(for_candidate, reset * state, self.to_candidate))
        return torch.lerp(state, candidate, update).contiguous()

    def forward(
        self, carried: Tensor, mask: Tensor, gap: Tensor, static: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each member's calibrated risk at each step. `state` is [batch, member × hidden], and zeros at the start."""
        logits, state = self.logits(carried, mask, gap, static, state)
        return torch.sigmoid(self.calibration[0] * logits + self.calibration[1]), state
