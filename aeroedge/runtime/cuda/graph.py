"""All the GPU work for a batch of frames, or for many tiles, with the buffers that it runs on, as one CUDA graph."""

from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_float, c_int
from ctypes import c_void_p as pointer
from functools import partial

from cuda.bindings import driver as cu

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.runtime.backends.base import DeviceNetwork
from aeroedge.runtime.cuda.driver import call, new_waiter
from aeroedge.runtime.cuda.job import JOB_BYTES
from aeroedge.runtime.cuda.mailboxes import MailboxAddresses, Mailboxes, box_dtype
from aeroedge.runtime.cuda.memory import device_memory, tensor_memory
from aeroedge.runtime.cuda.program import Argument, Program
from aeroedge.runtime.cuda.replay import Replay
from aeroedge.runtime.decode import DecodeOptions

_KEY_BYTES = 8  # a Key of decode.cu
_INT_BYTES = 4
_BLOCK_SIZE = 128  # threads
_SINGLE_BLOCK_SIZE = 512  # for the kernels that run as one block
_MAX_TILES_PER_LAUNCH = 16

Step = Callable[[], None]  # queues one copy, one kernel or the network on the stream


def max_jobs_per_launch(contract: Contract) -> int:
    """It is a whole number of batches."""
    batches = max(1, _MAX_TILES_PER_LAUNCH // contract.batch)
    return batches * contract.batch


class FrameGraph:
    """Preprocessing, the network and decoding, on one stream.

    A launch runs one or more batches in turn, through the same tensors and scratch buffers in device memory. Each job
    has a mailbox of its own. A graph is captured for each number of batches, the first time that it is needed. The
    jobs are only data that a graph reads, so other frames or regions need no new capture.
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
        self._owner = owner
        self._stream = stream
        self.mailboxes = Mailboxes(context, max_jobs_per_launch(contract), contract, options.max_detections)
        tensors = tensor_memory(owner, contract)
        self._images: list[_ImageKernels] = []
        for index in range(contract.batch):
            addresses = _addresses_of_image(tensors, contract, index)
            self._images.append(_ImageKernels(owner, stream, program, addresses, contract, options))
        self._run_network = network.bind(tensors, stream)
        self.stages = self._stages_of(batch_index=0)  # a benchmark times them apart

        one_batch = Replay(owner, stream, self._steps_of(batch_count=1), capturable=network.capturable)
        self._replays = {1: one_batch}  # by the number of batches
        self.is_captured = one_batch.is_captured
        self.why_not_captured = one_batch.why_not_captured
        self._wait = new_waiter(owner, stream)

    def launch(self, jobs: bytes) -> None:
        batch_count = self.mailboxes.post(jobs)
        if batch_count not in self._replays:
            self._replays[batch_count] = Replay(
                self._owner, self._stream, self._steps_of(batch_count), capturable=self.is_captured, is_warm=True
            )
        self._replays[batch_count].launch()

    def wait(self) -> Mailboxes:
        """Wait for the last launch. The mailboxes hold its results until the next."""
        self._wait()
        return self.mailboxes

    def _steps_of(self, batch_count: int) -> list[Step]:
        steps = []
        for batch_index in range(batch_count):
            for stage in self._stages_of(batch_index).values():
                steps += stage
        return steps

    def _stages_of(self, batch_index: int) -> dict[str, list[Step]]:
        first_mailbox = batch_index * len(self._images)
        preprocess = []
        decode = []
        for index, kernels in enumerate(self._images):
            mailbox = self.mailboxes.addresses(first_mailbox + index)
            preprocess += kernels.preprocess_steps(mailbox)
            decode += kernels.decode_steps(mailbox)
        return {"preprocess": preprocess, "network": [self._run_network], "decode": decode}


def _addresses_of_image(tensors: dict[str, int], contract: Contract, index: int) -> dict[str, int]:
    """Where one image of the batch starts in each tensor."""
    addresses = {}
    for name, address in tensors.items():
        image_bytes = contract.size_bytes(name) // contract.batch
        addresses[name] = address + index * image_bytes
    return addresses


class _ImageKernels:
    """The scratch buffers for one image of the batch, and the kernel launches that use them.

    Each list of arguments follows the parameters of its kernel in kernels/.
    """

    def __init__(
        self,
        owner: ExitStack,
        stream: int,
        program: Program,
        tensors: dict[str, int],
        contract: Contract,
        options: DecodeOptions,
    ) -> None:
        head = contract.head
        self._stream = stream
        self._program = program
        self._tensors = tensors
        self._contract = contract
        self._head = head
        self._options = options

        keys_per_cell = 1 if head.needs_nms else len(head.class_names)
        max_keys = head.cell_count * keys_per_cell
        max_candidates = min(options.max_candidates(head), max_keys)
        self._max_candidates = max_candidates
        self._job = pointer(device_memory(owner, JOB_BYTES))
        self._all_keys = pointer(device_memory(owner, max_keys * _KEY_BYTES))
        self._best_keys = pointer(device_memory(owner, max_candidates * _KEY_BYTES))
        self._sorted_boxes = pointer(device_memory(owner, max_candidates * box_dtype(head).itemsize))
        self._is_kept = pointer(device_memory(owner, max_candidates * _INT_BYTES) if head.is_oriented else None)

        cells = contract.cells()
        self._grid = pointer(device_memory(owner, cells.nbytes))
        call(cu.cuMemcpyHtoDAsync, self._grid.value, cells.ctypes.data, cells.nbytes, stream)
        call(cu.cuStreamSynchronize, stream)  # the copy must end before `cells` is freed

    def preprocess_steps(self, mailbox: MailboxAddresses) -> list[Step]:
        # Every thread reads the job, and the GPU does not cache mapped memory. So it is copied to device memory first.
        upload_job = partial(call, cu.cuMemcpyHtoDAsync, self._job.value, mailbox.job_on_host, JOB_BYTES, self._stream)
        height, width = self._contract.input.size_hw
        arguments = [self._job, c_int(height), c_int(width), *self._tensor(IMAGES)]
        return [upload_job, self._kernel("preprocess", arguments, threads=height * width)]

    def decode_steps(self, mailbox: MailboxAddresses) -> list[Step]:
        if self._head.is_oriented:
            return self._candidate_steps() + self._oriented_steps(mailbox)
        return self._candidate_steps() + self._upright_steps(mailbox)

    def _candidate_steps(self) -> list[Step]:
        head = self._head
        best_class_only = head.needs_nms
        select_arguments = [
            self._job,
            *self._tensor(LOGITS),
            c_int(len(head.class_names)),
            c_int(head.cell_count),
            c_float(float(self._options.min_logit)),
            c_int(best_class_only),
            c_int(head.is_sparse),
            self._all_keys,
        ]
        keep_arguments: list[Argument] = [self._job, self._all_keys, c_int(self._max_candidates), self._best_keys]
        return [
            self._kernel("select_candidates", select_arguments, threads=head.cell_count),
            self._single_block_kernel("keep_best", keep_arguments),
        ]

    def _upright_steps(self, mailbox: MailboxAddresses) -> list[Step]:
        finish_arguments = [*self._sorted_arguments(), *self._nms_arguments(), *self._output_arguments(mailbox)]
        return [
            self._kernel("sort_and_decode", self._decode_arguments(), threads=self._max_candidates),
            self._single_block_kernel("finish", finish_arguments),
        ]

    def _oriented_steps(self, mailbox: MailboxAddresses) -> list[Step]:
        angle_is_logit = self._head.angle == "logit"
        decode_arguments = [*self._decode_arguments(), c_int(angle_is_logit)]
        suppress_arguments = [*self._sorted_arguments(), *self._nms_arguments(), self._is_kept]
        finish_arguments = [*self._sorted_arguments(), self._is_kept, *self._output_arguments(mailbox)]
        return [
            self._kernel("sort_and_decode_oriented", decode_arguments, threads=self._max_candidates),
            self._kernel("suppress_oriented", suppress_arguments, threads=self._max_candidates),
            # One more thread writes the summary.
            self._kernel("finish_oriented", finish_arguments, threads=self._max_candidates + 1),
        ]

    def _decode_arguments(self) -> list[Argument]:
        head = self._head
        cell_rows_start = head.box_rows if head.lists_cells else 0
        return [
            self._job,
            self._all_keys,
            self._best_keys,
            c_int(self._max_candidates),
            *self._tensor(LOGITS),
            *self._tensor(DISTANCES),
            c_int(head.bins),
            c_int(cell_rows_start),
            self._grid,
            c_int(len(head.class_names)),
            c_int(head.cell_count),
            self._sorted_boxes,
        ]

    def _sorted_arguments(self) -> list[Argument]:
        """What every kernel after the sort starts with."""
        return [self._job, self._sorted_boxes, c_int(self._max_candidates)]

    def _nms_arguments(self) -> list[Argument]:
        head = self._head
        return [c_int(head.needs_nms), c_float(self._options.iou_for(head)), c_int(head.class_blind)]

    def _output_arguments(self, mailbox: MailboxAddresses) -> list[Argument]:
        return [c_int(self._options.max_detections), pointer(mailbox.summary_on_gpu), pointer(mailbox.boxes_on_gpu)]

    def _tensor(self, name: str) -> list[Argument]:
        """A tensor is two arguments: its address, and whether it is FP16."""
        return [pointer(self._tensors[name]), c_int(name in self._contract.float16)]

    def _kernel(self, name: str, arguments: list[Argument], threads: int) -> Step:
        return self._program.launcher(name, arguments, threads=threads, block_size=_BLOCK_SIZE, stream=self._stream)

    def _single_block_kernel(self, name: str, arguments: list[Argument]) -> Step:
        return self._program.launcher(
            name, arguments, threads=_SINGLE_BLOCK_SIZE, block_size=_SINGLE_BLOCK_SIZE, stream=self._stream
        )
