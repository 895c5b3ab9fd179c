"""The borders of an INT8 graph: the tensors at which it changes type. TensorRT pays for each with a reformat."""

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, is_constant
from aeroedge.core.prepared import Border


def find_borders(graph: Graph) -> tuple[Border, ...]:
    """The borders, in running order, of a graph that has its Q/DQ nodes.

    A border is a tensor that is quantized though no INT8 kernel wrote it, or one that an INT8 kernel wrote and a float
    operator reads.
    """
    int8_tensors: set[str] = set()  # names of the tensors that INT8 kernels write, and of their dequantized forms
    borders: dict[str, Border] = {}
    for node in graph.nodes:
        if node.op == "QuantizeLinear":
            tensor = node.inputs[0]
            if not is_constant(tensor) and tensor.name not in int8_tensors:
                borders[tensor.name] = Border(tensor.name, into="int8", shape=tuple(tensor.shape))
        elif node.op == "DequantizeLinear" or _runs_in_int8(node, int8_tensors):
            int8_tensors.add(node.outputs[0].name)
        else:
            for tensor in node.inputs:
                if tensor.name in int8_tensors:
                    borders[tensor.name] = Border(tensor.name, into="float", shape=tuple(tensor.shape))
    return tuple(borders.values())


def _runs_in_int8(node: Node, int8_tensors: set[str]) -> bool:
    if node.op == "Conv":
        weights = node.inputs[1]
        return weights.name in int8_tensors
    return can_stay_in_int8(node) and all(tensor.name in int8_tensors for tensor in computed_inputs(node))


def can_stay_in_int8(node: Node) -> bool:
    """Whether TensorRT fuses this node into an INT8 convolution, or runs it on INT8 values as they are."""
    return is_fused_activation(node) or is_residual_add(node) or commutes_with_quantization(node)


def is_fused_activation(node: Node) -> bool:
    """Whether it is the activation of one convolution. A product of two feature maps, as in a channel gate, is not."""
    if not graphs.is_activation(node):
        return False
    upstream = graphs.reach([node], graphs.producers, through=graphs.is_activation)
    feeding_layers = [producer for producer in upstream.values() if not graphs.is_activation(producer)]
    return len(feeding_layers) == 1 and feeding_layers[0].op == "Conv"


def is_residual_add(node: Node) -> bool:
    return node.op == "Add" and len(computed_inputs(node)) == 2


def commutes_with_quantization(node: Node) -> bool:
    """Concat, max-pooling and nearest upsampling only copy values: rounding before them equals rounding after."""
    if node.op == "Concat":
        return not any(map(is_constant, node.inputs))
    if node.op == "Resize":
        return node.attrs.get("mode", "nearest") == "nearest"
    return node.op == "MaxPool"


def computed_inputs(node: Node) -> list[Tensor]:
    """A node's inputs without its constants, and without the optional inputs that it omits, which have no name."""
    return [tensor for tensor in node.inputs if tensor.name and not is_constant(tensor)]
