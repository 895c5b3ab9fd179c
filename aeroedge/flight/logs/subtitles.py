"""DJI's subtitles: a .SRT file beside the video, with the aircraft's place in words that differ from model to model."""

import re
from collections.abc import Iterator
from datetime import datetime
from math import atan2, hypot, pi, radians
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aeroedge.core.earth import METRES_PER_DEGREE, metres_from
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.flight.aircraft import Aircraft
from aeroedge.flight.camera import Camera
from aeroedge.flight.logs.video_time import time_in_video_s
from aeroedge.flight.pose import NoPose, Pose, quaternion_of
from aeroedge.flight.readings import Attitude, GimbalAngles, Home, Position, Reading

MAX_BYTES = 200_000_000  # three hours at 60 frames a second
_LEAST_STEP_S = 0.2  # the aircraft's place is renewed about this often, however many frames repeat it
_KEPT_AHEAD = 3  # subtitles past a frame's
_COURSE_SPAN_S, _COURSE_DEVIATION_RAD = 2.0, radians(10)  # wind and sideways flight part the nose from the course
_STATED_HEADING_DEVIATION_RAD = radians(5)

_NUMBER = r"([-+]?\d{1,9}(?:\.\d{1,12})?)"
_TRIPLE = rf"\(\s*{_NUMBER}[^,]?,\s*{_NUMBER}[^,]?,\s*{_NUMBER}"
_PATTERNS = {
    "timecode": r"(\d{1,3}):(\d\d):(\d\d)[,.](\d{3}) ?-->",
    "date": r"(\d{4})[-.](\d\d?)[-.](\d\d?) (\d\d?):(\d\d):(\d\d)(?:[,.](\d{3}))?",
    "latitude": rf"latitude ?: ?{_NUMBER}",
    "longitude": rf"longt?itude ?: ?{_NUMBER}",
    "pair": rf"(?:gps|rtk) ?\(\s*{_NUMBER},\s*{_NUMBER}",
    "home": rf"home ?\(\s*{_NUMBER},\s*{_NUMBER}",
    "height": rf"(?:rel_alt ?: ?|barometer ?[:(] ?|\bh[ =]){_NUMBER}",
    "altitude": rf"\baltitude ?: ?{_NUMBER}",
    "gimbal": rf"g\.pry ?{_TRIPLE}",
    "gb_pitch": rf"gb_pitch ?: ?{_NUMBER}",
    "gb_roll": rf"gb_roll ?: ?{_NUMBER}",
    "gb_yaw": rf"gb_yaw ?: ?{_NUMBER}",
    "focal": rf"focal_len ?: ?{_NUMBER}",
    "zoom": rf"dzoom(?:_ratio)? ?:? ?{_NUMBER}",
}
_COMPILED = {name: re.compile(pattern, re.IGNORECASE) for name, pattern in _PATTERNS.items()}


class Subtitle(NamedTuple):
    time_s: float
    text: str

    def find(self, name: str) -> tuple[str, ...]:
        match = _COMPILED[name].search(self.text)
        return match.groups(default="0") if match else ()

    def numbers(self, *names: str) -> list[float]:
        return [float(number) for name in names for number in self.find(name)]


def subtitles_beside(video: str | Path) -> Path | None:
    video = Path(video)
    places = (video.with_suffix(suffix) for suffix in (".SRT", ".srt", ".Srt"))
    return next((path for path in places if path.is_file()), None) if video.name else None


