"""What all readers share: text as people save it, image headers, and cleaning boxes."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Exif

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import NO_BOXES, Sample
from aeroedge.video.sources.images import HEADER_ERRORS, opened, unreadable

_ORIENTATION = 0x0112


class Header(NamedTuple):
    path: Path
    size_hw: tuple[int, int]  # upright
    orientation: int  # EXIF's: 5 to 8 swap the sides


def read_header(path: Path) -> Header:
    try:
        with opened(path) as image:
            (width, height), exif = image.size, Exif()
            exif.load(image.info.get("exif", b""))  # getexif() would decode a whole PNG
            orientation = exif.get(_ORIENTATION, 1)
    except HEADER_ERRORS as error:
        raise unreadable([path]) from error
    return Header(path, (width, height) if orientation in (5, 6, 7, 8) else (height, width), orientation)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def number_rows(path: Path | None, needed: str) -> Iterator[tuple[str, list[float]]]:
    """Each line that is not empty, as its place for an error message and its numbers."""
    for number, line in enumerate(read_text(path).splitlines() if path else (), 1):
        place = f"{path}, line {number},"
        bare = line.replace('"', "").strip(",; \t")
        try:
            row = [float(part) for part in re.split(r"\s*[,;]\s*|\s+", bare) if bare]
        except ValueError:
            row = [math.nan]
        if not all(map(math.isfinite, row)):
            raise InputError(f"{place} is {line[:80]!r}. It must be {needed}.")
        if row:
            yield place, row


def to_upright(xyxy: np.ndarray, stated_hw: tuple[float, float], header: Header, labels: Path) -> np.ndarray:
    """From the pixels of the image as the label file describes it: not yet turned by its EXIF, or since resized."""
    (height, width), (stated_h, stated_w) = header.size_hw, stated_hw
    if min(stated_hw) <= 0:  # LabelImg writes zeros when it cannot tell
        return xyxy
    fractions = xyxy / ((stated_w, stated_h) * 2)
    if not math.isclose(stated_w / stated_h, width / height, rel_tol=0.02):
        if header.orientation < 5 or not math.isclose(stated_h / stated_w, width / height, rel_tol=0.02):
            raise InputError(
                f"{labels} labels {header.path.name} as {stated_w:g}x{stated_h:g}, and the image is {width}x{height}. "
                "Restore the image that was labelled, or mend the label's size and boxes."
            )
        fractions = fractions[:, [1, 0, 3, 2]]
        mirrored = (header.orientation in (6, 7), header.orientation in (7, 8)) * 2
        fractions = np.where(mirrored, 1 - fractions, fractions)
    return fractions * ((width, height) * 2)


def make_sample(
    header: Header,
    xyxy: np.ndarray,
    class_id: Sequence[int] | np.ndarray,
    is_crowd: Sequence[bool] | None = None,
    ignored_xyxy: np.ndarray = NO_BOXES,
) -> Sample:
    """Corners are put in order and clipped to the image. Boxes that are left with no area are dropped."""
    xyxy, kept = _clipped(xyxy, header.size_hw)
    ignored_xyxy, has_area = _clipped(ignored_xyxy, header.size_hw)
    crowd = np.zeros(len(xyxy), bool) if is_crowd is None else np.array(is_crowd, bool)
    class_id = np.array(class_id, np.int32)
    return Sample(header.path, header.size_hw, xyxy[kept], class_id[kept], crowd[kept], ignored_xyxy[has_area])


def _clipped(xyxy: np.ndarray, size_hw: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    corners = np.sort(xyxy.reshape(-1, 2, 2), axis=1).clip(0, size_hw[::-1]).astype(np.float32)
    return corners.reshape(-1, 4), np.diff(corners, axis=1).min(axis=(1, 2)) > 0


def xyxy_of_ltwh(ltwh: np.ndarray) -> np.ndarray:
    return np.hstack([ltwh[:, :2], ltwh[:, :2] + ltwh[:, 2:4]])
