"""Removing Splits, which only copy. No value changes, and the tensors that calibration names keep their names."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, is_constant

_CHANNEL_AXES = (1, -3)  # of (batch, channels, height, width), counted from either end


def without_splits(model: onnx.ModelProto, unchanged: Collection[str] = ()) -> onnx.ModelProto:
    """A convolution whose channels are split after its activation becomes one convolution for each part.

    Runtimes keep channels innermost, where a split is a copy. In INT8 it also keeps Q from fusing into the convolution.
    The layers named in `unchanged` are left whole.
    """
    graph = graphs.to_graph(model)
    for split in graphs.with_op(graph.nodes, "Split"):
        if split.attrs.get("axis", 0) not in _CHANNEL_AXES:
            continue
        layers = _layers_that_only_feed(graph, split)
        if not layers or any(layer.name in unchanged for layer in layers):
            continue
        parts = list(split.outputs)
        split.outputs.clear()
        start = 0
        for number, part in enumerate(parts):
            stop = start + part.shape[1]
            _copy_layers(graph, layers, channels=slice(start, stop), output=part, suffix=f"/part{number}")
            start = stop
    return graphs.to_model(graph)


def _copy_layers(graph: Graph, layers: list[Node], channels: slice, output: Tensor, suffix: str) -> None:
    """Add a copy of a convolution and its activation, which computes only these channels, into `output`."""
    copies = {}  # by the original tensor's name
    for constant in layers[0].inputs[1:]:  # the weights, and any bias
        copies[constant.name] = gs.Constant(f"{output.name}/{constant.name}", constant.values[channels])
    for layer in layers:
        name = layer.outputs[0].name
        copies[name] = output if layer is layers[-1] else gs.Variable(name + suffix, np.float32)
        inputs = [copies.get(tensor.name, tensor) for tensor in layer.inputs]
        graphs.add_node_into(graph, layer.op, inputs, copies[name], layer.name + suffix, **layer.attrs)


def _layers_that_only_feed(graph: Graph, split: Node) -> list[Node]:
    """An ungrouped convolution and its activation, in topological order; or nothing, if that is not what is split."""
    feeding = graphs.reach([split], graphs.producers, through=graphs.is_activation)
    sources = [node for node in feeding.values() if not graphs.is_activation(node)]
    if len(sources) != 1 or not graphs.is_ungrouped_convolution(sources[0]):
        return []
    convolution = sources[0]

    readers = [reader for node in feeding.values() for reader in graphs.consumers(node)]
    feeds_only_split = all(id(reader) in feeding or reader is split for reader in readers)
    has_constant_weights = all(is_constant(tensor) for tensor in convolution.inputs[1:])
    parts_are_maps = all(len(graphs.shape_of(part)) == 4 for part in split.outputs)
    if not (feeds_only_split and has_constant_weights and parts_are_maps):
        return []
    return [node for node in graph.nodes if id(node) in feeding]
