"""The sparse head: each level keeps its best cells, and what is not needed to find those runs around them alone.

Most heads find them by their class scores, and save on the box branch. They must be raw heads. A head with objectness
finds them by that, since no score is above its objectness, and saves on the class branch.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor, ints
from aeroedge.compiler.heads.objectness import has_objectness, is_class_layer, is_objectness_layer
from aeroedge.compiler.rewrites.patches import Branch, own_branch, run_on_patches
from aeroedge.compiler.rewrites.raw_head import layers_at_stride
from aeroedge.core.contract import Contract, grid_cells, scores_of
from aeroedge.core.errors import ModelError
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

_MOST_CELLS = 3808  # TensorRT's TopK takes 3,840, and one more is needed to tell of an overflow
_MOST_GROUPS, _LEAST_PER_GROUP = 32, 32
_MARGIN, _LEAST_SHARE, _LEAST_CELLS = 2, 1 / 32, 256
_WORTHWHILE = 0.7  # of a level's dense multiply-adds
PREFIX = "aeroedge/sparse/"  # of the new nodes' names


def active_cells(logits: np.ndarray) -> np.ndarray:
    """A mask of the cells of a dense head's (1, classes, cells) that pass the default confidence."""
    return scores_of(logits[0].max(axis=0)) > DEFAULT_CONFIDENCE


def count_active_cells(logits: np.ndarray, contract: Contract) -> np.ndarray:
    """By level."""
    strides = contract.cells()[2, active_cells(logits)]
    return np.array([(strides == stride).sum() for stride in contract.head.strides], int)


def cells_to_keep(model: onnx.ModelProto, contract: Contract, busiest: Sequence[int]) -> tuple[int, ...]:
    """For each level, given the most active cells that one frame had there. One that would gain nothing keeps all.

    Each place that is kept brings all of its anchors.
    """
    kept = []
    for (branch, *_), active in zip(_branches(graphs.to_graph(model), contract), busiest, strict=True):
        wanted = max(active * _MARGIN, branch.places * _LEAST_SHARE, _LEAST_CELLS)
        count = min(math.ceil(wanted / _MOST_GROUPS) * _MOST_GROUPS, _MOST_CELLS)
        gains = active < count < _WORTHWHILE * branch.places / branch.cost_of_a_patch()
        kept.append(contract.head.anchors * (count if gains else branch.places))
    if sum(kept) == contract.head.cell_count:
        raise ModelError("No level has so many idle cells that a sparse head would gain. Use --head dense.")
    return tuple(kept)


def layers_on_patches(graph: Graph, contract: Contract, kept: tuple[int, ...]) -> set[str]:
    """The names of the nodes that `to_sparse` would run on patches."""
    names = set()
    for branches, count in zip(_branches(graph, contract), kept, strict=True):
        if count < contract.head.anchors * branches[0].places:
            names |= {node.name for branch in branches for node in branch.nodes}
    return names


def to_sparse(model: onnx.ModelProto, contract: Contract, kept: tuple[int, ...]) -> tuple[onnx.ModelProto, Contract]:
    graph, head = graphs.to_graph(model), contract.head
    rewrite = _by_objectness if has_objectness(graph) else _by_class_scores
    logits, distances, left_out = rewrite(graph, contract, kept)

    head = msgspec.structs.replace(head, kind="sparse", cell_count=sum(kept) + 1, sparse=kept, lists_cells=True)
    contract = msgspec.structs.replace(contract, head=head)
    node = NodeMaker(graph, PREFIX)
    overflow = node("ReduceMax", node("Concat", *left_out, axis=0))
    logits.append(node("Expand", overflow, ints(1, len(head.class_names), 1)))
    distances.append(np.zeros((1, head.box_rows + 3, 1), np.float32))
    graphs.set_outputs(graph, node("Concat", *logits, axis=2), node("Concat", *distances, axis=2), contract)
    return graphs.to_model(graph), contract


# The logits, and the distances with their cells listed, in parts along the cells; and the best logits left out.
_Parts = tuple[list[Any], list[Any], list[Tensor]]


def _by_class_scores(graph: Graph, contract: Contract, kept: tuple[int, ...]) -> _Parts:
    dense_logits = graph.outputs[0]
    logits, distances, left_out, start = [], [], [], 0
    for level, (branches, count) in enumerate(zip(_branches(graph, contract), kept, strict=True)):
        node, size = NodeMaker(graph, f"{PREFIX}{level}/"), branches[0].places
        level_logits = node.slice(dense_logits, start, start + size, 2)
        listed: Any = _listed_cells(contract, level)
        if count < size:
            chosen, best_left_out = _best_cells(node, level_logits, size, count)
            left_out.append(best_left_out)
            level_logits = node("Gather", level_logits, chosen, axis=2)
            listed = node("Gather", listed, chosen, axis=2)
            rows = [run_on_patches(node, branch, chosen, count) for branch in branches]
        else:
            rows = [_flattened(node, branch.output) for branch in branches]
        logits.append(level_logits)
        distances.append(node("Concat", *rows, listed, axis=1))
        start += size
    return logits, distances, left_out


