"""Decoding a video file. YUV frames are passed on as the decoder made them, with no colour conversion or copy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.video.sources.sampling import spread

_BT709, _BT601_OR_UNTAGGED = (1,), (2, 5, 6)  # FFmpeg's AVColorSpace; like FFmpeg, we take untagged as BT.601
_FULL_RANGE = 2
_SLACK_S = 0.5  # how far short of its stated length a whole video may end


def _open(path: Path) -> av.container.InputContainer:
    """Cameras write tags that are not UTF-8. PyAV 19 passes over them by itself, and has dropped the option."""
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(str(path.resolve()), "r", **lenient)


def open_video(path: Path) -> "VideoFile":
    remedy = "Give an image, a folder of images or a whole video file."
    try:
        with _open(path) as container:
            if not container.streams.video or container.format.name == "tty":  # FFmpeg would play a text file
                raise InputError(f"{path} holds no video. {remedy}")
            stream = container.streams.video[0]
            count = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
            rate = stream.average_rate or stream.guessed_rate  # PyAV 19.2 has a rational type of its own
            return VideoFile(path, count, Fraction(rate.numerator, rate.denominator) if rate else None)
    except av.FFmpegError as error:
        raise InputError(f"{path} is cut off or is not a video ({error.strerror}). {remedy}") from error


@dataclass(frozen=True)
class VideoFile:
    path: Path
    frame_count: int
    fps: Fraction | None
    chosen: frozenset[int] | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    def __len__(self) -> int:
        return self.frame_count if self.chosen is None else len(self.chosen)

    def sample(self, count: int) -> "VideoFile":
        return replace(self, chosen=frozenset(spread(self.frame_count, count)))

    def __iter__(self) -> Iterator[Frame]:
        count, end_s = 0, 0.0
        with _open(self.path) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            tick_s = stream.time_base or Fraction(0)
            try:
                for decoded in container.decode(stream):
                    timed = decoded.pts is not None
                    ticks = (decoded.pts or 0) - (stream.start_time or 0)
                    time_s = float(ticks * tick_s if timed else count / (self.fps or 30))
                    end_s = time_s + float((decoded.duration or 0) * tick_s)
                    if self.chosen is None or count in self.chosen:
                        yield replace(_to_frame(decoded), index=count, source=str(self.path), time_s=time_s)
                    count += 1
            except av.FFmpegError as error:
                raise self._damaged(count, str(error.strerror)) from error
            stated_s = float((stream.duration or 0) * tick_s)
        if not count or (count < self.frame_count and end_s < stated_s - _SLACK_S):
            raise self._damaged(count, f"it ends at {end_s:.1f} s of {stated_s:.1f} s")

    def _damaged(self, count: int, reason: str) -> InputError:
        return InputError(f"{self.path} is cut off or damaged after {count} frames ({reason}). Copy it again.")


def _to_frame(decoded: Any) -> Frame:
    name, space = decoded.format.name, decoded.colorspace
    if name in ("yuv420p", "yuvj420p") and space in _BT709 + _BT601_OR_UNTAGGED:
        planes = tuple(
            np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
            for plane in decoded.planes
        )
        full_range = name == "yuvj420p" or decoded.color_range == _FULL_RANGE
        frame = Frame(planes, "i420", "bt709" if space in _BT709 else "bt601", full_range)
    else:
        frame = Frame((decoded.to_ndarray(format="bgr24"),))
    if turns := round(decoded.rotation / 90) % 4:  # portrait video is stored on its side
        frame = replace(frame, planes=tuple(np.ascontiguousarray(np.rot90(plane, turns)) for plane in frame.planes))
    return frame
