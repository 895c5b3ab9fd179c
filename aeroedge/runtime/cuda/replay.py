"""Work that is queued the same way every time, captured as a CUDA graph where it can be."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from cuda.bindings import driver as cu

from aeroedge.runtime.cuda.driver import call


class Replay:
    def __init__(self, owner: ExitStack, stream: int, steps: Sequence[Callable[[], None]], capturable: bool) -> None:
        self._stream, self._steps = stream, steps
        self._executable: object | None = None
        self._warm_up()  # libraries load code and allocate on their first run, which a capture does not allow
        if capturable:
            self._executable = self._capture(owner)
            self._warm_up()  # a graph's first launch is slow too
        self.is_captured = self._executable is not None

    def launch(self) -> None:
        if self._executable is not None:
            call(cu.cuGraphLaunch, self._executable, self._stream)
        else:
            for step in self._steps:
                step()

    def _warm_up(self) -> None:
        try:
            self.launch()
        finally:  # after a failure too, as the buffers are then about to be freed
            call(cu.cuStreamSynchronize, self._stream)

    def _capture(self, owner: ExitStack) -> object | None:
        """None if any of the work cannot be captured; it then runs step by step."""
        # Thread-local, so that the application's other threads may go on using CUDA meanwhile.
        call(cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        complete = True
        try:
            self.launch()
        except Exception:  # these steps have just run, so the capture is what they object to, each in its own way
            complete = False
        finally:
            status, graph = cu.cuStreamEndCapture(self._stream)
        if status != cu.CUresult.CUDA_SUCCESS:
            return None
        status, executable = cu.cuGraphInstantiate(graph, 0) if complete else (None, None)
        call(cu.cuGraphDestroy, graph)
        if status != cu.CUresult.CUDA_SUCCESS:
            return None
        owner.callback(call, cu.cuGraphExecDestroy, executable)
        return executable
