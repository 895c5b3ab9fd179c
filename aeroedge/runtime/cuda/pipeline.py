"""The pipeline for GPUs: two slots used in turn, so that one frame is prepared while another runs."""

import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from math import ceil, prod
from typing import Any, Generic, TypeVar

import numpy as np

from aeroedge.core.contract import Contract, InputSpec
from aeroedge.core.detections import Detections, concatenated
from aeroedge.core.frame import Frame, PixelFormat, plane_shapes
from aeroedge.core.notices import warn
from aeroedge.runtime.backends.base import DeviceNetwork, RegionBoxes
from aeroedge.runtime.cuda.arrays import View, borrow
from aeroedge.runtime.cuda.driver import Device, current, new_stream, release
from aeroedge.runtime.cuda.graph import FrameGraph, most_jobs
from aeroedge.runtime.cuda.intake import Intake
from aeroedge.runtime.cuda.job import JOB_BYTES, pack_job, pack_region_jobs
from aeroedge.runtime.cuda.mailboxes import Mailboxes
from aeroedge.runtime.cuda.memory import PinnedMemory
from aeroedge.runtime.cuda.program import Program
from aeroedge.runtime.cuda.residence import Residence, closed_error
from aeroedge.runtime.decode import DecodeOptions, not_finite_error
from aeroedge.runtime.overflow import DenseFallback

Results = TypeVar("Results")


@dataclass
class _Ticket(Generic[Results]):
    held: object  # the frames' memory, which their owner must not free while the GPU reads it
    read: Callable[[Mailboxes], Results]
    results: Results | None = None


class _SparseThenDense:
    """A sparse head's graph, and the dense one that finishes the frames which overflow it."""

    def __init__(self, sparse: FrameGraph, dense: FrameGraph, fallback: DenseFallback[DeviceNetwork]) -> None:
        self._sparse, self._dense, self._fallback = sparse, dense, fallback
        self._running, self._jobs = sparse, b""

    def launch(self, jobs: bytes) -> None:
        self._running = self._dense if self._fallback.takes_next_frame() else self._sparse
        self._jobs = jobs
        self._running.launch(jobs)

    def wait(self) -> Mailboxes:
        mailboxes = self._running.wait()
        if not mailboxes.overflowed:
            return mailboxes
        self._fallback.note_overflow()
        self._dense.launch(self._jobs)  # the frame that they point to is still held
        return self._dense.wait()


class _Slot:
    """A stream with its own graph, buffers and execution context. It holds one launch at a time.

    Whoever needs the slot next collects the result into its ticket, so nobody ever waits for another caller.
    """

    def __init__(
        self, context: int, stream: int, intakes: list[Intake], graph: FrameGraph | _SparseThenDense, spec: InputSpec
    ) -> None:
        self._context, self._stream, self._intakes, self._spec = context, stream, intakes, spec
        self._graph: FrameGraph | _SparseThenDense | None = graph
        self._ticket: _Ticket[Any] | None = None
        self._lock = threading.Lock()

    def submit(self, frames: tuple[Frame, ...]) -> Callable[[], list[Detections]]:
        with self._lock:
            if self._graph is None:
                raise closed_error()
            borrowed = list(map(self._borrow, frames))
            with current(self._context):
                self._collect()
                ticket = self._ticket = _Ticket((frames, borrowed), Mailboxes.by_frame)
                jobs = [
                    pack_job(
                        self._spec, frame, intake.from_gpu(views) if views else intake.from_host(frame.planes, rows)
                    )
                    for frame, (views, rows), intake in zip(frames, borrowed, self._intakes, strict=False)
                ]
                self._graph.launch(b"".join(jobs))
        return partial(self._result, ticket)

    def submit_regions(self, jobs: bytes) -> Callable[[], RegionBoxes]:
        """The caller holds the frame."""
        with self._lock, current(self._context):
            if self._graph is None:
                raise closed_error()
            self._collect()
            ticket = self._ticket = _Ticket(None, Mailboxes.by_region)
            self._graph.launch(jobs)
        return partial(self._result, ticket)

    def _borrow(self, frame: Frame) -> tuple[list[View], int]:
        """Its planes if they are on the GPU, and its height once resized."""
        views, size_hw = borrow(frame, self._stream)
        return views, self._spec.letterbox(size_hw).content_hw[0]

    def retire(self) -> None:
        with self._lock:
            try:
                self._collect()
            finally:
                self._graph = None

    def _result(self, ticket: _Ticket[Results]) -> Results:
        with self._lock:
            if self._ticket is ticket:
                with current(self._context):
                    self._collect()
        if ticket.results is None:
            raise not_finite_error()
        return ticket.results

    def _collect(self) -> None:
        if self._ticket and self._graph:
            mailboxes = self._graph.wait()
            self._ticket.results = self._ticket.read(mailboxes) if mailboxes.are_finite else None
            self._ticket.held = None
            self._ticket = None


