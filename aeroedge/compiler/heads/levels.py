"""A head's last convolutions, by level. From them, a family's decoding is built again with no constant of one size."""

import numpy as np
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor, ints, is_constant
from aeroedge.compiler.heads.found import numbered_classes
from aeroedge.compiler.heads.probe import Probe
from aeroedge.core.contract import Head, InputSpec, grid_cells, map_size_hw

Levels = dict[int, list[Node]]  # by stride, the finest first


def find_levels(graph: Graph, spec: InputSpec, layers_each: int) -> Levels:
    """Empty unless every last layer is a plain convolution on a grid, and each level has `layers_each` of them."""
    levels: Levels = {}
    for layer in graphs.last_layers(graph):
        map_hw = tuple(layer.outputs[0].shape or ())[2:]
        if layer.op != "Conv" or layer.attrs.get("group", 1) != 1 or len(map_hw) != 2:
            return {}
        stride = max(1, round(spec.size_hw[1] / map_hw[1]))
        if map_size_hw(spec.size_hw, stride) != map_hw:
            return {}
        levels.setdefault(stride, []).append(layer)
    return dict(sorted(levels.items())) if {len(layers) for layers in levels.values()} == {layers_each} else {}


def channels_of(layer: Node) -> int:
    return int(layer.outputs[0].shape[1])


def grid_head(
    family: str, class_count: int, levels: Levels, spec: InputSpec, anchors: int = 1, centre: float = 0.5
) -> Head:
    strides = tuple(levels)
    cell_count = grid_cells(spec.size_hw, strides, anchors).shape[1]
    return Head(numbered_classes(class_count), cell_count, strides, True, family=family, anchors=anchors, centre=centre)


def rows_of(node: NodeMaker, layer: Node, rows: np.ndarray) -> Tensor:
    """The map of a new convolution, which has only these of the layer's output channels."""
    return node("Conv", layer.inputs[0], *(x.values[rows] for x in layer.inputs[1:]), **layer.attrs)


def fold_scales(graph: Graph) -> None:
    """In place. A last convolution takes in the constant that multiplies its channels, as in YOLOv7 and DAMO-YOLO."""
    for layer in graphs.last_layers(graph):
        readers = graphs.consumers(layer)
        if layer.op != "Conv" or [reader.op for reader in readers] != ["Mul"] or layer.outputs[0] in graph.outputs:
            continue
        factor = next((tensor.values for tensor in readers[0].inputs if is_constant(tensor)), None)
        if factor is None or not (factor.size == 1 or factor.shape[-3:] == (channels_of(layer), 1, 1)):
            continue
        for position, tensor in enumerate(layer.inputs[1:], 1):  # the weights, then the bias
            scaled = (tensor.values.T * factor.ravel()).T
            layer.inputs[position] = gs.Constant(f"{layer.outputs[0].name}/scaled{position}", scaled.copy())
        layer.outputs[0] = readers[0].outputs.pop()
    graph.cleanup()


def class_and_box_layers(probe: Probe, pairs: list[list[Node]]) -> tuple[list[Node], list[Node]] | None:
    """Of each level's two layers, the one whose values reach a sigmoid, and the other.

    Shapes cannot tell: there may be as many classes as box channels. Nor can the wiring, which may join the two.
    """
    sigmoid_inputs = [node.inputs[0] for node in probe.tail if node.op == "Sigmoid"]
    layers = [layer for pair in pairs for layer in pair]
    values = probe.values([*(layer.outputs[0] for layer in layers), *sigmoid_inputs])
    maps, scored = values[: len(layers)], values[len(layers) :]
    # A few values of each map's first channel, which no exporter cuts off.
    is_scored = [any(np.isin(one[0, 0].ravel()[:8], logits).all() for logits in scored) for one in maps]
    if any(first == second for first, second in zip(is_scored[::2], is_scored[1::2], strict=True)):
        return None
    class_layers = [layer for layer, scores in zip(layers, is_scored, strict=True) if scores]
    box_layers = [layer for layer, scores in zip(layers, is_scored, strict=True) if not scores]
    box_channels = {channels_of(layer) for layer in box_layers}
    is_uniform = len(box_channels) == len({channels_of(layer) for layer in class_layers}) == 1
    return (class_layers, box_layers) if is_uniform and box_channels.pop() % 4 == 0 else None


def distances_of(node: NodeMaker, box_layers: list[Node]) -> Tensor:
    """(1, 4, cells), from layers that give each side as it is, or as the logits of a distribution (DFL)."""
    channels = channels_of(box_layers[0])
    rows = node.joined([layer.outputs[0] for layer in box_layers], channels)
    if channels == 4:
        return rows
    shares = node("Softmax", node("Reshape", rows, ints(1, 4, channels // 4, -1)), axis=2)
    steps = np.arange(channels // 4, dtype=np.float32)[:, None]
    return node("ReduceSum", node("Mul", shares, steps), ints(2), keepdims=0)
