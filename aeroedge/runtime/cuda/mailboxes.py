"""Mapped host memory, through which each pass of the network gets its job and gives back its boxes.

A mailbox serves one frame or tile. The host writes its job; the last kernel writes its summary and its boxes.
"""

from typing import NamedTuple

import numpy as np

from aeroedge.core.contract import Contract, Head
from aeroedge.core.detections import Detections
from aeroedge.runtime.backends.base import RegionBoxes
from aeroedge.runtime.cuda.job import JOB_BYTES, pack_blank_job
from aeroedge.runtime.cuda.memory import PinnedMemory
from aeroedge.runtime.decode import is_visible, to_detections

# The structs Summary and Box of kernels/decode.cu, and OrientedBox of kernels/oriented.cu.
SUMMARY = np.dtype([("count", np.int32), ("truncated", np.int32), ("not_finite", np.int32), ("overflowed", np.int32)])
_BOX = np.dtype([("xyxy", np.float32, 4), ("logit", np.float32), ("class_id", np.int32)])
_ORIENTED_BOX = np.dtype([*_BOX.descr, ("corners", np.float32, (4, 2))])

# In bytes from the start of a mailbox, where its job is.
_SUMMARY_OFFSET = 256
_BOXES_OFFSET = 512


def box_dtype(head: Head) -> np.dtype:
    """One box, as the kernels write it."""
    return _ORIENTED_BOX if head.is_oriented else _BOX


class MailboxAddresses(NamedTuple):
    job_on_host: int
    summary_on_gpu: int
    boxes_on_gpu: int


class Mailboxes:
    def __init__(self, context: int, count: int, contract: Contract, max_detections: int) -> None:
        mailbox = np.dtype(
            {
                "names": ["job", "summary", "boxes"],
                "formats": [(np.uint8, (JOB_BYTES,)), SUMMARY, (box_dtype(contract.head), (max_detections,))],
                "offsets": [0, _SUMMARY_OFFSET, _BOXES_OFFSET],
            }
        )
        self._mailbox_bytes = mailbox.itemsize
        self._batch = contract.batch
        self._is_oriented = contract.head.is_oriented
        self._memory = PinnedMemory(context, count * mailbox.itemsize)

        # Views, each with a row for each mailbox. They are made once, since looking up a field is slow.
        mailboxes = np.asarray(self._memory).view(mailbox)
        self._jobs = mailboxes["job"]
        self._boxes = mailboxes["boxes"]
        self._counts = mailboxes["summary"]["count"]
        self._truncated = mailboxes["summary"]["truncated"]
        self._not_finite = mailboxes["summary"]["not_finite"]
        self._overflowed = mailboxes["summary"]["overflowed"]

        self._blank_job = np.frombuffer(pack_blank_job(contract.input), np.uint8)
        self._jobs[:] = self._blank_job
        self._used = 0  # how many mailboxes the last `post` gave a job

    def addresses(self, index: int) -> MailboxAddresses:
        offset = index * self._mailbox_bytes
        return MailboxAddresses(
            job_on_host=self._memory.host + offset,
            summary_on_gpu=self._memory.device + offset + _SUMMARY_OFFSET,
            boxes_on_gpu=self._memory.device + offset + _BOXES_OFFSET,
        )

    def post(self, jobs: bytes) -> int:
        """Put one job in each mailbox, from the first on. Returns the number of batches that they make."""
        used = len(jobs) // JOB_BYTES
        self._used = used
        self._jobs[:used] = np.frombuffer(jobs, np.uint8).reshape(used, JOB_BYTES)
        spare = -used % self._batch  # what the last batch is short of
        if spare:  # those mailboxes are run too, and their old jobs may point to frames that have been freed
            self._jobs[used : used + spare] = self._blank_job
        return (used + spare) // self._batch

    @property
    def overflowed(self) -> bool:
        """Whether any pass overflowed a sparse head."""
        return any(self._overflowed[: self._used].tolist())  # for so few, a list is faster than ndarray.any

    @property
    def are_finite(self) -> bool:
        return not any(self._not_finite[: self._used].tolist())

    def by_frame(self) -> list[Detections]:
        """A copy of each mailbox's boxes."""
        results = []
        for index in range(self._used):
            boxes = self._boxes[index, : self._counts[index]]
            results.append(self._to_detections(boxes, truncated=bool(self._truncated[index])))
        return results

    def by_region(self) -> RegionBoxes:
        """The same boxes, all read at once."""
        counts = self._counts[: self._used]
        is_filled = np.arange(counts.max()) < counts[:, None]  # (mailboxes, boxes)
        region, row = is_filled.nonzero()
        boxes = self._boxes[region, row]
        found = self._to_detections(boxes, truncated=bool(self._truncated[: self._used].any()))
        visible_counts = np.bincount(region[is_visible(boxes["xyxy"])], minlength=self._used)
        return RegionBoxes(found, visible_counts)

    def _to_detections(self, boxes: np.ndarray, truncated: bool) -> Detections:
        corners = boxes["corners"] if self._is_oriented else None
        return to_detections(boxes["xyxy"], boxes["logit"], boxes["class_id"], truncated=truncated, corners=corners)
