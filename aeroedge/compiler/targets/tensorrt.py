"""Building for TensorRT and TensorRT-RTX."""

from pathlib import Path

from aeroedge.compiler.targets.base import Compiled, Typing
from aeroedge.compiler.targets.cuda import CudaTarget
from aeroedge.compiler.targets.layer_report import report_layers
from aeroedge.compiler.targets.plan_builder import PlanBuilder, default_timing_cache
from aeroedge.core.errors import DeviceError, EngineError, first_line
from aeroedge.core.files import to_json
from aeroedge.core.manifest import KERNEL_CACHE, LAYERS, PLAN, EngineFolder, Plan
from aeroedge.core.notices import warn
from aeroedge.core.prepared import PreparedGraph
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.tensorrt import TensorRtNetwork
from aeroedge.runtime.backends.tensorrt_library import find_library


class TensorRtTarget(CudaTarget):
    faster_precisions = ("int8",)

    def __init__(self, has_gpu: bool, workspace_mb: int, timing_cache: Path | None, progress: Progress) -> None:
        library = find_library(has_gpu)
        library.clear_log()
        # Only TensorRT-RTX builds without a GPU. For the others one is opened, which is an error if there is none.
        super().__init__("tensorrt", has_gpu=has_gpu or not library.is_rtx)
        self.typings = ("strong", "weak") if library.has_weak_typing else ("strong",)
        timing_cache = timing_cache or default_timing_cache(library, self.gpu)
        self._builder = PlanBuilder(library, workspace_mb, timing_cache, progress)

    def compile(self, path: Path, graph: PreparedGraph, typing: Typing) -> Compiled:
        library = self._builder.library
        plan = Plan(library.name, library.version, typing, self._builder.workspace_mb)
        serialized = self._builder.build(path.read_bytes(), graph, typing)
        return Compiled({PLAN: serialized}, plan)

    def final_files(self, folder: EngineFolder) -> dict[str, bytes]:
        """The layer report, and the kernels that TensorRT-RTX compiled for this GPU."""
        if not self.can_run:
            return {}
        from aeroedge.runtime.cuda.bare import bare_network

        try:
            with bare_network(folder) as bare:
                assert isinstance(bare.network, TensorRtNetwork)
                report = report_layers(self._builder.library, bare.network, bare.run_uncaptured)
                files = {LAYERS: to_json(report)}
                if kernels := bare.network.compiled_kernels():
                    files[KERNEL_CACHE] = kernels
                return files
        except (DeviceError, EngineError, ValueError) as error:  # a good engine is not lost for want of its report
            warn(f"{LAYERS} was not written: {first_line(error)}")
            return {}
