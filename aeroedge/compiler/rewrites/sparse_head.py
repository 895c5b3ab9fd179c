"""The sparse head: each level keeps its best cells, and what is not needed to find those runs around them alone.

Most heads find them by their class scores, and save on the box branch. They must be raw heads (raw_head.py). A head
with objectness finds them by that, since no score is above its objectness, and saves on the class branch.

A place is one position on a level's map. It has a cell for each anchor, and they are kept or left out together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor, ints
from aeroedge.compiler.heads.objectness import has_objectness, is_class_layer, is_objectness_layer
from aeroedge.compiler.rewrites.patches import Branch, own_branch, run_on_patches
from aeroedge.compiler.rewrites.raw_head import layers_at_stride
from aeroedge.core.contract import DISTANCES, Contract, grid_cells, scores_of
from aeroedge.core.errors import ModelError
from aeroedge.core.option_names import option
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

PREFIX = "aeroedge/sparse/"  # of the new nodes' names

# How many places a level keeps. Frames in flight may be far busier than those that were measured.
_HEADROOM = 2  # times the busiest frame's active cells
_LEAST_SHARE_KEPT = 1 / 32
_FEWEST_KEPT = 256
_MOST_KEPT = 3808  # TensorRT's TopK takes 3,840, and one more is needed to tell of an overflow
_MOST_COST_SHARE = 0.7  # patches must need under this share of the dense branch's multiply-adds

# The groups of places that TopK searches side by side
_MOST_GROUPS = 32
_FEWEST_KEPT_PER_GROUP = 32  # with fewer, one group would overflow by chance


@dataclass
class _OutputParts:
    """The sparse head's outputs, in parts that are still to be joined along the cells."""

    logits: list[Tensor] = field(default_factory=list)
    distances: list[Tensor] = field(default_factory=list)  # with the three rows that list their cells
    best_left_out: list[Tensor] = field(default_factory=list)  # see _Selection


class _Selection(NamedTuple):
    places: Tensor  # (count,): positions in the level's flattened map
    best_left_out: Tensor  # (groups,): each group's best logit among the places that were not selected


def active_cells(logits: np.ndarray) -> np.ndarray:
    """A mask of the cells of a dense head's (1, classes, cells) that pass the default confidence."""
    return scores_of(logits[0].max(axis=0)) > DEFAULT_CONFIDENCE


def count_active_cells(logits: np.ndarray, contract: Contract) -> np.ndarray:
    """One count for each level."""
    active_strides = contract.cells()[2, active_cells(logits)]
    return np.array([(active_strides == stride).sum() for stride in contract.head.strides], int)


def cells_to_keep(model: onnx.ModelProto, contract: Contract, busiest: Sequence[int]) -> tuple[int, ...]:
    """One count for each level, given the most active cells that any frame had there."""
    branches_by_level = _branches_by_level(graphs.to_graph(model), contract)
    kept = []
    for branches, active_count in zip(branches_by_level, busiest, strict=True):
        kept.append(contract.head.anchors * _places_to_keep(branches[0], active_count))
    if sum(kept) == contract.head.cell_count:
        raise _needs_dense_head("No level has so many idle cells that a sparse head would gain.")
    return tuple(kept)


def _places_to_keep(branch: Branch, active_count: int) -> int:
    """All of them, if patches would gain nothing."""
    wanted = max(active_count * _HEADROOM, branch.place_count * _LEAST_SHARE_KEPT, _FEWEST_KEPT)
    in_whole_groups = math.ceil(wanted / _MOST_GROUPS) * _MOST_GROUPS
    count = min(in_whole_groups, _MOST_KEPT)
    most_worthwhile = _MOST_COST_SHARE * branch.place_count / branch.patch_cost()
    return count if active_count < count < most_worthwhile else branch.place_count


def layers_on_patches(graph: Graph, contract: Contract, kept: tuple[int, ...]) -> set[str]:
    """The names of the nodes that `to_sparse` would run on patches."""
    names: set[str] = set()
    for branches, count in zip(_branches_by_level(graph, contract), kept, strict=True):
        level_cell_count = contract.head.anchors * branches[0].place_count
        if count < level_cell_count:
            for branch in branches:
                names.update(node.name for node in branch.nodes)
    return names


