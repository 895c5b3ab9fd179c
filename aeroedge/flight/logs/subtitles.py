"""Poses from DJI's subtitles, a .SRT file beside the video."""

from functools import lru_cache
from math import atan2, hypot, pi, radians
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aeroedge.core.earth import METRES_PER_DEGREE, metres_from
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.flight.aircraft import Aircraft
from aeroedge.flight.camera import Camera
from aeroedge.flight.logs.srt import Subtitle, read_subtitles
from aeroedge.flight.logs.video_time import time_in_video_s
from aeroedge.flight.pose import NoPose, Pose, quaternion_of
from aeroedge.flight.readings import Attitude, GimbalAngles, Home, Position, Reading

_WINDOW_RADIUS = 3  # subtitles to either side of a frame's, which is enough for interpolation and its accelerations
_GIVEN_HEADING_DEVIATION_RAD = radians(5)  # of a heading from the camera file

# The course over the ground, as a stand-in for the heading.
_COURSE_SPAN_S = 2.0  # it is measured from this long before a subtitle to this long after
_COURSE_DEVIATION_RAD = radians(10)  # wind and sideways flight turn the nose away from the course
_GPS_JITTER_M = 0.5  # between the two ends of that span


class _Positions(NamedTuple):
    degrees: np.ndarray  # (subtitles, 2): latitude and longitude; zeros where a subtitle has none
    rounding_deviation_m: float  # some models write only four decimals
    is_longitude_first: bool  # in the file


class _Heading(NamedTuple):
    angle_rad: float
    deviation_rad: float


class _Angles(NamedTuple):
    roll_rad: float
    pitch_rad: float
    yaw_rad: float


def subtitles_beside(video: str | Path) -> Path | None:
    video = Path(video)
    if not video.name:
        return None
    for suffix in (".SRT", ".srt", ".Srt"):
        path = video.with_suffix(suffix)
        if path.is_file():
            return path
    return None


