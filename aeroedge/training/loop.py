"""The training loop: steps, and between them the points of the curves, validation and saving."""

import math
import time
from collections.abc import Callable
from contextlib import closing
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
from aeroedge.training.distributed import World
from aeroedge.training.learner import Learner
from aeroedge.training.run_folder import BEST, LAST, HistoryPoint, MapScores, RunState, save_state, write_history
from aeroedge.training.settings import Settings

SAVE_EVERY_S = 60
_CURVE_POINTS = 100
_PROGRESS_UNITS = 10_000
_DECIMALS = 5  # of the losses and scores that are recorded


class Loop:
    def __init__(
        self,
        *,
        learner: Learner,
        description: Description,
        settings: Settings,
        world: World,
        train_set: Dataset,
        val_set: Dataset,
        folder: Path,
        state: RunState,
        progress: Progress,
        on_point: Callable[[HistoryPoint], None],
    ) -> None:
        self.learner = learner
        self._description = description
        self._settings = settings
        self._world = world
        self._train_set = train_set
        self._val_set = val_set
        self._folder = folder
        self._state = state
        self._progress = progress
        self._on_point = on_point
        # As in RunState, but on the device, so that a step does not wait to read its loss.
        self._loss_sums = torch.tensor(state.loss_sums, device=world.device)
        self._saved_at_s = 0.0

    def score_starting_weights(self) -> None:
        """Call it before `run`. The starting weights are then the best, until a validation matches them."""
        scores = self._score()
        self._state.start_scores = scores
        save_state(self._folder, self._state, self.learner.state_tensors())
        self._save_checkpoint(BEST, epoch=0, scores=scores)

    def run(self) -> None:
        self._saved_at_s = time.monotonic()
        started_at_s = self._saved_at_s - self._state.elapsed_s  # as if the run had never been stopped
        self._between_steps()  # a resumed run may have been stopped while it validated
        for phase in phases_of(self._settings, self._world.size):
            if self._state.done < phase.until:
                self._run_phase(phase, started_at_s)

    def _run_phase(self, phase: Phase, started_at_s: float) -> None:
        state = self._state
        world = self._world
        step = self.learner.start_phase(phase)
        images_per_step = phase.batch_size * world.size
        batches = Batches(
            self._train_set.samples,
            phase,
            strides=self.learner.network.strides,
            pad_color=self._description.input.pad_color,
        )
        stream = batches.stream(
            start=state.images_seen + world.rank * phase.batch_size,
            step=images_per_step,
            threads=world.loader_threads,
            device=world.device,
        )
        with closing(stream):
            while state.done < phase.until:
                loss_parts = step(next(stream), state.steps, state.done)
                self._loss_sums[:-1] += loss_parts
                self._loss_sums[-1] += 1
                state.steps += 1
                state.images_seen += images_per_step
                # All processes go by one clock, so that they end a phase at the same step.
                state.elapsed_s = world.broadcast(time.monotonic() - started_at_s)
                state.done = self._fraction_done()
                self._between_steps()

    def _epochs_done(self) -> float:
        return self._state.images_seen / len(self._train_set.samples)

    def _fraction_done(self) -> float:
        """By epochs or by time, whichever is further along."""
        fractions = []
        if self._settings.epochs:
            fractions.append(self._epochs_done() / self._settings.epochs)
        if self._settings.minutes:
            fractions.append(self._state.elapsed_s / 60 / self._settings.minutes)
        return min(1, max(fractions))

    def _between_steps(self) -> None:
        """Report progress; and save, record a point and validate when each is due."""
        if not self._world.is_main:
            return
        self._progress("Training", int(self._state.done * _PROGRESS_UNITS), _PROGRESS_UNITS)
        max_validations = self._settings.epochs if self._settings.epochs else _CURVE_POINTS
        is_validation_due = self._is_due(times_per_run=min(self._settings.validations, max_validations))
        # The state is saved before a validation too, so that a stop during a long one loses no steps.
        if is_validation_due or time.monotonic() - self._saved_at_s > SAVE_EVERY_S:
            self._save_state()
        if is_validation_due or self._is_due(times_per_run=_CURVE_POINTS):
            point = self._record_point()
            if is_validation_due:
                self._validate(point)
                self._save_state()
            self._on_point(point)

    def _is_due(self, times_per_run: int) -> bool:
        """Whether the run has completed another of so many equal parts since the last point."""

        def parts_completed(fraction: float) -> int:
            return int(fraction * times_per_run + 1e-9)  # the product may come out a hair below a whole number

        return parts_completed(self._state.done) > parts_completed(self._state.recorded_at)

    def _read_loss_sums(self) -> list[float]:
        sums = self._loss_sums.tolist()
        if not all(map(math.isfinite, sums)):
            raise self._divergence_error()
        return sums

    def _divergence_error(self) -> ModelError:
        return ModelError(
            f"Training diverged by step {self._state.steps}: it gives NaN or infinity. "
            f"Start again in a new folder, with a learning_rate below {self._settings.learning_rate:g}."
        )

    def _record_point(self) -> HistoryPoint:
        box_sum, class_sum, distance_sum, steps = self._read_loss_sums()
        point = HistoryPoint(
            epoch=round(self._epochs_done(), 3),
            elapsed_s=round(self._state.elapsed_s, 1),
            box_loss=round(box_sum / steps, _DECIMALS),
            class_loss=round(class_sum / steps, _DECIMALS),
            distance_loss=round(distance_sum / steps, _DECIMALS),
        )
        self._state.history.append(point)
        self._state.recorded_at = self._state.done
        self._loss_sums.zero_()
        return point

    def _save_state(self) -> None:
        self._state.loss_sums = self._read_loss_sums()
        save_state(self._folder, self._state, self.learner.state_tensors())
        self._saved_at_s = time.monotonic()

    def _validate(self, point: HistoryPoint) -> None:
        """Fill in the point's scores, and write the checkpoints and the curves."""
        best_before = self._best_map50_95()
        scores = self._score()
        point.map50 = scores.map50
        point.map50_95 = scores.map50_95
        self._save_checkpoint(LAST, point.epoch, scores)
        if scores.map50_95 >= best_before:
            self._save_checkpoint(BEST, point.epoch, scores)
        write_history(self._folder, self._state.history)

    def _best_map50_95(self) -> float:
        scores = [point.map50_95 for point in self._state.history if point.map50_95 is not None]
        if self._state.start_scores is not None:
            scores.append(self._state.start_scores.map50_95)
        return max(scores, default=0)

    def _score(self) -> MapScores:
        """Of the averaged weights, as means over the scales."""
        by_scale = [self._score_at(scale) for scale in self._settings.scales]
        map50 = fmean(scores.map50 for scores in by_scale)
        map50_95 = fmean(scores.map50_95 for scores in by_scale)
        return MapScores(round(map50, _DECIMALS), round(map50_95, _DECIMALS))

    def _score_at(self, scale: float) -> Scores:
        checkpoint = Checkpoint(self._description, self.learner.averaged).at_size(self._settings.size_at(scale))
        detect = checkpoint_detector(checkpoint, FOR_SCORING, self._world.device)
        try:
            # There are too few frames to repay timing cuDNN's kernels.
            with torch.backends.cudnn.flags(enabled=True, benchmark=False):
                matches = match_dataset(detect, self._val_set)
        except EngineError as error:  # the decoder raises it for outputs that are not finite
            raise self._divergence_error() from error
        return score(matches, self._val_set.class_names)

    def _save_checkpoint(self, name: str, epoch: float, scores: MapScores) -> None:
        training = self._state.job | {"epoch": epoch, "map50": scores.map50, "map50_95": scores.map50_95}
        description = msgspec.structs.replace(self._description, training=training)
        Checkpoint(description, self.learner.averaged).save(self._folder / name)
