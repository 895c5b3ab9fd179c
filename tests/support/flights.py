"""Whether stated errors hold: flights whose true course is known, told through the faults of real sensors."""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as dialect

from aeroedge import Camera, Detections, Frame, Locator
from aeroedge.flight.logs.tlog import read_tlog
from tests.support import aircraft
from tests.support.recordings import UNIX_S, record

FOV_DEG = np.degrees(2 * np.arctan(aircraft.SIZE_HW[1] / 2 / aircraft.FOCAL_PX))
_BLANK = (np.zeros((*aircraft.SIZE_HW, 3), np.uint8),)


@dataclass
class Faults:
    """One flight's. Each holds all through it, as a compass's or a barometer's does."""

    offset_m: tuple = (0, 0, 0)  # north, east and up
    angles_rad: tuple = (0, 0, 0)
    ground_m: float = 0
    late_s: float = 0
    focal_share: float = 1

    @classmethod
    def drawn(cls, rng):
        """Those of a plain GPS, a compass, an unsurveyed field, a start found by eye, and a data sheet's lens."""
        offset_m, angles_rad = rng.normal(0, (1.5, 1.5, 1)), np.radians(rng.normal(0, (1, 1, 3)))
        return cls(offset_m, angles_rad, rng.normal(0, 3), rng.normal(0, 0.15), rng.normal(1, 0.02))


def write_flight(path, state_at, times_s, faults):
    """`state_at` is as in aircraft.py."""
    data = b""
    for time_s in times_s:
        place, angles = state_at(time_s)
        place = *aircraft.moved(*faults.offset_m[:2], place), place[2] + faults.offset_m[2]
        messages = aircraft.messages_of(place, np.add(angles, faults.angles_rad), time_s + 100)
        data += b"".join(record(message, UNIX_S + time_s) for message in messages)
    path.write_bytes(data)


def misses_and_errors_m(locator, truths, pitch_deg, rng, faults=None):
    """(n, 2), for a few marks in each frame. `truths` are each frame's time, and its true place and angles."""
    faults, rows = faults or Faults(), []
    for time_s, (place, angles) in truths:
        turn, focal_px = aircraft.turned(*angles) @ aircraft.turned(0, np.radians(pitch_deg), 0), aircraft.FOCAL_PX
        rays = np.column_stack([np.ones(4), rng.uniform(-1, 1, (4, 2)) * (0.7, 0.4)]) @ turn.T
        rays = rays[rays[:, 2] > 0.3]
        if len(rays):
            marks = np.array([aircraft.moved(*ray[:2] * place[2] / ray[2], place) for ray in rays])
            points = aircraft.pixels_of(marks, place, turn, faults.ground_m, focal_px * faults.focal_share)
            found = locator(Frame(_BLANK, time_s=time_s), Detections(np.tile(points, 2), *np.ones((2, len(points)))))
            rows += zip(aircraft.misses_m(found, marks), found.error_m, strict=True)
    return np.array(rows).reshape(-1, 2)


def fixed_camera(pitch_deg):
    return Camera(mount="fixed", mount_pitch_deg=pitch_deg, horizontal_fov_deg=FOV_DEG)


def many_flights(path, state_at, steps_s, pitch_deg, count, span_s, seed=0):
    """Stretches of 12 seconds, each with faults of its own and with readings as far apart as a run of `steps_s`."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        faults, start_s = Faults.drawn(rng), rng.uniform(span_s[0], span_s[1] - 12)
        times_s = start_s + np.cumsum(np.roll(steps_s, rng.integers(len(steps_s)))[:200])
        times_s = times_s[times_s < start_s + 12]
        if len(times_s) < 4:
            continue
        write_flight(path, state_at, times_s, faults)
        frames_s = np.sort(rng.uniform(times_s[1], times_s[-2], 3))
        truths = [(time_s - times_s[0], state_at(time_s + faults.late_s)) for time_s in frames_s]
        with Locator(path, fixed_camera(pitch_deg), video_start=0) as locator:
            rows.append(misses_and_errors_m(locator, truths, pitch_deg, rng, faults))
    return np.vstack(rows)


def summary_of(rows):
    """The share that is placed; of those, the share within its error; and how many times as wide as needed that is."""
    misses_m, errors_m = rows[np.isfinite(rows[:, 1])].T
    return len(misses_m) / len(rows), np.mean(misses_m <= errors_m), 1 / np.percentile(misses_m / errors_m, 95)


def messages_in(path, *names):
    """Those of a real log that we do not read ourselves, too."""
    with patch(
        "aeroedge.flight.logs.tlog._USED_MESSAGE_IDS", {getattr(dialect, f"MAVLINK_MSG_ID_{name}") for name in names}
    ):
        return [(time_s, message) for time_s, message in read_tlog(path) if message.get_srcSystem() == 1]


def simulated_truths(path):
    """Of a simulator's log, while it is 10 m up. SIMSTATE has no time or height, so it takes the messages' before it.

    The simulator's clock is tied to the log's by the quickest message of each minute.
    """
    messages = messages_in(path, "ATTITUDE", "GLOBAL_POSITION_INT", "SIMSTATE")
    stamped = np.array([(time_s, one.time_boot_ms / 1e3) for time_s, one in messages if one.get_type() != "SIMSTATE"])
    heights = (
        np.array([(one.time_boot_ms, one.relative_alt) for _, one in messages if hasattr(one, "relative_alt")]) / 1e3
    )
    heights, truths, boot_s = heights[heights[:, 0].argsort()], [], None
    for _, one in messages:
        if one.get_type() == "ATTITUDE":
            boot_s = one.time_boot_ms / 1e3
        elif one.get_type() == "SIMSTATE" and boot_s and (height_m := np.interp(boot_s, *heights.T)) > 10:
            near = stamped[np.abs(stamped[:, 1] - boot_s) < 30]
            time_s = boot_s + (near[:, 0] - near[:, 1]).min() - stamped[0, 0]
            truths.append((time_s, ((one.lat / 1e7, one.lng / 1e7, height_m), (one.roll, one.pitch, one.yaw))))
    return truths
