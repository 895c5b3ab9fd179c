"""H.264 to a file through FFmpeg, which the base install has. GStreamer, which reaches hardware, is for cameras."""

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

_TICK_S = Fraction(1, TICKS_PER_S)
_BT601 = 6  # FFmpeg's AVColorSpace for the matrix that its conversion from BGR uses
# An MP4 grows in fragments, so that it plays if the process is killed, and becomes a plain one when it is finished.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+frag_keyframe+delay_moov", "flush_packets": "1"}


class FfmpegEncoder(GrowingFile):
    def __init__(self, path: Path, fps: Fraction | None, kbit_per_s: int | None = None) -> None:
        super().__init__(path)
        self._timeline = VideoTimeline(fps)
        options = {} if path.suffix.lower() == ".mkv" else _MP4_OPTIONS
        self._container = av.open(str(path.absolute()), "w", container_options=options)
        self._container.metadata["comment"] = VIDEO_MARK
        rate = dict.fromkeys(("b", "maxrate", "bufsize"), f"{kbit_per_s}k") if kbit_per_s else {"crf": "21"}
        self._stream = self._container.add_stream("libx264", self._timeline.rate, {"preset": "veryfast"} | rate)
        self._stream.codec_context.time_base, self._stream.codec_context.colorspace = _TICK_S, _BT601

    def encode(self, image: np.ndarray, time_s: float | None) -> None:
        image, ticks = self._timeline.place(image, time_s)
        if self._timeline.count == 1:
            self._stream.codec_context.height, self._stream.codec_context.width = image.shape[:2]
        picture = av.VideoFrame.from_ndarray(image, format="bgr24")
        picture.pts, picture.time_base = ticks, _TICK_S
        self._container.mux(self._stream.encode(picture))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()
        self.sync()

    def close(self) -> None:
        with closing(self.file):
            self._container.close()


def write_video(path: Path, images: Iterable[np.ndarray], fps: Fraction | None = None) -> None:
    """From BGR pictures at an even rate."""
    with whole_file(path) as draft, closing(FfmpegEncoder(draft, fps)) as encoder:
        for image in images:
            encoder.encode(image, None)
        encoder.finish()
