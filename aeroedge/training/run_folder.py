"""A run's folder: its checkpoints, its curves, and the state that it resumes from."""

import csv
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import msgspec
from matplotlib.figure import Figure
from torch import Tensor

from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.files import decode_versioned, whole_file
from aeroedge.core.overwriting import check_places
from aeroedge.models.checkpoint import read_tensors, write_tensors
from aeroedge.training.loss import PARTS

BEST, LAST, STATE = "best.safetensors", "last.safetensors", "state.safetensors"
HISTORY, CURVES = "history.csv", "curves.png"
FORMAT_VERSION = 1
_KEY = "aeroedge-run"


class Point(msgspec.Struct):
    """A point of the curves. The losses are means since the point before."""

    epoch: float
    elapsed_s: float
    box_loss: float
    class_loss: float
    distance_loss: float
    map50: float | None = None
    map50_95: float | None = None


class RunState(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    job: dict[str, Any]  # all that decides the result; a run resumes only with the same
    steps: int = 0
    images_seen: int = 0
    elapsed_s: float = 0
    done: float = 0  # the share of the run
    recorded_at: float = 0  # the share at the last point
    loss_sums: list[float] = msgspec.field(default_factory=lambda: [0.0] * (len(PARTS) + 1))  # and how many steps
    history: list[Point] = []
    start_scores: tuple[float, float] | None = None  # the mAP50 and mAP50-95 of a checkpoint, before the first step


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it does."""
    check_places([], [folder])
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"Another process is training in {folder}. Wait for it, or give -o a new folder.") from error
    with lock:
        yield


def load_state(folder: Path, job: dict[str, Any]) -> tuple[RunState, dict[str, Tensor]]:
    """A new state with no tensors, unless the folder holds this same job."""
    if not (path := folder / STATE).exists():
        if taken := [name for name in (BEST, LAST, HISTORY, CURVES) if (folder / name).exists()]:
            raise InputError(f"{folder} holds {taken[0]} but no {STATE} to resume from. Give -o a new folder.")
        return RunState(job=job), {}
    tensors, header = read_tensors(path)
    state = decode_versioned(header.get(_KEY, ""), path, RunState, FORMAT_VERSION, ModelError, "Give -o a new folder.")
    if changes := [
        f"{name} was {was} and is now {job.get(name)}" for name, was in state.job.items() if job.get(name) != was
    ]:
        raise InputError(
            f"{folder} holds another run: {'; '.join(changes)}. "
            "Repeat that run's command to resume it, or give -o a new folder."
        )
    return state, tensors


def save_state(folder: Path, state: RunState, tensors: Mapping[str, Tensor]) -> None:
    write_tensors(folder / STATE, tensors, _KEY, state)


def write_history(folder: Path, history: list[Point]) -> None:
    with whole_file(folder / HISTORY) as draft, draft.open("w", newline="") as file:
        csv.writer(file).writerows([Point.__struct_fields__, *map(msgspec.structs.astuple, history)])
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {"Training loss": [f"{part}_loss" for part in PARTS], "Validation": ["map50", "map50_95"]}
    for axes, (title, fields) in zip(figure.subplots(1, 2, sharex=True), panels.items(), strict=True):
        for field in fields:
            points = [point for point in history if getattr(point, field) is not None]
            axes.plot([point.epoch for point in points], [getattr(point, field) for point in points], ".-", label=field)
        axes.set(title=title, xlabel="Epoch", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    with whole_file(folder / CURVES) as draft:
        figure.savefig(draft, dpi=110)
