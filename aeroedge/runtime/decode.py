"""Network outputs to detections on the CPU. This is the CPU path, and the reference for the kernels.

Both do the same float32 operations in the same order, so their results are equal bit for bit. Only where they decode
DFL or an angle do boxes differ, in the last bits, as each has an exponential and a sine of its own.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import numpy as np

from aeroedge.core.boxes import pairs_along_x, survivors
from aeroedge.core.contract import Contract, Head, boxes_xyxy, read_cells, scores_of, turned_corners
from aeroedge.core.detections import Detections
from aeroedge.core.errors import EngineError, InputError
from aeroedge.core.letterbox import Letterbox
from aeroedge.core.option_names import option
from aeroedge.core.oriented import bounds_of, paired_probious

DEFAULT_IOU = 0.7
MAX_DETECTIONS_LIMIT = 16384
_CANDIDATES_PER_DETECTION = 8  # with a head that needs NMS, 4 to 5 cells pass the threshold for each object
_NMS_CHUNK = 512  # boxes at a time, which bounds the memory for pairs however crowded the frame is


def check_fraction(name: str, value: float) -> None:
    is_valid = isinstance(value, Real) and 0 <= value <= 1  # NaN fails the comparison
    if not is_valid:
        raise InputError(f"{name} is {value!r}. It must be a number from 0 to 1, such as 0.25.")


@dataclass(frozen=True)
class DecodeOptions:
    confidence: float
    iou: float | None  # None for the head's own
    max_detections: int

    def __post_init__(self) -> None:
        check_fraction("confidence", self.confidence)
        if self.iou is not None:
            check_fraction("iou", self.iou)
        count = self.max_detections
        is_in_range = isinstance(count, Real) and 1 <= count <= MAX_DETECTIONS_LIMIT
        if not is_in_range or count != int(count):
            raise InputError(
                f"max_detections is {count!r}. It must be a whole number from 1 to {MAX_DETECTIONS_LIMIT}."
            )
        object.__setattr__(self, "max_detections", int(count))  # a whole float such as 1e3 is accepted

    @property
    def min_logit(self) -> np.float32:
        """The confidence threshold as a logit, which spares a sigmoid at every cell."""
        if self.confidence == 0:
            return np.float32(-math.inf)
        if self.confidence == 1:
            return np.float32(math.inf)
        return np.float32(math.log(self.confidence / (1 - self.confidence)))

    def iou_for(self, head: Head) -> float:
        if self.iou is not None:
            return self.iou
        if head.iou is not None:
            return head.iou
        return DEFAULT_IOU

    def max_candidates(self, head: Head) -> int:
        """How many of the best candidates are decoded into boxes."""
        if head.needs_nms:
            return self.max_detections * _CANDIDATES_PER_DETECTION
        return self.max_detections


class _Candidates(NamedTuple):
    """The pairs of a cell and a class that pass the threshold, as three arrays of (n,)."""

    cell: np.ndarray
    class_id: np.ndarray
    logit: np.ndarray


class Decoder:
    def __init__(self, contract: Contract, options: DecodeOptions) -> None:
        self._head = contract.head
        self._cells = contract.cells()
        self._min_logit = options.min_logit
        self._iou = np.float32(options.iou_for(contract.head))
        self._max_candidates = options.max_candidates(contract.head)
        self._max_detections = options.max_detections

    def __call__(self, logits: np.ndarray, distances: np.ndarray, letterbox: Letterbox) -> Detections:
        """Decode one image's outputs: `logits` is (classes, cells), and `distances` is (rows, cells)."""
        cell, class_id, logit = self._candidates(logits)
        truncated = self.overflows(logits) or len(cell) > self._max_candidates
        best = np.lexsort((class_id, cell, -logit))[: self._max_candidates]  # by logit, then cell, then class
        class_id = class_id[best]
        logit = logit[best]
        xyxy, corners = self._boxes(distances, cell[best])

        if self._head.needs_nms:
            kept = self._suppress(xyxy, corners, class_id)
            truncated |= len(kept) > self._max_detections
            kept = kept[: self._max_detections]
            xyxy = xyxy.take(kept, axis=1)
            logit = logit[kept]
            class_id = class_id[kept]
            if corners is not None:
                corners = corners[kept]

        xyxy = _boxes_to_frame(xyxy, letterbox)
        if corners is not None:
            corners = _corners_to_frame(corners, letterbox)
        return to_detections(xyxy.T, logit, class_id, truncated=truncated, corners=corners)

    def overflows(self, logits: np.ndarray) -> bool:
        """Whether a sparse head left out a cell that passes the threshold."""
        if not self._head.is_sparse:
            return False
        best_left_out = np.float32(logits[0, -1])
        return not best_left_out <= self._min_logit  # written so, NaN counts as passing

    def _candidates(self, logits: np.ndarray) -> _Candidates:
        """A head that needs NMS offers each cell's best class; an NMS-free head, every class over the threshold."""
        if self._head.is_sparse:
            logits = logits[:, :-1]  # the last cell has no box, and is only for `overflows`
        logits = logits.astype(np.float32, copy=False)
        best_logit = logits.max(axis=0)
        if not best_logit.max() < np.inf:  # written so, it catches NaN too
            raise not_finite_error()
        (cell,) = (best_logit > self._min_logit).nonzero()
        passed = logits.take(cell, axis=1)  # (classes, cells that pass)
        if self._head.needs_nms:
            return _Candidates(cell, passed.argmax(axis=0), best_logit[cell])
        class_id, column = (passed > self._min_logit).nonzero()
        return _Candidates(cell[column], class_id, passed[class_id, column])

    def _boxes(self, distances: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """These cells' boxes in input pixels: (4, n) xyxy, and (n, 4, 2) corners if the head is oriented."""
        distances, cells = read_cells(distances, cell, self._head, self._cells)
        if self._head.angle:
            corners = turned_corners(distances, cells, self._head.angle)
            xyxy = bounds_of(corners).T
        else:
            corners = None
            xyxy = boxes_xyxy(distances, cells)
        if not np.isfinite(xyxy).all():
            raise not_finite_error()
        return xyxy, corners

    def _suppress(self, xyxy: np.ndarray, corners: np.ndarray | None, class_id: np.ndarray) -> np.ndarray:
        if self._head.class_blind:
            class_id = np.zeros_like(class_id)
        if corners is not None:
            return oriented_nms(xyxy, corners, class_id, self._iou)
        # One box over the limit is enough to show that the result is truncated.
        return nms(xyxy, class_id, self._iou, limit=self._max_detections + 1)


class _InputToFrame(NamedTuple):
    """What undoes a letterbox. Each is (4, 1) float32, with rows for x, y, x and y."""

    pad: np.ndarray
    scale: np.ndarray
    frame_size: np.ndarray


@lru_cache(maxsize=64)
def _input_to_frame(letterbox: Letterbox) -> _InputToFrame:
    def column(x: float, y: float) -> np.ndarray:
        return np.array([[x], [y], [x], [y]], np.float32)

    frame_h, frame_w = letterbox.frame_hw
    return _InputToFrame(
        pad=column(letterbox.left, letterbox.top),
        scale=column(*letterbox.to_frame_xy),
        frame_size=column(frame_w, frame_h),
    )


def _boxes_to_frame(xyxy: np.ndarray, letterbox: Letterbox) -> np.ndarray:
    """(4, n) boxes, from input pixels to frame pixels, clipped to the frame."""
    mapping = _input_to_frame(letterbox)
    in_frame = (xyxy - mapping.pad) * mapping.scale
    return np.minimum(np.maximum(in_frame, 0), mapping.frame_size)


def _corners_to_frame(corners: np.ndarray, letterbox: Letterbox) -> np.ndarray:
    """(n, 4, 2) corners, from input pixels to frame pixels. They are not clipped."""
    mapping = _input_to_frame(letterbox)
    pad_xy = mapping.pad[:2, 0]
    scale_xy = mapping.scale[:2, 0]
    return (corners - pad_xy) * scale_xy


def nms(xyxy: np.ndarray, class_id: np.ndarray, iou: float | np.float32, limit: int) -> np.ndarray:
    """The indices that greedy class-aware NMS keeps among (4, n) boxes sorted best first.

    It may stop early, once it has kept `limit` or more.
    """
    count = len(class_id)
    kept = np.empty(0, np.intp)
    for start in range(0, count, _NMS_CHUNK):
        chunk = np.arange(start, min(start + _NMS_CHUNK, count))
        compared = np.concatenate([kept, chunk])
        better, worse = _overlapping_pairs(xyxy.take(compared, axis=1), class_id[compared], np.float32(iou))
        kept = compared[survivors(len(compared), better, worse)]
        if len(kept) >= limit:
            break
    return kept


def _overlapping_pairs(xyxy: np.ndarray, class_id: np.ndarray, iou: np.float32) -> tuple[np.ndarray, np.ndarray]:
    """The same-class pairs whose IoU is over `iou`, as (lower indices, higher indices)."""
    first, second = pairs_along_x(xyxy[0], xyxy[2])
    first_xyxy = xyxy.take(first, axis=1)
    second_xyxy = xyxy.take(second, axis=1)
    top_left = np.maximum(first_xyxy[:2], second_xyxy[:2])
    bottom_right = np.minimum(first_xyxy[2:], second_xyxy[2:])
    shared_wh = np.maximum(bottom_right - top_left, 0)
    intersection = shared_wh[0] * shared_wh[1]
    size_wh = xyxy[2:] - xyxy[:2]
    area = size_wh[0] * size_wh[1]
    union = area.take(first) + area.take(second) - intersection

    overlaps = (intersection > 0) & (intersection > iou * union)
    overlaps &= class_id.take(first) == class_id.take(second)
    first = first[overlaps]
    second = second[overlaps]
    return np.minimum(first, second), np.maximum(first, second)


def oriented_nms(xyxy: np.ndarray, corners: np.ndarray, class_id: np.ndarray, iou: np.float32) -> np.ndarray:
    """The indices that are kept among boxes sorted best first. `xyxy` is (4, n), and encloses the (n, 4, 2) `corners`.

    As in Ultralytics, this is not greedy: any better box that overlaps a box suppresses it, even if it is
    suppressed itself.
    """
    x1, y1, x2, y2 = xyxy
    is_suppressed = np.zeros(len(class_id), bool)
    for start in range(0, len(class_id), _NMS_CHUNK):
        chunk = slice(start, start + _NMS_CHUNK)
        so_far = slice(0, chunk.stop)
        # (so_far, chunk): the same class, and the upright bounds overlap. Only these pairs are worth a ProbIoU.
        may_overlap = class_id[so_far, None] == class_id[chunk]
        may_overlap &= (x1[so_far, None] < x2[chunk]) & (x1[chunk] < x2[so_far, None])
        may_overlap &= (y1[so_far, None] < y2[chunk]) & (y1[chunk] < y2[so_far, None])
        better, worse = may_overlap.nonzero()
        worse += start
        is_ordered = better < worse
        better = better[is_ordered]
        worse = worse[is_ordered]
        overlaps = paired_probious(corners[better], corners[worse]) > iou
        is_suppressed[worse[overlaps]] = True
    return np.flatnonzero(~is_suppressed)


def is_visible(xyxy: np.ndarray) -> np.ndarray:
    """Which of (n, 4) boxes have an area. Clipping leaves none to a box that lay wholly in the padding."""
    return (xyxy[:, 2] > xyxy[:, 0]) & (xyxy[:, 3] > xyxy[:, 1])


def to_detections(
    xyxy: np.ndarray, logit: np.ndarray, class_id: np.ndarray, *, truncated: bool, corners: np.ndarray | None
) -> Detections:
    """The last step on both the CPU and the GPU. It copies the arrays, and drops boxes that are not visible."""
    visible = is_visible(xyxy)
    return Detections(
        xyxy=np.ascontiguousarray(xyxy[visible]),
        confidence=scores_of(logit[visible]),
        class_id=class_id[visible].astype(np.int32),
        truncated=truncated,
        xyxyxyxy=None if corners is None else corners[visible],
    )


def not_finite_error() -> EngineError:
    return EngineError(
        "The network gave NaN or infinity for this frame, most likely from an FP16 overflow. Build the engine again "
        f"with frames like this one in {option('calibration')}, so that layers with large values stay in FP32; "
        f"or build it with {option('precision', 'fp32')}."
    )
