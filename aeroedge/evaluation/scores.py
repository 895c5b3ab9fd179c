"""From matches to average precision, and to precision and recall at one threshold. All run from 0 to 1."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.progress import Progress, silent
from aeroedge.data.dataset import Dataset
from aeroedge.evaluation.matching import (
    ALL_AREAS,
    AREA_RANGES,
    IOU_50,
    IOU_THRESHOLDS,
    NO_LABEL,
    NOT_COUNTED,
    TRUE_POSITIVE,
    Matches,
    ious_of,
    match,
    match_greedily,
)
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

Detect = Callable[[np.ndarray], Detections]

# AP needs the low scores too. The limit leaves room for classes that a mapping drops before the best 500 are taken.
FOR_SCORING = DecodeOptions(confidence=0.001, iou=None, max_detections=1000)
FOR_SCORING_IN_TILES = replace(FOR_SCORING, max_detections=4096)  # a large image holds more
RECALLS = np.linspace(0, 1, 101)  # where COCO samples a precision curve
_F1_CONFIDENCES = np.arange(1, 100) / 100  # where the best F1 is looked for


class ClassScores(msgspec.Struct, frozen=True):
    name: str
    objects: int
    ap50: float
    ap50_95: float
    precision: float
    recall: float
    f1: float


class SizeScores(msgspec.Struct, frozen=True):
    objects: int
    map50: float | None  # None where there is no object of this size
    map50_95: float | None


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """Means are over the classes that have labels. Precision, recall and F1 are at `confidence` and IoU 0.5."""

    map50: float
    map50_95: float
    precision: float
    recall: float
    f1: float
    confidence: float
    best_f1: float
    best_f1_confidence: float
    images: int
    objects: int
    by_class: list[ClassScores]
    by_size: dict[str, SizeScores]


def match_dataset(
    detect: Detect, dataset: Dataset, step: str = "Scoring", progress: Progress = silent
) -> list[Matches]:
    """`detect` takes a BGR image, and must use the dataset's class ids."""
    matches = []
    for sample in dataset.samples:
        found = detect(sample.read())
        matches.append(match(sample, found))
        progress(step, len(matches), len(dataset.samples))
    return matches


class RankedDetections(NamedTuple):
    """One class's detections in all images, most confident first."""

    confidence: np.ndarray  # (detections,)
    outcome: np.ndarray  # (area ranges, IoU thresholds, detections)


class Ranking:
    """All images' detections together. Its arrays and lists have a row for each class that has labels."""

    def __init__(self, matches: Sequence[Matches], class_count: int) -> None:
        label_class = np.concatenate([image.sample.class_id for image in matches])
        is_required = np.concatenate([image.is_required for image in matches], axis=1)
        counts_by_range = [np.bincount(label_class[mask], minlength=class_count) for mask in is_required]
        counts = np.stack(counts_by_range, axis=1)
        self.class_ids = np.flatnonzero(counts[:, ALL_AREAS])
        self.object_counts = counts[self.class_ids]  # (classes, area ranges)

        confidence = np.concatenate([image.found.confidence for image in matches])
        detected_class = np.concatenate([image.found.class_id for image in matches])
        outcome = np.concatenate([image.outcome for image in matches], axis=2)
        by_confidence = np.argsort(-confidence, kind="stable")
        self.detections: list[RankedDetections] = []
        for class_id in self.class_ids:
            of_class = by_confidence[detected_class[by_confidence] == class_id]
            self.detections.append(RankedDetections(confidence[of_class], outcome[..., of_class]))

    def precision_curves(self, area_ranges: int = len(AREA_RANGES)) -> np.ndarray:
        """(classes, area ranges, IoU thresholds, RECALLS), for the first `area_ranges` of AREA_RANGES."""
        curves = np.zeros((len(self.class_ids), area_ranges, len(IOU_THRESHOLDS), len(RECALLS)))
        for row, area_range, threshold in np.ndindex(curves.shape[:3]):
            outcome = self.detections[row].outcome[area_range, threshold]
            object_count = int(self.object_counts[row, area_range])
            curves[row, area_range, threshold] = _interpolated_precision(outcome, object_count)
        return curves

    def precision_recall_f1(self, confidence: float) -> np.ndarray:
        """(classes, 3), at IoU 0.5."""
        rows = []
        for detections, object_count in zip(self.detections, self.object_counts[:, ALL_AREAS], strict=True):
            outcome = detections.outcome[ALL_AREAS, IOU_50, detections.confidence >= confidence]
            true_positives = int((outcome == TRUE_POSITIVE).sum())
            counted = int((outcome != NOT_COUNTED).sum())
            precision = true_positives / max(counted, 1)
            recall = true_positives / object_count
            f1 = 2 * true_positives / (counted + object_count)
            rows.append([precision, recall, f1])
        return np.array(rows).reshape(-1, 3)


