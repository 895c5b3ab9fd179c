"""Making a graph take several images at once, such as the tiles of one frame."""

import msgspec
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.rewrites.exactness import are_close
from aeroedge.core.contract import Contract
from aeroedge.core.errors import ModelError, first_line
from aeroedge.core.option_names import option
from aeroedge.runtime.backends.onnxruntime import cpu_network

_TOLERANCE = 2e-3  # a batch may run on other kernels, which round differently


def to_batch(model: onnx.ModelProto, contract: Contract, batch: int) -> tuple[onnx.ModelProto, Contract]:
    """The result is checked against the model for one image.

    A static graph depends on its batch only through the target shapes of Reshape and Resize nodes. There, the batch is
    the first side, or a factor of it.
    """
    graph = graphs.to_graph(model)
    batched_contract = msgspec.structs.replace(contract, batch=batch)
    for node in graph.nodes:
        position = graphs.target_shape_position(node.op, [tensor.name for tensor in node.inputs])
        if position is not None:
            output = node.outputs[0]
            target = graphs.ints(*output.shape)
            target[0] *= batch
            node.inputs[position] = gs.Constant(f"{output.name}/batch", target)
    for name, tensor in graph.tensors().items():
        if not graphs.is_constant(tensor):
            tensor.shape = batched_contract.shapes.get(name)  # None for inner tensors, to be inferred again
    batched = graphs.to_model(graph)

    problem = _batching_problem(model, batched, batched_contract)
    if problem:
        # A manifest may record the first line, so the option is named on the second.
        raise ModelError(f"The model cannot take a batch of {batch}: {problem}.\nBuild it with {option('batch', 1)}.")
    return batched, batched_contract


def _batching_problem(single: onnx.ModelProto, batched: onnx.ModelProto, contract: Contract) -> str | None:
    """Run a batch of one probe and copies of another. Each must give what it gives alone."""
    probes = graphs.probe_inputs(contract.input)
    first_probe = next(probes)
    other_probe = next(probes)

    def as_batch(first: np.ndarray, other: np.ndarray) -> np.ndarray:
        copies = np.repeat(other, contract.batch - 1, axis=0)
        return np.concatenate([first, copies])

    run_single = cpu_network(single.SerializeToString())
    first_outputs = run_single(first_probe)
    other_outputs = run_single(other_probe)
    try:
        run_batched = cpu_network(batched.SerializeToString())
        batch_outputs = run_batched(as_batch(first_probe, other_probe))
    except Exception as error:  # ONNX Runtime's error types share no base
        return first_line(error)
    for found, first, other in zip(batch_outputs, first_outputs, other_outputs, strict=True):
        if not are_close(found, as_batch(first, other), rtol=_TOLERANCE, atol=_TOLERANCE):
            return "its images would affect each other"
    return None