def to_sparse(model: onnx.ModelProto, contract: Contract, kept: tuple[int, ...]) -> tuple[onnx.ModelProto, Contract]:
    """`kept` counts each level's cells. core.contract.Head describes the outputs."""
    graph = graphs.to_graph(model)
    select = _select_by_objectness if has_objectness(graph) else _select_by_class_scores
    parts = select(graph, contract, kept)
    head = msgspec.structs.replace(
        contract.head, kind="sparse", cell_count=sum(kept) + 1, sparse=kept, lists_cells=True
    )
    contract = msgspec.structs.replace(contract, head=head)

    # One more cell, with no box, holds the best logit that was left out. It tells whether a frame overflowed.
    make = NodeMaker(graph, PREFIX)
    best_left_out = make("ReduceMax", make("Concat", *parts.best_left_out, axis=0))
    overflow_logits = make("Expand", best_left_out, ints(1, len(head.class_names), 1))
    _, distance_rows, _ = contract.shapes[DISTANCES]
    overflow_distances = np.zeros((1, distance_rows, 1), np.float32)

    logits = make("Concat", *parts.logits, overflow_logits, axis=2)
    distances = make("Concat", *parts.distances, overflow_distances, axis=2)
    graphs.set_outputs(graph, logits, distances, contract)
    return graphs.to_model(graph), contract


def _select_by_class_scores(graph: Graph, contract: Contract, kept: tuple[int, ...]) -> _OutputParts:
    """Such a head has one cell at each place."""
    dense_logits = graph.outputs[0]
    parts = _OutputParts()
    start = 0
    for level, branches in enumerate(_branches_by_level(graph, contract)):
        make = NodeMaker(graph, f"{PREFIX}{level}/")
        place_count = branches[0].place_count
        count = kept[level]
        logits = make.slice(dense_logits, start, start + place_count, axis=2)
        cell_list: Tensor = _cell_list(contract, level)
        if count < place_count:
            selection = _select_places(make, logits, place_count, count)
            parts.best_left_out.append(selection.best_left_out)
            logits = make("Gather", logits, selection.places, axis=2)
            cell_list = make("Gather", cell_list, selection.places, axis=2)
            box_rows = [run_on_patches(make, branch, selection.places, count) for branch in branches]
        else:
            box_rows = [_flatten(make, branch.output) for branch in branches]
        parts.logits.append(logits)
        parts.distances.append(make("Concat", *box_rows, cell_list, axis=1))
        start += place_count
    return parts


def _select_by_objectness(graph: Graph, contract: Contract, kept: tuple[int, ...]) -> _OutputParts:
    """The decoding treats each place alike. So it stays, and gets maps that are one column of the selected places."""
    anchors = contract.head.anchors
    decoding = graphs.tail(graph)
    layers_by_level = [layers_at_stride(graph, contract, stride) for stride in contract.head.strides]
    parts = _OutputParts()
    cell_lists = []
    for level, (class_branch,) in enumerate(_branches_by_level(graph, contract)):
        make = NodeMaker(graph, f"{PREFIX}{level}/")
        layers = layers_by_level[level]
        count = kept[level] // anchors
        cell_list: Tensor = _cell_list(contract, level)
        if count < class_branch.place_count:
            objectness_layer = next(layer for layer in layers if is_objectness_layer(layer))
            objectness = _flatten(make, objectness_layer.outputs[0])
            selection = _select_places(make, objectness, class_branch.place_count, count)
            parts.best_left_out.append(selection.best_left_out)
            cell_list = make("Gather", cell_list, selection.places, axis=2)
            for layer in layers:
                dense_map = layer.outputs[0]
                if is_class_layer(layer):
                    selected = run_on_patches(make, class_branch, selection.places, count)
                else:
                    selected = make("Gather", _flatten(make, dense_map), selection.places, axis=2)
                column_map = make("Unsqueeze", selected, ints(3))  # (1, channels, count, 1)
                for node in decoding:
                    graphs.replace_input(node, old=dense_map, new=column_map)
        cell_lists += [cell_list] * anchors
    _allow_any_cell_count(decoding)

    make = NodeMaker(graph, PREFIX)
    logits, distances = graph.outputs
    cell_list = make("Concat", *cell_lists, axis=2)
    parts.logits.append(logits)
    parts.distances.append(make("Concat", distances, cell_list, axis=1))
    return parts


