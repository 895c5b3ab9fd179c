"""H.264 through GStreamer, in hardware where there is any: to RTP, or to a file that is playable at every moment."""

from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from aeroedge.core.errors import DeviceError, InputError, require
from aeroedge.video import gstreamer
from aeroedge.video.addresses import ANY_HOST, host_and_port
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.growing import GrowingFile
from aeroedge.video.outputs.timeline import TICKS_PER_S, VideoTimeline

# In order of preference: a Jetson's encoder, a discrete GPU's, and software.
ENCODERS = {
    "nvv4l2h264enc": (
        "nvvidconv ! video/x-raw(memory:NVMM),format=NV12 ! "
        "nvv4l2h264enc bitrate={kbit_per_s}000 iframeinterval=30 idrinterval=30 insert-sps-pps=true"
    ),
    "nvh264enc": "videoconvert ! video/x-raw,format=NV12 ! nvh264enc bitrate={kbit_per_s} gop-size=30",
    "x264enc": (
        "videoconvert ! video/x-raw,format=I420 ! "
        "x264enc bitrate={kbit_per_s} key-int-max=30 tune=zerolatency speed-preset=superfast"
    ),
}
_MUXERS = {
    ".mp4": "mp4mux fragment-duration=500 streamable=true",
    ".mov": "qtmux fragment-duration=500 streamable=true",
    ".mkv": "matroskamux streamable=true",
}
_NOMINAL_FPS = 30  # what the encoder is told; each frame still carries its own time
_MAX_CATCH_UP_S = 0.5  # under a bit rate, how much of a pause later frames may make up for

# The bit rate when none is given.
_DEFAULT_BITS_PER_PIXEL = 0.12
_MIN_DEFAULT_KBIT_PER_S = 500

_FINISH_WITHIN_S = 3.0
_POLL_S = 0.005


@cache
def best_encoder() -> str:
    """A key of ENCODERS. Each is tried on a picture, since an Orin Nano has the plugin and no encoder behind it."""
    for name in ENCODERS:
        if gstreamer.has_element(name) and _can_encode(name):
            return name
    raise DeviceError("GStreamer has no H.264 encoder that works. Run: sudo apt install gstreamer1.0-plugins-ugly")


def _can_encode(name: str) -> bool:
    source = "videotestsrc num-buffers=1 ! video/x-raw,format=BGRx,width=320,height=240"
    encoder = ENCODERS[name].format(kbit_per_s=999)
    try:
        with gstreamer.open_pipeline(f"{source} ! {encoder} ! fakesink", {}) as pipeline:
            pipeline.set_state(gstreamer.load().State.PLAYING)
            message = gstreamer.pop_error_or_eos(pipeline, _FINISH_WITHIN_S)
            return message is not None and not gstreamer.error_text(message)
    except InputError:  # the pipeline cannot be built
        return False


def udpsink_properties(url: str) -> dict[str, object]:
    """Raises InputError unless `url` is rtp://HOST:PORT or udp://HOST:PORT."""
    with suppress(ValueError):
        host, port = host_and_port(url)
        if url.lower().startswith(("rtp://", "udp://")) and host != ANY_HOST:
            return {"host": host, "port": port}
    raise InputError(f"Cannot send video to {url}. Give rtp://HOST:PORT, or a file's name.")


class GstreamerEncoder(Writer):
    """`target` is a new file, or the text rtp://HOST:PORT."""

    def __init__(self, target: Path | str, kbit_per_s: int | None = None) -> None:
        self._encoder_name = best_encoder()
        self._kbit_per_s = kbit_per_s
        self._file: GrowingFile | None = None
        self._sink_properties: dict[str, object]
        if isinstance(target, Path):
            self._file = GrowingFile(target)
            self._sink = f"{_MUXERS[target.suffix.lower()]} ! fdsink"
            self._sink_properties = {"fd": self._file.file.fileno()}
        else:
            self._sink = "rtph264pay config-interval=-1 pt=96 ! udpsink"
            self._sink_properties = udpsink_properties(target)
        self._timeline = VideoTimeline(Fraction(_NOMINAL_FPS))
        self._cleanup = ExitStack()
        self._pipeline: Any = None  # it is built for the first picture's size
        self._next_frame_due_s = 0.0
        self._failure: str | None = None

    def encode(self, image: np.ndarray, time_s: float | None) -> None:
        gst = gstreamer.load()
        cv2 = require("cv2", "opencv")
        if self._kbit_per_s and time_s is not None and not self._admit_frame(time_s):
            return
        image, pts = self._timeline.add(image, time_s)
        if self._pipeline is None:
            self._pipeline = self._start(height=image.shape[0], width=image.shape[1])

        # Wait for the previous picture to be taken. appsrc's own blocking would never end after an error.
        appsrc = self._pipeline.get_by_name("pictures")
        self._raise_if_failed()
        while appsrc.get_property("current-level-bytes"):
            self._raise_if_failed(wait_s=_POLL_S)

        buffer = gst.Buffer.new_wrapped(cv2.cvtColor(image, cv2.COLOR_BGR2BGRA).tobytes())
        buffer.pts = pts * gst.SECOND // TICKS_PER_S
        buffer.duration = gst.SECOND // _NOMINAL_FPS
        appsrc.emit("push-buffer", buffer)

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def finish(self) -> None:
        if self._pipeline is not None and not self._failure:
            self._pipeline.get_by_name("pictures").emit("end-of-stream")
            self._raise_if_failed(wait_s=_FINISH_WITHIN_S)
        self.sync()

    def close(self) -> None:
        self._cleanup.close()
        if self._file:
            self._file.close()

    def _admit_frame(self, time_s: float) -> bool:
        """Keep to the nominal frame rate. Each frame gets a fixed share of the bit rate, so more would overrun it."""
        period_s = 1 / _NOMINAL_FPS
        is_early = time_s < self._next_frame_due_s - period_s / 2
        if is_early:
            return False
        self._next_frame_due_s = max(self._next_frame_due_s, time_s - _MAX_CATCH_UP_S) + period_s
        return True

    def _start(self, height: int, width: int) -> Any:
        kbit_per_s = self._kbit_per_s
        if not kbit_per_s:
            bits_per_s = width * height * _NOMINAL_FPS * _DEFAULT_BITS_PER_PIXEL
            kbit_per_s = max(_MIN_DEFAULT_KBIT_PER_S, round(bits_per_s / 1000))
        caps = f"video/x-raw,format=BGRx,width={width},height={height},framerate={_NOMINAL_FPS}/1"
        elements = [
            f"appsrc name=pictures format=time caps={caps}",
            ENCODERS[self._encoder_name].format(kbit_per_s=kbit_per_s),
            "h264parse",
            f"{self._sink} name=sink sync=false",
        ]
        description = " ! ".join(elements)
        pipeline = self._cleanup.enter_context(gstreamer.open_pipeline(description, {"sink": self._sink_properties}))
        pipeline.set_state(gstreamer.load().State.PLAYING)
        return pipeline

    def _raise_if_failed(self, wait_s: float = 0.0) -> None:
        """Wait up to `wait_s` for an error or the end of the stream. After one error, every call raises it."""
        if not self._failure:
            message = gstreamer.pop_error_or_eos(self._pipeline, wait_s)
            if message:
                self._failure = gstreamer.error_text(message)
        if self._failure:
            raise OSError(self._failure)
