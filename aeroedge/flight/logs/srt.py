"""The text of DJI's .SRT files. Its wording differs from model to model, so each value is found by a pattern."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aeroedge.core.errors import InputError

MAX_BYTES = 200_000_000  # three hours at 60 frames a second
_MIN_STEP_S = 0.2  # the aircraft's position is renewed about this often, however many frames repeat it
_TIMECODE_RESOLUTION_S = 1e-3
_TIMECODE_UNITS_S = (3600, 60, 1, 1e-3)

_BLOCK_NUMBER = re.compile(r"^\d+[ \t]*$", re.MULTILINE)  # the line that each subtitle begins with
_NUMBER = r"([-+]?\d{1,9}(?:\.\d{1,12})?)"
_TRIPLE = rf"\(\s*{_NUMBER}[^,]?,\s*{_NUMBER}[^,]?,\s*{_NUMBER}"  # each number may be followed by a unit
_PATTERNS = {
    "timecode": r"(\d{1,3}):(\d\d):(\d\d)[,.](\d{3}) ?-->",
    "date": r"(\d{4})[-.](\d\d?)[-.](\d\d?) (\d\d?):(\d\d):(\d\d)(?:[,.](\d{3}))?",
    "latitude": rf"latitude ?: ?{_NUMBER}",
    "longitude": rf"longt?itude ?: ?{_NUMBER}",  # some models misspell it
    "unlabelled_position": rf"(?:gps|rtk) ?\(\s*{_NUMBER},\s*{_NUMBER}",
    "home": rf"home ?\(\s*{_NUMBER},\s*{_NUMBER}",
    "height": rf"(?:rel_alt ?: ?|barometer ?[:(] ?|\bh[ =]){_NUMBER}",
    "altitude": rf"\baltitude ?: ?{_NUMBER}",
    "gimbal_pitch_roll_yaw": rf"g\.pry ?{_TRIPLE}",
    "gimbal_pitch": rf"gb_pitch ?: ?{_NUMBER}",
    "gimbal_roll": rf"gb_roll ?: ?{_NUMBER}",
    "gimbal_yaw": rf"gb_yaw ?: ?{_NUMBER}",
    "focal_length": rf"focal_len ?: ?{_NUMBER}",
    "digital_zoom": rf"dzoom(?:_ratio)? ?:? ?{_NUMBER}",
}
_COMPILED_PATTERNS = {name: re.compile(pattern, re.IGNORECASE) for name, pattern in _PATTERNS.items()}


class Subtitle(NamedTuple):
    """Its methods take the keys of _PATTERNS."""

    time_s: float
    text: str

    def find(self, name: str) -> tuple[str, ...]:
        """The pattern's numbers as they are written, or nothing."""
        match = _COMPILED_PATTERNS[name].search(self.text)
        return match.groups(default="0") if match else ()

    def numbers(self, *names: str) -> list[float]:
        """The numbers of each of these patterns that is found."""
        numbers: list[float] = []
        for name in names:
            numbers += map(float, self.find(name))
        return numbers

    def number_or_nan(self, name: str) -> float:
        found = self.find(name)
        return float(found[0]) if found else np.nan


def read_subtitles(path: Path) -> list[Subtitle]:
    """Five for each second at most, and the last. There are at least two."""
    size_bytes = path.stat().st_size
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"{path} has {size_bytes:,} bytes, and the limit is {MAX_BYTES:,}. Split it and its video into parts."
        )
    kept: list[Subtitle] = []
    last = None
    for subtitle in _timed_subtitles(path.read_text(encoding="utf-8-sig", errors="replace")):
        if not kept or subtitle.time_s >= kept[-1].time_s + _MIN_STEP_S - _TIMECODE_RESOLUTION_S:
            kept.append(subtitle)
        last = subtitle
    if last and last.time_s > kept[-1].time_s:
        kept.append(last)
    if len(kept) < 2:
        raise InputError(f"{path} holds fewer than two subtitles with times. Give the file that DJI wrote.")
    return kept


def _timed_subtitles(text: str) -> Iterator[Subtitle]:
    """Timed by their timecodes; or, in a file that has none, by their dates, from the first."""
    first_date = None
    for block in _BLOCK_NUMBER.split(text):
        untimed = Subtitle(0.0, block)
        timecode = untimed.numbers("timecode")
        if timecode:
            yield Subtitle(float(np.dot(timecode, _TIMECODE_UNITS_S)), block)
            continue
        date = _date_of(untimed)
        if date is None:
            continue
        if first_date is None:
            first_date = date
        yield Subtitle((date - first_date).total_seconds(), block)


def _date_of(subtitle: Subtitle) -> datetime | None:
    parts = subtitle.find("date")
    if not parts:
        return None
    year, month, day, hour, minute, second, millisecond = map(int, parts)
    try:
        return datetime(year, month, day, hour, minute, second, microsecond=1000 * millisecond)
    except ValueError:
        return None
