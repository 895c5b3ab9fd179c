"""Mapped host memory, through which each pass of the network gets its job and gives back its boxes."""

import numpy as np

from aeroedge.core.contract import Contract, Head
from aeroedge.core.detections import Detections
from aeroedge.runtime.backends.base import RegionBoxes
from aeroedge.runtime.cuda.job import JOB_BYTES, pack_blank_job
from aeroedge.runtime.cuda.memory import PinnedMemory
from aeroedge.runtime.decode import is_visible, to_detections

_BOX = np.dtype([("xyxy", np.float32, 4), ("logit", np.float32), ("class_id", np.int32)])
_ORIENTED_BOX = np.dtype([*_BOX.descr, ("corners", np.float32, (4, 2))])
SUMMARY_AT, RESULTS_AT = 256, 512  # offsets in a mailbox, which starts with the job
_COUNT, _TRUNCATED, _NOT_FINITE, _OVERFLOWED = range(4)  # the fields of decode.cu's Summary


def box_dtype(head: Head) -> np.dtype:
    """As the kernels write it."""
    return _ORIENTED_BOX if head.is_oriented else _BOX


def _detections_of(boxes: np.ndarray, truncated: bool) -> Detections:
    corners = None if boxes.itemsize == _BOX.itemsize else boxes["corners"]
    return to_detections(boxes["xyxy"], boxes["logit"], boxes["class_id"], truncated, corners)


class Mailboxes:
    def __init__(self, context: int, count: int, contract: Contract, max_detections: int) -> None:
        box = box_dtype(contract.head)
        self._size_bytes, self._batch = RESULTS_AT + max_detections * box.itemsize, contract.batch
        self._memory = PinnedMemory(context, count * self._size_bytes)
        rows = np.asarray(self._memory).reshape(count, self._size_bytes)
        self._jobs = rows[:, :JOB_BYTES]
        self._summaries = rows[:, SUMMARY_AT : SUMMARY_AT + 16].view(np.int32)
        self._boxes = rows[:, RESULTS_AT:].view(box)
        self._blank_job = np.frombuffer(pack_blank_job(contract.input), np.uint8)
        self._jobs[:] = self._blank_job
        self._used = 0

    def addresses(self, position: int) -> tuple[int, int]:
        """Of one mailbox: for the host, and for the GPU."""
        offset = position * self._size_bytes
        return self._memory.host + offset, self._memory.device + offset

    def post(self, jobs: bytes) -> int:
        """Returns the number of batches that these jobs make."""
        self._used = used = len(jobs) // JOB_BYTES
        self._jobs[:used] = np.frombuffer(jobs, np.uint8).reshape(used, JOB_BYTES)
        if spare := -used % self._batch:  # these places' last frames may be gone
            self._jobs[used : used + spare] = self._blank_job
        return (used + spare) // self._batch

    @property
    def overflowed(self) -> bool:
        """Whether any pass overflowed a sparse head."""
        return any(self._summaries[: self._used, _OVERFLOWED].tolist())

    @property
    def are_finite(self) -> bool:
        return not any(self._summaries[: self._used, _NOT_FINITE].tolist())

    def by_frame(self) -> list[Detections]:
        results = []
        for position, summary in enumerate(self._summaries[: self._used].tolist()):
            boxes = self._boxes[position, : summary[_COUNT]]
            results.append(_detections_of(boxes, bool(summary[_TRUNCATED])))
        return results

    def by_region(self) -> RegionBoxes:
        """The same boxes, all read at once."""
        summaries = self._summaries[: self._used]
        counts = summaries[:, _COUNT]
        region, row = (np.arange(counts.max()) < counts[:, None]).nonzero()
        boxes = self._boxes[region, row]
        found = _detections_of(boxes, bool(summaries[:, _TRUNCATED].any()))
        return RegionBoxes(found, np.bincount(region[is_visible(boxes["xyxy"])], minlength=self._used))
