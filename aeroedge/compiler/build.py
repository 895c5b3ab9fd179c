"""Making an engine folder."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import msgspec
import numpy as np

from aeroedge.compiler.candidates import HeadChoice, choose_engine, list_candidates
from aeroedge.compiler.defaults import DEFAULT_MAX_FRAMES, DEFAULT_WORKSPACE_MB
from aeroedge.compiler.evidence import gather_evidence
from aeroedge.compiler.gate.accuracy import AccuracyGate
from aeroedge.compiler.gate.outputs import vet_engine
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import load_source, name_of
from aeroedge.compiler.int8.calibration import check_method
from aeroedge.compiler.precision import Planner
from aeroedge.compiler.targets.choose import Target, choose_target
from aeroedge.compiler.targets.tensorrt import PlanBuilder, default_timing_cache
from aeroedge.compiler.writer import FolderWriter
from aeroedge.core.contract import MAX_BATCH
from aeroedge.core.errors import InputError
from aeroedge.core.files import sha256_of, to_json, whole_folder
from aeroedge.core.manifest import (
    CHECK_BOXES,
    CHECK_FRAMES,
    FILE_NAMES,
    MANIFEST,
    MODEL,
    SOURCE,
    TABLE,
    Backend,
    EngineFolder,
    Precision,
)
from aeroedge.core.progress import Progress, silent
from aeroedge.data.folder import read_dataset
from aeroedge.evaluation.classes import Groups, map_classes


def build_engine(
    model: str | Path,
    output: str | Path | None = None,
    *,
    precision: Precision | Literal["auto"] = "auto",
    backend: Backend | Literal["auto"] = "auto",
    head: HeadChoice = "auto",
    batch: int | None = None,
    calibration: str | Path | None = None,
    method: str = "auto",
    val: str | Path | None = None,
    class_map: Groups | None = None,
    check_frames: bool = True,
    weights: str | Path | None = None,
    options: ModelOptions | None = None,
    max_frames: int = DEFAULT_MAX_FRAMES,
    workspace_mb: int = DEFAULT_WORKSPACE_MB,
    timing_cache: str | Path | None = None,
    progress: Progress = silent,
) -> EngineFolder:
    """Build `model` (starter, a checkpoint, an ONNX file, module:factory or an engine folder) for this machine.

    `output` defaults to engines/NAME; an engine folder is rebuilt in place. `calibration` is an image folder, a video
    or a table, and `val` a labelled dataset. If anything fails, a folder already at `output` is left as it was.
    """
    started = time.perf_counter()
    rebuilt = EngineFolder.open(model) if Path(model).is_dir() else None
    name = rebuilt.manifest.name if rebuilt else name_of(model)
    output = Path(output or (model if rebuilt else Path("engines") / name))
    _check_output(output, model)
    if workspace_mb < 1:
        raise InputError(f"The workspace is {workspace_mb} MB. It must be 1 or more.")
    batch = batch if batch is not None else rebuilt.manifest.contract.batch if rebuilt else 1
    head = _checked_head(head, batch)
    check_method(method)
    target, options = choose_target(backend, precision), options or ModelOptions()
    labelled = read_dataset(val) if val else None
    source = load_source(model, weights, options, progress)
    class_names = source.contract.head.class_names
    classes = map_classes(class_names, labelled.class_names, class_map, needed=()) if labelled else None
    builder = _plan_builder(target, workspace_mb, timing_cache, progress)

    with whole_folder(output, FILE_NAMES) as draft:
        frames = Path(calibration) if calibration else None
        evidence = gather_evidence(
            source, options, frames, labelled, rebuilt, max_frames, method, output / TABLE, progress
        )
        source, gate_frames = evidence.source, evidence.gate_frames
        accuracy = AccuracyGate(source, gate_frames, classes, progress) if gate_frames else None
        counts = [*evidence.busiest_cells, *([accuracy.busiest_cells] if accuracy else [])]
        busiest_cells = tuple(np.max(np.array(counts), axis=0).tolist()) if counts else ()
        candidates = list_candidates(target, head, evidence, bool(busiest_cells))
        (scratch := draft / "candidates").mkdir()
        planner = Planner(source, evidence.table, busiest_cells, batch, bool(labelled))
        write = FolderWriter(name, planner, target, builder, scratch).write
        vet = partial(vet_engine, evidence=evidence, accuracy=accuracy, progress=progress)
        chosen = choose_engine(candidates, write, vet, next(gate_frames.sample(1)) if gate_frames else None, progress)
        for path in chosen.path.iterdir():
            path.rename(draft / path.name)
        shutil.rmtree(scratch)
        sha256 = dict(chosen.manifest.sha256)
        if gate_frames and check_frames:
            gate_frames.save(draft, source)
            sha256 |= {name: sha256_of(draft / name) for name in (CHECK_FRAMES, CHECK_BOXES)}
        manifest = msgspec.structs.replace(
            chosen.manifest,
            sha256=sha256,
            kept_by_reshaping=accuracy.share_kept_by_reshaping() if accuracy else None,
            build_s=round(time.perf_counter() - started, 1),
        )
        (draft / MANIFEST).write_bytes(to_json(manifest))
    return EngineFolder(output, manifest)


def _checked_head(head: HeadChoice, batch: int) -> HeadChoice:
    if head not in get_args(HeadChoice):
        raise InputError(f"Unknown head {head!r}. Use {', '.join(get_args(HeadChoice))}.")
    if not 1 <= batch <= MAX_BATCH:
        raise InputError(f"The batch is {batch}. It must be from 1 to {MAX_BATCH}.")
    if batch > 1 and head == "sparse":
        raise InputError("A batched engine has a dense head. Leave out --head sparse, or use --batch 1.")
    return "dense" if batch > 1 else head


def _plan_builder(
    target: Target, workspace_mb: int, timings: str | Path | None, progress: Progress
) -> PlanBuilder | None:
    if not target.library:
        return None
    timings = Path(timings or default_timing_cache(target.library, target.gpu))
    return PlanBuilder(target.library, workspace_mb, timings, progress)


def _check_output(output: Path, model: str | Path) -> None:
    is_engine = (output / MANIFEST).is_file() and any((output / name).is_file() for name in (SOURCE, MODEL))
    if output.exists() and not is_engine and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists and is not an engine folder. Give -o a new or empty folder.")
    if Path(model).resolve() in {(output / name).resolve() for name in FILE_NAMES}:
        raise InputError(f"Building into {output} would overwrite {model}. To rebuild it, pass the folder as MODEL.")
