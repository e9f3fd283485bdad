"""What every torch network here needs: frozen scaling, and the files of a bundle. Only training imports this."""

import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor, nn

from wardwire.models.bundle import NETWORK, WEIGHTS, Bundle
from wardwire.models.contract import TrainingError

_ONE_AT_A_TIME = threading.RLock()


class Standardize(nn.Module):
    """Z-scores, clamped to 5, with a missing value at the mean. A column that never varied in training reads as 0."""

    mean: Tensor
    inverse_scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("inverse_scale", torch.ones(width))

    def fit(self, values: Tensor, is_continuous: Tensor | None = None) -> None:
        """Columns that are not continuous keep their scale of 0 to 1."""
        rows = values.reshape(-1, values.shape[-1]).double()
        mean = rows.nanmean(0).nan_to_num()
        deviation = (rows - mean).square().nanmean(0).nan_to_num().sqrt()
        scale = deviation if is_continuous is None else torch.where(is_continuous, deviation, 1.0)
        self.mean.copy_(mean)
        self.inverse_scale.copy_(torch.where(deviation > 1e-9, 1 / scale, 0.0))

    def forward(self, values: Tensor) -> Tensor:
        filled = torch.where(values.isnan(), self.mean, values)
        return ((filled - self.mean) * self.inverse_scale).clamp(-5, 5)


@contextmanager
def reproducibly(seed: int) -> Iterator[None]:
    """Seeded, and on one thread, so that sums are taken in the same order wherever it runs."""
    # A Dask worker may run several tasks as threads, and torch has one generator for all of them.
    with _ONE_AT_A_TIME:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # a state that has decayed to almost nothing is otherwise very slow
        torch.manual_seed(seed)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            torch.set_num_threads(threads)


def check_device(name: str) -> None:
    try:
        torch.zeros(1).to(name).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TrainingError(f'torch cannot use the device "{name}": {str(error).splitlines()[0]}') from None


def load_weights(network: nn.Module, bundle: Bundle, name: str = WEIGHTS) -> None:
    try:
        network.load_state_dict(safetensors.torch.load(bundle.files[name]))
    except (KeyError, RuntimeError):
        raise TrainingError(f"bundle {bundle.id} has no network of this shape to start from") from None


def bundle_files(
    network: nn.Module, sample: Mapping[str, Tensor], names: tuple[str, str] = (NETWORK, WEIGHTS)
) -> dict[str, bytes]:
    """Export a network. Every axis of its inputs but the last may vary in length."""
    network = network.cpu().eval()
    free = {name: dict.fromkeys(range(tensor.dim() - 1), torch.export.Dim.DYNAMIC) for name, tensor in sample.items()}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(network, kwargs=dict(sample), dynamic_shapes=free, dynamo=True, verbose=False)
    assert program is not None
    model = program.model_proto
    # The exporter notes the source file of each node, which would put this machine's paths in the bundle.
    graphs = [model.graph]
    while graphs:
        graph = graphs.pop()
        for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            del part.metadata_props[:]
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    return {names[0]: model.SerializeToString(deterministic=True), names[1]: safetensors.torch.save(weights)}
