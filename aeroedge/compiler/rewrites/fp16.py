"""Between FP32 and FP16. Precision lives in the graph, so every TensorRT version and ONNX Runtime read it alike."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor, add_node, is_constant, is_float32
from aeroedge.runtime.widening import to_float32

_HALF, _FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
_LARGEST = float(np.finfo(np.float16).max) / 4  # unseen frames may go higher than those measured
_SMALLEST = float(np.finfo(np.float16).smallest_subnormal) * 16  # under this, four bits or fewer are left


def layers_out_of_range(graph: Graph, peaks: Mapping[str, float]) -> list[str]:
    """Layers that read or write a tensor too large or too small for FP16. `peaks` holds each one's largest |value|."""

    def unsafe(tensor: Tensor) -> bool:
        peak = np.abs(tensor.values).max(initial=0) if is_constant(tensor) else peaks.get(tensor.name, 0)
        return not peak <= _LARGEST or 0 < peak < _SMALLEST

    return [node.name for node in graph.nodes if any(unsafe(t) for t in [*node.inputs, *node.outputs] if is_float32(t))]


def layers_that_may_overflow(graph: Graph) -> list[str]:
    """On some frame, however small their values were on those that were measured. Query heads have both kinds.

    A layer norm that is spelled out squares its input. An inverse sigmoid, log(x / (1 - x)), divides by next to nothing
    once a box is as large as the picture.
    """
    squares = [x for x in graph.nodes if x.op == "Pow" and any(y.op == "ReduceMean" for y in graphs.consumers(x))]
    norms = graphs.reach(squares, graphs.consumers, through=lambda node: node.op in ("ReduceMean", "Add", "Sqrt"))
    logarithms = [node for node in graph.nodes if node.op == "Log"]
    odds = [node for log in logarithms for node in graphs.producers(log) if node.op == "Div"]
    return [node.name for node in (*squares, *norms.values(), *logarithms, *odds)]


def to_float16(model: onnx.ModelProto, keep_fp32: Collection[str], half_ends: Collection[str] = ()) -> onnx.ModelProto:
    """Run every layer but those named in FP16. The graph's input and outputs stay FP32, but for `half_ends`."""
    graph = graphs.to_graph(model)
    twins: dict[str, Tensor] = {}  # by an FP32 tensor's name: the same values in FP16

    def twin(tensor: Tensor) -> Tensor:
        if tensor.name not in twins:
            name = f"{tensor.name}/fp16"
            twins[tensor.name] = (
                gs.Constant(name, tensor.values.astype(np.float16))
                if is_constant(tensor)
                else add_node(graph, "Cast", [tensor], name, np.float16, to=_HALF)
            )
        return twins[tensor.name]

    images = graph.inputs[0]
    if images.name in half_ends:
        graph.inputs = [gs.Variable(images.name, np.float16, images.shape)]
        images.name += "/fp32"
        twins[images.name] = graph.inputs[0]
        graph.nodes.append(gs.Node("Cast", images.name, {"to": _FLOAT}, [graph.inputs[0]], [images]))

    for node in list(graph.nodes):
        data_inputs = 1 if node.op == "Resize" else len(node.inputs)  # its scales are FP32 by definition
        floats = [index for index in range(data_inputs) if is_float32(node.inputs[index])]
        if node.name in keep_fp32 or node.op == "Cast" or not floats:
            continue
        for index in floats:
            node.inputs[index] = twin(node.inputs[index])
        for index, output in enumerate(list(node.outputs)):
            if is_float32(output):
                node.outputs[index] = twins[output.name] = gs.Variable(f"{output.name}/fp16", np.float16)
                # Casts that no FP32 layer turns out to read are removed with the other dead nodes.
                graph.nodes.append(
                    gs.Node("Cast", f"{output.name}/fp32", {"to": _FLOAT}, [twins[output.name]], [output])
                )
    for position, output in enumerate(list(graph.outputs)):
        if output.name in half_ends:
            half = graph.outputs[position] = twin(output)
            half.name, half.shape = output.name, output.shape
            output.name += "/wide"
    return graphs.to_model(graph)


def with_explicit_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP32 graph that rounds, and overflows, wherever `model` stores FP16.

    ONNX Runtime's CPU provider computes FP16 layers in FP32 from end to end, which would hide both.
    """
    halves = {name for name, tensor in graphs.to_graph(model).tensors().items() if tensor.dtype == np.float16}
    graph = graphs.to_graph(without_rounding(model))

    def round_into(output: Tensor, exact: Tensor) -> None:
        rounded = add_node(graph, "Cast", [exact], f"{output.name}/rounded", np.float16, to=_HALF)
        graph.nodes.append(gs.Node("Cast", f"{output.name}/widened", {"to": _FLOAT}, [rounded], [output]))

    for node in list(graph.nodes):
        for index, output in enumerate(list(node.outputs)):
            if output.name in halves:
                node.outputs[index] = gs.Variable(f"{output.name}/exact", np.float32)
                round_into(output, node.outputs[index])
    images = graph.inputs[0]
    if images.name in halves:
        graph.inputs = [gs.Variable(images.name, np.float32, images.shape)]
        images.name += "/fp16"
        round_into(images, graph.inputs[0])
    return graphs.to_model(graph)


def without_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in FP32 from end to end."""
    return to_float32(onnx.load_from_string(model.SerializeToString()))
