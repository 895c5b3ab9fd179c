"""Whether two detectors found the same boxes."""

from aeroedge.core.boxes import ious
from aeroedge.core.detections import Detections


def count_matched(reference: Detections, found: Detections, min_iou: float) -> int:
    """How many reference boxes get a box of their class, each used once, that overlaps them by `min_iou` or more."""
    iou = ious(reference.xyxy, found.xyxy) * (reference.class_id[:, None] == found.class_id)
    matched = 0
    for row in iou:
        if row.max(initial=0) >= min_iou:
            iou[:, row.argmax()] = 0
            matched += 1
    return matched
