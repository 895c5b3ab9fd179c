"""What a flight leaves behind: a telemetry log, and photos with DJI's tags."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image
from pymavlink.dialects.v20 import common as dialect

from tests.support import aircraft
from tests.support.pictures import scene

UNIX_S = 1_790_000_000


def record(message, time_s, sender=(1, 1), v1=False):
    return struct.pack(">Q", round(time_s * 1e6)) + message.pack(dialect.MAVLink(None, *sender), force_mavlink1=v1)


def write_log(hole_s=(0, 0), v1=False):
    """The autopilot restarts half way, messages arrive unevenly, and some bytes are damaged."""
    rng, data = np.random.default_rng(0), b""
    for time_s in np.arange(0, 40, 0.1):
        messages = [
            dialect.MAVLink_heartbeat_message(2, 3, 0, 0, 4, 3),
            *aircraft.pose_messages(time_s, time_s % 20 + 9),
        ]
        if not hole_s[0] < time_s < hole_s[1]:
            late_s = rng.exponential(0.03) * (time_s > 0)
            data += b"".join(record(message, UNIX_S + time_s + late_s, v1=v1) for message in messages)
            data += b"\xfd\x07junk" * (rng.random() < 0.05)
    Path("flight.tlog").write_bytes(data[:-5])
    Path("camera.toml").write_text(aircraft.CAMERA_FILE)


def write_photo(name, size_wh=(480, 360), as_elements=False, orientation=1, **tags):
    tags = {"GimbalRollDegree": "+0.00", "GimbalPitchDegree": "-70.00", "GimbalYawDegree": "-120.5"} | tags
    tags = {"RelativeAltitude": "+100.000"} | tags
    form = "<drone-dji:{0}>{1}</drone-dji:{0}>" if as_elements else 'drone-dji:{}="{}"'
    text = "\n ".join(form.format(*tag) for tag in tags.items())
    xmp = f"<rdf:Description>{text}</rdf:Description>" if as_elements else f"<rdf:Description {text}/>"
    exif = Image.Exif()
    exif[0x0112], exif[0x8769], exif[0x8825] = (
        orientation,
        {0xA405: 24},
        {1: "S", 2: (33, 51, 36), 3: "W", 4: (70, 30, 0)},
    )
    Image.fromarray(scene(0, size_wh[::-1])).save(name, exif=exif, xmp=xmp.encode())
