"""Which classes a run reports, and the confidence threshold of each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from aeroedge.core.contract import Head
from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.data.dataset import ids_by_name
from aeroedge.runtime.decode import check_fraction
from aeroedge.runtime.detector import default_confidence

Confidence = float | Mapping[str, float] | None  # None for the model's own
OTHER_CLASSES = "*"  # as a key of Confidence: every class that is not named


class Selection:
    def __init__(self, head: Head, classes: str | Sequence[str] | None, confidence: Confidence) -> None:
        self.thresholds = _thresholds(head, confidence)  # (classes,)
        self._is_wanted = _wanted_mask(head.class_names, classes)  # (classes,)
        self.lowest_threshold = float(self.thresholds[self._is_wanted].min())

    def of_wanted_classes(self, found: Detections) -> Detections:
        if self._is_wanted.all():
            return found
        return found[self._is_wanted[found.class_id]]

    def above_thresholds(self, found: Detections, max_detections: int) -> Detections:
        """The wanted boxes that pass their class's threshold. `found` may come from a lower one, best first."""
        is_confident = found.confidence > self.thresholds[found.class_id]
        kept = found[is_confident & self._is_wanted[found.class_id]]
        # If even the last box that fitted is below every threshold, so were all those that did not fit.
        lost_only_weak_boxes = len(found) == max_detections and found.confidence[-1] <= self.lowest_threshold
        if lost_only_weak_boxes:
            return replace(kept, truncated=False)
        return kept


def _thresholds(head: Head, confidence: Confidence) -> np.ndarray:
    by_name = {OTHER_CLASSES: default_confidence(head)}
    if isinstance(confidence, Mapping):
        by_name.update(confidence)
    elif confidence is not None:
        by_name[OTHER_CLASSES] = confidence
    for threshold in by_name.values():
        check_fraction("confidence", threshold)

    default = by_name.pop(OTHER_CLASSES)
    thresholds = np.full(len(head.class_names), default, float)
    thresholds[_class_ids(list(by_name), head.class_names)] = list(by_name.values())
    return thresholds


def _wanted_mask(class_names: Sequence[str], wanted: str | Sequence[str] | None) -> np.ndarray:
    if wanted is None:
        return np.ones(len(class_names), bool)
    if isinstance(wanted, str):
        wanted = [wanted]
    if not wanted:
        raise InputError("The list of classes is empty. Name one or more, or leave the option out.")
    mask = np.zeros(len(class_names), bool)
    mask[_class_ids(wanted, class_names)] = True
    return mask


def _class_ids(names: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    ids = ids_by_name(names, class_names)  # negative for a name that is not there
    if (ids < 0).any():
        unknown = names[int(ids.argmin())]
        raise InputError(f"The engine has no class {unknown!r}. It has: {', '.join(class_names)}.")
    return ids