class SubtitlePoses:
    """What a file leaves out or leaves open must come from the camera file. Nothing is guessed."""

    def __init__(self, path: Path, camera: Camera) -> None:
        self._path, self._camera = path, camera
        self._subtitles = _read(path)
        self._times_s = np.array([one.time_s for one in self._subtitles])
        self._places, self._rounding_m = self._read_places()
        self._step_s = float(np.median(np.diff(self._times_s)))
        self._readings_at(0)  # so that what is missing is asked for now

    def pose_of(self, frame: Frame) -> Pose:
        time_s = time_in_video_s(frame, self._path)
        now = max(int(self._times_s.searchsorted(time_s, "right")) - 1, 0)
        if self._subtitles[now].numbers("focal", "zoom") != self._subtitles[0].numbers("focal", "zoom"):
            raise NoPose("the camera has zoomed since the video's first frame, which the camera file describes")
        aircraft = Aircraft(("position", "heading", "gimbal angle"))
        for index in range(max(now - _KEPT_AHEAD, 0), min(now + _KEPT_AHEAD, len(self._subtitles))):
            for reading in self._readings_at(index):
                aircraft.take(reading, self._times_s[index])
        # A subtitle's values are from anywhere in its span.
        return aircraft.pose_at(time_s, self._camera, self._camera.time_deviation_s(self._step_s / 2))

    def close(self) -> None:
        """The file was read whole."""

    def _read_places(self) -> tuple[np.ndarray, float]:
        """(n, 2) latitudes and longitudes, zero where there is none; and the deviation that their rounding adds."""
        named = [(*one.find("latitude"), *one.find("longitude")) for one in self._subtitles]
        self._is_longitude_first = False
        has_names = any(len(pair) == 2 for pair in named)
        written = named if has_names else [one.find("pair") for one in self._subtitles]
        written = [pair if len(pair) == 2 else ("0", "0") for pair in written]
        places = np.array(written, float)
        if not places.any():
            raise InputError(f"{self._path} holds no position: the aircraft had no GPS, or these are other subtitles.")
        if not has_names:
            self._is_longitude_first = self._has_longitude_first(places)
        decimals = max(len(number.partition(".")[2]) for pair in written for number in pair)
        return places[:, ::-1] if self._is_longitude_first else places, METRES_PER_DEGREE / 10**decimals / 12**0.5

    def _has_longitude_first(self, pairs: np.ndarray) -> bool:
        """Some models write one first and some the other. Only a number past 90 shows which."""
        first_is_longitude, second_is_longitude = (np.abs(pairs) > 90).any(axis=0).tolist()
        if first_is_longitude != second_is_longitude:
            return bool(first_is_longitude)
        if self._camera.subtitle_order:
            return self._camera.subtitle_order == "longitude first"
        first, second = pairs[pairs.any(axis=1)][0]
        raise self._asking(
            f"gives the place as ({first:g}, {second:g}), and does not say which is the latitude",
            'subtitle_order = "latitude first" or "longitude first"',
        )

    def _readings_at(self, index: int) -> list[Reading]:
        subtitle = self._subtitles[index]
        time_s, (latitude, longitude) = subtitle.time_s, self._places[index].tolist()
        readings: list[Reading] = [
            Position(time_s, latitude, longitude, self._height_m(subtitle), deviation_m=self._rounding_m)
        ]
        if any(home := subtitle.numbers("home")):
            readings.append(Home(*(home[::-1] if self._is_longitude_first else home)))
        return [*readings, *self._turns_at(index)]

    def _height_m(self, subtitle: Subtitle) -> float:
        camera, first = self._camera, self._subtitles[0]
        if camera.height_m is not None:
            return camera.height_m
        if first.find("height"):
            return next(iter(subtitle.numbers("height")), np.nan)
        if not first.find("altitude"):
            raise self._asking("gives no height", "height_m, if the aircraft stayed at one height above home")
        if camera.home_altitude_m is None:
            raise self._asking(
                f"gives an altitude of {first.find('altitude')[0]} m, which some models count from home and some from "
                "the sea",
                "home_altitude_m to what it reads at take-off, which may be 0",
            )
        return next(iter(subtitle.numbers("altitude")), np.nan) - camera.home_altitude_m

    def _turns_at(self, index: int) -> list[Reading]:
        subtitle, first, camera = self._subtitles[index], self._subtitles[0], self._camera
        if gimbal := _gimbal_angles(subtitle):
            # A gimbal's yaw is the better heading too, for a camera file that gives its own pitch.
            turns: list[Reading] = [Attitude(subtitle.time_s, quaternion_of(0, 0, gimbal[2]))]
            return [*turns, GimbalAngles(subtitle.time_s, quaternion_of(*gimbal), "north")]
        if _gimbal_angles(first):  # this one is damaged
            return []
        missing = []
        if camera.mount != "stabilized":
            missing.append('mount = "stabilized" and mount_pitch_deg, to the pitch that the gimbal was kept at')
        if camera.heading_deg is None:
            missing.append('heading_deg, to where the camera faced, or to "course" if it faced the way that it flew')
        if missing:
            raise self._asking("gives no gimbal angles or heading", "; and ".join(missing))
        if isinstance(camera.heading_deg, float | int):
            heading_rad, deviation_rad = radians(camera.heading_deg), _STATED_HEADING_DEVIATION_RAD
        else:
            heading_rad, deviation_rad = self._course_at(subtitle.time_s)
        return [Attitude(subtitle.time_s, quaternion_of(0, 0, heading_rad), deviation_rad)]

    def _course_at(self, time_s: float) -> tuple[float, float]:
        """And its deviation. A hovering aircraft has no course."""
        span = self._times_s.searchsorted([time_s - _COURSE_SPAN_S, time_s + _COURSE_SPAN_S])
        start, end = self._places[span.clip(max=len(self._places) - 1)]
        if not (start.any() and end.any()):
            return 0.0, pi
        north_m, east_m = metres_from((start[0], start[1]), *end).tolist()
        noise_m = hypot(2**0.5 * self._rounding_m, 0.5)
        return atan2(east_m, north_m), hypot(_COURSE_DEVIATION_RAD, atan2(noise_m, hypot(north_m, east_m)))

    def _asking(self, found: str, needed: str) -> InputError:
        return InputError(f"{self._path} {found}. In the camera file, set {needed}. See docs/flight.md.")


