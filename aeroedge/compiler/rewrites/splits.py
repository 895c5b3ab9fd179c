"""Removing layers that only copy. It changes no value, and the tensors that calibration names keep their names."""

import itertools
from collections.abc import Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, is_constant


def without_splits(model: onnx.ModelProto, unchanged: Collection[str] = ()) -> onnx.ModelProto:
    """A convolution whose channels are split after its activation becomes one convolution for each part.

    Runtimes keep channels innermost, where a split is a copy. In INT8 it also keeps Q from fusing into the convolution.
    """
    graph = graphs.to_graph(model)
    for split in [node for node in graph.nodes if node.op == "Split" and node.attrs.get("axis", 0) in (1, -3)]:
        layers = _layers_that_only_feed(graph, split)
        if not layers or any(layer.name in unchanged for layer in layers):
            continue
        parts = list(split.outputs)
        edges = itertools.pairwise(np.cumsum([0, *(part.shape[1] for part in parts)]))
        split.outputs.clear()
        for number, (part, (start, stop)) in enumerate(zip(parts, edges, strict=True)):
            own = {x.name: gs.Constant(f"{part.name}/{x.name}", x.values[start:stop]) for x in layers[0].inputs[1:]}
            for layer in layers:
                name = layer.outputs[0].name
                own[name] = part if layer is layers[-1] else gs.Variable(f"{name}/part{number}", np.float32)
                inputs = [own.get(tensor.name, tensor) for tensor in layer.inputs]
                graph.nodes.append(gs.Node(layer.op, f"{layer.name}/part{number}", layer.attrs, inputs, [own[name]]))
    return graphs.to_model(graph)


def _layers_that_only_feed(graph: Graph, split: Node) -> list[Node]:
    """A plain convolution and its activation, in running order; or nothing, if that is not what is split."""
    found = graphs.reach([split], graphs.producers, through=graphs.is_activation)
    starts = [node for node in found.values() if not graphs.is_activation(node)]
    if len(starts) != 1 or starts[0].op != "Conv" or starts[0].attrs.get("group", 1) != 1:
        return []
    readers = [reader for node in found.values() for reader in graphs.consumers(node)]
    is_private = all(id(reader) in found or reader is split for reader in readers)
    is_known = all(map(is_constant, starts[0].inputs[1:])) and all(len(x.shape or ()) == 4 for x in split.outputs)
    if not (is_private and is_known):
        return []
    return [node for node in graph.nodes if id(node) in found]
