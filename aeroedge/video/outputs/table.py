"""A row for each object: its fields, as the table, the review page and the messages all give them; and the CSV file."""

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


class Row(NamedTuple):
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
    error_m: float | None = None  # last, so that the other columns stay where they were

    @classmethod
    def of(cls, one: FoundObject) -> "Row":
        unix_time_s = one.first.unix_time_s
        return cls(
            id=one.id,
            class_name=one.class_name,
            confidence=round(one.confidence, 3),
            source=one.best.source,
            frame=one.best.frame,
            first_time_s=_rounded(one.first.time_s, 2),
            last_time_s=_rounded(one.last.time_s, 2),
            first_time_utc=f"{datetime.fromtimestamp(unix_time_s, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
            if unix_time_s
            else None,
            frames=one.frames,
            latitude=_rounded(one.latitude, 7),
            longitude=_rounded(one.longitude, 7),
            error_m=_rounded(one.error_m, 1),
            speed_m_s=_rounded(one.speed_m_s, 1),
        )


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


class CsvWriter(ObjectFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, codecs.BOM_UTF8 + _line(Row._fields), b"")  # Excel knows UTF-8 only by its mark

    def entry(self, one: FoundObject) -> bytes:
        return _line(Row.of(one))


def _line(cells: Iterable[object]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(map(_as_text, cells))
    return text.getvalue().encode()


def _as_text(cell: object) -> object:
    """A spreadsheet would run a class's or a file's name that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
