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
from aeroedge.tracking.places import Place, same_objects
from aeroedge.tracking.tracker import FORGET_AFTER_S

RESTS_FOR_S, MOST_RESTING = 600.0, 5000  # how long a standing object that is out of view may be found again
_STANDING_M_S = 2.0
_LEG_S, _SHORTEST_PATH_S = 1.0, 0.5  # over a shorter leg, a box's jitter would count as travel
_CONTEXT, _LEAST_CONTEXT_PX, _MOST_CROP_PX = 2.5, 96, 512  # a crop's side, in the object's and in pixels
_SURER_BY = 1.1  # a new crop is cut only for a sighting that is this much surer


@dataclass
class _Path:
    """An object's way over the ground, in straight legs."""

    time_s: float
    place: Place
    length_m: float = 0.0
    duration_s: float = 0.0

    def speed_after(self, time_s: float, place: Place) -> float | None:
        length_m = self.length_m + self.place.distance_m(place)
        duration_s = self.duration_s + time_s - self.time_s
        if time_s - self.time_s >= _LEG_S:
            self.time_s, self.place = time_s, place
            self.length_m, self.duration_s = length_m, duration_s
        return length_m / duration_s if duration_s >= _SHORTEST_PATH_S else None


@dataclass
class _Record:
    """An object, with what is needed to keep it up to date."""

    found: FoundObject
    seen_s: float = 0.0
    path: _Path | None = None
    mean: Place | None = None
    surest: Place | None = None
    latest: Place | None = None  # neighbours that were last seen together are off alike, which their means are not
    has_moved: bool = False
    rested_at: Place | None = None  # its mean when it was last out of view, if a later track has been taken for it

    @property
    def stands(self) -> bool:
        if not self.mean or math.isnan(self.mean.error_m) or self.has_moved:
            return False
        speed_m_s = self.found.speed_m_s  # a photo shows none
        return not self.found.is_tracked or (speed_m_s is not None and speed_m_s < _STANDING_M_S)

    def show_place(self) -> None:
        if place := self.surest if self.has_moved else self.mean:
            self.found.latitude, self.found.longitude = place.latitude, place.longitude
            self.found.error_m = None if math.isnan(place.error_m) else place.error_m


