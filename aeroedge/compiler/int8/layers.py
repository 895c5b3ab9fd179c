"""Choosing the convolutions that run in INT8: by regions for a GPU, and one at a time for OpenVINO."""

from collections import Counter
from collections.abc import Collection
from math import prod

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, multiply_adds
from aeroedge.compiler.int8.borders import computed_inputs
from aeroedge.compiler.int8.qdq import Int8Layer
from aeroedge.compiler.int8.regions import choose_regions
from aeroedge.compiler.int8.table import CalibrationTable
from aeroedge.core.errors import InputError
from aeroedge.core.prepared import Int8Style

_STEM = 2  # convolutions
# For OpenVINO, a layer returns to float if its share of the error is this many times its share of the time.
_PRICE, _AGGRESSIVE_PRICE = 1.5, 8
_LEAST_INT8_SHARE, _ALWAYS_RETURNABLE = 0.76, 0.05  # of the multiply-adds
_UNSIGNED_WIDENING = 1.3  # past SiLU, unsigned INT8 has twice the steps, and some are best spent on range
_COST_OF_A_VALUE = 32  # to read or write, in multiply-adds: thin layers wait for memory


def quantizable(graph: Graph) -> list[Node]:
    """Every learned convolution but the last layers, whose rounding would move scores and boxes directly, and gates.

    A gate reads one pooled value a channel: it costs nothing, and its error would scale a whole map.
    """
    last = set(map(id, graphs.last_layers(graph)))
    return [node for node in learned_convolutions(graph) if id(node) not in last and not _is_gate(node)]


def learned_convolutions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "Conv" and graphs.is_learned(node)]


def _is_gate(convolution: Node) -> bool:
    return sum(side != 1 for side in convolution.inputs[0].shape or (0, 0)) <= 1


def between_stem_and_head(graph: Graph) -> list[Node]:
    """Those that are safe unranked. The stem is the first two; the head, whatever feeds one last layer alone."""
    last, stem = graphs.last_layers(graph), set(map(id, learned_convolutions(graph)[:_STEM]))
    fed = Counter(key for layer in last for key in graphs.reach([layer], graphs.producers))
    return [node for node in quantizable(graph) if id(node) not in stem and fed[id(node)] >= min(2, len(last))]


def attention_products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "MatMul" and len(computed_inputs(node)) == 2]


def in_attention(graph: Graph) -> list[Node]:
    """The convolutions that feed a product of two computed tensors, or read it, with no learned layer between."""

    def neighbours(node: Node) -> list[Node]:
        return [*graphs.producers(node), *graphs.consumers(node)]

    near = graphs.reach(attention_products(graph), neighbours, through=lambda node: not graphs.is_learned(node))
    return [node for node in near.values() if node.op == "Conv"]


def choose_layers(
    graph: Graph, table: CalibrationTable, keep_float: Collection[str], style: Int8Style, labelled: bool
) -> tuple[str, ...]:
    """The names of the convolutions to quantize, in running order. `labelled` is whether the gate has labels."""
    nodes = quantizable(graph) if table.sensitivity else between_stem_and_head(graph)
    nodes = [node for node in nodes if node.name not in keep_float and node.inputs[0].name in table.ranges]
    if table.tuned:  # these layers were tuned to work together
        return tuple(node.name for node in nodes if node.name in table.tuned)
    if table.sensitivity:
        nodes = [node for node in nodes if node.name in table.sensitivity]
    # A class branch has its largest values at objects, which are rare. So only labels show whether they are clipped.
    for_boxes = graphs.reach(graph.outputs[1].inputs, graphs.producers)
    if table.sensitivity and (style == "regions" or not labelled):
        nodes = [node for node in nodes if id(node) in for_boxes]
    if style == "regions":
        always_float = set(map(id, [*learned_convolutions(graph)[:_STEM], *in_attention(graph)]))
        errors = {node.name: table.sensitivity.get(node.name, 0) for node in nodes if id(node) not in always_float}
        chosen = choose_regions(graph, errors)
        return tuple(node.name for node in nodes if node.name in chosen)
    if table.sensitivity:
        nodes = _less_sensitive(graph, nodes, table.sensitivity, _AGGRESSIVE_PRICE if style == "aggressive" else _PRICE)
    return tuple(node.name for node in nodes)


def _less_sensitive(graph: Graph, nodes: list[Node], error_of: dict[str, float], price: float) -> list[Node]:
    work = {node.name: multiply_adds(node) for node in nodes}
    cost = {x.name: work[x.name] + _COST_OF_A_VALUE * (_size(x.inputs[0]) + _size(x.outputs[0])) for x in nodes}
    worth = price * sum(error_of[name] for name in cost) / max(sum(cost.values()), 1)
    total = sum(map(multiply_adds, graph.nodes))
    budget, returned = max(sum(work.values()) - _LEAST_INT8_SHARE * total, _ALWAYS_RETURNABLE * total), set()
    for name in sorted(cost, key=lambda name: -error_of[name] / cost[name]):
        if error_of[name] > worth * cost[name] and work[name] <= budget:
            budget -= work[name]
            returned.add(name)
    return [node for node in nodes if node.name not in returned]


def describe(nodes: list[Node], table: CalibrationTable) -> dict[str, Int8Layer]:
    layers = {}
    for node in nodes:
        name, (_, channels, *_), weights = node.inputs[0].name, node.inputs[0].shape, node.inputs[1].values
        means, tuned = table.means.get(name), table.tuned.get(node.name)
        limit = table.ranges[name]
        low = max(table.lows.get(name, -limit), -limit)
        high = min(limit * _UNSIGNED_WIDENING if low > -limit / 2 else limit, table.peaks.get(name, limit))
        layers[node.name] = Int8Layer(
            limit,
            (low, high),
            _array(means, "<f4", channels) if means else None,
            (_array(tuned.weights, "<f2", weights.size), _array(tuned.biases, "<f4", len(weights))) if tuned else None,
        )
    return layers


def _array(stored: bytes, dtype: str, count: int) -> np.ndarray:
    if len(stored) != count * np.dtype(dtype).itemsize:
        raise InputError("The calibration table is damaged: an array does not fit its layer. Make the table again.")
    return np.frombuffer(stored, dtype)


def int8_share(graph: Graph, layers: Collection[str]) -> float:
    """Of all multiply-adds, attention's included."""
    total = sum(map(multiply_adds, graph.nodes))
    return sum(multiply_adds(node) for node in graph.nodes if node.name in layers) / max(total, 1)


def _size(tensor: graphs.Tensor) -> int:
    return prod(tensor.shape)
