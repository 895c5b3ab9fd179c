"""Preparing graphs: each is made, checked against the float model and gated, on any machine, with no GPU.

A sparse or batched graph is measured through its twin: the graph with the same INT8 layers that is dense and takes one
image. It must then give the same outputs as that twin.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.build_data import SizeData
from aeroedge.compiler.gate.accuracy import AccuracyGate, failed_measures
from aeroedge.compiler.gate.outputs import REMEDIES, CellOutputs, all_finite, check_against_float, run_by_cell
from aeroedge.compiler.gate.plan import GraphReference
from aeroedge.compiler.graph_maker import GraphMaker, MadeGraph
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.rewrites.fp16 import with_explicit_rounding
from aeroedge.compiler.store import PreparedStore
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Check, Gate, GraphKind, Preparation, PreparedGraph
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.select import host_network
from aeroedge.runtime.preprocess import network_inputs

_FRAMES_FOR_CHECK = 4


class _Validation(NamedTuple):
    check: Check  # of raw outputs, against the float model's
    gate: Gate | None  # of detections. None for FP32, and without frames.


class Preparer:
    """Prepares the graphs of one input size and one choice of classes, each when it is first asked for."""

    def __init__(self, source: Source, data: SizeData, store: PreparedStore, progress: Progress) -> None:
        self.source = source
        self.data = data
        self._store = store
        self._progress = progress
        self._earlier_graphs = self.preparation.graphs  # from earlier builds
        self._graphs: dict[GraphKind, PreparedGraph] = {}
        self._validations: dict[str, _Validation] = {}  # by the twin's file, which several graphs may share
        self._record_busiest_cells()
        self._record_float_accuracy()
        self._maker = GraphMaker(source, data.table, self.preparation.busiest_cells or ())

    @property
    def preparation(self) -> Preparation:
        return self._store.preparation(self.source.contract)

    @property
    def has_seen_frames(self) -> bool:
        """In this build or an earlier one."""
        return self.preparation.busiest_cells is not None

    @property
    def has_seen_labels(self) -> bool:
        """In this build or an earlier one."""
        earlier_gates = [graph.gate for graph in self._earlier_graphs if graph.gate]
        return self._has_labels or any(gate.map_share is not None for gate in earlier_gates)

    @property
    def can_be_sparse(self) -> bool:
        """That takes a count of active cells for each level, and a head without levels has none."""
        return bool(self.preparation.busiest_cells)

    def graph(self, kind: GraphKind) -> PreparedGraph:
        """Raises ModelError if it cannot be made, or must not be built."""
        if kind not in self._graphs:
            stored = self._stored_graph(kind)
            self._graphs[kind] = stored if stored else self._make(kind)
            if kind.precision != "fp32":  # that is not worth storing: it takes only a moment to make
                self._store.record_graph(self.source.contract, self._graphs[kind])
        graph = self._graphs[kind]
        if graph.refusal:
            raise ModelError(graph.refusal)
        return graph

    def path_of(self, graph: PreparedGraph) -> Path:
        return self._store.path_of(graph.file)

    @property
    def _has_labels(self) -> bool:
        return bool(self.data.gate_frames and self.data.gate_frames.labelled)

    @cached_property
    def _accuracy_gate(self) -> AccuracyGate:
        assert self.data.gate_frames
        return AccuracyGate(self.source, self.data.gate_frames, self._progress)

    def _record_busiest_cells(self) -> None:
        """By level, the most active cells in one frame: of earlier builds, of calibration and of the gate."""
        counts = []
        if self.preparation.busiest_cells is not None:
            counts.append(self.preparation.busiest_cells)
        if self.data.table and self.data.table.busiest_cells:
            counts.append(self.data.table.busiest_cells)
        frames = self.data.gate_frames
        if frames and (frames.are_new or not self.has_seen_frames):
            counts.append(self._accuracy_gate.busiest_cells)
        if counts:
            self._store.update(self.source.contract, busiest_cells=tuple(np.max(counts, axis=0).tolist()))

    def _record_float_accuracy(self) -> None:
        if self._has_labels:
            self._store.update(
                self.source.contract,
                float_map50_95=self._accuracy_gate.float_map50_95,
                kept_by_reshaping=self._accuracy_gate.share_kept_by_reshaping(),
            )

    def _stored_graph(self, kind: GraphKind) -> PreparedGraph | None:
        if not self.data.reuses_stored_graphs:
            return None
        for graph in self._earlier_graphs:
            fits_the_table = graph.table is None or graph.table == self.data.table_file
            if fits_the_table and GraphKind.of(graph) == kind:
                return graph
        return None

    def _make(self, kind: GraphKind) -> PreparedGraph:
        """Make, validate and write a graph. One that fails is not written, and its record has the reason."""
        self._check_requirements(kind)
        int8_layers = self._maker.int8_layers(kind, labelled=self._has_labels)
        made = self._maker.make(kind, int8_layers)
        twin_kind = kind._replace(sparse=False, batch=1)
        twin = made if kind == twin_kind else self._maker.make(twin_kind, int8_layers)
        record = msgspec.structs.replace(made.record, table=self.data.table_file)
        try:
            check, gate = self._validate(twin, twin_kind, self._reusable_gate(made, twin))
            record = msgspec.structs.replace(record, check=check, gate=gate)
            _raise_if_failed(gate, kind)
            if made is not twin:
                reference = GraphReference(twin.model, twin.record.contract, kind.precision, self._check_inputs)
                reference.check(_cpu_network(made, kind), made.record.contract)
        except ModelError as error:  # this text is stored, so it names no flag or keyword
            return msgspec.structs.replace(record, refusal=str(error))
        self._store.write_graph(made)
        return record

    def _check_requirements(self, kind: GraphKind) -> None:
        if kind.precision == "int8" and not self.data.table:
            raise InputError(
                "INT8 needs calibration at this input size.\n"
                f"Pass {option('calibration')} with a folder of images, a video, or a table from aeroedge calibrate; "
                f"or use {option('precision', 'auto')}."
            )
        if kind.sparse and not self.source.contract.head.has_levels:
            raise InputError(
                "A sparse head chooses among the cells of a grid, and this model has none.\n"
                f"Use {option('head', 'dense')}."
            )
        if kind.sparse and not self.can_be_sparse:
            raise InputError(
                f"A sparse head is sized from real frames.\nPass {option('calibration')} or {option('val')}."
            )

    def _reusable_gate(self, made: MadeGraph, twin: MadeGraph) -> Gate | None:
        """An earlier build's gate of the very same graph, unless new frames can measure it at least as well."""
        files = (made.record.file, twin.record.file)
        gates = [graph.gate for graph in self._earlier_graphs if graph.file in files and graph.gate]
        if not gates:
            return None
        gate = gates[0]
        frames = self.data.gate_frames
        has_new_frames = bool(frames and frames.are_new)
        had_labels = gate.map_share is not None
        if has_new_frames and (self._has_labels or not had_labels):
            return None
        return gate

    def _validate(self, twin: MadeGraph, kind: GraphKind, earlier_gate: Gate | None) -> _Validation:
        """Check its outputs against the float model's, and measure its accuracy unless `earlier_gate` has that."""
        if twin.record.file in self._validations:
            return self._validations[twin.record.file]
        network = _cpu_network(twin, kind)
        contract = twin.record.contract
        has_frames = bool(self.data.gate_frames)
        frames_description = f"{len(self._check_inputs)} {'real' if has_frames else 'generated'} frames"
        expected = self._float_outputs
        found = run_by_cell(network, contract, self._check_inputs)
        check = check_against_float(found, expected, kind.precision, _cpu_backend(kind), frames_description)

        gate = earlier_gate
        if gate is None and has_frames and kind.precision != "fp32":
            gate = self._accuracy_gate.measure(network, contract, title=kind.precision.upper())
        validation = _Validation(check, gate)
        self._validations[twin.record.file] = validation
        return validation

    @cached_property
    def _check_inputs(self) -> Sequence[np.ndarray]:
        spec = self.source.contract.input
        if self.data.gate_frames:
            return network_inputs(self.data.gate_frames.sample(_FRAMES_FOR_CHECK), spec)
        return [images.copy() for images in graphs.probe_inputs(spec)]

    @cached_property
    def _float_outputs(self) -> list[CellOutputs]:
        network = host_network("onnxruntime", self.source.model.SerializeToString())
        outputs = run_by_cell(network, self.source.contract, self._check_inputs)
        if not all_finite(outputs):
            raise ModelError(
                "The float model itself gives NaN or infinity. Check its weights, and its input's scale, mean and std."
            )
        return outputs


def _cpu_backend(kind: GraphKind) -> str:
    """What is made for OpenVINO is gated on it, since it rounds in ways of its own."""
    is_for_openvino = kind.precision == "bf16" or kind.int8_style in ("layers", "aggressive")
    return "openvino" if is_for_openvino else "onnxruntime"


def _cpu_network(made: MadeGraph, kind: GraphKind) -> HostNetwork:
    """Left to itself, ONNX Runtime would compute FP16 layers in FP32, and hide what a GPU loses."""
    model = with_explicit_rounding(made.model) if kind.has_fp16 else made.model
    is_bf16 = kind.precision == "bf16"
    return host_network(_cpu_backend(kind), model.SerializeToString(), is_bf16)


def _raise_if_failed(gate: Gate | None, kind: GraphKind) -> None:
    if gate and gate.verdict == "fail":
        shortfalls = " and ".join(str(measure) for measure in failed_measures(gate.measures))
        raise ModelError(
            f"The {kind.precision} engine was not installed: on {gate.frames}, against the float model, it has "
            f"{shortfalls}.\n{REMEDIES[kind.precision]}"
        )
