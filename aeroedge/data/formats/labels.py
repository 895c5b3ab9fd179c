"""What all readers share: text as people save it, image headers, and cleaning boxes."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL.Image import Exif

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.core.oriented import in_order
from aeroedge.data.dataset import NO_BOXES, Dataset, Sample, distinct_names, ids_by_name
from aeroedge.video.sources.folders import some
from aeroedge.video.sources.images import HEADER_ERRORS, is_image, opened, read_image, unreadable

Pairs = Sequence[tuple[Path, Path | None]]  # each image, with its label file if it has one
_ORIENTATION = 0x0112
_HOLDS_LABELS = re.compile(rb"(?m)^\W*(?:[-+.\de]+[ \t,;\"]+){4}|<object")


class Header(NamedTuple):
    path: Path
    size_hw: tuple[int, int]  # upright
    orientation: int  # EXIF's: 5 to 8 swap the sides


class NamedBox(NamedTuple):
    name: str
    xyxy: Sequence[float]
    is_difficult: bool = False
    corners: np.ndarray | None = None  # (4, 2), of an oriented box


def read_header(path: Path) -> Header:
    try:
        with opened(path) as image:
            (width, height), exif = image.size, Exif()
            exif.load(image.info.get("exif", b""))  # getexif() would decode a whole PNG
            orientation = exif.get(_ORIENTATION, 1)
    except HEADER_ERRORS as error:
        if (pixels := read_image(path)) is None:  # OpenCV reads kinds of TIFF that Pillow does not
            raise unreadable([path]) from error
        return Header(path, pixels.shape[:2], 1)
    return Header(path, (width, height) if orientation in (5, 6, 7, 8) else (height, width), orientation)


def label_stems(labels: Path) -> list[str]:
    """What its image may be called. Some tools name the labels of a.jpg a.jpg.txt."""
    named = Path(labels.stem.casefold())
    return [named.name, named.stem] if is_image(named) else [named.name]


def check_pairs(pairs: Pairs, strays: Sequence[Path]) -> None:
    """An image whose label file is misnamed would pass for background, and teach that its objects are none."""
    strays = [path for path in strays if _HOLDS_LABELS.search(path.read_bytes())]
    unlabelled = [image for image, labels in pairs if labels is None]
    if strays and unlabelled:
        raise InputError(
            f"No image has the name of {some(strays, 'label file')}, and {some(unlabelled, 'image')} would count as "
            "background. Give each label file its image's name, or remove those whose images are gone."
        )
    if strays:
        warn(f"Passed over {some(strays, 'label file')}, for which there is no image.")
    if len(pairs) / 2 < len(unlabelled) < len(pairs):
        warn(f"Most images count as background, since they have no label file: {some(unlabelled, 'image')}.")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(path.read_bytes().strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}. Save it again from the labelling tool.") from error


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


def upright_boxes(
    boxes: list[NamedBox], stated_hw: tuple[float, float], header: Header, labels: Path
) -> list[NamedBox]:
    xyxy = to_upright(np.array([box.xyxy for box in boxes]).reshape(-1, 4), stated_hw, header, labels)
    return [box._replace(xyxy=corners) for box, corners in zip(boxes, xyxy.tolist(), strict=True)]


def with_named_boxes(format_name: str, labelled: Sequence[tuple[Header, list[NamedBox]]]) -> Dataset:
    """For formats that have no list of classes. Of two spellings, the one in lower case comes first, and is kept."""
    spellings = {box.name for _, boxes in labelled for box in boxes}
    class_names = distinct_names(sorted(spellings, key=lambda name: (name.casefold(), name.swapcase())))
    samples = []
    for header, boxes in labelled:
        xyxy = np.array([box.xyxy for box in boxes]).reshape(-1, 4)
        class_id = ids_by_name([box.name for box in boxes], class_names)
        corners = [box.corners for box in boxes if box.corners is not None]
        is_difficult = [box.is_difficult for box in boxes]
        samples.append(
            make_sample(header, xyxy, class_id, is_difficult, corners=np.array(corners) if corners else None)
        )
    return Dataset(format_name, class_names, samples)


def make_sample(
    header: Header,
    xyxy: np.ndarray,
    class_id: Sequence[int] | np.ndarray,
    is_crowd: Sequence[bool] | None = None,
    ignored_xyxy: np.ndarray = NO_BOXES,
    corners: np.ndarray | None = None,
) -> Sample:
    """`xyxy` is put in order and clipped to the image. Boxes that are left with no area are dropped."""
    had_area = (xyxy[:, :2] != xyxy[:, 2:]).all(axis=1)
    xyxy, kept = _clipped(xyxy, header.size_hw)
    ignored_xyxy, has_area = _clipped(ignored_xyxy, header.size_hw)
    crowd = np.zeros(len(xyxy), bool) if is_crowd is None else np.array(is_crowd, bool)
    class_id = np.array(class_id, np.int32)
    return Sample(
        header.path,
        header.size_hw,
        xyxy,
        class_id,
        crowd,
        ignored_xyxy[has_area],
        boxes_outside=int((had_area & ~kept).sum()),
        is_turned=header.orientation in range(2, 9),
        xyxyxyxy=None if corners is None else in_order(corners).astype(np.float32),
    ).keeping(kept)


def _clipped(xyxy: np.ndarray, size_hw: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    corners = np.sort(xyxy.reshape(-1, 2, 2), axis=1).clip(0, size_hw[::-1]).astype(np.float32)
    return corners.reshape(-1, 4), np.diff(corners, axis=1).min(axis=(1, 2)) > 0


def xyxy_of_ltwh(ltwh: np.ndarray) -> np.ndarray:
    return np.hstack([ltwh[:, :2], ltwh[:, :2] + ltwh[:, 2:4]])
