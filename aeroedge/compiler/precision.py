"""Deciding each layer's precision, and making the graph that says so."""

from dataclasses import dataclass, replace

import onnx

from aeroedge.compiler import graphs, sparse
from aeroedge.compiler.calibration import measure_peaks
from aeroedge.compiler.half import layers_out_of_range, to_float16
from aeroedge.compiler.quantize import int8_convolutions, to_int8
from aeroedge.compiler.source import Source
from aeroedge.compiler.table import CalibrationTable
from aeroedge.core.contract import Contract
from aeroedge.core.errors import ModelError
from aeroedge.core.manifest import Precision


@dataclass(frozen=True)
class PrecisionPlan:
    precision: Precision
    model: onnx.ModelProto  # with its Q/DQ nodes, but all floats still FP32
    contract: Contract
    convolutions: int
    int8_layers: tuple[str, ...] = ()
    out_of_range: tuple[str, ...] = ()
    keep_fp32: frozenset[str] = frozenset()  # those out of range, and the decoding: FP16 is too coarse for pixels

    def with_sparse_head(self, kept: tuple[int, ...]) -> "PrecisionPlan":
        model, contract = sparse.to_sparse(self.model, self.contract, kept)
        in_fp32 = (sparse.DECODING, sparse.PATCHES) if self.out_of_range else sparse.DECODING
        keep_fp32 = self.keep_fp32.union(node.name for node in model.graph.node if node.name.startswith(in_fp32))
        return replace(self, model=model, contract=contract, keep_fp32=keep_fp32)

    def typed_model(self) -> onnx.ModelProto:
        """The graph with FP16 written into it, as strong typing needs."""
        return self.model if self.precision == "fp32" else to_float16(self.model, self.keep_fp32)


def plan_precision(source: Source, precision: Precision, table: CalibrationTable | None) -> PrecisionPlan:
    graph = graphs.to_graph(source.model)
    convolutions = sum(node.op == "Conv" and graphs.is_learned(node) for node in graph.nodes)
    if precision == "fp32":
        return PrecisionPlan(precision, source.model, source.contract, convolutions)
    seen = table.peaks if table else {}
    probed = measure_peaks(graph, graphs.probe_inputs(source.contract.input))
    out_of_range = layers_out_of_range(graph, {name: max(peak, seen.get(name, 0)) for name, peak in probed.items()})
    decoding = frozenset(node.name for node in graphs.tail(graph))
    out_of_range = [name for name in out_of_range if name not in decoding]
    keep_fp32 = decoding.union(out_of_range)
    model, layers = source.model, []
    if precision == "int8" and table:
        layers = [node.name for node in int8_convolutions(graph) if node.name not in keep_fp32]
        if not layers:
            raise ModelError(
                "The model has no convolution between its stem and its head to quantize. Use --precision fp16."
            )
        model = to_int8(model, table.ranges, layers)
    return PrecisionPlan(precision, model, source.contract, convolutions, tuple(layers), tuple(out_of_range), keep_fp32)