def _gimbal_angles(subtitle: Subtitle) -> tuple[float, float, float] | None:
    """Roll, pitch and yaw in radians."""
    angles_deg = subtitle.numbers("gimbal") or subtitle.numbers("gb_pitch", "gb_roll", "gb_yaw")
    if len(angles_deg) != 3:
        return None
    pitch, roll, yaw = map(radians, angles_deg)
    return roll, pitch, yaw


def _read(path: Path) -> list[Subtitle]:
    """Five a second, and the last."""
    if (size_bytes := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size_bytes:,} bytes, and the limit is {MAX_BYTES:,}. Cut the video and it.")
    kept: list[Subtitle] = []
    for subtitle in _timed(path.read_text(encoding="utf-8-sig", errors="replace")):
        if not kept or subtitle.time_s >= kept[-1].time_s + _LEAST_STEP_S - 1e-3:
            kept.append(subtitle)
    if kept and subtitle.time_s > kept[-1].time_s:
        kept.append(subtitle)
    if len(kept) < 2:
        raise InputError(f"{path} holds fewer than two subtitles with times. Give the file that DJI wrote.")
    return kept


def _timed(text: str) -> Iterator[Subtitle]:
    """By their timecodes; or, in a file that has none, by their dates since the first."""
    first_date = None
    for block in re.split(r"(?m)^\d+[ \t]*$", text):  # each begins with its number
        subtitle = Subtitle(0.0, block)
        if timecode := subtitle.numbers("timecode"):
            yield Subtitle(float(np.dot(timecode, (3600, 60, 1, 1e-3))), block)
        elif parts := list(map(int, subtitle.find("date"))):
            year, month, day, hour, minute, second, millisecond = parts
            try:
                date = datetime(year, month, day, hour, minute, second, 1000 * millisecond)
            except ValueError:
                continue
            first_date = first_date or date
            yield Subtitle((date - first_date).total_seconds(), block)
