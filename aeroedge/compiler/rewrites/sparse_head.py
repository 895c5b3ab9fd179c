"""The sparse head: the box branch runs only around the cells that score best, since no other box is ever read.

Each level keeps its best K cells. Their neighbourhoods are gathered into a batch of small patches, and the branch's own
convolutions run on those without padding. Wherever the dense branch would have padded, the patch is zeroed instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, is_constant
from aeroedge.core.contract import DISTANCES, LOGITS, Contract, scores_of
from aeroedge.core.errors import ModelError
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

MOST_CELLS = 3839  # TensorRT's TopK takes 3,840, and one tells of an overflow
_MARGIN, _LEAST_SHARE, _LEAST_CELLS = 2, 1 / 32, 256
_WORTHWHILE = 0.7  # of a level's dense multiply-adds
_OF_DFL = {"Softmax", "Conv", "MatMul", "Mul", "ReduceSum"}
DECODING, PATCHES = "aeroedge/sparse/", "aeroedge/patches/"  # how the names of the new nodes start


class _Branch(NamedTuple):
    """A level's box branch: a chain of convolutions and activations."""

    entry: Tensor  # (1, channels, height, width)
    nodes: list[Node]

    @property
    def reach(self) -> int:
        return sum(map(_reach_of, self.nodes))

    def flattened(self, node: "_Nodes") -> Tensor:
        """Its dense output, as (1, channels, cells)."""
        output = self.nodes[-1].outputs[0]
        return node("Reshape", output, _ints(1, output.shape[1], -1))

    def cost_of_a_patch(self) -> float:
        """In dense cells."""
        reach, sparse, dense = self.reach, 0, 0
        for node in self.nodes:
            if node.op == "Conv":
                reach -= _reach_of(node)
                sparse += (2 * reach + 1) ** 2 * node.inputs[1].values.size
                dense += node.inputs[1].values.size
        return sparse / dense


def count_active_cells(logits: np.ndarray, contract: Contract) -> np.ndarray:
    """By level: the cells of a dense head's (1, classes, cells) that pass the default confidence."""
    strides = contract.cells()[2, scores_of(logits[0].max(axis=0)) > DEFAULT_CONFIDENCE]
    return np.array([(strides == stride).sum() for stride in contract.head.strides], int)


