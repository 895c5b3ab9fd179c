"""The one timing loop."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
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
            for _ in range(1 if start else warm_up):
                contender(start)
            for number in range(start, min(start + turn, calls)):
                started = time.perf_counter()
                contender(number)
                latency_ms[name][number] = (time.perf_counter() - started) * 1e3
    return latency_ms


def time_engines(engines: Sequence[Path], image: np.ndarray, calls: int, turn: int) -> list[float]:
    """Each engine folder's median ms from this frame to boxes; of a batched engine, a frame's share of a full batch."""
    with ExitStack() as stack:
        detectors = {str(path): stack.enter_context(Detector(path)) for path in engines}
        batches = {name: [image] * one.manifest.contract.batch for name, one in detectors.items()}
        contenders = {name: lambda _, name=name: list(detectors[name].stream(batches[name])) for name in detectors}
        latency_ms = time_interleaved(contenders, calls, warm_up=2, turn=turn)
        return [float(np.median(ms)) / len(batches[name]) for name, ms in latency_ms.items()]
