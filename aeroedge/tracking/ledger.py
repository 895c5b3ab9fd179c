"""A record of each object that one source has shown: its class, best view, map position and speed.

A record is active while its track lives. A standing object is then remembered for a while, and a new detection in its
place re-identifies it. After that it is gone, and its record is handed out and dropped.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.core.results import FoundObject
from aeroedge.core.stamp import Stamp
from aeroedge.tracking.crops import crop_around
from aeroedge.tracking.places import Place, match_by_place
from aeroedge.tracking.tracker import FORGET_AFTER_S

REMEMBER_FOR_S = 600.0  # how long a standing object that is out of view can be re-identified
MAX_REMEMBERED = 5000  # objects, which bounds the memory and the time of a search among them
_STANDING_M_S = 2.0  # well above zero, since errors in the pose give a parked car some speed
_SEGMENT_S = 1.0  # a path is measured in straight segments this long. In shorter ones, jitter would count as travel.
_MIN_PATH_S = 0.5  # a shorter path gives no speed, for the same reason
_NEW_CROP_CONFIDENCE_RATIO = 1.1  # a crop is replaced only for this much more confidence, since each costs a copy


@dataclass
class _Path:
    """An object's path over the ground. The totals are of the finished segments, and the next starts at `place`."""

    time_s: float
    place: Place
    length_m: float = 0.0
    duration_s: float = 0.0

    def extend(self, time_s: float, place: Place) -> float | None:
        """Add an observation. Returns the mean speed in m/s, once the path is long enough to have one."""
        length_m = self.length_m + self.place.distance_m(place)
        duration_s = self.duration_s + time_s - self.time_s
        if time_s - self.time_s >= _SEGMENT_S:
            self.time_s = time_s
            self.place = place
            self.length_m = length_m
            self.duration_s = duration_s
        return length_m / duration_s if duration_s >= _MIN_PATH_S else None


@dataclass
class _Record:
    """An object, with the state that is needed to keep it up to date."""

    found: FoundObject
    last_seen_s: float = 0.0
    path: _Path | None = None
    has_moved: bool = False
    mean_place: Place | None = None
    best_view_place: Place | None = None
    # Re-identification uses this: neighbours that were last seen together share one offset, which their means do not.
    latest_place: Place | None = None
    remembered_place: Place | None = None  # set once it is re-identified, to its mean place until then

    @property
    def is_reidentified(self) -> bool:
        return self.remembered_place is not None

    @property
    def is_standing(self) -> bool:
        """Whether it is known to stay in one place, where it could be found again."""
        if self.mean_place is None or not self.mean_place.has_error or self.has_moved:
            return False
        if not self.found.is_tracked:  # a photo shows no speed
            return True
        speed_m_s = self.found.speed_m_s
        return speed_m_s is not None and speed_m_s < _STANDING_M_S

    def add_place(self, place: Place, time_s: float | None) -> None:
        """`time_s` is None for a frame that has no time of its own."""
        if self.mean_place is None:
            self.mean_place = place
        else:
            if not self.is_reidentified and not self.mean_place.is_within_error_of(place):
                self.has_moved = True
            self.mean_place = self.mean_place.averaged_with(place)
        self.latest_place = place
        self.publish_place()

        if time_s is not None and not self.is_reidentified:
            if self.path is None:
                self.path = _Path(time_s, place)
            self.found.speed_m_s = self.path.extend(time_s, place)

    def publish_place(self) -> None:
        """Copy the position to `found`. A moving object may never have been at its mean."""
        place = self.best_view_place if self.has_moved else self.mean_place
        if place:
            self.found.latitude = place.latitude
            self.found.longitude = place.longitude
            self.found.error_m = place.error_m if place.has_error else None


