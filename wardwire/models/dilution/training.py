"""The paper's network: four inputs, two tanh units and a softmax."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wardwire.models.bundle import Trained
from wardwire.models.contract import Example
from wardwire.models.networks import Standardize, bundle_files

_RESTARTS = 5
_WEIGHT_PENALTY = 1e-4


class Perceptron(nn.Module):
    def __init__(self, width: int, hidden: int = 2) -> None:
        super().__init__()
        self.standardize = Standardize(width)
        self.hidden = nn.Linear(width, hidden)
        self.output = nn.Linear(hidden, 2)

    def logits(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.output(torch.tanh(self.hidden(self.standardize(inputs))))
        return logits

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(inputs).softmax(-1)[:, 1]


def fit(examples: Sequence[Example], seed: int) -> Perceptron:
    inputs = torch.from_numpy(np.stack([example.arrays["inputs"] for example in examples]))
    labels = torch.tensor([example.label for example in examples]).long()
    torch.manual_seed(seed)
    # Two units have poor local minima, and a restart costs little.
    return min((_descend(inputs, labels) for _ in range(_RESTARTS)), key=lambda fitted: fitted[0])[1]


def _descend(inputs: Tensor, labels: Tensor) -> tuple[float, Perceptron]:
    network = Perceptron(inputs.shape[1])
    network.standardize.fit(inputs)
    optimizer = torch.optim.LBFGS(network.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        penalty = network.hidden.weight.square().sum() + network.output.weight.square().sum()
        loss = nn.functional.cross_entropy(network.logits(inputs), labels) + _WEIGHT_PENALTY * penalty
        torch.autograd.backward(loss)
        return loss

    optimizer.step(objective)  # type: ignore[no-untyped-call]
    return objective().item(), network


def train(examples: Sequence[Example], seed: int) -> Trained:
    network = fit(examples, seed)
    # A right dilution saves a run and a needless one costs a run, so the break-even chance is a half.
    return Trained(bundle_files(network, {"inputs": torch.zeros(3, network.hidden.in_features)}), {"threshold": 0.5})
