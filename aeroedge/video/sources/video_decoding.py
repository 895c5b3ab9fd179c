"""Demuxing and decoding a video file with PyAV, carrying on past damage."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from aeroedge.video.sources.video_damage import DamageChecker

# FFmpeg's flags of a container format.
_AVFMT_NOTIMESTAMPS = 0x80
_AVFMT_TS_DISCONT = 0x200

_AVI_CHUNK_HEADER_BYTES = 8
_MAX_FAILED_READS_IN_A_ROW = 1000


def open_container(path: Path) -> av.container.InputContainer:
    options: dict[str, Any] = {}
    # Cameras write tags that are not UTF-8. PyAV 19 ignores them by itself, and does not take this option.
    pyav_major_version = int(av.__version__.split(".")[0])
    if pyav_major_version < 19:
        options["metadata_errors"] = "ignore"
    return av.open(str(path.resolve()), "r", **options)


def is_elementary_stream(container: Any) -> bool:
    """A stream with no container, such as an .h264 file. It has no time stamps, so FFmpeg makes some up at 25 fps."""
    return bool(container.format.flags & _AVFMT_NOTIMESTAMPS) or container.format.name.endswith("_pipe")


def allows_discontinuities(container: Any) -> bool:
    """Whether its time stamps may restart or wrap, as in MPEG-TS."""
    return bool(container.format.flags & _AVFMT_TS_DISCONT)


def read_packets(container: Any, *streams: Any, checker: DamageChecker | None = None) -> Iterator[Any]:
    """The packets of `streams`, or else of all. A demuxer that fails on damage resynchronises when it is read again."""
    failures_in_a_row = 0
    while failures_in_a_row < _MAX_FAILED_READS_IN_A_ROW:
        try:
            for packet in container.demux(*streams):
                failures_in_a_row = 0
                yield packet
            return
        except av.FFmpegError:
            if checker and failures_in_a_row == 0:
                checker.report("data cannot be read")
            failures_in_a_row += 1


def decode_frames(container: Any, stream: Any, checker: DamageChecker) -> Iterator[Any]:
    """PyAV's frames of `stream`. The checker is given the packets of every stream."""
    codec = stream.codec_context
    codec.thread_type = "AUTO"
    if codec.name in ("hevc", "mjpeg"):  # these decoders flag no frame as damaged, and otherwise raise nothing
        codec.options = {"err_detect": "explode"}
    avi_index = _AviIndex(stream, checker) if container.format.name == "avi" else None

    for packet in read_packets(container, checker=checker):
        if avi_index and packet.stream is stream:
            avi_index.restamp(packet)
        checker.add_packet(packet)
        # In a format with no discontinuities, a corrupt packet is the cut-off last one.
        # Failing on it would lose the frames that the decoder still holds.
        is_cut_off = packet.is_corrupt and not allows_discontinuities(container)
        if packet.stream is not stream or is_cut_off:
            continue
        try:
            yield from packet.decode()
        except av.FFmpegError:
            checker.report("a frame cannot be decoded")


def time_stamp_s(av_frame: Any, stream: Any) -> Fraction | None:
    """By the file's own clock."""
    # An AVI stamps frames in the order of decoding. The stamp of the packet that brought a frame out of the
    # decoder, its dts, is in the order of display.
    ticks = av_frame.dts if stream.container.format.name == "avi" else av_frame.pts
    if ticks is None or is_elementary_stream(stream.container):
        return None
    return Fraction(ticks * stream.time_base.numerator, stream.time_base.denominator)


class _AviIndex:
    """An AVI has no time stamps, so FFmpeg counts its packets. After a loss, only the index tells the true count."""

    def __init__(self, stream: Any, checker: DamageChecker) -> None:
        self._checker = checker
        self._ticks_by_byte = {entry.pos + _AVI_CHUNK_HEADER_BYTES: entry.timestamp for entry in stream.index_entries}
        self._lost_ticks = 0

    def restamp(self, packet: Any) -> None:
        true_ticks = self._ticks_by_byte.get(packet.pos)
        if true_ticks is None or packet.dts is None:
            return
        lost_ticks = true_ticks - packet.dts
        if lost_ticks > self._lost_ticks:
            self._checker.report("data is missing")
        self._lost_ticks = lost_ticks
        packet.pts = true_ticks
        packet.dts = true_ticks
