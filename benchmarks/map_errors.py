"""Whether `error_m` holds. Run from the repository's root:

    python -m benchmarks.map_errors --onboard flight.bin --radio flight.tlog --simulated sitl.tlog

The onboard log lends its motion to the modelled flights, and the radio's log the gaps between its messages.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from aeroedge import Camera, Locator
from aeroedge.flight.aircraft import Aircraft
from aeroedge.flight.logs.dataflash import read_dataflash
from aeroedge.flight.pose import NoPose, from_quaternion, quaternion_of
from aeroedge.flight.readings import Attitude, Position
from tests.support import aircraft, flights

RAISED_M = 60  # the real flights were a few metres up
FLIGHTS = 300
EXACT = Camera(mount="fixed", mount_pitch_deg=-90, tilt_error_deg=0, heading_error_deg=0)


def readings_in(path: Path) -> tuple[list[Position], list[Attitude]]:
    """Since the autopilot's last start. The attitudes are those from off the ground."""
    if path.suffix.lower() == ".bin":
        readings = [reading for _, reading in read_dataflash(path)]
    else:
        readings = []
        for _, one in flights.messages_in(path, "GLOBAL_POSITION_INT", "ATTITUDE"):
            boot_s = one.time_boot_ms / 1e3
            if readings and boot_s < readings[-1].boot_s - 10:  # the autopilot has restarted
                readings.clear()
            if one.get_type() == "ATTITUDE":
                readings.append(Attitude(boot_s, quaternion_of(one.roll, one.pitch, one.yaw)))
            else:
                readings.append(Position(boot_s, one.lat / 1e7, one.lon / 1e7, one.relative_alt / 1e3))
    positions = sorted({one.boot_s: one for one in readings if isinstance(one, Position)}.values())
    attitudes = [one for one in readings if isinstance(one, Attitude)]
    times_s, heights_m = np.array([(one.boot_s, one.height_m) for one in positions]).T
    return positions, [one for one in attitudes if np.interp(one.boot_s, times_s, heights_m) > 1]


def gap_widths(path: Path, gap_s: float) -> tuple[float, float]:
    """Keeps one attitude in `gap_s`, and finds the others from those.

    Gives the share whose tilt is within the stated error, and the miss in degrees that 95% are under.
    """
    _, attitudes = readings_in(path)
    thinned, kept_s, held_out = Aircraft(("position", "attitude", "gimbal")), -np.inf, []
    for one in attitudes:
        if one.boot_s >= kept_s + gap_s:
            thinned.take(one, one.boot_s)
            thinned.take(Position(one.boot_s, *aircraft.HOME, RAISED_M), one.boot_s)
            kept_s = one.boot_s
        else:
            held_out.append(one)
    rows = []
    for one in held_out:
        try:
            pose = thinned.pose_at(one.boot_s, EXACT, 0)
        except NoPose:
            continue
        miss_rad = np.linalg.norm(pose.rotation[:, 2] - from_quaternion(one.wxyz)[:, 2])
        rows.append((miss_rad, 2.45 * pose.deviations.tilt_rad))  # the radius that holds 95% of a round Gaussian
    misses_rad, errors_rad = np.array(rows).T
    return np.mean(misses_rad <= errors_rad), np.degrees(np.percentile(misses_rad, 95))


def motion_of(path: Path):
    """A real flight as a `state_at`, and the seconds that it spans."""
    positions, attitudes = readings_in(path)
    first_s = attitudes[0].boot_s
    places = np.array([one[:4] for one in positions]) + np.array([-first_s, 0, 0, RAISED_M])
    turns = np.array([from_quaternion(one.wxyz) for one in attitudes])
    roll, pitch = np.arctan2(turns[:, 2, 1], turns[:, 2, 2]), -np.arcsin(turns[:, 2, 0])
    yaw = np.unwrap(np.arctan2(turns[:, 1, 0], turns[:, 0, 0]))
    times_s = [one.boot_s - first_s for one in attitudes]

    def state_at(time_s):
        place = tuple(np.interp(time_s, places[:, 0], column) for column in places.T[1:])
        return place, tuple(np.interp(time_s, times_s, angle) for angle in (roll, pitch, yaw))

    return state_at, (0, times_s[-1])


def print_row(name: str, rows: np.ndarray) -> None:
    placed, within, width = flights.summary_of(rows)
    print(f"| {name} | {placed:.1%} | {within:.1%} | {width:.2f} | {np.nanmedian(rows[:, 1]):.0f} m |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("onboard", "radio", "simulated"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    logs = parser.parse_args()

    print("| Log | Gap | Tilt within its error | 95% of misses under |\n|---|---|---|---|")
    for path in (logs.onboard, logs.radio, logs.simulated):
        for gap_s in (0.5, 1, 2):
            within, miss_deg = gap_widths(path, gap_s)
            print(f"| {path.name} | {gap_s} s | {within:.0%} | {miss_deg:.1f} degrees |")

    print("\n| Flights | Placed | Within error_m | Times as wide as needed | Median error_m |\n|---|---|---|---|---|")
    state_at, span_s = motion_of(logs.onboard)
    radio_steps_s = np.diff([one.time_boot_ms / 1e3 for _, one in flights.messages_in(logs.radio, "ATTITUDE")])
    radio_steps_s = radio_steps_s[radio_steps_s > 0.05]
    rates = {"10 Hz": np.full(200, 0.1), "the radio's": radio_steps_s, "a quarter of the radio's": 4 * radio_steps_s}
    with tempfile.TemporaryDirectory() as folder:
        for name, steps_s in rates.items():
            for pitch_deg in (-90, -45):
                rows = flights.many_flights(Path(folder, "a.tlog"), state_at, steps_s, pitch_deg, FLIGHTS, span_s, 7)
                print_row(f"{name}, {-pitch_deg} degrees down", rows)
    truths = flights.simulated_truths(logs.simulated)
    with Locator(logs.simulated, flights.fixed_camera(-60), video_start=0) as locator:
        print_row(logs.simulated.name, flights.misses_and_errors_m(locator, truths, -60, np.random.default_rng(0)))


if __name__ == "__main__":
    main()
