"""The head of YOLOv5 and YOLOv7: one convolution a level gives each anchor's box, objectness and classes."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Node, NodeMaker, Tensor
from aeroedge.compiler.heads import objectness
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.compiler.heads.levels import Levels, channels_of, find_levels, grid_head, rows_of
from aeroedge.compiler.heads.probe import Probe, are_same_scores, starts_with
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import Head, scores_of

_OURS = "aeroedge/anchors/"
_USUAL = ModelOptions(iou=0.45)
_OFFSET, _SIZE, _OBJECTNESS, _CLASSES = slice(0, 2), slice(2, 4), slice(4, 5), slice(5, None)  # of an anchor's channels


def find_anchor_head(probe: Probe) -> FoundHead | None:
    levels = find_levels(probe.graph, probe.spec, layers_each=1)
    shapes = {_anchors_and_channels(layer) for (layer,) in levels.values()}
    if len(shapes) != 1 or not (shape := shapes.pop()):
        return None
    anchors, channels = shape
    head = grid_head("YOLOv5 or v7", channels - 5, levels, probe.spec, anchors)
    # (channels, anchors): the layer's row for each. In this order, a map flattens to the contract's cells.
    rows = np.arange(anchors * channels).reshape(anchors, channels).T
    maps = probe.values([layer.outputs[0] for (layer,) in levels.values()])
    own = scores_of(np.hstack([one[0, rows.ravel()].reshape(channels, -1) for one in maps]))  # (channels, cells)
    sizes = _anchor_sizes(probe, head, own)
    if sizes is None:
        return None

    node = NodeMaker(probe.graph, _OURS)
    sides = [_sides(node, layer, rows, size) for (layer,), size in zip(levels.values(), sizes, strict=True)]
    found = FoundHead(_logits(probe, node, levels, rows), node.joined(sides, 4), head, _USUAL)
    if not probe.confirms(found):
        return None
    # With one class, their training leaves its score alone, and objectness is the whole score.
    tables = [table for table in probe.own_rows(head.cell_count) if len(table) == channels]
    if channels == 6 and any(are_same_scores(table[4:], own[4:]) for table in tables):
        alone = [rows_of(node, layer, rows[_OBJECTNESS].ravel()) for (layer,) in levels.values()]
        return found._replace(logits=node.joined(alone, 1))
    return found


def _anchors_and_channels(layer: Node) -> tuple[int, int] | None:
    """From the Reshape that parts its map by anchor."""
    for reader in graphs.consumers(layer):
        shape = list(reader.outputs[0].shape or ())
        if reader.op == "Reshape" and len(shape) > 3 and shape[1] * shape[2] == channels_of(layer) and shape[2] > 5:
            return shape[1], shape[2]
    return None


def _anchor_sizes(probe: Probe, head: Head, own: np.ndarray) -> np.ndarray | None:
    """(levels, 2, anchors) in strides. A box's size is its anchor's times (2 * sigmoid) ** 2, so boxes tell them."""
    strides = head.grid(probe.spec.size_hw)[2]
    growth = (2 * own[_SIZE]) ** 2 * strides

    def sums(rows: np.ndarray) -> np.ndarray:
        by_level = [rows[:, strides == stride].reshape(2, head.anchors, -1) for stride in head.strides]
        return np.stack([level.sum(axis=2, dtype=np.float64) for level in by_level])

    cell_counts = [np.count_nonzero(strides == stride) // head.anchors for stride in head.strides]
    tables = [table for table in probe.own_rows(head.cell_count) if len(table) >= 4]
    for sizes in (size for table in tables for size in (table[2:4], table[2:4] - table[:2])):  # xywh, or xyxy
        anchors = (sums(sizes) / np.maximum(sums(growth), 1e-9)).astype(np.float32)
        by_cell = np.hstack([level.repeat(count, axis=1) for level, count in zip(anchors, cell_counts, strict=True)])
        if starts_with(sizes, by_cell * growth):
            return anchors
    return None


def _sides(node: NodeMaker, layer: Node, rows: np.ndarray, anchor_sizes: np.ndarray) -> Tensor:
    offset, size = (node("Sigmoid", rows_of(node, layer, rows[part].ravel())) for part in (_OFFSET, _SIZE))
    from_centre = node("Sub", node("Mul", offset, 2.0), 1.0)
    half_size = node("Mul", node("Mul", size, size), 2 * anchor_sizes.reshape(1, -1, 1, 1))
    return objectness.sides_of(node, from_centre, half_size)


def _logits(probe: Probe, node: NodeMaker, levels: Levels, rows: np.ndarray) -> Tensor:
    layers = [layer for (layer,) in levels.values()]
    for_objects = [objectness.objectness_map(probe.graph, layer, rows[_OBJECTNESS].ravel()) for layer in layers]
    for_classes = [objectness.class_map(probe.graph, layer, rows[_CLASSES].ravel()) for layer in layers]
    return objectness.logits_of_product(node, node.joined(for_objects, 1), node.joined(for_classes, len(rows) - 5))
