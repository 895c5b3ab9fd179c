"""Readings that another computer stamped, interpolated at a time on this computer's clock."""

from bisect import bisect
from collections import deque
from typing import NamedTuple

import numpy as np

from aeroedge.flight.pose import NoPose

_KEPT_READINGS = 2048  # 100 s at 20 Hz
_RESTART_STEP_S = 1.0  # a stamp this far back means that the sender has restarted; a nearer one only came out of order

# Clocks drift, so their offset is taken from recent messages only.
_KEPT_ARRIVALS = 300
_KEPT_SYNCS = 10
_OTHER_CLOCK_S = 10.0  # some components answer a sync by another clock than they stamp with, which shows as this gap


class Estimate(NamedTuple):
    """A vector of values, on the straight line through two readings."""

    value: np.ndarray
    rate: np.ndarray  # the change in a second
    before: np.ndarray  # the earlier of the two readings
    after: np.ndarray
    accelerations: np.ndarray  # (0 to 2, values): at those two readings, where they have neighbours
    error_factor_s2: float  # a constant acceleration puts `value` off by that acceleration times this


class _Sync(NamedTuple):
    """The result of one time sync. These sort by their round trip."""

    round_trip_s: float
    offset_s: float


class RemoteClock:
    """Estimates the offset of a sender's clock: our time minus its time since boot."""

    def __init__(self) -> None:
        self._upper_bounds_s: deque[float] = deque(maxlen=_KEPT_ARRIVALS)  # each is the offset plus a message's delay
        self._syncs: deque[_Sync] = deque(maxlen=_KEPT_SYNCS)

    def add_arrival(self, boot_s: float, arrival_s: float) -> None:
        self._upper_bounds_s.append(arrival_s - boot_s)

    def add_sync(self, asked_s: float, boot_s: float, arrival_s: float) -> None:
        """We asked at `asked_s`, and the answer, `boot_s`, is taken to be from the middle of the round trip."""
        self._syncs.append(_Sync(round_trip_s=arrival_s - asked_s, offset_s=(asked_s + arrival_s) / 2 - boot_s))

    def offset_s(self) -> float:
        """The quickest message bounds it. The quickest time sync, if any, also takes out the link's own delay."""
        upper_bound_s = min(self._upper_bounds_s)
        sync = self._quickest_sync()
        return min(upper_bound_s, sync.offset_s) if sync else upper_bound_s

    def deviation_s(self) -> float:
        """That of a uniform distribution, since the link's delay lies anywhere within a time sync's round trip."""
        sync = self._quickest_sync()
        return sync.round_trip_s / 12**0.5 if sync else 0.0

    def _quickest_sync(self) -> _Sync | None:
        if not self._syncs:
            return None
        upper_bound_s = min(self._upper_bounds_s)
        on_this_clock = [sync for sync in self._syncs if abs(sync.offset_s - upper_bound_s) < _OTHER_CLOCK_S]
        return min(on_this_clock, default=None)


class Timeline:
    """The recent readings of one kind, each a vector. `name` is for messages to the user."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.boot_s: deque[float] = deque(maxlen=_KEPT_READINGS)
        self.values: deque[np.ndarray] = deque(maxlen=_KEPT_READINGS)
        self.clock = RemoteClock()

    def __len__(self) -> int:
        return len(self.boot_s)

    def add(self, boot_s: float, arrival_s: float, value: np.ndarray) -> None:
        """A reading that is out of order, or not finite, is ignored."""
        has_restarted = len(self) > 0 and boot_s < self.boot_s[-1] - _RESTART_STEP_S
        if has_restarted:
            self.boot_s.clear()
            self.values.clear()
            self.clock = RemoteClock()
        is_newest = len(self) == 0 or boot_s > self.boot_s[-1]
        if is_newest and np.isfinite(value).all():
            self.boot_s.append(boot_s)
            self.values.append(value)
            self.clock.add_arrival(boot_s, arrival_s)

    def needs_more_for(self, time_s: float) -> bool:
        """Whether later readings could change the estimate at this time, which uses two on either side."""
        return len(self) < 2 or self.boot_s[-2] + self.clock.offset_s() < time_s

    def at(self, time_s: float) -> Estimate:
        """Interpolated between the readings on either side of this time, or else extrapolated from the newest two."""
        if len(self) < 2:
            raise NoPose(f"no {self.name} has arrived")
        boot_s = time_s - self.clock.offset_s()
        if boot_s < self.boot_s[0]:
            raise NoPose(f"the frame is older than the first {self.name}")

        # The two readings and, for the accelerations, a neighbour of each.
        next_index = min(bisect(self.boot_s, boot_s), len(self) - 1)
        window = range(max(next_index - 2, 0), min(next_index + 2, len(self)))
        times_s = np.array([self.boot_s[index] for index in window])
        values = np.array([self.values[index] for index in window])
        rates = np.diff(values, axis=0) / np.diff(times_s)[:, None]
        accelerations = 2 * np.diff(rates, axis=0) / (times_s[2:] - times_s[:-2])[:, None]

        after = window.index(next_index)
        before = after - 1
        since_s = boot_s - times_s[before]
        until_s = times_s[after] - boot_s
        return Estimate(
            value=values[before] + rates[before] * since_s,
            rate=rates[before],
            before=values[before],
            after=values[after],
            accelerations=accelerations,
            error_factor_s2=abs(since_s * until_s) / 2,
        )
