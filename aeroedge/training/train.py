"""From a model's name or a checkpoint, and a folder of data, to a finished run."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from aeroedge.core.contract import MAX_INPUT_SIDE, InputSpec
from aeroedge.core.errors import DeviceError, InputError, ModelError
from aeroedge.core.files import sha256_of
from aeroedge.core.letterbox import fitting_size_hw
from aeroedge.core.option_names import option
from aeroedge.core.progress import Progress, silent
from aeroedge.data import scenes
from aeroedge.data.dataset import Dataset, ids_by_name
from aeroedge.data.folder import TrainingData, find_splits, read_for_training
from aeroedge.data.formats.split_names import UNNAMED
from aeroedge.models.catalog import BUNDLED, CATALOG, Architecture, checkpoint_path
from aeroedge.models.checkpoint import Checkpoint, Description
from aeroedge.models.network import Network
from aeroedge.training.distributed import World, join_world
from aeroedge.training.learner import Learner
from aeroedge.training.loop import Loop
from aeroedge.training.process_settings import fast_process_settings
from aeroedge.training.run_folder import BEST, LAST, HistoryPoint, MapScores, RunState, load_state, locked
from aeroedge.training.settings import Settings, settings_for

_MAX_SCENE_SIDE = 2048
_FIRST_SCENE_SEED = 1_000_000  # far from the seeds of the demo and the tests
_HASH_DIGITS = 16


@dataclass(frozen=True)
class TrainingRun:
    best: Path  # the checkpoint that scored the highest mAP50-95, the starting one included
    last: Path
    history: list[HistoryPoint]  # empty in all processes but the first
    start_scores: MapScores | None = None  # before fine-tuning


@dataclass(frozen=True)
class _Setup:
    """All that a run needs before its network is made."""

    start: Checkpoint | None  # the one to fine-tune
    architecture: Architecture
    settings: Settings
    data: TrainingData
    world: World
    folder: Path
    state: RunState
    saved_tensors: dict[str, Tensor]  # empty unless the run is resumed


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
    on_point: Callable[[HistoryPoint], None] = lambda _: None,
) -> TrainingRun:
    """Train an architecture from scratch, or fine-tune a checkpoint. The same call again resumes where it stopped.

    `output` defaults to runs/NAME. `settings` change the recipe, as in {"epochs": 50}; docs/training.md lists them.
    """
    folder = Path(output) if output else Path("runs", Path(model).stem)
    overrides = {name: value for name, value in (settings or {}).items() if value is not None}
    with _set_up(model, data, folder, val=val, overrides=overrides, device=device) as setup:
        if setup.world.is_main:
            _announce(setup, on_note)
        try:
            with fast_process_settings(setup.world.device):
                _run(setup, progress, on_note, on_point)
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                f"The GPU has too little memory for a batch of {setup.settings.batch}. "
                f"Lower {option('batch')}, or set {option('crop', 512)}."
            ) from error
    history = setup.state.history if setup.world.is_main else []
    return TrainingRun(best=folder / BEST, last=folder / LAST, history=history, start_scores=setup.state.start_scores)


@contextmanager
def _set_up(
    model: str | Path, data: str | Path, folder: Path, *, val: str | Path | None, overrides: dict[str, Any], device: str
) -> Iterator[_Setup]:
    """It holds the process group, the folder's lock and any generated scenes until the run ends."""
    start = _starting_checkpoint(model)
    settings = _choose_settings(str(model), start, overrides)
    architecture = _choose_architecture(str(model), start, settings)
    if architecture.name == "aerolight" and "nms" in overrides:
        raise InputError("AeroLight always has NMS, so `nms` is for Aero-YOLO26 only. Leave it out.")
    with ExitStack() as stack:
        world = stack.enter_context(join_world(device))
        if settings.batch % world.size != 0:
            raise InputError(
                f"A batch of {settings.batch} cannot be shared by {world.size} processes. Give a multiple."
            )
        datasets = read_for_training(data, val)
        if settings.crop and "size_hw" not in overrides:  # crops are meant to keep the images' own scale
            size_hw = _median_size_hw(datasets.train, min_side=settings.crop)
            settings = _choose_settings(str(model), start, overrides | {"size_hw": size_hw})

        job = _describe_job(model, settings, world, datasets)
        if world.is_main:
            stack.enter_context(locked(folder))
        state, saved_tensors = load_state(folder, job)
        if world.broadcast(state.steps) != state.steps:
            raise InputError(f"{folder} differs between the machines. Share it, or copy the first one's to the others.")

        if settings.generated:
            scenes_folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            datasets = datasets._replace(train=_with_scenes(datasets.train, settings, scenes_folder))
        yield _Setup(
            start=start,
            architecture=architecture,
            settings=settings,
            data=datasets,
            world=world,
            folder=folder,
            state=state,
            saved_tensors=saved_tensors,
        )


