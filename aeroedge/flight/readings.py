"""What an aircraft reports, in one form for links, logs and subtitles. `boot_s` is on the sender's own clock."""

from typing import Literal, NamedTuple

import numpy as np

from aeroedge.flight.pose import Altitude

# What a gimbal's angles are measured from: north and the horizon, the nose's heading and the horizon, or the airframe.
GimbalFrame = Literal["north", "heading", "airframe"]

# MAVLink's GPS_FIX_TYPE
_FIX_3D = 3
_FIX_DIFFERENTIAL = 4
_FIX_RTK_FLOAT = 5
_FIX_RTK_FIXED = 6
# One standard deviation along one axis, of a usual receiver.
_DEVIATION_BY_FIX_M = {_FIX_3D: 1.2, _FIX_DIFFERENTIAL: 0.8, _FIX_RTK_FLOAT: 0.4, _FIX_RTK_FIXED: 0.1}
_GPS_ALTITUDE_DEVIATION_M = 4.0

# EKF_STATUS_FLAGS
_EKF_POS_HORIZ_ABS = 16  # it has a latitude and longitude
_EKF_CONST_POS_MODE = 128  # it has nothing to measure them with, and assumes that it stands still

# GIMBAL_DEVICE_FLAGS
_YAW_LOCK = 16
_YAW_IN_VEHICLE_FRAME = 32
_YAW_IN_EARTH_FRAME = 64


def autopilot_altitude(metres: float) -> Altitude:
    """Autopilots count their altitude from the sea, and have it from their GPS."""
    return Altitude(metres, "sea", _GPS_ALTITUDE_DEVIATION_M)


def frame_of_gimbal(flags: int) -> GimbalFrame:
    """From its GIMBAL_DEVICE_FLAGS. Older gimbals state no frame, and their yaw is from north while it is locked."""
    stated_frame = flags & (_YAW_IN_VEHICLE_FRAME | _YAW_IN_EARTH_FRAME)
    if stated_frame:
        return "north" if stated_frame == _YAW_IN_EARTH_FRAME else "heading"
    return "north" if flags & _YAW_LOCK else "heading"


class Position(NamedTuple):
    boot_s: float
    latitude: float
    longitude: float
    height_m: float  # above home
    altitude: Altitude | None = None
    deviation_m: float = 0.0  # beyond that of the GPS fix


class Attitude(NamedTuple):
    boot_s: float
    wxyz: np.ndarray
    heading_deviation_rad: float = 0.0  # beyond that of a compass


class GimbalAngles(NamedTuple):
    boot_s: float | None  # some gimbals have no clock
    wxyz: np.ndarray
    frame: GimbalFrame


class Fix(NamedTuple):
    """The quality of one GPS receiver's fix."""

    deviation_m: float | None  # None if it has no 3D fix
    receiver: int = 0

    @classmethod
    def of(cls, fix_type: int, hdop: float = 1.0, accuracy_m: float = 0.0, receiver: int = 0) -> "Fix":
        """`accuracy_m` is the receiver's own estimate, if it gives one. That is a radius, and tends to be too small."""
        if fix_type < _FIX_3D:
            return cls(None, receiver)
        usual_m = _DEVIATION_BY_FIX_M.get(fix_type, _DEVIATION_BY_FIX_M[_FIX_3D])
        if accuracy_m > 0:
            along_one_axis_m = accuracy_m / 2**0.5
            return cls(max(usual_m, along_one_axis_m), receiver)
        if fix_type >= _FIX_RTK_FLOAT:
            return cls(usual_m, receiver)
        return cls(usual_m * max(hdop, 1), receiver)


class Estimator(NamedTuple):
    """The status of the autopilot's state estimator."""

    has_position: bool

    @classmethod
    def of(cls, flags: int) -> "Estimator":
        """From ArduPilot's EKF_STATUS_FLAGS, or PX4's ESTIMATOR_STATUS_FLAGS, whose bits agree."""
        is_absolute = bool(flags & _EKF_POS_HORIZ_ABS)
        is_only_assumed = bool(flags & _EKF_CONST_POS_MODE)
        return cls(has_position=is_absolute and not is_only_assumed)


class Home(NamedTuple):
    latitude: float
    longitude: float


Reading = Position | Attitude | GimbalAngles | Fix | Estimator | Home
