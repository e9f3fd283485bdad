"""What every torch network here needs: frozen scaling, and the files of a bundle. Only training imports this."""

import logging
import warnings
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from wardwire.models.bundle import NETWORK, WEIGHTS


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


def bundle_files(network: nn.Module, sample: Mapping[str, Tensor]) -> dict[str, bytes]:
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
    return {NETWORK: model.SerializeToString(deterministic=True), WEIGHTS: safetensors.torch.save(weights)}
