"""The training loop: steps, and between them the points of the curves, validation and saving."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import msgspec
import torch

from aeroedge.core.errors import EngineError, ModelError
from aeroedge.core.progress import Progress
from aeroedge.data.dataset import Dataset
from aeroedge.evaluation.scores import FOR_SCORING, Scores, match_dataset, score
from aeroedge.models.checkpoint import Checkpoint, Description
from aeroedge.models.detector import checkpoint_detector
from aeroedge.training.batches import Batches, Phase, phases_of
from aeroedge.training.learner import Learner
from aeroedge.training.run_folder import BEST, LAST, Point, RunState, save_state, write_history
from aeroedge.training.settings import Settings
from aeroedge.training.team import Team

SAVE_EVERY_S = 60
_CURVE_POINTS = 100
_PROGRESS_UNITS = 10_000


@dataclass
class Loop:
    learner: Learner
    description: Description
    settings: Settings
    team: Team
    train: Dataset
    val: Dataset
    folder: Path
    state: RunState
    progress: Progress
    on_point: Callable[[Point], None]

    def run(self) -> None:
        self._saved_at = time.monotonic()
        self._started_at = self._saved_at - self.state.elapsed_s
        self._loss_sums = torch.tensor(self.state.loss_sums, device=self.team.device)
        self._tend()  # the last run may have ended while it validated
        for phase in phases_of(self.settings, self.team.size):
            if self.state.done < phase.until:
                self._run_phase(phase)

    def score_the_start(self) -> None:
        """Call it before `run`. The starting weights are then the best, until a validation matches them."""
        self.state.start_scores = scores = self._score()
        save_state(self.folder, self.state, self.learner.tensors())
        self._save_checkpoint(BEST, 0, scores)

    def _run_phase(self, phase: Phase) -> None:
        state, team, settings = self.state, self.team, self.settings
        step, images_a_step = self.learner.stepper(phase), phase.batch * team.size
        batches = Batches(self.train.samples, phase, self.learner.network.strides, self.description.input.pad_color)
        first = state.images_seen + team.rank * phase.batch
        with closing(batches.stream(first, images_a_step, team.loader_threads, team.device)) as stream:
            while state.done < phase.until:
                self._loss_sums[:-1] += step(next(stream), state.steps, state.done)
                self._loss_sums[-1] += 1
                state.steps += 1
                state.images_seen += images_a_step
                state.elapsed_s = team.leaders(time.monotonic() - self._started_at)
                by_epochs = state.images_seen / len(self.train.samples) / (settings.epochs or math.inf)
                state.done = min(1, max(by_epochs, state.elapsed_s / 60 / (settings.minutes or math.inf)))
                self._tend()

    def _tend(self) -> None:
        if not self.team.leads:
            return
        self.progress("Training", int(self.state.done * _PROGRESS_UNITS), _PROGRESS_UNITS)
        validates = self._has_passed_one_of(min(self.settings.validations, self.settings.epochs or _CURVE_POINTS))
        if validates or time.monotonic() - self._saved_at > SAVE_EVERY_S:
            self._save()
        if validates or self._has_passed_one_of(_CURVE_POINTS):
            point = self._record()
            if validates:
                self._validate(point)
                self._save()
            self.on_point(point)

    def _has_passed_one_of(self, marks: int) -> bool:
        return int(self.state.done * marks + 1e-9) > int(self.state.recorded_at * marks + 1e-9)

    def _read_losses(self) -> list[float]:
        sums = self._loss_sums.tolist()
        if not all(map(math.isfinite, sums)):
            raise self._diverged()
        return sums

    def _diverged(self) -> ModelError:
        return ModelError(
            f"Training diverged by step {self.state.steps}: it gives NaN or infinity. "
            f"Start again in a new folder, with a learning_rate below {self.settings.learning_rate:g}."
        )

    def _record(self) -> Point:
        state, (*sums, steps) = self.state, self._read_losses()
        box, classes, distance = (round(total / steps, 5) for total in sums)
        epoch = round(state.images_seen / len(self.train.samples), 3)
        state.history.append(Point(epoch, round(state.elapsed_s, 1), box, classes, distance))
        state.recorded_at = state.done
        self._loss_sums.zero_()
        return state.history[-1]

    def _save(self) -> None:
        self.state.loss_sums = self._read_losses()
        save_state(self.folder, self.state, self.learner.tensors())
        self._saved_at = time.monotonic()

    def _validate(self, point: Point) -> None:
        to_beat = [earlier.map50_95 or 0 for earlier in self.state.history] + [(self.state.start_scores or (0, 0))[1]]
        point.map50, point.map50_95 = scores = self._score()
        for name in (LAST, BEST) if point.map50_95 >= max(to_beat) else (LAST,):
            self._save_checkpoint(name, point.epoch, scores)
        write_history(self.folder, self.state.history)

    def _score(self) -> tuple[float, float]:
        """mAP50 and mAP50-95 of the averaged weights, as means over the scales."""
        all_scores = list(map(self._score_at, self.settings.scales))
        map50, map50_95 = fmean(one.map50 for one in all_scores), fmean(one.map50_95 for one in all_scores)
        return round(map50, 5), round(map50_95, 5)

    def _score_at(self, scale: float) -> Scores:
        checkpoint = Checkpoint(self.description, self.learner.averaged).at_size(self.settings.size_at(scale))
        detect = checkpoint_detector(checkpoint, FOR_SCORING, self.team.device)
        try:
            # There are too few frames to repay timing cuDNN's kernels.
            with torch.backends.cudnn.flags(enabled=True, benchmark=False):
                return score(match_dataset(detect, self.val), self.val.class_names)
        except EngineError as error:
            raise self._diverged() from error

    def _save_checkpoint(self, name: str, epoch: float, scores: tuple[float, float]) -> None:
        training = self.state.job | {"epoch": epoch, "map50": scores[0], "map50_95": scores[1]}
        description = msgspec.structs.replace(self.description, training=training)
        Checkpoint(description, self.learner.averaged).save(self.folder / name)
