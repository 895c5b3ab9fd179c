"""A ground station's telemetry log: the MAVLink that it received, each message with the Unix time of its arrival."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as dialect

from aeroedge.flight.messages import USED_MESSAGES

_STAMP_BYTES = 8  # microseconds, big-endian
_PREFIX_BYTES = 3  # of a packet: its marker, its payload's length and, in MAVLink 2, its flags
_OVERHEAD_BYTES = {dialect.PROTOCOL_MARKER_V1: 8, dialect.PROTOCOL_MARKER_V2: 12}  # a packet's header and checksum
_MESSAGE_ID_BYTES = {dialect.PROTOCOL_MARKER_V1: slice(5, 6), dialect.PROTOCOL_MARKER_V2: slice(7, 10)}
_USED_MESSAGE_IDS = {getattr(dialect, f"MAVLINK_MSG_ID_{name}") for name in USED_MESSAGES}


def read_tlog(path: Path) -> Generator[tuple[float, Any], None, None]:
    """Each message that is used, with its Unix time. A record is a time stamp and one packet. Damage is skipped.

    mavutil's reader would decode every message, and switches the whole process's MAVLink version as it goes.
    """
    mav = dialect.MAVLink(None)
    head_bytes = _STAMP_BYTES + _PREFIX_BYTES
    with path.open("rb") as file:
        while True:
            head = file.read(head_bytes)
            if len(head) < head_bytes:
                return
            stamp = head[:_STAMP_BYTES]
            prefix = head[_STAMP_BYTES:]
            marker, payload_bytes, flags = prefix
            is_record = marker in _OVERHEAD_BYTES and stamp[0] == 0  # any real time starts with a zero byte
            if not is_record:
                file.seek(1 - head_bytes, os.SEEK_CUR)  # try again one byte further on
                continue

            packet_bytes = _OVERHEAD_BYTES[marker] + payload_bytes
            if marker == dialect.PROTOCOL_MARKER_V2 and flags & dialect.MAVLINK_IFLAG_SIGNED:
                packet_bytes += dialect.MAVLINK_SIGNATURE_BLOCK_LEN
            packet = prefix + file.read(packet_bytes - _PREFIX_BYTES)
            message_id = int.from_bytes(packet[_MESSAGE_ID_BYTES[marker]], "little")
            if message_id not in _USED_MESSAGE_IDS:
                continue
            try:
                message = mav.decode(bytearray(packet))
            except dialect.MAVError:
                continue
            yield int.from_bytes(stamp, "big") / 1e6, message
