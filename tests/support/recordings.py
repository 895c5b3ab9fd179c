"""What a flight leaves behind: a telemetry log, and photos with DJI's tags."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image
from pymavlink.dialects.v20 import ardupilotmega as dialect
from pymavlink.quaternion import QuaternionBase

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


def write_photo(name, size_wh=(480, 360), as_elements=False, orientation=1, exif_tags=(), **tags):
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
    exif.update(dict(exif_tags))
    Image.fromarray(scene(0, size_wh[::-1])).save(name, exif=exif, xmp=xmp.encode())


def write_dataflash(path):
    """Eight seconds, with the fields of ArduPilot 4."""
    formats = {
        1: ("ATT", "Qfff", "<Qfff", "TimeUS,Roll,Pitch,Yaw"),
        2: ("POS", "QLLff", "<Qiiff", "TimeUS,Lat,Lng,Alt,RelHomeAlt"),
        3: ("GPS", "QBBIHf", "<QBBIHf", "TimeUS,I,Status,GMS,GWk,HDop"),
        4: ("XKF4", "QBIb", "<QBIb", "TimeUS,C,SS,PI"),
        5: ("ORGN", "QBLL", "<QBii", "TimeUS,Type,Lat,Lng"),
        128: ("FMT", "BBnNZ", "<BB4s16s64s", "Type,Length,Name,Format,Columns"),
    }

    def entry(kind, *values):
        return b"\xa3\x95" + bytes([kind]) + struct.pack(formats[kind][2], *values)

    data = b""
    for kind, (name, letters, layout, columns) in reversed(formats.items()):
        data += entry(128, kind, 3 + struct.calcsize(layout), name.encode(), letters.encode(), columns.encode())
    for step in range(80):
        (latitude, longitude, height_m), angles = aircraft.state_at(step / 10)
        boot_us, place = 50_000_000 + step * 100_000, (round(latitude * 1e7), round(longitude * 1e7))
        data += entry(3, boot_us, 0, 3, 1000 + step * 100, 2400, 0.8) + entry(4, boot_us, 0, 831, 0)
        data += entry(5, boot_us, 1, *(round(degrees * 1e7) for degrees in aircraft.HOME))
        data += entry(1, boot_us, *np.degrees(angles)) + entry(2, boot_us, *place, height_m + aircraft.HOME_M, height_m)
    path.write_bytes(data)
    return data


def write_ulog(path):
    """Eight seconds, with the fields of PX4 1.15."""
    topics = {
        "vehicle_attitude": ("float[4] q;", "4f"),
        "vehicle_global_position": ("double lat;double lon;float alt;", "ddf"),
        "home_position": ("double lat;double lon;float alt;", "ddf"),
        "vehicle_gps_position": ("uint64_t time_utc_usec;float eph;uint8_t fix_type;", "QfB"),
    }

    def message(kind, body):
        return struct.pack("<H", len(body)) + kind + body

    def entry(name, boot_us, *values):
        return message(b"D", struct.pack("<HQ" + topics[name][1], list(topics).index(name), boot_us, *values))

    data = b"ULog\x01\x12\x35\x00" + bytes(8)
    data += b"".join(
        message(b"F", f"{name}:uint64_t timestamp;{fields}".encode()) for name, (fields, _) in topics.items()
    )
    data += b"".join(message(b"A", struct.pack("<BH", 0, key) + name.encode()) for key, name in enumerate(topics))
    data += entry("home_position", 1, *aircraft.HOME, aircraft.HOME_M)
    for step in range(80):
        (latitude, longitude, height_m), angles = aircraft.state_at(step / 10)
        boot_us = 50_000_000 + step * 100_000
        data += entry("vehicle_gps_position", boot_us, UNIX_S * 10**6 + boot_us, 0.9, 3)
        data += entry("vehicle_attitude", boot_us, *QuaternionBase(list(angles)).q)
        data += entry("vehicle_global_position", boot_us, latitude, longitude, height_m + aircraft.HOME_M)
    path.write_bytes(data)
    return data


def write_subtitles(path, line_of, seconds=6):
    blocks = []
    for index in range(10 * seconds):
        start, end = (f"00:00:{step // 10:02},{step % 10}00" for step in (index, index + 1))
        blocks.append(f"{index + 1}\r\n{start} --> {end}\r\n<font>{line_of(index / 10)}</font>\r\n")
    Path(path).write_bytes(b"\xef\xbb\xbf" + "\r\n".join(blocks).encode())
