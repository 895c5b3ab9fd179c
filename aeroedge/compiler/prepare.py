"""Preparing graphs: each is made, checked against the float model and gated, on any machine, with no GPU."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.footage import Evidence
from aeroedge.compiler.gate.accuracy import AccuracyGate
from aeroedge.compiler.gate.outputs import REMEDIES, CellOutputs, check_against_float, run_by_cell
from aeroedge.compiler.gate.plan import GraphReference
from aeroedge.compiler.graph_maker import GraphMaker, MadeGraph
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.rewrites.fp16 import with_explicit_rounding
from aeroedge.compiler.store import Store
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.prepared import Check, Gate, GraphKind, Preparation, PreparedGraph
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.select import host_network
from aeroedge.runtime.preprocess import network_inputs

_FRAMES_FOR_CHECK = 4


class Preparer:
    """For one input size and one choice of classes."""

    def __init__(self, source: Source, evidence: Evidence, store: Store, progress: Progress) -> None:
        self.source, self.evidence = source, evidence
        self._store, self._progress = store, progress
        self._earlier = self.preparation.graphs
        self._graphs: dict[GraphKind, PreparedGraph] = {}
        self._judged: dict[str, tuple[Check, Gate | None]] = {}  # by file: a sparse graph may share its dense twin
        self._study_frames()
        self._maker = GraphMaker(source, evidence.table, self.preparation.busiest_cells or ())

    @property
    def preparation(self) -> Preparation:
        return self._store.preparation(self.source.contract)

    @property
    def has_seen_frames(self) -> bool:
        return self.preparation.busiest_cells is not None

    @property
    def can_be_sparse(self) -> bool:
        return bool(self.preparation.busiest_cells)

    @property
    def has_seen_labels(self) -> bool:
        return self._has_labels or any(one.gate and one.gate.map_share is not None for one in self._earlier)

    def graph(self, kind: GraphKind) -> PreparedGraph:
        """Raises ModelError if it cannot be made, or must not be built."""
        if kind not in self._graphs:
            self._graphs[kind] = self._stored(kind) or self._make(kind)
            if kind.precision != "fp32":  # the float model itself is made again in a moment
                self._store.record_graph(self.source.contract, self._graphs[kind])
        if self._graphs[kind].refusal:
            raise ModelError(self._graphs[kind].refusal)
        return self._graphs[kind]

    def path_of(self, graph: PreparedGraph) -> Path:
        return self._store.path_of(graph.file)

    @property
    def _has_labels(self) -> bool:
        return bool(self.evidence.gate_frames and self.evidence.gate_frames.labelled)

    def _study_frames(self) -> None:
        """Record what the float model does on the frames: how many cells it fires, and how well it scores."""
        table, frames, contract = self.evidence.table, self.evidence.gate_frames, self.source.contract
        counts = [self.preparation.busiest_cells, table.busiest_cells or None if table else None]
        if frames and (frames.are_new or not self.has_seen_frames):
            counts.append(self._accuracy.busiest_cells)
        if known := [one for one in counts if one is not None]:
            self._store.update(contract, busiest_cells=tuple(np.max(known, axis=0).tolist()))
        if self._has_labels:
            kept = self._accuracy.share_kept_by_reshaping()
            self._store.update(contract, float_map50_95=self._accuracy.float_map50_95, kept_by_reshaping=kept)

    @cached_property
    def _accuracy(self) -> AccuracyGate:
        assert self.evidence.gate_frames
        return AccuracyGate(self.source, self.evidence.gate_frames, self._progress)

    def _stored(self, kind: GraphKind) -> PreparedGraph | None:
        if not self.evidence.keeps_stored_graphs:
            return None
        current = [one for one in self._earlier if one.table in (None, self.evidence.table_file)]
        return next((one for one in current if GraphKind.of(one) == kind), None)

    def _make(self, kind: GraphKind) -> PreparedGraph:
        """A sparse or batched graph is gated through its twin, which is dense and takes one image."""
        self._check_evidence(kind)
        layers = self._maker.int8_layers(kind, self._has_labels)
        made = self._maker.make(kind, layers)
        twin_kind = kind._replace(sparse=False, batch=1)
        twin = made if kind == twin_kind else self._maker.make(twin_kind, layers)
        record = msgspec.structs.replace(made.record, table=self.evidence.table_file)
        try:
            check, gate = self._judge(twin, twin_kind, self._earlier_gate(made, twin))
            record = msgspec.structs.replace(record, check=check, gate=gate)
            _refuse_if_failed(gate, kind)
            if made is not twin:
                reference = GraphReference(twin.model, twin.record.contract, kind.precision, self._inputs)
                reference.check(_on_the_cpu(made, kind), made.record.contract)
        except ModelError as error:
            return msgspec.structs.replace(record, refusal=str(error))
        self._store.write_graph(made)
        return record

    def _check_evidence(self, kind: GraphKind) -> None:
        if kind.precision == "int8" and not self.evidence.table:
            raise InputError(
                "INT8 needs calibration at this input size. Pass --calibration with a folder of images, a video, "
                "or a table from aeroedge calibrate; or use --precision auto."
            )
        if kind.sparse and not self.source.contract.head.has_levels:
            raise InputError(
                "A sparse head chooses among the cells of a grid, and this model has none. Use --head dense."
            )
        if kind.sparse and not self.can_be_sparse:
            raise InputError("A sparse head is sized from real frames. Pass --calibration or --val.")

    def _earlier_gate(self, made: MadeGraph, twin: MadeGraph) -> Gate | None:
        """That of the very same graph, unless the frames at hand can say as much."""
        files = (made.record.file, twin.record.file)
        gate = next((one.gate for one in self._earlier if one.file in files and one.gate), None)
        frames = self.evidence.gate_frames
        is_outranked = gate and frames and frames.are_new and (frames.labelled or gate.map_share is None)
        return None if is_outranked else gate

    def _judge(self, twin: MadeGraph, kind: GraphKind, gate: Gate | None) -> tuple[Check, Gate | None]:
        if twin.record.file not in self._judged:
            network, contract, frames = _on_the_cpu(twin, kind), twin.record.contract, self.evidence.gate_frames
            tried_on = f"{len(self._inputs)} {'real' if frames else 'generated'} frames"
            expected = self._float_outputs
            found = run_by_cell(network, contract, self._inputs)
            check = check_against_float(found, expected, kind.precision, _cpu_backend(kind), tried_on)
            if frames and not gate and kind.precision != "fp32":
                gate = self._accuracy.measure(network, contract, kind.precision.upper())
            self._judged[twin.record.file] = check, gate
        return self._judged[twin.record.file]

    @cached_property
    def _inputs(self) -> Sequence[np.ndarray]:
        spec, frames = self.source.contract.input, self.evidence.gate_frames
        if frames:
            return network_inputs(frames.sample(_FRAMES_FOR_CHECK), spec)
        return [images.copy() for images in graphs.probe_inputs(spec)]

    @cached_property
    def _float_outputs(self) -> list[CellOutputs]:
        network = host_network("onnxruntime", self.source.model.SerializeToString())
        outputs = run_by_cell(network, self.source.contract, self._inputs)
        if not all(one.is_finite for one in outputs):
            raise ModelError(
                "The float model itself gives NaN or infinity. Check its weights, --scale, --mean and --std."
            )
        return outputs


def _cpu_backend(kind: GraphKind) -> str:
    """What is made for OpenVINO is gated on it, since it rounds in ways of its own."""
    return "openvino" if kind.precision == "bf16" or kind.int8_style in ("layers", "aggressive") else "onnxruntime"


def _on_the_cpu(made: MadeGraph, kind: GraphKind) -> HostNetwork:
    """Left to itself, ONNX Runtime would compute FP16 layers in FP32, and hide what a GPU loses."""
    model = with_explicit_rounding(made.model) if kind.has_fp16 else made.model
    return host_network(_cpu_backend(kind), model.SerializeToString(), kind.precision == "bf16")


def _refuse_if_failed(gate: Gate | None, kind: GraphKind) -> None:
    if gate and gate.verdict == "fail":
        lost = " and ".join(str(one) for one in gate.measures if one.high < one.limit)
        raise ModelError(
            f"The {kind.precision} engine was not installed: on {gate.frames}, against the float model, it has "
            f"{lost}.\n{REMEDIES[kind.precision]}"
        )
