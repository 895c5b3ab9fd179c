"""Duplicates and fragments: boxes on an object that another box already covers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aeroedge.core import oriented
from aeroedge.core.boxes import areas, paired_intersections, pairs_along_x, survivors

_DUPLICATE_IOU = 0.55  # above this, two boxes are one object, even if their classes differ
_FRAGMENT_SHARE = 0.7  # of the smaller box's area. With more of it inside the larger box, the two are one object.
_EPSILON_PX2 = 1e-9  # keeps a box with no area from dividing by zero
_PEOPLE = re.compile(
    r"\b(person|people|pedestrian|human|rider|cyclist|swimmer|man|woman|child|worker)s?\b", re.IGNORECASE
)


def people_among(class_names: Sequence[str]) -> np.ndarray:
    """A mask of the classes that are people.

    Other classes may be merged, since a detector confuses vans with cars. But a person and what they ride are two
    objects in one place.
    """
    return np.array([bool(_PEOPLE.search(name.replace("_", " "))) for name in class_names], bool)


class Overlaps(NamedTuple):
    """Pairs of overlapping boxes, of which both are people or neither is. `first` is the lower row of each pair."""

    first: np.ndarray
    second: np.ndarray
    iou: np.ndarray
    share_of_smaller: np.ndarray  # the intersection over the smaller box's area


def find_overlaps(xyxy: np.ndarray, is_person: np.ndarray, corners: np.ndarray | None) -> Overlaps:
    """Oriented boxes are measured by their `corners`: side by side on a slant, their upright boxes overlap widely."""
    row_a, row_b = pairs_along_x(xyxy[:, 0], xyxy[:, 2])
    overlaps_in_y = (xyxy[row_a, 1] < xyxy[row_b, 3]) & (xyxy[row_b, 1] < xyxy[row_a, 3])
    is_candidate = overlaps_in_y & (is_person[row_a] == is_person[row_b])
    first = np.minimum(row_a, row_b)[is_candidate]
    second = np.maximum(row_a, row_b)[is_candidate]

    if corners is None:
        first_boxes = xyxy[first]
        second_boxes = xyxy[second]
        intersection = paired_intersections(first_boxes, second_boxes) + _EPSILON_PX2
        first_area = areas(first_boxes)
        second_area = areas(second_boxes)
    else:
        first_boxes = corners[first]
        second_boxes = corners[second]
        intersection = oriented.paired_intersections(first_boxes, second_boxes) + _EPSILON_PX2
        first_area = oriented.areas(first_boxes)
        second_area = oriented.areas(second_boxes)

    union = first_area + second_area - intersection + 2 * _EPSILON_PX2
    smaller_area = np.minimum(first_area, second_area) + _EPSILON_PX2
    return Overlaps(first, second, iou=intersection / union, share_of_smaller=intersection / smaller_area)


def suppress_duplicates(overlaps: Overlaps, box_count: int) -> np.ndarray:
    """NMS across classes, as a mask of the boxes that stay. The boxes must be in order of falling confidence."""
    is_duplicate = overlaps.iou > _DUPLICATE_IOU
    return survivors(box_count, overlaps.first[is_duplicate], overlaps.second[is_duplicate])


def find_fragments(overlaps: Overlaps, is_matched: np.ndarray) -> np.ndarray:
    """A mask of the boxes that lie in or around a more confident box, or one that is matched to a track.

    The cab of a truck is an example. The boxes must be in order of falling confidence.
    """
    is_nested = overlaps.share_of_smaller > _FRAGMENT_SHARE
    more_confident = overlaps.first[is_nested]
    less_confident = overlaps.second[is_nested]
    is_fragment = np.zeros(len(is_matched), bool)
    is_fragment[less_confident] = True
    is_fragment[more_confident[is_matched[less_confident]]] = True
    return is_fragment
