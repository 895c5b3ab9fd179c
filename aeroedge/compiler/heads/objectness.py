"""The decoding that families with an objectness score share."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor
from aeroedge.compiler.heads.levels import rows_of

_OBJECTNESS, _CLASSES = "aeroedge/objectness/", "aeroedge/classes/"  # by these, the sparse head finds our layers again


def objectness_map(graph: Graph, layer: Node, rows: np.ndarray) -> Tensor:
    return rows_of(NodeMaker(graph, _OBJECTNESS), layer, rows)


def class_map(graph: Graph, layer: Node, rows: np.ndarray) -> Tensor:
    return rows_of(NodeMaker(graph, _CLASSES), layer, rows)


def is_objectness_layer(layer: Node) -> bool:
    return layer.name.startswith(_OBJECTNESS)


def is_class_layer(layer: Node) -> bool:
    return layer.name.startswith(_CLASSES)


def has_objectness(graph: Graph) -> bool:
    return any(map(is_objectness_layer, graphs.last_layers(graph)))


def logits_of_product(node: NodeMaker, objectness: Tensor, classes: Tensor) -> Tensor:
    """The logit of sigmoid(objectness) * sigmoid(classes), in a form that cannot overflow."""
    return node("Sub", objectness, node("Softplus", node("Sub", node("Softplus", objectness), classes)))


def sides_of(node: NodeMaker, offset: Tensor, half_size: Tensor) -> Tensor:
    """A map of left, top, right and bottom, from maps of a box's offset from its cell's centre, and half its size."""
    return node("Concat", node("Sub", half_size, offset), node("Add", half_size, offset), axis=1)
