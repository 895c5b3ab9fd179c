"""Quantization-aware fine-tuning: the INT8 graph learns to give the float model's outputs, so it needs no labels.

The model stays as it is. The tuned weights travel in the calibration table, and the gate still has the original.
"""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from shlex import quote

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from aeroedge.compiler import graphs
from aeroedge.compiler.defaults import DEFAULT_TUNING_STEPS
from aeroedge.compiler.graph_maker import GraphMaker
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.calibration import check_method, check_table_output, measure_table, source_and_frames
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.layers import describe
from aeroedge.compiler.int8.qdq import (
    INT8_MAX,
    Int8Layer,
    bias_of,
    parameter_names,
    scale_name,
    sharing_a_scale,
    weight_scales,
    with_int8,
)
from aeroedge.compiler.int8.sensitivity import ErrorMeter
from aeroedge.compiler.int8.table import CACHE_SUFFIX, CalibrationTable, TunedLayer, table_bytes
from aeroedge.core.contract import IMAGES
from aeroedge.core.errors import InputError
from aeroedge.core.files import whole_file
from aeroedge.core.prepared import DEFAULT_MAX_FRAMES, GraphKind
from aeroedge.core.progress import Progress, silent
from aeroedge.models.detector import choose_device
from aeroedge.runtime.backends.torch import TorchGraph
from aeroedge.runtime.backends.torch_operators import OPERATORS
from aeroedge.training.tuning import tuned_for_training

_WEIGHT_RATE, _BIAS_RATE, _RANGE_RATE = 1e-3, 3e-4, 3e-3  # weights count in INT8 steps, and ranges by their logs
_BOX_WEIGHT = 10
_TRIAL_FRAMES = 16


def fine_tune(
    model: str | Path,
    data: str | Path,
    output: str | Path,
    *,
    steps: int = DEFAULT_TUNING_STEPS,
    method: str = "auto",
    device: str = "auto",
    weights: str | Path | None = None,
    options: ModelOptions | None = None,
    max_frames: int = DEFAULT_MAX_FRAMES,
    replace: bool = False,
    progress: Progress = silent,
) -> CalibrationTable:
    """As `calibrate`, and then tune the INT8 weights. They are kept only if they do better on held-out frames."""
    output, where = Path(output), choose_device(device)
    check_table_output(output, model, data, weights, replace)
    if Path(data).suffix.lower() in (".yaml", ".yml"):
        raise InputError(
            f"{data} describes labelled data, and fine-tune only tunes INT8 weights on plain frames. To teach a model "
            f"your data, run: aeroedge train {quote(str(model))} --data {quote(str(data))}"
        )
    check_method(method)
    if steps < 1:
        raise InputError(f"The number of steps is {steps}. It must be 1 or more.")
    if output.suffix.lower() == CACHE_SUFFIX:
        raise InputError(f"{output} would be a TensorRT cache, which has no room for weights. Name a .json file.")
    with whole_file(output) as draft:
        source, frames = source_and_frames(model, data, weights, options, max_frames, progress)
        if not (held_out := [x.copy() for x in itertools.islice(frames.inputs(held=True), _TRIAL_FRAMES)]):
            raise InputError(f"{data} has too few frames to hold any out. Give a few hundred.")
        table, meter = measure_table(source, frames, method, progress), ErrorMeter(source, held_out)

        def layers_of(one: CalibrationTable) -> dict[str, Int8Layer]:
            names = GraphMaker(source, one, busiest_cells=()).int8_layers(GraphKind("int8", "regions"), labelled=True)
            return describe([node for node in meter.graph.nodes if node.name in names], one)

        layers = layers_of(table)
        with tuned_for_training(where):
            tuned = _learn(source, table, meter.graph, layers, _endless(frames, where), steps, where, progress)
        before, after = meter.error(layers), meter.error(layers_of(tuned))
        table = msgspec.structs.replace(tuned if after < before else table, tuning_errors=(before, after))
        draft.write_bytes(table_bytes(table))
    return table


