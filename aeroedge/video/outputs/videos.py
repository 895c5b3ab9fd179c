"""Annotated video, to a file or over RTP."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.draw import annotate
from aeroedge.video.outputs.gstreamer_encoder import GstreamerEncoder

if TYPE_CHECKING:
    from aeroedge.video.outputs.ffmpeg_encoder import FfmpegEncoder

_SUFFIXES = (".mp4", ".mov", ".mkv")


def check_video_name(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot write video as {path.name}. End its name with {', '.join(_SUFFIXES)}.")


class AnnotatedVideo(Writer):
    """`target` is a new file, or the text rtp://HOST:PORT."""

    draws = True

    def __init__(self, target: Path | str, class_names: Sequence[str], fps: Fraction | None, of_camera: bool) -> None:
        self._class_names = class_names
        self._encoder: GstreamerEncoder | FfmpegEncoder
        if of_camera or isinstance(target, str):
            self._encoder = GstreamerEncoder(target)
        else:
            from aeroedge.video.outputs import ffmpeg_encoder  # slow to load

            self._encoder = ffmpeg_encoder.FfmpegEncoder(target, fps)

    def write(self, frame: Frame, found: Detections) -> None:
        self._encoder.encode(annotate(frame, found, self._class_names), frame.time_s)

    def sync(self) -> None:
        self._encoder.sync()

    def finish(self) -> None:
        self._encoder.finish()

    def close(self) -> None:
        self._encoder.close()
