"""The oriented head of YOLOv8, 11 and 26: at each level, a convolution each for distances, classes and the angle."""

from typing import get_args

import msgspec

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import NodeMaker
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.compiler.heads.levels import channels_of, class_and_box_layers, distances_of, find_levels, grid_head
from aeroedge.compiler.heads.probe import Probe
from aeroedge.core.contract import AngleCoding

_OURS = "aeroedge/oriented/"


def find_oriented_head(probe: Probe) -> FoundHead | None:
    levels = find_levels(probe.graph, probe.spec, layers_each=3)
    sines = [node for node in probe.tail if node.op == "Sin"]
    for_angle = graphs.reach(sines[:1], graphs.producers)  # a built-in NMS has later ones
    is_angle = {key for key, node in for_angle.items() if node.op == "Conv" and channels_of(node) == 1}
    angle_layers = [layer for layers in levels.values() for layer in layers if id(layer) in is_angle]
    pairs = [[layer for layer in layers if id(layer) not in is_angle] for layers in levels.values()]
    if {len(pair) for pair in pairs} != {2}:
        return None
    if not (layers := class_and_box_layers(probe, pairs)):
        return None

    class_layers, box_layers = layers
    node, class_count = NodeMaker(probe.graph, _OURS), channels_of(class_layers[0])
    logits = node.joined([layer.outputs[0] for layer in class_layers], class_count)
    angles = node.joined([layer.outputs[0] for layer in angle_layers], 1)
    distances = node("Concat", distances_of(node, box_layers), angles, axis=1)
    head = grid_head("YOLO-OBB", class_count, levels, probe.spec)
    readings = (FoundHead(logits, distances, msgspec.structs.replace(head, angle=one)) for one in get_args(AngleCoding))
    return next(filter(probe.confirms, readings), None)
