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
from aeroedge.training.rarity import Rarity
from aeroedge.training.settings import Settings

_FEWEST_FOR_NORMS = 4  # frames; the statistics of fewer describe their scene, and not the data


class Batch(NamedTuple):
    images: torch.Tensor  # (batch, height, width, 3) uint8 RGB
    targets: Targets

    def pinned(self) -> "Batch":
        return Batch(self.images.pin_memory(), Targets(*(part.pin_memory() for part in self.targets)))

    def to(self, device: torch.device) -> "Batch":
        images, *targets = (part.to(device, non_blocking=True) for part in (self.images, *self.targets))
        return Batch(images, Targets(*targets))


class Phase(NamedTuple):
    until: float  # the share of the run at which it ends
    canvas_hw: tuple[int, int]
    batch: int  # for each process
    settings: Settings
    frozen_norms: bool = False


def phases_of(settings: Settings, processes: int) -> list[Phase]:
    """The main phase, then a finish on plain, whole frames: pooling and attention behave differently on anything else.

    After crops, the finish takes no more pixels a step than they did: fewer frames, or as much of one as fits.
    """
    (height, width), batch = settings.size_hw, settings.batch // processes
    crop_hw = (min(height, settings.crop or height), min(width, settings.crop or width))
    frames_that_fit = batch * crop_hw[0] * crop_hw[1] / (height * width)
    shrink = min(1, frames_that_fit) ** 0.5
    height, width = (max(2, int(side * shrink / SIDE_MULTIPLE)) * SIDE_MULTIPLE for side in (height, width))
    plain = msgspec.structs.replace(settings, mosaic=0.0, mixup=0.0, zoom=settings.zoom**0.5)
    return [
        Phase(1 - settings.finish, crop_hw, batch, settings),
        Phase(1, (height, width), max(1, int(frames_that_fit)), plain, frames_that_fit < min(batch, _FEWEST_FOR_NORMS)),
    ]


class Batches:
    def __init__(
        self, samples: Sequence[Sample], phase: Phase, strides: tuple[int, ...], pad_color: tuple[int, int, int]
    ) -> None:
        self.samples, self.phase, self.strides, self.pad_color = samples, phase, strides, pad_color
        self._rarity = rarity = Rarity.of(samples, phase.settings.balance)
        seed = phase.settings.seed
        self._order_of = lru_cache(4)(lambda epoch: rarity.epoch_order(np.random.default_rng([seed, 0, epoch])))

    def at(self, start: int) -> Batch:
        """The batch that begins `start` images into the run. Each epoch has a new order."""
        _, canvas_hw, batch, settings, _ = self.phase
        places = (divmod(position, len(self.samples)) for position in range(start, start + batch))
        samples = [self.samples[self._order_of(epoch)[place]] for epoch, place in places]
        rng = np.random.default_rng([settings.seed, 1, start])
        images, labels = augment(samples, canvas_hw, settings, self.pad_color, rng, self._rarity.class_weights)
        return Batch(
            torch.from_numpy(images), make_targets(labels, canvas_hw, self.strides, settings.small_target_aware)
        )

    def stream(self, start: int, step: int, threads: int, device: torch.device) -> Generator[Batch, None, None]:
        """Threads are enough to work ahead, since OpenCV lets go of the interpreter."""

        def prepare(position: int) -> Batch:
            if device.type != "cuda":
                return self.at(position)
            with torch.cuda.device(device):  # a new thread starts on GPU 0
                return self.at(position).pinned()

        positions = itertools.count(start, step)
        with ThreadPoolExecutor(threads) as pool:
            ahead = deque(pool.submit(prepare, next(positions)) for _ in range(threads))
            for position in positions:
                ahead.append(pool.submit(prepare, position))
                yield ahead.popleft().result().to(device)
