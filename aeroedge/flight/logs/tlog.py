"""A ground station's telemetry log: the MAVLink that it heard, each message with the Unix time of its arrival."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as dialect

from aeroedge.flight.messages import READ

_STAMP_BYTES, _HEADER_BYTES = 8, 3
_OVERHEAD_BYTES = {dialect.PROTOCOL_MARKER_V1: 8, dialect.PROTOCOL_MARKER_V2: 12}
_WANTED = {getattr(dialect, f"MAVLINK_MSG_ID_{name}") for name in READ}


def read_tlog(path: Path) -> Generator[tuple[float, Any], None, None]:
    """A record is a Unix time in microseconds and one packet. After damage, the next whole record is looked for.

    mavutil's reader would decode every message, and switches the whole process's MAVLink version as it goes.
    """
    mav = dialect.MAVLink(None)
    with path.open("rb") as file:
        while len(head := file.read(_STAMP_BYTES + _HEADER_BYTES)) == _STAMP_BYTES + _HEADER_BYTES:
            marker, length, flags = head[_STAMP_BYTES:]
            if marker not in _OVERHEAD_BYTES or head[0]:  # a real time starts with a zero byte
                file.seek(1 - len(head), 1)
                continue
            is_v2 = marker == dialect.PROTOCOL_MARKER_V2
            size = _OVERHEAD_BYTES[marker] + length + dialect.MAVLINK_SIGNATURE_BLOCK_LEN * (is_v2 and flags & 1)
            packet = head[_STAMP_BYTES:] + file.read(size - _HEADER_BYTES)
            if int.from_bytes(packet[7:10] if is_v2 else packet[5:6], "little") in _WANTED:
                try:
                    yield int.from_bytes(head[:_STAMP_BYTES], "big") / 1e6, mav.decode(bytearray(packet))
                except dialect.MAVError:
                    continue
