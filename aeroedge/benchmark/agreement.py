"""Whether two detectors found the same boxes."""

import numpy as np

from aeroedge.core.detections import Detections


def count_matched(reference: Detections, found: Detections, min_iou: float) -> int:
    """How many reference boxes get a box of their class, each used once, that overlaps them by `min_iou` or more."""
    a, b = reference.xyxy[:, None].astype(np.float64), found.xyxy[None].astype(np.float64)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    iou = shared / np.maximum(areas - shared, 1e-9) * (reference.class_id[:, None] == found.class_id)
    matched = 0
    for row in iou:
        if row.max(initial=0) >= min_iou:
            iou[:, row.argmax()] = 0
            matched += 1
    return matched
