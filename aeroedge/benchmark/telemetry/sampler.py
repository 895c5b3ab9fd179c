"""Reading the sensors in the background."""

import threading
import time
from collections.abc import Iterable

import numpy as np
import psutil

from aeroedge.benchmark.report import Load, Reading
from aeroedge.benchmark.telemetry.host import Sensor

_SHORTEST_INTERVAL_S, _MOST_READINGS = 0.2, 1000  # so that a long soak does not find the readings to be a leak
_SETTLING = 0.2  # of a stretch: power sensors average over the last 0.1 to 1 s


class Sampler:
    def __init__(self, sensor: Sensor) -> None:
        self.readings: list[Reading] = []
        self._sensor, self._started, self._busy_s = sensor, time.perf_counter(), 0.0
        self._interval_s, self._stop = _SHORTEST_INTERVAL_S, threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Sampler":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def now_s(self) -> float:
        return time.perf_counter() - self._started

    def slow_down_for(self, duration_s: float) -> None:
        self._interval_s = max(duration_s / _MOST_READINGS, _SHORTEST_INTERVAL_S)

    @property
    def share_of_a_core(self) -> float:
        return self._busy_s / self.now_s()

    def load_since(self, start_s: float) -> Load:
        return summarise(self.readings, start_s, self.now_s())

    def _sample(self) -> None:
        process = psutil.Process()
        while not self._stop.wait(self._interval_s):
            reading = self._sensor()
            reading.time_s, reading.process_mb = round(self.now_s(), 3), round(process.memory_info().rss / 1e6, 1)
            self.readings.append(reading)
            self._busy_s = time.thread_time()


def summarise(readings: list[Reading], start_s: float, end_s: float) -> Load:
    """Watts come from the energy counter where there is one, since it misses nothing between readings."""
    within = [one for one in readings if start_s + _SETTLING * (end_s - start_s) <= one.time_s <= end_s]
    watts = mean(one.watts for one in within)
    counted = [(one.time_s, one.energy_j) for one in within if one.energy_j is not None]
    if counted and counted[-1][1] > counted[0][1]:
        watts = round((counted[-1][1] - counted[0][1]) / (counted[-1][0] - counted[0][0]), 3)
    rails = {name: mean(one.rails_w.get(name) for one in within) for name in {x: 0 for y in within for x in y.rails_w}}
    return Load(
        round(start_s, 3),
        round(end_s, 3),
        watts,
        {name: rail_w for name, rail_w in rails.items() if rail_w is not None},
        max((heat for one in within for heat in one.temperatures_c.values()), default=None),
        mean(one.cpu_mhz for one in within),
        mean(one.gpu_mhz for one in within),
    )


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(float(np.mean(known)), 3) if known else None
