"""One aircraft's recent readings, and its pose at any moment among them, with that pose's uncertainty."""

from math import cos, hypot, radians
from typing import NamedTuple, get_args

import numpy as np

from aeroedge.core.earth import METRES_PER_DEGREE
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import Altitude, Deviations, NoPose, Pose, angular_rate, from_quaternion, heading_only
from aeroedge.flight.readings import Attitude, Estimator, Fix, GimbalAngles, GimbalFrame, Position, Reading
from aeroedge.flight.timeline import Estimate, Timeline

USUAL_FIX_DEVIATION_M = 1.5  # where nothing is known of the GPS receiver
HEIGHT_DEVIATION_M = 1.0  # a barometer drifts by about this in a flight

# Dead reckoning, while the estimator has no GPS.
_DRIFT_M_S2 = 0.3
_MAX_DRIFT_S = 10.0  # an estimator that keeps its position for longer must have another source

# With more uncertainty than this from interpolation, there is no pose.
_MAX_DEVIATION_M = 40.0
_MAX_DEVIATION_RAD = radians(30)

# A quaternion should have a length of 1. One outside these limits is damaged.
_MIN_QUATERNION_LENGTH = 0.5
_MAX_QUATERNION_LENGTH = 2.0

# The columns of the position's timeline.
_COORDINATES = slice(3)  # latitude, longitude, and height in metres
_LONGITUDE = 1
_ALTITUDE_M = 3
_FIX_DEVIATION_M = 4
_HAS_NO_FIX = 5

# The columns of the other two.
_WXYZ = slice(4)
_HEADING_DEVIATION_RAD = 4  # in the attitude's timeline
_GIMBAL_FRAME = 4  # in the gimbal's, as an index into _GIMBAL_FRAMES
_GIMBAL_FRAMES: tuple[GimbalFrame, ...] = get_args(GimbalFrame)


class _InterpolationNoise(NamedTuple):
    """A model of how far an aircraft strays from the straight line between two readings."""

    acceleration_scale: float  # for the acceleration that they show. Slow readings miss most of an airframe's rocking.
    unobserved_rate: float  # m/s or rad/s, of motion that they do not show at all


# Set on one real flight and tried on two other logs: see benchmarks/README.md.
_POSITION_NOISE = _InterpolationNoise(acceleration_scale=1.0, unobserved_rate=0.5)
_ROTATION_NOISE = _InterpolationNoise(acceleration_scale=3.0, unobserved_rate=0.1)


class _Orientation(NamedTuple):
    """An interpolated rotation."""

    rotation: np.ndarray
    rate_rad_s: np.ndarray  # about north, east and down
    tilt_deviation_rad: float
    heading_deviation_rad: float

    def levelled(self) -> "_Orientation":
        return _Orientation(
            rotation=heading_only(self.rotation),
            rate_rad_s=np.array([0, 0, self.rate_rad_s[2]]),
            tilt_deviation_rad=0.0,
            heading_deviation_rad=self.heading_deviation_rad,
        )

    def composed_with(self, relative: "_Orientation") -> "_Orientation":
        """The orientation of something, such as a gimbal, that is turned by `relative` from this."""
        return _Orientation(
            rotation=self.rotation @ relative.rotation,
            rate_rad_s=self.rate_rad_s + self.rotation @ relative.rate_rad_s,
            tilt_deviation_rad=hypot(self.tilt_deviation_rad, relative.tilt_deviation_rad),
            heading_deviation_rad=hypot(self.heading_deviation_rad, relative.heading_deviation_rad),
        )


