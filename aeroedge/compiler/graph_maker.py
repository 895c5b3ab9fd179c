"""Making each graph that a target could run: the rewrites, and every layer's precision."""

import hashlib
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import msgspec
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.heads.objectness import has_objectness
from aeroedge.compiler.importing.options import copy_metadata
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.activations import measure_peaks
from aeroedge.compiler.int8.borders import find_borders
from aeroedge.compiler.int8.layers import choose_layers, int8_share, layer_quantization, learned_convolutions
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
from aeroedge.core.option_names import option
from aeroedge.core.prepared import GraphKind, Precision, PreparedGraph

_MAX_EXACT_FP16_INTEGER = 2048  # past it, FP16 skips some whole numbers
_ModelAndContract = tuple[onnx.ModelProto, Contract]


class MadeGraph(NamedTuple):
    model: onnx.ModelProto
    record: PreparedGraph  # with no check or gate yet


class _Fp16Choices(NamedTuple):
    fp16_io: tuple[str, ...]  # the names of the graph's input and outputs that are FP16
    fp32_layers: set[str]


class GraphMaker:
    """Makes the graphs of one input size and choice of classes. What several graphs need is worked out once.

    `busiest_cells` has the most active cells that one frame had on each level, which sizes a sparse head.
    """

    def __init__(self, source: Source, table: CalibrationTable | None, busiest_cells: tuple[int, ...]) -> None:
        self._source = source
        self._table = table
        self._busiest_cells = busiest_cells
        # Both caches are keyed by the names of the layers that the rewrites had to leave alone.
        self._split_free_models: dict[tuple[str, ...], onnx.ModelProto] = {}
        self._raw_heads: dict[tuple[str, ...], _ModelAndContract | None] = {}

    def int8_layers(self, kind: GraphKind, labelled: bool) -> tuple[str, ...]:
        """The names of the convolutions to quantize. `labelled` is whether the accuracy gate has labels."""
        if not kind.int8_style:
            return ()
        assert self._table
        model, contract = self._dense_fp32(kind)
        graph = graphs.to_graph(model)
        layers = choose_layers(
            graph, self._table, keep_float=self._out_of_fp16_range, style=kind.int8_style, labelled=labelled
        )
        if kind.sparse and kind.int8_style == "regions":
            # A sparse head's patches are too small to gain, and each mask between them would cost two reformats.
            on_patches = sparse_head.layers_on_patches(graph, contract, self._kept_cells(model, contract))
            layers = tuple(name for name in layers if name not in on_patches)
        if not layers:
            raise ModelError(
                f"The model has no convolution that is safe to quantize.\nUse {option('precision', 'fp16')}."
            )
        return layers

    def make(self, kind: GraphKind, int8_layers: Collection[str]) -> MadeGraph:
        self._check_bf16(kind)
        # Every layer's precision is chosen on the dense graph for one image, so that all its variants agree.
        model, contract = self._dense_fp32(kind)
        dense_graph = graphs.to_graph(model)
        convolutions = learned_convolutions(dense_graph)
        int8_convolutions = [node for node in convolutions if node.name in int8_layers]
        layers = layer_quantization(int8_convolutions, self._table) if self._table else {}
        fp16 = self._fp16_choices(dense_graph, contract) if kind.has_fp16 else None

        if kind.batch > 1:
            model, contract = to_batch(model, contract, kind.batch)
        if kind.sparse:
            model, contract = sparse_head.to_sparse(model, contract, self._kept_cells(model, contract))
        graph = graphs.to_graph(model)
        is_for_gpu = kind.int8_style == "regions"
        model = graphs.to_model(with_int8(graph, layers, unsigned=not is_for_gpu))
        borders = find_borders(graphs.to_graph(model)) if is_for_gpu else ()
        if fp16:
            fp32_layers = fp16.fp32_layers
            if kind.sparse:
                fp32_layers = fp32_layers | _sparse_layers_in_fp32(graph, fp16)
            model = to_float16(model, fp32_layers, fp16.fp16_io)
            contract = msgspec.structs.replace(contract, float16=fp16.fp16_io)
        copy_metadata(self._source.model, model)
        onnx.checker.check_model(model, full_check=True)

        record = PreparedGraph(
            file=_file_name(model, contract, kind.precision),
            contract=contract,
            precision=kind.precision,
            convolutions=len(convolutions),
            fp32_for_range=self._fp32_for_range(kind),
            int8_style=kind.int8_style,
            int8_layers=tuple(layers),
            int8_share=round(int8_share(graph, layers), 4) if layers else 0.0,
            borders=borders,
        )
        return MadeGraph(model, record)

    def _check_bf16(self, kind: GraphKind) -> None:
        outputs_positions = kind.sparse or not self._source.contract.head.has_levels
        if kind.precision == "bf16" and outputs_positions:
            raise ModelError(
                "bf16 is too coarse for a head that gives positions.\n"
                f"Use {option('precision', 'fp32')}, or {option('head', 'dense')}."
            )

    def _dense_fp32(self, kind: GraphKind) -> _ModelAndContract:
        """The dense FP32 graph for one image from which this kind is made.

        FP16 and sparse graphs leave DFL to the runtime where they can. A CPU's dense graphs keep their own decoding,
        as does FP32, the last resort.
        """
        untouched_layers = self._fp32_for_range(kind)
        model = self._without_splits(untouched_layers)
        contract = self._source.contract
        if not (kind.has_fp16 or kind.sparse):
            return model, contract

        if untouched_layers not in self._raw_heads:
            self._raw_heads[untouched_layers] = with_raw_head(model, contract)
        raw_head = self._raw_heads[untouched_layers]
        if raw_head:
            return raw_head
        if kind.sparse and not has_objectness(graphs.to_graph(model)):
            raise ModelError(
                "The head computes its boxes in a way of its own, so it cannot be made sparse.\n"
                f"Use {option('head', 'dense')}."
            )
        return model, contract

    def _without_splits(self, untouched_layers: tuple[str, ...]) -> onnx.ModelProto:
        if untouched_layers not in self._split_free_models:
            original = self._source.model
            rewritten = without_splits(original, untouched_layers)
            self._split_free_models[untouched_layers] = rewritten
            was_changed = len(rewritten.graph.node) != len(original.graph.node)
            if was_changed:
                check_exact(original, rewritten, self._source.contract.input, "Removing splits")
        return self._split_free_models[untouched_layers]

    def _kept_cells(self, model: onnx.ModelProto, contract: Contract) -> tuple[int, ...]:
        return sparse_head.cells_to_keep(model, contract, self._busiest_cells)

    def _fp16_choices(self, graph: graphs.Graph, contract: Contract) -> _Fp16Choices:
        """Decoding that does arithmetic stays FP32, as does its output: it may give pixels."""
        fp32_layers = {*self._out_of_fp16_range, *layers_that_may_overflow(graph)}
        fp16_io = []
        first_layers = graph.inputs[0].outputs
        if fp32_layers.isdisjoint(node.name for node in first_layers):
            fp16_io.append(IMAGES)
        last_layers_are_fp16 = fp32_layers.isdisjoint(node.name for node in graphs.last_layers(graph))
        outputs_fit_fp16 = last_layers_are_fp16 and _cell_positions_fit_fp16(contract)
        for name, output in zip((LOGITS, DISTANCES), graph.outputs, strict=True):
            decoding = graphs.decoding_of(graph, output)
            only_rearranges = all(node.op in graphs.REARRANGING for node in decoding)
            if outputs_fit_fp16 and only_rearranges:
                fp16_io.append(name)
            else:
                fp32_layers.update(node.name for node in decoding)
        return _Fp16Choices(tuple(fp16_io), fp32_layers)

    def _fp32_for_range(self, kind: GraphKind) -> tuple[str, ...]:
        """The layers that this kind of graph keeps in FP32 because of the size of their values."""
        return self._out_of_fp16_range if kind.has_fp16 or kind.int8_style else ()

    @cached_property
    def _out_of_fp16_range(self) -> tuple[str, ...]:
        """By the peaks on generated inputs and on the calibration frames. Decoding is not among them."""
        graph = graphs.to_graph(self._source.model)
        probed_peaks = measure_peaks(graph, graphs.probe_inputs(self._source.contract.input))
        calibrated_peaks = self._table.peaks if self._table else {}
        peaks = {name: max(peak, calibrated_peaks.get(name, 0)) for name, peak in probed_peaks.items()}
        decoding = {node.name for node in graphs.tail(graph)}
        return tuple(name for name in layers_out_of_range(graph, peaks) if name not in decoding)


