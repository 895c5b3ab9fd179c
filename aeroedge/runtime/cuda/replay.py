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
        """Unless the steps have run before, and so `is_warm`, they are run here."""
        self._stream, self._steps = stream, steps
        self._executable: object | None = None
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
        except Exception as error:  # these steps have just run, so it is the capture that they object to
            self.why_not_captured = first_line(error)
        finally:
            status, graph = cu.cuStreamEndCapture(self._stream)
        if status != cu.CUresult.CUDA_SUCCESS:
            self.why_not_captured = self.why_not_captured or f"cuStreamEndCapture failed with {status.name}"
            return None
        with ExitStack() as template:
            template.callback(call, cu.cuGraphDestroy, graph)
            if self.why_not_captured:
                return None
            status, executable = cu.cuGraphInstantiate(graph, 0)
        if status != cu.CUresult.CUDA_SUCCESS:
            self.why_not_captured = f"cuGraphInstantiate failed with {status.name}"
            return None
        owner.callback(call, cu.cuGraphExecDestroy, executable)
        return executable
