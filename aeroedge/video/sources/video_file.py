"""Decoding a video file. YUV frames are passed on as YUV, with no colour conversion."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.core.notices import warn
from aeroedge.core.stretch import Stretcher
from aeroedge.video.sources.sampling import spread
from aeroedge.video.sources.video_clock import VideoClock
from aeroedge.video.sources.video_damage import DamageWatch

_BT709, _BT601_OR_UNTAGGED = (1,), (2, 5, 6)  # FFmpeg's AVColorSpace; like FFmpeg, we take untagged as BT.601
_FULL_RANGE = 2
_NO_TIMESTAMPS, _CLOCK_MAY_RESTART = 0x80, 0x200  # FFmpeg's flags of a format
_SQUARE_WITHIN = 0.01  # encoders note the rounding of a resize as pixels of 1071:1070
_USUAL_FPS = 30
_AVI_HEADER_BYTES = 8  # of a packet
_MOST_FAILED_READS = 1000  # in a row
_MOST_PLACES_NAMED = 5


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
            stream = _main_stream(container, path)
            if not (fps := _rate_of(stream)) and _is_bare(container):
                warn(
                    f"{path} states no frame rate, so its frames have no time. To give it one: "
                    "ffmpeg -r RATE -i FILE -c copy timed.mp4"
                )
            is_counted = stream.frames and container.format.name != "avi"  # which counts ticks
            count = stream.frames if is_counted else sum(packet.size > 0 for packet in _packets(container, stream))
            if not count:
                raise InputError(f"{path} holds no frames. {remedy}")
            return VideoFile(path, stream.index, count, fps)
    except av.FFmpegError as error:
        raise InputError(f"{path} is cut off or is not a video ({error.strerror}). {remedy}") from error


def _main_stream(container: Any, path: Path) -> Any:
    """The largest that moves. The others are thumbnails and previews, as a rule."""
    streams = [stream for stream in container.streams.video if stream.codec_context]
    if not streams:
        raise InputError(f"{path} holds video in a codec that FFmpeg cannot decode. Convert it to H.264.")
    moving = [one for one in streams if one.frames != 1 and not one.disposition & av.stream.Disposition.attached_pic]
    main = max(moving or streams, key=lambda one: one.codec_context.width * one.codec_context.height)
    if len(moving) > 1:
        warn(
            f"{path} holds {len(moving)} videos, and the largest is read: stream {main.index}. To take another out: "
            "ffmpeg -i FILE -map 0:NUMBER -c copy other.mp4"
        )
    return main


def _is_bare(container: Any) -> bool:
    """A stream with no container has no time stamps, and FFmpeg makes some up at 25 a second."""
    return bool(container.format.flags & _NO_TIMESTAMPS) or container.format.name.endswith("_pipe")


def _rate_of(stream: Any) -> Fraction | None:
    rate = stream.codec_context.framerate if _is_bare(stream.container) else stream.guessed_rate or stream.average_rate
    return Fraction(rate.numerator, rate.denominator) if rate else None  # PyAV 19.2 has a rational type of its own


def _packets(container: Any, *streams: Any, watch: DamageWatch | None = None) -> Iterator[Any]:
    """A demuxer that meets damage fails, and finds its footing again if it is asked once more."""
    failures = 0
    while failures < _MOST_FAILED_READS:
        try:
            for packet in container.demux(*streams):
                failures = 0
                yield packet
            return
        except av.FFmpegError:
            if watch and not failures:
                watch.note("data cannot be read")
            failures += 1


@dataclass(frozen=True)
class VideoFile:
    path: Path
    stream_index: int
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
        count, stretch = 0, Stretcher()
        with _open(self.path) as container, self.path.open("rb") as file:
            stream: Any = container.streams[self.stream_index]
            clock = VideoClock(self.fps, may_wrap=bool(container.format.flags & _CLOCK_MAY_RESTART))
            step_s = float(1 / (self.fps or _USUAL_FPS))
            watch = DamageWatch(file, stream, clock, step_s)
            for count, decoded in enumerate(_decoded(container, stream, watch), 1):
                time_s = clock.tick(_stamp_s(decoded, stream))
                watch.see_frame(decoded, (count - 1) * step_s if time_s is None else time_s)
                is_chosen = self.chosen is None or count - 1 in self.chosen
                if is_chosen or _is_raw(decoded):  # the stretch follows every frame, so that a sample looks the same
                    frame = _to_frame(decoded, stream.sample_aspect_ratio, stretch)
                if is_chosen:
                    yield replace(frame, index=count - 1, source=str(self.path), time_s=time_s)
            findings, is_bare = watch.findings(), _is_bare(container)
        if clock.restarts_s:
            warn(
                f"The clock in {self.path} starts again at {clock.restarts_s[0]:.1f} s, as where recordings were "
                "joined. Times run on from there, as if no time had passed between them."
            )
        if findings or not count:
            raise self._damaged(count, findings or [(0, "no frame can be decoded")], is_bare)

    def _damaged(self, count: int, findings: list[tuple[float, str]], is_bare: bool) -> InputError:
        by_second = {round(at_s): f"near {at_s:.1f} s {fault}" for at_s, fault in findings}
        places = list(by_second.values())[:_MOST_PLACES_NAMED]
        more = f"; and at {len(by_second) - len(places)} more places" if len(by_second) > len(places) else ""
        early = " It has no time stamps, so times after a loss are early by the frames lost." if is_bare else ""
        return InputError(
            f"{self.path} is cut off or damaged: {'; '.join(places)}{more}. {count} frames could be read.{early} "
            "Copy it again."
        )


def _decoded(container: Any, stream: Any, watch: DamageWatch) -> Iterator[Any]:
    codec, kind = stream.codec_context, container.format.name
    codec.thread_type = "AUTO"
    if codec.name in ("hevc", "mjpeg"):  # these decoders flag no frame as damaged, and otherwise raise nothing
        codec.options = {"err_detect": "explode"}
    # An AVI has no time stamps, so FFmpeg counts its packets. After a loss, only its index tells the true count.
    ticks_at = {entry.pos + _AVI_HEADER_BYTES: entry.timestamp for entry in stream.index_entries if kind == "avi"}
    lost_ticks = 0
    for packet in _packets(container, watch=watch):
        if packet.stream is stream and packet.pos in ticks_at and packet.dts is not None:
            if ticks_at[packet.pos] - packet.dts > lost_ticks:
                watch.note("data is missing")
            lost_ticks = ticks_at[packet.pos] - packet.dts
            packet.pts = packet.dts = ticks_at[packet.pos]
        watch.see_packet(packet)
        # Here a doubted packet is the cut-off last one. Failing on it would lose the frames that the decoder holds.
        is_cut = packet.is_corrupt and not container.format.flags & _CLOCK_MAY_RESTART
        if packet.stream is stream and not is_cut:
            try:
                yield from packet.decode()
            except av.FFmpegError:
                watch.note("a frame cannot be decoded")


def _stamp_s(decoded: Any, stream: Any) -> Fraction | None:
    # An AVI stamps frames in the order of decoding. The stamp of the packet that brought a frame out is its turn.
    ticks = decoded.dts if stream.container.format.name == "avi" else decoded.pts
    if ticks is None or _is_bare(stream.container):
        return None
    return Fraction(ticks * stream.time_base.numerator, stream.time_base.denominator)


def _is_raw(decoded: Any) -> bool:
    """Grey of more than 8 bits, as thermal cameras record it."""
    return decoded.format.name.startswith("gray") and decoded.format.name != "gray"


def _to_frame(decoded: Any, pixel_shape: Any, stretch: Stretcher) -> Frame:
    turns = round(decoded.rotation / 90) % 4  # portrait video is stored on its side
    name, space = decoded.format.name, decoded.colorspace
    full_range = name == "yuvj420p" or decoded.color_range == _FULL_RANGE
    size = _size_in_square_pixels(decoded, pixel_shape)
    if _is_raw(decoded):
        frame = Frame((stretch((decoded.reformat(**size) if size else decoded).to_ndarray()),), "gray")
    elif name in ("yuv420p", "yuvj420p") and space in _BT709 + _BT601_OR_UNTAGGED:
        # Copied, since the decoder predicts later frames from this memory, and users draw on what they are given.
        planes = tuple(
            np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1)).copy()
            for plane in (decoded.reformat(**size) if size else decoded).planes
        )
        frame = Frame(planes, "i420", "bt709" if space in _BT709 else "bt601", full_range)
    else:
        bgr = decoded.to_ndarray(format="bgr24", **size)
        frame = Frame((bgr.copy() if name == "bgr24" else bgr,))
    if turns:
        frame = replace(frame, planes=tuple(np.ascontiguousarray(np.rot90(plane, turns)) for plane in frame.planes))
    return frame


def _size_in_square_pixels(decoded: Any, pixel_shape: Any) -> dict[str, int]:
    """The one side that must grow, if any."""
    ratio = pixel_shape.numerator / pixel_shape.denominator if pixel_shape else 1
    if abs(ratio - 1) < _SQUARE_WITHIN or not 1 / 4 <= ratio <= 4:
        return {}
    return {"width": round(decoded.width * ratio)} if ratio > 1 else {"height": round(decoded.height / ratio)}
