"""From an ONNX file as users have it to a static, simplified FP32 graph at our opset."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from aeroedge.compiler.graphs import IR_VERSION, OPSET, Graph, Node, add_node, ints, is_constant
from aeroedge.compiler.importing.inputs import fix_inputs
from aeroedge.compiler.rewrites.exactness import check_exact
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import ModelError, first_line
from aeroedge.core.option_names import option
from aeroedge.runtime.widening import to_float32

NMS_PLUGINS = {"EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}
_QUANTIZING_OPS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_STDERR = 2  # the file descriptor


def simplify(model: onnx.ModelProto, spec: InputSpec) -> onnx.ModelProto:
    """A simplified copy that takes `spec`'s shape. It is checked to compute what the model does."""
    import onnxsim  # slow to load, and a rebuild does not need it

    try:
        inlined = onnx.inliner.inline_local_functions(model)  # a copy, so it may be changed in place
        static = _to_static_float32(inlined, spec)
        with _native_stderr_dropped():
            simplified, _ = onnxsim.simplify(static)
            _tidy(simplified)
            simplified = onnx.shape_inference.infer_shapes(simplified, strict_mode=True)
    except ModelError:
        raise
    except Exception as error:  # three libraries look at the graph, each with errors of its own
        height, width = spec.size_hw
        raise ModelError(
            f"The model is not a valid graph for a {width}x{height} input: {first_line(error)}\n"
            f"Export it again with opset={OPSET}, or give a {option('size_hw')} that is a multiple of its largest "
            "stride."
        ) from error
    check_exact(static, simplified, spec, "Simplifying")
    return simplified


def _to_static_float32(model: onnx.ModelProto, spec: InputSpec) -> onnx.ModelProto:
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
    with os.fdopen(os.dup(_STDERR), "wb") as original, Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)


def _tidy(model: onnx.ModelProto) -> None:
    """In place: Constant nodes become weights, an NMS plugin is cut off, and the nodes are sorted.

    FP16 converters append their Casts, and so leave the nodes out of order.
    """
    graph = gs.import_onnx(model)
    for node in list(graph.nodes):
        if node.op == "Constant" and "value" in node.attrs and node.outputs[0] not in graph.outputs:
            output = node.outputs.pop()
            output.to_constant(node.attrs["value"].values)
        elif node.op == "Resize":
            _leave_out_empty_inputs(node)
        elif node.op in NMS_PLUGINS:
            _end_before_plugin(graph, node)
    graph.cleanup().toposort()
    model.graph.CopyFrom(gs.export_onnx(graph, do_type_check=False).graph)


def _leave_out_empty_inputs(node: Node) -> None:
    """Old exports give an empty tensor for an optional input that they do not use, and TensorRT warns of it."""
    for position, tensor in enumerate(list(node.inputs)):
        if is_constant(tensor) and tensor.values.size == 0:
            node.inputs[position] = gs.Variable.empty()


def _end_before_plugin(graph: Graph, plugin: Node) -> None:
    """Only TensorRT can run an NMS plugin, so the graph returns the boxes and scores that go into it."""
    boxes, scores = plugin.inputs[:2]
    boxes = add_node(graph, "Reshape", [boxes, ints(1, -1, 4)], "aeroedge/nms_boxes")  # may be (1, cells, 1, 4)
    graph.outputs = [tensor.to_variable(np.float32, shape=[None, None, None]) for tensor in (boxes, scores)]


def _check_operators(model: onnx.ModelProto) -> None:
    nodes = model.graph.node
    if any(node.op_type in _QUANTIZING_OPS for node in nodes):
        raise ModelError(
            f"The model is already quantized. Give the float model; {option('precision', 'int8')} calibrates it."
        )
    unknown = set()
    for node in nodes:
        if node.op_type in NMS_PLUGINS:
            continue
        domain = node.domain.removeprefix("ai.onnx")  # the standard domain is written so, or left empty
        if domain:
            unknown.add(f"{domain}::{node.op_type}")
        elif not onnx.defs.has(node.op_type):
            unknown.add(node.op_type)
    if unknown:
        raise ModelError(
            f"The model uses {', '.join(sorted(unknown))}, which is not a standard ONNX operator. "
            "Rewrite that layer with standard operators and export the model again."
        )