class Ledger:
    """It holds only the objects that may yet be seen again, so memory does not grow with the flight."""

    def __init__(self, source_name: str, class_names: Sequence[str], ids: Iterator[int], keeps_crops: bool) -> None:
        self._source_name, self._class_names, self._ids, self._keeps_crops = source_name, class_names, ids, keeps_crops
        self._open: dict[int, _Record] = {}  # by tracker id, or in a photo by the object's own
        self._resting: dict[int, _Record] = {}  # by the object's id, the longest unseen first
        self.counts: Counter[int] = Counter()  # by class id

    def see(self, frame: Frame, stamp: Stamp, found: Detections, time_s: float) -> list[FoundObject]:
        """The object of each detection. A new one has a single frame."""
        places, class_ids = _places_of(found), found.class_id.tolist()
        keys = [None] * len(found) if found.tracker_id is None else found.tracker_id.tolist()
        returned = self._returned([row for row, key in enumerate(keys) if key not in self._open], places, class_ids)
        objects = []
        for row, (confidence, xyxy) in enumerate(zip(found.confidence.tolist(), found.xyxy.tolist(), strict=True)):
            record = self._record_for(keys[row], returned.get(row), places[row], class_ids[row], stamp)
            one = record.found
            one.last, one.frames, record.seen_s = stamp, one.frames + 1, time_s
            # A later track may yet turn out to be another object, so it only adds to the place.
            if not (record.rested_at and one.is_tracked):
                self._note_class(one, class_ids[row])
                self._note_view(record, frame, stamp, confidence, xyxy, places[row])
            if place := places[row]:
                _note_place(record, place, None if stamp.time_s is None else time_s)
            objects.append(one)
        return objects

    def take_gone(self, time_s: float = math.inf, open_ids: Collection[int] = ()) -> list[FoundObject]:
        """Those that cannot come back; by default, all. A tracker may follow an object for long without showing it."""
        gone = []
        for key, record in list(self._open.items()):
            if key not in open_ids and (record.seen_s < time_s - FORGET_AFTER_S or not record.found.is_tracked):
                del self._open[key]
                if record.stands:
                    self._resting[record.found.id] = record
                else:
                    gone.append(record.found)
        while oldest := next(iter(self._resting.values()), None):
            if len(self._resting) <= MOST_RESTING and oldest.seen_s > time_s - RESTS_FOR_S:
                break
            gone.append(self._resting.pop(oldest.found.id).found)
        for one in gone:
            one.has_gone = True
        return gone

    def _returned(self, new_rows: list[int], places: list[Place | None], class_ids: list[int]) -> dict[int, _Record]:
        """By row: the resting objects that these new ones are."""
        new = {row: place for row in new_rows if (place := places[row]) and not math.isnan(place.error_m)}
        if not (new and self._resting):
            return {}
        rows, resting = list(new), list(self._resting.values())
        old, old_class = [one.latest for one in resting if one.latest], [one.found.class_id for one in resting]
        pairs = same_objects(list(new.values()), [class_ids[row] for row in rows], old, old_class)
        return {rows[one]: self._resting.pop(resting[other].found.id) for one, other in pairs.items()}

    def _record_for(
        self, tracker_id: int | None, returned: _Record | None, place: Place | None, class_id: int, stamp: Stamp
    ) -> _Record:
        if returned:
            returned.rested_at = returned.mean
            self._open[returned.found.id if tracker_id is None else tracker_id] = returned
            return returned
        record = None if tracker_id is None else self._open.get(tracker_id)
        if record and record.rested_at and place and not record.rested_at.could_be(place):
            # This track was only passing by. The object that it was taken for stays where it was.
            record.mean = record.rested_at
            record.show_place()
            self._resting[record.found.id], record = record, None
        if record:
            return record
        key = next(self._ids) if tracker_id is None else tracker_id
        one = FoundObject(key, self._source_name, class_id, self._class_names[class_id], stamp, stamp, stamp)
        one.is_tracked = tracker_id is not None
        self.counts[class_id] += 1
        self._open[key] = _Record(one)
        return self._open[key]

    def _note_class(self, one: FoundObject, class_id: int) -> None:
        if one.class_id != class_id:
            self.counts.update({one.class_id: -1, class_id: 1})
            one.class_id, one.class_name = class_id, self._class_names[class_id]

    def _note_view(
        self, record: _Record, frame: Frame, stamp: Stamp, confidence: float, xyxy: list[float], place: Place | None
    ) -> None:
        one = record.found
        if (bool(place), confidence) > (bool(record.surest), one.confidence) or not one.xyxy:
            one.best, one.confidence, one.xyxy, record.surest = stamp, confidence, tuple(xyxy), place
        if self._keeps_crops and (not one.crop or confidence > _SURER_BY * one.crop.confidence):
            one.crop = _crop(frame, xyxy, confidence)


def _places_of(found: Detections) -> list[Place | None]:
    unknown = [math.nan] * len(found)
    columns = (unknown if one is None else one.tolist() for one in (found.latitude, found.longitude, found.error_m))
    return [None if math.isnan(row[0]) else Place.of(*row) for row in zip(*columns, strict=True)]


def _note_place(record: _Record, place: Place, time_s: float | None) -> None:
    if not record.rested_at:
        record.has_moved |= bool(record.mean and not record.mean.could_be(place))
    record.mean = record.mean.plus(place) if record.mean else place
    record.latest = place
    record.show_place()
    if time_s is not None and not record.rested_at:
        record.path = record.path or _Path(time_s, place)
        record.found.speed_m_s = record.path.speed_after(time_s, place)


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
