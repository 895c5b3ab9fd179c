"""An engine for `starter` or a checkpoint, built the first time that it is asked for."""

from pathlib import Path

from aeroedge.core.files import sha256_of
from aeroedge.core.manifest import MANIFEST
from aeroedge.core.notices import warn
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress
from aeroedge.core.version import VERSION
from aeroedge.models.catalog import checkpoint_path
from aeroedge.runtime import machine


def ready_engine(engine: str | Path, backend: Backend | None, progress: Progress) -> str | Path:
    """The cached engine folder for a checkpoint. Anything else is returned as it is."""
    checkpoint = checkpoint_path(engine)
    if checkpoint is None or not checkpoint.is_file():
        return engine
    folder = _cache_folder(checkpoint, backend)
    if not (folder / MANIFEST).is_file():
        from aeroedge.compiler.build import build_engine

        warn(f"Building {engine} once, into {folder}. For other options, use aeroedge build-engine.")
        build_engine(engine, folder, backend=backend, progress=progress)
    return folder


def _cache_folder(checkpoint: Path, backend: Backend | None) -> Path:
    runs_on: str | None = backend
    if not runs_on:
        runs_on = "gpu" if machine.has_nvidia_gpu() else "cpu"
    short_hash = sha256_of(checkpoint)[:12]
    return machine.cache_folder() / "engines" / f"{short_hash}-{runs_on}-{VERSION}"