def _endless(frames: CalibrationData, device: torch.device) -> Iterator[Tensor]:
    while True:
        for images in frames.inputs():
            yield torch.from_numpy(images).to(device, memory_format=torch.channels_last, copy=True)


def _learn(
    source: Source,
    table: CalibrationTable,
    graph: graphs.Graph,
    layers: Mapping[str, Int8Layer],
    inputs: Iterator[Tensor],
    steps: int,
    device: torch.device,
    progress: Progress,
) -> CalibrationTable:
    """Weights are rounded only at the end: rounded at every step, they flicker, which costs more than is learnt."""
    teacher = TorchGraph(source.model.SerializeToString(), str(device))
    student = TorchGraph(graphs.to_model(with_int8(graph, layers)).SerializeToString(), str(device), _WITH_GRADIENTS)
    nodes = [node for node in graph.nodes if node.name in layers]
    shared = sharing_a_scale(nodes, layers)
    limits = [max(layers[x.name].limit for x in nodes if x.inputs[0].name in group) or 1 for group in shared]

    def learnt(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)

    scales = [torch.tensor(weight_scales(node.inputs[1].values), device=device) for node in nodes]
    weights = [learnt(node.inputs[1].values / weight_scales(node.inputs[1].values)) for node in nodes]
    biases, log_limits = [learnt(bias_of(node)) for node in nodes], learnt(np.log(limits))
    rates = (weights, _WEIGHT_RATE), (biases, _BIAS_RATE), ([log_limits], _RANGE_RATE)
    optimizer = torch.optim.Adam([{"params": group, "lr": rate} for group, rate in rates])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step, images in enumerate(itertools.islice(inputs, steps), 1):
        given = {
            scale_name(name): x for group, x in zip(shared, log_limits.exp() / INT8_MAX, strict=True) for name in group
        }
        for node, weight, scale, bias in zip(nodes, weights, scales, biases, strict=True):
            given.update(zip(parameter_names(node.name), (weight * scale, bias), strict=True))
        _loss(student.run(given | {IMAGES: images}), [output.clone() for output in teacher(images)]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress("Fine-tuning", step, steps)
    ranges = {name: limit for group, limit in zip(shared, log_limits.exp().tolist(), strict=True) for name in group}
    tuned = {
        node.name: TunedLayer(_stored(weight, "<f2"), _stored(bias, "<f4"))
        for node, weight, bias in zip(nodes, weights, biases, strict=True)
    }
    return msgspec.structs.replace(table, ranges=table.ranges | ranges, tuned=tuned)


def _stored(values: Tensor, dtype: str) -> bytes:
    return values.detach().cpu().numpy().astype(dtype).tobytes()


def _loss(found: tuple[Tensor, Tensor], expected: list[Tensor]) -> Tensor:
    scores = expected[0].sigmoid()
    weight = scores.amax(1, keepdim=True) ** 2
    sides = (expected[1][:, :2] + expected[1][:, 2:]).clamp(min=0.5).repeat(1, 2, 1)
    boxes = (weight * ((found[1] - expected[1]) / sides) ** 2).sum()
    classes = F.binary_cross_entropy_with_logits(found[0], scores, reduction="sum")
    return (classes + _BOX_WEIGHT * boxes) / (weight.sum() + 10)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1) -> Tensor:
    """It dequantizes too. Rounding passes the gradient straight through, to the range as well (LSQ, Esser 2020)."""
    if scale.ndim:  # weights
        return x
    steps = (x / scale).clamp(-INT8_MAX - 1, INT8_MAX)
    return (steps + (steps.round() - steps).detach()) * scale


_WITH_GRADIENTS = OPERATORS | {"QuantizeLinear": _quantize, "DequantizeLinear": lambda x, *_, **__: x}
