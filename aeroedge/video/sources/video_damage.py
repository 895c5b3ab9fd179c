"""Noticing damage in a video file. FFmpeg reads past most of it, and tells only its own log."""

import os
from bisect import bisect_left
from typing import Any, BinaryIO

from aeroedge.video.sources.video_clock import VideoClock

_PACKED_FORMATS = ("matroska", "flv")  # their packets follow each other with only a few bytes between
_MOST_BYTES_BETWEEN = 256
_SEARCHED_FORMATS = ("mpegts", "asf", "h264", "hevc")  # their demuxers take a stretch of zeros for padding
_BLANK_BLOCK, _LONGEST_SEARCH_BYTES = bytes(4096), 1 << 24
_PADDED_SHARE = 0.1  # with blank blocks after more of its packets than this, the encoder pads them
_TS_PACKET_BYTES = (188, 192, 204)
_DECODER_DELAY_FRAMES = 32  # how long after its packet a frame may come out
_SLACK_FRAMES, _SLACK_S = 3, 0.1  # how far short of its stated length a whole video may end


class DamageWatch:
    """Show it every packet and frame. Each finding is a time in the video, and what is wrong there."""

    def __init__(self, file: BinaryIO, stream: Any, clock: VideoClock, step_s: float) -> None:
        self._file, self._stream, self._clock, self._step_s = file, stream, clock, step_s
        self._format = stream.container.format.name.split(",")[0]
        self._faults: list[tuple[float, str]] = []
        self._breaks_s: list[float] = []  # packets that the demuxer doubted
        self._skips_s: list[float] = []  # bytes that it passed over
        self._pauses_s: list[float] = []
        self._ends_s = {"video": 0.0, "audio": 0.0}
        self._packets = self._start_byte = self._end_byte = 0
        self._shown_s = 0.0

    def see_packet(self, packet: Any) -> None:
        if not packet.size:
            return
        if packet.is_corrupt:
            self._breaks_s.append(self._shown_s)
        if packet.pos is not None and packet.pos >= self._start_byte:
            if self._packets and self._has_skipped_to(packet.pos):
                self._skips_s.append(self._shown_s)
            self._start_byte, self._end_byte = packet.pos, packet.pos + packet.size
            self._packets += 1
        if packet.pts is not None and (packet.stream is self._stream or packet.stream.type == "audio"):
            end_s = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            self._ends_s[packet.stream.type] = max(self._ends_s[packet.stream.type], end_s)

    def see_frame(self, decoded: Any, time_s: float) -> None:
        if self._skips_s and time_s - self._shown_s > 1.5 * self._step_s:
            self._pauses_s.append(self._shown_s)
        self._shown_s = time_s
        if decoded.is_corrupt:
            self.note("a frame is incomplete")

    def note(self, fault: str) -> None:
        self._faults.append((self._shown_s, fault))

    def findings(self) -> list[tuple[float, str]]:
        # Where two files were joined, the packets' numbering breaks and nothing is lost.
        breaks_s = [at_s for at_s in self._breaks_s if not self._comes_just_before(at_s, self._clock.restarts_s)]
        found = sorted([*self._faults, *((at_s, "data is missing") for at_s in breaks_s + self._losses_s())])
        read_s, stated_s = self._lengths_s()
        if read_s < stated_s - _SLACK_FRAMES * self._step_s - _SLACK_S:
            found.append((self._shown_s, f"it ends, though its header says {stated_s:.1f} s"))
        elif self._ends_within_a_packet():
            found.append((self._shown_s, "it ends in the middle of a packet"))
        return found

    def _has_skipped_to(self, byte: int) -> bool:
        if self._format in _SEARCHED_FORMATS:
            self._file.seek(self._start_byte)
            return _BLANK_BLOCK in self._file.read(min(byte - self._start_byte, _LONGEST_SEARCH_BYTES))
        return self._format in _PACKED_FORMATS and byte - self._end_byte > _MOST_BYTES_BETWEEN

    def _losses_s(self) -> list[float]:
        if self._format in (*_PACKED_FORMATS, "asf"):
            # Bytes between packets may be padding, and a pause may be the camera's. Both together show a loss.
            return [at_s for at_s in self._skips_s if self._comes_just_before(at_s, self._pauses_s)]
        return self._skips_s if len(self._skips_s) <= _PADDED_SHARE * self._packets else []

    def _comes_just_before(self, at_s: float, others_s: list[float]) -> bool:
        position = bisect_left(others_s, at_s)
        return position < len(others_s) and others_s[position] - at_s <= _DECODER_DELAY_FRAMES * self._step_s

    def _lengths_s(self) -> tuple[float, float]:
        """How much was read, and how much the file's header promises."""
        stream, container = self._stream, self._stream.container
        if self._format == "avi":  # for a cut file, FFmpeg shortens the duration to fit
            return self._ends_s["video"], float(stream.frames * stream.time_base)
        if self._format == "mov":
            start_s = float((stream.start_time or 0) * stream.time_base)
            return self._ends_s["video"] - start_s, float((stream.duration or 0) * stream.time_base)
        if self._format in (*_PACKED_FORMATS, "asf"):  # the length is that of picture and sound
            start_s = (container.start_time or 0) / 1e6 if self._format == "flv" else 0  # the others count from zero
            return max(self._ends_s.values()) - start_s, (container.duration or 0) / 1e6
        return 0, 0  # the others state no length

    def _ends_within_a_packet(self) -> bool:
        size_bytes = os.fstat(self._file.fileno()).st_size
        if self._format == "mpegts":
            return all(size_bytes % packet_bytes for packet_bytes in _TS_PACKET_BYTES)
        # Matroska that was written as a stream states no length, and has no index after its last packet.
        is_streamed = self._format == "matroska" and not self._stream.container.duration
        return is_streamed and size_bytes - self._end_byte > _MOST_BYTES_BETWEEN
