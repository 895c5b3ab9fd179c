"""From matches to average precision, and to precision and recall at one threshold. All run from 0 to 1."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.progress import Progress, silent
from aeroedge.data.dataset import Dataset
from aeroedge.evaluation.matching import AREA_RANGES, FALSE, HIT, IOU_LIMITS, Matches, assign_greedily, ious_of, match
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

Detect = Callable[[np.ndarray], Detections]
# AP needs the unsure detections too. The limit leaves room for classes that a mapping drops before the best 500 count.
FOR_SCORING = DecodeOptions(confidence=0.001, iou=None, max_detections=1000)
MOST_SCORED_IN_TILES = 4096  # such an image is larger, and holds more
RECALLS = np.linspace(0, 1, 101)
_CONFIDENCES = np.arange(1, 100) / 100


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
        matches.append(match(sample, detect(sample.read())))
        progress(step, len(matches), len(dataset.samples))
    return matches


class Ranking:
    """All images' detections together, by class and most confident first."""

    def __init__(self, matches: Sequence[Matches], class_count: int) -> None:
        confidence = np.concatenate([one.found.confidence for one in matches])
        class_id = np.concatenate([one.found.class_id for one in matches])
        outcome = np.concatenate([one.outcome for one in matches], axis=2)
        order = np.argsort(-confidence, kind="stable")
        wanted = np.concatenate([one.wanted for one in matches], axis=1)
        label_ids = np.concatenate([one.sample.class_id for one in matches])
        counts = np.stack([np.bincount(label_ids[row], minlength=class_count) for row in wanted], axis=1)
        self.class_ids = np.flatnonzero(counts[:, 0])  # those that have labels
        self.objects = counts[self.class_ids]  # (classes, area ranges)
        members = [order[class_id[order] == one] for one in self.class_ids]
        self._by_class = [(confidence[rows], outcome[..., rows]) for rows in members]

    def precision_curves(self, area_ranges: int = len(AREA_RANGES)) -> np.ndarray:
        """(classes, area ranges, IoU limits, RECALLS): the best precision at each recall or above."""
        curves = np.zeros((len(self.objects), area_ranges, len(IOU_LIMITS), len(RECALLS)))
        for one, size, limit in np.ndindex(curves.shape[:3]):
            outcome = self._by_class[one][1][size, limit]
            ranks = np.flatnonzero(outcome[outcome >= FALSE] == HIT) + 1  # precision peaks only at hits
            hits = np.arange(1, len(ranks) + 1)
            envelope = np.append(np.maximum.accumulate((hits / ranks)[::-1])[::-1], 0)
            curves[one, size, limit] = envelope[np.searchsorted(hits / max(int(self.objects[one, size]), 1), RECALLS)]
        return curves

    def finds(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The confidences of one of `class_ids`, and their outcomes at IoU 0.5."""
        confidences, outcome = self._by_class[row]
        return confidences, outcome[0, 0]

    def precision_recall_f1(self, confidence: float) -> np.ndarray:
        """(classes, 3)."""
        rows = []
        for (confidences, outcome), objects in zip(self._by_class, self.objects[:, 0], strict=True):
            sure = outcome[0, 0, confidences >= confidence]
            hits, claims = int((sure == HIT).sum()), int((sure >= FALSE).sum())
            rows.append([hits / max(claims, 1), hits / objects, 2 * hits / (claims + objects)])
        return np.array(rows).reshape(-1, 3)


def score(matches: Sequence[Matches], class_names: Sequence[str], confidence: float = DEFAULT_CONFIDENCE) -> Scores:
    ranking = Ranking(matches, len(class_names))
    ap = ranking.precision_curves().mean(axis=3)  # (classes, area ranges, IoU limits)
    ap = np.stack([ap[..., 0], ap.mean(axis=2)], axis=2)  # the last axis is now AP50 and AP50-95
    at_threshold = ranking.precision_recall_f1(confidence)
    by_class = [
        ClassScores(class_names[int(class_id)], int(objects[0]), *class_ap[0].tolist(), *rates.tolist())
        for class_id, objects, class_ap, rates in zip(ranking.class_ids, ranking.objects, ap, at_threshold, strict=True)
    ]
    by_size = {}
    for name, objects, size_ap in zip(AREA_RANGES, ranking.objects.T, ap.swapaxes(0, 1), strict=True):
        means = size_ap[objects > 0].mean(axis=0).tolist() if objects.any() else [None, None]
        by_size[name] = SizeScores(int(objects.sum()), *means)
    map50, map50_95 = ap[:, 0].mean(axis=0).tolist()
    precision, recall, f1 = at_threshold.mean(axis=0).tolist()
    f1_curve = [float(ranking.precision_recall_f1(one)[:, 2].mean()) for one in _CONFIDENCES]
    return Scores(
        map50=map50,
        map50_95=map50_95,
        precision=precision,
        recall=recall,
        f1=f1,
        confidence=confidence,
        best_f1=max(f1_curve),
        best_f1_confidence=float(_CONFIDENCES[np.argmax(f1_curve)]),
        images=len(matches),
        objects=by_size.pop("all").objects,
        by_class=by_class,
        by_size=by_size,
    )


def confusion_matrix(matches: Sequence[Matches], class_count: int, confidence: float) -> np.ndarray:
    """Counts by (labelled class, detected class). The last row and column stand for nothing."""
    counts = np.zeros((class_count + 1, class_count + 1), int)
    for one in matches:
        labelled, detected = one.sample.class_id, one.found.class_id
        missed, false = one.errors(confidence)
        right = detected[(one.found.confidence >= confidence) & (one.outcome[0, 0] == HIT)]
        np.add.at(counts, (right, right), 1)
        overlap = ious_of(one.found[false], one.sample.keeping(missed))
        everyone = np.ones(len(missed), bool)
        mistaken = assign_greedily(overlap, everyone[None], ~everyone, IOU_LIMITS[:1])[0, 0]
        np.add.at(counts, (np.append(labelled[missed], class_count)[mistaken], detected[false]), 1)
        np.add.at(counts[:, -1], np.delete(labelled[missed], mistaken[mistaken >= 0]), 1)
    return counts
