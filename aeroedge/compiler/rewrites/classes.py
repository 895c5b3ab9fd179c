"""Dropping the classes that a user has no use for."""

from collections.abc import Sequence

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor, add_node, ints
from aeroedge.compiler.importing.options import copy_metadata, write_metadata
from aeroedge.compiler.rewrites.exactness import are_close
from aeroedge.core.contract import LOGITS, Contract
from aeroedge.core.errors import InputError
from aeroedge.core.option_names import option
from aeroedge.data.dataset import distinct_names, ids_by_name

_PREFIX = "aeroedge/kept/"


def keep_classes(model: onnx.ModelProto, contract: Contract, names: Sequence[str]) -> tuple[onnx.ModelProto, Contract]:
    """The kept classes are numbered in the order given.

    Where it can be done, the last layers compute only those classes. Otherwise they are picked from all the logits.
    """
    all_names = contract.head.class_names
    kept_ids = _class_ids(names, all_names)
    graph = graphs.to_graph(model)
    all_logits = graph.outputs[0]
    prefix = f"{_PREFIX}{len(graph.nodes)}/"

    logits = add_node(graph, "Gather", [all_logits, kept_ids], prefix + "picked", axis=1)
    narrowed = _logits_of_narrowed_layers(graph, len(all_names), kept_ids, prefix)
    if narrowed is not None:
        expected, found = graphs.run_on_probe(graph, [logits, narrowed], contract.input)
        if are_close(found, expected):
            logits = narrowed

    kept_names = tuple(all_names[class_id] for class_id in kept_ids)
    contract = Contract(contract.input, msgspec.structs.replace(contract.head, class_names=kept_names))
    all_logits.name = prefix + "all"
    logits.name = LOGITS
    logits.shape = contract.shapes[LOGITS]
    graph.outputs[0] = logits
    pruned = graphs.to_model(graph)
    copy_metadata(model, pruned)
    write_metadata(pruned, contract)
    return pruned, contract


def _class_ids(names: Sequence[str], all_names: tuple[str, ...]) -> np.ndarray:
    names = distinct_names(names)
    advice = f"Choose among: {', '.join(all_names)}."
    if not names:
        raise InputError(f"{option('classes')} names nothing. {advice}")
    class_ids = ids_by_name(names, all_names).astype(np.int64)
    for name, class_id in zip(names, class_ids, strict=True):
        if class_id < 0:
            raise InputError(f"{option('classes')} names {name!r}, which the model lacks. {advice}")
    return class_ids


def _logits_of_narrowed_layers(graph: Graph, class_count: int, kept_ids: np.ndarray, prefix: str) -> Tensor | None:
    """(1, kept classes, cells), from copies of the class layers with only the kept rows.

    None unless each layer that feeds the logits has one row for each class. The head may do more than join those
    layers' maps, so the caller must check the result.
    """
    feeding_logits = graphs.reach(graph.outputs[0].inputs, graphs.producers)
    class_layers = [layer for layer in graphs.last_layers(graph) if id(layer) in feeding_logits]
    for layer in class_layers:
        if not graphs.is_ungrouped_convolution(layer) or layer.inputs[1].shape[0] != class_count:
            return None
    finest_first = sorted(class_layers, key=lambda layer: layer.outputs[0].shape[-1], reverse=True)

    tables = []
    for level, layer in enumerate(finest_first):
        name = f"{prefix}{level}"
        weights_and_bias = [
            gs.Constant(f"{name}/{position}", constant.values[kept_ids])
            for position, constant in enumerate(layer.inputs[1:])
        ]
        narrowed = add_node(graph, "Conv", [layer.inputs[0], *weights_and_bias], name, **layer.attrs)
        tables.append(add_node(graph, "Reshape", [narrowed, ints(1, len(kept_ids), -1)], f"{name}/flat"))
    return add_node(graph, "Concat", tables, prefix + "logits", axis=2)
