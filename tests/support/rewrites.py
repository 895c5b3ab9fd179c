"""Holding a sparse head against its dense one."""

import numpy as np

from aeroedge.compiler.graphs import probe_inputs
from aeroedge.compiler.rewrites.sparse_head import to_sparse
from aeroedge.core.contract import boxes_xyxy
from aeroedge.runtime.backends.onnxruntime import cpu_network


def assert_sparse_is_dense(source, kept):
    """Keep most cells of each level, so that corners and edges are among them."""
    images, dense = next(probe_inputs(source.contract.input)), source.contract
    model, contract = to_sparse(source.model, dense, kept)
    (logits, distances), (dense_logits, dense_distances) = (
        cpu_network(one.SerializeToString())(images) for one in (model, source.model)
    )
    best, chosen, left_out = dense_logits[0].max(axis=0), [], []
    for stride, count in zip(dense.head.strides, kept, strict=True):
        cells = np.flatnonzero(dense.cells()[2] == stride)
        ranked = cells[np.argsort(-best[cells], kind="stable")]
        chosen += list(ranked[:count] if count < len(cells) else cells)
        left_out += list(ranked[count:])
    assert (dense.cells()[:2, chosen] == 0.5).any(axis=1).all(), "no cell on a border was tried"
    np.testing.assert_allclose(logits[0, :, :-1], dense_logits[0][:, chosen], atol=1e-4)
    np.testing.assert_allclose(logits[0, :, -1], best[left_out].max(), atol=1e-4)
    expected = boxes_xyxy(dense_distances[0], dense.cells())[:, chosen]
    np.testing.assert_allclose(boxes_xyxy(distances[0], contract.cells())[:, :-1], expected, atol=2e-3)
