"""The frames that calibration reads."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from aeroedge.compiler.gate.frames import random_tiles, resized_for_network
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import InputError
from aeroedge.core.files import sha256_of
from aeroedge.core.frame import Frame, as_frame
from aeroedge.runtime.preprocess import Preprocessor
from aeroedge.runtime.tiles import Tiling
from aeroedge.video.sources.opening import FrameSource
from aeroedge.video.sources.sampling import spread

_HOLD_OUT_ONE_IN = 5
_MAX_HELD_OUT = 32
_MAX_TILES_PER_FRAME = 8
_PIXEL_STEP = 4  # contrast is measured on every fourth row and column
_MIN_CONTRAST = 2.0  # grey levels of standard deviation; under this a frame is a lens cap or a fade
_DIM_SPAN = 128  # a frame is dim if it has fewer grey levels between its 1st and 99th percentiles


class CalibrationData:
    """Frames spread evenly over a folder or a video. A few among them are held out, to test the engine on.

    Every other dim frame is stretched to full contrast: ranges from dusk or fog alone would clip all of daylight.
    With a `tiling`, tiles of the frames are used in their place.
    """

    def __init__(
        self, frames: FrameSource, path: Path, spec: InputSpec, max_frames: int, tiling: Tiling | None = None
    ) -> None:
        check_max_frames(max_frames)
        self._path = path
        self._spec = spec
        self._tiling = tiling
        held_out_count = min(_MAX_HELD_OUT, len(frames) // _HOLD_OUT_ONE_IN)
        self._frames = frames.sample(max_frames + held_out_count)
        self._held_out_positions = set(spread(len(self._frames), held_out_count))
        self._tiles_per_frame = 1
        if tiling:
            self._tiles_per_frame = min(max(max_frames // len(self._frames), 1), _MAX_TILES_PER_FRAME)
        # An upper bound: blank frames are skipped, and a small frame has fewer tiles.
        self.count = (len(self._frames) - held_out_count) * self._tiles_per_frame

    @cached_property
    def sha256(self) -> str:
        """Of the files and of how they are sampled. Tables store it, so what goes into it must not change."""
        file_hashes = [sha256_of(file) for file in self._frames.files]
        identity: list[object] = [self.count, len(self._held_out_positions), file_hashes]
        if self._tiling:
            identity.append(self._tiling.overlap_px)
        return hashlib.sha256(repr(tuple(identity)).encode()).hexdigest()

    def held_out(self) -> list[np.ndarray]:
        """BGR images."""
        return list(self._images(held_out=True))

    def inputs(self, held_out: bool = False) -> Iterator[np.ndarray]:
        """Network inputs for calibration, or else the held-out ones. Each overwrites the one before it."""
        preprocess = Preprocessor(self._spec)
        found_any = False
        for image in self._images(held_out):
            found_any = True
            preprocess(as_frame(image))
            yield preprocess.images
        if not found_any and not held_out:
            raise InputError(
                f"All {self.count} frames taken from {self._path} are black or blank, and would give useless ranges. "
                "Calibrate on a few hundred frames like those that the drone will see."
            )

    def _images(self, held_out: bool) -> Iterator[np.ndarray]:
        """BGR, at the network's size. Blank frames are left out."""
        frames = self._select_frames(held_out)
        if self._tiling:
            frames = random_tiles(frames, self._tiling, self._tiles_per_frame)
        dim_count = 0
        for image in resized_for_network(frames, self._spec):
            pixels = image[::_PIXEL_STEP, ::_PIXEL_STEP].reshape(-1, 3)
            is_blank = pixels.std(axis=0).max() < _MIN_CONTRAST
            if is_blank:
                continue
            darkest, brightest = np.percentile(pixels, (1, 99))
            is_dim = 0 < brightest - darkest < _DIM_SPAN
            if is_dim:
                dim_count += 1
                if dim_count % 2 == 1:
                    image = _stretch_contrast(image, darkest, brightest)
            yield image

    def _select_frames(self, held_out: bool) -> Iterator[Frame]:
        for position, frame in enumerate(self._frames):
            is_held_out = position in self._held_out_positions
            if is_held_out == held_out:
                yield frame


def check_max_frames(max_frames: int) -> None:
    if max_frames < 1:
        raise InputError(f"The number of calibration frames is {max_frames}. It must be 1 or more.")


def _stretch_contrast(image: np.ndarray, darkest: float, brightest: float) -> np.ndarray:
    lookup_table = np.interp(np.arange(256), (darkest, brightest), (0, 255)).astype(np.uint8)
    return lookup_table[image]
