"""All the GPU work for one batch of frames, with the buffers that it runs on, captured as one CUDA graph."""

from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_float, c_int
from ctypes import c_void_p as pointer
from functools import partial
from itertools import chain, repeat

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.detections import Detections
from aeroedge.runtime.backends.base import DeviceNetwork
from aeroedge.runtime.cuda.driver import call, new_waiter
from aeroedge.runtime.cuda.job import JOB_BYTES, pack_blank_job
from aeroedge.runtime.cuda.memory import PinnedMemory, device_memory, tensor_memory
from aeroedge.runtime.cuda.program import Program
from aeroedge.runtime.cuda.replay import Replay
from aeroedge.runtime.decode import DecodeOptions, to_detections

_BOX = np.dtype([("xyxy", np.float32, 4), ("logit", np.float32), ("class_id", np.int32)])
_KEY_BYTES = 8
_SUMMARY_AT, _RESULTS_AT = 256, 512  # offsets in the mailbox, which starts with the job
_BLOCK, _LONE_BLOCK = 128, 512  # threads; the second is for the kernels that run as a single block


class FrameGraph:
    """Tensors and scratch are device memory. A frame's job and its boxes share one mapped mailbox."""

    def __init__(
        self,
        owner: ExitStack,
        context: int,
        stream: int,
        program: Program,
        network: DeviceNetwork,
        contract: Contract,
        options: DecodeOptions,
    ) -> None:
        size_bytes = _RESULTS_AT + options.max_detections * _BOX.itemsize
        mailboxes = [PinnedMemory(context, size_bytes) for _ in range(contract.batch)]
        self._mailboxes = list(map(np.asarray, mailboxes))
        self._blank_job = pack_blank_job(contract.input)
        self.post([])
        tensors = tensor_memory(owner, contract)
        before, after = [], []
        for place, mailbox in enumerate(mailboxes):
            own = {name: at + place * contract.size_bytes(name) // contract.batch for name, at in tensors.items()}
            steps = _steps(owner, mailbox, stream, program, own, contract, options)
            before += steps[0]
            after += steps[1]
        self.stages = {"preprocess": before, "network": [network.bind(tensors, stream)], "decode": after}
        self._replay = Replay(owner, stream, list(chain(*self.stages.values())), network.capturable)
        self.is_captured, self.why_not_captured = self._replay.is_captured, self._replay.why_not_captured
        self._wait = new_waiter(owner, stream)
        self.overflowed = False  # whether the last frame that was waited for overflowed a sparse head

    def launch(self, jobs: list[bytes]) -> None:
        self.post(jobs)
        self._replay.launch()

    def post(self, jobs: list[bytes]) -> None:
        """Places left over in the batch get a blank job: their last frames may be gone."""
        self._frame_count = len(jobs)
        for mailbox, job in zip(self._mailboxes, chain(jobs, repeat(self._blank_job)), strict=False):
            mailbox.data[:JOB_BYTES] = job

    def wait(self) -> list[Detections] | None:
        """The last launch's results; None if the network's outputs were not finite."""
        self._wait()
        results = []
        for mailbox in self._mailboxes[: self._frame_count]:
            count, truncated, not_finite, overflowed = np.frombuffer(mailbox, np.int32, 4, _SUMMARY_AT).tolist()
            self.overflowed = bool(overflowed)
            if not_finite:
                return None
            boxes = np.frombuffer(mailbox, _BOX, count, _RESULTS_AT)
            results.append(to_detections(boxes["xyxy"], boxes["logit"], boxes["class_id"], bool(truncated)))
        return results


def _steps(
    owner: ExitStack,
    mailbox: PinnedMemory,
    stream: int,
    program: Program,
    tensors: dict[str, int],
    contract: Contract,
    options: DecodeOptions,
) -> tuple[list[Callable[[], None]], list[Callable[[], None]]]:
    """Allocate one frame's scratch, and return the calls that queue its work: before the network, and after it."""
    head, (height, width) = contract.head, contract.input.size_hw
    # A tensor is two arguments: its address, and whether it is FP16.
    images, logits, distances = (
        (pointer(tensors[name]), c_int(name in contract.float16)) for name in (IMAGES, LOGITS, DISTANCES)
    )
    most_keys = head.cell_count * (1 if head.needs_nms else len(head.class_names))
    most_sorted = min(options.max_candidates(head), most_keys)
    cells = contract.cells()
    job, grid, keys, best_keys, boxes = (
        pointer(device_memory(owner, size_bytes))
        for size_bytes in (
            JOB_BYTES,
            cells.nbytes,
            most_keys * _KEY_BYTES,
            most_sorted * _KEY_BYTES,
            most_sorted * _BOX.itemsize,
        )
    )
    call(cu.cuMemcpyHtoDAsync, grid.value, cells.ctypes.data, cells.nbytes, stream)
    call(cu.cuStreamSynchronize, stream)  # `cells` is about to go

    sizes = c_int(len(head.class_names)), c_int(head.cell_count)
    limit, needs_nms = c_int(most_sorted), c_int(head.needs_nms)
    nms = needs_nms, c_float(options.iou), c_int(options.max_detections)
    results = pointer(mailbox.device + _SUMMARY_AT), pointer(mailbox.device + _RESULTS_AT)
    choosing = c_float(float(options.min_logit)), needs_nms, c_int(bool(head.sparse))
    box_format = c_int(head.bins), c_int(head.lists_cells)
    kernel = partial(program.launcher, stream=stream)
    return [
        # Every thread reads the job, and the GPU does not cache mapped memory: so it gets a copy of its own.
        partial(call, cu.cuMemcpyHtoDAsync, job.value, mailbox.host, JOB_BYTES, stream),
        kernel("preprocess", height * width, _BLOCK, (job, c_int(height), c_int(width), *images)),
    ], [
        kernel("select_candidates", head.cell_count, _BLOCK, (job, *logits, *sizes, *choosing, keys)),
        kernel("keep_best", _LONE_BLOCK, _LONE_BLOCK, (job, keys, limit, best_keys)),
        kernel(
            "sort_and_decode",
            most_sorted,
            _BLOCK,
            (job, keys, best_keys, limit, *logits, *distances, *box_format, grid, *sizes, boxes),
        ),
        kernel("finish", _LONE_BLOCK, _LONE_BLOCK, (job, boxes, limit, *nms, *results)),
    ]
