"""The head of YOLOv5 and YOLOv7: one convolution a level gives each anchor's box, objectness and classes."""

from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Node, NodeMaker, Tensor
from aeroedge.compiler.heads import objectness
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.compiler.heads.levels import convolution_of_channels, find_levels, grid_head
from aeroedge.compiler.heads.probe import Probe, are_same_scores, starts_with_boxes
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import Head, scores_of

_PREFIX = "aeroedge/anchors/"
_DEFAULTS = ModelOptions(iou=0.45)

# One anchor's channels
_OFFSET = slice(0, 2)
_SIZE = slice(2, 4)
_OBJECTNESS = slice(4, 5)
_FIRST_CLASS = 5
_CLASSES = slice(_FIRST_CLASS, None)


class _AnchorLayout(NamedTuple):
    """A layer's output channels run anchor by anchor."""

    anchors: int
    channels_each: int

    @property
    def class_count(self) -> int:
        return self.channels_each - _FIRST_CLASS

    def layer_channels(self, part: slice = slice(None)) -> np.ndarray:
        """The layer's channels that hold this part of every anchor.

        They are ordered with the anchor innermost, so that a map of them flattens to the contract's order of cells.
        """
        by_anchor = np.arange(self.anchors * self.channels_each).reshape(self.anchors, self.channels_each)
        return by_anchor[:, part].T.ravel()


def find_anchor_head(probe: Probe) -> FoundHead | None:
    levels = find_levels(probe.graph, probe.spec, layers_each=1)
    layers = [layer for (layer,) in levels.values()]
    layouts = {_anchor_layout(layer) for layer in layers}
    if len(layouts) != 1:
        return None
    layout = layouts.pop()
    if layout is None:
        return None
    head = grid_head("YOLOv5 or v7", layout.class_count, levels, probe.spec, anchors=layout.anchors)
    sigmoids = _sigmoid_table(probe, layers, layout)
    anchor_sizes = _measure_anchor_sizes(probe, head, sigmoids)
    if anchor_sizes is None:
        return None

    make = NodeMaker(probe.graph, _PREFIX)
    distance_maps = [
        _distance_map(make, layer, layout, sizes) for layer, sizes in zip(layers, anchor_sizes, strict=True)
    ]
    logits = _logits(probe, make, layers, layout)
    distances = make.concat_levels(distance_maps, rows=4)
    found = FoundHead(logits, distances, head, _DEFAULTS)
    if not probe.confirms(found):
        return None

    # With one class, YOLOv5 and v7 do not train the class score, and objectness is the whole score.
    if layout.class_count == 1 and _returns_scores_unmultiplied(probe, head, sigmoids):
        channels = layout.layer_channels(_OBJECTNESS)
        objectness_maps = [convolution_of_channels(make, layer, channels) for layer in layers]
        return found._replace(logits=make.concat_levels(objectness_maps, rows=1))
    return found


def _anchor_layout(layer: Node) -> _AnchorLayout | None:
    """Read from the Reshape to (1, anchors, channels, ...) that follows the layer."""
    for reshape in graphs.with_op(graphs.consumers(layer), "Reshape"):
        shape = graphs.shape_of(reshape.outputs[0])
        if len(shape) <= 3:
            continue
        anchors, channels_each = shape[1:3]
        if anchors * channels_each == graphs.channels_of(layer) and channels_each > _FIRST_CLASS:
            return _AnchorLayout(anchors, channels_each)
    return None


def _sigmoid_table(probe: Probe, layers: list[Node], layout: _AnchorLayout) -> np.ndarray:
    """(one anchor's channels, cells): the sigmoid of the layers' outputs on the probe."""
    maps = probe.values([layer.outputs[0] for layer in layers])
    channels = layout.layer_channels()
    tables = [level_map[0, channels].reshape(layout.channels_each, -1) for level_map in maps]
    return scores_of(np.hstack(tables))


def _measure_anchor_sizes(probe: Probe, head: Head, sigmoids: np.ndarray) -> np.ndarray | None:
    """(levels, 2, anchors): each anchor's width and height, in strides.

    Exporters fold these into other constants, so they are worked back from the model's boxes. A box's size in pixels is
    its anchor's times (2 * sigmoid) ** 2 * stride.
    """
    strides = head.grid(probe.spec.size_hw)[2]
    factors = (2 * sigmoids[_SIZE]) ** 2 * strides  # (2, cells)
    places_by_level = [np.count_nonzero(strides == stride) // head.anchors for stride in head.strides]

    def sum_by_anchor(table: np.ndarray) -> np.ndarray:
        by_level = [table[:, strides == stride].reshape(2, head.anchors, -1) for stride in head.strides]
        return np.stack([level.sum(axis=2, dtype=np.float64) for level in by_level])

    factor_sums = np.maximum(sum_by_anchor(factors), 1e-9)  # never zero
    for table in probe.model_tables(head.cell_count):
        if len(table) < 4:
            continue
        sizes_if_xywh = table[2:4]
        sizes_if_xyxy = table[2:4] - table[:2]
        for sizes_px in (sizes_if_xywh, sizes_if_xyxy):
            anchor_sizes = (sum_by_anchor(sizes_px) / factor_sums).astype(np.float32)
            by_cell = [
                level.repeat(places, axis=1) for level, places in zip(anchor_sizes, places_by_level, strict=True)
            ]
            if starts_with_boxes(sizes_px, np.hstack(by_cell) * factors):
                return anchor_sizes
    return None


def _distance_map(make: NodeMaker, layer: Node, layout: _AnchorLayout, anchor_sizes: np.ndarray) -> Tensor:
    """A box lies 2 * sigmoid - 1 from its cell's centre, and measures (2 * sigmoid) ** 2 anchors."""
    offset = make("Sigmoid", convolution_of_channels(make, layer, layout.layer_channels(_OFFSET)))
    size = make("Sigmoid", convolution_of_channels(make, layer, layout.layer_channels(_SIZE)))
    from_centre = make("Sub", make("Mul", offset, 2.0), 1.0)
    size_squared = make("Mul", size, size)
    half_size = make("Mul", size_squared, 2 * anchor_sizes.reshape(1, -1, 1, 1))
    return objectness.distances_of_box(make, from_centre, half_size)


def _logits(probe: Probe, make: NodeMaker, layers: list[Node], layout: _AnchorLayout) -> Tensor:
    objectness_channels = layout.layer_channels(_OBJECTNESS)
    class_channels = layout.layer_channels(_CLASSES)
    objectness_maps = [objectness.objectness_map(probe.graph, layer, objectness_channels) for layer in layers]
    class_maps = [objectness.class_map(probe.graph, layer, class_channels) for layer in layers]
    return objectness.combined_logits(make, objectness_maps, class_maps, layout.class_count)


def _returns_scores_unmultiplied(probe: Probe, head: Head, sigmoids: np.ndarray) -> bool:
    """Whether the model has a table of boxes, then objectness and class scores as their sigmoids give them."""
    tables = probe.model_tables(head.cell_count)
    return any(are_same_scores(table[4:], sigmoids[4:]) for table in tables)
