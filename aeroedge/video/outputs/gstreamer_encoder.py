"""H.264 through GStreamer, in hardware where there is any: to RTP, or to a file that is playable at every moment."""

from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from aeroedge.core.errors import DeviceError, InputError, require
from aeroedge.video import gstreamer
from aeroedge.video.addresses import host_and_port
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.growing import GrowingFile
from aeroedge.video.outputs.timeline import TICKS_PER_S, VideoTimeline

ENCODERS = {
    "nvv4l2h264enc": "nvvidconv ! video/x-raw(memory:NVMM),format=NV12 ! nvv4l2h264enc bitrate={kbit_per_s}000 "
    "iframeinterval=30 idrinterval=30 insert-sps-pps=true",
    "nvh264enc": "videoconvert ! video/x-raw,format=NV12 ! nvh264enc bitrate={kbit_per_s} gop-size=30",
    "x264enc": "videoconvert ! video/x-raw,format=I420 ! x264enc bitrate={kbit_per_s} key-int-max=30 "
    "tune=zerolatency speed-preset=superfast",
}
_MUXERS = {
    ".mp4": "mp4mux fragment-duration=500 streamable=true",
    ".mov": "qtmux fragment-duration=500 streamable=true",
    ".mkv": "matroskamux streamable=true",
}
_NOMINAL_FPS, _BITS_PER_PIXEL = 30, 0.12
_FINISH_WITHIN_S = 3.0


@cache
def best_encoder() -> str:
    """Each is tried on a picture: an Orin Nano has the plugin, and no encoder behind it."""
    for name in filter(gstreamer.has_element, ENCODERS):
        head = "videotestsrc num-buffers=1 ! video/x-raw,format=BGRx,width=320,height=240"
        with (
            suppress(InputError),
            gstreamer.built(f"{head} ! {ENCODERS[name].format(kbit_per_s=999)} ! fakesink", {}) as trial,
        ):
            trial.set_state(gstreamer.load().State.PLAYING)
            if (message := gstreamer.ending(trial, _FINISH_WITHIN_S)) and not gstreamer.error_text(message):
                return name
    raise DeviceError("GStreamer has no H.264 encoder that works. Run: sudo apt install gstreamer1.0-plugins-ugly")


def rtp_target(url: str) -> dict[str, object]:
    with suppress(ValueError):
        host, port = host_and_port(url)
        if url.lower().startswith(("rtp://", "udp://")) and host != "0.0.0.0":
            return {"host": host, "port": port}
    raise InputError(f"Cannot send video to {url}. Give rtp://HOST:PORT, or a file's name.")


class GstreamerEncoder(Writer):
    """`target` is a new file, or the text rtp://HOST:PORT."""

    def __init__(self, target: Path | str, kbit_per_s: int | None = None) -> None:
        self._encoder, self._file, self._kbit_per_s = best_encoder(), None, kbit_per_s
        if isinstance(target, Path):
            self._file = GrowingFile(target)
            self._tail = f"{_MUXERS[target.suffix.lower()]} ! fdsink"
            self._place: dict[str, object] = {"fd": self._file.file.fileno()}
        else:
            self._tail, self._place = "rtph264pay config-interval=-1 pt=96 ! udpsink", rtp_target(target)
        self._timeline, self._owner = VideoTimeline(Fraction(_NOMINAL_FPS)), ExitStack()
        self._pipeline: Any = None
        self._due_s = 0.0
        self._failure: str | None = None

    def encode(self, image: np.ndarray, time_s: float | None) -> None:
        gst, cv2 = gstreamer.load(), require("cv2", "opencv")
        if self._kbit_per_s and not self._has_room_for_a_frame(time_s):
            return
        image, ticks = self._timeline.place(image, time_s)
        self._pipeline = self._pipeline or self._start(*image.shape[:2])
        source = self._pipeline.get_by_name("pictures")
        self._check(0)
        while source.get_property("current-level-bytes"):  # its own blocking would never end after an error
            self._check(0.005)
        buffer = gst.Buffer.new_wrapped(cv2.cvtColor(image, cv2.COLOR_BGR2BGRA).tobytes())
        buffer.pts, buffer.duration = ticks * gst.SECOND // TICKS_PER_S, gst.SECOND // _NOMINAL_FPS
        source.emit("push-buffer", buffer)

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def finish(self) -> None:
        if self._pipeline and not self._failure:
            self._pipeline.get_by_name("pictures").emit("end-of-stream")
            self._check(_FINISH_WITHIN_S)
        self.sync()

    def close(self) -> None:
        self._owner.close()
        if self._file:
            self._file.close()

    def _has_room_for_a_frame(self, time_s: float | None) -> bool:
        """An encoder shares its bits among the nominal frames of a second, so more frames would overrun the rate."""
        if time_s is None:
            return True
        if time_s < self._due_s - 0.5 / _NOMINAL_FPS:
            return False
        self._due_s = max(self._due_s, time_s - 0.5) + 1 / _NOMINAL_FPS
        return True

    def _start(self, height: int, width: int) -> Any:
        caps = f"video/x-raw,format=BGRx,width={width},height={height},framerate={_NOMINAL_FPS}/1"
        kbit_per_s = self._kbit_per_s or max(500, round(width * height * _NOMINAL_FPS * _BITS_PER_PIXEL / 1000))
        encoder = ENCODERS[self._encoder].format(kbit_per_s=kbit_per_s)
        description = (
            f"appsrc name=pictures format=time caps={caps} ! {encoder} ! h264parse ! {self._tail} name=end sync=false"
        )
        pipeline = self._owner.enter_context(gstreamer.built(description, {"end": self._place}))
        pipeline.set_state(gstreamer.load().State.PLAYING)
        return pipeline

    def _check(self, wait_s: float) -> None:
        if not self._failure and (message := gstreamer.ending(self._pipeline, wait_s)):
            self._failure = gstreamer.error_text(message)
        if self._failure:
            raise OSError(self._failure)
