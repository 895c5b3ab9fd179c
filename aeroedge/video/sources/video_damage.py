"""Detecting damage in a video file. FFmpeg reads past most of it, and tells only its own log."""

import os
from bisect import bisect_left
from typing import Any, BinaryIO, NamedTuple

from aeroedge.video.sources.video_clock import VideoClock

# In these containers packets lie back to back, so a wider gap between two is data that the demuxer skipped.
_CONTIGUOUS_FORMATS = ("matroska", "flv")
_MAX_BYTES_BETWEEN_PACKETS = 256

# These demuxers take a run of zeros for padding, so we search the file for such runs ourselves.
_ZERO_PADDED_FORMATS = ("mpegts", "asf", "h264", "hevc")
_ZERO_BLOCK = bytes(4096)
_MAX_SEARCH_BYTES = 1 << 24
_MAX_SHARE_OF_SKIPS = 0.1  # with zeros after more of its packets than this, it is the encoder that pads them

# These stamp every packet, so a loss shows as a pause. Their header gives one duration for picture and sound together.
_TIMED_FORMATS = ("matroska", "flv", "asf")
_MIN_PAUSE_FRAMES = 1.5  # the time between two frames that counts as a pause

_TS_PACKET_SIZES = (188, 192, 204)  # in bytes: plain, with a time code, and with error correction
_DECODER_DELAY_FRAMES = 32  # how long after its packet a frame may come out
_MICROSECONDS_PER_S = 1e6
# An intact video may end short of its stated duration by the sum of these.
_SLACK_FRAMES = 3
_SLACK_S = 0.1


class Damage(NamedTuple):
    time_s: float
    description: str


