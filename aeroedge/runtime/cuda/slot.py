"""A slot: one CUDA stream with its own graph, buffers and execution context, which runs one launch at a time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from aeroedge.core.contract import InputSpec
from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.runtime.backends.base import DeviceNetwork, RegionBoxes
from aeroedge.runtime.cuda.arrays import BorrowedFrame, borrow
from aeroedge.runtime.cuda.driver import current
from aeroedge.runtime.cuda.graph import FrameGraph
from aeroedge.runtime.cuda.job import pack_job
from aeroedge.runtime.cuda.mailboxes import Mailboxes
from aeroedge.runtime.cuda.shared_frame import closed_error
from aeroedge.runtime.cuda.uploader import FrameUploader
from aeroedge.runtime.decode import not_finite_error
from aeroedge.runtime.overflow import DenseFallback

Results = TypeVar("Results")


@dataclass
class _Launch(Generic[Results]):
    """One launch, and its results once they have been collected."""

    read_results: Callable[[Mailboxes], Results]
    keep_alive: object = None  # the frames, whose memory must not be freed while the GPU reads it
    results: Results | None = None  # it stays None if the network's outputs were not finite


class SparseThenDense:
    """A sparse head's graph, and the dense one that runs the frames again which overflow it."""

    def __init__(self, sparse: FrameGraph, dense: FrameGraph, fallback: DenseFallback[DeviceNetwork]) -> None:
        self._sparse = sparse
        self._dense = dense
        self._fallback = fallback
        self._running = sparse
        self._jobs = b""
        self.is_captured = sparse.is_captured and dense.is_captured
        self.why_not_captured = sparse.why_not_captured or dense.why_not_captured

    def launch(self, jobs: bytes) -> None:
        self._running = self._dense if self._fallback.takes_next_frame() else self._sparse
        self._jobs = jobs
        self._running.launch(jobs)

    def wait(self) -> Mailboxes:
        mailboxes = self._running.wait()
        if not mailboxes.overflowed:
            return mailboxes
        self._fallback.note_overflow()
        self._dense.launch(self._jobs)  # the frames that the jobs point to are still kept alive
        return self._dense.wait()


SlotGraph = FrameGraph | SparseThenDense


class Slot:
    """Any thread may submit to it.

    A caller that finds a launch in flight collects that launch's results on its owner's behalf. So it waits only for
    the GPU, and never for the other caller to come back.
    """

    def __init__(
        self, context: int, stream: int, uploaders: list[FrameUploader], graph: SlotGraph, spec: InputSpec
    ) -> None:
        self._context = context
        self._stream = stream
        self._uploaders = uploaders  # one for each image of the batch
        self._spec = spec
        self._graph: SlotGraph | None = graph  # None once closed
        self._in_flight: _Launch[Any] | None = None
        self._lock = threading.Lock()

    def submit(self, frames: tuple[Frame, ...]) -> Callable[[], list[Detections]]:
        """Launch up to a batch of frames. The returned call waits for their detections."""
        with self._lock:
            if self._graph is None:
                raise closed_error()
            borrowed = [borrow(frame, self._stream) for frame in frames]
            with current(self._context):
                self._collect()
                # In flight from before the uploads, so that they are waited for even if a later step fails.
                launch = _Launch(Mailboxes.by_frame, keep_alive=(frames, borrowed))
                self._in_flight = launch
                jobs = map(self._upload, frames, borrowed, self._uploaders)
                self._graph.launch(b"".join(jobs))
        return partial(self._results_of, launch)

    def submit_regions(self, jobs: bytes) -> Callable[[], RegionBoxes]:
        """Launch jobs for a frame that is already on the GPU. The caller must keep it there until it has waited."""
        with self._lock, current(self._context):
            if self._graph is None:
                raise closed_error()
            self._collect()
            launch = _Launch(Mailboxes.by_region)
            self._in_flight = launch
            self._graph.launch(jobs)
        return partial(self._results_of, launch)

    def close(self) -> None:
        """Collect the launch in flight, so that its caller still gets results, and refuse any more."""
        with self._lock:
            try:
                self._collect()
            finally:
                self._graph = None

    def _upload(self, frame: Frame, borrowed: BorrowedFrame, uploader: FrameUploader) -> bytes:
        """Put a frame where the kernels can read it, and return its job."""
        if borrowed.gpu_planes:
            views = uploader.from_gpu(borrowed.gpu_planes)
        else:
            resized_h, _ = self._spec.letterbox(borrowed.size_hw).content_hw
            views = uploader.from_host(frame.planes, resized_h)
        return pack_job(self._spec, frame, views)

    def _results_of(self, launch: _Launch[Results]) -> Results:
        with self._lock:
            if self._in_flight is launch:
                with current(self._context):
                    self._collect()
        if launch.results is None:
            raise not_finite_error()
        return launch.results

    def _collect(self) -> None:
        """Wait for the launch in flight, and copy its results out. Needs the lock, and the context current."""
        launch = self._in_flight
        if launch is None or self._graph is None:
            return
        mailboxes = self._graph.wait()
        if mailboxes.are_finite:
            launch.results = launch.read_results(mailboxes)
        launch.keep_alive = None
        self._in_flight = None
