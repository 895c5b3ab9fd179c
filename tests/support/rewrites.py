"""Holding a sparse head against its dense one."""

import numpy as np

from aeroedge.compiler.gate.outputs import run_by_cell
from aeroedge.compiler.graphs import probe_inputs
from aeroedge.compiler.rewrites.raw_head import with_raw_head
from aeroedge.compiler.rewrites.sparse_head import to_sparse
from aeroedge.runtime.backends.onnxruntime import cpu_network


def assert_sparse_is_dense(source, kept):
    """Keep most cells of each level, so that corners and edges are among them."""
    images = next(probe_inputs(source.contract.input))
    sparse, dense = (
        run_by_cell(cpu_network(model.SerializeToString()), contract, [images])[0]
        for model, contract in (
            to_sparse(*with_raw_head(source.model, source.contract), kept),
            (source.model, source.contract),
        )
    )
    places = source.contract.cells()[:, sparse.cells]
    assert [(places[2] == stride).sum() for stride in source.contract.head.strides] == list(kept)
    assert len(set(sparse.cells)) == sum(kept)
    assert (places[:2] == 0.5).any(axis=1).all(), "no cell on a border was tried"
    np.testing.assert_allclose(sparse.logits, dense.logits[:, sparse.cells], atol=1e-4)
    np.testing.assert_allclose(sparse.distances, dense.distances[:, sparse.cells], atol=5e-4)
    np.testing.assert_allclose(sparse.best_left_out, np.delete(dense.logits, sparse.cells, axis=1).max(), atol=1e-4)
