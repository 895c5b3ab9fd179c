"""Boxes that show an object which another box already shows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aeroedge.core import oriented
from aeroedge.core.boxes import areas, paired_intersections, pairs_along_x, survivors

_TWIN_IOU = 0.55
_PIECE_SHARE = 0.7  # of the smaller box, within the larger
_PEOPLE = re.compile(r"\b(person|people|pedestrian|human|rider|cyclist|swimmer|man|woman|child|worker)s?\b", re.I)


def people_among(class_names: Sequence[str]) -> np.ndarray:
    """A detector takes a van for a car, but a person and what they ride are two objects in one place."""
    return np.array([bool(_PEOPLE.search(name.replace("_", " "))) for name in class_names], bool)


class Overlaps(NamedTuple):
    """Pairs of boxes, both of people or both not, that overlap. The first of each is the earlier row."""

    first: np.ndarray
    second: np.ndarray
    iou: np.ndarray
    share_of_smaller: np.ndarray


def overlaps_of(xyxy: np.ndarray, is_person: np.ndarray, corners: np.ndarray | None) -> Overlaps:
    """Oriented boxes go by their `corners`: side by side on a slant, their upright boxes overlap widely."""
    one, other = pairs_along_x(xyxy[:, 0], xyxy[:, 2])
    near = (xyxy[one, 1] < xyxy[other, 3]) & (xyxy[other, 1] < xyxy[one, 3]) & (is_person[one] == is_person[other])
    first, second = np.minimum(one, other)[near], np.maximum(one, other)[near]
    if corners is None:
        a, b = xyxy[first], xyxy[second]
        shared, area_a, area_b = paired_intersections(a, b) + 1e-9, areas(a), areas(b)
    else:
        a, b = corners[first], corners[second]
        shared, area_a, area_b = oriented.paired_intersections(a, b) + 1e-9, oriented.areas(a), oriented.areas(b)
    return Overlaps(
        first, second, shared / (area_a + area_b - shared + 2e-9), shared / (np.minimum(area_a, area_b) + 1e-9)
    )


def singles(overlaps: Overlaps, count: int) -> np.ndarray:
    """A mask, for boxes in order of confidence: of two that are nearly the same, the less sure goes."""
    is_twin = overlaps.iou > _TWIN_IOU
    return survivors(count, overlaps.first[is_twin], overlaps.second[is_twin])


def pieces(overlaps: Overlaps, is_followed: np.ndarray) -> np.ndarray:
    """A mask of boxes in or around a followed or surer one, as a cab is in its truck. They start no track."""
    first, second = (side[overlaps.share_of_smaller > _PIECE_SHARE] for side in overlaps[:2])
    is_piece = np.zeros(len(is_followed), bool)
    is_piece[second] = True
    is_piece[first[is_followed[second]]] = True
    return is_piece
