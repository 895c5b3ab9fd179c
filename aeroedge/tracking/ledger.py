"""A record of each object that one source has shown."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.core.results import Crop, FoundObject
from aeroedge.core.stamp import Stamp
from aeroedge.tracking.tracker import FORGET_AFTER_S

_METRES_PER_DEGREE = 111_200
_LEG_S, _SHORTEST_PATH_S = 1.0, 0.5  # over a shorter leg, a box's jitter would count as travel
_CONTEXT, _LEAST_CONTEXT_PX, _MOST_CROP_PX = 2.5, 96, 512  # a crop's side, in the object's and in pixels
_SURER_BY = 1.1  # a new crop is cut only for a sighting that is this much surer


@dataclass
class _Path:
    """An object's way over the ground, in straight legs."""

    time_s: float
    latitude: float
    longitude: float
    length_m: float = 0.0
    duration_s: float = 0.0

    def speed_after(self, time_s: float, latitude: float, longitude: float) -> float | None:
        east_deg = ((longitude - self.longitude + 180) % 360 - 180) * math.cos(math.radians(latitude))
        length_m = self.length_m + math.hypot(latitude - self.latitude, east_deg) * _METRES_PER_DEGREE
        duration_s = self.duration_s + time_s - self.time_s
        if time_s - self.time_s >= _LEG_S:
            self.time_s, self.latitude, self.longitude = time_s, latitude, longitude
            self.length_m, self.duration_s = length_m, duration_s
        return length_m / duration_s if duration_s >= _SHORTEST_PATH_S else None


class Ledger:
    """It holds only the objects that may yet be seen again, so memory does not grow with the flight."""

    def __init__(self, source_name: str, class_names: Sequence[str], ids: Iterator[int], keeps_crops: bool) -> None:
        self._source_name, self._class_names, self._ids, self._keeps_crops = source_name, class_names, ids, keeps_crops
        self._open: dict[int, FoundObject] = {}
        self._seen_s: dict[int, float] = {}
        self._paths: dict[int, _Path] = {}
        self.counts: Counter[int] = Counter()  # by class id

    def see(self, frame: Frame, stamp: Stamp, found: Detections, time_s: float) -> list[FoundObject]:
        """The object of each detection. A new one has a single frame."""
        is_tracked, nowhere = found.tracker_id is not None, [math.nan] * len(found)
        ids = [next(self._ids) for _ in nowhere] if found.tracker_id is None else found.tracker_id.tolist()
        places = (nowhere if column is None else column.tolist() for column in (found.latitude, found.longitude))
        columns = ids, found.class_id.tolist(), found.confidence.tolist(), found.xyxy.tolist(), *places
        objects = []
        for key, class_id, confidence, xyxy, latitude, longitude in zip(*columns, strict=True):
            if not (one := self._open.get(key)):
                one = FoundObject(key, self._source_name, class_id, self._class_names[class_id], stamp, stamp, stamp)
                self._open[key], one.is_tracked = one, is_tracked
                self.counts[class_id] += 1
            elif one.class_id != class_id:
                self.counts.update({one.class_id: -1, class_id: 1})
                one.class_id, one.class_name = class_id, self._class_names[class_id]
            one.last, one.frames, self._seen_s[key] = stamp, one.frames + 1, time_s
            is_placed = not math.isnan(latitude)
            if (is_placed, confidence) > (one.latitude is not None, one.confidence) or not one.xyxy:
                one.best, one.confidence, one.xyxy = stamp, confidence, tuple(xyxy)
                one.latitude, one.longitude = (latitude, longitude) if is_placed else (None, None)
            if is_placed and stamp.time_s is not None:
                path = self._paths.get(key) or self._paths.setdefault(key, _Path(time_s, latitude, longitude))
                one.speed_m_s = path.speed_after(time_s, latitude, longitude)
            if self._keeps_crops and (not one.crop or confidence > _SURER_BY * one.crop.confidence):
                one.crop = _crop(frame, xyxy, confidence)
            objects.append(one)
        return objects

    def take_gone(self, time_s: float = math.inf, open_ids: Collection[int] = ()) -> list[FoundObject]:
        """Those that cannot come back; by default, all. A tracker may follow an object for long without showing it."""
        gone = [
            one
            for key, one in self._open.items()
            if key not in open_ids and (self._seen_s[key] < time_s - FORGET_AFTER_S or not one.is_tracked)
        ]
        for one in gone:
            one.has_gone = True
            del self._open[one.id], self._seen_s[one.id]
            self._paths.pop(one.id, None)
        return gone


def _crop(frame: Frame, xyxy: Sequence[float], confidence: float) -> Crop:
    """Pixels are only copied here, and converted by whoever shows them. Of a large crop, every few are taken."""
    (x1, y1, x2, y2), (height, width) = xyxy, frame.size_hw
    side = max(_CONTEXT * max(x2 - x1, y2 - y1), _LEAST_CONTEXT_PX * max(1, max(height, width) / 1920))
    step = max(1, min(math.ceil(side / _MOST_CROP_PX), min(height, width) // 2))

    def span(middle: float, length: int) -> tuple[int, int]:
        """It starts on an even pixel and holds whole pairs of steps, as YUV's chroma samples need."""
        extent = int(min(side, length)) // (2 * step) * 2 * step or length
        start = int(min(max(middle - extent / 2, 0), length - extent)) // 2 * 2
        return start, start + extent

    (left, right), (top, bottom) = span((x1 + x2) / 2, width), span((y1 + y2) / 2, height)
    part = frame.cropped(left, top, right, bottom)
    planes = part.planes if isinstance(part.planes[0], np.ndarray) else part.copied().planes
    part = replace(part, planes=tuple(plane[::step, ::step].copy() for plane in planes))
    return Crop(part, ((x1 - left) / step, (y1 - top) / step, (x2 - left) / step, (y2 - top) / step), confidence)
