"""Making each graph that a target could run: the rewrites, and every layer's precision."""

import hashlib
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import msgspec
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.heads.objectness import has_objectness
from aeroedge.compiler.importing.options import metadata_of
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.activations import measure_peaks
from aeroedge.compiler.int8.borders import find_borders
from aeroedge.compiler.int8.layers import choose_layers, describe, int8_share, learned_convolutions
from aeroedge.compiler.int8.qdq import with_int8
from aeroedge.compiler.int8.table import CalibrationTable
from aeroedge.compiler.rewrites import sparse_head
from aeroedge.compiler.rewrites.batch import to_batch
from aeroedge.compiler.rewrites.exactness import check_exact
from aeroedge.compiler.rewrites.fp16 import layers_out_of_range, layers_that_may_overflow, to_float16
from aeroedge.compiler.rewrites.raw_head import with_raw_head
from aeroedge.compiler.rewrites.splits import without_splits
from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.errors import ModelError
from aeroedge.core.manifest import PREPARED
from aeroedge.core.prepared import GraphKind, Precision, PreparedGraph

_LARGEST_WHOLE_FP16 = 2048  # past it, FP16 skips some whole numbers
Rewritten = tuple[onnx.ModelProto, Contract]


class MadeGraph(NamedTuple):
    model: onnx.ModelProto
    record: PreparedGraph  # with no check or gate yet


