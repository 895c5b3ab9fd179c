"""Loading a user's PyTorch module, tracing it to ONNX, and holding the result against it."""

import contextlib
import importlib.util
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import torch

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.checkpoints import refuse_ultralytics_checkpoint
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract, InputSpec, boxes_xyxy, names_in_order, scores_of
from aeroedge.core.errors import ModelError, first_line, require
from aeroedge.runtime.backends.onnxruntime import cpu_network, open_session

_TOLERANCE = 1e-3


def load_module(module_name: str, factory: str, weights: Path | None) -> torch.nn.Module:
    """Call `factory` from an importable module or a .py file, and load `weights` into what it returns."""
    file = Path(module_name) if module_name.endswith(".py") else None
    folder = str((file.parent if file else Path()).resolve())
    sys.path.insert(0, folder)
    try:
        module = getattr(_import_file(file) if file else importlib.import_module(module_name), factory)()
    except Exception as error:  # the user's own code
        raise ModelError(
            f"{module_name}:{factory} failed with {type(error).__name__}: {first_line(error)}\n"
            "It must be importable from the current folder, take no arguments and return a torch.nn.Module."
        ) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(module, torch.nn.Module):
        raise ModelError(
            f"{module_name}:{factory} returned a {type(module).__name__}. It must return a torch.nn.Module."
        )
    if weights:
        try:
            module.load_state_dict(_read_weights(weights))
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:400]
            raise ModelError(
                f"{weights} does not fit the module. {detail}\nGive this architecture's weights."
            ) from error
    return module.float().cpu().eval()


def _import_file(file: Path) -> ModuleType:
    """Under a name of its own: another model.py may have been imported already."""
    spec: Any = importlib.util.spec_from_file_location(f"aeroedge_user_{file.stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _read_weights(path: Path) -> Mapping[str, Any]:
    refuse_ultralytics_checkpoint(path)
    is_safetensors = path.suffix.lower() == ".safetensors"
    safetensors = require("safetensors.torch", "torch")
    try:
        saved = safetensors.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        state = next((saved[key] for key in ("state_dict", "model") if isinstance(saved.get(key), Mapping)), saved)
    except Exception as error:
        found = "it does not exist" if not path.exists() else "it is cut off, or holds Python objects besides tensors"
        raise ModelError(
            f"Cannot read weights from {path}: {found}. Save them with torch.save(model.state_dict(), FILE), "
            "or as safetensors."
        ) from error
    return state


def options_of(module: torch.nn.Module) -> ModelOptions:
    """What the module says of itself. `mean` and `std` are not read: a module that has them applies them."""
    names = getattr(module, "class_names", None) or getattr(module, "names", None)
    strides = getattr(module, "strides", None)
    try:
        return ModelOptions(
            class_names=names_in_order(names) if names else None,
            strides=None if strides is None else tuple(int(stride) for stride in strides),
            needs_nms=getattr(module, "needs_nms", None),
        )
    except (TypeError, ValueError, KeyError) as error:
        raise ModelError(
            f"The module's class_names or strides cannot be read ({error!r}). Make each a list."
        ) from error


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
        while isinstance(output, tuple | list) and output and not isinstance(output[0], torch.Tensor):
            output = output[0]
        parts = output if isinstance(output, tuple | list) else [output]
        return {f"output{index}": part for index, part in enumerate(parts) if isinstance(part, torch.Tensor)}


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


def trace(module: torch.nn.Module, spec: InputSpec) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """The module as ONNX, and what PyTorch gives for the first probe, which is not the input that was traced."""
    wrapped = _Outputs(module).eval()
    probe, example, *_ = map(torch.from_numpy, graphs.probe_inputs(spec))
    try:
        with torch.no_grad():
            expected = {name: value.numpy().copy() for name, value in wrapped(probe).items()}
    except Exception as error:  # the user's own code
        raise ModelError(
            f"The module fails on an input of shape {spec.shape}: {first_line(error)}\n"
            "It must take one float image batch; --size sets its width and height. If it takes one channel, "
            "export it to ONNX and give that file."
        ) from error
    if not expected:
        raise ModelError(
            "The module returns no tensor, so it is not a detector. docs/models.md lists what it may return."
        )
    try:
        with torch.no_grad(), _quiet():
            program: Any = torch.onnx.export(
                wrapped,
                (example,),
                input_names=[IMAGES],
                output_names=list(expected),
                opset_version=graphs.OPSET,
                dynamo=True,
                verbose=False,
            )
            model = program.model_proto
    except Exception as error:
        raise ModelError(
            f"PyTorch cannot export the module: {first_line(error.__cause__ or error)}\n"
            "Its forward pass must use standard operators and must not branch on the values of tensors."
        ) from error
    graph = model.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]:
        del part.metadata_props[:]  # stack traces, with the user's paths
    return model, list(expected.values())


def check_export(
    traced: onnx.ModelProto, cut: onnx.ModelProto, contract: Contract, spec: InputSpec, expected: list[np.ndarray]
) -> None:
    """`spec` and `expected` are those of `trace`."""
    probe = next(graphs.probe_inputs(spec))
    selects = any(node.op_type in graphs.SELECTING for node in traced.graph.node)
    if selects and expected[0].shape[-1] == 6 and contract.head.kind == "grid":
        logits, distances = cpu_network(cut.SerializeToString())(probe)
        error = _selection_error(expected[0].reshape(-1, 6), logits, distances, contract)
    else:
        found = open_session(traced.SerializeToString()).run(None, {IMAGES: probe})
        if selects:  # near ties change the order
            found, expected = ([np.sort(values, axis=None) for values in side] for side in (found, expected))
        error = np.max([(np.abs(a - b) / (1 + np.abs(b))).max() for a, b in zip(found, expected, strict=True)])
    if not error <= _TOLERANCE:
        raise ModelError(
            f"The exported graph differs from PyTorch by {error:.2g}, and at most {_TOLERANCE} is allowed. "
            "Look for randomness, NaN weights, or state that changes from call to call in the module."
        )


def _selection_error(rows: np.ndarray, logits: np.ndarray, distances: np.ndarray, contract: Contract) -> float:
    """Near ties reorder a head's own choice of (x1, y1, x2, y2, score, class), so each is sought among all cells."""
    boxes, scores = boxes_xyxy(distances[0], contract.cells()), scores_of(logits[0])
    errors = [
        (np.abs(np.vstack([boxes, scores[int(row[5])]]).T - row[:5]) / (1 + np.abs(row[:5]))).max(axis=1).min()
        for row in rows[rows[:, 4] != 0]
    ]
    return float(np.max(errors, initial=0))
