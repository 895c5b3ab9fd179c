"""The heads of YOLOv6 and DAMO-YOLO: distances and classes as in YOLOv8, but scored and decoded level by level."""

import numpy as np

from aeroedge.compiler.graphs import NodeMaker, channels_of
from aeroedge.compiler.heads.found import YOLOV6_DEFAULTS, FoundHead
from aeroedge.compiler.heads.levels import (
    class_and_box_layers,
    convolution_of_channels,
    distances_of,
    find_levels,
    grid_head,
)
from aeroedge.compiler.heads.probe import Probe
from aeroedge.compiler.importing.options import ModelOptions

_PREFIX = "aeroedge/levels/"
_DAMO_DEFAULTS = ModelOptions(scale=1.0, placement="corner", pad_color=(0, 0, 0))


def find_split_head(probe: Probe) -> FoundHead | None:
    levels = find_levels(probe.graph, probe.spec, layers_each=2)
    if not levels:
        return None
    layers = class_and_box_layers(probe, list(levels.values()))
    if layers is None:
        return None
    class_layers, box_layers = layers
    make = NodeMaker(probe.graph, _PREFIX)
    distances = distances_of(make, box_layers)

    def candidate(family: str, defaults: ModelOptions, class_count: int, centre: float) -> FoundHead:
        class_maps = [convolution_of_channels(make, layer, np.arange(class_count)) for layer in class_layers]
        logits = make.concat_levels(class_maps, rows=class_count)
        head = grid_head(family, class_count, levels, probe.spec, centre=centre)
        return FoundHead(logits, distances, head, defaults)

    class_channels = channels_of(class_layers[0])
    candidates = [candidate("YOLOv6", YOLOV6_DEFAULTS, class_channels, centre=0.5)]
    has_dfl = channels_of(box_layers[0]) > 4
    if has_dfl:
        # DAMO-YOLO measures from each cell's corner. Its older weights have one class more, which it cuts off.
        candidates.append(candidate("DAMO-YOLO", _DAMO_DEFAULTS, class_channels, centre=0.0))
        if class_channels > 1:
            candidates.append(candidate("DAMO-YOLO", _DAMO_DEFAULTS, class_channels - 1, centre=0.0))
    return next((found for found in candidates if probe.confirms(found)), None)
