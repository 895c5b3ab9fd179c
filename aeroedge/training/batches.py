"""The run's endless stream of batches. A batch depends only on the seed and its place, so a run can resume anywhere."""

import itertools
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from aeroedge.core.letterbox import SIDE_MULTIPLE
from aeroedge.data.dataset import Sample
from aeroedge.training.assignment import Targets, make_targets
from aeroedge.training.augment import augment
from aeroedge.training.class_balance import ClassBalance
from aeroedge.training.settings import Settings

_MIN_FRAMES_FOR_NORMS = 4  # the batch statistics of fewer describe their scene, and not the data
_MIN_FINISH_SIDE = 2 * SIDE_MULTIPLE

# Each goes into a generator's seed, so that the order and the augmentation draw unrelated numbers.
_ORDER_STREAM = 0
_AUGMENT_STREAM = 1


class Batch(NamedTuple):
    images: torch.Tensor  # (batch, height, width, 3) uint8 RGB
    targets: Targets

    def pinned(self) -> "Batch":
        images = self.images.pin_memory()
        targets = Targets._make(tensor.pin_memory() for tensor in self.targets)
        return Batch(images, targets)

    def to(self, device: torch.device) -> "Batch":
        images = self.images.to(device, non_blocking=True)
        targets = Targets._make(tensor.to(device, non_blocking=True) for tensor in self.targets)
        return Batch(images, targets)


class Phase(NamedTuple):
    until: float  # the share of the run at which it ends
    canvas_hw: tuple[int, int]
    batch_size: int  # for each process
    settings: Settings
    frozen_norms: bool = False


def phases_of(settings: Settings, processes: int) -> list[Phase]:
    """The main phase, then a finish on plain, whole frames: pooling and attention behave differently on anything else.

    After crops, the finish takes no more pixels a step than they did: fewer frames, or as much of one as fits.
    """
    height, width = settings.size_hw
    batch_size = settings.batch // processes
    crop_hw = (min(height, settings.crop), min(width, settings.crop)) if settings.crop else (height, width)
    main = Phase(until=1 - settings.finish, canvas_hw=crop_hw, batch_size=batch_size, settings=settings)

    frames_that_fit = batch_size * crop_hw[0] * crop_hw[1] / (height * width)
    side_share = min(1, frames_that_fit) ** 0.5
    finish = Phase(
        until=1,
        canvas_hw=(_valid_side(height * side_share), _valid_side(width * side_share)),
        batch_size=max(1, int(frames_that_fit)),
        settings=msgspec.structs.replace(settings, mosaic=0.0, mixup=0.0, rotate=0.0, zoom=settings.zoom**0.5),
        frozen_norms=frames_that_fit < min(batch_size, _MIN_FRAMES_FOR_NORMS),
    )
    return [main, finish]


def _valid_side(side: float) -> int:
    """Rounded down to what a network takes."""
    return max(_MIN_FINISH_SIDE, int(side / SIDE_MULTIPLE) * SIDE_MULTIPLE)


class Batches:
    def __init__(
        self, samples: Sequence[Sample], phase: Phase, strides: tuple[int, ...], pad_color: tuple[int, int, int]
    ) -> None:
        self._samples = samples
        self._phase = phase
        self._strides = strides
        self._pad_color = pad_color
        self._balance = ClassBalance.of(samples, phase.settings.balance)
        self._order_of_epoch = lru_cache(maxsize=4)(self._draw_order)  # the threads may be in several epochs at once

    def _draw_order(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._phase.settings.seed, _ORDER_STREAM, epoch])
        return self._balance.epoch_order(rng)

    def _sample_at(self, position: int) -> Sample:
        epoch, position_in_epoch = divmod(position, len(self._samples))
        order = self._order_of_epoch(epoch)
        return self._samples[order[position_in_epoch]]

    def at(self, start: int) -> Batch:
        """The batch that begins `start` images into the run. Each epoch has a new order."""
        canvas_hw = self._phase.canvas_hw
        settings = self._phase.settings
        samples = [self._sample_at(position) for position in range(start, start + self._phase.batch_size)]
        rng = np.random.default_rng([settings.seed, _AUGMENT_STREAM, start])
        images, labels = augment(samples, canvas_hw, settings, self._pad_color, rng, self._balance.class_weights)
        targets = make_targets(labels, canvas_hw, self._strides, settings.small_target_aware)
        return Batch(torch.from_numpy(images), targets)

    def stream(self, start: int, step: int, threads: int, device: torch.device) -> Generator[Batch, None, None]:
        """The batches at `start`, `start + step` and so on. Threads suffice to prefetch, as OpenCV releases the GIL."""

        def prepare(position: int) -> Batch:
            if device.type != "cuda":
                return self.at(position)
            with torch.cuda.device(device):  # a new thread starts on GPU 0
                return self.at(position).pinned()

        positions = itertools.count(start, step)
        with ThreadPoolExecutor(threads) as pool:
            pending = deque(pool.submit(prepare, next(positions)) for _ in range(threads))
            for position in positions:
                pending.append(pool.submit(prepare, position))
                yield pending.popleft().result().to(device)
