"""The one timing loop."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from aeroedge.runtime.detector import Detector


def time_interleaved(
    contenders: Mapping[str, Callable[[int], object]], calls: int, *, warm_up: int = 5, turn: int = 10
) -> dict[str, np.ndarray]:
    """The latency in ms of `calls` calls to each contender, which is given the call's number.

    They take turns, so that a drift in the machine's speed falls on all alike. A turn is several calls long and starts
    with an untimed one, so that nobody pays for another's cold caches or spinning threads.
    """
    latency_ms = {name: np.empty(calls) for name in contenders}
    for start in range(0, calls, turn):
        for name, contender in contenders.items():
            untimed_calls = warm_up if start == 0 else 1
            for _ in range(untimed_calls):
                contender(start)
            for number in range(start, min(start + turn, calls)):
                started = time.perf_counter()
                contender(number)
                latency_ms[name][number] = (time.perf_counter() - started) * 1e3
    return latency_ms


def time_engines(engines: Sequence[Path], image: np.ndarray, calls: int, turn: int) -> list[float]:
    """Each engine folder's median ms from this frame to boxes; of a batched engine, a frame's share of a full batch."""
    with ExitStack() as stack:
        contenders = {}
        batch_sizes = {}
        for path in engines:
            detector = stack.enter_context(Detector(path))
            batch_size = detector.manifest.contract.batch
            contenders[str(path)] = partial(_detect_in_all, detector, [image] * batch_size)
            batch_sizes[str(path)] = batch_size
        latency_ms = time_interleaved(contenders, calls, warm_up=2, turn=turn)
    return [float(np.median(times_ms)) / batch_sizes[name] for name, times_ms in latency_ms.items()]


def _detect_in_all(detector: Detector, images: list[np.ndarray], _call_number: int) -> object:
    return list(detector.stream(images))