def _allow_any_cell_count(decoding: list[Node]) -> None:
    """The cells are the last axis of each of the decoding's Reshapes."""
    for node in decoding:
        output = node.outputs[0]
        if node.op == "Reshape":
            node.inputs[1] = gs.Constant(f"{node.name}/any_cells", ints(*output.shape[:-1], -1))
        output.shape = None


def _cell_list(contract: Contract, level: int) -> np.ndarray:
    """(1, 3, places): each centre less a half, which for most heads is its column and row; and its stride."""
    head = contract.head
    cells = grid_cells(contract.input.size_hw, (head.strides[level],), centre=head.centre - 0.5)
    return cells[None]


def _flatten(make: NodeMaker, level_map: Tensor) -> Tensor:
    """(1, channels, places)"""
    return make("Reshape", level_map, ints(1, level_map.shape[1], -1))


def _select_places(make: NodeMaker, logits: Tensor, place_count: int, count: int) -> _Selection:
    """Select `count` of a level's best places, by the highest of their (1, channels, places) logits.

    TensorRT's TopK walks its axis serially. So the places are shuffled into groups, which are searched side by side and
    each give an equal number. The shuffle keeps a queue of cars from falling into one group.
    """
    group_count = math.gcd(place_count, count, _MOST_GROUPS)
    while group_count > 1 and count // group_count < _FEWEST_KEPT_PER_GROUP:
        group_count //= 2
    kept_per_group = count // group_count
    group_size = place_count // group_count
    shuffled = np.random.default_rng(0).permutation(place_count)

    logit_by_place = make("ReduceMax", logits, ints(1), keepdims=0)
    logit_by_place = make("Reshape", logit_by_place, ints(-1))
    grouped = make("Gather", logit_by_place, shuffled.reshape(group_count, group_size))
    top_logits, top_positions = make.top_k(grouped, kept_per_group + 1)  # the last is the best that is left out

    positions_in_group = make.slice(top_positions, 0, kept_per_group, axis=1)
    group_starts = np.arange(group_count)[:, None] * group_size
    positions_in_shuffle = make("Add", positions_in_group, group_starts)
    places = make("Gather", shuffled, make("Reshape", positions_in_shuffle, ints(-1)))
    best_left_out = make.slice(top_logits, kept_per_group, kept_per_group + 1, axis=1)
    return _Selection(places, make("Reshape", best_left_out, ints(-1)))


def _branches_by_level(graph: Graph, contract: Contract) -> list[list[Branch]]:
    """The branches that can run on patches: the class branch if there is objectness, else the box's and any angle's."""
    by_objectness = has_objectness(graph)
    last_layers = graphs.last_layers(graph)
    feeding_logits = graphs.reach(graph.outputs[0].inputs, graphs.producers)
    branches_needed = 2 if contract.head.is_oriented else 1
    levels = []
    for stride in contract.head.strides:
        layers = layers_at_stride(graph, contract, stride)
        if by_objectness:
            branch_ends = [layer for layer in layers if is_class_layer(layer)]
        else:
            branch_ends = [layer for layer in layers if id(layer) not in feeding_logits]
        branch_ends.sort(key=graphs.channels_of, reverse=True)  # the box before the angle

        branches = []
        for end in branch_ends:
            branch = own_branch(graph, end, others=[layer for layer in last_layers if layer is not end])
            if branch is not None:
                branches.append(branch)
        if len(branches) == len(branch_ends) == branches_needed:
            levels.append(branches)
    if not levels or len(levels) != len(contract.head.strides):
        raise _needs_dense_head("The head has no plain branch at each level that could be left out.")
    return levels


def _needs_dense_head(reason: str) -> ModelError:
    """A manifest may record the first line, so the option is named on the second."""
    return ModelError(f"{reason}\nUse {option('head', 'dense')}.")
