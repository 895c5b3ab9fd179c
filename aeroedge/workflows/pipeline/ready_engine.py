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
    """Anything but a checkpoint comes back as it is."""
    checkpoint = checkpoint_path(engine)
    if not (checkpoint and checkpoint.is_file()):
        return engine
    runs_on = backend or ("gpu" if machine.has_nvidia_gpu() else "cpu")
    folder = machine.cache_folder() / "engines" / f"{sha256_of(checkpoint)[:12]}-{runs_on}-{VERSION}"
    if not (folder / MANIFEST).is_file():
        from aeroedge.compiler.build import build_engine

        warn(f"Building {engine} once, into {folder}. For other options, use aeroedge build-engine.")
        build_engine(engine, folder, backend=backend, progress=progress)
    return folder
