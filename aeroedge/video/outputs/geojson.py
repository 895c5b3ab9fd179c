"""A map of what was found: a GeoJSON point for each object that has a position."""

from pathlib import Path
from typing import Any

import msgspec

from aeroedge.core.results import FoundObject
from aeroedge.video.outputs.object_file import ObjectFile

FORMAT_VERSION = 1
_HEADER = b'{"type":"FeatureCollection","format_version":%d,"features":[' % FORMAT_VERSION


class GeoJsonWriter(ObjectFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, header=_HEADER, footer=b"\n]}\n", separator=b",")

    def entry(self, obj: FoundObject) -> bytes:
        if obj.latitude is None or obj.longitude is None:
            return b""
        properties: dict[str, Any] = {
            "class_id": obj.class_id,
            "class_name": obj.class_name,
            "confidence": round(obj.confidence, 4),
            "source": obj.best.source,
            "frame": obj.best.frame,
            "time_s": obj.best.time_s,
            "unix_time_s": obj.best.unix_time_s,
            "error_m": None if obj.error_m is None else round(obj.error_m, 1),
            "frames": obj.frames,
        }
        if obj.is_tracked:
            properties["tracker_id"] = obj.id
            properties["first_time_s"] = obj.first.time_s
            properties["last_time_s"] = obj.last.time_s
        point = {"type": "Point", "coordinates": [round(obj.longitude, 7), round(obj.latitude, 7)]}
        return b"\n" + msgspec.json.encode({"type": "Feature", "geometry": point, "properties": properties})
