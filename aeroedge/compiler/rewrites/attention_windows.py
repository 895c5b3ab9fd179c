"""Keeping attention to windows of the size that the model learnt on, when its input is made larger.

Over a whole large frame, a cell attends to many times the cells that it did in training. That costs accuracy, and time
that grows with the square of the area. Windows go into the batch axis, so the attention's own nodes stay as they are.
"""

from math import ceil, prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node
from aeroedge.compiler.importing.options import metadata_of
from aeroedge.core.contract import Contract

SizeHW = tuple[int, int]
_Step = tuple[str, list[np.ndarray], dict[str, Any]]  # an operator, its constant inputs and its attributes
_WITHIN_ATTENTION = {"MatMul", "Softmax", "Transpose", "Reshape", "Split", "Slice", "Mul", "Div"}


class _Attention(NamedTuple):
    entries: list[Node]  # Reshapes from a map to a list of cells
    inner: list[Node]
    exits: list[Node]  # and back
    map_hw: SizeHW


def with_attention_windows(
    model: onnx.ModelProto, contract: Contract, window_hw: SizeHW
) -> tuple[onnx.ModelProto, Contract]:
    """Attention of any other form, as with position embeddings or areas of its own, is left as it is."""
    size_hw = contract.input.size_hw
    counts = tuple(max(1, round(side / window)) for side, window in zip(size_hw, window_hw, strict=True))
    if counts == (1, 1):
        return model, contract
    graph = graphs.to_graph(model)
    around_each = (_attention_around(node, size_hw) for node in graph.nodes if node.op == "Softmax")
    if not (found := list(filter(None, around_each))):
        return model, contract
    for attention in found:
        _split_into_windows(graph, attention, _cells_by_window(attention.map_hw, counts))
    windowed = graphs.to_model(graph)
    onnx.helper.set_model_props(windowed, metadata_of(model))
    return windowed, msgspec.structs.replace(contract, attention_window_hw=window_hw)


def _attention_around(softmax: Node, size_hw: SizeHW) -> _Attention | None:
    scores_shape = softmax.outputs[0].shape
    cells = scores_shape[-1]
    if len(scores_shape) < 3 or scores_shape[-2] != cells:
        return None

    def is_map(tensor: graphs.Tensor) -> bool:
        shape = tensor.shape
        return len(shape) == 4 and shape[2] * size_hw[1] == shape[3] * size_hw[0] and prod(shape[2:]) == cells

    def is_entry(node: Node) -> bool:
        return node.op == "Reshape" and is_map(node.inputs[0])

    def is_exit(node: Node) -> bool:
        return node.op == "Reshape" and is_map(node.outputs[0])

    def neighbours(node: Node) -> list[Node]:
        before = [] if is_entry(node) else graphs.producers(node)
        return before + ([] if is_exit(node) else graphs.consumers(node))

    nodes = list(graphs.reach([softmax], neighbours, through=lambda node: node.op in _WITHIN_ATTENTION).values())
    entries, exits = list(filter(is_entry, nodes)), list(filter(is_exit, nodes))
    inner = [node for node in nodes if not is_exit(node)]
    if not (entries and exits and all(_treats_cells_alike(node, cells) for node in inner)):
        return None
    return _Attention(entries, inner, exits, tuple(entries[0].inputs[0].shape[2:]))


def _treats_cells_alike(node: Node, cells: int) -> bool:
    """It keeps the batch axis first and the cells on axes of their own, and has no constant for each cell."""
    shapes = [tensor.shape for tensor in node.outputs]
    has_weights = any(graphs.is_constant(x) and graphs.is_float32(x) and x.values.size > 1 for x in node.inputs)
    moves_batch_axis = node.op == "Transpose" and node.attrs.get("perm", [1])[0] != 0
    keeps_axes = all(shape[0] == 1 and cells in shape for shape in shapes)
    is_unambiguous = node.op != "Reshape" or list(shapes[0]).count(cells) == 1
    return node.op in _WITHIN_ATTENTION and keeps_axes and is_unambiguous and not (has_weights or moves_batch_axis)


def _cells_by_window(map_hw: SizeHW, counts: tuple[int, ...]) -> np.ndarray:
    """(windows, cells of one): positions in the flattened map. Windows that do not divide it overlap a little."""
    spans = []
    for side, count in zip(map_hw, counts, strict=True):
        length = ceil(side / count)
        spans.append(np.linspace(0, side - length, count).round().astype(np.int64)[:, None] + np.arange(length))
    rows, columns = spans
    return (rows[:, None, :, None] * map_hw[1] + columns[None, :, None, :]).reshape(prod(counts), -1)


def _split_into_windows(graph: Graph, attention: _Attention, cells_by_window: np.ndarray) -> None:
    all_cells, (windows, cells) = prod(attention.map_hw), cells_by_window.shape
    _, first_place_by_cell = np.unique(cells_by_window, return_index=True)

    def chain(tensor: graphs.Tensor, name: str, steps: list[_Step]) -> graphs.Tensor:
        for number, (op, constants, attributes) in enumerate(steps):
            tensor = graphs.add_node(graph, op, [tensor, *constants], f"{name}/windows/{number}", **attributes)
        return tensor

    for node in attention.entries:
        channels = node.inputs[0].shape[1]
        steps: list[_Step] = [
            ("Reshape", [np.array([1, channels, all_cells])], {}),
            ("Gather", [cells_by_window], {"axis": 2}),
            ("Transpose", [], {"perm": [0, 2, 1, 3]}),  # (1, windows, channels, cells)
        ]
        node.inputs[0] = chain(node.inputs[0], node.outputs[0].name, steps)
    for node in attention.exits:
        channels = node.outputs[0].shape[1]
        steps = [
            ("Reshape", [np.array([1, windows, channels, cells])], {}),
            ("Transpose", [], {"perm": [0, 2, 1, 3]}),
            ("Reshape", [np.array([1, channels, windows * cells])], {}),
            ("Gather", [first_place_by_cell.astype(np.int64)], {"axis": 2}),
        ]
        node.inputs[0] = chain(node.inputs[0], node.outputs[0].name, steps)
    for node in attention.inner:
        for tensor in node.outputs:
            tensor.shape = (windows, *(cells if side == all_cells else side for side in tensor.shape[1:]))
        if node.op == "Reshape":
            node.inputs[1] = gs.Constant(f"{node.outputs[0].name}/windows", np.array(node.outputs[0].shape, np.int64))
