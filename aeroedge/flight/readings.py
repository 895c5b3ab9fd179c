"""What an aircraft reports, in one form for links, logs and subtitles. `boot_s` is on the sender's own clock."""

from typing import Literal, NamedTuple

import numpy as np

from aeroedge.flight.pose import Altitude

# What a gimbal's angles are measured from: north and the horizon, the nose's heading and the horizon, or the airframe.
GimbalFrame = Literal["north", "heading", "airframe"]
# One standard deviation along one axis, by MAVLink's GPS_FIX_TYPE: 3D, differential, RTK float and RTK fixed.
_DEVIATION_BY_FIX_M = {3: 1.2, 4: 0.8, 5: 0.4, 6: 0.1}
_PLAIN_FIX, _RTK = 3, 5
_EKF_HAS_POSITION, _EKF_HOLDS_STILL = 16, 128  # EKF_POS_HORIZ_ABS and EKF_CONST_POS_MODE
_YAW_LOCK, _YAW_IN_VEHICLE_FRAME, _YAW_IN_EARTH_FRAME = 16, 32, 64
_GPS_ALTITUDE_DEVIATION_M = 4.0


def autopilot_altitude(metres: float) -> Altitude:
    """Autopilots count it from the sea, and have it from their GPS."""
    return Altitude(metres, "sea", _GPS_ALTITUDE_DEVIATION_M)


def frame_of_gimbal(flags: int) -> GimbalFrame:
    """From its GIMBAL_DEVICE_FLAGS. Older gimbals state no frame, and their yaw is from north while it is locked."""
    stated = flags & (_YAW_IN_VEHICLE_FRAME | _YAW_IN_EARTH_FRAME)
    is_from_north = stated == _YAW_IN_EARTH_FRAME if stated else flags & _YAW_LOCK
    return "north" if is_from_north else "heading"


class Position(NamedTuple):
    boot_s: float
    latitude: float
    longitude: float
    height_m: float  # above home
    altitude: Altitude | None = None
    deviation_m: float = 0.0  # beyond that of the fix


class Attitude(NamedTuple):
    boot_s: float
    wxyz: np.ndarray
    heading_deviation_rad: float = 0.0  # beyond that of a compass


class GimbalAngles(NamedTuple):
    boot_s: float | None  # some have no clock
    wxyz: np.ndarray
    frame: GimbalFrame


class Fix(NamedTuple):
    deviation_m: float | None  # None if the receiver has no 3D fix
    receiver: int = 0

    @classmethod
    def of(cls, fix_type: int, hdop: float = 1.0, accuracy_m: float = 0.0, receiver: int = 0) -> "Fix":
        """`accuracy_m` is the receiver's own estimate, if it gives one. That is a radius, and tends to flatter it."""
        if fix_type < _PLAIN_FIX:
            return cls(None, receiver)
        usual_m = _DEVIATION_BY_FIX_M.get(fix_type, _DEVIATION_BY_FIX_M[_PLAIN_FIX])
        if accuracy_m > 0:
            return cls(max(usual_m, accuracy_m / 2**0.5), receiver)
        return cls(usual_m * (1 if fix_type >= _RTK else max(hdop, 1)), receiver)


class Estimator(NamedTuple):
    has_position: bool

    @classmethod
    def of(cls, flags: int) -> "Estimator":
        """From ArduPilot's EKF_STATUS_FLAGS, or PX4's ESTIMATOR_STATUS_FLAGS, whose bits agree."""
        return cls(bool(flags & _EKF_HAS_POSITION) and not flags & _EKF_HOLDS_STILL)


class Home(NamedTuple):
    latitude: float
    longitude: float


Reading = Position | Attitude | GimbalAngles | Fix | Estimator | Home