def cells_to_keep(model: onnx.ModelProto, contract: Contract, busiest: Sequence[int]) -> tuple[int, ...]:
    """For each level, given the most cells that one frame fired there. A level that would gain nothing keeps all."""
    graph, kept = graphs.to_graph(model), []
    branches = _branches(graph, contract)
    for branch, fired in zip(branches, busiest, strict=True):
        cells = int(np.prod(branch.entry.shape[2:]))
        wanted = -(-int(max(fired * _MARGIN, cells * _LEAST_SHARE, _LEAST_CELLS)) // 32) * 32
        count = min(wanted, MOST_CELLS)
        kept.append(count if fired < count < _WORTHWHILE * cells / branch.cost_of_a_patch() else cells)
    if sum(kept) == contract.head.cell_count:
        raise ModelError("No level has so many idle cells that a sparse head would gain. Use --head dense.")
    _check_decoding(graph, branches, contract)
    return tuple(kept)


def _check_decoding(graph: Graph, branches: list[_Branch], contract: Contract) -> None:
    """The sparse head replaces all that follows the branches, so that must be plain distances or DFL, and no more."""
    node = _Nodes(graph, DECODING)
    ours = node("Concat", *(_distances(node, branch, branch.flattened(node)) for branch in branches), axis=2)
    found, expected = graphs.runner(graph, [ours, graph.outputs[1]])(next(graphs.probe_inputs(contract.input)))
    # A clamp may not act on the probe, so operators that DFL has no use for are refused too.
    decoding = graphs.reach(graph.outputs[1].inputs, graphs.producers)
    operators = {one.op for one in graphs.tail(graph) if id(one) in decoding} | {graph.outputs[1].inputs[0].op}
    if operators - graphs.REARRANGING - _OF_DFL or not np.allclose(found, expected, 1e-3, 1e-3):
        raise ModelError(
            "The head turns its box branch's outputs into distances in a way of its own. Use --head dense."
        )


def to_sparse(model: onnx.ModelProto, contract: Contract, kept: tuple[int, ...]) -> tuple[onnx.ModelProto, Contract]:
    graph, cells = graphs.to_graph(model), contract.cells()
    dense_logits, class_count = graph.outputs[0], len(contract.head.class_names)
    logits, boxes, left_out, start = [], [], [], 0
    for level, (branch, count) in enumerate(zip(_branches(graph, contract), kept, strict=True)):
        node, size = _Nodes(graph, f"{DECODING}{level}/"), int(np.prod(branch.entry.shape[2:]))
        level_logits = node.slice(dense_logits, start, start + size, 2)
        # In input pixels, the contract's (-x1, -y1, x2, y2) is distances * stride + (-x, -y, x, y).
        stride, level_cells = cells[2, start], cells[:2, start : start + size]
        centres: Any = (np.vstack([-level_cells, level_cells]) * stride)[None]
        if count < size:
            best = node("ReduceMax", level_logits, _ints(1), keepdims=0)
            scores, ranked = node.top_k(node("Reshape", best, _ints(-1)), count + 1)
            chosen = node.slice(ranked, 0, count, 0)
            left_out.append(node.slice(scores, count, count + 1, 0))
            level_logits, centres = (node("Gather", x, chosen, axis=2) for x in (level_logits, centres))
            raw = _run_on_patches(_Nodes(graph, f"{PATCHES}{level}/"), branch, chosen)
            raw = node("Transpose", node("Reshape", raw, _ints(1, count, -1)), perm=[0, 2, 1])
        else:
            raw = branch.flattened(node)
        distances = _distances(node, branch, raw)
        logits.append(level_logits)
        boxes.append(node("Add", node("Mul", distances, np.array(stride, np.float32)), centres))
        start += size
    node = _Nodes(graph, DECODING)
    overflow = node("ReduceMax", node("Concat", *left_out, axis=0))
    logits.append(node("Expand", overflow, _ints(1, class_count, 1)))
    boxes.append(np.zeros((1, 4, 1), np.float32))
    head = msgspec.structs.replace(contract.head, cell_count=sum(kept) + 1, sparse=kept)
    contract = Contract(contract.input, head)
    for dense in graph.outputs:
        dense.name += "/dense"
    graph.outputs = [node("Concat", *parts, axis=2) for parts in (logits, boxes)]
    for output, name in zip(graph.outputs, (LOGITS, DISTANCES), strict=True):
        output.name, output.shape = name, contract.shapes[name]
    return graphs.to_model(graph), contract


class _Nodes:
    """Adds nodes under one prefix. Each one's type is that of its first input."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._graph, self._prefix = graph, prefix

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> Tensor:
        name = f"{self._prefix}{op}_{len(self._graph.nodes)}"
        return add_node(self._graph, op, list(inputs), name, inputs[0].dtype, **attrs)

    def slice(self, x: Tensor, start: int, stop: int, axis: int) -> Tensor:
        return self("Slice", x, _ints(start), _ints(stop), _ints(axis))

    def top_k(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values = self("TopK", x, _ints(count), axis=0)
        values.inputs[0].outputs.append(positions := type(values)(f"{values.name}/positions", np.int64))
        return values, positions


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _run_on_patches(node: _Nodes, branch: _Branch, chosen: Tensor) -> Tensor:
    """(cells, channels, 1, 1). The branch's nodes are rewired in place, and so keep their names and weights."""
    (_, channels, height, width), reach = branch.entry.shape, branch.reach
    padded_width = width + 2 * reach
    rows = node("Div", chosen, _ints(width))
    corner = node("Add", chosen, node("Mul", rows, _ints(2 * reach)))  # of each patch, in the padded map
    corner = node("Reshape", corner, _ints(-1, 1, 1))

    def positions(margin: int) -> Tensor:
        steps = np.arange(margin, 2 * reach + 1 - margin)
        return node("Add", corner, (steps[:, None] * padded_width + steps).astype(np.int64))

    # Transposed with three axes, which OpenVINO sees to be free for a map that it keeps channels last.
    by_cell = node("Transpose", node("Reshape", branch.entry, _ints(1, channels, -1)), perm=[0, 2, 1])
    by_cell = node("Pad", node("Reshape", by_cell, _ints(height, width, channels)), _ints(*(reach, reach, 0) * 2))
    by_cell = node("Reshape", by_cell, _ints(-1, channels))
    patches = node("Transpose", node("Gather", by_cell, positions(0)), perm=[0, 3, 1, 2])
    on_map, margin = np.pad(np.ones((height, width), np.float32), reach).ravel(), 0
    for layer in branch.nodes:
        layer.inputs = [patches if tensor is branch.entry else tensor for tensor in layer.inputs]
        layer.outputs[0].shape = None
        if _reach_of(layer):
            if layer.inputs[0] is not patches:
                mask = node("Unsqueeze", node("Gather", on_map, positions(margin)), _ints(1))
                layer.inputs[0] = node("Mul", layer.inputs[0], mask)
            margin += _reach_of(layer)
            layer.attrs["pads"] = [0] * 4
    return branch.nodes[-1].outputs[0]


def _distances(node: _Nodes, branch: _Branch, raw: Tensor) -> Tensor:
    """From (1, 4 * bins, cells) to (1, 4, cells): the mean of each side's distribution, as DFL has it."""
    if (bins := len(branch.nodes[-1].inputs[1].values) // 4) == 1:
        return raw
    shares = node("Softmax", node("Reshape", raw, _ints(1, 4, bins, -1)), axis=2)
    return node("ReduceSum", node("Mul", shares, np.arange(bins, dtype=np.float32)[:, None]), _ints(2), keepdims=0)


def _branches(graph: Graph, contract: Contract) -> list[_Branch]:
    """By level. A branch is what feeds one last layer of the distances, and nothing else."""
    for_logits, for_distances = (graphs.reach(output.inputs, graphs.producers) for output in graph.outputs)
    last = [layer for layer in graphs.last_layers(graph) if id(layer) in for_distances and id(layer) not in for_logits]
    branches = []
    for stride in contract.head.strides:
        size_hw = [-(-side // stride) for side in contract.input.size_hw]
        ends = [layer for layer in last if list(layer.outputs[0].shape[2:]) == size_hw]
        own = graphs.reach(ends, graphs.producers) | {id(end): end for end in ends}
        nodes = [node for node in graph.nodes if id(node) in own and id(node) not in for_logits]
        made = {tensor.name for node in nodes for tensor in node.outputs}
        taken = [tensor for node in nodes for tensor in node.inputs if tensor.name]
        entries = {tensor.name: tensor for tensor in taken if not is_constant(tensor) and tensor.name not in made}
        is_chain = len(ends) == len(entries) == 1 and all(map(_works_on_patches, nodes))
        if is_chain and len(ends[0].inputs[1].values) % 4 == 0:
            branches.append(_Branch(entries.popitem()[1], nodes))
    if not branches or len(branches) != len(contract.head.strides):
        raise ModelError("The head has no plain box branch of its own at each level. Use --head dense.")
    return branches


def _reach_of(node: Node) -> int:
    return node.inputs[1].shape[-1] // 2 if node.op == "Conv" else 0


def _works_on_patches(node: Node) -> bool:
    if node.op != "Conv":
        return graphs.is_activation(node)
    if not is_constant(node.inputs[1]):
        return False
    attrs, reach = node.attrs, _reach_of(node)
    keeps_size = list(attrs.get("pads", [0] * 4)) == [reach] * 4 and set(node.inputs[1].shape[2:]) == {2 * reach + 1}
    return keeps_size and {*attrs.get("strides", [1]), *attrs.get("dilations", [1])} == {1}
