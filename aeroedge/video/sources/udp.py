"""Detecting a UDP stream's codec from its first packets, since nothing announces it."""

from collections import Counter
from typing import Any

from aeroedge.video import gstreamer

_VOTES_NEEDED = 8  # packets that show a codec, of which the majority decides

_TS_SYNC_BYTE = 0x47
_TS_PACKET_BYTES = 188

_RTP_VERSION = 2
_RTP_HEADER_BYTES = 12
_RTCP_PAYLOAD_TYPES = range(72, 77)  # what an RTCP packet's type reads as, in an RTP header
_STATIC_PAYLOAD_TYPES = {26: "jpeg", 33: "rtp-mpegts"}

_NAL_HEADER_BYTES = 2  # in H.265
# Slices, key frames' slices, parameter sets and SEI, and RTP's aggregation and fragmentation units.
_H265_NAL_TYPES = {*range(10), *range(16, 22), *range(32, 41), 48, 49}


def codec_of(packet: bytes) -> str | None:
    """A key of `addresses.UDP_CODECS`; None for a packet that tells nothing."""
    if len(packet) < _RTP_HEADER_BYTES + _NAL_HEADER_BYTES:
        return None
    if packet[0] == _TS_SYNC_BYTE and len(packet) % _TS_PACKET_BYTES == 0:
        return "mpegts"

    version = packet[0] >> 6
    payload_type = packet[1] & 0x7F
    if version != _RTP_VERSION or payload_type in _RTCP_PAYLOAD_TYPES:
        return None
    if payload_type in _STATIC_PAYLOAD_TYPES:
        return _STATIC_PAYLOAD_TYPES[payload_type]

    start = _rtp_payload_offset(packet)
    nal_header = packet[start : start + _NAL_HEADER_BYTES]
    if len(nal_header) < _NAL_HEADER_BYTES:
        return None
    return "h265" if _is_h265_header(nal_header) else "h264"


def _rtp_payload_offset(packet: bytes) -> int:
    contributor_count = packet[0] & 0x0F
    has_extension = packet[0] & 0x10
    offset = _RTP_HEADER_BYTES + 4 * contributor_count
    if has_extension:
        extension_words = int.from_bytes(packet[offset + 2 : offset + 4], "big")
        offset += 4 + 4 * extension_words
    return offset


def _is_h265_header(header: bytes) -> bool:
    """H.264's first two bytes seldom pass this test, and never for many packets in a row."""
    bits = int.from_bytes(header, "big")
    forbidden_bit = bits >> 15
    nal_type = (bits >> 9) & 0x3F
    layer_id = (bits >> 3) & 0x3F
    temporal_id_plus_1 = bits & 0x07
    return forbidden_bit == 0 and nal_type in _H265_NAL_TYPES and layer_id == 0 and temporal_id_plus_1 != 0


class CodecSniffer:
    """A probe on the source element's pad. It consumes no packets, since the first may hold the only key frame."""

    def __init__(self, source: Any) -> None:
        self.packet_count = 0  # until the codec is known
        self.codec: str | None = None
        self._votes: Counter[str] = Counter()
        source.get_static_pad("src").add_probe(gstreamer.load().PadProbeType.BUFFER, self._on_packet)

    def _on_packet(self, _pad: Any, info: Any) -> Any:
        gst = gstreamer.load()
        self.packet_count += 1
        buffer = info.get_buffer()
        codec = codec_of(buffer.extract_dup(0, buffer.get_size()))
        if codec:
            self._votes[codec] += 1
        if self._votes.total() < _VOTES_NEEDED:
            return gst.PadProbeReturn.OK
        self.codec, _ = self._votes.most_common(1)[0]
        return gst.PadProbeReturn.REMOVE