def _announce(setup: _Setup, on_note: Callable[[str], None]) -> None:
    height, width = setup.settings.size_hw
    train_set, val_set, val_origin = setup.data
    on_note(
        f"{setup.architecture.name} at {width}x{height} on {setup.world.size} x {setup.world.device.type}: "
        f"{len(train_set.samples)} {train_set.format} images with {train_set.object_counts.sum()} objects of "
        f"{len(train_set.class_names)} classes. Validating on {len(val_set.samples)} ({val_origin})."
    )
    if not setup.saved_tensors:
        return
    if setup.state.done < 1:
        on_note(f"Resuming {setup.folder} at {setup.state.done:.1%}.")
    else:
        on_note(f"{setup.folder} has finished.")


def _run(
    setup: _Setup, progress: Progress, on_note: Callable[[str], None], on_point: Callable[[HistoryPoint], None]
) -> None:
    spec = InputSpec(setup.settings.size_hw, pad_color=CATALOG[setup.architecture.name].pad_color)
    description = Description(architecture=setup.architecture, class_names=setup.data.train.class_names, input=spec)
    loop = Loop(
        learner=_make_learner(setup),
        description=description,
        settings=setup.settings,
        world=setup.world,
        train_set=setup.data.train,
        val_set=setup.data.val,
        folder=setup.folder,
        state=setup.state,
        progress=progress,
        on_point=on_point,
    )
    if setup.world.is_main:
        if setup.start is not None and setup.state.steps == 0:
            progress("Scoring the starting weights", 0, 1)
            loop.score_starting_weights()
            progress("Scoring the starting weights", 1, 1)
        if scores := setup.state.start_scores:
            on_note(f"Before training: mAP50 {scores.map50:.1%}, mAP50-95 {scores.map50_95:.1%}.")
    loop.run()


def _make_learner(setup: _Setup) -> Learner:
    class_names = setup.data.train.class_names
    network = setup.architecture.network(len(class_names), setup.settings.seed)
    if setup.start is not None:
        _copy_weights(setup.start, network, class_names)
    learner = Learner(network, setup.settings, setup.world)
    if setup.saved_tensors:
        learner.restore(setup.saved_tensors)
    return learner


def _starting_checkpoint(model: str | Path) -> Checkpoint | None:
    """None for an architecture that is trained from scratch."""
    if model in CATALOG:
        return None
    if path := checkpoint_path(model):
        return Checkpoint.load(path)
    raise ModelError(
        f"Cannot train {model}. Give {', '.join([*CATALOG, *BUNDLED])}, or a checkpoint from aeroedge train."
    )


def _choose_settings(model: str, start: Checkpoint | None, overrides: dict[str, Any]) -> Settings:
    """The recipe with the overrides, and with sizes rounded up to what a network takes."""
    if start is None:
        settings = settings_for(model, overrides)
        if settings.freeze:
            raise InputError(f"{model} is untrained, and `freeze` needs a checkpoint. Give one, or leave it out.")
    elif overrides.get("without"):
        raise InputError(f"{model} is a checkpoint, whose architecture is fixed. Leave {option('without')} out.")
    else:
        architecture = start.description.architecture
        inherited = {"size_hw": start.description.input.size_hw, "nms": architecture.nms}
        settings = settings_for(architecture.name, inherited | overrides)
    crop = None
    if settings.crop:
        crop, _ = fitting_size_hw((settings.crop, settings.crop))
    return msgspec.structs.replace(settings, size_hw=fitting_size_hw(settings.size_hw), crop=crop)


