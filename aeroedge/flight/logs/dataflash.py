"""ArduPilot's onboard log, a .bin file."""

from collections.abc import Generator, Iterator
from contextlib import closing
from math import radians
from pathlib import Path
from typing import Any

from aeroedge.core.errors import InputError, first_line
from aeroedge.flight.pose import quaternion_of
from aeroedge.flight.readings import (
    Attitude,
    Estimator,
    Fix,
    GimbalAngles,
    Home,
    Position,
    Reading,
    autopilot_altitude,
)

START = b"\xa3\x95"
NAMES = ("POS or GPS", "ATT", "MNT")
_READ = ["ATT", "POS", "GPS", "GPS2", "EKF4", "NKF4", "XKF4", "ORGN", "MNT"]
_HOME_ORIGIN = 1  # ORGN's Type


def read_dataflash(path: Path) -> Generator[tuple[float, Reading], None, None]:
    """Each reading with its Unix time, which pymavlink takes from the GPS."""
    from pymavlink.DFReader import DFReader_binary

    try:
        with closing(DFReader_binary(str(path))) as log:
            while message := log.recv_match(type=_READ):
                time_s = message._timestamp
                for reading in _readings_of(message.to_dict(), time_s):
                    yield time_s, reading
    except Exception as error:  # pymavlink has no errors of its own for a damaged log
        raise InputError(f"{path} is damaged ({first_line(error)}). Download it from the autopilot again.") from error


def _readings_of(fields: dict[str, Any], time_s: float) -> Iterator[Reading]:
    name = fields["mavpackettype"]
    if name == "ATT":
        yield Attitude(time_s, quaternion_of(*(radians(fields[axis]) for axis in ("Roll", "Pitch", "Yaw"))))
    elif name in ("GPS", "GPS2"):
        yield Fix.of(fields["Status"], fields.get("HDop", 1.0), receiver=fields.get("I", int(name == "GPS2")))
    elif name.endswith("KF4") and "SS" in fields and fields.get("C", 0) == fields.get("PI", 0):  # the core in use
        yield Estimator.of(fields["SS"])
    elif name == "ORGN" and fields["Type"] == _HOME_ORIGIN:
        yield Home(fields["Lat"], fields["Lng"])
    elif name == "MNT" and fields.get("I", 0) == 0:
        angles_deg = fields["Roll"], fields["Pitch"], fields["YawB"]
        yield GimbalAngles(time_s, quaternion_of(*map(radians, angles_deg)), "heading")

    # POS is the estimator's position. Logs from before it have their height above home in GPS.
    height_m = fields.get("RelHomeAlt") if name == "POS" else fields.get("RelAlt", fields.get("RAlt"))
    if name in ("POS", "GPS") and height_m is not None:
        altitude = autopilot_altitude(fields["Alt"])
        yield Position(time_s, fields["Lat"], fields["Lng"], height_m, altitude)
