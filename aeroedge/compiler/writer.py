"""Writing one candidate's engine folder."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import onnx

from aeroedge.compiler.candidates import Candidate
from aeroedge.compiler.importing.options import metadata_of
from aeroedge.compiler.int8.table import table_bytes
from aeroedge.compiler.precision import Planner, PrecisionPlan
from aeroedge.compiler.targets.choose import Target
from aeroedge.compiler.targets.tensorrt import PlanBuilder
from aeroedge.core.errors import ModelError
from aeroedge.core.files import sha256_of, to_json
from aeroedge.core.manifest import BLOB, MANIFEST, MODEL, PLAN, SOURCE, TABLE, EngineFolder, Manifest, Plan
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine
from aeroedge.runtime.backends import openvino
from aeroedge.runtime.backends.select import CPU_BACKENDS


@dataclass(frozen=True)
class FolderWriter:
    name: str
    planner: Planner
    target: Target
    builder: PlanBuilder | None
    scratch: Path

    def write(self, candidate: Candidate) -> EngineFolder:
        layers = self.planner.plan(candidate)
        if candidate.precision == "bf16" and (candidate.sparse or not layers.contract.head.strides):
            raise ModelError("bf16 is too coarse for a head that gives boxes in pixels. Use --precision fp32.")
        (folder := self.scratch / "-".join(map(str, candidate))).mkdir()
        plan = self._write_files(folder, layers)
        if candidate.backend == "openvino":
            (folder / BLOB).write_bytes(
                openvino.compile_blob((folder / MODEL).read_bytes(), layers.precision == "bf16")
            )
        manifest = self._manifest(folder, candidate, layers, plan)
        (folder / MANIFEST).write_bytes(to_json(manifest))
        return EngineFolder(folder, manifest)

    def _write_files(self, folder: Path, layers: PrecisionPlan) -> Plan | None:
        plan, source, table = None, self.planner.source, self.planner.table
        if self.builder:
            serialized, model, plan = self.builder.build(layers)
            (folder / PLAN).write_bytes(serialized)
        else:  # a CPU gains nothing from FP16 between its INT8 layers
            model = layers.model if self.target.backend in CPU_BACKENDS and layers.int8_layers else layers.typed_model()
        onnx.helper.set_model_props(model, metadata_of(source.model))
        onnx.checker.check_model(model, full_check=True)
        (folder / MODEL).write_bytes(model.SerializeToString())
        (folder / SOURCE).write_bytes(source.model.SerializeToString())
        if table:
            (folder / TABLE).write_bytes(table_bytes(table))
        return plan

    def _manifest(self, folder: Path, candidate: Candidate, layers: PrecisionPlan, plan: Plan | None) -> Manifest:
        source, table, versions = self.planner.source, self.planner.table, {"aeroedge": VERSION}
        for package in ("onnx", "onnxsim", "onnxruntime", "onnxruntime-gpu", "openvino", "cuda-bindings"):
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return Manifest(
            name=self.name,
            model_sha256=source.sha256,
            contract=layers.contract,
            precision=layers.precision,
            backend=candidate.backend,
            cpu_fallback=self.target.cpu_fallback,
            platform=machine.platform_name(),
            gpu=self.target.gpu,
            plan=plan,
            blob_for=openvino.blob_target() if candidate.backend == "openvino" else None,
            versions=versions,
            sha256={path.name: sha256_of(path) for path in sorted(folder.iterdir())},
            convolutions=layers.convolutions,
            int8_convolutions=len(layers.int8_layers),
            int8_share=layers.int8_share,
            fp32_for_range=layers.out_of_range,
            calibration_frames=table.frames if table else None,
            calibration_method=table.method + ", fine-tuned" * bool(table.tuned) if table else None,
            reshaped_from_hw=source.reshaped_from_hw,
            busiest_cells=self.planner.busiest_cells,
        )