def _by_objectness(graph: Graph, contract: Contract, kept: tuple[int, ...]) -> _Parts:
    """The decoding treats each place alike. So it stays, and gets maps that are one column of the chosen places."""
    anchors, decoding = contract.head.anchors, graphs.tail(graph)
    levels = [layers_at_stride(graph, contract, stride) for stride in contract.head.strides]
    all_listed, left_out = [], []
    for level, ((branch,), layers) in enumerate(zip(_branches(graph, contract), levels, strict=True)):
        node, count = NodeMaker(graph, f"{PREFIX}{level}/"), kept[level] // anchors
        listed: Any = _listed_cells(contract, level)
        if count < branch.places:
            objectness = _flattened(node, next(filter(is_objectness_layer, layers)).outputs[0])
            chosen, best_left_out = _best_cells(node, objectness, branch.places, count)
            left_out.append(best_left_out)
            listed = node("Gather", listed, chosen, axis=2)
            for layer in layers:
                dense = layer.outputs[0]
                if is_class_layer(layer):
                    rows = run_on_patches(node, branch, chosen, count)
                else:
                    rows = node("Gather", _flattened(node, dense), chosen, axis=2)
                _read_instead(decoding, dense, node("Unsqueeze", rows, ints(3)))
        all_listed += [listed] * anchors
    _forget_cell_counts(decoding)
    node, (logits, distances) = NodeMaker(graph, PREFIX), graph.outputs
    return [logits], [node("Concat", distances, node("Concat", *all_listed, axis=2), axis=1)], left_out


def _read_instead(nodes: list[Node], old: Tensor, new: Tensor) -> None:
    for node in nodes:
        node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def _forget_cell_counts(decoding: list[Node]) -> None:
    for node in decoding:
        if node.op == "Reshape":
            node.inputs[1] = gs.Constant(f"{node.name}/any_cells", ints(*node.outputs[0].shape[:-1], -1))
        node.outputs[0].shape = None


def _listed_cells(contract: Contract, level: int) -> np.ndarray:
    """(1, 3, places): each centre less a half, which for most heads is its column and row; and its stride."""
    head = contract.head
    cells = grid_cells(contract.input.size_hw, head.strides[level : level + 1], centre=head.centre - 0.5)
    return cells[None]


def _flattened(node: NodeMaker, one_map: Tensor) -> Tensor:
    """(1, channels, places)"""
    return node("Reshape", one_map, ints(1, one_map.shape[1], -1))


def _best_cells(node: NodeMaker, logits: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
    """The positions of `count` of a level's best cells, and each group's best logit among those left out.

    TensorRT's TopK walks its axis serially. So the cells are dealt into groups, which are searched side by side and
    each give their share. They are dealt at random, so that a queue of cars does not fall into one group.
    """
    groups = math.gcd(size, count, _MOST_GROUPS)
    while groups > 1 and count // groups < _LEAST_PER_GROUP:
        groups //= 2
    share, group_size = count // groups, size // groups
    dealt = np.random.default_rng(0).permutation(size)
    best = node("Reshape", node("ReduceMax", logits, ints(1), keepdims=0), ints(-1))
    scores, ranked = node.top_k(node("Gather", best, dealt.reshape(groups, group_size)), share + 1)
    in_deal = node("Add", node.slice(ranked, 0, share, 1), np.arange(groups)[:, None] * group_size)
    chosen = node("Gather", dealt, node("Reshape", in_deal, ints(-1)))
    return chosen, node("Reshape", node.slice(scores, share, share + 1, 1), ints(-1))


def _branches(graph: Graph, contract: Contract) -> list[list[Branch]]:
    """By level, those that may run on patches: for classes if there is objectness; else for the box, and any angle."""
    by_objectness, last = has_objectness(graph), graphs.last_layers(graph)
    for_logits = graphs.reach(graph.outputs[0].inputs, graphs.producers)
    levels = []
    for stride in contract.head.strides:
        layers = layers_at_stride(graph, contract, stride)
        ends = [one for one in layers if (is_class_layer(one) if by_objectness else id(one) not in for_logits)]
        ends.sort(key=lambda layer: -layer.outputs[0].shape[1])
        branches = [own_branch(graph, end, [other for other in last if other is not end]) for end in ends]
        if len(branches) == 1 + contract.head.is_oriented and all(branches):
            levels.append([branch for branch in branches if branch])
    if not levels or len(levels) != len(contract.head.strides):
        raise ModelError("The head has no plain branch at each level that could be left out. Use --head dense.")
    return levels
