"""A head's last convolutions, by level.

A family's decoding is built again from these, with no constant that depends on the input's size.
"""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor, channels_of, ints, is_constant
from aeroedge.compiler.heads.found import numbered_classes
from aeroedge.compiler.heads.probe import Probe
from aeroedge.core.contract import Head, InputSpec, grid_cells, map_size_hw

Levels = dict[int, list[Node]]  # by stride, the finest first
_VALUES_TRACED = 8  # of a layer's output, looked for among a sigmoid's inputs


class ClassAndBoxLayers(NamedTuple):
    """Each list has one layer for each level."""

    class_layers: list[Node]
    box_layers: list[Node]


def find_levels(graph: Graph, spec: InputSpec, layers_each: int) -> Levels:
    """Empty unless every last layer is an ungrouped convolution on a grid, and each level has `layers_each` of them."""
    levels: Levels = {}
    for layer in graphs.last_layers(graph):
        map_hw = graphs.shape_of(layer.outputs[0])[2:]
        if not graphs.is_ungrouped_convolution(layer) or len(map_hw) != 2:
            return {}
        stride = stride_of(columns=map_hw[1], spec=spec)
        if map_size_hw(spec.size_hw, stride) != map_hw:
            return {}
        levels.setdefault(stride, []).append(layer)
    if any(len(layers) != layers_each for layers in levels.values()):
        return {}
    return dict(sorted(levels.items()))


def stride_of(columns: float, spec: InputSpec) -> int:
    """The stride of a map that has this many columns."""
    return max(1, round(spec.size_hw[1] / columns))


def grid_head(
    family: str, class_count: int, levels: Levels, spec: InputSpec, anchors: int = 1, centre: float = 0.5
) -> Head:
    strides = tuple(levels)
    return Head(
        class_names=numbered_classes(class_count),
        cell_count=grid_cells(spec.size_hw, strides, anchors).shape[1],
        strides=strides,
        needs_nms=True,
        family=family,
        anchors=anchors,
        centre=centre,
    )


def convolution_of_channels(make: NodeMaker, layer: Node, channels: np.ndarray) -> Tensor:
    """The output of a new convolution, which computes only these of the layer's output channels."""
    weights_and_bias = [constant.values[channels] for constant in layer.inputs[1:]]
    return make("Conv", layer.inputs[0], *weights_and_bias, **layer.attrs)


def concat_outputs(make: NodeMaker, layers: list[Node]) -> Tensor:
    """(1, channels, cells), from one layer of each level."""
    maps = [layer.outputs[0] for layer in layers]
    return make.concat_levels(maps, rows=channels_of(layers[0]))


def fold_scales(graph: Graph) -> None:
    """In place. Fold into each last convolution the constant that multiplies its output, as in YOLOv7 and DAMO-YOLO."""
    for layer in graphs.last_layers(graph):
        readers = graphs.consumers(layer)
        only_feeds_a_mul = len(readers) == 1 and readers[0].op == "Mul" and layer.outputs[0] not in graph.outputs
        if layer.op != "Conv" or not only_feeds_a_mul:
            continue
        mul = readers[0]
        factor = next((tensor.values for tensor in mul.inputs if is_constant(tensor)), None)
        if factor is None:
            continue
        is_by_channel = factor.shape[-3:] == (channels_of(layer), 1, 1)
        if factor.size != 1 and not is_by_channel:
            continue
        for position in range(1, len(layer.inputs)):  # the weights, then the bias
            channels_last = layer.inputs[position].values.T
            scaled = (channels_last * factor.ravel()).T
            layer.inputs[position] = gs.Constant(f"{layer.outputs[0].name}/scaled{position}", scaled.copy())
        layer.outputs[0] = mul.outputs.pop()
    graph.cleanup()


def class_and_box_layers(probe: Probe, pairs: list[list[Node]]) -> ClassAndBoxLayers | None:
    """Tell each level's two layers apart: the class layer is the one whose values reach a sigmoid.

    Shapes cannot tell, since there may be as many classes as box channels. Nor can the wiring, which may join the two.
    """
    reaching_sigmoid = _ids_reaching_a_sigmoid(probe, [layer for pair in pairs for layer in pair])
    class_layers = []
    box_layers = []
    for first, second in pairs:
        first_scores = id(first) in reaching_sigmoid
        second_scores = id(second) in reaching_sigmoid
        if first_scores == second_scores:
            return None
        class_layers.append(first if first_scores else second)
        box_layers.append(second if first_scores else first)

    if not (have_equal_channels(class_layers) and have_equal_channels(box_layers)):
        return None
    if channels_of(box_layers[0]) % 4 != 0:  # the four sides have as many bins each
        return None
    return ClassAndBoxLayers(class_layers, box_layers)


def have_equal_channels(layers: list[Node]) -> bool:
    return len({channels_of(layer) for layer in layers}) == 1


def _ids_reaching_a_sigmoid(probe: Probe, layers: list[Node]) -> set[int]:
    maps = [layer.outputs[0] for layer in layers]
    sigmoid_inputs = [sigmoid.inputs[0] for sigmoid in graphs.with_op(probe.tail, "Sigmoid")]
    values = probe.values(maps + sigmoid_inputs)
    map_values = values[: len(maps)]
    sigmoid_input_values = values[len(maps) :]

    ids = set()
    for layer, level_map in zip(layers, map_values, strict=True):
        traced = level_map[0, 0].ravel()[:_VALUES_TRACED]  # from the first channel, which no exporter cuts off
        if any(np.isin(traced, logits).all() for logits in sigmoid_input_values):
            ids.add(id(layer))
    return ids


def distances_of(make: NodeMaker, box_layers: list[Node]) -> Tensor:
    """(1, 4, cells), from layers that give each distance as it is, or as the logits of a distribution (DFL)."""
    table = concat_outputs(make, box_layers)
    bins = channels_of(box_layers[0]) // 4
    if bins == 1:
        return table
    bin_logits = make("Reshape", table, ints(1, 4, bins, -1))
    probabilities = make("Softmax", bin_logits, axis=2)
    bin_distances = np.arange(bins, dtype=np.float32)[:, None]
    return make("ReduceSum", make("Mul", probabilities, bin_distances), ints(2), keepdims=0)
