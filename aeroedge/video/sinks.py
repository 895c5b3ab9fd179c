"""Where results go. Each sink is a context manager that yields its write function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import msgspec
import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError, require
from aeroedge.core.files import as_utf8, whole_file
from aeroedge.core.frame import Frame
from aeroedge.core.letterbox import fit

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")
_TICKS_PER_S = 90000
_SLIDES_PER_S = Fraction(5)  # for images, which have no time of their own
_BT601 = 6  # FFmpeg's AVColorSpace for the matrix that its conversion from BGR uses


def json_line(frame: Frame, found: Detections, class_names: Sequence[str]) -> bytes:
    columns = found.xyxy.astype(float).round(2), found.confidence.astype(float).round(4), found.class_id
    detections = [
        {"xyxy": xyxy, "confidence": confidence, "class_id": class_id, "class_name": class_names[class_id]}
        for xyxy, confidence, class_id in zip(*(column.tolist() for column in columns), strict=True)
    ]
    source = frame.source and as_utf8(frame.source)
    line = {"frame": frame.index, "source": source, "time_s": frame.time_s, "truncated": found.truncated}
    return msgspec.json.encode(line | {"detections": detections}) + b"\n"


@contextmanager
def jsonl_sink(path: Path, class_names: Sequence[str]) -> Iterator[Callable[[Frame, Detections], object]]:
    with whole_file(path) as draft, draft.open("wb") as file:
        yield lambda frame, found: file.write(json_line(frame, found, class_names))


def write_image(path: Path, image: np.ndarray) -> None:
    with whole_file(path) as draft:
        draft.write_bytes(require("cv2", "opencv").imencode(path.suffix, image)[1].tobytes())


@contextmanager
def video_sink(path: Path, fps: Fraction | None) -> Iterator[Callable[[np.ndarray, float | None], None]]:
    """H.264 at the first picture's size, from BGR pictures and their times. Other sizes are fitted into it."""
    import av

    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise InputError(f"Cannot write video as {path.name}. End its name with {', '.join(VIDEO_SUFFIXES)}.")
    rate, tick = fps or _SLIDES_PER_S, Fraction(1, _TICKS_PER_S)
    count, last_pts = 0, -_TICKS_PER_S

    def write(image: np.ndarray, time_s: float | None) -> None:
        nonlocal count, last_pts
        if not count:
            codec.height, codec.width = (side + side % 2 for side in image.shape[:2])  # 4:2:0 needs even sides
        picture = av.VideoFrame.from_ndarray(_fitted(image, (codec.height, codec.width)), format="bgr24")
        wanted = round((count / rate if time_s is None else time_s) * _TICKS_PER_S)
        picture.pts = last_pts = max(wanted, last_pts + _TICKS_PER_S // 1000)  # muxers refuse time that stands still
        picture.time_base = tick
        container.mux(stream.encode(picture))
        count += 1

    try:
        with whole_file(path) as draft, av.open(str(draft), "w") as container:
            stream = container.add_stream("libx264", rate, options={"preset": "veryfast", "crf": "21"})
            codec = stream.codec_context
            codec.time_base, codec.colorspace = tick, _BT601
            yield write
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the disk, or try another file.") from error


def _fitted(image: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] == size_hw:
        return image
    _, (height, width), top, left = fit(image.shape[:2], size_hw)
    canvas = np.zeros((*size_hw, 3), np.uint8)
    canvas[top : top + height, left : left + width] = require("cv2", "opencv").resize(image, (width, height))
    return canvas
