"""A run's totals."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame


@dataclass
class Summary:
    backend: str = ""
    by_class: Counter[str] = field(default_factory=Counter)  # objects
    by_source: dict[str, Counter[str]] = field(default_factory=dict)  # the same, for each source's name
    frames: int = 0
    detections: int = 0  # boxes, summed over the frames
    located: int = 0  # of those, the ones that have a position
    tracks: int = 0  # objects in video
    elapsed_s: float = 0.0  # decoding and writing included
    truncated_frames: int = 0  # that held more objects than were returned
    dropped_frames: int = 0  # live frames that were dropped for newer ones
    failed_frames: int = 0  # for which the network gave NaN or infinity
    gaps: int = 0  # how often a stream was lost
    unlocated_frames: Counter[str] = field(default_factory=Counter)  # by cause
    written: list[str] = field(default_factory=list)  # the outputs' paths
    left_out: dict[str, int] = field(default_factory=dict)  # by output: frames that it was too slow for
    passes: int = 0  # of the network, for sources with `focus`
    longest_unseen_s: float = 0.0  # with `focus`: the longest that any spot in view went unsearched
    unsent: int = 0  # objects that the link's rate had no room for

    def count(self, frame: Frame, found: Detections) -> None:
        self.frames += 1
        self.detections += len(found)
        if found.truncated:
            self.truncated_frames += 1
        self.dropped_frames += frame.dropped
        if found.latitude is not None:
            self.located += int(np.isfinite(found.latitude).sum())
