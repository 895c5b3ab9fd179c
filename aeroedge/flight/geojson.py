"""A map of what was found: one GeoJSON point for each track, or for each detection that is not tracked."""

import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isnan
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.files import append_whole, make_parent, whole_file
from aeroedge.core.stamp import Stamp
from aeroedge.flight.tracker import FORGET_AFTER_S
from aeroedge.video.outputs.background import Writer

FORMAT_VERSION = 1
_HEAD = b'{"type":"FeatureCollection","format_version":%d,"features":[' % FORMAT_VERSION
_SAVED_BYTES_PER_S = 200_000  # each save writes the whole file, so a large one is saved less often


@dataclass
class _Object:
    first: Stamp
    last: Stamp
    frames: int = 0
    votes: Counter[int] = field(default_factory=Counter)
    best: tuple[float, float, float, Stamp] | None = None  # confidence, longitude and latitude at its surest


class GeoJsonWriter(Writer):
    """The file is only ever replaced whole. Ended tracks wait on disk, so memory does not grow with the flight."""

    def __init__(self, path: Path, class_names: Sequence[str]) -> None:
        self._path, self._class_names = path, class_names
        self._open: dict[int, _Object] = {}
        make_parent(path)
        self._ended = tempfile.TemporaryFile(dir=path.resolve().parent, buffering=0)  # noqa: SIM115
        self._next_save_s = 0.0

    def write(self, stamp: Stamp, found: Detections) -> None:
        assert found.latitude is not None and found.longitude is not None
        tracker_id = -1 - np.arange(len(found)) if found.tracker_id is None else found.tracker_id
        columns = tracker_id, found.class_id, found.confidence, found.longitude, found.latitude
        for key, class_id, confidence, longitude, latitude in zip(*(one.tolist() for one in columns), strict=True):
            one = self._open.get(key) or self._open.setdefault(key, _Object(stamp, stamp))
            one.last, one.frames = stamp, one.frames + 1
            one.votes[class_id] += confidence
            if not isnan(latitude) and (not one.best or confidence > one.best[0]):
                one.best = confidence, longitude, latitude, stamp
        oldest_s = (stamp.time_s or 0) - FORGET_AFTER_S - 1
        ended = [key for key, one in self._open.items() if key < 0 or (one.last.time_s or 0) < oldest_s]
        append_whole(self._ended, b"".join(self._feature(key, self._open.pop(key)) for key in ended))

    def sync(self) -> None:
        if time.monotonic() >= self._next_save_s:
            self._save()
            self._next_save_s = time.monotonic() + 1 + self._ended.tell() / _SAVED_BYTES_PER_S

    def finish(self) -> None:
        self._save()

    def close(self) -> None:
        self._ended.close()

    def _save(self) -> None:
        with whole_file(self._path) as draft, draft.open("wb") as file:
            file.write(_HEAD)
            self._ended.seek(0)
            try:
                shutil.copyfileobj(self._ended, file)
            finally:
                self._ended.seek(0, os.SEEK_END)
            file.writelines(self._feature(*pair) for pair in self._open.items())
            if file.tell() > len(_HEAD):
                file.seek(-1, os.SEEK_CUR)  # over the last comma
            file.write(b"\n]}\n")

    def _feature(self, key: int, one: _Object) -> bytes:
        if not one.best:
            return b""
        confidence, longitude, latitude, stamp = one.best
        class_id = one.votes.most_common(1)[0][0]
        about: dict[str, Any] = {"class_id": class_id, "class_name": self._class_names[class_id]}
        about |= {"confidence": round(confidence, 4), "source": stamp.source, "frame": stamp.frame}
        about |= {"time_s": stamp.time_s, "unix_time_s": stamp.unix_time_s}
        if key > 0:
            about |= {"tracker_id": key, "frames": one.frames}
            about |= {"first_time_s": one.first.time_s, "last_time_s": one.last.time_s}
        point = {"type": "Point", "coordinates": [round(longitude, 7), round(latitude, 7)]}
        return b"\n" + msgspec.json.encode({"type": "Feature", "geometry": point, "properties": about}) + b","
