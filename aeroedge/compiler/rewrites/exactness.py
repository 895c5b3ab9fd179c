"""Checking that two graphs give the same values on a probe."""

import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import ModelError

_CHOOSING_OPS = graphs.SELECTING | {"ArgMax", "Greater", "Less"}
_TOLERANCE = 2e-3  # of a tensor's largest value; folding batch norms changes the rounding


def are_close(found: np.ndarray, expected: np.ndarray, *, rtol: float = 1e-3, atol: float = 1e-3) -> bool:
    """Whether they have one shape and, but for rounding, the same values. NumPy's allclose alone would broadcast."""
    return found.shape == expected.shape and np.allclose(found, expected, rtol=rtol, atol=atol)


def check_exact(before: onnx.ModelProto, after: onnx.ModelProto, spec: InputSpec, step: str) -> None:
    """Refuse a pass that should have changed no value, and did. Tensors of the decoding are compared by name."""
    old_graph = graphs.to_graph(before)
    new_graph = graphs.to_graph(after)
    old_by_name = old_graph.tensors()
    new_tensors = [tensor for tensor in _comparable_tensors(new_graph) if tensor.name in old_by_name]
    if not new_tensors:  # no head at all, which the caller reports
        return
    old_tensors = [old_by_name[tensor.name] for tensor in new_tensors]
    for tensor in old_tensors:
        tensor.dtype = np.float32  # type inference may not have got this far before simplifying

    old_values = graphs.run_on_probe(old_graph, old_tensors, spec)
    new_values = graphs.run_on_probe(new_graph, new_tensors, spec)
    for tensor, found, expected in zip(new_tensors, new_values, old_values, strict=True):
        if found.size != expected.size or not np.isfinite(expected).all():
            continue
        largest_change = np.abs(found.ravel() - expected.ravel()).max(initial=0)
        largest_value = np.abs(expected).max(initial=0)
        error = largest_change / (largest_value + 1)
        if not error <= _TOLERANCE:  # written so that NaN fails too
            raise ModelError(
                f"{step} changed {tensor.name!r} by {error:.1%}, where it must change nothing. "
                "Try another version of onnxsim, and report the model to us."
            )


def _comparable_tensors(graph: Graph) -> list[Tensor]:
    """The decoding's float tensors, up to any choice among cells: a near tie would reorder what follows that."""
    tail = graphs.tail(graph)
    choosing = graphs.with_op(tail, *_CHOOSING_OPS)
    unstable_ids = graphs.ids_of(choosing) | graphs.reach(choosing, graphs.consumers).keys()
    tensors = []
    for node in tail:
        if id(node) in unstable_ids:
            continue
        for tensor in node.outputs:
            is_used = bool(tensor.outputs) or tensor in graph.outputs
            if is_used and graphs.is_float32(tensor):
                tensors.append(tensor)
    return tensors
