"""One aircraft's recent readings, and its pose at any moment among them, with how well that is known."""

from math import cos, hypot, radians
from typing import NamedTuple, get_args

import numpy as np

from aeroedge.core.earth import METRES_PER_DEGREE
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import Altitude, Deviations, NoPose, Pose, from_quaternion, heading_only, turn_of
from aeroedge.flight.readings import Attitude, Estimator, Fix, GimbalAngles, GimbalFrame, Position, Reading
from aeroedge.flight.timeline import Estimate, Timeline

USUAL_FIX_DEVIATION_M = 1.5  # where nothing tells of the receiver
HEIGHT_DEVIATION_M = 1.0  # a barometer drifts by about this in a flight
_DRIFT_M_S2, _LONGEST_DRIFT_S = 0.3, 10.0  # with no GPS. An estimator that holds on for longer has another source.
_MOST_DEVIATION_M, _MOST_DEVIATION_RAD = 40.0, radians(30)
_GIMBAL_FRAMES: tuple[GimbalFrame, ...] = get_args(GimbalFrame)

# Columns of the position's timeline, and the one that follows a quaternion in the other two.
_PLACE, _LONGITUDE, _ALTITUDE, _FIX_DEVIATION, _IS_LOST = slice(3), 1, 3, 4, 5
_WXYZ, _EXTRA = slice(4), 4


class _Wander(NamedTuple):
    """How far an aircraft strays from the straight line between two readings."""

    times_seen: float  # the acceleration that those readings show. Slow ones miss most of an airframe's rocking.
    unseen_rate: float  # m/s or rad/s, of what they do not show at all


# Set on one real flight and tried on two other logs: see benchmarks/README.md.
_PLACE_WANDER, _TURN_WANDER = _Wander(1.0, 0.5), _Wander(3.0, 0.1)


class _Turn(NamedTuple):
    """A rotation between two readings."""

    rotation: np.ndarray
    rate_rad_s: np.ndarray  # about north, east and down
    tilt_deviation_rad: float
    heading_deviation_rad: float

    def levelled(self) -> "_Turn":
        return _Turn(heading_only(self.rotation), self.rate_rad_s * (0, 0, 1), 0.0, self.heading_deviation_rad)

    def carrying(self, other: "_Turn") -> "_Turn":
        return _Turn(
            self.rotation @ other.rotation,
            self.rate_rad_s + self.rotation @ other.rate_rad_s,
            hypot(self.tilt_deviation_rad, other.tilt_deviation_rad),
            hypot(self.heading_deviation_rad, other.heading_deviation_rad),
        )


