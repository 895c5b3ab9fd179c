"""The pipeline for GPUs: two slots used in turn, so that one frame is prepared while another runs."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from math import ceil, prod

import numpy as np

from aeroedge.core.contract import Contract
from aeroedge.core.detections import Detections, concatenated
from aeroedge.core.frame import Frame, PixelFormat, plane_shapes
from aeroedge.core.notices import warn
from aeroedge.runtime.backends.base import DeviceNetwork, RegionBoxes
from aeroedge.runtime.cuda.driver import Device, current, new_stream, release
from aeroedge.runtime.cuda.graph import FrameGraph, max_jobs_per_launch
from aeroedge.runtime.cuda.job import JOB_BYTES, pack_region_jobs
from aeroedge.runtime.cuda.memory import PinnedMemory
from aeroedge.runtime.cuda.program import Program
from aeroedge.runtime.cuda.shared_frame import SharedFrameBuffer
from aeroedge.runtime.cuda.slot import Slot, SlotGraph, SparseThenDense
from aeroedge.runtime.cuda.uploader import FrameUploader
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.overflow import DenseFallback


class CudaPipeline:
    """backends/base.py describes the methods."""

    frames_in_flight = 2  # one for each slot

    def __init__(
        self,
        device: Device,
        load_network: Callable[[], DeviceNetwork],
        contract: Contract,
        options: DecodeOptions,
        fallback: DenseFallback[DeviceNetwork] | None = None,
    ) -> None:
        context = device.context
        self._context = context
        self._contract = contract
        self._slots: list[Slot] = []
        graphs: list[SlotGraph] = []
        # `owner` frees in reverse order: first the slots finish, then the networks go, then the buffers they ran on.
        with current(context), ExitStack() as owner:
            program = Program(owner, device)
            buffers = owner.enter_context(ExitStack())
            network = owner.enter_context(closing(load_network()))
            # Loaded now: in the middle of a flight it would stall the stream, or find no memory.
            dense_network = owner.enter_context(closing(fallback.load_network())) if fallback else None

            def new_graph(stream: int) -> SlotGraph:
                graph = FrameGraph(buffers, context, stream, program, network, contract, options)
                if fallback is None or dense_network is None:
                    return graph
                dense_graph = FrameGraph(buffers, context, stream, program, dense_network, fallback.contract, options)
                return SparseThenDense(graph, dense_graph, fallback)

            for _ in range(self.frames_in_flight):
                stream = new_stream(buffers)
                graph = new_graph(stream)
                uploaders = [FrameUploader(buffers, device, stream) for _ in range(contract.batch)]
                slot = Slot(context, stream, uploaders, graph, contract.input)
                owner.callback(slot.close)
                self._slots.append(slot)
                graphs.append(graph)
            self._shared_frame = SharedFrameBuffer(buffers, device)
            owner.callback(self._shared_frame.close)
            # Nothing failed, so from here on all is freed by `close`, or when this pipeline is garbage collected.
            self._release = weakref.finalize(self, release, context, owner.pop_all())
        self._release.atexit = False  # by then PyCUDA may have destroyed a shared context; the driver frees it all
        self._slots_in_turn = itertools.cycle(self._slots)
        self.uses_cuda_graph = all(graph.is_captured for graph in graphs)
        _warn_if_capture_failed(graphs)

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        return next(self._slots_in_turn).submit(frames)

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        return self._shared_frame.size_hw(frame)

    def search(self, frame: Frame, regions: np.ndarray) -> RegionBoxes:
        """The regions are shared between the slots. While one slot is read and launched again, the other runs."""
        launch_bytes = self._jobs_per_launch(len(regions)) * JOB_BYTES
        slots = itertools.cycle(self._slots)
        waits = []
        with self._shared_frame.uploaded(frame, regions) as views, ExitStack() as on_exit:
            jobs = pack_region_jobs(self._contract.input, frame, views, regions)
            for start in range(0, len(jobs), launch_bytes):
                wait = next(slots).submit_regions(jobs[start : start + launch_bytes])
                waits.append(wait)
                on_exit.callback(wait)  # after an error too, nothing may still be reading the frame
        parts = [wait() for wait in waits]
        return RegionBoxes(
            found=concatenated([part.found for part in parts]),
            counts=np.concatenate([part.counts for part in parts]),
        )

    def _jobs_per_launch(self, job_count: int) -> int:
        """Whole batches, spread evenly over the fewest launches that give each slot the same number of them."""
        batch = self._contract.batch
        slot_count = len(self._slots)
        launches_per_slot = ceil(job_count / (slot_count * max_jobs_per_launch(self._contract)))
        batch_count = ceil(job_count / batch)
        batches_per_launch = ceil(batch_count / (launches_per_slot * slot_count))
        return batches_per_launch * batch

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]:
        shapes = plane_shapes(pixel_format, size_hw)
        size_bytes = sum(prod(shape) for shape in shapes)
        with current(self._context):
            memory = PinnedMemory(self._context, size_bytes)
        np.asarray(memory).fill(0)
        return memory.planes(shapes)

    def close(self) -> None:
        self._release()


def _warn_if_capture_failed(graphs: list[SlotGraph]) -> None:
    reasons = [graph.why_not_captured for graph in graphs if graph.why_not_captured]
    if reasons:
        warn(f"The engine runs without a CUDA graph, and so more slowly: {reasons[0]}")
