"""The borders of an INT8 graph: the tensors at which it changes type. TensorRT pays for each with a reformat."""

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, is_constant
from aeroedge.core.prepared import Border


def find_borders(graph: Graph) -> tuple[Border, ...]:
    """In running order. `graph` has its Q/DQ nodes.

    A border is a tensor that is quantized though no INT8 kernel wrote it, or one that an INT8 kernel wrote and a float
    operator reads.
    """
    in_int8: set[str] = set()  # names of the tensors that INT8 kernels write, and of their dequantized forms
    borders: dict[str, Border] = {}
    for node in graph.nodes:
        if node.op == "QuantizeLinear":
            source = node.inputs[0]
            if not is_constant(source) and source.name not in in_int8:
                borders[source.name] = Border(source.name, "int8", tuple(source.shape))
        elif node.op == "DequantizeLinear" or _runs_in_int8(node, in_int8):
            in_int8.add(node.outputs[0].name)
        else:
            for tensor in node.inputs:
                if tensor.name in in_int8:
                    borders[tensor.name] = Border(tensor.name, "float", tuple(tensor.shape))
    return tuple(borders.values())


def _runs_in_int8(node: Node, in_int8: set[str]) -> bool:
    if node.op == "Conv":
        return node.inputs[1].name in in_int8
    return can_follow_into_int8(node) and all(tensor.name in in_int8 for tensor in computed_inputs(node))


def can_follow_into_int8(node: Node) -> bool:
    """Whether TensorRT fuses this node into an INT8 convolution, or runs it on INT8 values as they are."""
    return is_fused_activation(node) or is_residual_add(node) or only_moves_values(node)


def is_fused_activation(node: Node) -> bool:
    """An activation of one convolution. A product of two maps, as in a gate, is not."""
    if not graphs.is_activation(node):
        return False
    earlier = graphs.reach([node], graphs.producers, through=graphs.is_activation)
    starts = [one for one in earlier.values() if not graphs.is_activation(one)]
    return len(starts) == 1 and starts[0].op == "Conv"


def is_residual_add(node: Node) -> bool:
    return node.op == "Add" and len(computed_inputs(node)) == 2


def only_moves_values(node: Node) -> bool:
    """A join, a max-pooling or an upsampling: rounding before it is the same as rounding after it."""
    if node.op == "Concat":
        return not any(map(is_constant, node.inputs))
    return node.op == "MaxPool" or (node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest")


def computed_inputs(node: Node) -> list[Tensor]:
    """Not its constants, nor the optional inputs that it leaves out."""
    return [tensor for tensor in node.inputs if tensor.name and not is_constant(tensor)]
