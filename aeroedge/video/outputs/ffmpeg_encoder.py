"""H.264 to a file through FFmpeg, which the base install has. Cameras use GStreamer, which reaches hardware."""

from collections.abc import Iterable
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from aeroedge.core.files import whole_file
from aeroedge.core.overwriting import VIDEO_MARK
from aeroedge.video.outputs.growing import GrowingFile
from aeroedge.video.outputs.timeline import TICKS_PER_S, VideoTimeline

_TIME_BASE = Fraction(1, TICKS_PER_S)
_BT601 = 6  # FFmpeg's AVColorSpace for the matrix that its conversion from BGR uses
# An MP4 grows in fragments, so that it plays if the process is killed, and becomes a plain one when it is finished.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+frag_keyframe+delay_moov", "flush_packets": "1"}


class FfmpegEncoder(GrowingFile):
    """FFmpeg opens the path by itself. The base class's handle is there to create the file and to sync it."""

    def __init__(self, path: Path, fps: Fraction | None, kbit_per_s: int | None = None) -> None:
        super().__init__(path)
        self._timeline = VideoTimeline(fps)
        container_options = {} if path.suffix.lower() == ".mkv" else _MP4_OPTIONS
        self._container = av.open(str(path.absolute()), "w", container_options=container_options)
        self._container.metadata["comment"] = VIDEO_MARK
        self._stream = self._container.add_stream("libx264", self._timeline.fps, _x264_options(kbit_per_s))
        self._stream.codec_context.time_base = _TIME_BASE
        self._stream.codec_context.colorspace = _BT601

    def encode(self, image: np.ndarray, time_s: float | None) -> None:
        is_first = self._timeline.frame_count == 0
        image, pts = self._timeline.add(image, time_s)
        if is_first:
            self._stream.codec_context.height = image.shape[0]
            self._stream.codec_context.width = image.shape[1]
        av_frame = av.VideoFrame.from_ndarray(image, format="bgr24")
        av_frame.pts = pts
        av_frame.time_base = _TIME_BASE
        self._container.mux(self._stream.encode(av_frame))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())  # flushes the encoder
        self._container.close()
        self.sync()

    def close(self) -> None:
        with closing(self.file):
            self._container.close()


def _x264_options(kbit_per_s: int | None) -> dict[str, str]:
    """A capped bit rate, or else constant quality."""
    if not kbit_per_s:
        return {"preset": "veryfast", "crf": "21"}
    bit_rate = f"{kbit_per_s}k"
    return {"preset": "veryfast", "b": bit_rate, "maxrate": bit_rate, "bufsize": bit_rate}


def write_video(path: Path, images: Iterable[np.ndarray], fps: Fraction | None = None) -> None:
    """From BGR pictures at an even rate."""
    with whole_file(path) as draft, closing(FfmpegEncoder(draft, fps)) as encoder:
        for image in images:
            encoder.encode(image, time_s=None)
        encoder.finish()
