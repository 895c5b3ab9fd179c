"""Reading the sensors in the background."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import psutil

from aeroedge.benchmark.report import Load, Reading
from aeroedge.benchmark.telemetry.host import Sensor

_SHORTEST_INTERVAL_S = 0.2
_MAX_READINGS = 1000  # in a soak, where more would themselves look like a memory leak
_SETTLING_SHARE = 0.2  # the start of each stretch is left out: power sensors average over the last 0.1 to 1 s


class Sampler:
    def __init__(self, sensor: Sensor) -> None:
        self.readings: list[Reading] = []
        self._sensor = sensor
        self._started_s = time.perf_counter()
        self._busy_s = 0.0
        self._interval_s = _SHORTEST_INTERVAL_S
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Sampler":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def now_s(self) -> float:
        return time.perf_counter() - self._started_s

    def slow_down_for(self, duration_s: float) -> None:
        self._interval_s = max(duration_s / _MAX_READINGS, _SHORTEST_INTERVAL_S)

    @property
    def share_of_a_core(self) -> float:
        return self._busy_s / self.now_s()

    def load_since(self, start_s: float) -> Load:
        return summarise(self.readings, start_s, self.now_s())

    def _sample(self) -> None:
        process = psutil.Process()
        while not self._stop.wait(self._interval_s):
            reading = self._sensor()
            reading.time_s = round(self.now_s(), 3)
            reading.process_mb = round(process.memory_info().rss / 1e6, 1)
            self.readings.append(reading)
            self._busy_s = time.thread_time()


def summarise(readings: list[Reading], start_s: float, end_s: float) -> Load:
    settled_s = start_s + _SETTLING_SHARE * (end_s - start_s)
    within = [reading for reading in readings if settled_s <= reading.time_s <= end_s]
    rails_w: dict[str, list[float]] = defaultdict(list)
    temperatures_c: list[float] = []
    for reading in within:
        temperatures_c += reading.temperatures_c.values()
        for rail, watts in reading.rails_w.items():
            rails_w[rail].append(watts)
    return Load(
        start_s=round(start_s, 3),
        end_s=round(end_s, 3),
        watts=_mean_watts(within),
        rails_w={rail: round(float(np.mean(values)), 3) for rail, values in rails_w.items()},
        hottest_c=max(temperatures_c, default=None),
        cpu_mhz=_mean(reading.cpu_mhz for reading in within),
        gpu_mhz=_mean(reading.gpu_mhz for reading in within),
    )


def _mean_watts(readings: list[Reading]) -> float | None:
    """From the energy counter where there is one, since it misses nothing between readings."""
    counter = [(reading.time_s, reading.energy_j) for reading in readings if reading.energy_j is not None]
    if counter:
        first_s, first_j = counter[0]
        last_s, last_j = counter[-1]
        if last_j > first_j:
            return round((last_j - first_j) / (last_s - first_s), 3)
    return _mean(reading.watts for reading in readings)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(float(np.mean(known)), 3) if known else None
