"""Results as files that appear whole. Each sink is a context manager that yields its write function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from math import isnan
from pathlib import Path

import msgspec
import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError, require
from aeroedge.core.files import whole_file
from aeroedge.core.letterbox import fit
from aeroedge.core.stamp import Stamp

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")
TICKS_PER_S = 90000
_SLIDES_PER_S = Fraction(5)  # for images, which have no time of their own
_BT601 = 6  # FFmpeg's AVColorSpace for the matrix that its conversion from BGR uses


def json_line(stamp: Stamp, found: Detections, class_names: Sequence[str]) -> bytes:
    columns = found.xyxy.astype(float).round(2), found.confidence.astype(float).round(4), found.class_id
    detections = [
        {"xyxy": xyxy, "confidence": confidence, "class_id": class_id, "class_name": class_names[class_id]}
        for xyxy, confidence, class_id in zip(*(column.tolist() for column in columns), strict=True)
    ]
    for name in ("tracker_id", "latitude", "longitude"):
        if (column := getattr(found, name)) is not None:
            for detection, value in zip(detections, column.round(7).tolist(), strict=True):
                if not isnan(value):
                    detection[name] = value
    line: dict[str, object] = {"frame": stamp.frame, "source": stamp.source, "time_s": stamp.time_s}
    if stamp.unix_time_s is not None:
        line |= {"unix_time_s": stamp.unix_time_s, "dropped": stamp.dropped, "gap_s": stamp.gap_s}
    return msgspec.json.encode(line | {"truncated": found.truncated, "detections": detections}) + b"\n"


@contextmanager
def jsonl_sink(path: Path, class_names: Sequence[str]) -> Iterator[Callable[[Stamp, Detections], object]]:
    with whole_file(path) as draft, draft.open("wb") as file:
        yield lambda stamp, found: file.write(json_line(stamp, found, class_names))


def write_image(path: Path, image: np.ndarray) -> None:
    with whole_file(path) as draft:
        draft.write_bytes(require("cv2", "opencv").imencode(path.suffix, image)[1].tobytes())


@contextmanager
def video_sink(path: Path, fps: Fraction | None) -> Iterator[Callable[[np.ndarray, float | None], None]]:
    """H.264, from BGR pictures and their times."""
    import av

    check_video_name(path)
    timeline, tick = VideoTimeline(fps), Fraction(1, TICKS_PER_S)

    def write(image: np.ndarray, time_s: float | None) -> None:
        image, pts = timeline.place(image, time_s)
        if timeline.count == 1:
            codec.height, codec.width = image.shape[:2]
        picture = av.VideoFrame.from_ndarray(image, format="bgr24")
        picture.pts, picture.time_base = pts, tick
        container.mux(stream.encode(picture))

    try:
        with whole_file(path) as draft, av.open(str(draft), "w") as container:
            stream = container.add_stream("libx264", timeline.rate, options={"preset": "veryfast", "crf": "21"})
            codec = stream.codec_context
            codec.time_base, codec.colorspace = tick, _BT601
            yield write
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the disk, or try another file.") from error


def check_video_name(path: Path) -> None:
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise InputError(f"Cannot write video as {path.name}. End its name with {', '.join(VIDEO_SUFFIXES)}.")


class VideoTimeline:
    """Gives each picture the first one's size, and a time in ticks. Muxers refuse time that stands still."""

    def __init__(self, fps: Fraction | None) -> None:
        self.rate, self.count = fps or _SLIDES_PER_S, 0
        self._size_hw, self._ticks = (0, 0), -TICKS_PER_S

    def place(self, image: np.ndarray, time_s: float | None) -> tuple[np.ndarray, int]:
        if not self.count:
            height, width = (side + side % 2 for side in image.shape[:2])  # 4:2:0 needs even sides
            self._size_hw = height, width
        wanted = round((self.count / self.rate if time_s is None else time_s) * TICKS_PER_S)
        self._ticks, self.count = max(wanted, self._ticks + TICKS_PER_S // 1000), self.count + 1
        return _fitted(image, self._size_hw), self._ticks


def _fitted(image: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] == size_hw:
        return image
    _, (height, width), top, left = fit(image.shape[:2], size_hw)
    canvas = np.zeros((*size_hw, 3), np.uint8)
    canvas[top : top + height, left : left + width] = require("cv2", "opencv").resize(image, (width, height))
    return canvas