def _interpolated_precision(ranked_outcomes: np.ndarray, object_count: int) -> np.ndarray:
    """For each of RECALLS, the best precision at that recall or above; zero where it is never reached."""
    counted = ranked_outcomes[ranked_outcomes != NOT_COUNTED]
    # Precision peaks only at true positives, so the curve is computed at those alone.
    ranks = np.flatnonzero(counted == TRUE_POSITIVE) + 1
    true_positives = np.arange(1, len(ranks) + 1)
    precision = true_positives / ranks
    recall = true_positives / max(object_count, 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(recall, RECALLS)]


def score(matches: Sequence[Matches], class_names: Sequence[str], confidence: float = DEFAULT_CONFIDENCE) -> Scores:
    ranking = Ranking(matches, len(class_names))
    ap_by_iou = ranking.precision_curves().mean(axis=3)  # (classes, area ranges, IoU thresholds)
    ap = np.stack([ap_by_iou[..., IOU_50], ap_by_iou.mean(axis=2)], axis=2)  # the last axis is AP50 and AP50-95
    map50, map50_95 = ap[:, ALL_AREAS].mean(axis=0).tolist()
    rates = ranking.precision_recall_f1(confidence)
    precision, recall, f1 = rates.mean(axis=0).tolist()
    f1_curve = [_mean_f1(ranking, threshold) for threshold in _F1_CONFIDENCES]
    return Scores(
        map50=map50,
        map50_95=map50_95,
        precision=precision,
        recall=recall,
        f1=f1,
        confidence=confidence,
        best_f1=max(f1_curve),
        best_f1_confidence=float(_F1_CONFIDENCES[np.argmax(f1_curve)]),
        images=len(matches),
        objects=int(ranking.object_counts[:, ALL_AREAS].sum()),
        by_class=_scores_by_class(ranking, class_names, ap, rates),
        by_size=_scores_by_size(ranking, ap),
    )


def _mean_f1(ranking: Ranking, confidence: float) -> float:
    _, _, f1 = ranking.precision_recall_f1(confidence).T
    return float(f1.mean())


def _scores_by_class(
    ranking: Ranking, class_names: Sequence[str], ap: np.ndarray, rates: np.ndarray
) -> list[ClassScores]:
    by_class = []
    for row, class_id in enumerate(ranking.class_ids.tolist()):
        ap50, ap50_95 = ap[row, ALL_AREAS].tolist()
        precision, recall, f1 = rates[row].tolist()
        class_scores = ClassScores(
            name=class_names[class_id],
            objects=int(ranking.object_counts[row, ALL_AREAS]),
            ap50=ap50,
            ap50_95=ap50_95,
            precision=precision,
            recall=recall,
            f1=f1,
        )
        by_class.append(class_scores)
    return by_class


def _scores_by_size(ranking: Ranking, ap: np.ndarray) -> dict[str, SizeScores]:
    by_size = {}
    for area_range, name in enumerate(AREA_RANGES):
        if area_range == ALL_AREAS:
            continue
        counts = ranking.object_counts[:, area_range]
        if counts.any():
            map50, map50_95 = ap[counts > 0, area_range].mean(axis=0).tolist()
            by_size[name] = SizeScores(int(counts.sum()), map50, map50_95)
        else:
            by_size[name] = SizeScores(objects=0, map50=None, map50_95=None)
    return by_size


def confusion_matrix(matches: Sequence[Matches], class_count: int, confidence: float) -> np.ndarray:
    """Counts by (labelled class, detected class), at IoU 0.5. The last row and column are the background's."""
    background = class_count
    counts = np.zeros((class_count + 1, class_count + 1), int)
    for image in matches:
        correct_class = image.found.class_id[image.true_positives(confidence)]
        np.add.at(counts, (correct_class, correct_class), 1)

        errors = image.errors(confidence)
        missed = image.sample.select(errors.missed)
        false_positives = image.found[errors.false_positives]
        # A false positive on a missed label is that object under the wrong class.
        taken = _match_across_classes(ious_of(false_positives, missed))
        has_label = taken != NO_LABEL
        labelled_class = np.full(len(taken), background)
        labelled_class[has_label] = missed.class_id[taken[has_label]]
        np.add.at(counts, (labelled_class, false_positives.class_id), 1)

        undetected_class = np.delete(missed.class_id, taken[has_label])
        np.add.at(counts[:, background], undetected_class, 1)
    return counts


def _match_across_classes(overlap: np.ndarray) -> np.ndarray:
    """From (detections, labels) IoUs, the label that each detection takes at IoU 0.5, or NO_LABEL."""
    label_count = overlap.shape[1]
    taken = match_greedily(
        overlap,
        is_required=np.ones((1, label_count), bool),
        is_reusable=np.zeros(label_count, bool),
        thresholds=IOU_THRESHOLDS[[IOU_50]],
    )
    return taken[0, 0]
