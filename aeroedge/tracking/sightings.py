"""One frame's boxes, made ready to be paired with tracks."""

from collections.abc import Sequence

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.runtime.decode import check_share
from aeroedge.tracking.doubles import overlaps_of, pieces, singles
from aeroedge.tracking.tracks import Tracks

# A box's strength is its confidence over its class's threshold.
WEAKEST_SHARE, _MOST_STRENGTH = 0.4, 3


def checked_thresholds(confidence: float | Sequence[float]) -> np.ndarray:
    """One for all classes, or one for each."""
    for threshold in np.ravel(confidence).tolist():
        check_share("confidence", threshold)
    return np.maximum(np.ravel(confidence), 1e-3)


class Sightings:
    """`seen` has one row for each object: weaker boxes, and the less sure of two on one object, are left out."""

    def __init__(
        self, found: Detections, thresholds: np.ndarray, is_person: np.ndarray, time_s: float, size_wh: np.ndarray
    ) -> None:
        strength = np.minimum(found.confidence / thresholds.take(found.class_id, mode="clip"), _MOST_STRENGTH)
        candidates = np.argsort(-found.confidence, kind="stable")
        candidates = candidates[strength[candidates] > WEAKEST_SHARE]
        self._count = len(candidates)
        corners = None if found.xyxyxyxy is None else found.xyxyxyxy[candidates]
        self._overlaps = overlaps_of(found.xyxy[candidates], is_person[found.class_id[candidates]], corners)
        self._single = singles(self._overlaps, self._count).nonzero()[0]
        self.rows = candidates[self._single]  # where `found` has each of `seen`
        self.seen = Tracks.of(found[self.rows], strength[self.rows], len(is_person), time_s, size_wh)

    def unclaimed(self, followed: np.ndarray) -> np.ndarray:
        """A mask of those that may start a track, given the rows of `seen` that tracks have taken."""
        is_followed = np.zeros(self._count, bool)
        is_followed[self._single[followed]] = True
        return ~(is_followed | pieces(self._overlaps, is_followed))[self._single]
