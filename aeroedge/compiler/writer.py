"""Writing one candidate's engine folder."""

from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import onnx

from aeroedge.compiler.candidates import Candidate
from aeroedge.compiler.options import metadata_of
from aeroedge.compiler.precision import PrecisionPlan, plan_precision
from aeroedge.compiler.source import Source
from aeroedge.compiler.sparse import cells_to_keep
from aeroedge.compiler.table import CalibrationTable, table_bytes
from aeroedge.compiler.target import Target
from aeroedge.compiler.tensorrt_builder import PlanBuilder
from aeroedge.core.files import sha256_of, to_json
from aeroedge.core.manifest import MANIFEST, MODEL, PLAN, SOURCE, TABLE, EngineFolder, Manifest, Plan, Precision
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import CPU_BACKENDS


@dataclass(frozen=True)
class FolderWriter:
    name: str
    source: Source
    table: CalibrationTable | None
    busiest_cells: tuple[int, ...]
    target: Target
    builder: PlanBuilder | None
    scratch: Path
    _plans: dict[Precision, PrecisionPlan] = field(default_factory=dict)  # both heads start from the same one

    def write(self, candidate: Candidate) -> EngineFolder:
        source = self.source
        kept = cells_to_keep(source.model, source.contract, self.busiest_cells) if candidate.sparse else ()
        if candidate.precision not in self._plans:
            self._plans[candidate.precision] = plan_precision(source, candidate.precision, self.table)
        layers = self._plans[candidate.precision]
        layers = layers.with_sparse_head(kept) if kept else layers
        (folder := self.scratch / f"{candidate.precision}-{len(kept)}").mkdir()
        plan = self._write_files(folder, layers)
        manifest = self._manifest(folder, layers, plan)
        (folder / MANIFEST).write_bytes(to_json(manifest))
        return EngineFolder(folder, manifest)

    def _write_files(self, folder: Path, layers: PrecisionPlan) -> Plan | None:
        plan = None
        if self.builder:
            serialized, model, plan = self.builder.build(layers)
            (folder / PLAN).write_bytes(serialized)
        else:  # a CPU gains nothing from FP16 between its INT8 layers
            model = layers.model if self.target.backend in CPU_BACKENDS and layers.int8_layers else layers.typed_model()
        onnx.helper.set_model_props(model, metadata_of(self.source.model))
        onnx.checker.check_model(model, full_check=True)
        (folder / MODEL).write_bytes(model.SerializeToString())
        (folder / SOURCE).write_bytes(self.source.model.SerializeToString())
        if self.table:
            (folder / TABLE).write_bytes(table_bytes(self.table))
        return plan

    def _manifest(self, folder: Path, layers: PrecisionPlan, plan: Plan | None) -> Manifest:
        versions = {"aeroedge": VERSION}
        for package in ("onnx", "onnxsim", "onnxruntime", "onnxruntime-gpu", "cuda-bindings"):
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return Manifest(
            name=self.name,
            model_sha256=self.source.sha256,
            contract=layers.contract,
            precision=layers.precision,
            backend=self.target.backend,
            cpu_fallback=self.target.cpu_fallback,
            platform=machine.platform_name(),
            gpu=self.target.gpu,
            plan=plan,
            versions=versions,
            sha256={path.name: sha256_of(path) for path in sorted(folder.iterdir())},
            convolutions=layers.convolutions,
            int8_convolutions=len(layers.int8_layers),
            fp32_for_range=layers.out_of_range,
            calibration_frames=self.table.frames if self.table else None,
            reshaped_from_hw=self.source.reshaped_from_hw,
            busiest_cells=self.busiest_cells,
        )
