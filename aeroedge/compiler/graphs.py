"""Small tools that the ONNX passes share. Layers are found by structure, never by name."""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.core.contract import DISTANCES, LOGITS, Contract, InputSpec
from aeroedge.core.errors import ModelError, first_line
from aeroedge.runtime.backends.onnxruntime import open_session

OPSET, IR_VERSION = 19, 9
SELECTING = {"NonMaxSuppression", "NonZero", "TopK"}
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
TARGET_INPUT = {"Reshape": 1, "Resize": 3}  # which input holds the shape of the output
_POINTWISE = {"Sigmoid", "Mul", "Relu", "LeakyRelu", "HardSwish", "HardSigmoid", "Clip", "Mish"}

# graphsurgeon's classes, which carry no usable types
Graph: TypeAlias = Any
Node: TypeAlias = Any
Tensor: TypeAlias = Any


def to_graph(model: onnx.ModelProto) -> Graph:
    """An editable copy, in running order, with every tensor's type and shape."""
    return gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True)).toposort()


def to_model(graph: Graph) -> onnx.ModelProto:
    """The graph without its dead nodes, at our opset. Every node gets a unique name: TensorRT's layers take them."""
    graph.cleanup().toposort()
    taken: set[str] = set()
    for node in graph.nodes:
        node.name = node.name or node.outputs[0].name
        while node.name in taken:
            node.name += "_"
        taken.add(node.name)
    model = gs.export_onnx(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    model.ir_version = IR_VERSION
    return model


def add_node(graph: Graph, op: str, inputs: list[Any], name: str, dtype: Any = np.float32, **attrs: Any) -> Tensor:
    """Append a node whose one output is called `name`. NumPy inputs become constants."""
    inputs = [gs.Constant(f"{name}/{i}", x) if isinstance(x, np.ndarray) else x for i, x in enumerate(inputs)]
    output = gs.Variable(name, dtype)
    graph.nodes.append(gs.Node(op, name, attrs, inputs, [output]))
    return output


class NodeMaker:
    """Adds nodes under one prefix. Each one's type is that of its first input. A float stands for a constant."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        earlier = sum(name.startswith(prefix) for name in graph.tensors())  # as in a model that we exported
        self._graph, self._prefix = graph, f"{prefix}{earlier}/" if earlier else prefix

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> Tensor:
        arrays = [np.array(x, np.float32) if isinstance(x, float) else x for x in inputs]
        name = f"{self._prefix}{op}_{len(self._graph.nodes)}"
        return add_node(self._graph, op, arrays, name, arrays[0].dtype, **attrs)

    def slice(self, x: Tensor, start: int, stop: int, axis: int) -> Tensor:
        return self("Slice", x, ints(start), ints(stop), ints(axis))

    def top_k(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values = self("TopK", x, ints(count), axis=1)
        positions = gs.Variable(f"{values.name}/positions", np.int64)
        values.inputs[0].outputs.append(positions)
        return values, positions

    def joined(self, maps: Iterable[Tensor], rows: int) -> Tensor:
        """(1, rows, cells), from each level's (1, rows * anchors, height, width)."""
        return self("Concat", *(self("Reshape", one, ints(1, rows, -1)) for one in maps), axis=2)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def is_constant(tensor: Tensor) -> bool:
    return isinstance(tensor, gs.Constant)


def is_float32(tensor: Tensor) -> bool:
    return bool(tensor.name) and tensor.dtype == np.float32


def activations(graph: Graph) -> list[Tensor]:
    return [*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs if is_float32(tensor))]


def producers(node: Node) -> list[Node]:
    return [producer for tensor in node.inputs for producer in tensor.inputs]


def consumers(node: Node) -> list[Node]:
    return [consumer for tensor in node.outputs for consumer in tensor.outputs]


def reach(
    start: Iterable[Node], step: Callable[[Node], list[Node]], through: Callable[[Node], bool] = lambda _: True
) -> dict[int, Node]:
    """Nodes found by stepping from `start`, by id (they cannot be hashed). The walk goes on past `through` only."""
    found: dict[int, Node] = {}
    frontier = [neighbour for node in start for neighbour in step(node)]
    while frontier:
        node = frontier.pop()
        if id(node) not in found:
            found[id(node)] = node
            if through(node):
                frontier += step(node)
    return found