class Aircraft:
    """`names` are what its source calls the readings of position, attitude and gimbal, for messages to the user."""

    def __init__(self, names: tuple[str, str, str]) -> None:
        position_name, attitude_name, gimbal_name = names
        self.position = Timeline(position_name)
        self.attitude = Timeline(attitude_name)
        self.gimbal = Timeline(gimbal_name)
        self.home: tuple[float, float] | None = None
        self._fix_deviations_m: dict[int, float | None] = {}  # by receiver; None while it has no fix
        self._estimator_has_position = False
        self._last_fix_s = -np.inf
        self._last_fix_deviation_m = 0.0
        self._altitude: Altitude | None = None  # the latest, for its datum and deviation

    def take(self, reading: Reading, arrival_s: float) -> None:
        if isinstance(reading, Position):
            self._take_position(reading, arrival_s)
        elif isinstance(reading, Attitude):
            _add_rotation(self.attitude, reading.boot_s, arrival_s, reading.wxyz, reading.heading_deviation_rad)
        elif isinstance(reading, GimbalAngles):
            boot_s = arrival_s if reading.boot_s is None else reading.boot_s
            _add_rotation(self.gimbal, boot_s, arrival_s, reading.wxyz, _GIMBAL_FRAMES.index(reading.frame))
        elif isinstance(reading, Fix):
            self._fix_deviations_m[reading.receiver] = reading.deviation_m
        elif isinstance(reading, Estimator):
            self._estimator_has_position = reading.has_position
        else:
            self.home = (reading.latitude, reading.longitude)

    def timelines_for(self, camera: Camera) -> list[Timeline]:
        """The timelines that this camera's pose depends on."""
        if camera.mount == "gimbal":
            return [self.position, self.attitude, self.gimbal]
        return [self.position, self.attitude]

    def pose_at(self, time_s: float, camera: Camera, time_deviation_s: float) -> Pose:
        missing = [timeline.name for timeline in self.timelines_for(camera) if len(timeline) == 0]
        if missing:
            raise NoPose(f"no {' or '.join(missing)} has arrived; enable it on this port of the autopilot")
        position = self.position.at(time_s)
        if position.before[_HAS_NO_FIX] or position.after[_HAS_NO_FIX]:
            raise NoPose("the autopilot has no position fix")
        orientation = self._mount_orientation_at(time_s, camera)

        latitude, longitude, height_m = position.value[_COORDINATES].tolist()
        to_north_east_down_m = np.array([METRES_PER_DEGREE, METRES_PER_DEGREE * cos(radians(latitude)), -1])
        accelerations_m_s2 = position.accelerations[:, _COORDINATES] * to_north_east_down_m
        horizontal_m, vertical_m = _interpolation_deviations(position, accelerations_m_s2, _POSITION_NOISE)
        rotation_deviation_rad = max(orientation.tilt_deviation_rad, orientation.heading_deviation_rad)
        is_too_uncertain = horizontal_m > _MAX_DEVIATION_M or rotation_deviation_rad > _MAX_DEVIATION_RAD
        is_extrapolated_past_a_pole = abs(latitude) > 90
        if is_too_uncertain or is_extrapolated_past_a_pole:
            raise NoPose("the poses around the frame are too old or too far apart to tell where the camera looked")

        fix_deviation_m = max(position.before[_FIX_DEVIATION_M], position.after[_FIX_DEVIATION_M])
        deviations = Deviations(
            horizontal_m=hypot(horizontal_m, fix_deviation_m),
            height_m=hypot(vertical_m, HEIGHT_DEVIATION_M),
            tilt_rad=hypot(orientation.tilt_deviation_rad, camera.tilt_deviation_rad),
            heading_rad=hypot(orientation.heading_deviation_rad, camera.heading_deviation_rad),
            time_s=hypot(time_deviation_s, self.position.clock.deviation_s()),
        )
        altitude = None
        if self._altitude:
            altitude = self._altitude._replace(metres=float(position.value[_ALTITUDE_M]))
        return Pose(
            latitude=latitude,
            longitude=longitude,
            height_m=height_m,
            rotation=orientation.rotation,
            deviations=deviations,
            velocity_m_s=position.rate[_COORDINATES] * to_north_east_down_m,
            turn_rate_rad_s=orientation.rate_rad_s,
            home=self.home,
            altitude=altitude,
        )

    def _take_position(self, reading: Position, arrival_s: float) -> None:
        """ArduPilot goes on sending its last position when it has none, so a lost fix is told from other readings."""
        fix_deviation_m = self._fix_deviation_m(arrival_s)
        is_placeholder = reading.latitude == 0 and reading.longitude == 0
        is_valid = abs(reading.latitude) <= 90 and not is_placeholder
        has_no_fix = fix_deviation_m is None or not is_valid

        self._altitude = reading.altitude
        altitude_m = reading.altitude.metres if reading.altitude else 0.0
        deviation_m = hypot(0.0 if fix_deviation_m is None else fix_deviation_m, reading.deviation_m)
        value = np.array([reading.latitude, reading.longitude, reading.height_m, altitude_m, deviation_m, has_no_fix])
        if self.position.values:
            previous = self.position.values[-1]
            whole_turns = np.round((previous[_LONGITUDE] - value[_LONGITUDE]) / 360)
            value[_LONGITUDE] += 360 * whole_turns  # so that there is no jump at the 180th meridian
            if has_no_fix:  # its false coordinates would give its neighbours huge accelerations
                value[_COORDINATES] = previous[_COORDINATES]
        self.position.add(reading.boot_s, arrival_s, value)

    def _fix_deviation_m(self, arrival_s: float) -> float | None:
        """None only if both the GPS and the estimator report no position. In real logs, either may be wrong alone."""
        deviations_m = [deviation_m for deviation_m in self._fix_deviations_m.values() if deviation_m is not None]
        has_no_gps_reports = not self._fix_deviations_m
        if deviations_m or has_no_gps_reports:
            self._last_fix_s = arrival_s
            self._last_fix_deviation_m = min(deviations_m, default=USUAL_FIX_DEVIATION_M)
            return self._last_fix_deviation_m
        if not self._estimator_has_position:
            return None
        drift_s = min(arrival_s - self._last_fix_s, _MAX_DRIFT_S)
        return self._last_fix_deviation_m + _DRIFT_M_S2 * drift_s**2 / 2

    def _mount_orientation_at(self, time_s: float, camera: Camera) -> _Orientation:
        attitude = self.attitude.at(time_s)
        airframe = _orientation_of(attitude)
        reported_rad = max(attitude.before[_HEADING_DEVIATION_RAD], attitude.after[_HEADING_DEVIATION_RAD])
        airframe = airframe._replace(heading_deviation_rad=hypot(airframe.heading_deviation_rad, reported_rad))
        if camera.mount == "fixed":
            return airframe
        if camera.mount != "gimbal":
            return airframe.levelled()

        gimbal = self.gimbal.at(time_s)
        if gimbal.before[_GIMBAL_FRAME] != gimbal.after[_GIMBAL_FRAME]:
            raise NoPose("the gimbal was changing its yaw mode")
        angles_from = camera.gimbal_angles_from
        if angles_from is None:
            angles_from = _GIMBAL_FRAMES[round(gimbal.after[_GIMBAL_FRAME])]
        if angles_from == "north":
            return _orientation_of(gimbal)
        base = airframe if angles_from == "airframe" else airframe.levelled()
        return base.composed_with(_orientation_of(gimbal))


