"""Choosing INT8 for a GPU, by whole regions.

Every layer is either INT8 or float. A float convolution costs the time that INT8 would have saved, an INT8 one costs
its error, and a tensor whose writer and readers differ costs a reformat. A minimum cut finds the cheapest choice.
Its source is INT8, its sink is float, and a layer's vertex is the id of its node.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor
from aeroedge.compiler.int8.borders import can_stay_in_int8, computed_inputs, is_fused_activation
from aeroedge.compiler.int8.min_cut import Edge, source_side

# Times are counted in FP16 multiply-adds. An Orin Nano does about 3 million in a microsecond, or moves about 60 kB.
_COST_PER_BYTE = 50
_COST_PER_LAUNCH = 15e6
_REFORMAT_BYTES_PER_VALUE = 1.5

_ERROR_BUDGET = 0.02  # for the sum of the INT8 layers' output errors. docs/int8.md says how it was set.
_MIN_SAVED_SHARE = 1 / 3  # of the time that could be saved: with less, INT8 gains nothing

# The price of error turns it into time. At 1, all layers' errors together cost all the time that INT8 could save.
_FIRST_PRICE = 0.01
_MIN_PRICE = 0.8  # to be rid of a tenth of the error is always worth 8% of the time that could be saved
_PRICE_GROWTH = 1.15

_INT8 = "INT8"
_FLOAT = "float"


def choose_regions(graph: Graph, error_by_layer: Mapping[str, float]) -> set[str]:
    """The names of the convolutions to run in INT8, out of those in `error_by_layer`.

    The price of error rises in steps to `_MIN_PRICE`, and then on until the chosen layers' errors fit the budget.
    """
    convolutions = {node.name: node for node in graph.nodes if node.name in error_by_layer}
    if not convolutions:
        return set()
    time_saved = {name: _time_saved(node) for name, node in convolutions.items()}
    total_saved = sum(time_saved.values())
    # A model so small that its layers take less than a launch would otherwise get no INT8 layer at all.
    launch_cost = min(_COST_PER_LAUNCH, total_saved / len(convolutions) / 2)
    fixed_edges = [*_fusion_edges(graph, convolutions), *_border_edges(graph, launch_cost)]
    fixed_edges += [Edge(_INT8, id(node), time_saved[name]) for name, node in convolutions.items()]

    def cheapest_choice(error_price: float) -> set[str]:
        error_edges = [
            Edge(id(node), _FLOAT, error_price * error_by_layer[name]) for name, node in convolutions.items()
        ]
        int8_side = source_side(fixed_edges + error_edges, source=_INT8, sink=_FLOAT)
        return {name for name, node in convolutions.items() if id(node) in int8_side}

    def is_over_budget(layers: set[str]) -> bool:
        return sum(error_by_layer[name] for name in layers) > _ERROR_BUDGET

    chosen = cheapest_choice(error_price=0)
    if not chosen:
        chosen = set(convolutions)
    total_error = sum(error_by_layer.values(), start=1e-9)  # never zero
    unit_price = total_saved / total_error
    error_price = _FIRST_PRICE * unit_price
    while error_price < _MIN_PRICE * unit_price or is_over_budget(chosen):
        fewer = cheapest_choice(error_price)
        if sum(time_saved[name] for name in fewer) < _MIN_SAVED_SHARE * total_saved:
            break  # the accuracy gate decides whether what is left will do
        chosen = fewer
        error_price *= _PRICE_GROWTH
    return chosen


def _fusion_edges(graph: Graph, convolutions: Collection[str]) -> Iterator[Edge]:
    """Edges that cannot be cut: an activation goes with its convolution, and a layer with no INT8 form is float."""
    for node in graph.nodes:
        if is_fused_activation(node):
            for producer in graphs.producers(node):
                yield Edge(id(node), id(producer), math.inf)
                yield Edge(id(producer), id(node), math.inf)
        elif node.name not in convolutions and not can_stay_in_int8(node):
            yield Edge(id(node), _FLOAT, math.inf)


def _border_edges(graph: Graph, launch_cost: float) -> Iterator[Edge]:
    """One edge a tensor has the cost of a reformat. It is cut if some of the tensor's layers are INT8, but not all."""
    tensors: dict[str, Tensor] = {}
    for node in graph.nodes:
        tensors |= {tensor.name: tensor for tensor in computed_inputs(node)}
    for name, tensor in tensors.items():
        any_is_int8 = (name, "any")
        all_are_int8 = (name, "all")
        reformat_bytes = math.prod(tensor.shape or ()) * _REFORMAT_BYTES_PER_VALUE
        yield Edge(any_is_int8, all_are_int8, launch_cost + reformat_bytes * _COST_PER_BYTE)

        layers: list[Hashable] = [id(node) for node in (*tensor.inputs, *tensor.outputs)]
        is_graph_input = not tensor.inputs
        if is_graph_input:
            layers.append(_FLOAT)
        for layer in layers:
            yield Edge(layer, any_is_int8, math.inf)
            yield Edge(all_are_int8, layer, math.inf)


def _time_saved(convolution: Node) -> float:
    """INT8 halves the multiply-adds' time, and spares a byte of each value that is read or written."""
    return graphs.multiply_adds(convolution) / 2 + values_moved(convolution) * _COST_PER_BYTE


def values_moved(convolution: Node) -> int:
    """How many activations it reads and writes."""
    return math.prod(convolution.inputs[0].shape) + math.prod(convolution.outputs[0].shape)
