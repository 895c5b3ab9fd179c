"""Telling from a UDP stream's first packets what it carries, since nothing announces it."""

from collections import Counter
from typing import Any

from aeroedge.video import gstreamer

_PACKETS_TO_JUDGE_BY = 8
_TS_SYNC, _TS_BYTES = 0x47, 188
_RTP_VERSION, _RTP_HEADER_BYTES, _RTCP_TYPES = 2, 12, range(72, 77)
_BY_PAYLOAD_TYPE = {26: "jpeg", 33: "rtp-mpegts"}
_H265_UNITS = {*range(10), *range(16, 22), *range(32, 41), 48, 49}


def codec_of(packet: bytes) -> str | None:
    """A key of `addresses.UDP_CODECS`; None for a packet that tells nothing."""
    if len(packet) < _RTP_HEADER_BYTES + 2:
        return None
    if packet[0] == _TS_SYNC and len(packet) % _TS_BYTES == 0:
        return "mpegts"
    if packet[0] >> 6 != _RTP_VERSION or (payload_type := packet[1] & 0x7F) in _RTCP_TYPES:
        return None
    if payload_type in _BY_PAYLOAD_TYPE:
        return _BY_PAYLOAD_TYPE[payload_type]
    at = _RTP_HEADER_BYTES + 4 * (packet[0] & 0x0F)
    if packet[0] & 0x10:  # a header extension
        at += 4 + 4 * int.from_bytes(packet[at + 2 : at + 4], "big")
    if len(packet) < at + 2:
        return None
    # H.265's header is a type, a layer of 0 and a small temporal id. H.264's seldom reads so, and never for long.
    first, second = packet[at : at + 2]
    return "h265" if first & 0x81 == 0 and first >> 1 in _H265_UNITS and 1 <= second <= 7 else "h264"


class Sniffer:
    """It looks on as packets enter the pipeline, and takes none away: the first may hold the only key frame."""

    def __init__(self, source: Any) -> None:
        self.packets = 0
        self.codec: str | None = None
        self._votes: Counter[str] = Counter()
        source.get_static_pad("src").add_probe(gstreamer.load().PadProbeType.BUFFER, self._see)

    def _see(self, _pad: Any, info: Any) -> Any:
        buffer, answers = info.get_buffer(), gstreamer.load().PadProbeReturn
        self.packets += 1
        if codec := codec_of(buffer.extract_dup(0, buffer.get_size())):
            self._votes[codec] += 1
        if self._votes.total() < _PACKETS_TO_JUDGE_BY:
            return answers.OK
        self.codec = self._votes.most_common(1)[0][0]
        return answers.REMOVE