class GraphMaker:
    """For one size and choice of classes. It works out once what several graphs need."""

    def __init__(self, source: Source, table: CalibrationTable | None, busiest_cells: tuple[int, ...]) -> None:
        self._source, self._table, self._busiest_cells = source, table, busiest_cells
        # Both by the layers that had to stay as they are.
        self._without_splits: dict[tuple[str, ...], onnx.ModelProto] = {}
        self._raw_heads: dict[tuple[str, ...], Rewritten | None] = {}

    def int8_layers(self, kind: GraphKind, labelled: bool) -> tuple[str, ...]:
        if not kind.int8_style:
            return ()
        assert self._table
        model, contract = self._dense(kind)
        graph = graphs.to_graph(model)
        layers = choose_layers(graph, self._table, self._out_of_range, kind.int8_style, labelled)
        if kind.sparse and kind.int8_style == "regions":  # patches are small, and each of their masks is two borders
            on_patches = sparse_head.layers_on_patches(graph, contract, self._kept_cells(model, contract))
            layers = tuple(name for name in layers if name not in on_patches)
        if layers:
            return layers
        raise ModelError("The model has no convolution that is safe to quantize. Use --precision fp16.")

    def make(self, kind: GraphKind, int8_layers: Collection[str]) -> MadeGraph:
        if kind.precision == "bf16" and (kind.sparse or not self._source.contract.head.has_levels):
            raise ModelError(
                "bf16 is too coarse for a head that gives positions. Use --precision fp32, or --head dense."
            )
        model, contract = self._dense(kind)
        graph = graphs.to_graph(model)
        convolutions = learned_convolutions(graph)
        chosen = [node for node in convolutions if node.name in int8_layers]
        layers = describe(chosen, self._table) if self._table else {}
        half_ends, keep_fp32 = self._fp16_choices(graph, contract) if kind.has_fp16 else ((), set())

        if kind.batch > 1:
            model, contract = to_batch(model, contract, kind.batch)
        if kind.sparse:
            model, contract = sparse_head.to_sparse(model, contract, self._kept_cells(model, contract))
        graph = graphs.to_graph(model)
        if kind.sparse and (keep_fp32 or DISTANCES not in half_ends):  # values past FP16's range may pass through it
            keep_fp32 |= {node.name for node in graph.nodes if node.name.startswith(sparse_head.PREFIX)}
        model = graphs.to_model(with_int8(graph, layers, unsigned=kind.int8_style != "regions"))
        borders = find_borders(graphs.to_graph(model)) if kind.int8_style == "regions" else ()
        if kind.has_fp16:
            model = to_float16(model, keep_fp32, half_ends)
            contract = msgspec.structs.replace(contract, float16=half_ends)
        onnx.helper.set_model_props(model, metadata_of(self._source.model))
        onnx.checker.check_model(model, full_check=True)

        record = PreparedGraph(
            file=graph_file_name(model.SerializeToString(), contract, kind.precision),
            contract=contract,
            precision=kind.precision,
            convolutions=len(convolutions),
            fp32_for_range=self._out_of_range if kind.has_fp16 or kind.int8_style else (),
            int8_style=kind.int8_style,
            int8_layers=tuple(layers),
            int8_share=round(int8_share(graph, layers), 4) if layers else 0.0,
            borders=borders,
        )
        return MadeGraph(model, record)

    def _dense(self, kind: GraphKind) -> Rewritten:
        """In FP32, for one image. A CPU's dense graphs keep their own decoding, as does FP32, the last resort."""
        unchanged = self._out_of_range if kind.has_fp16 or kind.int8_style else ()
        if unchanged not in self._without_splits:
            model = self._without_splits[unchanged] = without_splits(self._source.model, unchanged)
            if len(model.graph.node) != len(self._source.model.graph.node):
                check_exact(self._source.model, model, self._source.contract.input, "Removing splits")
        decoded = self._without_splits[unchanged], self._source.contract
        if not (kind.has_fp16 or kind.sparse):
            return decoded
        if unchanged not in self._raw_heads:
            self._raw_heads[unchanged] = with_raw_head(*decoded)
        raw = self._raw_heads[unchanged]
        if kind.sparse and not raw and not has_objectness(graphs.to_graph(decoded[0])):
            raise ModelError("The head makes its distances in a way of its own. Use --head dense.")
        return raw or decoded

    def _kept_cells(self, model: onnx.ModelProto, contract: Contract) -> tuple[int, ...]:
        return sparse_head.cells_to_keep(model, contract, self._busiest_cells)

    def _fp16_choices(self, graph: graphs.Graph, contract: Contract) -> tuple[tuple[str, ...], set[str]]:
        """The input and outputs that are FP16, and the layers that are not. Decoding stays FP32: it may give pixels."""
        keep_fp32, half_ends = {*self._out_of_range, *layers_that_may_overflow(graph)}, []
        if keep_fp32.isdisjoint(node.name for node in graph.inputs[0].outputs):
            half_ends.append(IMAGES)
        head = contract.head
        largest_cell = _LARGEST_WHOLE_FP16 if head.centre == 0.5 else _LARGEST_WHOLE_FP16 // 2  # else listed by halves
        cells_fit = head.has_levels and max(contract.input.size_hw) // min(head.strides) <= largest_cell
        values_fit = keep_fp32.isdisjoint(node.name for node in graphs.last_layers(graph))
        for name, output in zip((LOGITS, DISTANCES), graph.outputs, strict=True):
            decoding = graphs.decoding_of(graph, output)
            if cells_fit and values_fit and all(node.op in graphs.REARRANGING for node in decoding):
                half_ends.append(name)
            else:
                keep_fp32.update(node.name for node in decoding)
        return tuple(half_ends), keep_fp32

    @cached_property
    def _out_of_range(self) -> tuple[str, ...]:
        graph, seen = graphs.to_graph(self._source.model), self._table.peaks if self._table else {}
        probed = measure_peaks(graph, graphs.probe_inputs(self._source.contract.input))
        layers = layers_out_of_range(graph, {name: max(peak, seen.get(name, 0)) for name, peak in probed.items()})
        decoding = {node.name for node in graphs.tail(graph)}
        return tuple(name for name in layers if name not in decoding)


def graph_file_name(graph: bytes, contract: Contract, precision: Precision) -> str:
    height, width = contract.input.size_hw
    head = "sparse" if contract.head.sparse else "dense"
    return f"{PREPARED}/{width}x{height}-{precision}-{head}-{hashlib.sha256(graph).hexdigest()[:12]}.onnx"
