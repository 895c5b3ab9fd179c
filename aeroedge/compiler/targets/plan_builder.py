"""Building a TensorRT plan."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.rewrites.fp16 import without_rounding
from aeroedge.compiler.targets.base import Typing
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.files import whole_file
from aeroedge.core.manifest import Gpu
from aeroedge.core.notices import warn
from aeroedge.core.prepared import PreparedGraph
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.tensorrt_library import Library
from aeroedge.runtime.machine import cache_folder


def default_timing_cache(library: Library, gpu: Gpu | None) -> Path:
    """One file for each TensorRT and GPU, shared by all models."""
    return cache_folder() / f"timing-{library.version}-{''.join(filter(str.isalnum, gpu.name if gpu else ''))}.cache"


@dataclass(frozen=True)
class PlanBuilder:
    library: Library
    workspace_mb: int
    timing_cache: Path
    progress: Progress

    def build(self, model: bytes, graph: PreparedGraph, typing: Typing) -> bytes:
        """Python handles Ctrl-C only between its own instructions, so TensorRT works on another thread."""
        cancelled = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            try:
                build = pool.submit(self._compile, model, graph, typing, cancelled)
                while not wait([build], timeout=0.1).done:  # a signal that lands on another thread ends no wait
                    pass
                return build.result()
            finally:
                cancelled.set()

    def _compile(self, model: bytes, graph: PreparedGraph, typing: Typing, cancelled: threading.Event) -> bytes:
        library, trt = self.library, self.library.trt
        # Weak typing is the older way, and on 10.x the better trodden: an FP32 graph, and flags that allow less.
        typed = onnx.load_from_string(model) if typing == "weak" else None
        builder = trt.Builder(library.logger)
        network = builder.create_network(0 if typed else library.strongly_typed)
        parser = trt.OnnxParser(network, library.logger)
        if not parser.parse(without_rounding(typed).SerializeToString() if typed else model):
            reason = parser.get_error(0) if parser.num_errors else "it gave no reason"
            library.take_errors()
            raise ModelError(
                f"{library.title} cannot read the model: {reason}\n"
                "Replace that layer with operators that TensorRT supports, or use --backend onnxruntime."
            )
        config = builder.create_builder_config()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace_mb << 20)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # or else the plan would not tell its precisions
        if library.is_rtx and hasattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION"):
            # A plan that allocates as it runs cannot be captured.
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        # Both are named so that they outlive the build: TensorRT only borrows them.
        monitor = config.progress_monitor = _monitor(trt, self.progress, cancelled)
        cache, may_save = self._load_timings(config) if library.has_timing_cache else (None, False)
        if typed:
            _allow_lower_precision(trt, network, config, typed, graph)
        serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise ModelError(
                f"{library.title} failed to build the engine: {library.take_errors()}\n"
                "Try a larger --workspace-mb, or a higher --precision."
            )
        monitor.finish()
        if cache is not None and may_save:
            with suppress(InputError, OSError), whole_file(self.timing_cache) as draft:  # it only saves time
                draft.write_bytes(bytes(config.get_timing_cache().serialize()))
        return bytes(serialized)

    def _load_timings(self, config: Any) -> tuple[Any, bool]:
        """Saved timings, or an empty cache if they are missing or of no use; and whether the file may be replaced."""
        attempts = [b""]
        with suppress(OSError):
            attempts.insert(0, self.timing_cache.read_bytes())
        for saved in attempts:
            cache = config.create_timing_cache(saved)
            if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
                may_save = saved == attempts[0] or self.timing_cache.parent == cache_folder()
                if not may_save:
                    warn(f"{self.timing_cache} holds no timings of this GPU and TensorRT, so it is left as it is.")
                return cache, may_save
            self.library.take_errors()
        return None, False


def _allow_lower_precision(trt: Any, network: Any, config: Any, typed: onnx.ModelProto, graph: PreparedGraph) -> None:
    """Ask, as nearly as flags can, for the types that the graph has."""
    if graph.precision == "fp32":
        return
    config.set_flag(trt.BuilderFlag.FP16)
    if graph.precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    # The plan check shows if a constraint that mattered was dropped.
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    for tensor in (
        *map(network.get_input, range(network.num_inputs)),
        *map(network.get_output, range(network.num_outputs)),
    ):
        if tensor.name in graph.contract.float16:
            tensor.dtype = trt.DataType.HALF

    nodes = [node for node in graphs.to_graph(typed).nodes if node.op not in ("Cast", "DequantizeLinear")]
    in_fp32 = {node.name for node in nodes if graphs.is_float32(node.outputs[0])}
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in in_fp32 and layer.get_output(0).dtype == trt.DataType.FLOAT:
            layer.precision = trt.DataType.FLOAT
            for index in range(layer.num_outputs):
                if layer.get_output(index).dtype == trt.DataType.FLOAT:
                    layer.set_output_type(index, trt.DataType.FLOAT)


def _monitor(trt: Any, progress: Progress, cancelled: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Phases nest. Each one's steps divide a single step of its parent, which gives one fraction for the bar."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._open: dict[str, tuple[int, int]] = {}  # by phase, outermost first: steps done and steps in all
            progress("Building the engine", 0, 1000)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._open[phase_name] = 0, max(num_steps, 1)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in self._open:
                self._open[phase_name] = step + 1, self._open[phase_name][1]
            fraction = 0.0
            for done, total in reversed(list(self._open.values())):
                fraction = min((done + fraction) / total, 1.0)
            progress("Building the engine", int(999 * fraction), 1000)
            return not cancelled.is_set()

        def phase_finish(self, phase_name: str) -> None:
            self._open.pop(phase_name, None)

        def finish(self) -> None:
            progress("Building the engine", 1000, 1000)

    return Monitor()
