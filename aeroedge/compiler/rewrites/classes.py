"""Dropping the classes that a user has no use for."""

from collections.abc import Sequence

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor, add_node
from aeroedge.compiler.importing.options import metadata_of, write_metadata
from aeroedge.core.contract import LOGITS, Contract
from aeroedge.core.errors import InputError
from aeroedge.data.dataset import distinct_names, ids_by_name

_OURS = "aeroedge/kept/"


def keep_classes(model: onnx.ModelProto, contract: Contract, names: Sequence[str]) -> tuple[onnx.ModelProto, Contract]:
    """They are numbered in the order given. The last layers lose the other rows, where those can be found."""
    names, known = distinct_names(names), contract.head.class_names
    kept = ids_by_name(names, known).astype(np.int64)
    if not names or kept.min() < 0:
        asked = f"{names[kept.argmin()]!r}, which the model lacks" if names else "nothing"
        raise InputError(f"--classes names {asked}. Choose among: {', '.join(known)}.")
    graph = graphs.to_graph(model)
    all_logits, prefix = graph.outputs[0], f"{_OURS}{len(graph.nodes)}/"
    logits = add_node(graph, "Gather", [all_logits, kept], prefix + "picked", axis=1)
    if (narrowed := _from_narrowed_layers(graph, contract, kept, prefix)) is not None:
        expected, found = graphs.runner(graph, [logits, narrowed])(next(graphs.probe_inputs(contract.input)))
        if expected.shape == found.shape and np.allclose(found, expected, 1e-3, 1e-3):
            logits = narrowed
    contract = Contract(
        contract.input, msgspec.structs.replace(contract.head, class_names=tuple(known[i] for i in kept.tolist()))
    )
    all_logits.name = prefix + "all"
    graph.outputs[0], logits.name, logits.shape = logits, LOGITS, contract.shapes[LOGITS]
    pruned = graphs.to_model(graph)
    onnx.helper.set_model_props(pruned, metadata_of(model))
    write_metadata(pruned, contract)
    return pruned, contract


def _from_narrowed_layers(graph: Graph, contract: Contract, kept: np.ndarray, prefix: str) -> Tensor | None:
    feeding = graphs.reach(graph.outputs[0].inputs, graphs.producers)
    last = [layer for layer in graphs.last_layers(graph) if id(layer) in feeding]
    class_count = len(contract.head.class_names)
    if not all(x.op == "Conv" and x.attrs.get("group", 1) == 1 and x.inputs[1].shape[0] == class_count for x in last):
        return None
    levels = []
    for level, layer in enumerate(sorted(last, key=lambda layer: -layer.outputs[0].shape[-1])):
        name = f"{prefix}{level}"
        rows = [gs.Constant(f"{name}/{index}", x.values[kept]) for index, x in enumerate(layer.inputs[1:])]
        narrow = add_node(graph, "Conv", [layer.inputs[0], *rows], name, **layer.attrs)
        levels.append(add_node(graph, "Reshape", [narrow, np.array([1, len(kept), -1], np.int64)], f"{name}/flat"))
    return add_node(graph, "Concat", levels, prefix + "logits", axis=2)