def _add_rotation(timeline: Timeline, boot_s: float, arrival_s: float, wxyz: np.ndarray, last_column: float) -> None:
    length = np.linalg.norm(wxyz)
    if not _MIN_QUATERNION_LENGTH < length < _MAX_QUATERNION_LENGTH:  # written so that NaN is refused too
        return
    unit_wxyz = wxyz / length
    # A quaternion and its negative are one rotation. Take the one nearer the last, or interpolation would cross zero.
    if timeline.values and timeline.values[-1][_WXYZ] @ wxyz < 0:
        unit_wxyz = -unit_wxyz
    timeline.add(boot_s, arrival_s, np.append(unit_wxyz, last_column))


def _orientation_of(estimate: Estimate) -> _Orientation:
    wxyz = estimate.value[_WXYZ]
    accelerations_rad_s2 = angular_rate(estimate.accelerations[:, _WXYZ], estimate.after[_WXYZ])
    tilt_rad, heading_rad = _interpolation_deviations(estimate, accelerations_rad_s2, _ROTATION_NOISE)
    return _Orientation(
        rotation=from_quaternion(wxyz),
        rate_rad_s=angular_rate(estimate.rate[_WXYZ], wxyz),
        tilt_deviation_rad=tilt_rad,
        heading_deviation_rad=heading_rad,
    )


def _interpolation_deviations(
    estimate: Estimate, accelerations: np.ndarray, noise: _InterpolationNoise
) -> tuple[float, float]:
    """For a horizontal axis and for the vertical one. `accelerations` is (0 to 2, 3): north, east and down."""
    errors = noise.acceleration_scale * estimate.error_factor_s2 * accelerations
    observed_variances = (errors**2).sum(axis=0) / max(len(errors), 1)
    unobserved_variance = noise.unobserved_rate**2 * estimate.error_factor_s2
    north, east, down = observed_variances + unobserved_variance
    return ((north + east) / 2) ** 0.5, down**0.5