class CudaPipeline:
    frames_in_flight = 2

    def __init__(
        self,
        device: Device,
        load_network: Callable[[], DeviceNetwork],
        contract: Contract,
        options: DecodeOptions,
        fallback: DenseFallback[DeviceNetwork] | None = None,
    ) -> None:
        self._context = context = device.context
        slots, graphs = [], []
        # `owner` frees in reverse order: first the slots drain, then the network goes, then what it ran on.
        with current(context), ExitStack() as owner:
            program = Program(owner, device)
            buffers = owner.enter_context(ExitStack())
            network = owner.enter_context(closing(load_network()))
            # Loaded now: in the middle of a flight it would stall the stream, or find no memory.
            dense_network = owner.enter_context(closing(fallback.load_network())) if fallback else None
            for _ in range(self.frames_in_flight):
                stream = new_stream(buffers)
                new_graph = partial(FrameGraph, buffers, context, stream, program)
                graphs.append(new_graph(network, contract, options))
                graph: FrameGraph | _SparseThenDense = graphs[-1]
                if fallback and dense_network:
                    graphs.append(new_graph(dense_network, fallback.contract, options))
                    graph = _SparseThenDense(graphs[-2], graphs[-1], fallback)
                intakes = [Intake(buffers, device, stream) for _ in range(contract.batch)]
                slots.append(_Slot(context, stream, intakes, graph, contract.input))
                owner.callback(slots[-1].retire)
            self._residence = Residence(buffers, device)
            owner.callback(self._residence.retire)
            self._release = weakref.finalize(self, release, context, owner.pop_all())
        self._release.atexit = False  # by then PyCUDA may have destroyed a shared context; the driver frees it all
        self._contract, self._all_slots, self._slots = contract, slots, itertools.cycle(slots)
        self.uses_cuda_graph = all(one.is_captured for one in graphs)
        if reason := next((one.why_not_captured for one in graphs if one.why_not_captured), None):
            warn(f"The engine runs without a CUDA graph, and so more slowly: {reason}")

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        return next(self._slots).submit(frames)

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        return self._residence.size_hw(frame)

    def search(self, frame: Frame, regions: np.ndarray) -> RegionBoxes:
        """The regions are shared between the slots. While one is read and launched again, the other runs."""
        contract, pending = self._contract, []
        batches = ceil(len(regions) / contract.batch)
        rounds = ceil(len(regions) / (self.frames_in_flight * most_jobs(contract)))
        launch_bytes = ceil(batches / (rounds * self.frames_in_flight)) * contract.batch * JOB_BYTES
        with self._residence.holding(frame, regions) as views, ExitStack() as waits:
            jobs = pack_region_jobs(contract.input, frame, views, regions)
            for slot, start in zip(itertools.cycle(self._all_slots), range(0, len(jobs), launch_bytes)):
                pending.append(slot.submit_regions(jobs[start : start + launch_bytes]))
                waits.callback(pending[-1])  # after an error too, nothing may still be reading the frame
        parts = [result() for result in pending]
        return RegionBoxes(concatenated([one.found for one in parts]), np.concatenate([one.counts for one in parts]))

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]:
        shapes = plane_shapes(pixel_format, size_hw)
        with current(self._context):
            memory = PinnedMemory(self._context, sum(map(prod, shapes)))
        np.asarray(memory).fill(0)
        return memory.planes(shapes)

    def close(self) -> None:
        self._release()
