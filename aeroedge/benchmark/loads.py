"""The ways in which a detector is driven: flat out, at a camera's pace, and for a long time."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from aeroedge.benchmark.report import Paced, Spread, Window
from aeroedge.core.frame import Frame
from aeroedge.runtime.detector import Detector

_SOAK_WINDOWS = 40
_LONGEST_WINDOW_S = 30


def flat_out_fps(detector: Detector, frames: Sequence[Frame], seconds: float) -> float:
    if len(frames) == 1:  # one buffer, given again and again, would not be read ahead
        frames = [frames[0], frames[0].copied()]
    started_s = time.perf_counter()

    def until_time_is_up() -> Iterator[Frame]:
        for frame in itertools.cycle(frames):
            yield frame
            if time.perf_counter() - started_s >= seconds:
                return

    count = sum(1 for _ in detector.stream(until_time_is_up()))
    return count / (time.perf_counter() - started_s)


def calls_a_second(detect: Callable[[int], object], seconds: float) -> float:
    started_s = time.perf_counter()
    calls = 0
    while calls == 0 or time.perf_counter() - started_s < seconds:
        detect(calls)
        calls += 1
    return calls / (time.perf_counter() - started_s)


def paced(detect: Callable[[int], object], camera_fps: float, seconds: float) -> Paced:
    """Frames fall due whether or not the detector is ready, so a stall counts against every frame that it held up."""
    count = max(round(seconds * camera_fps), 1)
    ages_ms = []
    number = 0
    started_s = time.perf_counter()
    while number < count:
        detect(number)
        now_s = time.perf_counter() - started_s
        ages_ms.append((now_s - number / camera_fps) * 1e3)
        newest_due = int(now_s * camera_fps)
        number = max(number + 1, newest_due)
        early_s = number / camera_fps - now_s
        if early_s > 0:
            time.sleep(early_s)
    late = sum(age_ms > 1e3 / camera_fps for age_ms in ages_ms)
    return Paced(frames=count, dropped=count - len(ages_ms), late=late, age=Spread.of(ages_ms))


def soak(detect: Callable[[int], object], seconds: float, now_s: Callable[[], float]) -> Iterator[Window]:
    """Only each window's median is kept, so that the harness itself does not grow."""
    numbers = itertools.count()
    end_s = now_s() + seconds
    window_s = min(seconds / _SOAK_WINDOWS, _LONGEST_WINDOW_S)
    while (opened_s := now_s()) < end_s:
        times_s = [opened_s]  # and then the end of each call; there is at least one
        while len(times_s) == 1 or times_s[-1] < opened_s + window_s:
            detect(next(numbers))
            times_s.append(now_s())
        median_ms = float(np.median(np.diff(times_s))) * 1e3
        yield Window(end_s=round(times_s[-1], 3), p50_ms=round(median_ms, 4))
