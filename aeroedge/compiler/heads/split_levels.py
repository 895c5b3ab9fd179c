"""The heads of YOLOv6 and DAMO-YOLO: distances and classes as in YOLOv8, but scored and decoded level by level."""

import numpy as np

from aeroedge.compiler.graphs import NodeMaker
from aeroedge.compiler.heads.found import YOLOV6, FoundHead
from aeroedge.compiler.heads.levels import (
    channels_of,
    class_and_box_layers,
    distances_of,
    find_levels,
    grid_head,
    rows_of,
)
from aeroedge.compiler.heads.probe import Probe
from aeroedge.compiler.importing.options import ModelOptions

_OURS = "aeroedge/levels/"
_DAMO = ModelOptions(scale=1.0, placement="corner", pad_color=(0, 0, 0))


def find_split_head(probe: Probe) -> FoundHead | None:
    levels = find_levels(probe.graph, probe.spec, layers_each=2)
    if not (levels and (layers := class_and_box_layers(probe, list(levels.values())))):
        return None
    class_layers, box_layers = layers
    node, channels = NodeMaker(probe.graph, _OURS), channels_of(class_layers[0])
    distances = distances_of(node, box_layers)

    def reading(family: str, usual: ModelOptions, class_count: int, centre: float) -> FoundHead:
        logits = node.joined([rows_of(node, layer, np.arange(class_count)) for layer in class_layers], class_count)
        return FoundHead(logits, distances, grid_head(family, class_count, levels, probe.spec, centre=centre), usual)

    readings = [reading("YOLOv6", YOLOV6, channels, centre=0.5)]
    if channels_of(box_layers[0]) > 4:
        # DAMO-YOLO measures from each cell's corner. Its older weights have one class more, which it cuts off.
        readings += [reading("DAMO-YOLO", _DAMO, count, centre=0.0) for count in (channels, channels - 1) if count]
    return next(filter(probe.confirms, readings), None)
