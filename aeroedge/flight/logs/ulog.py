"""PX4's onboard log, a .ulg file."""

import heapq
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from aeroedge.core.errors import InputError, first_line, require
from aeroedge.flight.readings import (
    Attitude,
    Estimator,
    Fix,
    GimbalAngles,
    Home,
    Position,
    Reading,
    autopilot_altitude,
    frame_of_gimbal,
)

START = b"ULog\x01\x12\x35"
_POSITION, _ATTITUDE, _GIMBAL = NAMES = "vehicle_global_position", "vehicle_attitude", "gimbal_device_attitude_status"
_GPS, _HOME, _LOCAL = "vehicle_gps_position", "home_position", "vehicle_local_position"

Topics = dict[str, dict[str, np.ndarray]]  # by topic, then by field
Stamped = Iterator[tuple[float, Reading]]  # with seconds since boot


def read_ulog(path: Path) -> Generator[tuple[float, Reading], None, None]:
    """Each reading with its Unix time, if the GPS has told that, and else with the time since boot."""
    pyulog = require("pyulog", "flight")
    try:
        log = pyulog.ULog(str(path), [*NAMES, _GPS, _HOME, _LOCAL])
        topics = {one.name: one.data for one in log.data_list if one.multi_id == 0}
        booted_s = _booted_unix_s(topics)
        streams = _fixes(topics), _homes(topics), _positions(topics), _turns(topics, _ATTITUDE), _turns(topics, _GIMBAL)
        for boot_s, reading in heapq.merge(*streams, key=lambda stamped: stamped[0]):
            yield booted_s + boot_s, reading
    except Exception as error:  # pyulog has no errors of its own for a damaged log
        raise InputError(f"{path} is damaged ({first_line(error)}). Download it from the autopilot again.") from error


def _rows(topics: Topics, name: str, *fields: str) -> Iterator[tuple[Any, ...]]:
    """The seconds since boot, and then these fields. NaN stands for one that this version of PX4 does not have."""
    if topic := topics.get(name):
        times_s = (topic["timestamp"] / 1e6).tolist()
        columns = [topic[field].tolist() if field in topic else [np.nan] * len(times_s) for field in fields]
        yield from zip(times_s, *columns, strict=True)


def _booted_unix_s(topics: Topics) -> float:
    rows = _rows(topics, _GPS, "time_utc_usec")
    return next((unix_us / 1e6 - boot_s for boot_s, unix_us in rows if unix_us > 0), 0.0)


def _fixes(topics: Topics) -> Stamped:
    for boot_s, fix_type, accuracy_m in _rows(topics, _GPS, "fix_type", "eph"):
        yield boot_s, Fix.of(fix_type, accuracy_m=accuracy_m)
        # PX4 logs a position only while its estimator has one.
        yield boot_s, Estimator(has_position=_POSITION in topics)


def _homes(topics: Topics) -> Stamped:
    return ((boot_s, Home(*place)) for boot_s, *place in _rows(topics, _HOME, "lat", "lon"))


def _turns(topics: Topics, name: str) -> Stamped:
    for boot_s, flags, *wxyz in _rows(topics, name, "device_flags", "q[0]", "q[1]", "q[2]", "q[3]"):
        turn = boot_s, np.array(wxyz)
        yield boot_s, Attitude(*turn) if name == _ATTITUDE else GimbalAngles(*turn, frame_of_gimbal(flags))


def _positions(topics: Topics) -> Stamped:
    if _POSITION not in topics:
        yield from _positions_of_the_receiver(topics)
        return
    homes = topics.get(_HOME) or {field: values[:1] for field, values in topics[_POSITION].items()}
    home_times_s = homes["timestamp"] / 1e6
    for boot_s, latitude, longitude, altitude_m, is_valid in _rows(
        topics, _POSITION, "lat", "lon", "alt", "lat_lon_valid"
    ):
        home_m = float(homes["alt"][max(home_times_s.searchsorted(boot_s, "right") - 1, 0)])
        if is_valid == 0:
            latitude = longitude = 0.0
        altitude = autopilot_altitude(altitude_m)
        yield boot_s, Position(boot_s, latitude, longitude, altitude_m - home_m, altitude)


def _positions_of_the_receiver(topics: Topics) -> Stamped:
    """For a flight on which the estimator never took up the GPS. It still knew its height."""
    if local := topics.get(_LOCAL):
        for boot_s, *places in _rows(topics, _GPS, "lat", "lon", "latitude_deg", "longitude_deg"):
            latitude, longitude = places[2:] if np.isnan(places[0]) else (places[0] / 1e7, places[1] / 1e7)
            height_m = -float(np.interp(boot_s * 1e6, local["timestamp"], local["z"]))
            yield boot_s, Position(boot_s, latitude, longitude, height_m)
