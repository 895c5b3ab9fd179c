"""Building for a backend that runs on an NVIDIA GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from aeroedge.benchmark.telemetry.sysfs import floating_clock
from aeroedge.compiler.targets.base import Target
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.notices import warn
from aeroedge.core.prepared import Backend
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.select import open_device


class CudaTarget(Target):
    usual_precision = "fp16"

    def __init__(self, backend: Backend, has_gpu: bool = True) -> None:
        super().__init__(backend)
        self.can_run = has_gpu
        self.compares_engines = has_gpu
        if has_gpu:
            self._open_gpu()

    def _open_gpu(self) -> None:
        device = open_device(self.backend)
        from aeroedge.runtime.cuda.program import check_kernels_load

        self.gpu = device.gpu
        check_kernels_load(device)  # now, since building takes minutes
        if clock_problem := floating_clock():
            warn(f"{clock_problem}, so this build may time its choices wrongly. First run: sudo jetson_clocks")

    @contextmanager
    def network(self, folder: EngineFolder) -> Iterator[HostNetwork]:
        from aeroedge.runtime.cuda.bare import bare_network

        with bare_network(folder) as network:
            yield network
