"""Network outputs to detections on the CPU. This is the CPU path, and the reference for the kernels.

Both do the same float32 operations in the same order, so their results are equal bit for bit. Only where they decode
DFL or an angle do boxes differ, in the last bits, as each has an exponential and a sine of its own.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

import numpy as np

from aeroedge.core.boxes import pairs_along_x, survivors
from aeroedge.core.contract import Contract, Head, boxes_xyxy, read_cells, scores_of, turned_corners
from aeroedge.core.detections import Detections
from aeroedge.core.errors import EngineError, InputError
from aeroedge.core.letterbox import Letterbox
from aeroedge.core.oriented import bounds_of, paired_probious

DEFAULT_IOU = 0.7
MAX_DETECTIONS_LIMIT = 16384
_CANDIDATES_PER_DETECTION = 8  # a head that needs NMS fires 4 to 5 cells for each object
_NMS_CHUNK = 512  # bounds the pairs held at once, however crowded the frame


def check_share(name: str, value: float) -> None:
    if not (isinstance(value, Real) and 0 <= value <= 1):
        raise InputError(f"{name} is {value!r}. It must be a number from 0 to 1, such as 0.25.")


@dataclass(frozen=True)
class DecodeOptions:
    confidence: float
    iou: float | None  # None for the head's own
    max_detections: int

    def __post_init__(self) -> None:
        check_share("confidence", self.confidence)
        if self.iou is not None:
            check_share("iou", self.iou)
        count = self.max_detections
        if not (isinstance(count, Real) and 1 <= count <= MAX_DETECTIONS_LIMIT and count == int(count)):
            raise InputError(
                f"max_detections is {count!r}. It must be a whole number from 1 to {MAX_DETECTIONS_LIMIT}."
            )
        object.__setattr__(self, "max_detections", int(count))  # as from 1e3

    @property
    def min_logit(self) -> np.float32:
        """Thresholding logits spares a sigmoid at every cell."""
        if self.confidence in (0, 1):
            return np.float32(math.inf if self.confidence else -math.inf)
        return np.float32(math.log(self.confidence / (1 - self.confidence)))

    def iou_for(self, head: Head) -> float:
        return next(iou for iou in (self.iou, head.iou, DEFAULT_IOU) if iou is not None)

    def max_candidates(self, head: Head) -> int:
        return self.max_detections * (_CANDIDATES_PER_DETECTION if head.needs_nms else 1)


class Decoder:
    def __init__(self, contract: Contract, options: DecodeOptions) -> None:
        self._head = contract.head
        self._cells = contract.cells()
        self._options = options
        self._min_logit = options.min_logit
        self._iou = np.float32(options.iou_for(contract.head))

    def __call__(self, logits: np.ndarray, distances: np.ndarray, box: Letterbox) -> Detections:
        """The outputs for one image."""
        overflowed = self.overflows(logits)
        if self._head.is_sparse:
            logits = logits[:, :-1]
        cell, class_id, logit = self._candidates(logits.astype(np.float32, copy=False))
        limit = self._options.max_candidates(self._head)
        truncated = overflowed or len(cell) > limit
        order = np.lexsort((class_id, cell, -logit))[:limit]  # by logit, then cell, then class
        cell, class_id, logit = cell[order], class_id[order], logit[order]
        distances, cells = read_cells(distances, cell, self._head, self._cells)
        corners = turned_corners(distances, cells, self._head.angle) if self._head.angle else None
        xyxy = boxes_xyxy(distances, cells) if corners is None else bounds_of(corners).T
        if not np.isfinite(xyxy).all():
            raise not_finite_error()
        if self._head.needs_nms:
            kept = self._suppress(xyxy, corners, class_id)
            truncated |= len(kept) > self._options.max_detections
            kept = kept[: self._options.max_detections]
            xyxy, logit, class_id = xyxy.take(kept, axis=1), logit[kept], class_id[kept]
            corners = None if corners is None else corners[kept]
        corners = None if corners is None else _corners_to_frame(corners, box)
        return to_detections(_to_frame(xyxy, box).T, logit, class_id, truncated, corners)

    def _suppress(self, xyxy: np.ndarray, corners: np.ndarray | None, class_id: np.ndarray) -> np.ndarray:
        group = np.zeros_like(class_id) if self._head.class_blind else class_id
        if corners is None:
            return nms(xyxy, group, self._iou, self._options.max_detections + 1)
        return oriented_nms(xyxy, corners, group, self._iou)

    def overflows(self, logits: np.ndarray) -> bool:
        """Whether a sparse head left out a cell that passes the threshold. NaN counts as passing."""
        return self._head.is_sparse and not np.float32(logits[0, -1]) <= self._min_logit

    def _candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A head that needs NMS offers each cell's best class; an NMS-free head, every class over the threshold."""
        best = logits.max(axis=0)
        if not best.max() < np.inf:
            raise not_finite_error()
        cell = (best > self._min_logit).nonzero()[0]
        passed = logits.take(cell, axis=1)
        if self._head.needs_nms:
            return cell, passed.argmax(axis=0), best[cell]
        class_id, position = (passed > self._min_logit).nonzero()
        return cell[position], class_id, passed[class_id, position]


