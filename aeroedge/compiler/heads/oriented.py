"""The oriented head of YOLOv8, 11 and 26: at each level, a convolution each for distances, classes and the angle."""

from typing import get_args

import msgspec

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import NodeMaker, channels_of
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.compiler.heads.levels import class_and_box_layers, concat_outputs, distances_of, find_levels, grid_head
from aeroedge.compiler.heads.probe import Probe
from aeroedge.core.contract import AngleCoding

_PREFIX = "aeroedge/oriented/"


def find_oriented_head(probe: Probe) -> FoundHead | None:
    levels = find_levels(probe.graph, probe.spec, layers_each=3)
    if not levels:
        return None
    angle_ids = _angle_layer_ids(probe)
    angle_layers = []
    pairs = []
    for level in levels.values():
        pair = [layer for layer in level if id(layer) not in angle_ids]
        if len(pair) != 2:
            return None
        pairs.append(pair)
        angle_layers += [layer for layer in level if id(layer) in angle_ids]
    layers = class_and_box_layers(probe, pairs)
    if layers is None:
        return None

    make = NodeMaker(probe.graph, _PREFIX)
    logits = concat_outputs(make, layers.class_layers)
    angles = concat_outputs(make, angle_layers)
    distances = make("Concat", distances_of(make, layers.box_layers), angles, axis=1)
    head = grid_head("YOLO-OBB", channels_of(layers.class_layers[0]), levels, probe.spec)
    for coding in get_args(AngleCoding):
        found = FoundHead(logits, distances, msgspec.structs.replace(head, angle=coding))
        if probe.confirms(found):
            return found
    return None


def _angle_layer_ids(probe: Probe) -> set[int]:
    """The one-channel convolutions that feed the decoding's sine. Any later sine belongs to a built-in NMS."""
    first_sine = graphs.with_op(probe.tail, "Sin")[:1]
    feeding = graphs.reach(first_sine, graphs.producers).values()
    return graphs.ids_of(layer for layer in graphs.with_op(feeding, "Conv") if channels_of(layer) == 1)
