"""The CSV file with a row for each object. The review page and the UDP messages have the same fields."""

import codecs
import csv
import io
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.results import FoundObject
from aeroedge.video.outputs.object_file import ObjectFile

FORMAT_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@")


class ObjectRow(NamedTuple):
    """The names and the order of the fields are the stored format. New ones go at the end."""

    id: int
    class_name: str
    confidence: float
    source: str | None
    frame: int
    first_time_s: float | None
    last_time_s: float | None
    first_time_utc: str | None
    frames: int
    latitude: float | None
    longitude: float | None
    speed_m_s: float | None
    format_version: int = FORMAT_VERSION
    error_m: float | None = None

    @classmethod
    def of(cls, obj: FoundObject) -> "ObjectRow":
        return cls(
            id=obj.id,
            class_name=obj.class_name,
            confidence=round(obj.confidence, 3),
            source=obj.best.source,
            frame=obj.best.frame,
            first_time_s=_rounded(obj.first.time_s, 2),
            last_time_s=_rounded(obj.last.time_s, 2),
            first_time_utc=_iso_time(obj.first.unix_time_s),
            frames=obj.frames,
            latitude=_rounded(obj.latitude, 7),
            longitude=_rounded(obj.longitude, 7),
            speed_m_s=_rounded(obj.speed_m_s, 1),
            error_m=_rounded(obj.error_m, 1),
        )


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def _iso_time(unix_time_s: float | None) -> str | None:
    if not unix_time_s:
        return None
    return datetime.fromtimestamp(unix_time_s, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


class CsvWriter(ObjectFile):
    def __init__(self, path: Path) -> None:
        # Excel reads a file as UTF-8 only if it starts with a byte order mark.
        super().__init__(path, header=codecs.BOM_UTF8 + _csv_line(ObjectRow._fields))

    def entry(self, obj: FoundObject) -> bytes:
        return _csv_line(ObjectRow.of(obj))


def _csv_line(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(_escape_formula(cell) for cell in cells)
    return text.getvalue().encode()


def _escape_formula(cell: object) -> object:
    """A spreadsheet would run a class's or a file's name that begins like a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell
