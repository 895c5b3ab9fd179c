"""The decoding that families with an objectness score share."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor
from aeroedge.compiler.heads.levels import convolution_of_channels

# The sparse head finds our layers again by these prefixes.
_OBJECTNESS_PREFIX = "aeroedge/objectness/"
_CLASSES_PREFIX = "aeroedge/classes/"


def objectness_map(graph: Graph, layer: Node, channels: np.ndarray) -> Tensor:
    """These channels of the layer, from a new convolution that `is_objectness_layer` will know."""
    return convolution_of_channels(NodeMaker(graph, _OBJECTNESS_PREFIX), layer, channels)


def class_map(graph: Graph, layer: Node, channels: np.ndarray) -> Tensor:
    """These channels of the layer, from a new convolution that `is_class_layer` will know."""
    return convolution_of_channels(NodeMaker(graph, _CLASSES_PREFIX), layer, channels)


def is_objectness_layer(layer: Node) -> bool:
    return layer.name.startswith(_OBJECTNESS_PREFIX)


def is_class_layer(layer: Node) -> bool:
    return layer.name.startswith(_CLASSES_PREFIX)


def has_objectness(graph: Graph) -> bool:
    return any(is_objectness_layer(layer) for layer in graphs.last_layers(graph))


def combined_logits(
    make: NodeMaker, objectness_maps: list[Tensor], class_maps: list[Tensor], class_count: int
) -> Tensor:
    """(1, classes, cells): the logit of sigmoid(objectness) * sigmoid(classes).

    That equals objectness - softplus(softplus(objectness) - classes), a form that cannot overflow.
    """
    objectness = make.concat_levels(objectness_maps, rows=1)
    classes = make.concat_levels(class_maps, rows=class_count)
    difference = make("Sub", make("Softplus", objectness), classes)
    return make("Sub", objectness, make("Softplus", difference))


def distances_of_box(make: NodeMaker, offset: Tensor, half_size: Tensor) -> Tensor:
    """A map of left, top, right and bottom, from maps of a box's offset from its cell's centre, and half its size."""
    left_top = make("Sub", half_size, offset)
    right_bottom = make("Add", half_size, offset)
    return make("Concat", left_top, right_bottom, axis=1)
