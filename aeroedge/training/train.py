"""From a model's name or a checkpoint, and a folder of data, to a finished run."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from aeroedge.core.contract import MAX_INPUT_SIDE, InputSpec
from aeroedge.core.errors import DeviceError, InputError, ModelError
from aeroedge.core.files import sha256_of
from aeroedge.core.letterbox import fitting_size_hw
from aeroedge.core.progress import Progress, silent
from aeroedge.data import scenes
from aeroedge.data.dataset import Dataset, ids_by_name
from aeroedge.data.folder import find_splits, read_for_training
from aeroedge.data.formats.split_names import UNNAMED
from aeroedge.models.catalog import BUNDLED, CATALOG, Architecture, checkpoint_path
from aeroedge.models.checkpoint import Checkpoint, Description
from aeroedge.models.network import Network
from aeroedge.training.learner import Learner
from aeroedge.training.loop import Loop
from aeroedge.training.run_folder import BEST, LAST, Point, claimed, load_state
from aeroedge.training.settings import Settings, settings_for
from aeroedge.training.team import Team, join_team
from aeroedge.training.tuning import tuned_for_training

_LARGEST_SCENE_SIDE = 2048
_FIRST_SCENE_SEED = 1_000_000  # far from the seeds of the demo and the tests


@dataclass(frozen=True)
class TrainingRun:
    best: Path  # the checkpoint that scored the highest mAP50-95, the starting one included
    last: Path
    history: list[Point]  # empty in all processes but the first
    start_scores: tuple[float, float] | None = None  # mAP50 and mAP50-95 before fine-tuning


def train(
    model: str | Path,
    data: str | Path,
    output: str | Path | None = None,
    *,
    val: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    progress: Progress = silent,
    on_note: Callable[[str], None] = lambda _: None,
    on_point: Callable[[Point], None] = lambda _: None,
) -> TrainingRun:
    """Train an architecture from scratch, or fine-tune a checkpoint. The same call again resumes where it stopped.

    `output` defaults to runs/NAME. `settings` change the recipe, as in {"epochs": 50}; docs/training.md lists them.
    """
    start = _starting_point(model)
    given = {name: value for name, value in (settings or {}).items() if value is not None}
    chosen = _choose_settings(str(model), start, given)
    architecture = start.description.architecture if start else Architecture(str(model), chosen.without)
    folder = Path(output or Path("runs") / Path(model).stem)
    with ExitStack() as stack:
        team = stack.enter_context(join_team(device))
        if chosen.batch % team.size:
            raise InputError(f"A batch of {chosen.batch} cannot be shared by {team.size} processes. Give a multiple.")
        train_set, val_set, origin = read_for_training(data, val)
        if chosen.crop and "size_hw" not in given:  # crops are meant to keep the images' own scale
            own_hw = np.median([one.size_hw for one in train_set.samples], axis=0).clip(chosen.crop, MAX_INPUT_SIDE)
            chosen = _choose_settings(str(model), start, given | {"size_hw": own_hw.astype(int).tolist()})
        job = _describe_job(model, chosen, team, train_set, val_set)
        if team.leads:
            stack.enter_context(claimed(folder))
        state, tensors = load_state(folder, job)
        if team.leaders(state.steps) != state.steps:
            raise InputError(f"{folder} differs between the machines. Share it, or copy the first one's to the others.")
        train_set = _with_scenes(train_set, chosen, stack)
        names = train_set.class_names
        network = architecture.network(len(names), chosen.seed)
        if start:
            _take_over(network, names, start)
        if team.leads:
            on_note(
                f"{architecture.name} at {chosen.size_hw[1]}x{chosen.size_hw[0]} on {team.size} x {team.device.type}: "
                f"{len(train_set.samples)} {train_set.format} images with {train_set.object_counts.sum()} objects of "
                f"{len(names)} classes. Validating on {len(val_set.samples)} ({origin})."
            )
            if tensors:
                on_note(f"Resuming {folder} at {state.done:.1%}." if state.done < 1 else f"{folder} has finished.")
        spec = InputSpec(chosen.size_hw, pad_color=CATALOG[architecture.name].pad_color)
        description = Description(architecture=architecture, class_names=names, input=spec)
        stack.enter_context(tuned_for_training(team.device))
        try:
            learner = Learner(network, chosen, team)
            if tensors:
                learner.restore(tensors)
            loop = Loop(learner, description, chosen, team, train_set, val_set, folder, state, progress, on_point)
            if start and team.leads and not state.steps:
                progress("Scoring the starting weights", 0, 1)
                loop.score_the_start()
                progress("Scoring the starting weights", 1, 1)
            if state.start_scores and team.leads:
                on_note("Before training: mAP50 {:.1%}, mAP50-95 {:.1%}.".format(*state.start_scores))
            loop.run()
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                f"The GPU has too little memory for a batch of {chosen.batch}. Lower --batch, or give --crop 512."
            ) from error
    return TrainingRun(folder / BEST, folder / LAST, state.history if team.leads else [], state.start_scores)


def _starting_point(model: str | Path) -> Checkpoint | None:
    if model in CATALOG:
        return None
    if path := checkpoint_path(model):
        return Checkpoint.load(path)
    raise ModelError(
        f"Cannot train {model}. Give {', '.join([*CATALOG, *BUNDLED])}, or a checkpoint from aeroedge train."
    )


def _choose_settings(model: str, start: Checkpoint | None, given: dict[str, Any]) -> Settings:
    if start and given.get("without"):
        raise InputError(f"{model} is a checkpoint, whose architecture is fixed. Leave --without out.")
    if start:
        model, given = start.description.architecture.name, {"size_hw": start.description.input.size_hw} | given
    settings = settings_for(model, given)
    crop = settings.crop and fitting_size_hw((settings.crop, settings.crop))[0]
    return msgspec.structs.replace(settings, size_hw=fitting_size_hw(settings.size_hw), crop=crop)


def _describe_job(model: str | Path, settings: Settings, team: Team, *datasets: Dataset) -> dict[str, Any]:
    """It names no path: it goes into the checkpoints, and a run may resume on another machine."""
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(repr(dataset.class_names).encode())
        for one in dataset.samples:
            digest.update(repr((one.path.name, one.size_hw)).encode())
            digest.update(b"".join(part.tobytes() for part in (one.xyxy, one.class_id, one.is_crowd, one.ignored_xyxy)))
    start = sha256_of(path)[:16] if (path := checkpoint_path(model)) else model
    job = {"model": start, "data": digest.hexdigest()[:16], "processes": team.size}
    return job | msgspec.json.decode(msgspec.json.encode(settings))


def _with_scenes(dataset: Dataset, settings: Settings, stack: ExitStack) -> Dataset:
    if not settings.generated:
        return dataset
    if (ids_by_name(scenes.CLASS_NAMES, dataset.class_names) < 0).any():
        raise InputError(
            f"Generated scenes show {' and '.join(scenes.CLASS_NAMES)}, and the data has "
            f"{', '.join(dataset.class_names)}. Leave `generated` out."
        )
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    height, width = (min(side, _LARGEST_SCENE_SIDE) for side in settings.size_hw)
    scenes.write_scenes(folder, settings.generated, (height, width), _FIRST_SCENE_SEED)
    generated = find_splits(folder)[UNNAMED]().with_classes(dataset.class_names)
    return Dataset(dataset.format, dataset.class_names, [*dataset.samples, *generated.samples])


def _take_over(network: Network, class_names: tuple[str, ...], start: Checkpoint) -> None:
    """All of the checkpoint's weights. A class that it knows by name keeps what it learnt; a new one starts afresh."""
    old_ids = ids_by_name(class_names, start.description.class_names)
    known = np.flatnonzero(old_ids >= 0).tolist()
    weights = network.state_dict()
    for name, old in start.network.state_dict().items():
        if ".classes." in name:
            weights[name][known] = old[old_ids[known].tolist()]
        else:
            weights[name].copy_(old)
