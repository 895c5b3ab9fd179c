"""From an ONNX file as users have it to a static, simplified FP32 graph at our opset."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from aeroedge.compiler.graphs import IR_VERSION, OPSET, add_node, is_constant
from aeroedge.compiler.importing.inputs import fix_inputs
from aeroedge.compiler.rewrites.exactness import check_exact
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import ModelError, first_line
from aeroedge.runtime.graph_files import external_places
from aeroedge.runtime.widening import to_float32

MAX_MODEL_BYTES = 1_000_000_000  # four times the largest YOLO; protobuf itself ends at 2 GB
NMS_PLUGINS = {"EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}


def read_onnx(path: Path) -> onnx.ModelProto:
    remedy = "Copy or export it again."
    _check_size(path, path.stat().st_size)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        _check_size(path, sum(file.stat().st_size for file in _weight_files(model, path)))
        onnx.load_external_data_for_model(model, str(path.parent))
        if any(external_places(model)):  # as in a sparse tensor, which ONNX Runtime would go on to look for
            raise ValueError("some of its weights cannot be loaded")
    except ModelError:
        raise
    except Exception as error:  # from protobuf, the file system, or the check on external weights
        raise ModelError(f"{path} is cut off or is not an ONNX file ({first_line(error)}). {remedy}") from error
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise ModelError(f"{path} is cut off or is not an ONNX file (it holds no complete graph). {remedy}")
    return model


def _weight_files(model: onnx.ModelProto, path: Path) -> set[Path]:
    folder = path.parent.resolve()
    files = {place: (folder / place).resolve() for place in external_places(model)}
    if outside := [place for place, file in files.items() if not file.is_relative_to(folder)]:
        raise ModelError(f"{path} keeps weights in {outside[0]}, outside its folder. Export it again, as one file.")
    return set(files.values())


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        found_mb, limit_mb = size_bytes // 10**6, MAX_MODEL_BYTES // 10**6
        raise ModelError(f"{path} holds {found_mb:,} MB, and the limit is {limit_mb:,}. Use a smaller model.")


def simplify(model: onnx.ModelProto, spec: InputSpec) -> onnx.ModelProto:
    import onnxsim  # slow to load, and a rebuild does not need it

    try:
        static = _static_float32(onnx.inliner.inline_local_functions(model), spec)  # inlining also copies
        with _native_stderr_dropped():
            simple = onnx.shape_inference.infer_shapes(_tidy(onnxsim.simplify(static)[0]), strict_mode=True)
    except ModelError:
        raise
    except Exception as error:  # three libraries look at the graph, each with errors of its own
        raise ModelError(
            f"The model is not a valid graph for a {spec.size_hw[1]}x{spec.size_hw[0]} input: {first_line(error)}\n"
            f"Export it again with opset={OPSET}, or give a --size that is a multiple of its largest stride."
        ) from error
    check_exact(static, simple, spec, "Simplifying")
    return simple


def _static_float32(model: onnx.ModelProto, spec: InputSpec) -> onnx.ModelProto:
    _check_operators(model)
    _tidy(model)
    # Recorded shapes may be symbolic or stale; they are all inferred again.
    del model.graph.value_info[:]
    for output in model.graph.output:
        for side in output.type.tensor_type.shape.dim:
            side.Clear()
    model = onnx.version_converter.convert_version(to_float32(model), OPSET)
    model.ir_version = IR_VERSION
    fix_inputs(model, spec)
    return model


@contextmanager
def _native_stderr_dropped() -> Iterator[None]:
    """onnxsim's C++ prints a warning for each constant that it only manages to fold in a later round."""
    with os.fdopen(os.dup(2), "wb") as original, Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def _tidy(model: onnx.ModelProto) -> onnx.ModelProto:
    """In place: nodes in running order (FP16 converters append theirs), constants as weights, no NMS plugin."""
    graph = gs.import_onnx(model)
    for node in list(graph.nodes):
        if node.op == "Constant" and "value" in node.attrs and node.outputs[0] not in graph.outputs:
            node.outputs.pop().to_constant(node.attrs["value"].values)
        elif node.op == "Resize":  # old exports give an empty tensor for what is left out, and TensorRT warns of it
            node.inputs = [gs.Variable.empty() if is_constant(x) and not x.values.size else x for x in node.inputs]
        elif node.op in NMS_PLUGINS:  # only TensorRT can run it, so the graph ends at its boxes and scores
            # Its boxes may have an extra axis: (1, cells, 1, 4).
            boxes = add_node(graph, "Reshape", [node.inputs[0], np.array([1, -1, 4], np.int64)], "aeroedge/nms_boxes")
            graph.outputs = [tensor.to_variable(np.float32, [None] * 3) for tensor in (boxes, node.inputs[1])]
    model.graph.CopyFrom(gs.export_onnx(graph.cleanup().toposort(), do_type_check=False).graph)
    return model


def _check_operators(model: onnx.ModelProto) -> None:
    used = {(node.op_type, node.domain.removeprefix("ai.onnx")) for node in model.graph.node}
    if any(op in ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear") for op, _ in used):
        raise ModelError("The model is already quantized. Give the float model; --precision int8 calibrates it.")
    if unknown := sorted(
        f"{domain}::{op}".lstrip(":")
        for op, domain in used
        if op not in NMS_PLUGINS and (domain or not onnx.defs.has(op))
    ):
        raise ModelError(
            f"The model uses {', '.join(unknown)}, which is not a standard ONNX operator. "
            "Rewrite that layer with standard operators and export the model again."
        )
