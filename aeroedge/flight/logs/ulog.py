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

MAGIC = b"ULog\x01\x12\x35"

_POSITION = "vehicle_global_position"
_LOCAL_POSITION = "vehicle_local_position"
_ATTITUDE = "vehicle_attitude"
_GIMBAL = "gimbal_device_attitude_status"
_GPS = "vehicle_gps_position"
_HOME = "home_position"
_USED_TOPICS = [_POSITION, _LOCAL_POSITION, _ATTITUDE, _GIMBAL, _GPS, _HOME]
READING_NAMES = (_POSITION, _ATTITUDE, _GIMBAL)
_QUATERNION_FIELDS = ("q[0]", "q[1]", "q[2]", "q[3]")

Topics = dict[str, dict[str, np.ndarray]]  # by topic, then by field
TimedReadings = Iterator[tuple[float, Reading]]  # each with its seconds since boot


def read_ulog(path: Path) -> Generator[tuple[float, Reading], None, None]:
    """Each reading with its Unix time, if the GPS has told that, and else with the time since boot."""
    pyulog = require("pyulog", "flight")
    try:
        log = pyulog.ULog(str(path), _USED_TOPICS)
        topics = {topic.name: topic.data for topic in log.data_list if topic.multi_id == 0}  # the first of each sensor
        booted_s = _booted_unix_s(topics)
        streams = (_fixes(topics), _homes(topics), _positions(topics), _attitudes(topics), _gimbal_angles(topics))
        for boot_s, reading in heapq.merge(*streams, key=lambda timed: timed[0]):
            yield booted_s + boot_s, reading
    except Exception as error:  # pyulog has no errors of its own for a damaged log
        raise InputError(f"{path} is damaged ({first_line(error)}). Download it from the autopilot again.") from error


def _rows(topics: Topics, name: str, *fields: str) -> Iterator[tuple[Any, ...]]:
    """For each message, the seconds since boot and then these fields. One that this version of PX4 lacks is NaN."""
    topic = topics.get(name)
    if not topic:
        return
    times_s = (topic["timestamp"] / 1e6).tolist()
    missing = [np.nan] * len(times_s)
    columns = [topic[field].tolist() if field in topic else missing for field in fields]
    yield from zip(times_s, *columns, strict=True)


def _booted_unix_s(topics: Topics) -> float:
    """Zero if the GPS never told the time."""
    for boot_s, unix_us in _rows(topics, _GPS, "time_utc_usec"):
        if unix_us > 0:
            return unix_us / 1e6 - boot_s
    return 0.0


def _fixes(topics: Topics) -> TimedReadings:
    for boot_s, fix_type, accuracy_m in _rows(topics, _GPS, "fix_type", "eph"):
        yield boot_s, Fix.of(fix_type, accuracy_m=accuracy_m)
        # PX4 logs a position only while its estimator has one.
        yield boot_s, Estimator(has_position=_POSITION in topics)


def _homes(topics: Topics) -> TimedReadings:
    for boot_s, latitude, longitude in _rows(topics, _HOME, "lat", "lon"):
        yield boot_s, Home(latitude, longitude)


def _attitudes(topics: Topics) -> TimedReadings:
    for boot_s, *wxyz in _rows(topics, _ATTITUDE, *_QUATERNION_FIELDS):
        yield boot_s, Attitude(boot_s, np.array(wxyz))


def _gimbal_angles(topics: Topics) -> TimedReadings:
    for boot_s, flags, *wxyz in _rows(topics, _GIMBAL, "device_flags", *_QUATERNION_FIELDS):
        yield boot_s, GimbalAngles(boot_s, np.array(wxyz), frame_of_gimbal(flags))


def _positions(topics: Topics) -> TimedReadings:
    return _estimated_positions(topics) if _POSITION in topics else _gps_positions(topics)


def _estimated_positions(topics: Topics) -> TimedReadings:
    """Heights are above the home that was set at the time. In a log with no home, they are above the first position."""
    homes = topics.get(_HOME)
    if not homes:
        homes = {field: values[:1] for field, values in topics[_POSITION].items()}
    home_times_s = homes["timestamp"] / 1e6

    rows = _rows(topics, _POSITION, "lat", "lon", "alt", "lat_lon_valid")
    for boot_s, latitude, longitude, altitude_m, is_valid in rows:
        home_index = max(home_times_s.searchsorted(boot_s, "right") - 1, 0)
        height_m = altitude_m - float(homes["alt"][home_index])
        if is_valid == 0:  # it is NaN in versions that lack the field
            latitude = longitude = 0.0  # which Aircraft reads as no fix
        yield boot_s, Position(boot_s, latitude, longitude, height_m, autopilot_altitude(altitude_m))


def _gps_positions(topics: Topics) -> TimedReadings:
    """For a flight on which the estimator never used the GPS. It still knew its height."""
    local = topics.get(_LOCAL_POSITION)
    if not local:
        return
    rows = _rows(topics, _GPS, "lat", "lon", "latitude_deg", "longitude_deg")
    for boot_s, latitude_e7, longitude_e7, latitude, longitude in rows:
        if not np.isnan(latitude_e7):  # older versions of PX4 log integers
            latitude = latitude_e7 / 1e7
            longitude = longitude_e7 / 1e7
        down_m = float(np.interp(boot_s * 1e6, local["timestamp"], local["z"]))
        yield boot_s, Position(boot_s, latitude, longitude, height_m=-down_m)