class DamageChecker:
    """Give it every packet and every decoded frame, and then ask for `all_damage`.

    Damage is dated by the latest frame that had been decoded when it was met.
    """

    def __init__(self, file: BinaryIO, stream: Any, clock: VideoClock, frame_period_s: float) -> None:
        self._file = file
        self._stream = stream
        self._clock = clock
        self._frame_period_s = frame_period_s
        self._format = stream.container.format.name.split(",")[0]  # as in "matroska,webm"

        self._damage: list[Damage] = []
        # Signs that are damage only in some cases, each as a list of times.
        self._corrupt_packets_s: list[float] = []  # the demuxer flagged a packet
        self._skips_s: list[float] = []  # it skipped bytes
        self._pauses_s: list[float] = []  # the next frame came late

        self._frame_time_s = 0.0
        self._stream_ends_s = {"video": 0.0, "audio": 0.0}
        self._packet_count = 0
        self._packet_start_byte = 0  # of the packet that lies furthest into the file
        self._packet_end_byte = 0

    def add_packet(self, packet: Any) -> None:
        if not packet.size:
            return
        if packet.is_corrupt:
            self._corrupt_packets_s.append(self._frame_time_s)

        if packet.pos is not None and packet.pos >= self._packet_start_byte:
            if self._packet_count and self._has_skipped_data_before(packet.pos):
                self._skips_s.append(self._frame_time_s)
            self._packet_start_byte = packet.pos
            self._packet_end_byte = packet.pos + packet.size
            self._packet_count += 1

        stream_type = packet.stream.type
        counts_towards_duration = packet.stream is self._stream or stream_type == "audio"
        if counts_towards_duration and packet.pts is not None:
            end_ticks = packet.pts + (packet.duration or 0)
            end_s = float(end_ticks * packet.time_base)
            self._stream_ends_s[stream_type] = max(self._stream_ends_s[stream_type], end_s)

    def add_frame(self, av_frame: Any, time_s: float) -> None:
        is_late = time_s - self._frame_time_s > _MIN_PAUSE_FRAMES * self._frame_period_s
        if is_late and self._skips_s:
            self._pauses_s.append(self._frame_time_s)
        self._frame_time_s = time_s
        if av_frame.is_corrupt:
            self.report("a frame is incomplete")

    def report(self, description: str) -> None:
        self._damage.append(Damage(self._frame_time_s, description))

    def all_damage(self) -> list[Damage]:
        """In order of time. Call it after the last frame, while the file is still open."""
        missing = [Damage(time_s, "data is missing") for time_s in self._corruptions_s() + self._losses_s()]
        damage = sorted(self._damage + missing)

        read_s, stated_s = self._read_and_stated_durations_s()
        if read_s < stated_s - _SLACK_FRAMES * self._frame_period_s - _SLACK_S:
            damage.append(Damage(self._frame_time_s, f"it ends, though its header says {stated_s:.1f} s"))
        elif self._ends_within_a_packet():
            damage.append(Damage(self._frame_time_s, "it ends in the middle of a packet"))
        return damage

    def _has_skipped_data_before(self, next_packet_byte: int) -> bool:
        if self._format in _ZERO_PADDED_FORMATS:
            size_bytes = min(next_packet_byte - self._packet_start_byte, _MAX_SEARCH_BYTES)
            self._file.seek(self._packet_start_byte)
            return _ZERO_BLOCK in self._file.read(size_bytes)
        if self._format in _CONTIGUOUS_FORMATS:
            return next_packet_byte - self._packet_end_byte > _MAX_BYTES_BETWEEN_PACKETS
        return False

    def _corruptions_s(self) -> list[float]:
        """Where two files were joined, the packets' numbering breaks and one is flagged, but nothing is lost."""
        joins_s = self._clock.restarts_s
        return [time_s for time_s in self._corrupt_packets_s if not self._is_just_before_any(time_s, joins_s)]

    def _losses_s(self) -> list[float]:
        """The skips that are lost data, and not padding."""
        if self._format in _TIMED_FORMATS:
            # Bytes between packets may be padding, and a pause may be the camera's. Both together show a loss.
            return [time_s for time_s in self._skips_s if self._is_just_before_any(time_s, self._pauses_s)]
        is_padding = len(self._skips_s) > _MAX_SHARE_OF_SKIPS * self._packet_count
        return [] if is_padding else self._skips_s

    def _is_just_before_any(self, time_s: float, sorted_times_s: list[float]) -> bool:
        next_index = bisect_left(sorted_times_s, time_s)
        if next_index == len(sorted_times_s):
            return False
        return sorted_times_s[next_index] - time_s <= _DECODER_DELAY_FRAMES * self._frame_period_s

    def _read_and_stated_durations_s(self) -> tuple[float, float]:
        """How much was read, and how much the file's header promises. Both are 0 if the format states no duration."""
        stream = self._stream
        container = stream.container
        video_end_s = self._stream_ends_s["video"]
        if self._format == "avi":  # for a cut file FFmpeg shortens the duration to fit, but not the count
            return video_end_s, float(stream.frames * stream.time_base)
        if self._format == "mov":
            start_s = float((stream.start_time or 0) * stream.time_base)
            stated_s = float((stream.duration or 0) * stream.time_base)
            return video_end_s - start_s, stated_s
        if self._format in _TIMED_FORMATS:
            read_s = max(self._stream_ends_s.values())
            if self._format == "flv":  # the others count their duration from zero
                read_s -= (container.start_time or 0) / _MICROSECONDS_PER_S
            return read_s, (container.duration or 0) / _MICROSECONDS_PER_S
        return 0, 0

    def _ends_within_a_packet(self) -> bool:
        file_bytes = os.fstat(self._file.fileno()).st_size
        if self._format == "mpegts":
            return not any(file_bytes % packet_bytes == 0 for packet_bytes in _TS_PACKET_SIZES)
        # Matroska that was written as a stream states no duration, and has no index after its last packet.
        is_streamed_matroska = self._format == "matroska" and not self._stream.container.duration
        return is_streamed_matroska and file_bytes - self._packet_end_byte > _MAX_BYTES_BETWEEN_PACKETS