def is_learned(node: Node) -> bool:
    """A layer with trained weights.

    Two are decoding, and do not count: the weighted sum after a DFL softmax, and the matrix that makes xyxy of xywh.
    """
    if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or not is_constant(node.inputs[1]):
        return False
    weights = node.inputs[1].values
    if weights.shape == (4, 4) and np.isin(weights, (-0.5, 0, 0.5, 1)).all():
        return False
    return not np.array_equal(weights.ravel()[:64], np.arange(weights.size)[:64]) or weights.size < 2


def is_activation(node: Node) -> bool:
    """An activation or a part of one: it treats every channel and cell alike."""
    return node.op in _POINTWISE and all(x.values.size == 1 for x in node.inputs if is_constant(x))


def last_layers(graph: Graph) -> list[Node]:
    """The learned layers that no other follows: one for each branch of the head at each level."""
    learned = [node for node in graph.nodes if is_learned(node)]
    earlier = reach(learned, producers)
    return [node for node in learned if id(node) not in earlier]


def tail(graph: Graph) -> list[Node]:
    """The decoding that comes after all learned layers, in running order."""
    last = last_layers(graph)
    body = reach(last, producers).keys() | set(map(id, last))
    return [node for node in graph.nodes if id(node) not in body]


def decoding_of(graph: Graph, output: Tensor) -> list[Node]:
    """The part of the tail that this output comes through."""
    feeding = reach(output.inputs, producers).keys() | set(map(id, output.inputs))
    return [node for node in tail(graph) if id(node) in feeding]


def operators_after_layers(graph: Graph, output: Tensor) -> set[str]:
    return {node.op for node in decoding_of(graph, output)}


def set_outputs(graph: Graph, logits: Tensor, distances: Tensor, contract: Contract) -> None:
    """Give these tensors the contract's names and shapes. Those that had the names keep running under others."""
    for old in graph.outputs:
        old.name += f"/{len(graph.nodes)}"
    graph.outputs = [logits, distances]
    for output, name in zip(graph.outputs, (LOGITS, DISTANCES), strict=True):
        output.name, output.shape = name, contract.shapes[name]


def multiply_adds(node: Node) -> int:
    if node.op == "Conv":
        return prod(node.outputs[0].shape) * prod(node.inputs[1].shape[1:])
    if node.op in ("MatMul", "Gemm"):
        return prod(node.outputs[0].shape) * node.inputs[0].shape[-1]
    return 0


def selects(nodes: list[Node]) -> bool:
    """Whether these nodes choose among the cells, as a built-in NMS or an NMS-free head's top-k does."""
    return any(node.op in SELECTING for node in nodes)


def runner(graph: Graph, tensors: list[Tensor]) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A function from the input to the values of these tensors."""
    outputs, graph.outputs = list(graph.outputs), [*graph.outputs, *(t for t in tensors if t not in graph.outputs)]
    session = open_session(to_model(graph.copy()).SerializeToString())
    graph.outputs = outputs
    names, input_name = [tensor.name for tensor in tensors], graph.inputs[0].name

    def run(images: np.ndarray) -> list[np.ndarray]:
        try:
            return session.run(names, {input_name: images})
        except Exception as error:  # ONNX Runtime's error types share no base
            raise ModelError(
                f"The model does not run on a {images.shape[3]}x{images.shape[2]} input: {first_line(error)}\n"
                "Give a --size that is a multiple of its largest stride, usually 32."
            ) from error

    return run


def probe_inputs(spec: InputSpec) -> Iterator[np.ndarray]:
    """Generated network inputs, for when there are no frames: patches at several scales, then harsh extremes."""
    height, width = spec.size_hw
    rng = np.random.default_rng(0)

    def patches(side: int) -> np.ndarray:
        coarse = rng.uniform(0, 255, (3, height // side + 1, width // side + 1))
        return coarse.repeat(side, 1).repeat(side, 2)[:, :height, :width]

    gain, bias, _ = spec.gain_bias_pad()[:, :, None, None]
    mixed = 0.5 * patches(48) + 0.35 * patches(12) + 0.15 * patches(3)
    for pixels in (mixed, 255 * (patches(4) > 128), np.zeros_like(mixed), np.full_like(mixed, 255)):
        yield (np.rint(pixels) * gain + bias).astype(np.float32)[None]
