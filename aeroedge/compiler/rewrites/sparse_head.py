"""The sparse head: the box branch runs only around the cells that score best, since no other box is ever read.

Each level keeps its best K cells. Their neighbourhoods are gathered into a batch of small patches, and the branch's own
convolutions run on those without padding. Wherever the dense branch would have padded, the patch is zeroed instead.

These passes take a graph with a raw head.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, is_constant
from aeroedge.compiler.rewrites.raw_head import layers_at_stride
from aeroedge.core.contract import Contract, scores_of
from aeroedge.core.errors import ModelError
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

_MOST_CELLS = 3808  # TensorRT's TopK takes 3,840, and one more is needed to tell of an overflow
_MOST_GROUPS, _LEAST_PER_GROUP = 32, 32
_MARGIN, _LEAST_SHARE, _LEAST_CELLS = 2, 1 / 32, 256
_WORTHWHILE = 0.7  # of a level's dense multiply-adds
PREFIX = "aeroedge/sparse/"  # of the new nodes' names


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
    """For each level, given the most active cells that one frame had there. One that would gain nothing keeps all."""
    kept = []
    for branch, active in zip(_branches(graphs.to_graph(model), contract), busiest, strict=True):
        cells = int(np.prod(branch.entry.shape[2:]))
        wanted = max(active * _MARGIN, cells * _LEAST_SHARE, _LEAST_CELLS)
        count = min(math.ceil(wanted / _MOST_GROUPS) * _MOST_GROUPS, _MOST_CELLS)
        gains = active < count < _WORTHWHILE * cells / branch.cost_of_a_patch()
        kept.append(count if gains else cells)
    if sum(kept) == contract.head.cell_count:
        raise ModelError("No level has so many idle cells that a sparse head would gain. Use --head dense.")
    return tuple(kept)


def layers_on_patches(graph: Graph, contract: Contract, kept: tuple[int, ...]) -> set[str]:
    """The names of the nodes that `to_sparse` would run on patches."""
    pairs = zip(_branches(graph, contract), kept, strict=True)
    return {node.name for branch, count in pairs if count < np.prod(branch.entry.shape[2:]) for node in branch.nodes}


def to_sparse(model: onnx.ModelProto, contract: Contract, kept: tuple[int, ...]) -> tuple[onnx.ModelProto, Contract]:
    graph = graphs.to_graph(model)
    dense_logits = graph.outputs[0]
    places = np.floor(contract.cells())[None]  # (1, 3, cells): column, row and stride, all whole numbers
    logits, distances, left_out, start = [], [], [], 0
    for level, (branch, count) in enumerate(zip(_branches(graph, contract), kept, strict=True)):
        node, size = _Nodes(graph, f"{PREFIX}{level}/"), int(np.prod(branch.entry.shape[2:]))
        level_logits = node.slice(dense_logits, start, start + size, 2)
        level_places: Any = places[..., start : start + size]
        if count < size:
            chosen, best_left_out = _best_cells(node, level_logits, size, count)
            left_out.append(best_left_out)
            level_logits = node("Gather", level_logits, chosen, axis=2)
            level_places = node("Gather", level_places, chosen, axis=2)
            by_cell = node("Reshape", _run_on_patches(node, branch, chosen), _ints(1, count, -1))
            raw = node("Transpose", by_cell, perm=[0, 2, 1])
        else:
            raw = branch.flattened(node)
        logits.append(level_logits)
        distances.append(node("Concat", raw, level_places, axis=1))
        start += size

    head = msgspec.structs.replace(contract.head, cell_count=sum(kept) + 1, sparse=kept, lists_cells=True)
    contract = msgspec.structs.replace(contract, head=head)
    node = _Nodes(graph, PREFIX)
    overflow = node("ReduceMax", node("Concat", *left_out, axis=0))
    logits.append(node("Expand", overflow, _ints(1, len(head.class_names), 1)))
    distances.append(np.zeros((1, 4 * head.bins + 3, 1), np.float32))
    graphs.set_outputs(graph, node("Concat", *logits, axis=2), node("Concat", *distances, axis=2), contract)
    return graphs.to_model(graph), contract


def _best_cells(node: "_Nodes", logits: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
    """The positions of `count` of a level's best cells, and each group's best logit among those left out.

    TensorRT's TopK walks its axis serially. So the cells are dealt into groups, which are searched side by side and
    each give their share. They are dealt at random, so that a queue of cars does not fall into one group.
    """
    groups = math.gcd(size, count, _MOST_GROUPS)
    while groups > 1 and count // groups < _LEAST_PER_GROUP:
        groups //= 2
    share, group_size = count // groups, size // groups
    dealt = np.random.default_rng(0).permutation(size)
    best = node("Reshape", node("ReduceMax", logits, _ints(1), keepdims=0), _ints(-1))
    scores, ranked = node.top_k(node("Gather", best, dealt.reshape(groups, group_size)), share + 1)
    in_deal = node("Add", node.slice(ranked, 0, share, 1), np.arange(groups)[:, None] * group_size)
    chosen = node("Gather", dealt, node("Reshape", in_deal, _ints(-1)))
    return chosen, node("Reshape", node.slice(scores, share, share + 1, 1), _ints(-1))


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
        values = self("TopK", x, _ints(count), axis=1)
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


def _branches(graph: Graph, contract: Contract) -> list[_Branch]:
    """By level. A branch is what feeds one last layer of the distances, and nothing else."""
    for_logits, for_distances = (graphs.reach(output.inputs, graphs.producers) for output in graph.outputs)
    branches = []
    for stride in contract.head.strides:
        last = layers_at_stride(graph, contract, stride)
        ends = [layer for layer in last if id(layer) in for_distances and id(layer) not in for_logits]
        own = graphs.reach(ends, graphs.producers) | {id(end): end for end in ends}
        nodes = [node for node in graph.nodes if id(node) in own and id(node) not in for_logits]
        made = {tensor.name for node in nodes for tensor in node.outputs}
        taken = [tensor for node in nodes for tensor in node.inputs if tensor.name]
        entries = {tensor.name: tensor for tensor in taken if not is_constant(tensor) and tensor.name not in made}
        is_chain = len(ends) == len(entries) == 1 and all(map(_works_on_patches, nodes))
        if is_chain:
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