class SubtitlePoses:
    """What a file leaves out or leaves ambiguous must come from the camera file. Nothing is guessed.

    The first subtitle shows which values the file has. A later one that lacks them is damaged, and is passed over.
    """

    def __init__(self, path: Path, camera: Camera) -> None:
        self._path = path
        self._camera = camera
        self._subtitles = read_subtitles(path)
        self._times_s = np.array([subtitle.time_s for subtitle in self._subtitles])
        self._positions = self._read_positions()

        first = self._subtitles[0]
        self._first_zoom = _zoom_of(first)
        self._has_height = bool(first.find("height"))
        self._has_gimbal_angles = _gimbal_angles_of(first) is not None
        self._check_height_is_known()
        if not self._has_gimbal_angles:
            self._check_orientation_is_given()

        step_s = float(np.median(np.diff(self._times_s)))
        # A subtitle's values are from anywhere in its span.
        self._time_deviation_s = camera.time_deviation_s(step_s / 2)
        # Several frames share a subtitle, and each window shares all but one subtitle with the last.
        self._cached_aircraft_around = lru_cache(maxsize=1)(self._aircraft_around)
        self._cached_readings_at = lru_cache(maxsize=2 * _WINDOW_RADIUS)(self._readings_at)

    def pose_of(self, frame: Frame) -> Pose:
        time_s = time_in_video_s(frame, self._path)
        index = max(int(self._times_s.searchsorted(time_s, "right")) - 1, 0)
        return self._cached_aircraft_around(index).pose_at(time_s, self._camera, self._time_deviation_s)

    def close(self) -> None:
        """There is nothing to close, since the file was read whole."""

    def _aircraft_around(self, index: int) -> Aircraft:
        """One that has taken the readings of this subtitle and its neighbours."""
        if _zoom_of(self._subtitles[index]) != self._first_zoom:
            raise NoPose("the camera has zoomed since the video's first frame, which the camera file describes")
        aircraft = Aircraft(("position", "heading", "gimbal angle"))
        start = max(index - _WINDOW_RADIUS, 0)
        stop = min(index + _WINDOW_RADIUS, len(self._subtitles))
        for neighbour in range(start, stop):
            for reading in self._cached_readings_at(neighbour):
                aircraft.take(reading, self._times_s[neighbour])
        return aircraft

    def _read_positions(self) -> _Positions:
        texts = [subtitle.find("latitude") + subtitle.find("longitude") for subtitle in self._subtitles]
        is_labelled = any(len(pair) == 2 for pair in texts)
        if not is_labelled:
            texts = [subtitle.find("unlabelled_position") for subtitle in self._subtitles]
        texts = [pair if len(pair) == 2 else ("0", "0") for pair in texts]
        degrees = np.array(texts, float)
        if not degrees.any():
            raise InputError(f"{self._path} holds no position: the aircraft had no GPS, or these are other subtitles.")

        is_longitude_first = not is_labelled and self._has_longitude_first(degrees)
        if is_longitude_first:
            degrees = degrees[:, ::-1]
        decimals = max(max(map(_count_decimals, pair)) for pair in texts)
        resolution_m = METRES_PER_DEGREE / 10**decimals
        rounding_deviation_m = resolution_m / 12**0.5  # that of a uniform distribution
        return _Positions(degrees, rounding_deviation_m, is_longitude_first)

    def _has_longitude_first(self, pairs: np.ndarray) -> bool:
        """Some models write the latitude first, and some the longitude. Only a number past 90 shows which."""
        first_is_longitude, second_is_longitude = (np.abs(pairs) > 90).any(axis=0).tolist()
        if first_is_longitude != second_is_longitude:
            return bool(first_is_longitude)
        if self._camera.subtitle_order:
            return self._camera.subtitle_order == "longitude first"
        first, second = pairs[pairs.any(axis=1)][0]
        raise self._missing_setting(
            found=f"gives the place as ({first:g}, {second:g}), and does not say which is the latitude",
            setting='subtitle_order = "latitude first" or "longitude first"',
        )

    def _check_height_is_known(self) -> None:
        if self._camera.height_m is not None or self._has_height:
            return
        altitude = self._subtitles[0].find("altitude")
        if not altitude:
            raise self._missing_setting(
                found="gives no height", setting="height_m, if the aircraft stayed at one height above home"
            )
        if self._camera.home_altitude_m is None:
            raise self._missing_setting(
                found=f"gives an altitude of {altitude[0]} m, which some models count from home and some from the sea",
                setting="home_altitude_m to what it reads at take-off, which may be 0",
            )

    def _check_orientation_is_given(self) -> None:
        settings = []
        if self._camera.mount != "stabilized":
            settings.append('mount = "stabilized" and mount_pitch_deg, to the pitch that the gimbal was kept at')
        if self._camera.heading_deg is None:
            settings.append('heading_deg, to where the camera faced, or to "course" if it faced the way that it flew')
        if settings:
            raise self._missing_setting(found="gives no gimbal angles or heading", setting="; and ".join(settings))

    def _missing_setting(self, found: str, setting: str) -> InputError:
        return InputError(f"{self._path} {found}. In the camera file, set {setting}. See docs/flight.md.")

    def _readings_at(self, index: int) -> list[Reading]:
        subtitle = self._subtitles[index]
        latitude, longitude = self._positions.degrees[index].tolist()
        position = Position(
            boot_s=subtitle.time_s,
            latitude=latitude,
            longitude=longitude,
            height_m=self._height_m(subtitle),
            deviation_m=self._positions.rounding_deviation_m,
        )
        readings: list[Reading] = [position]
        home = subtitle.numbers("home")
        if any(home):
            if self._positions.is_longitude_first:
                home.reverse()
            readings.append(Home(latitude=home[0], longitude=home[1]))
        return readings + self._orientation_readings(subtitle)

    def _height_m(self, subtitle: Subtitle) -> float:
        """Above home. It is NaN in a damaged subtitle, whose position Timeline then ignores."""
        camera = self._camera
        if camera.height_m is not None:
            return camera.height_m
        if self._has_height:
            return subtitle.number_or_nan("height")
        assert camera.home_altitude_m is not None  # see _check_height_is_known
        return subtitle.number_or_nan("altitude") - camera.home_altitude_m

    def _orientation_readings(self, subtitle: Subtitle) -> list[Reading]:
        gimbal = _gimbal_angles_of(subtitle)
        if gimbal:
            return [
                # The gimbal's yaw serves as the heading too, for a camera file that gives its own pitch.
                Attitude(subtitle.time_s, quaternion_of(0, 0, gimbal.yaw_rad)),
                GimbalAngles(subtitle.time_s, quaternion_of(*gimbal), "north"),
            ]
        if self._has_gimbal_angles:
            return []
        if isinstance(self._camera.heading_deg, float | int):
            heading = _Heading(radians(self._camera.heading_deg), _GIVEN_HEADING_DEVIATION_RAD)
        else:
            heading = self._course_at(subtitle.time_s)
        return [Attitude(subtitle.time_s, quaternion_of(0, 0, heading.angle_rad), heading.deviation_rad)]

    def _course_at(self, time_s: float) -> _Heading:
        """Its deviation grows as the aircraft slows, since one that hovers has no course."""
        degrees = self._positions.degrees
        ends = self._times_s.searchsorted([time_s - _COURSE_SPAN_S, time_s + _COURSE_SPAN_S])
        start, end = degrees[ends.clip(max=len(degrees) - 1)]
        if not (start.any() and end.any()):
            return _Heading(0.0, deviation_rad=pi)
        north_m, east_m = metres_from((start[0], start[1]), end[0], end[1]).tolist()
        rounding_m = 2**0.5 * self._positions.rounding_deviation_m  # of both ends
        noise_rad = atan2(hypot(rounding_m, _GPS_JITTER_M), hypot(north_m, east_m))
        return _Heading(atan2(east_m, north_m), deviation_rad=hypot(_COURSE_DEVIATION_RAD, noise_rad))


def _gimbal_angles_of(subtitle: Subtitle) -> _Angles | None:
    angles_deg = subtitle.numbers("gimbal_pitch_roll_yaw")
    if not angles_deg:
        angles_deg = subtitle.numbers("gimbal_pitch", "gimbal_roll", "gimbal_yaw")
    if len(angles_deg) != 3:
        return None
    pitch_deg, roll_deg, yaw_deg = angles_deg
    return _Angles(radians(roll_deg), radians(pitch_deg), radians(yaw_deg))


def _zoom_of(subtitle: Subtitle) -> list[float]:
    """Whichever the file has of the focal length and the digital zoom. Their units vary, so only a change is of use."""
    return subtitle.numbers("focal_length", "digital_zoom")


def _count_decimals(number: str) -> int:
    return len(number.partition(".")[2])
