"""Choosing INT8 for a GPU, by whole regions.

Every layer is either INT8 or float. A float convolution costs the time that INT8 would have saved, an INT8 one costs
its error, and a tensor whose writer and readers differ costs a reformat. A minimum cut finds the cheapest choice.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from math import prod

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node
from aeroedge.compiler.int8.borders import can_follow_into_int8, computed_inputs, is_fused_activation
from aeroedge.compiler.int8.min_cut import Edge, source_side

# Times are counted in FP16 multiply-adds. An Orin Nano does about 3 million in a microsecond, or moves about 60 kB.
_COST_OF_A_BYTE = 50
_COST_OF_A_LAUNCH = 15e6
_BYTES_OF_A_REFORMAT = 1.5  # for each value
_ERROR_BUDGET = 0.02  # of the layers' summed output errors. docs/int8.md says how it was set.
_LEAST_PRICE = 0.8  # to be rid of a tenth of the error is always worth 8% of the time that could be saved
_LEAST_SHARE = 1 / 3  # of the time that could be saved: with less, INT8 gains nothing
_INT8, _FLOAT = "INT8", "float"


def choose_regions(graph: Graph, error_by_layer: Mapping[str, float]) -> set[str]:
    """The names of the convolutions to run in INT8, out of those in `error_by_layer`.

    The price of error is raised to its least, and on until the chosen layers' errors fit the budget.
    """
    time_saved = {node.name: _time_saved(node) for node in graph.nodes if node.name in error_by_layer}
    if not time_saved:
        return set()
    all_saved = sum(time_saved.values())
    # A model so small that its layers take less than a launch would otherwise get no INT8 layer at all.
    launch_cost = min(_COST_OF_A_LAUNCH, all_saved / len(time_saved) / 2)
    structure = [*_fusion_edges(graph, time_saved), *_border_edges(graph, launch_cost)]
    nodes = {node.name: id(node) for node in graph.nodes if node.name in time_saved}

    def cheapest(error_price: float) -> set[str]:
        gains = [(_INT8, nodes[name], saved) for name, saved in time_saved.items()]
        losses = [(nodes[name], _FLOAT, error_price * error_by_layer[name]) for name in nodes]
        in_int8 = source_side([*structure, *gains, *losses], _INT8, _FLOAT)
        return {name for name, vertex in nodes.items() if vertex in in_int8}

    chosen = cheapest(error_price=0) or set(nodes)
    even_price = all_saved / sum(error_by_layer.values(), start=1e-9)  # all the error costs all that is saved
    error_price = 0.01 * even_price
    while error_price < _LEAST_PRICE * even_price or sum(error_by_layer[name] for name in chosen) > _ERROR_BUDGET:
        fewer = cheapest(error_price)
        if sum(time_saved[name] for name in fewer) < _LEAST_SHARE * all_saved:
            break  # the gate decides whether what is left will do
        chosen = fewer
        error_price *= 1.15
    return chosen


def _fusion_edges(graph: Graph, convolutions: Collection[str]) -> Iterator[Edge]:
    """An activation goes with its convolution. A layer that has no INT8 form is float."""
    for node in graph.nodes:
        if is_fused_activation(node):
            for producer in graphs.producers(node):
                yield id(node), id(producer), math.inf
                yield id(producer), id(node), math.inf
        elif node.name not in convolutions and not can_follow_into_int8(node):
            yield id(node), _FLOAT, math.inf


def _border_edges(graph: Graph, launch_cost: float) -> Iterator[Edge]:
    """Each tensor has one edge with a price, which is cut if any of its layers is INT8 and any is float."""
    tensors = {tensor.name: tensor for node in graph.nodes for tensor in computed_inputs(node)}
    for name, tensor in tensors.items():
        any_int8, all_int8 = (name, "any"), (name, "all")
        yield any_int8, all_int8, launch_cost + prod(tensor.shape or ()) * _BYTES_OF_A_REFORMAT * _COST_OF_A_BYTE
        layers: list[Hashable] = [id(node) for node in (*tensor.inputs, *tensor.outputs)]
        if not tensor.inputs:  # the graph's input
            layers.append(_FLOAT)
        for layer in layers:
            yield layer, any_int8, math.inf
            yield all_int8, layer, math.inf


def _time_saved(convolution: Node) -> float:
    """INT8 halves the multiply-adds' time, and spares a byte of each value that is read or written."""
    values = prod(convolution.inputs[0].shape) + prod(convolution.outputs[0].shape)
    return graphs.multiply_adds(convolution) / 2 + values * _COST_OF_A_BYTE
