"""Annotated video, to a file or over RTP."""

from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from aeroedge.core.errors import InputError
from aeroedge.core.results import Result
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
    """`target` is a new file, or the text rtp://HOST:PORT. Cameras and RTP use GStreamer, and files FFmpeg."""

    needs_frame = True

    def __init__(self, target: Path | str, *, fps: Fraction | None, kbit_per_s: int | None, is_camera: bool) -> None:
        self._encoder: GstreamerEncoder | FfmpegEncoder
        if is_camera or isinstance(target, str):
            self._encoder = GstreamerEncoder(target, kbit_per_s)
        else:
            from aeroedge.video.outputs import ffmpeg_encoder  # slow to load

            self._encoder = ffmpeg_encoder.FfmpegEncoder(target, fps, kbit_per_s)

    def write(self, result: Result) -> None:
        assert result.frame
        picture = annotate(result.frame, result.found, result.class_names, result.counts)
        self._encoder.encode(picture, result.frame.time_s)

    def sync(self) -> None:
        self._encoder.sync()

    def finish(self) -> None:
        self._encoder.finish()

    def close(self) -> None:
        self._encoder.close()