def _cell_positions_fit_fp16(contract: Contract) -> bool:
    """Whether FP16 holds every cell's row and column exactly, as a sparse head's output must."""
    head = contract.head
    if not head.has_levels:
        return False
    longest_map_side = max(contract.input.size_hw) // min(head.strides)
    if head.centre == 0.5:
        return longest_map_side <= _MAX_EXACT_FP16_INTEGER
    return longest_map_side <= _MAX_EXACT_FP16_INTEGER // 2  # the positions then end in a half, which takes a bit


def _sparse_layers_in_fp32(graph: graphs.Graph, fp16: _Fp16Choices) -> set[str]:
    """All of the sparse head's own layers if values past FP16's range may pass through them, or else none."""
    may_overflow = bool(fp16.fp32_layers) or DISTANCES not in fp16.fp16_io
    if not may_overflow:
        return set()
    return {node.name for node in graph.nodes if node.name.startswith(sparse_head.PREFIX)}


def _file_name(model: onnx.ModelProto, contract: Contract, precision: Precision) -> str:
    height, width = contract.input.size_hw
    head = "sparse" if contract.head.sparse else "dense"
    short_hash = hashlib.sha256(model.SerializeToString()).hexdigest()[:12]
    return f"{PREPARED}/{width}x{height}-{precision}-{head}-{short_hash}.onnx"
