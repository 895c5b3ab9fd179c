"""Training an INT8 graph, the student, to give the outputs of its float graph, the teacher."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from aeroedge.compiler import graphs
from aeroedge.compiler.int8.qdq import (
    INT8_MAX,
    Int8Layer,
    bias_of,
    parameter_names,
    scale_groups,
    scale_name,
    weight_scales,
    with_int8,
)
from aeroedge.compiler.int8.table import CalibrationTable, TunedLayer
from aeroedge.core.contract import IMAGES
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.torch import TorchGraph
from aeroedge.runtime.backends.torch_operators import OPERATORS

# Adam's learning rates.
_WEIGHT_RATE = 1e-3  # weights are counted in INT8 steps
_BIAS_RATE = 3e-4
_RANGE_RATE = 3e-3  # ranges are learnt as their logs

_BOX_GAIN = 10
_MIN_BOX_SIDE = 0.5  # in the unit of the distances
_EXTRA_CELL_WEIGHT = 10  # added to the loss's divisor, so that a frame with no objects gives no huge loss


class _LayerParameters(NamedTuple):
    name: str
    weight_scales: Tensor  # fixed: the size of an INT8 step in each output channel
    weights: Tensor  # in those steps, unrounded
    bias: Tensor


class Int8Student:
    """A graph with Q/DQ nodes, whose weights, biases and activation ranges can be trained.

    Weights are rounded only after training. Rounded at every step, they oscillate, which costs more than is learnt.
    """

    def __init__(self, graph: graphs.Graph, layers: Mapping[str, Int8Layer], device: torch.device) -> None:
        quantized = graphs.to_model(with_int8(graph, layers))
        self._graph = TorchGraph(quantized.SerializeToString(), str(device), _TRAINABLE_OPERATORS)
        nodes = [node for node in graph.nodes if node.name in layers]

        self._layers = []
        for node in nodes:
            float_weights = node.inputs[1].values
            scales = weight_scales(float_weights)
            parameters = _LayerParameters(
                name=node.name,
                weight_scales=torch.tensor(scales, device=device),
                weights=_trainable(float_weights / scales, device),
                bias=_trainable(bias_of(node), device),
            )
            self._layers.append(parameters)

        self._scale_groups = scale_groups(nodes, layers)  # each holds the tensors that share one range
        limits = []
        for group in self._scale_groups:
            limit = max(layers[node.name].limit for node in nodes if node.inputs[0].name in group)
            limits.append(limit if limit != 0 else 1)  # zero has no log
        self._log_limits = _trainable(np.log(limits), device)

    def make_optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [layer.weights for layer in self._layers], "lr": _WEIGHT_RATE},
            {"params": [layer.bias for layer in self._layers], "lr": _BIAS_RATE},
            {"params": [self._log_limits], "lr": _RANGE_RATE},
        ]
        return torch.optim.Adam(groups)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and distances. What is trained is fed to the graph, in place of its constants."""
        feeds = {}
        activation_scales = self._log_limits.exp() / INT8_MAX
        for group, scale in zip(self._scale_groups, activation_scales, strict=True):
            for tensor_name in group:
                feeds[scale_name(tensor_name)] = scale
        for layer in self._layers:
            weights_name, bias_name = parameter_names(layer.name)
            feeds[weights_name] = layer.weights * layer.weight_scales
            feeds[bias_name] = layer.bias
        feeds[IMAGES] = images
        return self._graph.run(feeds)

    def written_into(self, table: CalibrationTable) -> CalibrationTable:
        """A copy of the table, with the trained ranges, weights and biases."""
        ranges = dict(table.ranges)
        for group, limit in zip(self._scale_groups, self._log_limits.exp().tolist(), strict=True):
            for tensor_name in group:
                ranges[tensor_name] = limit
        tuned = {}
        for layer in self._layers:
            tuned[layer.name] = TunedLayer(_to_bytes(layer.weights, dtype="<f2"), _to_bytes(layer.bias, dtype="<f4"))
        return msgspec.structs.replace(table, ranges=ranges, tuned=tuned)


def distil(teacher: TorchGraph, student: Int8Student, inputs: Iterator[Tensor], steps: int, progress: Progress) -> None:
    optimizer = student.make_optimizer()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps)
    for step, images in enumerate(itertools.islice(inputs, steps), start=1):
        logits, distances = student(images)
        teacher_logits, teacher_distances = teacher(images)
        # The teacher runs in inference mode, and autograd takes only copies of such tensors.
        loss = _loss(logits, distances, teacher_logits.clone(), teacher_distances.clone())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress("Fine-tuning", step, steps)


def _loss(logits: Tensor, distances: Tensor, teacher_logits: Tensor, teacher_distances: Tensor) -> Tensor:
    """A box counts where the teacher sees an object.

    Logits are (1, classes, cells). Distances are (1, 4, cells), with an oriented box's angle as a fifth row.
    """
    teacher_scores = teacher_logits.sigmoid()
    cell_weight = teacher_scores.amax(dim=1, keepdim=True) ** 2
    box_wh = (teacher_distances[:, :2] + teacher_distances[:, 2:4]).clamp(min=_MIN_BOX_SIDE)
    error_unit = torch.ones_like(teacher_distances)  # an angle's error is taken as it is
    error_unit[:, :4] = box_wh.repeat(1, 2, 1)
    relative_error = (distances - teacher_distances) / error_unit
    box_loss = (cell_weight * relative_error**2).sum()
    class_loss = F.binary_cross_entropy_with_logits(logits, teacher_scores, reduction="sum")
    return (class_loss + _BOX_GAIN * box_loss) / (cell_weight.sum() + _EXTRA_CELL_WEIGHT)


def _trainable(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)


def _to_bytes(values: Tensor, dtype: str) -> bytes:
    return values.detach().cpu().numpy().astype(dtype).tobytes()


def _fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int = 1) -> Tensor:
    """Quantize and dequantize. Rounding passes the gradient straight through, to the range too (LSQ, Esser 2020)."""
    is_weight = scale.ndim > 0  # only weights have a scale for each channel
    if is_weight:
        return x
    steps = (x / scale).clamp(-INT8_MAX - 1, INT8_MAX)
    rounded = steps + (steps.round() - steps).detach()
    return rounded * scale


def _already_dequantized(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int = 1) -> Tensor:
    return x


_TRAINABLE_OPERATORS = OPERATORS | {"QuantizeLinear": _fake_quantize, "DequantizeLinear": _already_dequantized}
