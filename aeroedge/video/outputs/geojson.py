"""A map of what was found: a GeoJSON point for each object that has a position."""

from pathlib import Path
from typing import Any

import msgspec

from aeroedge.core.results import FoundObject
from aeroedge.video.outputs.object_file import ObjectFile

FORMAT_VERSION = 1
_HEAD = b'{"type":"FeatureCollection","format_version":%d,"features":[' % FORMAT_VERSION


class GeoJsonWriter(ObjectFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _HEAD, b"\n]}\n", b",")

    def entry(self, one: FoundObject) -> bytes:
        if one.latitude is None or one.longitude is None:
            return b""
        about: dict[str, Any] = {"class_id": one.class_id, "class_name": one.class_name}
        about |= {"confidence": round(one.confidence, 4), "source": one.best.source, "frame": one.best.frame}
        about |= {"time_s": one.best.time_s, "unix_time_s": one.best.unix_time_s}
        about |= {"error_m": one.error_m and round(one.error_m, 1), "frames": one.frames}
        if one.is_tracked:
            about |= {"tracker_id": one.id, "first_time_s": one.first.time_s, "last_time_s": one.last.time_s}
        point = {"type": "Point", "coordinates": [round(one.longitude, 7), round(one.latitude, 7)]}
        return b"\n" + msgspec.json.encode({"type": "Feature", "geometry": point, "properties": about})
