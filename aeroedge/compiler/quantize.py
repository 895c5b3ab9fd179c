"""INT8 as explicit Q/DQ nodes, in the form that TensorRT takes: symmetric, on each convolution's input and weights."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node

INT8_MAX = 127


def int8_convolutions(graph: Graph) -> list[Node]:
    """Every learned convolution but the head's, the stem's and those of channel gates.

    The head is each last layer and whatever feeds it alone: rounding there moves scores and boxes directly.
    The stem is the first two convolutions, which see the finest detail and have too few channels to gain much.
    A gate reads one pooled value a channel: it costs nothing, and its error would scale a whole map.
    """
    last = graphs.last_layers(graph)
    fed = Counter(key for layer in last for key in graphs.reach([layer], graphs.producers))
    convolutions = [node for node in graph.nodes if node.op == "Conv" and graphs.is_learned(node)]
    return [node for node in convolutions[2:] if fed[id(node)] >= min(2, len(last)) and not _is_gate(node)]


def _is_gate(convolution: Node) -> bool:
    return sum(side != 1 for side in convolution.inputs[0].shape or (0, 0)) <= 1


def to_int8(model: onnx.ModelProto, ranges: Mapping[str, float], layers: Collection[str]) -> onnx.ModelProto:
    """Quantize the named convolutions. `ranges` holds, for each one's input, the |value| that maps to 127."""
    graph = graphs.to_graph(model)
    paired: dict[str, Tensor] = {}  # a tensor with several readers is quantized once
    for node in list(graph.nodes):
        if node.name in layers:
            activation, weights = node.inputs[:2]
            per_channel = np.abs(weights.values).reshape(len(weights.values), -1).max(axis=1)
            for index, (tensor, limit) in enumerate([(activation, ranges[activation.name]), (weights, per_channel)]):
                if tensor.name not in paired:
                    paired[tensor.name] = _pair(graph, tensor, _scale(limit))
                node.inputs[index] = paired[tensor.name]
    return graphs.to_model(graph)


def _scale(limit: float | np.ndarray) -> np.ndarray:
    """Rounded up to a positive FP16 number, so that the FP16 and FP32 forms of a graph quantize alike."""
    exact = np.asarray(limit, np.float64) / INT8_MAX
    half = exact.astype(np.float16)
    return np.where((half < exact) | (half == 0), np.nextafter(half, np.float16(np.inf)), half).astype(np.float32)


def _pair(graph: Graph, tensor: Tensor, scale: np.ndarray) -> Tensor:
    name = tensor.name
    parameters = [gs.Constant(f"{name}/scale", scale), gs.Constant(f"{name}/zero", np.zeros(scale.shape, np.int8))]
    axis = {"axis": 0} if scale.ndim else {}
    quantized = add_node(graph, "QuantizeLinear", [tensor, *parameters], f"{name}/q", np.int8, **axis)
    return add_node(graph, "DequantizeLinear", [quantized, *parameters], f"{name}/dq", **axis)
