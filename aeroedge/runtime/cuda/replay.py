"""Work that is queued the same way every time, captured as a CUDA graph where it can be."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from cuda.bindings import driver as cu

from aeroedge.core.errors import first_line
from aeroedge.runtime.cuda.driver import call


class Replay:
    def __init__(
        self,
        owner: ExitStack,
        stream: int,
        steps: Sequence[Callable[[], None]],
        capturable: bool,
        is_warm: bool = False,
    ) -> None:
        """Each step queues work on `stream`. They are run here as a warm-up, unless they have run: `is_warm`."""
        self._stream = stream
        self._steps = steps
        self._executable: object | None = None  # the instantiated CUDA graph
        self.why_not_captured: str | None = None  # set only if a capture was tried
        if not is_warm:
            self._warm_up()  # libraries load code and allocate on their first run, which a capture does not allow
        if capturable:
            self._executable = self._capture(owner)
        if capturable and not is_warm:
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
        try:
            self.launch()
        except Exception as error:  # these steps have run before, so the capture is what made them fail
            self.why_not_captured = first_line(error)
        finally:
            status, graph = cu.cuStreamEndCapture(self._stream)
        if status != cu.CUresult.CUDA_SUCCESS:
            if not self.why_not_captured:  # a step's own error says more
                self.why_not_captured = f"cuStreamEndCapture failed with {status.name}"
            return None
        try:
            if self.why_not_captured:
                return None
            status, executable = cu.cuGraphInstantiate(graph, 0)
        finally:
            call(cu.cuGraphDestroy, graph)  # the executable does not need it
        if status != cu.CUresult.CUDA_SUCCESS:
            self.why_not_captured = f"cuGraphInstantiate failed with {status.name}"
            return None
        owner.callback(call, cu.cuGraphExecDestroy, executable)
        return executable
