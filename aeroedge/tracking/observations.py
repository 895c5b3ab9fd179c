"""One frame's detections, filtered and made ready for association with tracks.

A box's relative score is its confidence divided by its class's threshold. Boxes under 1 are low-score boxes, as in
ByteTrack: they keep a track going, but no object is reported on them alone.
"""

from collections.abc import Sequence

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.runtime.decode import check_fraction
from aeroedge.tracking.duplicates import find_fragments, find_overlaps, suppress_duplicates
from aeroedge.tracking.tracks import Tracks

MIN_RELATIVE_SCORE = 0.4  # the relative score at or under which a box is ignored
_MAX_RELATIVE_SCORE = 3  # a cap, so that no single box can confirm a track at the usual frame rate
_MIN_THRESHOLD = 1e-3  # confidences are divided by it


def checked_thresholds(confidence: float | Sequence[float]) -> np.ndarray:
    """The confidence thresholds as an array: one for all classes, or one for each."""
    thresholds = np.ravel(confidence)
    for threshold in thresholds.tolist():
        check_fraction("confidence", threshold)
    return np.maximum(thresholds, _MIN_THRESHOLD)


class Observations:
    """The detections that are worth tracking, most confident first, with duplicates removed.

    `observed` holds them as tracks of one frame, and `rows` says where each is in `found`.
    `thresholds` and `is_person` are indexed by class.
    """

    def __init__(
        self, found: Detections, thresholds: np.ndarray, is_person: np.ndarray, time_s: float, frame_wh: np.ndarray
    ) -> None:
        box_thresholds = thresholds.take(found.class_id, mode="clip")  # one threshold then serves every class
        relative_score = np.minimum(found.confidence / box_thresholds, _MAX_RELATIVE_SCORE)
        by_confidence = np.argsort(-found.confidence, kind="stable")
        candidates = by_confidence[relative_score[by_confidence] > MIN_RELATIVE_SCORE]
        corners = None if found.xyxyxyxy is None else found.xyxyxyxy[candidates]

        self._candidate_count = len(candidates)
        self._overlaps = find_overlaps(found.xyxy[candidates], is_person[found.class_id[candidates]], corners)
        self._kept = suppress_duplicates(self._overlaps, self._candidate_count).nonzero()[0]  # among the candidates
        self.rows = candidates[self._kept]
        self.observed = Tracks.from_detections(
            found[self.rows], relative_score[self.rows], class_count=len(is_person), time_s=time_s, frame_wh=frame_wh
        )

    def may_start_track(self, matched_rows: np.ndarray) -> np.ndarray:
        """A mask over `observed`, of those that are neither matched to a track nor a fragment of another box."""
        is_matched = np.zeros(self._candidate_count, bool)
        is_matched[self._kept[matched_rows]] = True
        is_explained = is_matched | find_fragments(self._overlaps, is_matched)
        return ~is_explained[self._kept]
