"""The frames that a build tries its engines on. Calibration sees none of them."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import require
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.letterbox import fit
from aeroedge.data.dataset import Dataset
from aeroedge.runtime.preprocess import RgbResizer, host_size_hw
from aeroedge.video.sampling import spread

_STORED_FRAMES = 16  # kept in the engine folder, for the next machine that builds it


@dataclass(frozen=True)
class Trial:
    """Either a labelled set, which is read as it is needed, or a few BGR images."""

    described: str
    labelled: Dataset | None = None
    unlabelled: Sequence[np.ndarray] = ()
    stored_at: Path | None = None

    def __len__(self) -> int:
        return len(self.labelled.samples if self.labelled else self.unlabelled)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.sample(len(self))

    def sample(self, count: int) -> Iterator[np.ndarray]:
        for position in spread(len(self), count):
            yield self.labelled.samples[position].read() if self.labelled else self.unlabelled[position]

    def save_check_frames(self, path: Path, spec: InputSpec) -> None:
        if self.stored_at:  # as they are: JPEG loses a little each time
            shutil.copyfile(self.stored_at, path)
            return
        cv2, images = require("cv2", "opencv"), shrunk(map(as_frame, self.sample(_STORED_FRAMES)), spec)
        np.savez(path, *(cv2.imencode(".jpg", image)[1] for image in images))

    @staticmethod
    def from_check_frames(path: Path) -> "Trial":
        cv2 = require("cv2", "opencv")
        with np.load(path) as stored:
            images = [cv2.imdecode(encoded, cv2.IMREAD_COLOR) for encoded in stored.values()]
        return Trial(f"the folder's {len(images)} check frames", unlabelled=images, stored_at=path)


def shrunk(frames: Iterable[Frame], spec: InputSpec) -> list[np.ndarray]:
    """BGR, at the size at which the network sees them."""
    resize = RgbResizer()
    return [np.dstack(resize(frame, fit(host_size_hw(frame), spec.size_hw).content_hw)[::-1]) for frame in frames]
