"""The head of YOLOX and of the first YOLOv6: at each level, a convolution each for box, objectness and classes."""

import itertools
from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Node, NodeMaker, Tensor, channels_of
from aeroedge.compiler.heads import objectness
from aeroedge.compiler.heads.found import YOLOV6_DEFAULTS, FoundHead
from aeroedge.compiler.heads.levels import (
    concat_outputs,
    convolution_of_channels,
    find_levels,
    grid_head,
    have_equal_channels,
)
from aeroedge.compiler.heads.probe import Probe, holds_scores, starts_with_boxes
from aeroedge.compiler.importing.options import ModelOptions

_PREFIX = "aeroedge/yolox/"
_YOLOX_DEFAULTS = ModelOptions(channel_order="bgr", scale=1.0, placement="corner", iou=0.45, class_blind=True)


class _LevelLayers(NamedTuple):
    box: Node
    objectness: Node
    classes: Node


def find_yolox_head(probe: Probe) -> FoundHead | None:
    graph = probe.graph
    levels = find_levels(graph, probe.spec, layers_each=3)
    by_level = []
    for layers in levels.values():
        level = _tell_layers_apart(layers)
        if level is None:
            return None
        by_level.append(level)
    if not by_level or not have_equal_channels([level.classes for level in by_level]):
        return None
    class_count = channels_of(by_level[0].classes)

    make = NodeMaker(graph, _PREFIX)
    objectness_maps = [objectness.objectness_map(graph, level.objectness, np.arange(1)) for level in by_level]
    class_maps = [objectness.class_map(graph, level.classes, np.arange(class_count)) for level in by_level]
    logits = objectness.combined_logits(make, objectness_maps, class_maps, class_count)
    box_layers = [level.box for level in by_level]
    distances = make.concat_levels([_distance_map(make, layer) for layer in box_layers], rows=4)

    is_yolov6 = bool(graphs.with_op(graph.nodes, "ConvTranspose"))  # its neck upsamples with learned layers
    head = grid_head("YOLOv6" if is_yolov6 else "YOLOX", class_count, levels, probe.spec)
    found = FoundHead(logits, distances, head, YOLOV6_DEFAULTS if is_yolov6 else _YOLOX_DEFAULTS)
    if probe.confirms(found) or _confirms_undecoded(probe, make, box_layers, found):
        return found
    return None


def _tell_layers_apart(layers: list[Node]) -> _LevelLayers | None:
    """The box layer has four channels and the objectness layer one, and the two read the same tensor."""
    for class_layer, box_layer, objectness_layer in itertools.permutations(layers):
        share_a_branch = box_layer.inputs[0] is objectness_layer.inputs[0]
        if share_a_branch and channels_of(box_layer) == 4 and channels_of(objectness_layer) == 1:
            return _LevelLayers(box=box_layer, objectness=objectness_layer, classes=class_layer)
    return None


def _distance_map(make: NodeMaker, box_layer: Node) -> Tensor:
    """The layer gives the box's offset from the cell's corner, and the logarithm of its size."""
    from_corner = convolution_of_channels(make, box_layer, np.arange(0, 2))
    from_centre = make("Sub", from_corner, 0.5)
    log_size = convolution_of_channels(make, box_layer, np.arange(2, 4))
    half_size = make("Mul", make("Exp", log_size), 0.5)
    return objectness.distances_of_box(make, from_centre, half_size)


def _confirms_undecoded(probe: Probe, make: NodeMaker, box_layers: list[Node], found: FoundHead) -> bool:
    """YOLOX's default export returns the box layers' values as they are, beside the scores, for its code to decode."""
    (undecoded,) = probe.values([concat_outputs(make, box_layers)])
    scores = probe.decode(found).scores
    tables = probe.model_tables(found.head.cell_count)
    return any(starts_with_boxes(table, undecoded[0]) and holds_scores(table, scores) for table in tables)
