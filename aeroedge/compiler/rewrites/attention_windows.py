"""Keeping attention to windows of the size that the model was trained on, when its input is made larger.

Over a whole large frame, a cell attends to many times the cells that it did in training. That costs accuracy, and time
that grows with the square of the area. Windows go into the batch axis, so the attention's own nodes stay as they are.
"""

from math import ceil, prod
from typing import NamedTuple

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, ints
from aeroedge.compiler.importing.options import copy_metadata
from aeroedge.core.contract import Contract

SizeHW = tuple[int, int]
_ATTENTION_OPS = {"MatMul", "Softmax", "Transpose", "Reshape", "Split", "Slice", "Mul", "Div"}


class _Attention(NamedTuple):
    """The nodes of one attention block."""

    entries: list[Node]  # the Reshapes from a map to a list of cells
    inner: list[Node]  # all but the exits
    exits: list[Node]  # the Reshapes back to a map
    map_hw: SizeHW


def with_attention_windows(
    model: onnx.ModelProto, contract: Contract, window_hw: SizeHW
) -> tuple[onnx.ModelProto, Contract]:
    """Attention of any other form, as with position embeddings or areas of its own, is left as it is."""
    size_hw = contract.input.size_hw
    windows_down = max(1, round(size_hw[0] / window_hw[0]))
    windows_across = max(1, round(size_hw[1] / window_hw[1]))
    if windows_down == windows_across == 1:
        return model, contract
    graph = graphs.to_graph(model)
    candidates = [_attention_around(softmax, size_hw) for softmax in graphs.with_op(graph.nodes, "Softmax")]
    blocks = [attention for attention in candidates if attention is not None]
    if not blocks:
        return model, contract
    for attention in blocks:
        _split_into_windows(graph, attention, _cells_by_window(attention.map_hw, windows_down, windows_across))
    windowed = graphs.to_model(graph)
    copy_metadata(model, windowed)
    return windowed, msgspec.structs.replace(contract, attention_window_hw=window_hw)


def _attention_around(softmax: Node, size_hw: SizeHW) -> _Attention | None:
    """None unless the softmax weighs each cell of a map against every other, in a block that can take a batch."""
    scores_shape = softmax.outputs[0].shape
    cell_count = scores_shape[-1]
    if len(scores_shape) < 3 or scores_shape[-2] != cell_count:
        return None

    def is_map(tensor: Tensor) -> bool:
        if len(tensor.shape) != 4:
            return False
        height, width = tensor.shape[2:]
        has_input_proportions = height * size_hw[1] == width * size_hw[0]
        return has_input_proportions and height * width == cell_count

    def is_entry(node: Node) -> bool:
        return node.op == "Reshape" and is_map(node.inputs[0])

    def is_exit(node: Node) -> bool:
        return node.op == "Reshape" and is_map(node.outputs[0])

    def neighbours_in_block(node: Node) -> list[Node]:
        before = [] if is_entry(node) else graphs.producers(node)
        after = [] if is_exit(node) else graphs.consumers(node)
        return before + after

    block = graphs.reach([softmax], neighbours_in_block, through=lambda node: node.op in _ATTENTION_OPS).values()
    entries = [node for node in block if is_entry(node)]
    exits = [node for node in block if is_exit(node)]
    inner = [node for node in block if not is_exit(node)]
    if not entries or not exits or not all(_works_on_windows(node, cell_count) for node in inner):
        return None
    return _Attention(entries, inner, exits, map_hw=tuple(entries[0].inputs[0].shape[2:]))


def _works_on_windows(node: Node, cell_count: int) -> bool:
    """It must keep the batch axis first and the cells on axes of their own, and have no constant for each cell."""
    if node.op not in _ATTENTION_OPS:
        return False
    constants = [tensor for tensor in node.inputs if graphs.is_constant(tensor) and graphs.is_float32(tensor)]
    if any(constant.values.size > 1 for constant in constants):
        return False
    if node.op == "Transpose":
        order = node.attrs.get("perm")  # with none, the axes are reversed
        if order is None or order[0] != 0:
            return False
    shapes = [graphs.shape_of(tensor) for tensor in node.outputs]
    if node.op == "Reshape" and shapes[0].count(cell_count) != 1:  # its new target would be ambiguous
        return False
    return all(cell_count in shape and shape[0] == 1 for shape in shapes)


def _cells_by_window(map_hw: SizeHW, windows_down: int, windows_across: int) -> np.ndarray:
    """(windows, cells of a window): positions in the flattened map."""
    height, width = map_hw
    rows = _positions_by_window(height, windows_down)
    columns = _positions_by_window(width, windows_across)
    # (windows down, windows across, rows of a window, columns of a window)
    positions = rows[:, None, :, None] * width + columns[None, :, None, :]
    return positions.reshape(windows_down * windows_across, -1)


def _positions_by_window(side: int, window_count: int) -> np.ndarray:
    """(windows, a window's length), along one side. Windows that do not divide the side overlap a little."""
    length = ceil(side / window_count)
    starts = np.linspace(0, side - length, window_count).round().astype(np.int64)
    return starts[:, None] + np.arange(length)


def _split_into_windows(graph: Graph, attention: _Attention, cells_by_window: np.ndarray) -> None:
    for entry in attention.entries:
        _gather_windows_before(graph, entry, cells_by_window)
    for exit_node in attention.exits:
        _merge_windows_before(graph, exit_node, cells_by_window)

    cells_in_map = prod(attention.map_hw)
    window_count, cells_in_window = cells_by_window.shape
    for node in attention.inner:
        for tensor in node.outputs:
            sides = [cells_in_window if side == cells_in_map else side for side in tensor.shape[1:]]
            tensor.shape = (window_count, *sides)
        if node.op == "Reshape":
            output = node.outputs[0]
            node.inputs[1] = gs.Constant(f"{output.name}/windows", ints(*output.shape))


def _gather_windows_before(graph: Graph, entry: Node, cells_by_window: np.ndarray) -> None:
    """Give the entry (1, windows, channels, cells of a window) in place of its map."""
    prefix = f"{entry.outputs[0].name}/windows/"
    feature_map = entry.inputs[0]
    _, channels, height, width = feature_map.shape
    flat = add_node(graph, "Reshape", [feature_map, ints(1, channels, height * width)], prefix + "0")
    by_window = add_node(graph, "Gather", [flat, cells_by_window], prefix + "1", axis=2)
    entry.inputs[0] = add_node(graph, "Transpose", [by_window], prefix + "2", perm=[0, 2, 1, 3])


def _merge_windows_before(graph: Graph, exit_node: Node, cells_by_window: np.ndarray) -> None:
    """Give the exit (1, channels, cells of the map). A cell that lies in two windows is taken from the first."""
    prefix = f"{exit_node.outputs[0].name}/windows/"
    channels = graphs.channels_of(exit_node)
    window_count, cells_in_window = cells_by_window.shape
    _, first_position_by_cell = np.unique(cells_by_window, return_index=True)

    by_window_shape = ints(1, window_count, channels, cells_in_window)
    by_window = add_node(graph, "Reshape", [exit_node.inputs[0], by_window_shape], prefix + "0")
    by_channel = add_node(graph, "Transpose", [by_window], prefix + "1", perm=[0, 2, 1, 3])
    flat = add_node(graph, "Reshape", [by_channel, ints(1, channels, window_count * cells_in_window)], prefix + "2")
    positions = first_position_by_cell.astype(np.int64)
    exit_node.inputs[0] = add_node(graph, "Gather", [flat, positions], prefix + "3", axis=2)
