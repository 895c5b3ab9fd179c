"""Ending a graph at its last convolutions, so that the runtime decodes DFL, and only for the cells that it keeps."""

import itertools
from collections.abc import Callable

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node
from aeroedge.core.contract import Contract, map_size_hw, mean_of_bins

_OURS = "aeroedge/raw/"
_OF_DFL = {"Softmax", "Conv", "MatMul", "Mul", "ReduceSum"}


def with_raw_head(model: onnx.ModelProto, contract: Contract) -> tuple[onnx.ModelProto, Contract] | None:
    """None for a head that turns its box branches' outputs into distances in a way of its own."""
    graph = graphs.to_graph(model)
    logits, distances = graph.outputs
    # A clamp may not act on the probe, so operators that DFL has no use for are refused too.
    if contract.head.kind != "grid" or graphs.operators_after_layers(graph, distances) - graphs.REARRANGING - _OF_DFL:
        return None
    maps = [layer.outputs[0] for layer in graphs.last_layers(graph)]
    probed = graphs.runner(graph, [logits, distances, *maps])(next(graphs.probe_inputs(contract.input)))
    values = {tensor.name: value[0] for tensor, value in zip([logits, distances, *maps], probed, strict=True)}
    levels = [layers_at_stride(graph, contract, stride) for stride in contract.head.strides]

    box_layers = _layers_that_give(values[distances.name][:4], levels, values, mean_of_bins, channel_multiple=4)
    if not box_layers:
        return None
    angles = values[distances.name][4:]
    distances = _joined(graph, box_layers, "distances")
    if contract.head.is_oriented:
        angle_layers = _layers_that_give(angles, levels, values, lambda rows: rows, channel_multiple=1)
        assert angle_layers  # the recogniser has joined them as they are
        distances = add_node(
            graph, "Concat", [distances, _joined(graph, angle_layers, "angles")], _OURS + "all", axis=1
        )
    # Some exporters join boxes to scores and split them again, which would tie each branch to the other.
    class_layers = _layers_that_give(values[logits.name], levels, values, lambda rows: rows, channel_multiple=1)
    if class_layers and graphs.operators_after_layers(graph, logits) <= graphs.REARRANGING:
        logits = _joined(graph, class_layers, "logits")

    bins = box_layers[0].outputs[0].shape[1] // 4
    contract = msgspec.structs.replace(contract, head=msgspec.structs.replace(contract.head, bins=bins))
    graphs.set_outputs(graph, logits, distances, contract)
    return graphs.to_model(graph), contract


def layers_at_stride(graph: Graph, contract: Contract, stride: int) -> list[Node]:
    """The last layers whose maps have that stride."""
    size_hw = list(map_size_hw(contract.input.size_hw, stride))
    return [layer for layer in graphs.last_layers(graph) if list((layer.outputs[0].shape or ())[2:]) == size_hw]


def _layers_that_give(
    wanted: np.ndarray,
    levels: list[list[Node]],
    values: dict[str, np.ndarray],
    decode: Callable[[np.ndarray], np.ndarray],
    channel_multiple: int,
) -> tuple[Node, ...] | None:
    """One layer of each level, whose maps come to `wanted` once they are flattened, joined and decoded."""
    for layers in itertools.product(*levels):
        maps = [values[layer.outputs[0].name] for layer in layers]
        channels = len(maps[0])
        if channels % channel_multiple or any(len(one) != channels for one in maps):
            continue
        found = decode(np.concatenate([one.reshape(channels, -1) for one in maps], axis=1))
        if found.shape == wanted.shape and np.allclose(found, wanted, 1e-3, 1e-3):
            return layers
    return None


def _joined(graph: Graph, layers: tuple[Node, ...], name: str) -> Tensor:
    """(1, channels, cells)"""
    levels = []
    for level, layer in enumerate(layers):
        shape = np.array([1, layer.outputs[0].shape[1], -1], np.int64)
        levels.append(add_node(graph, "Reshape", [layer.outputs[0], shape], f"{_OURS}{name}/{level}"))
    return add_node(graph, "Concat", levels, _OURS + name, axis=2)
