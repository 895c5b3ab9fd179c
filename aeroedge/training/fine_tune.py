"""Quantization-aware fine-tuning: the INT8 graph learns to give the float model's outputs, so it needs no labels.

The model stays as it is. The tuned weights travel in the calibration table, and the gate still has the original.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

import msgspec
import torch
from torch import Tensor

from aeroedge.compiler import graphs
from aeroedge.compiler.defaults import DEFAULT_TUNING_STEPS
from aeroedge.compiler.graph_maker import GraphMaker
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.calibration import check_method, check_table_output, load_model_and_frames, measure_table
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.layers import layer_quantization
from aeroedge.compiler.int8.qdq import Int8Layer
from aeroedge.compiler.int8.sensitivity import ErrorMeter
from aeroedge.compiler.int8.table import CACHE_SUFFIX, CalibrationTable, table_bytes
from aeroedge.core.errors import InputError
from aeroedge.core.files import whole_file
from aeroedge.core.prepared import DEFAULT_MAX_FRAMES, GraphKind
from aeroedge.core.progress import Progress, silent
from aeroedge.data.formats.yolo import YAML_SUFFIXES
from aeroedge.models.detector import choose_device
from aeroedge.runtime.backends.torch import TorchGraph
from aeroedge.training.distillation import Int8Student, distil
from aeroedge.training.process_settings import fast_process_settings

_MAX_HELD_OUT_FRAMES = 16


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
    output = Path(output)
    torch_device = choose_device(device)
    check_table_output(output, model, data, weights, replace)
    _check_arguments(model, data, output, method=method, steps=steps)
    with whole_file(output) as draft:
        source, frames = load_model_and_frames(model, data, weights, options, max_frames, progress)
        held_out = [images.copy() for images in itertools.islice(frames.inputs(held_out=True), _MAX_HELD_OUT_FRAMES)]
        if not held_out:
            raise InputError(f"{data} has too few frames to hold any out. Give a few hundred.")
        calibrated = measure_table(source, frames, method, progress)
        meter = ErrorMeter(source, held_out)
        layers = _int8_layers(source, meter.graph, calibrated)

        with fast_process_settings(torch_device):
            teacher = TorchGraph(source.model.SerializeToString(), str(torch_device))
            student = Int8Student(meter.graph, layers, torch_device)
            distil(teacher, student, _repeated(frames, torch_device), steps, progress)
        tuned = student.written_into(calibrated)

        error_before = meter.error(layers)
        error_after = meter.error(_int8_layers(source, meter.graph, tuned))
        better = tuned if error_after < error_before else calibrated
        table = msgspec.structs.replace(better, tuning_errors=(error_before, error_after))
        draft.write_bytes(table_bytes(table))
    return table


def _check_arguments(model: str | Path, data: str | Path, output: Path, *, method: str, steps: int) -> None:
    if Path(data).suffix.lower() in YAML_SUFFIXES:
        raise InputError(
            f"{data} describes labelled data, and fine-tune only tunes INT8 weights on plain frames. To teach a model "
            f"your data, run: aeroedge train {quote(str(model))} --data {quote(str(data))}"
        )
    check_method(method)
    if steps < 1:
        raise InputError(f"The number of steps is {steps}. It must be 1 or more.")
    if output.suffix.lower() == CACHE_SUFFIX:
        raise InputError(f"{output} would be a TensorRT cache, which has no room for weights. Name a .json file.")


def _int8_layers(source: Source, graph: graphs.Graph, table: CalibrationTable) -> dict[str, Int8Layer]:
    """The layers that a build with labelled frames would quantize, as the table describes them."""
    maker = GraphMaker(source, table, busiest_cells=())
    names = maker.int8_layers(GraphKind("int8", "regions"), labelled=True)
    return layer_quantization([node for node in graph.nodes if node.name in names], table)


def _repeated(frames: CalibrationData, device: torch.device) -> Iterator[Tensor]:
    """The network's input for each frame, over and over."""
    while True:
        for images in frames.inputs():
            yield torch.from_numpy(images).to(device, memory_format=torch.channels_last, copy=True)
