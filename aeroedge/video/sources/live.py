"""Frames from a camera, a stream or any GStreamer pipeline."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from aeroedge.core.errors import DeviceError, InputError, first_line
from aeroedge.core.fixed_options import FixedOptions
from aeroedge.core.frame import Frame
from aeroedge.core.redaction import shown, without_secrets_of
from aeroedge.core.stretch import Stretcher
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import open_device
from aeroedge.video import gstreamer
from aeroedge.video.addresses import DEFAULT_UDP_CODEC, parse_address
from aeroedge.video.sources.frame_queue import FrameQueue
from aeroedge.video.sources.samples import FORMATS, host_frame
from aeroedge.video.sources.udp import CodecSniffer

CONNECT_TIMEOUT_S = 10.0  # time enough to connect and to meet a key frame
# A stream counts as lost when it has been silent for both this long and this many frame periods.
_STALL_TIMEOUT_S = 2.0
_STALL_FRAMES = 3
_RETRY_DELAY_S = 0.5
_POLL_S = 0.1  # how long either thread waits for a frame before it checks whether to stop

# The ways that frames can reach us, fastest first. These are the values of `LiveSource.memory`.
IN_PLACE = "NVMM, read in place"
ONE_COPY = "one copy out of NVMM"
HOST = "host memory"
# For each, the elements between the decoder and our sink. videoconvert passes our own formats through untouched.
CONVERTERS = {
    IN_PLACE: "nvvidconv bl-output=false output-buffers=8 ! video/x-raw(memory:NVMM),format=NV12",
    ONE_COPY: "nvvidconv ! video/x-raw,format=NV12",
    HOST: "videoconvert ! video/x-raw,format={" + ",".join(FORMATS) + "}",
}
_SINK = "appsink name=frames sync=false max-buffers=1"
_log = logging.getLogger("aeroedge")


class _Failure(NamedTuple):
    """Why a pipeline stopped giving frames."""

    cause: str
    is_transient: bool  # whether it is worth retrying even before the first frame


class LiveSource(FixedOptions):
    """It runs while it is being iterated, and ends when the loop is left, `stop` is set or the clock passes `until_s`.

    A live pipeline gives its newest frame, and reconnects whenever it is lost. Any other drops nothing, and ends.
    Frames are views of the camera's few buffers: to keep one, keep `frame.copied()`.
    """

    no_read_ahead = True

    def __init__(self, address: str, *, zero_copy: bool = True, stop: threading.Event | None = None) -> None:
        on_jetson = machine.is_jetson()
        self.name = shown(address)
        self._address_text = address  # unlike `name`, it may hold a password
        self._address = parse_address(address, on_jetson)
        self._udp_codec = DEFAULT_UDP_CODEC
        self._fix(zero_copy=zero_copy)

        has_nvmm = on_jetson and not self._address.bypasses_nvmm and gstreamer.has_element("nvvidconv")
        if has_nvmm:
            self.memory = IN_PLACE if zero_copy else ONE_COPY
            self.why_copied = ""
        else:
            self.memory = HOST
            self.why_copied = "GStreamer has no nvvidconv"
        self.decoder: str | None = None  # the element's name, once GStreamer has chosen one
        self.gaps = 0  # how often the stream has been lost, whether or not it came back
        self.stop = threading.Event() if stop is None else stop
        self.until_s = math.inf  # by time.monotonic()

    def __iter__(self) -> Generator[Frame, None, None]:
        gstreamer.load()
        queue = FrameQueue(self.name)
        thread = threading.Thread(target=self._capture, args=(queue,), name="aeroedge-camera", daemon=True)
        thread.start()
        try:
            while not self._should_stop() and not queue.is_exhausted():
                frame = queue.get(_POLL_S)
                if frame is not None:
                    yield frame
        finally:
            queue.close()
            thread.join(_STALL_TIMEOUT_S)

    def _should_stop(self) -> bool:
        return self.stop.is_set() or time.monotonic() > self.until_s

    # The capture thread

    def _capture(self, queue: FrameQueue) -> None:
        try:
            self._play_with_reconnects(queue)
        except Exception as error:  # the queue raises it again in the reader's thread
            queue.finish(error)
        else:
            queue.finish()

    def _play_with_reconnects(self, queue: FrameQueue) -> None:
        """Once a source has given a frame it is retried for ever. Before that, only briefly."""
        started_s = time.monotonic()
        while not queue.is_closed:
            setup_before = (self.memory, self._udp_codec)
            frames_before = queue.frame_count
            failure = self._play(queue)
            needs_rebuilding = (self.memory, self._udp_codec) != setup_before
            if needs_rebuilding:
                continue
            if failure is None:
                return

            may_still_connect = failure.is_transient and time.monotonic() - started_s < CONNECT_TIMEOUT_S
            if queue.frame_count == 0 and not may_still_connect:
                raise InputError(f"No video from {self.name}: {failure.cause}. {self._advice()}")
            if queue.frame_count > frames_before:
                _log.warning("Lost %s (%s). Rejoining.", self.name, failure.cause)
                queue.mark_disconnected()
                self.gaps += 1
            time.sleep(_RETRY_DELAY_S)

    def _play(self, queue: FrameQueue) -> _Failure | None:
        """Build the pipeline and run it once.

        Returns None if it ended well, if the queue was closed, or if `memory` or the codec had to change.
        """
        description = f"{self._address.pipeline} ! {CONVERTERS[self.memory]} ! {_SINK}"
        with gstreamer.open_pipeline(description, {"source": self._address.properties}) as pipeline:
            pipeline.connect("deep-element-added", self._on_element_added)
            sniffer = CodecSniffer(pipeline.get_by_name("source")) if self._address.is_udp else None
            is_live = _start(pipeline)
            return self._pull_frames(pipeline, queue, sniffer, is_live)

    def _pull_frames(
        self, pipeline: Any, queue: FrameQueue, sniffer: CodecSniffer | None, is_live: bool
    ) -> _Failure | None:
        sink = pipeline.get_by_name("frames")
        poll_ns = round(_POLL_S * gstreamer.load().SECOND)
        to_frame = None
        deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
        while not queue.is_closed:
            sample = sink.emit("try-pull-sample", poll_ns)
            if sample:
                try:
                    if to_frame is None:
                        to_frame = self._open_sample_reader()
                    frame = to_frame(sample)
                except DeviceError as error:
                    self._fall_back_to_copying(first_line(error))
                    return None
                queue.put(_with_time(frame, sample, pipeline, is_live))
                deadline_s = time.monotonic() + _stall_timeout_s(sample)
                del sample, frame  # the camera needs its buffer back
                if not is_live:
                    continue  # drain the sink first: the end of the stream reaches the bus before the last frames do

            if sniffer and self._switch_codec(sniffer.codec):
                return None
            if message := gstreamer.pop_error_or_eos(pipeline):
                return self._handle_error_or_eos(message, queue.frame_count, is_live)
            can_time_out = is_live or queue.frame_count == 0
            if can_time_out and time.monotonic() > deadline_s:
                return _Failure(_timeout_cause(sniffer), is_transient=False)
        return None

    def _open_sample_reader(self) -> Callable[[Any], Frame]:
        if self.memory != IN_PLACE:
            return partial(host_frame, stretch=Stretcher())
        device = open_device("torch-cuda")  # this backend's device is in the primary context
        from aeroedge.video.sources.nvmm import SurfaceReader

        return SurfaceReader(device.context)

    def _fall_back_to_copying(self, reason: str) -> None:
        _log.warning("NVMM cannot be read in place (%s). Copying each frame once.", reason)
        self.memory = ONE_COPY
        self.why_copied = reason

    def _switch_codec(self, detected: str | None) -> bool:
        """Change to the codec that the packets show, unless the address names one. Returns whether it changed."""
        if detected is None or detected == self._udp_codec or not self._address.detects_codec:
            return False
        self._address = parse_address(self._address_text, machine.is_jetson(), udp_codec=detected)
        self._udp_codec = detected
        return True

    def _handle_error_or_eos(self, message: Any, frame_count: int, is_live: bool) -> _Failure | None:
        error_text = without_secrets_of(self._address_text, gstreamer.error_text(message) or "")
        is_format_refused = frame_count == 0 and re.search("not-(negotiated|linked)", error_text)
        if is_format_refused and self.memory != HOST:
            self.memory = HOST
            self.why_copied = "nvvidconv does not take this format"
            return None
        if not is_live and frame_count > 0:  # playing it again would repeat its frames
            if error_text:
                raise InputError(f"{self.name} failed after {frame_count} frames: {error_text}. Check its input.")
            return None
        return _Failure(error_text or "it ended", is_transient=self._is_transient(message))

    def _is_transient(self, message: Any) -> bool:
        """A camera on the network may still be starting; a wrong login or path will stay wrong."""
        gst = gstreamer.load()
        if not self._address.is_remote or message.type != gst.MessageType.ERROR:
            return False
        error, _ = message.parse_error()
        transient_codes = (gst.ResourceError.OPEN_READ_WRITE, gst.ResourceError.READ)
        return any(error.matches(gst.ResourceError.quark(), code) for code in transient_codes)

    def _advice(self) -> str:
        if self._address.is_udp:
            return (
                "Send H.264, H.265 or JPEG over RTP, or MPEG-TS, to this computer and port, with a key frame and its "
                "parameter sets every few seconds. Leave ?codec out to have the codec detected."
            )
        return "Check the address, the login, and that the camera is on and offers this mode."

    def _on_element_added(self, _pipeline: Any, _parent: Any, element: Any) -> None:
        factory = element.get_factory()
        if not factory:
            return
        categories = factory.get_metadata("klass").split("/")
        if "Decoder" in categories and "Video" in categories:
            self.decoder = factory.get_name()
            # FFmpeg's decoders would show grey until the first key frame. Other decoders lack the property.
            with suppress(TypeError):
                element.set_property("output-corrupt", False)


def _start(pipeline: Any) -> bool:
    """Set it playing, and return whether it is live. A failure to start is reported on its bus."""
    gst = gstreamer.load()
    outcome = pipeline.set_state(gst.State.PAUSED)
    if outcome != gst.StateChangeReturn.FAILURE:
        pipeline.set_state(gst.State.PLAYING)
    return outcome != gst.StateChangeReturn.ASYNC  # only a pipeline that is not live waits to preroll


def _with_time(frame: Frame, sample: Any, pipeline: Any, is_live: bool) -> Frame:
    """A live frame gets `clock_s`, from which the queue derives `time_s`. Any other gets `time_s`."""
    gst = gstreamer.load()
    now_s = time.monotonic()
    running_ns = sample.get_segment().to_running_time(gst.Format.TIME, sample.get_buffer().pts)
    if is_live:
        captured_s = (pipeline.get_base_time() + running_ns) / gst.SECOND
        return replace(frame, clock_s=min(now_s, captured_s))  # CLOCK_TIME_NONE is huge, so it gives the time now
    if running_ns == gst.CLOCK_TIME_NONE:
        return replace(frame, time_s=None)
    return replace(frame, time_s=running_ns / gst.SECOND)


def _stall_timeout_s(sample: Any) -> float:
    _, frames, seconds = sample.get_caps().get_structure(0).get_fraction("framerate")
    if not frames:  # the rate is variable or unknown
        return _STALL_TIMEOUT_S
    return max(_STALL_TIMEOUT_S, _STALL_FRAMES * seconds / frames)


def _timeout_cause(sniffer: CodecSniffer | None) -> str:
    if sniffer is None:
        return "no frame came"
    if sniffer.packet_count == 0:
        return "no packet came"
    codec = sniffer.codec or "neither RTP nor MPEG-TS"
    return f"packets that look like {codec} came, and gave no frame"
