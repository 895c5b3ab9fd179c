"""The frames that a build tries its engines on. Calibration sees none of them."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aeroedge.compiler.importing.source import Source
from aeroedge.core.contract import Contract, InputSpec
from aeroedge.core.detections import Detections
from aeroedge.core.errors import require
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.letterbox import fit
from aeroedge.core.manifest import CHECK_BOXES, CHECK_FRAMES, EngineFolder
from aeroedge.data.dataset import Dataset
from aeroedge.evaluation.scores import FOR_SCORING
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.cpu import host_detector
from aeroedge.runtime.preprocess import RgbResizer, host_size_hw
from aeroedge.video.sampling import spread

_STORED_FRAMES = 16  # kept in the engine folder, for the next machine that builds it


@dataclass(frozen=True)
class GateFrames:
    """Either a labelled set, which is read as it is needed, or a few BGR images."""

    described: str
    labelled: Dataset | None = None
    unlabelled: Sequence[np.ndarray] = ()
    stored_at: Path | None = None
    expected: Sequence[Detections] = ()  # the float model's, from the machine that first built the folder

    def __len__(self) -> int:
        return len(self.labelled.samples if self.labelled else self.unlabelled)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.sample(len(self))

    def sample(self, count: int) -> Iterator[np.ndarray]:
        for position in spread(len(self), count):
            yield self.labelled.samples[position].read() if self.labelled else self.unlabelled[position]

    def save(self, folder: Path, source: Source) -> None:
        """Write the check frames, and what the float model finds in them."""
        if self.stored_at:  # as they are: JPEG loses a little each time
            shutil.copyfile(self.stored_at, folder / CHECK_FRAMES)
        else:
            images = shrunk(map(as_frame, self.sample(_STORED_FRAMES)), source.contract.input)
            np.savez(folder / CHECK_FRAMES, *(require("cv2", "opencv").imencode(".jpg", x)[1] for x in images))
        if not (found := self.expected):
            detect = host_detector(cpu_network(source.model.SerializeToString()), source.contract, FOR_SCORING)
            found = list(map(detect, _read_frames(folder / CHECK_FRAMES)))
        np.savez(folder / CHECK_BOXES, *(np.c_[x.xyxy, x.confidence, x.class_id].astype(np.float32) for x in found))

    @staticmethod
    def from_folder(folder: EngineFolder, contract: Contract) -> "GateFrames":
        """Its stored boxes hold only for the size and the classes that it was built with."""
        images, expected = _read_frames(path := folder.file(CHECK_FRAMES)), []
        if CHECK_BOXES in folder.manifest.sha256 and folder.manifest.contract.dense() == contract:
            with np.load(folder.file(CHECK_BOXES)) as stored:
                expected = [Detections(x[:, :4], x[:, 4], x[:, 5].astype(np.int32)) for x in stored.values()]
        described = f"the folder's {len(images)} check frames{' and their stored boxes' * bool(expected)}"
        return GateFrames(described, unlabelled=images, stored_at=path, expected=expected)


def _read_frames(path: Path) -> list[np.ndarray]:
    cv2 = require("cv2", "opencv")
    with np.load(path) as stored:
        return [cv2.imdecode(encoded, cv2.IMREAD_COLOR) for encoded in stored.values()]


def shrunk(frames: Iterable[Frame], spec: InputSpec) -> Iterator[np.ndarray]:
    """BGR, at the size at which the network sees them."""
    resize = RgbResizer()
    return (np.dstack(resize(frame, fit(host_size_hw(frame), spec.size_hw).content_hw)[::-1]) for frame in frames)
