"""Ending a graph at its last convolutions, so that the runtime decodes DFL, and only for the cells that it keeps."""

import itertools

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, channels_of, ints
from aeroedge.compiler.rewrites.exactness import are_close
from aeroedge.core.contract import Contract, map_size_hw, mean_of_bins

_PREFIX = "aeroedge/raw/"
_DFL_OPS = graphs.REARRANGING | {"Softmax", "Conv", "MatMul", "Mul", "ReduceSum"}


def with_raw_head(model: onnx.ModelProto, contract: Contract) -> tuple[onnx.ModelProto, Contract] | None:
    """None for a head that turns its box branches' outputs into distances in a way of its own."""
    graph = graphs.to_graph(model)
    logits, distances = graph.outputs
    # A clamp may not act on the probe, so operators that DFL has no use for are refused too.
    if contract.head.kind != "grid" or not _decodes_only_with(graph, distances, _DFL_OPS):
        return None
    probed = _ProbedHead(graph, contract)

    box_layers = probed.layers_that_give(probed.distances[:4], as_dfl=True)
    if box_layers is None:
        return None
    raw_distances = _concat_outputs(graph, box_layers, "distances")
    if contract.head.is_oriented:
        angle_layers = probed.layers_that_give(probed.distances[4:])
        assert angle_layers  # the recogniser has joined them as they are
        angles = _concat_outputs(graph, angle_layers, "angles")
        raw_distances = add_node(graph, "Concat", [raw_distances, angles], _PREFIX + "all", axis=1)

    # Some exporters join boxes to scores and split them again, which would tie each branch to the other.
    class_layers = probed.layers_that_give(probed.logits)
    if class_layers and _decodes_only_with(graph, logits, graphs.REARRANGING):
        logits = _concat_outputs(graph, class_layers, "logits")

    head = msgspec.structs.replace(contract.head, bins=channels_of(box_layers[0]) // 4)
    contract = msgspec.structs.replace(contract, head=head)
    graphs.set_outputs(graph, logits, raw_distances, contract)
    return graphs.to_model(graph), contract


def layers_at_stride(graph: Graph, contract: Contract, stride: int) -> list[Node]:
    """The last layers whose maps have that stride."""
    map_hw = map_size_hw(contract.input.size_hw, stride)
    return [layer for layer in graphs.last_layers(graph) if graphs.shape_of(layer.outputs[0])[2:] == map_hw]


class _ProbedHead:
    """The values of a graph's outputs and last layers on the probe, without the batch axis."""

    def __init__(self, graph: Graph, contract: Contract) -> None:
        maps = [layer.outputs[0] for layer in graphs.last_layers(graph)]
        logits, distances, *map_values = graphs.run_on_probe(graph, [*graph.outputs, *maps], contract.input)
        self.logits = logits[0]
        self.distances = distances[0]
        self._maps_by_name = {tensor.name: values[0] for tensor, values in zip(maps, map_values, strict=True)}
        self._layers_by_level = [layers_at_stride(graph, contract, stride) for stride in contract.head.strides]

    def layers_that_give(self, expected: np.ndarray, as_dfl: bool = False) -> tuple[Node, ...] | None:
        """One layer of each level, whose maps come to this (rows, cells) once they are flattened and joined.

        With `as_dfl`, their channels are first decoded as the bins of a box's four sides.
        """
        for layers in itertools.product(*self._layers_by_level):
            maps = [self._maps_by_name[layer.outputs[0].name] for layer in layers]
            channels = len(maps[0])
            if any(len(level_map) != channels for level_map in maps):
                continue
            table = np.hstack([level_map.reshape(channels, -1) for level_map in maps])
            if as_dfl:
                if channels % 4 != 0:
                    continue
                table = mean_of_bins(table)
            if are_close(table, expected):
                return layers
        return None


def _decodes_only_with(graph: Graph, output: Tensor, ops: set[str]) -> bool:
    return all(node.op in ops for node in graphs.decoding_of(graph, output))


def _concat_outputs(graph: Graph, layers: tuple[Node, ...], name: str) -> Tensor:
    """(1, channels, cells), from one layer of each level."""
    tables = []
    for level, layer in enumerate(layers):
        shape = ints(1, channels_of(layer), -1)
        tables.append(add_node(graph, "Reshape", [layer.outputs[0], shape], f"{_PREFIX}{name}/{level}"))
    return add_node(graph, "Concat", tables, _PREFIX + name, axis=2)
