"""Saying plainly what the figures mean."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aeroedge.benchmark.report import Report, Result, Run

_MOST_MISSED = 0.01  # of a camera's frames, dropped or late
_MOST_DRIFT, _MOST_GROWTH_MB, _MOST_CLOCK_FALL = 0.1, 10, 0.05
_FEWEST_POINTS = 8


class Verdict(NamedTuple):
    is_good: bool | None  # None where it could not be told
    text: str


def camera_verdict(run: Run, result: Result) -> Verdict:
    if not (paced := result.paced):
        return Verdict(None, f"Was stopped before it ran at {run.camera_fps:g} FPS.")
    watts = result.paced_load.watts if result.paced_load else None
    power = "; power is unavailable" if watts is None else f" at {watts:.1f} W"
    if paced.dropped + paced.late <= _MOST_MISSED * paced.frames:
        return Verdict(True, f"Holds {run.camera_fps:g} FPS{power}.")
    missed = f"Of {paced.frames} frames, {paced.dropped} were dropped and {paced.late} late."
    return Verdict(False, f"Does not hold {run.camera_fps:g} FPS{power}. {missed}")


def verdicts(run: Run, result: Result) -> list[Verdict]:
    found, mode = [camera_verdict(run, result)], run.machine.power_mode
    if mode and not mode.startswith("MAXN"):
        found.append(Verdict(None, f"The power mode {mode} caps the clocks; a MAXN mode of nvpmodel lifts the caps."))
    return found + (_soak_verdicts(run, result) if result.soak_load else [])


def _soak_verdicts(run: Run, result: Result) -> list[Verdict]:
    assert result.soak_load
    start_s, end_s = result.soak_load.start_s, result.soak_load.end_s
    readings = [one for one in run.readings if start_s <= one.time_s <= end_s]
    if not (latency := _ends([window.p50_ms for window in result.soak])):
        return [Verdict(None, f"A soak of {end_s - start_s:.0f} s is too short to show a trend.")]
    is_steady = latency[1] <= latency[0] * (1 + _MOST_DRIFT)
    change = f"{latency[0]:.2f} to {latency[1]:.2f} ms over {end_s - start_s:.0f} s"
    found = [Verdict(is_steady, f"Latency {'is steady' if is_steady else 'drifts'}: {change}.")]
    for name, values in (("Process", [x.process_mb for x in readings]), ("GPU", [x.gpu_memory_mb for x in readings])):
        if memory := _ends(values):
            is_level = memory[1] - memory[0] <= _MOST_GROWTH_MB
            change = f"{memory[0]:.0f} to {memory[1]:.0f} MB"
            found.append(Verdict(is_level, f"{name} memory {'is level' if is_level else 'grows'}: {change}."))
    on_gpu = "upload" in result.stages_ms
    if not (clock := _ends([one.gpu_mhz if on_gpu else one.cpu_mhz for one in readings])):
        return [*found, Verdict(None, "Throttling is unknown: the clock is unavailable.")]
    is_free = clock[1] >= clock[0] * (1 - _MOST_CLOCK_FALL) and not any(one.throttled for one in readings)
    change = f"the {'GPU' if on_gpu else 'CPU'} went from {clock[0]:.0f} to {clock[1]:.0f} MHz"
    return [*found, Verdict(is_free, f"{'No throttling' if is_free else 'It throttles'}: {change}.")]


def _ends(values: Sequence[float | None]) -> tuple[float, float] | None:
    """The medians of the first and the last quarter."""
    known = [value for value in values if value is not None]
    if len(known) < _FEWEST_POINTS:
        return None
    return float(np.median(known[: len(known) // 4])), float(np.median(known[-(len(known) // 4) :]))


def over_budget(report: Report, min_fps: float | None, max_p99_ms: float | None, max_watts: float | None) -> list[str]:
    """A figure that is unavailable meets no budget."""
    faults = []
    for title, _, result in report.numbered():
        for name, value, limit, sign in [
            ("FPS", result.fps, min_fps, -1),
            ("p99 in ms", result.latency.p99_ms if result.latency else None, max_p99_ms, 1),
            ("power in watts", result.watts, max_watts, 1),
        ]:
            if limit is not None and (value is None or sign * value > sign * limit):
                found = "unavailable" if value is None else f"{value:.2f}"
                faults.append(
                    f"{title}: {name} is {found}, and must be at {'most' if sign > 0 else 'least'} {limit:g}."
                )
    return faults
