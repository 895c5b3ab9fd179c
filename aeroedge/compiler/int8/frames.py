"""The frames that calibration reads."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from aeroedge.compiler.gate.frames import shrunk, some_tiles
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import InputError
from aeroedge.core.files import sha256_of
from aeroedge.core.frame import Frame, as_frame
from aeroedge.runtime.preprocess import Preprocessor
from aeroedge.runtime.tiles import Tiling
from aeroedge.video.sources.opening import FrameSource
from aeroedge.video.sources.sampling import spread

_MOST_HELD_OUT, _MOST_TILES_EACH = 32, 8
_LEAST_CONTRAST = 2.0  # grey levels of standard deviation; under this a frame is a lens cap or a fade
_DIM_SPAN = 128  # grey levels between a frame's 1st and 99th percentiles


class CalibrationData:
    """Frames spread evenly over a folder or a video. A few among them are held out, to try the engine on.

    Every other dim frame is stretched to full contrast: ranges from dusk or fog alone would clip all of daylight.
    With a `tiling`, tiles of the frames stand in for them.
    """

    def __init__(
        self, frames: FrameSource, path: Path, spec: InputSpec, max_frames: int, tiling: Tiling | None = None
    ) -> None:
        if max_frames < 1:
            raise InputError(f"The number of calibration frames is {max_frames}. It must be 1 or more.")
        held_count = min(_MOST_HELD_OUT, len(frames) // 5)
        self._path, self._spec = path, spec
        self._source = frames.sample(max_frames + held_count)
        self._held = set(spread(len(self._source), held_count))
        self._tiling = tiling
        self._tiles_each = min(max(max_frames // len(self._source), 1), _MOST_TILES_EACH) if tiling else 1
        self.count = (len(self._source) - held_count) * self._tiles_each  # at most

    @cached_property
    def sha256(self) -> str:
        files = list(map(sha256_of, self._source.files))
        tiles = [self._tiling.overlap_px] if self._tiling else []
        return hashlib.sha256(repr((self.count, len(self._held), files, *tiles)).encode()).hexdigest()

    def held_out(self) -> list[np.ndarray]:
        return list(self._images(held=True))

    def inputs(self, held: bool = False) -> Iterator[np.ndarray]:
        """As the runtime would hand them to the network: one buffer, filled again."""
        preprocess, usable = Preprocessor(self._spec), False
        for image in self._images(held):
            usable = True
            preprocess(as_frame(image))
            yield preprocess.images
        if not (usable or held):
            raise InputError(
                f"All {self.count} frames taken from {self._path} are black or blank, and would give useless ranges. "
                "Calibrate on a few hundred frames like those that the drone will see."
            )

    def _images(self, held: bool) -> Iterator[np.ndarray]:
        """BGR, at the network's size. Blank frames are left out."""
        frames: Iterator[Frame] = (
            frame for position, frame in enumerate(self._source) if (position in self._held) == held
        )
        if self._tiling:
            frames = some_tiles(frames, self._tiling, self._tiles_each)
        dim_frames = 0
        for image in shrunk(frames, self._spec):
            sample = image[::4, ::4].reshape(-1, 3)
            if sample.std(axis=0).max() >= _LEAST_CONTRAST:
                low, high = np.percentile(sample, (1, 99))
                dim_frames += (is_dim := 0 < high - low < _DIM_SPAN)
                if is_dim and dim_frames % 2:
                    image = np.interp(np.arange(256), (low, high), (0, 255)).astype(np.uint8)[image]
                yield image
