"""Which classes a run reports, and how sure it must be of each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from aeroedge.core.contract import Head
from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.data.dataset import ids_by_name
from aeroedge.runtime.decode import check_share
from aeroedge.runtime.detector import default_confidence

Confidence = float | Mapping[str, float] | None  # None for the model's own
OTHERS = "*"  # as a key of Confidence: every class that is not named


class Selection:
    def __init__(self, head: Head, classes: str | Sequence[str] | None, confidence: Confidence) -> None:
        class_names, named = head.class_names, {OTHERS: default_confidence(head)}
        if confidence is not None:
            named |= dict(confidence) if isinstance(confidence, Mapping) else {OTHERS: confidence}
        for value in named.values():
            check_share("confidence", value)
        self.thresholds = np.full(len(class_names), named.pop(OTHERS), float)
        self.thresholds[_ids_of(list(named), class_names)] = list(named.values())
        wanted = class_names if classes is None else [classes] if isinstance(classes, str) else classes
        if not wanted:
            raise InputError("The list of classes is empty. Name one or more, or leave the option out.")
        self._is_wanted = np.isin(np.arange(len(class_names)), _ids_of(wanted, class_names)) | (classes is None)
        self.lowest = float(self.thresholds[self._is_wanted].min())

    def of_wanted_classes(self, found: Detections) -> Detections:
        return found if self._is_wanted.all() else found[self._is_wanted[found.class_id]]

    def sure_ones(self, found: Detections, max_detections: int) -> Detections:
        """Of boxes that were found at a lower threshold."""
        lost_only_weak_ones = len(found) == max_detections and found.confidence[-1] <= self.lowest
        sure = found[self._is_wanted[found.class_id] & (found.confidence > self.thresholds[found.class_id])]
        return replace(sure, truncated=False) if lost_only_weak_ones else sure


def _ids_of(names: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    ids = ids_by_name(names, class_names)
    if (ids < 0).any():
        raise InputError(f"The engine has no class {names[int(ids.argmin())]!r}. It has: {', '.join(class_names)}.")
    return ids
