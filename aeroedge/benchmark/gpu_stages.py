"""Where a frame's time goes on a GPU: the pipeline's own steps, replayed a stage at a time between CUDA events."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

from cuda.bindings import driver as cu

from aeroedge.benchmark.stages import BARE
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import EngineFolder
from aeroedge.runtime.backends.select import device_loader, open_device
from aeroedge.runtime.cuda.driver import call, current, new_stream, new_waiter
from aeroedge.runtime.cuda.graph import FrameGraph
from aeroedge.runtime.cuda.job import pack_job
from aeroedge.runtime.cuda.memory import device_memory
from aeroedge.runtime.cuda.program import Program
from aeroedge.runtime.cuda.replay import Replay
from aeroedge.runtime.cuda.uploader import FrameUploader
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.detector import Detector


class GpuStages:
    """The GPU's context stays current on this thread until `owner` closes."""

    def __init__(
        self,
        owner: ExitStack,
        folder: EngineFolder,
        detector: Detector,
        frames: Sequence[Frame],
        options: DecodeOptions,
    ) -> None:
        device = open_device(detector.backend)
        contract = folder.manifest.contract
        owner.enter_context(current(device.context))
        program = Program(owner, device)
        buffers = owner.enter_context(ExitStack())
        load_network = device_loader(detector.backend, folder, folder.network, device)
        network = owner.enter_context(closing(load_network()))
        self._frames = frames
        self._spec = contract.input
        self._stream = new_stream(buffers)
        self._graph = FrameGraph(buffers, device.context, self._stream, program, network, contract, options)
        self._wait = new_waiter(buffers, self._stream)
        self._uploader = FrameUploader(buffers, device, self._stream)
        self._replays = {
            name: Replay(buffers, self._stream, steps, network.capturable or name != "network")
            for name, steps in self._graph.stages.items()
        }
        # One event before the upload, one after it, and one after each stage.
        self._events = [call(cu.cuEventCreate, 0) for _ in range(len(self._replays) + 2)]
        for event in self._events:
            buffers.callback(call, cu.cuEventDestroy, event)
        owner.callback(call, cu.cuStreamSynchronize, self._stream)

        lent = _lent_copy(detector, frames[0])
        self.beside: dict[str, Callable[[int], object]] = {BARE: self._run_bare}
        if device.gpu.integrated:
            self.beside["Lent frame, read in place"] = lambda _: detector(lent)
            self.beside["Lent frame, after one device copy"] = self._copying(buffers, detector, lent)
        else:
            self.beside["Lent frame, uploaded"] = lambda _: detector(lent)

    def time_ms(self, number: int) -> dict[str, float]:
        """The upload includes the host's copy into pinned memory: the stream idles through it."""
        frame = self._frames[number % len(self._frames)]
        events = iter(self._events)
        call(cu.cuEventRecord, next(events), self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        content_height, _ = self._spec.letterbox(frame.size_hw).content_hw
        views = self._uploader.from_host(frame.planes, content_height)
        self._graph.mailboxes.post(pack_job(self._spec, frame, views))
        for replay in self._replays.values():
            call(cu.cuEventRecord, next(events), self._stream)
            replay.launch()
        call(cu.cuEventRecord, next(events), self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        times_ms = (call(cu.cuEventElapsedTime, start, end) for start, end in itertools.pairwise(self._events))
        return dict(zip(("upload", *self._replays), times_ms, strict=True))

    def _run_bare(self, _: int) -> None:
        self._replays["network"].launch()
        self._wait()

    def _copying(self, owner: ExitStack, detector: Detector, lent: Frame) -> Callable[[int], object]:
        """A call that copies the frame into device memory, and detects in it there."""
        addresses = [device_memory(owner, plane.nbytes) for plane in lent.planes]
        device_planes = []
        for plane, address in zip(lent.planes, addresses, strict=True):
            interface = {"shape": plane.shape, "typestr": "|u1", "data": (address, False), "version": 3}
            device_planes.append(SimpleNamespace(__cuda_array_interface__=interface | {"stream": self._stream}))
        copy = replace(lent, planes=tuple(device_planes))

        def run(_: int) -> object:
            for plane, address in zip(lent.planes, addresses, strict=True):
                call(cu.cuMemcpyHtoDAsync, address, plane.ctypes.data, plane.nbytes, self._stream)
            return detector(copy)

        return run


def _lent_copy(detector: Detector, frame: Frame) -> Frame:
    """The frame, in memory that the detector lends and the GPU can read."""
    lent = detector.lend_frame(frame.size_hw, frame.pixel_format)
    for target, plane in zip(lent.planes, frame.planes, strict=True):
        target[:] = plane
    return replace(frame, planes=lent.planes)
