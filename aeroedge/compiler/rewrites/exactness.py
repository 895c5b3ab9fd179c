"""Holding a pass that should change nothing against the graph before it."""

import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import ModelError

_SELECTING = graphs.SELECTING | {"ArgMax", "Greater", "Less"}
_TOLERANCE = 2e-3  # of a tensor's largest value; folding batch norms changes the rounding


def check_exact(before: onnx.ModelProto, after: onnx.ModelProto, spec: InputSpec, step: str) -> None:
    """Compare the head's tensors on a probe, up to any choice among cells: a near tie would reorder what follows."""
    old, new = graphs.to_graph(before), graphs.to_graph(after)
    head = graphs.tail(new)
    selecting = [node for node in head if node.op in _SELECTING]
    unstable = graphs.reach(selecting, graphs.consumers).keys() | set(map(id, selecting))
    by_name = old.tensors()
    tensors = [t for node in head if id(node) not in unstable for t in node.outputs if t.outputs or t in new.outputs]
    tensors = [tensor for tensor in tensors if graphs.is_float32(tensor) and tensor.name in by_name]
    if not tensors:  # no head at all, which the caller reports
        return
    for tensor in tensors:
        by_name[tensor.name].dtype = np.float32  # inference may not have got this far before simplifying
    probe = next(graphs.probe_inputs(spec))
    expected = graphs.runner(old, [by_name[tensor.name] for tensor in tensors])(probe)
    for tensor, found, wanted in zip(tensors, graphs.runner(new, tensors)(probe), expected, strict=True):
        if found.size == wanted.size and np.isfinite(wanted).all():
            error = np.abs(found.ravel() - wanted.ravel()).max(initial=0) / (np.abs(wanted).max(initial=0) + 1)
            if not error <= _TOLERANCE:
                raise ModelError(
                    f"{step} changed {tensor.name!r} by {error:.1%}, where it must change nothing. "
                    "Try another version of onnxsim, and report the model to us."
                )
