"""The head of YOLOX and of the first YOLOv6: at each level, a convolution each for box, objectness and classes."""

import numpy as np

from aeroedge.compiler.graphs import Node, NodeMaker, Tensor
from aeroedge.compiler.heads import objectness
from aeroedge.compiler.heads.found import YOLOV6, FoundHead
from aeroedge.compiler.heads.levels import channels_of, find_levels, grid_head, rows_of
from aeroedge.compiler.heads.probe import Probe, holds_scores, starts_with
from aeroedge.compiler.importing.options import ModelOptions

_OURS = "aeroedge/yolox/"
_YOLOX = ModelOptions(channel_order="bgr", scale=1.0, placement="corner", iou=0.45, class_blind=True)


def find_yolox_head(probe: Probe) -> FoundHead | None:
    graph = probe.graph
    levels = find_levels(graph, probe.spec, layers_each=3)
    roles = [roles for layers in levels.values() if (roles := _roles(layers))]
    if not levels or len(roles) != len(levels) or len({channels_of(layers[2]) for layers in roles}) != 1:
        return None
    box_layers, object_layers, class_layers = zip(*roles, strict=True)
    class_count, node = channels_of(class_layers[0]), NodeMaker(graph, _OURS)
    is_yolov6 = any(one.op == "ConvTranspose" for one in graph.nodes)  # its neck learns its upsampling
    head = grid_head("YOLOv6" if is_yolov6 else "YOLOX", class_count, levels, probe.spec)

    for_objects = [objectness.objectness_map(graph, layer, np.arange(1)) for layer in object_layers]
    for_classes = [objectness.class_map(graph, layer, np.arange(class_count)) for layer in class_layers]
    logits = objectness.logits_of_product(node, node.joined(for_objects, 1), node.joined(for_classes, class_count))
    distances = node.joined([_sides(node, layer) for layer in box_layers], 4)
    found = FoundHead(logits, distances, head, YOLOV6 if is_yolov6 else _YOLOX)
    if probe.confirms(found):
        return found

    # YOLOX's default export returns the box layers' values as they are, for its makers' code to decode.
    (undecoded,) = probe.values([node.joined([layer.outputs[0] for layer in box_layers], 4)])
    tables = [table for table in probe.own_rows(head.cell_count) if starts_with(table, undecoded[0])]
    scores, _ = probe.scores_and_boxes(found)
    return found if holds_scores(tables, scores) else None


def _roles(layers: list[Node]) -> tuple[Node, Node, Node] | None:
    """The layers for box, objectness and classes. The first two read one tensor."""
    for class_layer in layers:
        box_layer, object_layer = sorted((one for one in layers if one is not class_layer), key=channels_of)[::-1]
        share_a_branch = box_layer.inputs[0] is object_layer.inputs[0]
        if share_a_branch and (channels_of(box_layer), channels_of(object_layer)) == (4, 1):
            return box_layer, object_layer, class_layer
    return None


def _sides(node: NodeMaker, box_layer: Node) -> Tensor:
    """The layer gives the offset from the cell's corner, and the log of the size."""
    from_centre = node("Sub", rows_of(node, box_layer, np.arange(2)), 0.5)
    half_size = node("Mul", node("Exp", rows_of(node, box_layer, np.arange(2, 4))), 0.5)
    return objectness.sides_of(node, from_centre, half_size)
