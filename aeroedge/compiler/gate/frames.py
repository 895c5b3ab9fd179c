"""The frames that a build tries its engines on. Calibration sees none of them."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import require
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.manifest import CHECK_FRAMES, EngineFolder
from aeroedge.data.dataset import Dataset
from aeroedge.evaluation.classes import ClassMap
from aeroedge.runtime.preprocess import RgbResizer, host_size_hw
from aeroedge.runtime.tiles import Tiling
from aeroedge.video.sources.sampling import spread

_STORED_FRAMES = 16  # kept in the engine folder if the user asks, to gate graphs that are made later


@dataclass(frozen=True)
class GateFrames:
    """Either a labelled set, which is read as it is needed, or a few BGR images."""

    described: str
    labelled: Dataset | None = None
    unlabelled: Sequence[np.ndarray] = ()
    classes: ClassMap | None = None  # goes with `labelled`
    tiling: Tiling | None = None  # likewise: the engine will search such images in tiles
    stored_at: Path | None = None

    @property
    def are_new(self) -> bool:
        return self.stored_at is None

    def __len__(self) -> int:
        return len(self.labelled.samples if self.labelled else self.unlabelled)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._image, range(len(self)))

    def sample(self, count: int) -> Iterator[np.ndarray]:
        """What single passes of the network would see."""
        frames = (as_frame(self._image(position)) for position in spread(len(self), count))
        return (frame.planes[0] for frame in (some_tiles(frames, self.tiling, 1) if self.tiling else frames))

    def _image(self, position: int) -> np.ndarray:
        return self.labelled.samples[position].read() if self.labelled else self.unlabelled[position]

    def save(self, path: Path, spec: InputSpec) -> None:
        if self.stored_at:  # as they are: JPEG loses a little each time
            shutil.copyfile(self.stored_at, path)
        else:
            images = shrunk(map(as_frame, self.sample(_STORED_FRAMES)), spec)
            np.savez(path, *(require("cv2", "opencv").imencode(".jpg", image)[1] for image in images))

    @staticmethod
    def from_folder(folder: EngineFolder) -> "GateFrames":
        path = folder.file(CHECK_FRAMES)
        images = _read_frames(path)
        return GateFrames(f"the folder's {len(images)} check frames", unlabelled=images, stored_at=path)


def _read_frames(path: Path) -> list[np.ndarray]:
    cv2 = require("cv2", "opencv")
    with np.load(path) as stored:
        return [cv2.imdecode(encoded, cv2.IMREAD_COLOR) for encoded in stored.values()]


def some_tiles(frames: Iterable[Frame], tiling: Tiling, most_each: int) -> Iterator[Frame]:
    """From other places in each frame, and the same on every run."""
    rng = np.random.default_rng(0)
    for frame in frames:
        for region in rng.permutation(tiling.regions(host_size_hw(frame)))[:most_each].tolist():
            yield frame.cropped(*region)


def shrunk(frames: Iterable[Frame], spec: InputSpec) -> Iterator[np.ndarray]:
    """BGR, at the size at which the network sees them."""
    resize = RgbResizer()
    return (np.dstack(resize(frame, spec.letterbox(host_size_hw(frame)).content_hw)[::-1]) for frame in frames)
