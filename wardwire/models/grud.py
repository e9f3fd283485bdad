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
        self.input_decay = nn.Parameter(torch.full((members, 1, 1, features), 0.3))
        self.input_decay_bias = nn.Parameter(torch.zeros(members, 1, 1, features))
        self.hidden_decay = weights(features, hidden, bound=0.01 / features)
        self.hidden_decay_bias = nn.Parameter(torch.full((members, 1, hidden), 0.03))
        self.from_inputs = weights(2 * features, 3 * hidden, bound=1 / math.sqrt(2 * features))
        self.from_static, self.bias = weights(statics, 3 * hidden), weights(1, 3 * hidden)
        self.to_gates, self.to_candidate = weights(hidden, 2 * hidden), weights(hidden, hidden)
        self.readout, self.readout_bias = weights(hidden, 1), weights(1, 1)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def member(self, k: int) -> "GruD":
        """A copy of one member, as an ensemble of one."""
        alone = copy.deepcopy(self)
        for parameter in alone.parameters():
            parameter.data = parameter.data[k : k + 1].clone()
        return alone

    def logits(self, carried: Tensor, age: Tensor, static: Tensor, dropout: float = 0) -> Tensor:
        """From [batch, step, feature] and [batch, static] to [member, batch, step]."""
        members = self.to_candidate.shape[0]
        batch, steps = age.shape[:2]
        mask = (age == 0).float()
        # The time since the last observation before this step, which is 0 at the first.
        delta = torch.cat([torch.zeros_like(age[:, :1]), age + 1], 1)[:, :-1] / self.steps_per_unit
        gamma_x = torch.exp(-torch.relu(self.input_decay * delta + self.input_decay_bias))
        x_hat = self.scale_values(carried) * (mask + (1 - mask) * gamma_x)
        inputs = nn.functional.dropout(torch.cat([x_hat, mask.expand_as(x_hat)], -1), dropout, dropout > 0)
        driven = (inputs.flatten(1, 2) @ self.from_inputs).view(members, batch, steps, -1)
        driven = driven + (self.scale_static(static) @ self.from_static + self.bias)[:, :, None]
        gamma_h = torch.exp(-torch.relu(delta.flatten(0, 1) @ self.hidden_decay + self.hidden_decay_bias))
        by_step = [it.permute(2, 0, 1, 3) for it in (driven, gamma_h.view(members, batch, steps, -1))]

        state = torch.zeros_like(by_step[1][0]).contiguous()
        if torch.compiler.is_exporting():
            states = scan(lambda h, step: (new := self.cell(h, *step), new.clone()), state, by_step)[1]
        else:
            states = torch.stack([state := self.cell(state, *step) for step in zip(*by_step, strict=True)])
        states = nn.functional.dropout(states, dropout, dropout > 0)
        return (states @ self.readout + self.readout_bias)[..., 0].permute(1, 2, 0)

    def cell(self, state: Tensor, driven: Tensor, gamma_h: Tensor) -> Tensor:
        hidden = self.to_candidate.shape[1]
        state = gamma_h * state
        update, reset = torch.sigmoid(driven[..., : 2 * hidden] + state @ self.to_gates).chunk(2, -1)
        candidate = torch.tanh(driven[..., 2 * hidden :] + (reset * state) @ self.to_candidate)
        return torch.lerp(state, candidate, update).contiguous()

    def forward(self, carried: Tensor, age: Tensor, static: Tensor) -> Tensor:
        """Each member's calibrated risk at each step."""
        return torch.sigmoid(self.calibration[0] * self.logits(carried, age, static) + self.calibration[1])
