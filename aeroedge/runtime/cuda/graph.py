"""All the GPU work for a batch of frames, or for many tiles, with the buffers that it runs on, as one CUDA graph."""

from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_float, c_int
from ctypes import c_void_p as pointer
from functools import partial
from itertools import chain

from cuda.bindings import driver as cu

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.runtime.backends.base import DeviceNetwork
from aeroedge.runtime.cuda.driver import call, new_waiter
from aeroedge.runtime.cuda.job import JOB_BYTES
from aeroedge.runtime.cuda.mailboxes import RESULTS_AT, SUMMARY_AT, Mailboxes, box_dtype
from aeroedge.runtime.cuda.memory import device_memory, tensor_memory
from aeroedge.runtime.cuda.program import Argument, Program
from aeroedge.runtime.cuda.replay import Replay
from aeroedge.runtime.decode import DecodeOptions

_KEY_BYTES, _FLAG_BYTES = 8, 4
_BLOCK, _LONE_BLOCK = 128, 512  # threads; the second is for the kernels that run as a single block
_MOST_TILES = 16  # in one launch

Steps = list[Callable[[], None]]


def most_jobs(contract: Contract) -> int:
    """In one launch: a whole number of batches."""
    return max(1, _MOST_TILES // contract.batch) * contract.batch


class FrameGraph:
    """Tensors and scratch are device memory, which the batches of one launch use in turn. Each job has a mailbox.

    A graph is captured for each number of batches, when it first comes. What a job shows is no part of a graph.
    """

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
        self._owner, self._stream = owner, stream
        self.mailboxes = Mailboxes(context, most_jobs(contract), contract, options.max_detections)
        tensors = tensor_memory(owner, contract)
        self._places = []
        for place in range(contract.batch):
            own = {name: at + place * contract.size_bytes(name) // contract.batch for name, at in tensors.items()}
            self._places.append(_place_in_batch(owner, stream, program, own, contract, options))
        self._run_network = network.bind(tensors, stream)
        self.stages = self._stages_of(0)
        first = Replay(owner, stream, list(chain(*self.stages.values())), network.capturable)
        self._replays = {1: first}
        self.is_captured, self.why_not_captured = first.is_captured, first.why_not_captured
        self._wait = new_waiter(owner, stream)

    def launch(self, jobs: bytes) -> None:
        batches = self.mailboxes.post(jobs)
        if batches not in self._replays:
            steps = [step for batch in range(batches) for stage in self._stages_of(batch).values() for step in stage]
            self._replays[batches] = Replay(self._owner, self._stream, steps, self.is_captured, is_warm=True)
        self._replays[batches].launch()

    def wait(self) -> Mailboxes:
        """They hold the last launch's results, until the next."""
        self._wait()
        return self.mailboxes

    def _stages_of(self, batch: int) -> dict[str, Steps]:
        before: Steps = []
        after: Steps = []
        for position, steps_for in enumerate(self._places, batch * len(self._places)):
            own_before, own_after = steps_for(*self.mailboxes.addresses(position))
            before += own_before
            after += own_after
        return {"preprocess": before, "network": [self._run_network], "decode": after}


def _place_in_batch(
    owner: ExitStack,
    stream: int,
    program: Program,
    tensors: dict[str, int],
    contract: Contract,
    options: DecodeOptions,
) -> Callable[[int, int], tuple[Steps, Steps]]:
    """Allocate one frame's scratch. The result gives the calls for a mailbox: before the network, and after it."""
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
            most_sorted * box_dtype(head).itemsize,
        )
    )
    call(cu.cuMemcpyHtoDAsync, grid.value, cells.ctypes.data, cells.nbytes, stream)
    call(cu.cuStreamSynchronize, stream)  # `cells` is about to go

    sizes = c_int(len(head.class_names)), c_int(head.cell_count)
    limit, needs_nms = c_int(most_sorted), c_int(head.needs_nms)
    nms = needs_nms, c_float(options.iou_for(head)), c_int(head.class_blind)
    max_detections = c_int(options.max_detections)
    choosing = c_float(float(options.min_logit)), needs_nms, c_int(head.is_sparse)
    box_format = c_int(head.bins), c_int(head.box_rows if head.lists_cells else 0)
    sorting = (job, keys, best_keys, limit, *logits, *distances, *box_format, grid, *sizes, boxes)
    kernel = partial(program.launcher, stream=stream)
    preprocess = kernel("preprocess", height * width, _BLOCK, (job, c_int(height), c_int(width), *images))
    decode = [
        kernel("select_candidates", head.cell_count, _BLOCK, (job, *logits, *sizes, *choosing, keys)),
        kernel("keep_best", _LONE_BLOCK, _LONE_BLOCK, (job, keys, limit, best_keys)),
    ]
    finishing: tuple[Argument, ...]
    if head.is_oriented:
        is_kept = pointer(device_memory(owner, most_sorted * _FLAG_BYTES))
        decode.append(kernel("sort_and_turn", most_sorted, _BLOCK, (*sorting, c_int(head.angle == "logit"))))
        decode.append(kernel("suppress_oriented", most_sorted, _BLOCK, (job, boxes, limit, *nms, is_kept)))
        finish = partial(kernel, "finish_oriented", most_sorted + 1, _BLOCK)
        finishing = job, boxes, limit, is_kept, max_detections
    else:
        decode.append(kernel("sort_and_decode", most_sorted, _BLOCK, sorting))
        finish = partial(kernel, "finish", _LONE_BLOCK, _LONE_BLOCK)
        finishing = job, boxes, limit, *nms, max_detections

    def steps_for(mailbox_on_host: int, mailbox_on_gpu: int) -> tuple[Steps, Steps]:
        # Every thread reads the job, and the GPU does not cache mapped memory: so it gets a copy of its own.
        upload = partial(call, cu.cuMemcpyHtoDAsync, job.value, mailbox_on_host, JOB_BYTES, stream)
        results = pointer(mailbox_on_gpu + SUMMARY_AT), pointer(mailbox_on_gpu + RESULTS_AT)
        return [upload, preprocess], [*decode, finish((*finishing, *results))]

    return steps_for
