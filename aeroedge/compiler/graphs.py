"""What the ONNX passes share: converting, building, searching and running a graph.

Layers are found by structure, never by an exporter's names. graphsurgeon has two traps. Its nodes cannot be hashed, so
sets of nodes hold their `id`. And a tensor's `inputs` and `outputs` are nodes: its producer and its consumers.
"""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.core.contract import DISTANCES, LOGITS, Contract, InputSpec
from aeroedge.core.errors import ModelError, first_line
from aeroedge.core.option_names import option
from aeroedge.runtime.backends.onnxruntime import open_session

OPSET = 19
IR_VERSION = 9

# Operators that choose among the cells, as a built-in NMS or an NMS-free head's top-k does.
SELECTING = {"NonMaxSuppression", "NonZero", "TopK"}
# Operators that move values and change none.
REARRANGING = {
    "Concat",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_POINTWISE = {"Sigmoid", "Mul", "Relu", "LeakyRelu", "HardSwish", "HardSigmoid", "Clip", "Mish"}
_TARGET_SHAPE_INPUT = {"Reshape": 1, "Resize": 3}
_DFL_WEIGHTS_COMPARED = 64  # enough to tell 0, 1, 2, ... from trained weights

# graphsurgeon's classes, which carry no usable types
Graph: TypeAlias = Any
Node: TypeAlias = Any
Tensor: TypeAlias = Any


# Converting


def to_graph(model: onnx.ModelProto) -> Graph:
    """An editable copy, in topological order, with every tensor's type and shape."""
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return gs.import_onnx(inferred).toposort()


def to_model(graph: Graph) -> onnx.ModelProto:
    """The graph without its dead nodes, at our opset. Every node gets a unique name: TensorRT's layers take them."""
    graph.cleanup().toposort()
    taken: set[str] = set()
    for node in graph.nodes:
        if not node.name:
            node.name = node.outputs[0].name
        while node.name in taken:
            node.name += "_"
        taken.add(node.name)
    model = gs.export_onnx(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    model.ir_version = IR_VERSION
    return model


# Building


def add_node_into(graph: Graph, op: str, inputs: list[Any], output: Tensor, name: str, **attrs: Any) -> None:
    """Append a node called `name`, which writes the tensor `output`. NumPy inputs become constants."""
    tensors = []
    for position, value in enumerate(inputs):
        if isinstance(value, np.ndarray):
            tensors.append(gs.Constant(f"{name}/{position}", value))
        else:
            tensors.append(value)
    graph.nodes.append(gs.Node(op, name=name, attrs=attrs, inputs=tensors, outputs=[output]))


def add_node(graph: Graph, op: str, inputs: list[Any], name: str, dtype: Any = np.float32, **attrs: Any) -> Tensor:
    """Append a node and return its new output. Both are called `name`."""
    output = gs.Variable(name, dtype)
    add_node_into(graph, op, inputs, output, name, **attrs)
    return output


class NodeMaker:
    """`add_node` with automatic names, for writing formulas: `make("Mul", make("Exp", x), 0.5)`.

    A float stands for a float32 constant. Each output has the type of its node's first input. A name is the prefix,
    the operator and the number of nodes so far, so making the same nodes in another order renames them.
    """

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._graph = graph
        # The prefix may be in use already, as in a model that we exported.
        names_in_use = sum(name.startswith(prefix) for name in graph.tensors())
        self._prefix = f"{prefix}{names_in_use}/" if names_in_use else prefix

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> Tensor:
        operands = [np.array(value, np.float32) if isinstance(value, float) else value for value in inputs]
        name = f"{self._prefix}{op}_{len(self._graph.nodes)}"
        return add_node(self._graph, op, operands, name, dtype=operands[0].dtype, **attrs)

    def slice(self, tensor: Tensor, start: int, stop: int, axis: int) -> Tensor:
        return self("Slice", tensor, ints(start), ints(stop), ints(axis))

    def top_k(self, tensor: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The largest values along axis 1, and their positions."""
        values = self("TopK", tensor, ints(count), axis=1)
        positions = gs.Variable(f"{values.name}/positions", np.int64)
        values.inputs[0].outputs.append(positions)
        return values, positions

    def concat_levels(self, maps: Iterable[Tensor], rows: int) -> Tensor:
        """(1, rows, cells), from each level's (1, rows * anchors, height, width)."""
        flattened = [self("Reshape", level_map, ints(1, rows, -1)) for level_map in maps]
        return self("Concat", *flattened, axis=2)


def ints(*values: int) -> np.ndarray:
    """A shape, axes or indices, in the type that ONNX takes."""
    return np.array(values, np.int64)


def replace_input(node: Node, old: Tensor, new: Tensor) -> None:
    node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def set_outputs(graph: Graph, logits: Tensor, distances: Tensor, contract: Contract) -> None:
    """Make these the outputs, with the contract's names and shapes. The old outputs are renamed, and may still run."""
    for old in graph.outputs:
        old.name += f"/{len(graph.nodes)}"
    graph.outputs = [logits, distances]
    for output, name in ((logits, LOGITS), (distances, DISTANCES)):
        output.name = name
        output.shape = contract.shapes[name]


# Describing a tensor or a node


def is_constant(tensor: Tensor) -> bool:
    return isinstance(tensor, gs.Constant)


def is_float32(tensor: Tensor) -> bool:
    """An optional input that is left out has no name, and does not count."""
    return bool(tensor.name) and tensor.dtype == np.float32


def shape_of(tensor: Tensor) -> tuple[Any, ...]:
    """Empty if the shape is unknown. A dynamic side is a string or None."""
    return tuple(tensor.shape or ())


def has_static_shape(tensor: Tensor) -> bool:
    return all(isinstance(side, int) for side in shape_of(tensor))


def channels_of(layer: Node) -> int:
    return int(layer.outputs[0].shape[1])


def is_ungrouped_convolution(node: Node) -> bool:
    """Each output channel of such a layer is one row of its weights, so rows can be taken out freely."""
    return node.op == "Conv" and node.attrs.get("group", 1) == 1


def is_learned(node: Node) -> bool:
    """Whether it is a layer with trained weights.

    Two layers with fixed weights only decode, and do not count: the matrix that makes xyxy of xywh, and the weighted
    sum after a DFL softmax.
    """
    if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or not is_constant(node.inputs[1]):
        return False
    weights = node.inputs[1].values
    converts_boxes = weights.shape == (4, 4) and np.isin(weights, (-0.5, 0, 0.5, 1)).all()
    first_weights = weights.ravel()[:_DFL_WEIGHTS_COMPARED]
    sums_dfl_bins = weights.size > 1 and np.array_equal(first_weights, np.arange(len(first_weights)))
    return not (converts_boxes or sums_dfl_bins)


def is_activation(node: Node) -> bool:
    """Whether it is an activation or a part of one, which treats every channel and cell alike."""
    if node.op not in _POINTWISE:
        return False
    return all(tensor.values.size == 1 for tensor in node.inputs if is_constant(tensor))


def target_shape_position(op: str, input_names: list[str]) -> int | None:
    """Which input of a Reshape or Resize holds its output's shape. None for other nodes, and a Resize by scales."""
    position = _TARGET_SHAPE_INPUT.get(op)
    if position is None or position >= len(input_names) or not input_names[position]:
        return None
    return position


def multiply_adds(node: Node) -> int:
    if node.op == "Conv":
        return prod(node.outputs[0].shape) * prod(node.inputs[1].shape[1:])
    if node.op in ("MatMul", "Gemm"):
        return prod(node.outputs[0].shape) * node.inputs[0].shape[-1]
    return 0


# Searching


def activations(graph: Graph) -> list[Tensor]:
    """The graph's inputs, and every float32 tensor that a node writes."""
    tensors = list(graph.inputs)
    for node in graph.nodes:
        tensors += [tensor for tensor in node.outputs if is_float32(tensor)]
    return tensors


def producers(node: Node) -> list[Node]:
    return [producer for tensor in node.inputs for producer in tensor.inputs]


def consumers(node: Node) -> list[Node]:
    return [consumer for tensor in node.outputs for consumer in tensor.outputs]


def reach(
    start: Iterable[Node], step: Callable[[Node], list[Node]], through: Callable[[Node], bool] = lambda _: True
) -> dict[int, Node]:
    """The nodes one or more steps from `start`, by id. A node that fails `through` is included, and ends its path."""
    found: dict[int, Node] = {}
    frontier = [neighbour for node in start for neighbour in step(node)]
    while frontier:
        node = frontier.pop()
        if id(node) not in found:
            found[id(node)] = node
            if through(node):
                frontier += step(node)
    return found


def ids_of(nodes: Iterable[Node]) -> set[int]:
    return {id(node) for node in nodes}


def ids_up_to(nodes: list[Node]) -> set[int]:
    """The ids of these nodes, and of all that feed them."""
    return ids_of(nodes) | reach(nodes, producers).keys()


def with_op(nodes: Iterable[Node], *ops: str) -> list[Node]:
    """Those of the nodes that run one of these operators."""
    return [node for node in nodes if node.op in ops]


def last_layers(graph: Graph) -> list[Node]:
    """The learned layers that no other follows: one for each branch of the head at each level."""
    learned = [node for node in graph.nodes if is_learned(node)]
    earlier = reach(learned, producers)
    return [node for node in learned if id(node) not in earlier]


def tail(graph: Graph) -> list[Node]:
    """The decoding that comes after all learned layers, in topological order."""
    body = ids_up_to(last_layers(graph))
    return [node for node in graph.nodes if id(node) not in body]


def decoding_of(graph: Graph, output: Tensor) -> list[Node]:
    """The part of the tail that this output comes through."""
    feeding = ids_up_to(output.inputs)
    return [node for node in tail(graph) if id(node) in feeding]


def selects(nodes: list[Node]) -> bool:
    """Whether these nodes choose among the cells."""
    return any(node.op in SELECTING for node in nodes)


# Running


def runner(graph: Graph, tensors: list[Tensor]) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A function from the graph's input to the values of these tensors, on the CPU."""
    own_outputs = list(graph.outputs)
    graph.outputs = own_outputs + [tensor for tensor in tensors if tensor not in own_outputs]
    session = open_session(to_model(graph.copy()).SerializeToString())
    graph.outputs = own_outputs
    names = [tensor.name for tensor in tensors]
    input_name = graph.inputs[0].name

    def run(images: np.ndarray) -> list[np.ndarray]:
        try:
            return session.run(names, {input_name: images})
        except Exception as error:  # ONNX Runtime's error types share no base
            height, width = images.shape[2:]
            raise ModelError(
                f"The model does not run on a {width}x{height} input: {first_line(error)}\n"
                f"Give a {option('size_hw')} that is a multiple of its largest stride, usually 32."
            ) from error

    return run


def run_on_probe(graph: Graph, tensors: list[Tensor], spec: InputSpec) -> list[np.ndarray]:
    """The values of these tensors for the first of `probe_inputs`."""
    run = runner(graph, tensors)
    return run(next(probe_inputs(spec)))


def probe_inputs(spec: InputSpec) -> Iterator[np.ndarray]:
    """Four generated network inputs, always the same, for when there are no frames.

    The first has detail at several scales, as a photograph does. The others are extremes, to show overflows.
    """
    height, width = spec.size_hw
    rng = np.random.default_rng(0)

    def random_squares(side_px: int) -> np.ndarray:
        coarse = rng.uniform(0, 255, (3, height // side_px + 1, width // side_px + 1))
        enlarged = coarse.repeat(side_px, axis=1).repeat(side_px, axis=2)
        return enlarged[:, :height, :width]

    textured = 0.5 * random_squares(48) + 0.35 * random_squares(12) + 0.15 * random_squares(3)
    saturated = np.where(random_squares(4) > 128, 255, 0)
    black = np.zeros_like(textured)
    white = np.full_like(textured, 255)
    gain, bias, _ = spec.gain_bias_pad()[:, :, None, None]
    for pixels in (textured, saturated, black, white):
        normalised = np.rint(pixels) * gain + bias
        yield normalised.astype(np.float32)[None]
