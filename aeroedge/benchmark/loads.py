"""The ways in which a detector is driven: flat out, at a camera's pace, and for a long time."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from aeroedge.benchmark.report import Paced, Spread, Window
from aeroedge.core.frame import Frame
from aeroedge.runtime.detector import Detector

_WINDOWS, _LONGEST_WINDOW_S = 40, 30


def flat_out_fps(detector: Detector, frames: Sequence[Frame], seconds: float) -> float:
    if len(frames) == 1:  # one buffer, given again and again, would not be read ahead
        frames = [frames[0], frames[0].copied()]
    started = time.perf_counter()
    until_time = itertools.takewhile(lambda _: time.perf_counter() - started < seconds, itertools.cycle(frames))
    return sum(1 for _ in detector.stream(itertools.chain(frames[-1:], until_time))) / (time.perf_counter() - started)


def calls_a_second(detect: Callable[[int], object], seconds: float) -> float:
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < seconds:
        detect(calls)
        calls += 1
    return calls / (time.perf_counter() - started)


def paced(detect: Callable[[int], object], camera_fps: float, seconds: float) -> Paced:
    """Frames fall due whether or not the detector is ready, so a stall counts against every frame that it held up."""
    count, ages_ms, number = max(round(seconds * camera_fps), 1), [], 0
    started = time.perf_counter()
    while number < count:
        detect(number)
        now_s = time.perf_counter() - started
        ages_ms.append((now_s - number / camera_fps) * 1e3)
        number = max(number + 1, int(now_s * camera_fps))
        if (early_s := number / camera_fps - now_s) > 0:
            time.sleep(early_s)
    late = sum(age_ms > 1e3 / camera_fps for age_ms in ages_ms)
    return Paced(count, count - len(ages_ms), late, Spread.of(ages_ms))


def soak(detect: Callable[[int], object], seconds: float, now_s: Callable[[], float]) -> Iterator[Window]:
    """Only each window's median is kept, so that the harness itself does not grow."""
    numbers, started_s, window_s = itertools.count(), now_s(), min(seconds / _WINDOWS, _LONGEST_WINDOW_S)
    while (opened_s := now_s()) < started_s + seconds:
        ends_s = [opened_s]
        while len(ends_s) == 1 or ends_s[-1] < opened_s + window_s:
            detect(next(numbers))
            ends_s.append(now_s())
        yield Window(round(ends_s[-1], 3), round(float(np.median(np.diff(ends_s))) * 1e3, 4))
