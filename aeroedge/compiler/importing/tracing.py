"""Tracing a PyTorch module to ONNX, and checking that the graph gives the module's outputs."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

from aeroedge.compiler import graphs
from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract, InputSpec, boxes_xyxy, scores_of
from aeroedge.core.errors import ModelError, first_line
from aeroedge.core.option_names import option
from aeroedge.runtime.backends.onnxruntime import cpu_network, open_session

_TOLERANCE = 1e-3  # see _relative_errors
_DETECTION_COLUMNS = 6  # x1, y1, x2, y2, score and class id


class Traced(NamedTuple):
    model: onnx.ModelProto
    probe: np.ndarray  # another input than the one that was traced, to show values that tracing froze
    torch_outputs: list[np.ndarray]  # the module's, for the probe


class _Outputs(torch.nn.Module):
    """The module with its output flattened to tensors, less the feature maps that YOLO models add for training."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        output = self.model(images)
        if isinstance(output, Mapping):
            if LOGITS in output and DISTANCES in output:
                return {LOGITS: output[LOGITS], DISTANCES: output[DISTANCES]}
            output = list(output.values())
        while _is_nested(output):
            output = output[0]
        parts = output if isinstance(output, tuple | list) else [output]
        return {f"output{index}": part for index, part in enumerate(parts) if isinstance(part, torch.Tensor)}


def _is_nested(output: object) -> bool:
    """Whether it is a sequence that starts with something other than a tensor, as ((boxes, scores), maps) does."""
    return isinstance(output, tuple | list) and len(output) > 0 and not isinstance(output[0], torch.Tensor)


def trace(module: torch.nn.Module, spec: InputSpec) -> Traced:
    wrapped = _Outputs(module).eval()
    inputs = graphs.probe_inputs(spec)
    probe = next(inputs)
    example = next(inputs)
    outputs = _run_module(wrapped, probe)
    model = _export(wrapped, example, output_names=list(outputs))
    _remove_stack_traces(model.graph)
    return Traced(model, probe, list(outputs.values()))


def _run_module(module: _Outputs, images: np.ndarray) -> dict[str, np.ndarray]:
    try:
        with torch.no_grad():
            tensors = module(torch.tensor(images))  # a copy, since the module may change its input in place
            outputs = {name: tensor.numpy().copy() for name, tensor in tensors.items()}
    except Exception as error:  # the user's own code
        raise ModelError(
            f"The module fails on an input of shape {images.shape}: {first_line(error)}\n"
            f"It must take one float image batch; {option('size_hw')} sets its size. If it takes one channel, "
            "export it to ONNX and give that file."
        ) from error
    if not outputs:
        raise ModelError(
            "The module returns no tensor, so it is not a detector. docs/models.md lists what it may return."
        )
    return outputs


def _export(module: _Outputs, example: np.ndarray, output_names: list[str]) -> onnx.ModelProto:
    try:
        with torch.no_grad(), _quiet():
            program: Any = torch.onnx.export(
                module,
                (torch.from_numpy(example),),
                input_names=[IMAGES],
                output_names=output_names,
                opset_version=graphs.OPSET,
                dynamo=True,
                verbose=False,
            )
            return program.model_proto
    except Exception as error:
        cause = error if error.__cause__ is None else error.__cause__
        raise ModelError(
            f"PyTorch cannot export the module: {first_line(cause)}\n"
            "Its forward pass must use standard operators and must not branch on the values of tensors."
        ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals at length, even when all is well."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _remove_stack_traces(graph: onnx.GraphProto) -> None:
    """The exporter records them as metadata, with the user's paths."""
    del graph.metadata_props[:]
    for parts in (graph.node, graph.input, graph.output, graph.value_info, graph.initializer):
        for part in parts:
            del part.metadata_props[:]


def check_export(traced: Traced, cut_model: onnx.ModelProto, contract: Contract) -> None:
    """`cut_model` and `contract` are those of the traced model once its head is cut."""
    selects = any(node.op_type in graphs.SELECTING for node in traced.model.graph.node)
    returns_detections = selects and traced.torch_outputs[0].shape[-1] == _DETECTION_COLUMNS
    if returns_detections and contract.head.kind == "grid":
        error = _error_of_detections(traced, cut_model, contract)
    else:
        error = _error_of_outputs(traced, in_any_order=selects)
    if not error <= _TOLERANCE:  # written so that NaN fails too
        raise ModelError(
            f"The exported graph differs from PyTorch by {error:.2g}, and at most {_TOLERANCE} is allowed. "
            "Look for randomness, NaN weights, or state that changes from call to call in the module."
        )


def _error_of_outputs(traced: Traced, in_any_order: bool) -> float:
    """`in_any_order` is for a model that chooses among its cells, since near ties change their order."""
    session = open_session(traced.model.SerializeToString())
    onnx_outputs = session.run(None, {IMAGES: traced.probe})
    errors = []
    for found, expected in zip(onnx_outputs, traced.torch_outputs, strict=True):
        if in_any_order:
            found = np.sort(found, axis=None)
            expected = np.sort(expected, axis=None)
        errors.append(_relative_errors(found, expected).max())
    return float(np.max(errors))  # unlike Python's max, it never drops a NaN


def _error_of_detections(traced: Traced, cut_model: onnx.ModelProto, contract: Contract) -> float:
    """Near ties change which cells a head returns, so each of PyTorch's detections is looked for among all cells."""
    network = cpu_network(cut_model.SerializeToString())
    (logits,), (distances,) = network(traced.probe)
    boxes = boxes_xyxy(distances, contract.cells())
    scores = scores_of(logits)
    errors = []
    for detection in traced.torch_outputs[0].reshape(-1, _DETECTION_COLUMNS):
        score, class_id = detection[4:]
        if score == 0:  # padding
            continue
        candidates = np.vstack([boxes, scores[int(class_id)]]).T  # (cells, 5): the box and this class's score
        error_by_cell = _relative_errors(candidates, detection[:5]).max(axis=1)
        errors.append(error_by_cell.min())
    return float(np.max(errors, initial=0))


def _relative_errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Relative for large values, such as pixels, and absolute for small ones, such as scores."""
    return np.abs(found - expected) / (1 + np.abs(expected))
