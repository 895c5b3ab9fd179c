"""A run's folder: its checkpoints, its curves, and the state that it resumes from."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.files import decode_versioned, whole_file
from aeroedge.core.option_names import option
from aeroedge.core.overwriting import check_places
from aeroedge.models.checkpoint import read_tensors, write_tensors
from aeroedge.training.loss import LOSS_PARTS
from aeroedge.training.settings import default_settings

BEST = "best.safetensors"
LAST = "last.safetensors"
STATE = "state.safetensors"
HISTORY = "history.csv"
CURVES = "curves.png"

FORMAT_VERSION = 1
_HEADER_KEY = "aeroedge-run"


class MapScores(NamedTuple):
    map50: float
    map50_95: float


class HistoryPoint(msgspec.Struct):
    """A point of the curves. The losses are means since the point before; only a validation has the mAPs."""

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
    done: float = 0  # the fraction of the run
    recorded_at: float = 0  # `done` at the last point
    # Since the last point: the sum of each of LOSS_PARTS, and then the number of steps.
    loss_sums: list[float] = msgspec.field(default_factory=lambda: [0.0] * (len(LOSS_PARTS) + 1))
    history: list[HistoryPoint] = []
    start_scores: MapScores | None = None  # of the checkpoint that is fine-tuned, before the first step


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out. The system releases the lock when the process ends, however it does."""
    check_places([], [folder])
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is training in {folder}. Wait for it, or give {option('output')} a new folder."
        ) from error
    with lock:
        yield


def load_state(folder: Path, job: dict[str, Any]) -> tuple[RunState, dict[str, Tensor]]:
    """The saved state of this same job, and its tensors. For an unused folder, a new state and no tensors."""
    path = folder / STATE
    remedy = f"Give {option('output')} a new folder."
    if not path.exists():
        for name in (BEST, LAST, HISTORY, CURVES):
            if (folder / name).exists():
                raise InputError(f"{folder} holds {name} but no {STATE} to resume from. {remedy}")
        return RunState(job=job), {}
    tensors, header = read_tensors(path)
    state = decode_versioned(header.get(_HEADER_KEY, ""), path, RunState, FORMAT_VERSION, ModelError, remedy)
    changes = []
    defaults = default_settings()  # a state from an earlier release lacks the later settings
    job_now = defaults | job
    for name, saved in (defaults | state.job).items():
        if job_now.get(name) != saved:
            changes.append(f"{name} was {saved} and is now {job_now.get(name)}")
    if changes:
        raise InputError(
            f"{folder} holds another run: {'; '.join(changes)}. "
            f"Use that run's settings to resume it, or give {option('output')} a new folder."
        )
    return state, tensors


def save_state(folder: Path, state: RunState, tensors: Mapping[str, Tensor]) -> None:
    write_tensors(folder / STATE, tensors, _HEADER_KEY, state)


def write_history(folder: Path, history: list[HistoryPoint]) -> None:
    """As a table and as curves."""
    with whole_file(folder / HISTORY) as draft, draft.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(HistoryPoint.__struct_fields__)
        writer.writerows(msgspec.structs.astuple(point) for point in history)

    figure = Figure(figsize=(10, 4), layout="constrained")
    loss_axes, score_axes = figure.subplots(nrows=1, ncols=2, sharex=True)
    _plot(loss_axes, history, title="Training loss", fields=[f"{part}_loss" for part in LOSS_PARTS])
    _plot(score_axes, history, title="Validation", fields=["map50", "map50_95"])
    with whole_file(folder / CURVES) as draft:
        figure.savefig(draft, dpi=110)


def _plot(axes: Axes, history: list[HistoryPoint], title: str, fields: Sequence[str]) -> None:
    for field in fields:
        points = [point for point in history if getattr(point, field) is not None]
        epochs = [point.epoch for point in points]
        values = [getattr(point, field) for point in points]
        axes.plot(epochs, values, ".-", label=field)
    axes.set(title=title, xlabel="Epoch", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
