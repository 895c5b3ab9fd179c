"""Making an engine folder."""

import itertools
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.calibration import CalibrationData, int8_inputs, measure_table
from aeroedge.compiler.check import check_engine
from aeroedge.compiler.defaults import DEFAULT_MAX_FRAMES, DEFAULT_WORKSPACE_MB
from aeroedge.compiler.options import ModelOptions, metadata_of
from aeroedge.compiler.precision import PrecisionPlan, plan_precision
from aeroedge.compiler.source import Source, load_source, name_of
from aeroedge.compiler.table import CalibrationTable, is_table, read_table, table_bytes
from aeroedge.compiler.target import Target, choose_target
from aeroedge.compiler.tensorrt_builder import PlanBuilder, default_timing_cache
from aeroedge.core.errors import InputError
from aeroedge.core.files import sha256_of, to_json, whole_folder
from aeroedge.core.manifest import (
    FILE_NAMES,
    MANIFEST,
    MODEL,
    PLAN,
    SOURCE,
    TABLE,
    Backend,
    EngineFolder,
    Manifest,
    Plan,
    Precision,
)
from aeroedge.core.progress import Progress, silent
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import CPU_BACKENDS

_CHECK_FRAMES = 4


def build_engine(
    model: str | Path,
    output: str | Path | None = None,
    *,
    precision: Precision | Literal["auto"] = "auto",
    backend: Backend | Literal["auto"] = "auto",
    calibration: str | Path | None = None,
    weights: str | Path | None = None,
    options: ModelOptions | None = None,
    max_frames: int = DEFAULT_MAX_FRAMES,
    workspace_mb: int = DEFAULT_WORKSPACE_MB,
    timing_cache: str | Path | None = None,
    progress: Progress = silent,
) -> EngineFolder:
    """Build `model` (starter, a checkpoint, an ONNX file, module:factory or an engine folder) for this machine.

    `output` defaults to engines/NAME; an engine folder is rebuilt in place. `calibration` is an image folder, a video
    or a table. If anything fails, a folder already at `output` is left as it was.
    """
    started = time.perf_counter()
    rebuilt = EngineFolder.open(model) if Path(model).is_dir() else None
    name = rebuilt.manifest.name if rebuilt else name_of(model)
    output = Path(output or (model if rebuilt else Path("engines") / name))
    _check_output(output, model)
    if workspace_mb < 1:
        raise InputError(f"The workspace is {workspace_mb} MB. It must be 1 or more.")
    target = choose_target(backend, precision)
    source = load_source(model, weights, options, progress)
    if not calibration and rebuilt and TABLE in rebuilt.manifest.sha256:
        calibration = rebuilt.file(TABLE)
    if not calibration and precision == "int8":
        raise InputError(
            "INT8 needs calibration. Pass --calibration with a folder of images, a video, "
            "or a table from aeroedge calibrate."
        )

    with whole_folder(output, FILE_NAMES) as draft:
        table, data = (
            _calibrate(source, Path(calibration), max_frames, output, progress) if calibration else (None, None)
        )
        layers = plan_precision(source, target.precision, table)
        builder = None
        if target.library:
            timings = Path(timing_cache or default_timing_cache(target.library, target.gpu))
            builder = PlanBuilder(target.library, workspace_mb, timings, progress)
        plan = _write_files(draft, source, table, layers, target, builder)
        manifest = _manifest(draft, name, source, table, layers, target, plan)
        progress("Checking the engine", 0, None)
        check = check_engine(EngineFolder(draft, manifest), source, *_check_inputs(source, data))
        progress("Checking the engine", 1, 1)
        manifest = msgspec.structs.replace(manifest, check=check, build_s=round(time.perf_counter() - started, 1))
        (draft / MANIFEST).write_bytes(to_json(manifest))
    return EngineFolder(output, manifest)


def _check_output(output: Path, model: str | Path) -> None:
    is_engine = (output / MANIFEST).is_file() and any((output / name).is_file() for name in (SOURCE, MODEL))
    if output.exists() and not is_engine and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists and is not an engine folder. Give -o a new or empty folder.")
    if Path(model).resolve() in {(output / name).resolve() for name in FILE_NAMES}:
        raise InputError(f"Building into {output} would overwrite {model}. To rebuild it, pass the folder as MODEL.")


def _calibrate(
    source: Source, path: Path, max_frames: int, output: Path, progress: Progress
) -> tuple[CalibrationTable, CalibrationData | None]:
    needed = [tensor.name for tensor in int8_inputs(graphs.to_graph(source.model))]
    if is_table(path):
        return read_table(path, source, needed), None
    data = CalibrationData(path, source.contract.input, max_frames)
    with suppress(InputError, OSError):  # the last build's table serves only for the same model and the same frames
        if (earlier := read_table(output / TABLE, source, needed)).data_sha256 == data.sha256:
            return earlier, data
    return measure_table(source, data, progress), data


def _write_files(
    draft: Path,
    source: Source,
    table: CalibrationTable | None,
    layers: PrecisionPlan,
    target: Target,
    builder: PlanBuilder | None,
) -> Plan | None:
    plan = None
    if builder:
        serialized, model, plan = builder.build(layers)
        (draft / PLAN).write_bytes(serialized)
    else:  # a CPU gains nothing from FP16 between its INT8 layers
        model = layers.model if target.backend in CPU_BACKENDS and layers.int8_layers else layers.typed_model()
    onnx.helper.set_model_props(model, metadata_of(source.model))
    onnx.checker.check_model(model, full_check=True)
    (draft / MODEL).write_bytes(model.SerializeToString())
    (draft / SOURCE).write_bytes(source.model.SerializeToString())
    if table:
        (draft / TABLE).write_bytes(table_bytes(table))
    return plan


def _manifest(
    draft: Path,
    name: str,
    source: Source,
    table: CalibrationTable | None,
    layers: PrecisionPlan,
    target: Target,
    plan: Plan | None,
) -> Manifest:
    versions = {"aeroedge": VERSION}
    for package in ("onnx", "onnxsim", "onnxruntime", "onnxruntime-gpu", "cuda-bindings"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Manifest(
        name=name,
        model_sha256=source.sha256,
        contract=source.contract,
        precision=target.precision,
        backend=target.backend,
        cpu_fallback=target.cpu_fallback,
        platform=machine.platform_name(),
        gpu=target.gpu,
        plan=plan,
        versions=versions,
        sha256={path.name: sha256_of(path) for path in sorted(draft.iterdir())},
        convolutions=layers.convolutions,
        int8_convolutions=len(layers.int8_layers),
        fp32_for_range=layers.out_of_range,
        calibration_frames=table.frames if table else None,
    )


def _check_inputs(source: Source, data: CalibrationData | None) -> tuple[list[np.ndarray], str]:
    if data is None:
        return [next(graphs.probe_inputs(source.contract.input))], "a generated pattern"
    inputs = [images.copy() for images in itertools.islice(data, _CHECK_FRAMES)]
    return inputs, f"{len(inputs)} of the calibration frames"
