"""What a detector found in one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, most confident first. They are the caller's to keep: later frames do not overwrite them."""

    xyxy: np.ndarray  # (n, 4) float32, in the frame's own pixels
    confidence: np.ndarray  # (n,) float32
    class_id: np.ndarray  # (n,) int32
    truncated: bool = False  # the frame held more than `max_detections`, or than a sparse head has room for
    tracker_id: np.ndarray | None = None  # (n,) int64, from a Tracker
    latitude: np.ndarray | None = None  # (n,) float64 degrees, from a Locator; NaN where there is no position
    longitude: np.ndarray | None = None
    carried: np.ndarray | None = None  # (n,) bool: it was not detected in this frame, and its box is a prediction
    # (n, 4, 2) float32, from an oriented model: corners, which may lie outside the frame. `xyxy` then encloses them.
    xyxyxyxy: np.ndarray | None = None
    error_m: np.ndarray | None = None  # (n,) float64: each position is within this of the truth, 19 times in 20

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: Any) -> "Detections":
        """Select by mask, slice, position or list of positions."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        columns = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **columns)


def concatenated(parts: Sequence[Detections]) -> Detections:
    """The boxes, scores and classes of one part after another's."""
    corners = [part.xyxyxyxy for part in parts if part.xyxyxyxy is not None]
    return Detections(
        xyxy=np.concatenate([part.xyxy for part in parts]),
        confidence=np.concatenate([part.confidence for part in parts]),
        class_id=np.concatenate([part.class_id for part in parts]),
        truncated=any(part.truncated for part in parts),
        xyxyxyxy=np.concatenate(corners) if corners else None,
    )
