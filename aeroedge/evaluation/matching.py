"""Which of an image's detections are right, by COCO's rules, with VisDrone's ignored regions and its limit."""

from dataclasses import dataclass
from math import prod

import numpy as np

from aeroedge.core import oriented
from aeroedge.core.boxes import areas, intersections, ious, share_inside
from aeroedge.core.detections import Detections
from aeroedge.data.dataset import Sample
from aeroedge.data.formats.visdrone import IGNORED_SHARE

MAX_DETECTIONS = 500  # an image, across classes; and as many again for each further 1920x1080 pixels
IOU_LIMITS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
HIT, FALSE, UNCOUNTED = 1, 0, -1


@dataclass(frozen=True, eq=False)
class Matches:
    sample: Sample
    found: Detections  # those that are scored, most confident first
    label: np.ndarray  # (detections,): the label that each takes at IoU 0.5, or -1
    outcome: np.ndarray  # (area ranges, IoU limits, detections): HIT, FALSE or UNCOUNTED
    wanted: np.ndarray  # (area ranges, labels) bool: those that should be found

    def errors(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Positions of the missed labels and of the false detections, at IoU 0.5."""
        sure = self.found.confidence >= confidence
        missed = np.setdiff1d(np.flatnonzero(self.wanted[0]), self.label[sure])
        return missed, np.flatnonzero(sure & (self.outcome[0, 0] == FALSE))


def ious_of(one: Detections | Sample, other: Detections | Sample) -> np.ndarray:
    """Of their oriented boxes if both have such, and otherwise of the upright ones."""
    if one.xyxyxyxy is None or other.xyxyxyxy is None:
        return ious(one.xyxy, other.xyxy)
    return oriented.ious(one.xyxyxyxy, other.xyxyxyxy)


def match(sample: Sample, found: Detections) -> Matches:
    limit = MAX_DETECTIONS * max(1, prod(sample.size_hw) // (1920 * 1080))
    found = found[np.argsort(-found.confidence, kind="stable")[:limit]]
    found = found[share_inside(found.xyxy, sample.ignored_xyxy) < IGNORED_SHARE]
    overlap = ious_of(found, sample)
    if found.xyxyxyxy is None or sample.xyxyxyxy is None:  # DOTA's difficult objects are single ones, and go by IoU
        crowds = sample.xyxy[sample.is_crowd]
        overlap[:, sample.is_crowd] = intersections(found.xyxy, crowds) / np.maximum(areas(found.xyxy), 1e-9)[:, None]
    overlap *= found.class_id[:, None] == sample.class_id
    wanted = _in_ranges(sample.xyxy) & ~sample.is_crowd
    taken = assign_greedily(overlap, wanted, sample.is_crowd, IOU_LIMITS)
    # A last column stands for "no label", which is where -1 points.
    outcome_of_label = np.pad(np.where(wanted, HIT, UNCOUNTED), ((0, 0), (0, 1)), constant_values=FALSE)
    outcome = outcome_of_label[np.arange(len(wanted))[:, None, None], taken].astype(np.int8)
    outcome[(taken < 0) & ~_in_ranges(found.xyxy)[:, None]] = UNCOUNTED
    return Matches(sample, found, taken[0, 0].copy(), outcome, wanted)


def assign_greedily(overlap: np.ndarray, wanted: np.ndarray, reusable: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """(ranges, limits, detections): each detection in turn takes the free label that it overlaps most, or -1.

    `overlap` is (detections, labels) and `wanted` (ranges, labels). A wanted label is preferred to any other.
    """
    taken = np.full((len(wanted), len(limits), len(overlap)), -1)
    free = np.ones((len(wanted), len(limits), overlap.shape[1]), bool)
    close = overlap >= limits.min()
    for detection in np.flatnonzero(close.any(axis=1)):
        labels = np.flatnonzero(close[detection])[::-1]  # COCO gives a tie to the later label
        values = overlap[detection, labels]
        merit = (values + 2 * wanted[:, None, labels]) * (free[..., labels] & (values >= limits[:, None]))
        taken[..., detection] = best = np.where(merit.any(axis=2), labels[merit.argmax(axis=2)], -1)
        free[..., labels] &= (best[..., None] != labels) | reusable[labels]
    return taken


def _in_ranges(xyxy: np.ndarray) -> np.ndarray:
    area = areas(xyxy)
    return np.stack([(low <= area) & (area <= high) for low, high in AREA_RANGES.values()])
