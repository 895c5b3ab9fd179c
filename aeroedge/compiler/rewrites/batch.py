"""Making a graph take several images at once, such as the tiles of one frame."""

import itertools

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.core.contract import Contract
from aeroedge.core.errors import ModelError, first_line
from aeroedge.runtime.backends.onnxruntime import cpu_network


def to_batch(model: onnx.ModelProto, contract: Contract, batch: int) -> tuple[onnx.ModelProto, Contract]:
    """A batch of one lives on only in targets, as their first axis or a factor of it. The result is checked."""
    graph, batched = graphs.to_graph(model), msgspec.structs.replace(contract, batch=batch)
    for node in graph.nodes:
        position = graphs.TARGET_INPUT.get(node.op, len(node.inputs))
        if position < len(node.inputs) and node.inputs[position].name:
            first, *rest = node.outputs[0].shape
            node.inputs[position] = gs.Constant(f"{node.outputs[0].name}/batch", np.array([first * batch, *rest]))
    for name, tensor in graph.tensors().items():
        if not graphs.is_constant(tensor):
            tensor.shape = batched.shapes.get(name)
    result = graphs.to_model(graph)
    if problem := _difference(model, result, batched):
        raise ModelError(f"The model cannot take a batch of {batch}: {problem}. Build it with --batch 1.")
    return result, batched


def _difference(single: onnx.ModelProto, batched: onnx.ModelProto, contract: Contract) -> str | None:
    probes = list(itertools.islice(graphs.probe_inputs(contract.input), 2))
    expected, order = list(map(cpu_network(single.SerializeToString()), probes)), np.arange(contract.batch).clip(max=1)
    try:
        found = cpu_network(batched.SerializeToString())(np.concatenate(probes)[order])
    except Exception as error:  # ONNX Runtime's error types share no base
        return first_line(error)
    wanted = (np.concatenate(outputs)[order] for outputs in zip(*expected, strict=True))
    is_same = all(a.shape == b.shape and np.allclose(a, b, 2e-3, 2e-3) for a, b in zip(found, wanted, strict=True))
    return None if is_same else "its images would affect each other"