def _choose_architecture(model: str, start: Checkpoint | None, settings: Settings) -> Architecture:
    if start is None:
        return Architecture(model, settings.without, settings.nms)
    return msgspec.structs.replace(start.description.architecture, nms=settings.nms)


def _median_size_hw(dataset: Dataset, min_side: int) -> Sequence[int]:
    median_hw = np.median([sample.size_hw for sample in dataset.samples], axis=0)
    return median_hw.clip(min_side, MAX_INPUT_SIDE).astype(int).tolist()


def _describe_job(model: str | Path, settings: Settings, world: World, datasets: TrainingData) -> dict[str, Any]:
    """It names no path: it goes into the checkpoints, and a run may resume on another machine."""
    path = checkpoint_path(model)
    job = {
        "model": sha256_of(path)[:_HASH_DIGITS] if path else model,
        "data": _hash_of_labels([datasets.train, datasets.val])[:_HASH_DIGITS],
        "processes": world.size,
    }
    # By way of JSON, so that it equals a job that is read back: tuples become lists.
    return job | msgspec.json.decode(msgspec.json.encode(settings))


def _hash_of_labels(datasets: Sequence[Dataset]) -> str:
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(repr(dataset.class_names).encode())
        for sample in dataset.samples:
            digest.update(repr((sample.path.name, sample.size_hw)).encode())
            for array in (sample.xyxy, sample.class_id, sample.is_crowd, sample.ignored_xyxy):
                digest.update(array.tobytes())
    return digest.hexdigest()


def _with_scenes(dataset: Dataset, settings: Settings, folder: Path) -> Dataset:
    """With generated scenes added, whose files are written to `folder`."""
    scene_class_ids = ids_by_name(scenes.CLASS_NAMES, among=dataset.class_names)
    if (scene_class_ids < 0).any():
        raise InputError(
            f"Generated scenes show {' and '.join(scenes.CLASS_NAMES)}, and the data has "
            f"{', '.join(dataset.class_names)}. Leave `generated` out."
        )
    height, width = settings.size_hw
    size_hw = (min(height, _MAX_SCENE_SIDE), min(width, _MAX_SCENE_SIDE))
    scenes.write_scenes(folder, count=settings.generated, size_hw=size_hw, first_seed=_FIRST_SCENE_SEED)
    read_scenes = find_splits(folder)[UNNAMED]
    generated = read_scenes().with_classes(dataset.class_names)
    return replace(dataset, samples=[*dataset.samples, *generated.samples])


def _copy_weights(start: Checkpoint, network: Network, class_names: tuple[str, ...]) -> None:
    """A class that the checkpoint knows by name keeps its weights. A new one keeps those that `network` has."""
    old_id_of = ids_by_name(class_names, among=start.description.class_names)
    new_ids = np.flatnonzero(old_id_of >= 0).tolist()
    old_ids = old_id_of[new_ids].tolist()
    weights = network.state_dict()  # these share the network's memory
    old_tensors = start.network.state_dict()
    for name in weights:
        old_weights = old_tensors[_name_in(start.network, name, network)]
        has_row_per_class = ".classes." in name
        if has_row_per_class:
            weights[name][new_ids] = old_weights[old_ids]
        else:
            weights[name].copy_(old_weights)


def _name_in(old: Network, name: str, new: Network) -> str:
    """The old network's name for a tensor of the new one. They differ when only one of the two needs NMS."""
    if old.needs_nms:  # its only head starts both of the new ones
        return name.replace("teacher.", "head.")
    if new.needs_nms:  # the teacher is the one-to-many head
        return name.replace("head.", "teacher.")
    return name