def _to_frame(xyxy: np.ndarray, box: Letterbox) -> np.ndarray:
    pad, scale, limit = _mapping(box)
    return np.minimum(np.maximum((xyxy - pad) * scale, 0), limit)


def _corners_to_frame(corners: np.ndarray, box: Letterbox) -> np.ndarray:
    pad, scale, _ = _mapping(box)
    return (corners - pad[:2, 0]) * scale[:2, 0]


@lru_cache(maxsize=64)
def _mapping(box: Letterbox) -> tuple[np.ndarray, ...]:
    return tuple(np.array([xy * 2], np.float32).T for xy in ((box.left, box.top), box.to_frame_xy, box.frame_hw[::-1]))


def nms(xyxy: np.ndarray, class_id: np.ndarray, iou: float | np.float32, limit: int) -> np.ndarray:
    """Positions that greedy class-aware NMS keeps among (4, n) boxes sorted best first. Stops once it has `limit`."""
    kept = np.empty(0, np.intp)
    for start in range(0, len(class_id), _NMS_CHUNK):
        rivals = np.concatenate([kept, np.arange(start, min(start + _NMS_CHUNK, len(class_id)))])
        better, worse = _overlapping_pairs(xyxy.take(rivals, axis=1), class_id[rivals], np.float32(iou))
        kept = rivals[survivors(len(rivals), better, worse)]
        if len(kept) >= limit:
            break
    return kept


def _overlapping_pairs(xyxy: np.ndarray, class_id: np.ndarray, iou: np.float32) -> tuple[np.ndarray, np.ndarray]:
    """Same-class pairs over `iou`, as (lower positions, higher positions)."""
    one, other = pairs_along_x(xyxy[0], xyxy[2])
    a, b = xyxy.take(one, axis=1), xyxy.take(other, axis=1)
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = sides[0] * sides[1]
    area = (xyxy[2] - xyxy[0]) * (xyxy[3] - xyxy[1])
    over = (shared > 0) & (shared > iou * (area.take(one) + area.take(other) - shared))
    over &= class_id.take(one) == class_id.take(other)
    one, other = one[over], other[over]
    return np.minimum(one, other), np.maximum(one, other)


def oriented_nms(xyxy: np.ndarray, corners: np.ndarray, class_id: np.ndarray, iou: np.float32) -> np.ndarray:
    """Positions that are kept among boxes sorted best first. `xyxy` is (4, n), and encloses the (n, 4, 2) `corners`.

    This is not greedy: a box goes if any better one overlaps it, even one that goes too. Ultralytics has it so.
    """
    is_beaten = np.zeros(len(class_id), bool)
    for start in range(0, len(class_id), _NMS_CHUNK):
        rivals, chunk = slice(start + _NMS_CHUNK), slice(start, start + _NMS_CHUNK)
        are_near = class_id[rivals, None] == class_id[chunk]  # (rivals, chunk)
        for low, high in (xyxy[0::2], xyxy[1::2]):
            are_near &= (low[rivals, None] < high[chunk]) & (low[chunk] < high[rivals, None])
        better, worse = are_near.nonzero()
        worse += start
        better, worse = better[better < worse], worse[better < worse]
        is_beaten[worse[paired_probious(corners[better], corners[worse]) > iou]] = True
    return np.flatnonzero(~is_beaten)


def is_visible(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2] > xyxy[:, 0]) & (xyxy[:, 3] > xyxy[:, 1])


def to_detections(
    xyxy: np.ndarray, logit: np.ndarray, class_id: np.ndarray, truncated: bool, corners: np.ndarray | None = None
) -> Detections:
    """The last step of both paths. It copies, and drops boxes that lay wholly in the padding."""
    visible = is_visible(xyxy)
    columns = np.ascontiguousarray(xyxy[visible]), scores_of(logit[visible]), class_id[visible].astype(np.int32)
    return Detections(*columns, truncated, xyxyxyxy=None if corners is None else corners[visible])


def not_finite_error() -> EngineError:
    return EngineError(
        "The network gave NaN or infinity for this frame, most likely from an FP16 overflow. Build the engine again "
        "with --calibration frames like this one, so that large layers stay in FP32, or with --precision fp32."
    )
