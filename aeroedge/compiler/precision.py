"""Making each candidate's graph: the rewrites, and every layer's precision."""

from dataclasses import dataclass, field
from functools import cached_property

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.candidates import Candidate
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.activations import measure_peaks
from aeroedge.compiler.int8.layers import choose_layers, int8_share, learned_convolutions
from aeroedge.compiler.int8.qdq import Int8Layer, with_int8
from aeroedge.compiler.int8.table import CalibrationTable
from aeroedge.compiler.rewrites import sparse_head
from aeroedge.compiler.rewrites.batch import to_batch
from aeroedge.compiler.rewrites.exactness import check_exact
from aeroedge.compiler.rewrites.fp16 import layers_out_of_range, to_float16
from aeroedge.compiler.rewrites.splits import without_splits
from aeroedge.core.contract import Contract
from aeroedge.core.errors import ModelError
from aeroedge.core.manifest import Precision

_WITH_FP16 = ("fp16", "int8")


@dataclass(frozen=True)
class PrecisionPlan:
    precision: Precision
    model: onnx.ModelProto  # with its Q/DQ nodes, but all floats still FP32
    contract: Contract
    convolutions: int
    int8_layers: tuple[str, ...]
    int8_share: float
    out_of_range: tuple[str, ...]
    keep_fp32: frozenset[str]  # those out of range, and the decoding: FP16 is too coarse for pixels

    def typed_model(self) -> onnx.ModelProto:
        """The graph with FP16 written into it, as strong typing needs."""
        return to_float16(self.model, self.keep_fp32) if self.precision in _WITH_FP16 else self.model


@dataclass(frozen=True)
class Planner:
    """It works out once what several candidates need."""

    source: Source
    table: CalibrationTable | None
    busiest_cells: tuple[int, ...]
    batch: int
    labelled: bool  # whether the gate will have labels
    _rewrites: dict[tuple[str, ...], tuple[onnx.ModelProto, Contract]] = field(default_factory=dict)

    def plan(self, candidate: Candidate) -> PrecisionPlan:
        out_of_range = self._out_of_range if candidate.precision in _WITH_FP16 else ()
        model, contract = self._rewritten(out_of_range)
        graph = graphs.to_graph(model)
        keep_fp32 = {*out_of_range, *(node.name for node in graphs.tail(graph))}
        layers = self.int8_layers(graph, candidate.aggressive) if candidate.precision == "int8" else {}
        convolutions = len(learned_convolutions(graph))
        if candidate.sparse:
            model, contract = sparse_head.to_sparse(model, contract, self._kept_cells)
            graph = graphs.to_graph(model)
            in_fp32 = (sparse_head.DECODING, sparse_head.PATCHES) if out_of_range else sparse_head.DECODING
            keep_fp32.update(node.name for node in graph.nodes if node.name.startswith(in_fp32))
        return PrecisionPlan(
            candidate.precision,
            graphs.to_model(with_int8(graph, layers, unsigned=candidate.backend == "openvino")),
            contract,
            convolutions,
            tuple(layers),
            round(int8_share(graph, layers), 4) if layers else 0,
            out_of_range,
            frozenset(keep_fp32),
        )

    def int8_layers(self, graph: graphs.Graph, aggressive: bool = False) -> dict[str, Int8Layer]:
        if self.table and (
            layers := choose_layers(
                graph, self.table, self._out_of_range, labelled=self.labelled, aggressive=aggressive
            )
        ):
            return layers
        raise ModelError("The model has no convolution that is safe to quantize. Use --precision fp16.")

    def _rewritten(self, unchanged: tuple[str, ...]) -> tuple[onnx.ModelProto, Contract]:
        if unchanged not in self._rewrites:
            model, contract = without_splits(self.source.model, unchanged), self.source.contract
            if len(model.graph.node) != len(self.source.model.graph.node):
                check_exact(self.source.model, model, contract.input, "Removing splits")
            self._rewrites[unchanged] = to_batch(model, contract, self.batch) if self.batch > 1 else (model, contract)
        return self._rewrites[unchanged]

    @cached_property
    def _kept_cells(self) -> tuple[int, ...]:
        return sparse_head.cells_to_keep(self.source.model, self.source.contract, self.busiest_cells)

    @cached_property
    def _out_of_range(self) -> tuple[str, ...]:
        graph, seen = graphs.to_graph(self.source.model), self.table.peaks if self.table else {}
        probed = measure_peaks(graph, graphs.probe_inputs(self.source.contract.input))
        layers = layers_out_of_range(graph, {name: max(peak, seen.get(name, 0)) for name, peak in probed.items()})
        decoding = {node.name for node in graphs.tail(graph)}
        return tuple(name for name in layers if name not in decoding)
