"""Which of an image's detections are right, by COCO's rules, with VisDrone's ignored regions and its limit."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from aeroedge.core import oriented
from aeroedge.core.boxes import areas, intersections, ious, share_inside
from aeroedge.core.detections import Detections
from aeroedge.data.dataset import Sample
from aeroedge.data.formats.visdrone import IGNORED_SHARE

MAX_DETECTIONS = 500  # for an image, across classes; a larger image has this many for each whole 1920x1080 pixels
_FULL_HD_PIXELS = 1920 * 1080

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IOU_50 = 0  # the position of 0.5 among them
AREA_RANGES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
ALL_AREAS = 0  # the position of "all" among them

# The outcomes of a detection.
TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
NOT_COUNTED = -1

NO_LABEL = -1
_REQUIRED_BONUS = 2  # more than any overlap, so that a required label is preferred to any other


class Errors(NamedTuple):
    missed: np.ndarray  # positions among the labels
    false_positives: np.ndarray  # positions among the detections


@dataclass(frozen=True, eq=False)
class Matches:
    sample: Sample
    found: Detections  # those that are scored, most confident first
    label: np.ndarray  # (detections,): the label that each takes at IoU 0.5, or NO_LABEL
    outcome: np.ndarray  # (area ranges, IoU thresholds, detections): TRUE_POSITIVE, FALSE_POSITIVE or NOT_COUNTED
    is_required: np.ndarray  # (area ranges, labels) bool: the labels that count as missed if they are not found

    def errors(self, confidence: float) -> Errors:
        """At IoU 0.5."""
        required = np.flatnonzero(self.is_required[ALL_AREAS])
        taken = self.label[self.found.confidence >= confidence]
        return Errors(np.setdiff1d(required, taken), self._with_outcome(FALSE_POSITIVE, confidence))

    def true_positives(self, confidence: float) -> np.ndarray:
        """Positions among the detections, at IoU 0.5."""
        return self._with_outcome(TRUE_POSITIVE, confidence)

    def _with_outcome(self, outcome: int, confidence: float) -> np.ndarray:
        is_confident = self.found.confidence >= confidence
        return np.flatnonzero(is_confident & (self.outcome[ALL_AREAS, IOU_50] == outcome))


def ious_of(first: Detections | Sample, second: Detections | Sample) -> np.ndarray:
    """(first, second). Of their oriented boxes if both have such, and otherwise of the upright ones."""
    if first.xyxyxyxy is None or second.xyxyxyxy is None:
        return ious(first.xyxy, second.xyxy)
    return oriented.ious(first.xyxyxyxy, second.xyxyxyxy)


def match(sample: Sample, found: Detections) -> Matches:
    found = _scored_detections(sample, found)
    is_required = _in_area_ranges(sample.xyxy) & ~sample.is_crowd
    taken = match_greedily(
        _overlaps(sample, found), is_required, is_reusable=sample.is_crowd, thresholds=IOU_THRESHOLDS
    )
    return Matches(
        sample=sample,
        found=found,
        label=taken[ALL_AREAS, IOU_50].copy(),
        outcome=_outcomes(found, taken, is_required),
        is_required=is_required,
    )


def _scored_detections(sample: Sample, found: Detections) -> Detections:
    """The most confident, in that order, without those in ignored regions."""
    limit = MAX_DETECTIONS * max(1, prod(sample.size_hw) // _FULL_HD_PIXELS)
    by_confidence = np.argsort(-found.confidence, kind="stable")
    found = found[by_confidence[:limit]]
    return found[share_inside(found.xyxy, sample.ignored_xyxy) < IGNORED_SHARE]


def _overlaps(sample: Sample, found: Detections) -> np.ndarray:
    """(detections, labels): the IoU; with a crowd, the share of the detection inside it; across classes, zero."""
    overlap = ious_of(found, sample)
    are_oriented = found.xyxyxyxy is not None and sample.xyxyxyxy is not None
    if not are_oriented:  # DOTA's difficult objects are single ones, and go by IoU
        inside_crowds = intersections(found.xyxy, sample.xyxy[sample.is_crowd])
        overlap[:, sample.is_crowd] = inside_crowds / np.maximum(areas(found.xyxy), 1e-9)[:, None]
    overlap[found.class_id[:, None] != sample.class_id] = 0
    return overlap


def _outcomes(found: Detections, taken: np.ndarray, is_required: np.ndarray) -> np.ndarray:
    """(area ranges, IoU thresholds, detections), from the labels taken, which have the same shape."""
    outcome = np.full(taken.shape, NOT_COUNTED, np.int8)
    has_label = taken != NO_LABEL
    is_in_range = _in_area_ranges(found.xyxy)[:, None]
    outcome[~has_label & is_in_range] = FALSE_POSITIVE
    area_range, _, _ = np.nonzero(has_label)
    took_required = is_required[area_range, taken[has_label]]
    outcome[has_label] = np.where(took_required, TRUE_POSITIVE, NOT_COUNTED)
    return outcome


def match_greedily(
    overlap: np.ndarray, is_required: np.ndarray, is_reusable: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """(ranges, thresholds, detections): each detection in turn takes the free label that it overlaps most, or NO_LABEL.

    `overlap` is (detections, labels), `is_required` (ranges, labels) and `is_reusable` (labels,). A required label is
    preferred to any other. A reusable one stays free when it is taken.
    """
    detection_count, label_count = overlap.shape
    taken = np.full((len(is_required), len(thresholds), detection_count), NO_LABEL)
    is_free = np.ones((len(is_required), len(thresholds), label_count), bool)
    is_candidate = overlap >= thresholds.min()
    for detection in np.flatnonzero(is_candidate.any(axis=1)):
        labels = np.flatnonzero(is_candidate[detection])[::-1]  # COCO gives a tie to the later label
        overlaps = overlap[detection, labels]
        # These two broadcast to (ranges, thresholds, candidate labels).
        is_eligible = is_free[..., labels] & (overlaps >= thresholds[:, None])
        priority = overlaps + _REQUIRED_BONUS * is_required[:, None, labels]
        best = np.where(is_eligible, priority, 0).argmax(axis=2)
        chosen = np.where(is_eligible.any(axis=2), labels[best], NO_LABEL)
        taken[..., detection] = chosen
        is_free[..., labels] &= (chosen[..., None] != labels) | is_reusable[labels]
    return taken


def _in_area_ranges(xyxy: np.ndarray) -> np.ndarray:
    """(area ranges, boxes) bool."""
    area = areas(xyxy)
    return np.stack([(low <= area) & (area <= high) for low, high in AREA_RANGES.values()])
