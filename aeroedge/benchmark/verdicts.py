"""Saying plainly what the figures mean."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aeroedge.benchmark.report import Load, Reading, Report, Result, Run

_MAX_MISSED_SHARE = 0.01  # of a camera's frames, dropped or late
# From the start of a soak to its end:
_MAX_LATENCY_RISE_SHARE = 0.1
_MAX_CLOCK_FALL_SHARE = 0.05
_MAX_MEMORY_GROWTH_MB = 10
_MIN_POINTS_FOR_A_TREND = 8


class Verdict(NamedTuple):
    is_good: bool | None  # None where it could not be told
    text: str


class _Trend(NamedTuple):
    """The medians of a series' first and last quarter."""

    start: float
    end: float


def verdicts(run: Run, result: Result) -> list[Verdict]:
    found = [_camera_verdict(run, result)]
    mode = run.machine.power_mode
    if mode and not mode.startswith("MAXN"):
        found.append(Verdict(None, f"The power mode {mode} caps the clocks; a MAXN mode of nvpmodel lifts the caps."))
    if result.soak_load:
        found += _soak_verdicts(run, result, result.soak_load)
    return found


def _camera_verdict(run: Run, result: Result) -> Verdict:
    paced = result.paced
    if not paced:
        return Verdict(None, f"Was stopped before it ran at {run.camera_fps:g} FPS.")
    watts = result.paced_load.watts if result.paced_load else None
    power = "; power is unavailable" if watts is None else f" at {watts:.1f} W"
    if paced.dropped + paced.late <= _MAX_MISSED_SHARE * paced.frames:
        return Verdict(True, f"Holds {run.camera_fps:g} FPS{power}.")
    if result.cpu_fallback:  # nobody chose this processor, so its speed is no fault of the engine's
        return Verdict(
            None,
            f"Runs at {result.fps:.1f} FPS on this CPU, since no GPU was found. "
            f"To learn whether it holds {run.camera_fps:g} FPS, rebuild and benchmark it on the board.",
        )
    missed = f"Of {paced.frames} frames, {paced.dropped} were dropped and {paced.late} late."
    return Verdict(False, f"Does not hold {run.camera_fps:g} FPS{power}. {missed}")


def _soak_verdicts(run: Run, result: Result, soak: Load) -> list[Verdict]:
    duration_s = soak.end_s - soak.start_s
    latency_ms = _trend([window.p50_ms for window in result.soak])
    if not latency_ms:
        return [Verdict(None, f"A soak of {duration_s:.0f} s is too short to show a trend.")]
    found = [_latency_verdict(latency_ms, duration_s)]

    readings = [reading for reading in run.readings if soak.start_s <= reading.time_s <= soak.end_s]
    if process_mb := _trend([reading.process_mb for reading in readings]):
        found.append(_memory_verdict("Process", process_mb))
    if gpu_mb := _trend([reading.gpu_memory_mb for reading in readings]):
        found.append(_memory_verdict("GPU", gpu_mb))
    found.append(_throttling_verdict(readings, result.ran_on_gpu))
    return found


def _latency_verdict(latency_ms: _Trend, duration_s: float) -> Verdict:
    change = f"{latency_ms.start:.2f} to {latency_ms.end:.2f} ms over {duration_s:.0f} s"
    if latency_ms.end <= latency_ms.start * (1 + _MAX_LATENCY_RISE_SHARE):
        return Verdict(True, f"Latency is steady: {change}.")
    return Verdict(False, f"Latency drifts: {change}.")


def _memory_verdict(owner: str, memory_mb: _Trend) -> Verdict:
    change = f"{memory_mb.start:.0f} to {memory_mb.end:.0f} MB"
    if memory_mb.end - memory_mb.start <= _MAX_MEMORY_GROWTH_MB:
        return Verdict(True, f"{owner} memory is level: {change}.")
    return Verdict(False, f"{owner} memory grows: {change}.")


def _throttling_verdict(readings: list[Reading], on_gpu: bool) -> Verdict:
    clock_mhz = _trend([reading.gpu_mhz if on_gpu else reading.cpu_mhz for reading in readings])
    if not clock_mhz:
        return Verdict(None, "Throttling is unknown: the clock is unavailable.")
    processor = "GPU" if on_gpu else "CPU"
    change = f"the {processor} went from {clock_mhz.start:.0f} to {clock_mhz.end:.0f} MHz"
    clock_fell = clock_mhz.end < clock_mhz.start * (1 - _MAX_CLOCK_FALL_SHARE)
    if clock_fell or any(reading.throttled for reading in readings):
        return Verdict(False, f"It throttles: {change}.")
    return Verdict(True, f"No throttling: {change}.")


def _trend(values: Sequence[float | None]) -> _Trend | None:
    known = [value for value in values if value is not None]
    if len(known) < _MIN_POINTS_FOR_A_TREND:
        return None
    quarter = len(known) // 4
    return _Trend(start=float(np.median(known[:quarter])), end=float(np.median(known[-quarter:])))


def over_budget(report: Report, min_fps: float | None, max_p99_ms: float | None, max_watts: float | None) -> list[str]:
    """A sentence for each budget that an engine misses. A figure that is unavailable meets no budget."""
    faults = []
    for title, _, result in report.numbered():
        p99_ms = result.latency.p99_ms if result.latency else None
        if min_fps is not None and (result.fps is None or result.fps < min_fps):
            faults.append(f"{title}: FPS is {_figure(result.fps)}, and must be at least {min_fps:g}.")
        if max_p99_ms is not None and (p99_ms is None or p99_ms > max_p99_ms):
            faults.append(f"{title}: p99 in ms is {_figure(p99_ms)}, and must be at most {max_p99_ms:g}.")
        if max_watts is not None and (result.watts is None or result.watts > max_watts):
            faults.append(f"{title}: power in watts is {_figure(result.watts)}, and must be at most {max_watts:g}.")
    return faults


def _figure(value: float | None) -> str:
    return "unavailable" if value is None else f"{value:.2f}"
