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
from typing import Any

from aeroedge.core.errors import DeviceError, InputError, first_line
from aeroedge.core.fixed_options import FixedOptions
from aeroedge.core.frame import Frame
from aeroedge.core.redaction import shown, without_secrets_of
from aeroedge.core.stretch import Stretcher
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import open_device
from aeroedge.video import gstreamer
from aeroedge.video.addresses import parse_address
from aeroedge.video.sources.handover import Handover
from aeroedge.video.sources.samples import FORMATS, host_frame
from aeroedge.video.sources.udp import Sniffer

JOIN_WITHIN_S = 10.0  # time enough to connect and to meet a key frame
STALL_S = 2.0
_RETRY_S, _POLL_S = 0.5, 0.1
# The last is for where the others cannot run; it converts only what is not in one of our formats already.
TAILS = {
    "NVMM, read in place": "nvvidconv bl-output=false output-buffers=8 ! video/x-raw(memory:NVMM),format=NV12",
    "one copy out of NVMM": "nvvidconv ! video/x-raw,format=NV12",
    "host memory": f"videoconvert ! video/x-raw,format={{{','.join(FORMATS)}}}",
}
IN_PLACE, ONE_COPY, HOST = TAILS
_log = logging.getLogger("aeroedge")


class LiveSource(FixedOptions):
    """It runs while it is being iterated, and ends when the loop is left, `stop` is set or the clock passes `until_s`.

    A live pipeline gives its newest frame, and is rejoined whenever it is lost. Any other drops nothing, and ends.
    Frames are views of the camera's few buffers: to keep one, keep `frame.copied()`.
    """

    no_read_ahead = True

    def __init__(self, address: str, *, zero_copy: bool = True, stop: threading.Event | None = None) -> None:
        on_jetson = machine.is_jetson()
        self.name, self._typed = shown(address), address
        self._address, self._udp_codec = parse_address(address, on_jetson), "h264"
        self._fix(zero_copy=zero_copy)
        self.memory = HOST
        if on_jetson and not self._address.bypasses_nvmm and gstreamer.has_element("nvvidconv"):
            self.memory = IN_PLACE if zero_copy else ONE_COPY
        self.decoder: str | None = None
        self.gaps = 0  # how often it has been lost, whether or not it came back
        self.why_copied = "GStreamer has no nvvidconv" if self.memory == HOST else ""
        self.stop, self.until_s = stop or threading.Event(), math.inf

    def __iter__(self) -> Generator[Frame, None, None]:
        gstreamer.load()
        handover = Handover(self.name)
        thread = threading.Thread(target=self._run, args=(handover,), name="aeroedge-camera", daemon=True)
        thread.start()
        try:
            while not (self.stop.is_set() or time.monotonic() > self.until_s or handover.is_over()):
                if frame := handover.take(_POLL_S):
                    yield frame
        finally:
            handover.abandon()
            thread.join(STALL_S)

    def _run(self, handover: Handover) -> None:
        try:
            started_s, failure = time.monotonic(), None
            while handover.is_wanted:
                setup, count = (self.memory, self._udp_codec), handover.count
                cause, may_pass = self._play(handover)
                if setup != (self.memory, self._udp_codec):
                    continue
                if cause is None:
                    break
                if not handover.count and not (may_pass and time.monotonic() - started_s < JOIN_WITHIN_S):
                    raise InputError(f"No video from {self.name}: {cause}. {self._remedy()}")
                if handover.count > count:
                    _log.warning("Lost %s (%s). Rejoining.", self.name, cause)
                    handover.lose()
                    self.gaps += 1
                time.sleep(_RETRY_S)
        except Exception as error:  # it is raised again in the reader's thread
            failure = error
        handover.end(failure)

    def _play(self, handover: Handover) -> tuple[str | None, bool]:
        """Run the pipeline once. Gives why it was lost (None if it ended), and whether that may pass by itself."""
        gst = gstreamer.load()
        description = f"{self._address.pipeline} ! {TAILS[self.memory]} ! appsink name=frames sync=false max-buffers=1"
        with gstreamer.built(description, {"source": self._address.properties}) as pipeline:
            pipeline.connect("deep-element-added", self._on_element)
            sniffer = Sniffer(pipeline.get_by_name("source")) if self._address.is_udp else None
            if (state := pipeline.set_state(gst.State.PAUSED)) != gst.StateChangeReturn.FAILURE:
                pipeline.set_state(gst.State.PLAYING)
            is_live = state != gst.StateChangeReturn.ASYNC
            sink, read, deadline_s = pipeline.get_by_name("frames"), None, time.monotonic() + JOIN_WITHIN_S
            while handover.is_wanted:
                if sample := sink.emit("try-pull-sample", round(_POLL_S * gst.SECOND)):
                    try:
                        read = read or self._reader()
                        frame = read(sample)
                    except DeviceError as error:
                        _log.warning("NVMM cannot be read in place (%s). Copying each frame once.", first_line(error))
                        self.memory, self.why_copied = ONE_COPY, first_line(error)
                        break
                    handover.give(_timed(frame, sample, pipeline, is_live))
                    deadline_s = time.monotonic() + _patience_s(sample)
                    del sample, frame  # the camera needs its buffer back
                    if not is_live:
                        continue  # an end that is already announced must wait for the last frames
                if sniffer and self._takes_up(sniffer.codec):
                    break
                if message := gstreamer.ending(pipeline):
                    cause = without_secrets_of(self._typed, gstreamer.error_text(message) or "")
                    if self.memory != HOST and not handover.count and re.search("not-(negotiated|linked)", cause):
                        self.memory, self.why_copied = HOST, "nvvidconv does not take this format"
                        break
                    if not is_live and handover.count and cause:
                        raise InputError(f"{self.name} failed after {handover.count} frames: {cause}. Check its input.")
                    return cause or ("it ended" if is_live or not handover.count else None), self._may_pass(message)
                if time.monotonic() > deadline_s and (is_live or not handover.count):
                    return self._silence(sniffer), False
        return None, False

    def _takes_up(self, codec: str | None) -> bool:
        """Whether the pipeline must be built again, for the codec that the packets show."""
        if not (codec and self._address.guesses_codec) or codec == self._udp_codec:
            return False
        self._address, self._udp_codec = parse_address(self._typed, machine.is_jetson(), codec), codec
        return True

    def _silence(self, sniffer: Sniffer | None) -> str:
        if not sniffer:
            return "no frame came"
        if not sniffer.packets:
            return "no packet came"
        return f"packets that look like {sniffer.codec or 'neither RTP nor MPEG-TS'} came, and gave no frame"

    def _remedy(self) -> str:
        if self._address.is_udp:
            return (
                "Send H.264, H.265 or JPEG over RTP, or MPEG-TS, to this computer and port, with a key frame and its "
                "parameter sets every few seconds. Leave ?codec out, and it is found."
            )
        return "Check the address, the login, and that the camera is on and offers this mode."

    def _reader(self) -> Callable[[Any], Frame]:
        if self.memory != IN_PLACE:
            return partial(host_frame, stretch=Stretcher())
        device = open_device("torch-cuda")  # in the primary context
        from aeroedge.video.sources.nvmm import SurfaceReader

        return SurfaceReader(device.context)

    def _may_pass(self, message: Any) -> bool:
        """A camera on the network may still be starting; a wrong login or path will stay wrong."""
        gst = gstreamer.load()
        if not (self._address.is_remote and message.type == gst.MessageType.ERROR):
            return False
        error, kinds = message.parse_error()[0], gst.ResourceError
        return any(error.matches(kinds.quark(), kind) for kind in (kinds.OPEN_READ_WRITE, kinds.READ))

    def _on_element(self, _pipeline: Any, _parent: Any, element: Any) -> None:
        factory = element.get_factory()
        if factory and {"Decoder", "Video"} <= set(factory.get_metadata("klass").split("/")):
            self.decoder = factory.get_name()
            with suppress(TypeError):  # only FFmpeg's decoders have it. They would show grey until a key frame.
                element.set_property("output-corrupt", False)


def _timed(frame: Frame, sample: Any, pipeline: Any, is_live: bool) -> Frame:
    gst, now_s, pts = gstreamer.load(), time.monotonic(), sample.get_buffer().pts
    running_ns = sample.get_segment().to_running_time(gst.Format.TIME, pts)
    if not is_live:
        return replace(frame, time_s=None if running_ns == gst.CLOCK_TIME_NONE else running_ns / gst.SECOND)
    return replace(frame, clock_s=min(now_s, (pipeline.get_base_time() + running_ns) / gst.SECOND))  # NONE is huge


def _patience_s(sample: Any) -> float:
    _, frames, seconds = sample.get_caps().get_structure(0).get_fraction("framerate")
    return max(STALL_S, 3 * seconds / frames if frames else 0)
