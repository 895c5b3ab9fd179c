"""Between FP32 and FP16. Precision lives in the graph, so every TensorRT version and ONNX Runtime read it alike."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, add_node_into, is_constant, is_float32
from aeroedge.runtime.widening import to_float32

_LARGEST = float(np.finfo(np.float16).max) / 4  # unseen frames may go higher than those measured
_SMALLEST = float(np.finfo(np.float16).smallest_subnormal) * 16  # under this, four bits or fewer are left


def layers_out_of_range(graph: Graph, peaks: Mapping[str, float]) -> list[str]:
    """Layers that read or write a tensor too large or too small for FP16. `peaks` holds each one's largest |value|."""

    def is_out_of_range(tensor: Tensor) -> bool:
        peak = np.abs(tensor.values).max(initial=0) if is_constant(tensor) else peaks.get(tensor.name, 0)
        is_too_large = not peak <= _LARGEST  # written so that NaN counts too
        is_too_small = 0 < peak < _SMALLEST
        return is_too_large or is_too_small

    names = []
    for node in graph.nodes:
        float_tensors = [tensor for tensor in (*node.inputs, *node.outputs) if is_float32(tensor)]
        if any(is_out_of_range(tensor) for tensor in float_tensors):
            names.append(node.name)
    return names


def layers_that_may_overflow(graph: Graph) -> list[str]:
    """Layers that may overflow on some frame, however small their values were on those that were measured.

    There are two kinds, and query heads have both. A layer norm that is spelled out squares its input. An inverse
    sigmoid, log(x / (1 - x)), divides by next to nothing once a box is as large as the image.
    """
    powers = graphs.with_op(graph.nodes, "Pow")
    squares = [power for power in powers if graphs.with_op(graphs.consumers(power), "ReduceMean")]
    norms = graphs.reach(squares, graphs.consumers, through=lambda node: node.op in ("ReduceMean", "Add", "Sqrt"))
    logarithms = graphs.with_op(graph.nodes, "Log")
    divisions = []
    for logarithm in logarithms:
        divisions += graphs.with_op(graphs.producers(logarithm), "Div")
    return [node.name for node in (*squares, *norms.values(), *logarithms, *divisions)]


def to_float16(model: onnx.ModelProto, keep_fp32: Collection[str], half_ends: Collection[str] = ()) -> onnx.ModelProto:
    """Run every layer in FP16, except those named in `keep_fp32`.

    The graph's input and outputs stay FP32, except those named in `half_ends`.
    """
    graph = graphs.to_graph(model)
    converter = _Fp16Converter(graph)
    if graph.inputs[0].name in half_ends:
        converter.convert_input()
    for node in list(graph.nodes):
        if node.name not in keep_fp32 and node.op != "Cast":
            converter.convert_node(node)
    for position, output in enumerate(list(graph.outputs)):
        if output.name in half_ends:
            converter.convert_output(position)
    return graphs.to_model(graph)


class _Fp16Converter:
    """Converts a graph in place, a piece at a time. Nodes must be converted in topological order.

    Each FP32 tensor stays, written by a Cast from its FP16 copy, for any FP32 layer that reads it. The Casts that none
    does read are removed with the other dead nodes.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._fp16_copies: dict[str, Tensor] = {}  # by the FP32 tensor's name

    def convert_input(self) -> None:
        fp32_images = self._graph.inputs[0]
        fp16_images = gs.Variable(fp32_images.name, np.float16, fp32_images.shape)
        self._graph.inputs = [fp16_images]
        fp32_images.name += "/fp32"
        self._fp16_copies[fp32_images.name] = fp16_images
        _cast_to_fp32(self._graph, fp16_images, into=fp32_images, name=fp32_images.name)

    def convert_node(self, node: Node) -> None:
        data_input_count = 1 if node.op == "Resize" else len(node.inputs)  # its scales are FP32 by definition
        float_positions = [position for position in range(data_input_count) if is_float32(node.inputs[position])]
        if not float_positions:
            return
        for position in float_positions:
            node.inputs[position] = self._fp16_copy(node.inputs[position])
        for position, fp32_output in enumerate(list(node.outputs)):
            if is_float32(fp32_output):
                fp16_output = gs.Variable(f"{fp32_output.name}/fp16", np.float16)
                node.outputs[position] = fp16_output
                self._fp16_copies[fp32_output.name] = fp16_output
                _cast_to_fp32(self._graph, fp16_output, into=fp32_output, name=f"{fp32_output.name}/fp32")

    def convert_output(self, position: int) -> None:
        fp32_output = self._graph.outputs[position]
        fp16_output = self._fp16_copy(fp32_output)
        fp16_output.name = fp32_output.name
        fp16_output.shape = fp32_output.shape
        fp32_output.name += "/wide"
        self._graph.outputs[position] = fp16_output

    def _fp16_copy(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self._fp16_copies:
            name = f"{tensor.name}/fp16"
            if is_constant(tensor):
                self._fp16_copies[tensor.name] = gs.Constant(name, tensor.values.astype(np.float16))
            else:
                self._fp16_copies[tensor.name] = _cast_to_fp16(self._graph, tensor, name)
        return self._fp16_copies[tensor.name]


def with_explicit_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP32 graph that rounds, and overflows, wherever `model` stores FP16.

    ONNX Runtime's CPU provider computes FP16 layers in FP32 from end to end, which would hide both.
    """
    tensors = graphs.to_graph(model).tensors()
    fp16_names = {name for name, tensor in tensors.items() if tensor.dtype == np.float16}
    graph = graphs.to_graph(without_rounding(model))

    def round_through_fp16(exact: Tensor, into: Tensor) -> None:
        rounded = _cast_to_fp16(graph, exact, f"{into.name}/rounded")
        _cast_to_fp32(graph, rounded, into=into, name=f"{into.name}/widened")

    for node in list(graph.nodes):
        for position, output in enumerate(list(node.outputs)):
            if output.name in fp16_names:
                exact = gs.Variable(f"{output.name}/exact", np.float32)
                node.outputs[position] = exact
                round_through_fp16(exact, into=output)
    images = graph.inputs[0]
    if images.name in fp16_names:
        exact = gs.Variable(images.name, np.float32, images.shape)
        graph.inputs = [exact]
        images.name += "/fp16"
        round_through_fp16(exact, into=images)
    return graphs.to_model(graph)


def without_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in FP32 from end to end."""
    copy = onnx.load_from_string(model.SerializeToString())
    return to_float32(copy)


def _cast_to_fp16(graph: Graph, tensor: Tensor, name: str) -> Tensor:
    return add_node(graph, "Cast", [tensor], name, dtype=np.float16, to=onnx.TensorProto.FLOAT16)


def _cast_to_fp32(graph: Graph, tensor: Tensor, into: Tensor, name: str) -> None:
    add_node_into(graph, "Cast", [tensor], into, name, to=onnx.TensorProto.FLOAT)
