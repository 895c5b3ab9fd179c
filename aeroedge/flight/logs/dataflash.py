"""ArduPilot's onboard log, a .bin file."""

from collections.abc import Generator, Iterator
from contextlib import closing
from math import radians
from pathlib import Path
from typing import Any

import numpy as np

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

MAGIC = b"\xa3\x95"
READING_NAMES = ("POS or GPS", "ATT", "MNT")  # of position, attitude and gimbal
_ESTIMATOR_MESSAGES = ("EKF4", "NKF4", "XKF4")  # of ArduPilot's three generations of estimator
_USED_MESSAGES = ["ATT", "POS", "GPS", "GPS2", "ORGN", "MNT", *_ESTIMATOR_MESSAGES]
_HOME_ORIGIN = 1  # ORGN's Type. The other is the estimator's origin.


def read_dataflash(path: Path) -> Generator[tuple[float, Reading], None, None]:
    """Each reading with its Unix time, which pymavlink takes from the GPS."""
    from pymavlink.DFReader import DFReader_binary

    try:
        with closing(DFReader_binary(str(path))) as log:
            while message := log.recv_match(type=_USED_MESSAGES):
                time_s = message._timestamp
                for reading in _readings_of(message.to_dict(), time_s):
                    yield time_s, reading
    except Exception as error:  # pymavlink has no errors of its own for a damaged log
        raise InputError(f"{path} is damaged ({first_line(error)}). Download it from the autopilot again.") from error


def _readings_of(fields: dict[str, Any], time_s: float) -> Iterator[Reading]:
    """Newer logs number their receivers and gimbals in a field "I". Older ones lack it, and some other fields."""
    name = fields["mavpackettype"]
    if name == "ATT":
        yield Attitude(time_s, _quaternion(fields, yaw_field="Yaw"))
    elif name == "POS":  # the estimator's position
        yield from _position(fields, time_s, height_m=fields.get("RelHomeAlt"))
    elif name == "GPS":
        yield _fix(fields, default_receiver=0)
        # Logs from before POS have their height above home here, under one of two names.
        yield from _position(fields, time_s, height_m=fields.get("RelAlt", fields.get("RAlt")))
    elif name == "GPS2":
        yield _fix(fields, default_receiver=1)
    elif name in _ESTIMATOR_MESSAGES:
        is_primary_core = fields.get("C", 0) == fields.get("PI", 0)
        if is_primary_core and "SS" in fields:
            yield Estimator.of(flags=fields["SS"])
    elif name == "ORGN" and fields["Type"] == _HOME_ORIGIN:
        yield Home(fields["Lat"], fields["Lng"])
    elif name == "MNT" and fields.get("I", 0) == 0:
        yield GimbalAngles(time_s, _quaternion(fields, yaw_field="YawB"), "heading")


def _quaternion(fields: dict[str, Any], yaw_field: str) -> np.ndarray:
    return quaternion_of(radians(fields["Roll"]), radians(fields["Pitch"]), radians(fields[yaw_field]))


def _fix(fields: dict[str, Any], default_receiver: int) -> Fix:
    return Fix.of(fields["Status"], hdop=fields.get("HDop", 1.0), receiver=fields.get("I", default_receiver))


def _position(fields: dict[str, Any], time_s: float, height_m: float | None) -> Iterator[Position]:
    """One position; or none, if the message has no height above home."""
    if height_m is not None:
        yield Position(time_s, fields["Lat"], fields["Lng"], height_m, autopilot_altitude(fields["Alt"]))
