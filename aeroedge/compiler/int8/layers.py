"""Choosing the convolutions that run in INT8: by regions for a GPU, and one at a time for OpenVINO."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, multiply_adds
from aeroedge.compiler.int8.borders import computed_inputs
from aeroedge.compiler.int8.qdq import Int8Layer, TunedParameters
from aeroedge.compiler.int8.regions import choose_regions, values_moved
from aeroedge.compiler.int8.table import CalibrationTable
from aeroedge.core.errors import InputError
from aeroedge.core.prepared import Int8Style

_STEM_CONVOLUTIONS = 2
_UNSIGNED_WIDENING = 1.3  # after SiLU, unsigned INT8 has twice the steps, and some are best spent on range

# For OpenVINO, a layer stays float if its share of the error is over this many times its share of the time.
_ERROR_TO_TIME_LIMIT = {"layers": 1.5, "aggressive": 8}
_MIN_INT8_SHARE = 0.76  # of the graph's multiply-adds: no layer stays float that would leave less in INT8,
_MIN_FLOAT_BUDGET = 0.05  # except that sensitive layers may always have this share
_COST_PER_VALUE = 32  # to read or write one, in multiply-adds: thin layers wait for memory


def learned_convolutions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "Conv" and graphs.is_learned(node)]


def quantizable(graph: Graph) -> list[Node]:
    """Every learned convolution except the last layers and the channel gates.

    Rounding in a last layer would move scores and boxes directly. A channel gate, as in squeeze-and-excitation, reads
    one pooled value a channel: it costs nothing, and its error would scale a whole feature map.
    """
    last_ids = graphs.ids_of(graphs.last_layers(graph))
    return [node for node in learned_convolutions(graph) if id(node) not in last_ids and not _is_channel_gate(node)]


def _is_channel_gate(convolution: Node) -> bool:
    shape = convolution.inputs[0].shape
    if not shape:
        return False
    long_axes = [length for length in shape if length != 1]
    return len(long_axes) <= 1


def _stem(graph: Graph) -> list[Node]:
    return learned_convolutions(graph)[:_STEM_CONVOLUTIONS]


def between_stem_and_head(graph: Graph) -> list[Node]:
    """The convolutions that are safe to quantize when no sensitivity was measured.

    The stem is the first two. The head is whatever feeds only one of the last layers.
    """
    last_layers = graphs.last_layers(graph)
    last_layers_fed: Counter[int] = Counter()  # by node id
    for layer in last_layers:
        last_layers_fed.update(graphs.reach([layer], graphs.producers).keys())
    min_fed = min(2, len(last_layers))
    stem_ids = graphs.ids_of(_stem(graph))
    return [node for node in quantizable(graph) if id(node) not in stem_ids and last_layers_fed[id(node)] >= min_fed]


def attention_products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "MatMul" and len(computed_inputs(node)) == 2]


def in_attention(graph: Graph) -> list[Node]:
    """The convolutions that feed a product of two computed tensors, or read it, with no learned layer between."""

    def neighbours(node: Node) -> list[Node]:
        return graphs.producers(node) + graphs.consumers(node)

    nearby = graphs.reach(attention_products(graph), neighbours, through=lambda node: not graphs.is_learned(node))
    return [node for node in nearby.values() if node.op == "Conv"]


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
        # A class branch has its largest values at objects, which are rare. Only labels show whether they are clipped.
        quantizes_class_branches = labelled and style != "regions"
        if not quantizes_class_branches:
            nodes = _feeding_the_boxes(graph, nodes)

    if style == "regions":
        nodes = _in_int8_regions(graph, nodes, table.sensitivity)
    elif table.sensitivity:
        nodes = _without_sensitive_layers(graph, nodes, table.sensitivity, _ERROR_TO_TIME_LIMIT[style])
    return tuple(node.name for node in nodes)


def _feeding_the_boxes(graph: Graph, nodes: list[Node]) -> list[Node]:
    distances = graph.outputs[1]
    upstream = graphs.reach(distances.inputs, graphs.producers)
    return [node for node in nodes if id(node) in upstream]


def _in_int8_regions(graph: Graph, nodes: list[Node], sensitivity: dict[str, float]) -> list[Node]:
    always_float_ids = graphs.ids_of(_stem(graph) + in_attention(graph))
    errors = {node.name: sensitivity.get(node.name, 0) for node in nodes if id(node) not in always_float_ids}
    chosen = choose_regions(graph, errors)
    return [node for node in nodes if node.name in chosen]


def _without_sensitive_layers(
    graph: Graph, nodes: list[Node], sensitivity: dict[str, float], error_to_time_limit: float
) -> list[Node]:
    """Leave out the layers with the most error for their time, worst first, while a budget of multiply-adds lasts."""
    work = {node.name: multiply_adds(node) for node in nodes}
    time = {node.name: work[node.name] + _COST_PER_VALUE * values_moved(node) for node in nodes}
    total_error = sum(sensitivity[name] for name in time)
    max_error_per_time = error_to_time_limit * total_error / max(sum(time.values()), 1)

    graph_work = sum(map(multiply_adds, graph.nodes))
    spare_work = sum(work.values()) - _MIN_INT8_SHARE * graph_work
    float_budget = max(spare_work, _MIN_FLOAT_BUDGET * graph_work)
    float_layers = set()
    for name in sorted(time, key=lambda name: sensitivity[name] / time[name], reverse=True):
        is_sensitive = sensitivity[name] > max_error_per_time * time[name]
        if is_sensitive and work[name] <= float_budget:
            float_budget -= work[name]
            float_layers.add(name)
    return [node for node in nodes if node.name not in float_layers]


def layer_quantization(nodes: list[Node], table: CalibrationTable) -> dict[str, Int8Layer]:
    """By layer name: what `with_int8` needs from the table to quantize these convolutions."""
    return {
        node.name: Int8Layer(
            limit=table.ranges[node.inputs[0].name],
            unsigned_range=_unsigned_range(node.inputs[0].name, table),
            means=_input_means(node, table),
            tuned=_tuned_parameters(node, table),
        )
        for node in nodes
    }


def _unsigned_range(tensor_name: str, table: CalibrationTable) -> tuple[float, float]:
    limit = table.ranges[tensor_name]
    low = max(table.lows.get(tensor_name, -limit), -limit)
    is_mostly_positive = low > -limit / 2
    high = limit * _UNSIGNED_WIDENING if is_mostly_positive else limit
    peak = table.peaks.get(tensor_name, limit)
    return low, min(high, peak)


def _input_means(convolution: Node, table: CalibrationTable) -> np.ndarray | None:
    tensor = convolution.inputs[0]
    stored = table.means.get(tensor.name)
    if not stored:
        return None
    return _decode_array(stored, "<f4", count=tensor.shape[1])


def _tuned_parameters(convolution: Node, table: CalibrationTable) -> TunedParameters | None:
    stored = table.tuned.get(convolution.name)
    if not stored:
        return None
    weights = convolution.inputs[1].values
    return TunedParameters(
        weights=_decode_array(stored.weights, "<f2", count=weights.size),
        biases=_decode_array(stored.biases, "<f4", count=len(weights)),
    )


def _decode_array(stored: bytes, dtype: str, count: int) -> np.ndarray:
    if len(stored) != count * np.dtype(dtype).itemsize:
        raise InputError("The calibration table is damaged: an array does not fit its layer. Make the table again.")
    return np.frombuffer(stored, dtype)


def int8_share(graph: Graph, layers: Collection[str]) -> float:
    """These layers' share of all multiply-adds, attention's included."""
    return work_share(graph, [node for node in graph.nodes if node.name in layers])


def work_share(graph: Graph, nodes: list[Node]) -> float:
    """These nodes' share of the graph's multiply-adds."""
    total = sum(map(multiply_adds, graph.nodes))
    return sum(map(multiply_adds, nodes)) / max(total, 1)
