"""Writing engine folders: one for each candidate, so that it can be run, and then the one that is kept."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from aeroedge.compiler.int8.table import CalibrationTable
from aeroedge.compiler.prepare import Preparer
from aeroedge.compiler.targets.base import Compiled, Target
from aeroedge.core.files import sha256_of, to_json
from aeroedge.core.manifest import (
    BLOB,
    DENSE_BLOB,
    DENSE_MODEL,
    DENSE_PLAN,
    MANIFEST,
    MODEL,
    PLAN,
    EngineFolder,
    Manifest,
)
from aeroedge.core.prepared import PreparedGraph
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine

_DENSE_FILE_NAMES = {MODEL: DENSE_MODEL, PLAN: DENSE_PLAN, BLOB: DENSE_BLOB}
_RECORDED_PACKAGES = ("onnx", "onnxsim", "onnxruntime", "onnxruntime-gpu", "openvino", "cuda-bindings")


def write_candidate(
    path: Path, preparer: Preparer, graph: PreparedGraph, target: Target, compiled: Compiled, dense: EngineFolder | None
) -> EngineFolder:
    """Write an engine folder at `path`. With a sparse head, `dense` is the engine for frames that overflow it."""
    shutil.copyfile(preparer.path_of(graph), path / MODEL)
    for name, dense_name in _DENSE_FILE_NAMES.items():
        if dense and name in dense.manifest.sha256:
            shutil.copyfile(dense.path / name, path / dense_name)
    source = preparer.source
    table = preparer.data.table
    preparation = preparer.preparation
    manifest = Manifest(
        name=path.name,
        model_sha256=source.sha256,
        contract=graph.contract,
        precision=graph.precision,
        backend=target.backend,
        cpu_fallback=target.cpu_fallback,
        platform=machine.platform_name(),
        gpu=target.gpu,
        plan=compiled.plan,
        blob_for=compiled.blob_for,
        versions=_versions(),
        sha256={},
        convolutions=graph.convolutions,
        int8_convolutions=len(graph.int8_layers),
        int8_share=graph.int8_share if graph.int8_layers else None,
        borders=graph.borders,
        fp32_for_range=graph.fp32_for_range,
        calibration_frames=table.frames if table else None,
        calibration_method=_method_title(table) if table else None,
        check=graph.check,
        gate=graph.gate,
        reshaped_from_hw=source.reshaped_from_hw,
        kept_by_reshaping=preparation.kept_by_reshaping,
        busiest_cells=preparation.busiest_cells or (),
        source_contract=source.imported.contract,
        dense_contract=dense.manifest.contract if dense else None,
    )
    return write_manifest(EngineFolder(path, manifest), compiled.files)


def _method_title(table: CalibrationTable) -> str:
    return f"{table.method}, fine-tuned" if table.tuned else table.method


def write_manifest(folder: EngineFolder, new_files: Mapping[str, bytes], **fields: Any) -> EngineFolder:
    """Write `new_files`, then the manifest with `fields` changed and with the hash of every file in the folder."""
    for name, contents in new_files.items():
        (folder.path / name).write_bytes(contents)
    manifest_path = folder.path / MANIFEST
    paths = sorted(path for path in folder.path.rglob("*") if path.is_file() and path != manifest_path)
    sha256 = {path.relative_to(folder.path).as_posix(): sha256_of(path) for path in paths}
    manifest = msgspec.structs.replace(folder.manifest, sha256=sha256, **fields)
    manifest_path.write_bytes(to_json(manifest))
    return EngineFolder(folder.path, manifest)


def _versions() -> dict[str, str]:
    versions = {"aeroedge": VERSION}
    for package in _RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
