"""The frames on which a build measures its engines' accuracy. Calibration sees none of them."""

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

    description: str  # for messages and the manifest, such as "8 labelled images"
    labelled: Dataset | None = None
    unlabelled: Sequence[np.ndarray] = ()
    classes: ClassMap | None = None  # with `labelled`: how the model's classes map to the labels'
    tiling: Tiling | None = None  # with `labelled`, if the engine will search such images in tiles
    stored_at: Path | None = None  # the file, if they are an engine folder's check frames

    @staticmethod
    def from_folder(folder: EngineFolder) -> "GateFrames":
        cv2 = require("cv2", "opencv")
        path = folder.file(CHECK_FRAMES)
        with np.load(path) as jpegs:
            images = [cv2.imdecode(jpeg, cv2.IMREAD_COLOR) for jpeg in jpegs.values()]
        return GateFrames(f"the folder's {len(images)} check frames", unlabelled=images, stored_at=path)

    @property
    def are_new(self) -> bool:
        """Whether they were given to this build, and not kept from an earlier one."""
        return self.stored_at is None

    def __len__(self) -> int:
        return len(self.labelled.samples if self.labelled else self.unlabelled)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._image, range(len(self)))

    def sample(self, count: int) -> Iterator[np.ndarray]:
        """Up to `count` evenly spread BGR images, each for one pass of the network. With a tiling, they are tiles."""
        frames: Iterator[Frame] = (as_frame(self._image(position)) for position in spread(len(self), count))
        if self.tiling:
            frames = random_tiles(frames, self.tiling, tiles_per_frame=1)
        return (frame.planes[0] for frame in frames)

    def save(self, path: Path, spec: InputSpec) -> None:
        if self.stored_at:  # copied, since JPEG would lose a little each time
            shutil.copyfile(self.stored_at, path)
            return
        cv2 = require("cv2", "opencv")
        frames = map(as_frame, self.sample(_STORED_FRAMES))
        jpegs = [cv2.imencode(".jpg", image)[1] for image in resized_for_network(frames, spec)]
        np.savez(path, *jpegs)

    def _image(self, position: int) -> np.ndarray:
        if self.labelled:
            return self.labelled.samples[position].read()
        return self.unlabelled[position]


def random_tiles(frames: Iterable[Frame], tiling: Tiling, tiles_per_frame: int) -> Iterator[Frame]:
    """Up to that many tiles of each frame. Their places differ from frame to frame, and are the same on every run."""
    rng = np.random.default_rng(0)
    for frame in frames:
        regions = rng.permutation(tiling.regions(host_size_hw(frame)))
        for region in regions[:tiles_per_frame].tolist():
            yield frame.cropped(*region)


def resized_for_network(frames: Iterable[Frame], spec: InputSpec) -> Iterator[np.ndarray]:
    """BGR images at the size at which the network sees them, without the letterbox's padding."""
    resize = RgbResizer()
    for frame in frames:
        content_hw = spec.letterbox(host_size_hw(frame)).content_hw
        rgb_planes = resize(frame, content_hw)
        yield np.dstack(rgb_planes[::-1])
