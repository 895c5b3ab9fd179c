"""What a detector found in one frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, most confident first. They are the caller's to keep: later frames do not overwrite them."""

    xyxy: np.ndarray  # (n, 4) float32, in the frame's own pixels
    confidence: np.ndarray  # (n,) float32
    class_id: np.ndarray  # (n,) int32
    truncated: bool = False  # the frame held more than `max_detections`, or than a sparse head has room for

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: Any) -> "Detections":
        """Select by mask, slice, position or list of positions."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        return Detections(self.xyxy[rows], self.confidence[rows], self.class_id[rows], self.truncated)