class Aircraft:
    """`names` are what its source calls the readings of position, attitude and gimbal, for messages to the user."""

    def __init__(self, names: tuple[str, str, str]) -> None:
        self.position, self.attitude, self.gimbal = map(Timeline, names)
        self.home: tuple[float, float] | None = None
        self._fixes: dict[int, float | None] = {}  # by receiver
        self._estimator_has_position = False
        self._last_fix: tuple[float, float] | None = None  # when it came, and its deviation
        self._altitude: Altitude | None = None

    def take(self, reading: Reading, arrival_s: float) -> None:
        if isinstance(reading, Position):
            self._take_position(reading, arrival_s)
        elif isinstance(reading, Attitude):
            _add_turn(self.attitude, reading.boot_s, arrival_s, reading.wxyz, reading.heading_deviation_rad)
        elif isinstance(reading, GimbalAngles):
            boot_s = arrival_s if reading.boot_s is None else reading.boot_s
            _add_turn(self.gimbal, boot_s, arrival_s, reading.wxyz, _GIMBAL_FRAMES.index(reading.frame))
        elif isinstance(reading, Fix):
            self._fixes[reading.receiver] = reading.deviation_m
        elif isinstance(reading, Estimator):
            self._estimator_has_position = reading.has_position
        else:
            self.home = reading.latitude, reading.longitude

    def timelines_for(self, camera: Camera) -> list[Timeline]:
        return [self.position, self.attitude, *([self.gimbal] if camera.mount == "gimbal" else [])]

    def pose_at(self, time_s: float, camera: Camera, time_deviation_s: float) -> Pose:
        if missing := [timeline.name for timeline in self.timelines_for(camera) if not timeline.boot_s]:
            raise NoPose(f"no {' or '.join(missing)} has arrived; enable it on this port of the autopilot")
        position = self.position.at(time_s)
        if any(end[_IS_LOST] for end in position.ends):
            raise NoPose("the autopilot has no position fix")
        turn = self._turn_at(time_s, camera)

        latitude, longitude, height_m = position.value[_PLACE].tolist()
        to_metres = np.array([METRES_PER_DEGREE, METRES_PER_DEGREE * cos(radians(latitude)), -1])  # north, east, down
        across_m, down_m = _deviations(position, position.accelerations[:, _PLACE] * to_metres, _PLACE_WANDER)
        turn_deviation_rad = max(turn.tilt_deviation_rad, turn.heading_deviation_rad)
        if across_m > _MOST_DEVIATION_M or turn_deviation_rad > _MOST_DEVIATION_RAD or abs(latitude) > 90:
            raise NoPose("the poses around the frame are too old or too far apart to tell where the camera looked")
        deviations = Deviations(
            horizontal_m=hypot(across_m, max(end[_FIX_DEVIATION] for end in position.ends)),
            height_m=hypot(down_m, HEIGHT_DEVIATION_M),
            tilt_rad=hypot(turn.tilt_deviation_rad, camera.tilt_deviation_rad),
            heading_rad=hypot(turn.heading_deviation_rad, camera.heading_deviation_rad),
            time_s=hypot(time_deviation_s, self.position.clock.deviation_s()),
        )
        altitude = self._altitude and self._altitude._replace(metres=float(position.value[_ALTITUDE]))
        velocity_m_s = position.rate[_PLACE] * to_metres
        return Pose(
            latitude, longitude, height_m, turn.rotation, deviations, velocity_m_s, turn.rate_rad_s, self.home, altitude
        )

    def _take_position(self, reading: Position, arrival_s: float) -> None:
        """ArduPilot goes on sending its last position when it has none, so that is told from the other readings."""
        fix_m = self._fix_deviation_m(arrival_s)
        is_on_earth = abs(reading.latitude) <= 90 and not reading.latitude == reading.longitude == 0
        is_lost = fix_m is None or not is_on_earth
        self._altitude = reading.altitude
        altitude_m = reading.altitude.metres if reading.altitude else 0.0
        deviation_m = hypot(fix_m or 0, reading.deviation_m)
        value = np.array([reading.latitude, reading.longitude, reading.height_m, altitude_m, deviation_m, is_lost])
        if self.position.values:
            before = self.position.values[-1]
            value[_LONGITUDE] += 360 * np.round((before[_LONGITUDE] - value[_LONGITUDE]) / 360)  # no jump at 180
            if is_lost:  # its neighbours' accelerations are then not those of a leap to nowhere
                value[_PLACE] = before[_PLACE]
        self.position.add(reading.boot_s, arrival_s, value)

    def _fix_deviation_m(self, arrival_s: float) -> float | None:
        """None if there is no position. In real logs either report may be bad while the other is right."""
        fixes = [deviation_m for deviation_m in self._fixes.values() if deviation_m is not None]
        if fixes or not self._fixes:
            self._last_fix = arrival_s, min(fixes, default=USUAL_FIX_DEVIATION_M)
            return self._last_fix[1]
        if not self._estimator_has_position:
            return None
        fixed_s, deviation_m = self._last_fix or (-np.inf, 0.0)
        return deviation_m + _DRIFT_M_S2 * min(arrival_s - fixed_s, _LONGEST_DRIFT_S) ** 2 / 2

    def _turn_at(self, time_s: float, camera: Camera) -> _Turn:
        attitude = self.attitude.at(time_s)
        airframe = _turn_of(attitude)
        stated_rad = max(end[_EXTRA] for end in attitude.ends)
        airframe = airframe._replace(heading_deviation_rad=hypot(airframe.heading_deviation_rad, stated_rad))
        if camera.mount != "gimbal":
            return airframe if camera.mount == "fixed" else airframe.levelled()

        gimbal = self.gimbal.at(time_s)
        before, after = (_GIMBAL_FRAMES[round(end[_EXTRA])] for end in gimbal.ends)
        if before != after:
            raise NoPose("the gimbal was changing its yaw mode")
        frame = camera.gimbal_angles_from or after
        if frame == "north":
            return _turn_of(gimbal)
        return (airframe if frame == "airframe" else airframe.levelled()).carrying(_turn_of(gimbal))


def _add_turn(timeline: Timeline, boot_s: float, arrival_s: float, wxyz: np.ndarray, extra: float) -> None:
    if not 0.5 < (length := np.linalg.norm(wxyz)) < 2:  # also if it is NaN
        return
    # A quaternion and its negative are one rotation. A line between the two would pass through nothing.
    is_flipped = bool(timeline.values) and timeline.values[-1][_WXYZ] @ wxyz < 0
    timeline.add(boot_s, arrival_s, np.append(wxyz / (-length if is_flipped else length), extra))


def _turn_of(estimate: Estimate) -> _Turn:
    wxyz = estimate.value[_WXYZ]
    accelerations = turn_of(estimate.accelerations[:, _WXYZ], estimate.ends[1][_WXYZ])
    deviations = _deviations(estimate, accelerations, _TURN_WANDER)
    return _Turn(from_quaternion(wxyz), turn_of(estimate.rate[_WXYZ], wxyz), *deviations)


def _deviations(estimate: Estimate, accelerations: np.ndarray, wander: _Wander) -> tuple[float, float]:
    """Of a straight line between two readings: for each level axis, and for the upright one."""
    sags = wander.times_seen * estimate.sag_s2 * accelerations
    north, east, down = (sags**2).sum(axis=0) / max(len(sags), 1) + wander.unseen_rate**2 * estimate.sag_s2
    return ((north + east) / 2) ** 0.5, down**0.5