class Ledger:
    """It holds only the objects that may yet be seen again, so memory does not grow with the flight."""

    def __init__(self, source_name: str, class_names: Sequence[str], ids: Iterator[int], keeps_crops: bool) -> None:
        self.counts: Counter[int] = Counter()  # of all objects so far, by class id
        self._source_name = source_name
        self._class_names = class_names
        self._ids = ids  # for the objects of photos, which have no tracker id
        self._keeps_crops = keeps_crops
        self._active: dict[int, _Record] = {}  # by tracker id, or for a photo by the object's id
        self._remembered: dict[int, _Record] = {}  # by the object's id, the longest unseen first

    def update(self, frame: Frame, stamp: Stamp, found: Detections, time_s: float) -> list[FoundObject]:
        """Take in one frame's detections. Returns the object of each; a new object has `frames` of 1."""
        places = _places_of(found)
        class_ids = found.class_id.tolist()
        confidences = found.confidence.tolist()
        boxes = found.xyxy.tolist()
        tracker_ids = [None] * len(found) if found.tracker_id is None else found.tracker_id.tolist()
        new_rows = [row for row, tracker_id in enumerate(tracker_ids) if tracker_id not in self._active]
        reidentified = self._reidentify(new_rows, places, class_ids)
        path_time_s = None if stamp.time_s is None else time_s

        objects = []
        for row, (tracker_id, place) in enumerate(zip(tracker_ids, places, strict=True)):
            record: _Record | None
            if row in reidentified:
                record = self._reactivate(reidentified[row], tracker_id)
            else:
                record = self._active_record(tracker_id, place)
            if record is None:
                record = self._new_record(tracker_id, class_ids[row], stamp)

            record.last_seen_s = time_s
            record.found.last = stamp
            record.found.frames += 1
            # A track that re-identified an object may yet turn out to be another, so it adds only to the place.
            may_be_another = record.is_reidentified and record.found.is_tracked
            if not may_be_another:
                self._update_class(record.found, class_ids[row])
                _update_best_view(record, stamp, confidences[row], boxes[row], place)
                if self._keeps_crops:
                    _update_crop(record.found, frame, confidences[row], boxes[row])
            if place:
                record.add_place(place, path_time_s)
            objects.append(record.found)
        return objects

    def take_gone(self, time_s: float = math.inf, open_ids: Collection[int] = ()) -> list[FoundObject]:
        """Remove and return the objects that cannot come back by `time_s`; by default, all.

        Those of `open_ids` stay, since a tracker may follow an object for long without showing it.
        """
        gone = []
        for key, record in list(self._active.items()):
            has_ended = not record.found.is_tracked or record.last_seen_s < time_s - FORGET_AFTER_S
            if key in open_ids or not has_ended:
                continue
            del self._active[key]
            if record.is_standing:
                self._remembered[record.found.id] = record
            else:
                gone.append(record.found)

        while self._remembered:
            oldest = next(iter(self._remembered.values()))
            is_recent = oldest.last_seen_s > time_s - REMEMBER_FOR_S
            if is_recent and len(self._remembered) <= MAX_REMEMBERED:
                break
            del self._remembered[oldest.found.id]
            gone.append(oldest.found)

        for found_object in gone:
            found_object.has_gone = True
        return gone

    def _reidentify(self, new_rows: list[int], places: list[Place | None], class_ids: list[int]) -> dict[int, _Record]:
        """The remembered objects that these new detections show, by row. They are no longer remembered after this."""
        if not self._remembered:
            return {}
        new_places = {}
        for row in new_rows:
            place = places[row]
            if place and place.has_error:
                new_places[row] = place
        if not new_places:
            return {}

        rows = list(new_places)
        records = list(self._remembered.values())
        matches = match_by_place(
            new=list(new_places.values()),
            new_class_ids=[class_ids[row] for row in rows],
            old=[record.latest_place for record in records if record.latest_place],  # each has one
            old_class_ids=[record.found.class_id for record in records],
        )
        reidentified = {}
        for new_index, old_index in matches.items():
            reidentified[rows[new_index]] = self._remembered.pop(records[old_index].found.id)
        return reidentified

    def _reactivate(self, record: _Record, tracker_id: int | None) -> _Record:
        record.remembered_place = record.mean_place
        key = record.found.id if tracker_id is None else tracker_id
        self._active[key] = record
        return record

    def _active_record(self, tracker_id: int | None, place: Place | None) -> _Record | None:
        """The track's record. None if it has none, or if `place` shows that its re-identification was wrong."""
        if tracker_id is None or tracker_id not in self._active:
            return None
        record = self._active[tracker_id]
        if record.remembered_place and place and not record.remembered_place.is_within_error_of(place):
            # The track was only passing by. The object that it was taken for stays where it was.
            record.mean_place = record.remembered_place
            record.publish_place()
            self._remembered[record.found.id] = record
            return None
        return record

    def _new_record(self, tracker_id: int | None, class_id: int, stamp: Stamp) -> _Record:
        found_object = FoundObject(
            id=next(self._ids) if tracker_id is None else tracker_id,
            source_name=self._source_name,
            class_id=class_id,
            class_name=self._class_names[class_id],
            first=stamp,
            last=stamp,
            best=stamp,
            is_tracked=tracker_id is not None,
        )
        record = _Record(found_object)
        self._active[found_object.id] = record
        self.counts[class_id] += 1
        return record

    def _update_class(self, found_object: FoundObject, class_id: int) -> None:
        if found_object.class_id == class_id:
            return
        self.counts[found_object.class_id] -= 1
        self.counts[class_id] += 1
        found_object.class_id = class_id
        found_object.class_name = self._class_names[class_id]


def _update_best_view(record: _Record, stamp: Stamp, confidence: float, xyxy: list[float], place: Place | None) -> None:
    """The best view is the most confident one, but any view with a position goes before those with none."""
    found_object = record.found
    rank = (place is not None, confidence)
    best_rank = (record.best_view_place is not None, found_object.confidence)
    is_first_view = not found_object.xyxy
    if is_first_view or rank > best_rank:
        found_object.best = stamp
        found_object.confidence = confidence
        found_object.xyxy = tuple(xyxy)
        record.best_view_place = place


def _update_crop(found_object: FoundObject, frame: Frame, confidence: float, xyxy: list[float]) -> None:
    crop = found_object.crop
    if crop is None or confidence > _NEW_CROP_CONFIDENCE_RATIO * crop.confidence:
        found_object.crop = crop_around(frame, xyxy, confidence)


def _places_of(found: Detections) -> list[Place | None]:
    if found.latitude is None or found.longitude is None:
        return [None] * len(found)
    errors_m = [math.nan] * len(found) if found.error_m is None else found.error_m.tolist()
    positions = zip(found.latitude.tolist(), found.longitude.tolist(), errors_m, strict=True)
    return [
        None if math.isnan(latitude) else Place.of(latitude, longitude, error_m)
        for latitude, longitude, error_m in positions
    ]
