"""From the boxes in a label file to a Sample: image sizes, EXIF rotation, and clipping."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Exif

from aeroedge.core.errors import InputError
from aeroedge.core.oriented import in_order
from aeroedge.data.dataset import NO_BOXES, Dataset, Sample, distinct_names, ids_by_name
from aeroedge.video.sources.images import HEADER_ERRORS, open_header, read_image, unreadable_error

# EXIF's orientation tag, and its values by what they do to the stored pixels. Sides are swapped before mirroring.
_ORIENTATION_TAG = 0x0112
_UPRIGHT = 1
_NOT_UPRIGHT = range(2, 9)
_SWAPS_SIDES = (5, 6, 7, 8)
_SWAPS_AND_MIRRORS_X = (6, 7)
_SWAPS_AND_MIRRORS_Y = (7, 8)

_ASPECT_TOLERANCE = 0.02  # resizing rounds each side


class ImageHeader(NamedTuple):
    path: Path
    size_hw: tuple[int, int]  # after EXIF rotation
    orientation: int  # EXIF's


class NamedBox(NamedTuple):
    name: str
    xyxy: Sequence[float]
    is_difficult: bool = False
    corners: np.ndarray | None = None  # (4, 2), of an oriented box


class LabelledImage(NamedTuple):
    header: ImageHeader
    boxes: list[NamedBox]


def read_header(path: Path) -> ImageHeader:
    try:
        with open_header(path) as image:
            width, height = image.size
            exif = Exif()
            exif.load(image.info.get("exif", b""))  # getexif() would decode a whole PNG
            orientation = exif.get(_ORIENTATION_TAG, _UPRIGHT)
    except HEADER_ERRORS as error:
        pixels = read_image(path)  # OpenCV reads kinds of TIFF that Pillow does not
        if pixels is None:
            raise unreadable_error([path]) from error
        return ImageHeader(path, pixels.shape[:2], _UPRIGHT)
    size_hw = (width, height) if orientation in _SWAPS_SIDES else (height, width)
    return ImageHeader(path, size_hw, orientation)


def to_image_pixels(
    xyxy: np.ndarray, stated_hw: tuple[float, float], header: ImageHeader, label_file: Path
) -> np.ndarray:
    """From the pixels of the size that the label file states, which may be before EXIF rotation or a resize."""
    if min(stated_hw) <= 0:  # LabelImg writes zeros when it cannot tell
        return xyxy
    height, width = header.size_hw
    stated_h, stated_w = stated_hw
    fractions = xyxy / (stated_w, stated_h, stated_w, stated_h)
    fits_upright = math.isclose(stated_w / stated_h, width / height, rel_tol=_ASPECT_TOLERANCE)
    if not fits_upright:
        fits_sideways = math.isclose(stated_h / stated_w, width / height, rel_tol=_ASPECT_TOLERANCE)
        if not (fits_sideways and header.orientation in _SWAPS_SIDES):
            raise InputError(
                f"{label_file} labels {header.path.name} as {stated_w:g}x{stated_h:g}, and the image is "
                f"{width}x{height}. Restore the image that was labelled, or correct the label's size and boxes."
            )
        fractions = _rotate_as_exif(fractions, header.orientation)
    return fractions * (width, height, width, height)


def _rotate_as_exif(fractions: np.ndarray, orientation: int) -> np.ndarray:
    """Boxes (n, 4) as fractions of the image, under an orientation that swaps its sides."""
    transposed = fractions[:, [1, 0, 3, 2]]
    mirrors_x = orientation in _SWAPS_AND_MIRRORS_X
    mirrors_y = orientation in _SWAPS_AND_MIRRORS_Y
    return np.where([mirrors_x, mirrors_y, mirrors_x, mirrors_y], 1 - transposed, transposed)


def named_boxes_to_image_pixels(
    boxes: list[NamedBox], stated_hw: tuple[float, float], header: ImageHeader, label_file: Path
) -> list[NamedBox]:
    all_xyxy = to_image_pixels(_xyxy_of(boxes), stated_hw, header, label_file)
    return [box._replace(xyxy=xyxy) for box, xyxy in zip(boxes, all_xyxy.tolist(), strict=True)]


def dataset_of_named_boxes(format_name: str, images: Sequence[LabelledImage]) -> Dataset:
    """For formats that have no list of classes. Names are sorted; of two spellings, the one in lower case is kept."""
    spellings: set[str] = set()
    for image in images:
        spellings.update(box.name for box in image.boxes)
    class_names = distinct_names(sorted(spellings, key=lambda name: (name.casefold(), name.swapcase())))
    samples = []
    for header, boxes in images:
        corners = [box.corners for box in boxes if box.corners is not None]
        sample = make_sample(
            header,
            xyxy=_xyxy_of(boxes),
            class_id=ids_by_name([box.name for box in boxes], class_names),
            is_crowd=[box.is_difficult for box in boxes],
            corners=np.array(corners) if corners else None,
        )
        samples.append(sample)
    return Dataset(format_name, class_names, samples)


def _xyxy_of(boxes: list[NamedBox]) -> np.ndarray:
    return np.array([box.xyxy for box in boxes]).reshape(-1, 4)


def make_sample(
    header: ImageHeader,
    xyxy: np.ndarray,
    class_id: Sequence[int] | np.ndarray,
    is_crowd: Sequence[bool] | np.ndarray | None = None,
    ignored_xyxy: np.ndarray = NO_BOXES,
    corners: np.ndarray | None = None,
) -> Sample:
    """`xyxy` is put in order and clipped to the image. Boxes that are left with no area are dropped."""
    clipped = _ordered_and_clipped(xyxy, header.size_hw)
    is_kept = _has_area(clipped)
    had_area = (xyxy[:, :2] != xyxy[:, 2:]).all(axis=1)
    is_outside = had_area & ~is_kept
    ignored_xyxy = _ordered_and_clipped(ignored_xyxy, header.size_hw)
    sample = Sample(
        path=header.path,
        size_hw=header.size_hw,
        xyxy=clipped,
        class_id=np.array(class_id, np.int32),
        is_crowd=np.zeros(len(xyxy), bool) if is_crowd is None else np.array(is_crowd, bool),
        ignored_xyxy=ignored_xyxy[_has_area(ignored_xyxy)],
        boxes_outside=int(is_outside.sum()),
        has_exif_rotation=header.orientation in _NOT_UPRIGHT,
        xyxyxyxy=None if corners is None else in_order(corners).astype(np.float32),
    )
    return sample.select(is_kept)


def _ordered_and_clipped(xyxy: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    height, width = size_hw
    corners = np.sort(xyxy.reshape(-1, 2, 2), axis=1)
    return corners.clip(0, (width, height)).astype(np.float32).reshape(-1, 4)


def _has_area(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2:] > xyxy[:, :2]).all(axis=1)


def xyxy_of_ltwh(ltwh: np.ndarray) -> np.ndarray:
    top_left = ltwh[:, :2]
    return np.hstack([top_left, top_left + ltwh[:, 2:]])


def xyxy_around(points: np.ndarray) -> list[float]:
    """The box that encloses (n, 2) points."""
    return [*points.min(axis=0), *points.max(axis=0)]
