"""Building a TensorRT plan."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.rewrites.fp16 import without_rounding
from aeroedge.compiler.targets.base import Typing
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.files import whole_file
from aeroedge.core.manifest import Gpu
from aeroedge.core.notices import warn
from aeroedge.core.option_names import option
from aeroedge.core.prepared import PreparedGraph
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.tensorrt_library import Library
from aeroedge.runtime.machine import cache_folder

_SIGNAL_POLL_S = 0.1
_PROGRESS_TITLE = "Building the engine"
_PROGRESS_TOTAL = 1000


def default_timing_cache(library: Library, gpu: Gpu | None) -> Path:
    """One file for each TensorRT and GPU, shared by all models."""
    gpu_name = "".join(filter(str.isalnum, gpu.name)) if gpu else ""
    return cache_folder() / f"timing-{library.version}-{gpu_name}.cache"


class _Timings(NamedTuple):
    cache: Any  # TensorRT's ITimingCache
    may_overwrite_file: bool


@dataclass(frozen=True)
class PlanBuilder:
    library: Library
    workspace_mb: int
    timing_cache: Path
    progress: Progress

    def build(self, model: bytes, graph: PreparedGraph, typing: Typing) -> bytes:
        """A serialized plan. TensorRT works on another thread, since Python handles Ctrl-C only in its own code."""
        cancelled = threading.Event()
        with ThreadPoolExecutor(max_workers=1) as pool:
            try:
                future = pool.submit(self._compile, model, graph, typing, cancelled)
                while not future.done():
                    wait([future], timeout=_SIGNAL_POLL_S)  # a signal that lands on another thread ends no wait
                return future.result()
            finally:
                cancelled.set()

    def _compile(self, model: bytes, graph: PreparedGraph, typing: Typing, cancelled: threading.Event) -> bytes:
        """With strong typing, the graph's own types decide.

        Weak typing is the older way, and on 10.x the better tested: an FP32 graph, and flags that allow less.
        TensorRT only borrows the parser, the monitor and the timing cache, so variables hold them until it is done.
        """
        library = self.library
        trt = library.trt
        builder = trt.Builder(library.logger)
        network = builder.create_network(library.strongly_typed if typing == "strong" else 0)
        parser = trt.OnnxParser(network, library.logger)
        if typing == "weak":
            typed_model = onnx.load_from_string(model)
            model = without_rounding(typed_model).SerializeToString()
        self._parse(parser, model)

        config = self._create_config(builder)
        monitor = _progress_monitor(trt, self.progress, cancelled)
        config.progress_monitor = monitor
        timings = self._load_timings(config) if library.has_timing_cache else None
        if typing == "weak":
            _allow_lower_precision(trt, network, config, typed_model, graph)

        serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise ModelError(
                f"{library.title} failed to build the engine: {library.take_errors()}\n"
                f"Try a larger {option('workspace_mb')}, or a higher {option('precision')}."
            )
        monitor.finish()
        if timings and timings.may_overwrite_file:
            self._save_timings(config)
        return bytes(serialized)

    def _parse(self, parser: Any, model: bytes) -> None:
        if parser.parse(model):
            return
        reason = parser.get_error(0) if parser.num_errors else "it gave no reason"
        self.library.take_errors()  # or else they would be quoted in the next failure
        raise ModelError(
            f"{self.library.title} cannot read the model: {reason}\n"
            f"Replace that layer with operators that TensorRT supports, or use {option('backend', 'onnxruntime')}."
        )

    def _create_config(self, builder: Any) -> Any:
        trt = self.library.trt
        config = builder.create_builder_config()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace_mb * 2**20)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # or else the plan would not tell its precisions
        if self.library.is_rtx and hasattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION"):
            # A plan that allocates as it runs cannot be captured in a CUDA graph.
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        return config

    def _load_timings(self, config: Any) -> _Timings | None:
        """Give `config` the saved timings, or an empty cache if they are missing or TensorRT refuses them."""
        try:
            saved = self.timing_cache.read_bytes()
        except OSError:
            saved = b""
        cache = self._attach_timing_cache(config, saved)
        if cache is not None:
            return _Timings(cache, may_overwrite_file=True)

        cache = self._attach_timing_cache(config, b"") if saved else None
        if cache is None:
            return None
        is_our_file = self.timing_cache.parent == cache_folder()
        if not is_our_file:
            warn(f"{self.timing_cache} holds no timings of this GPU and TensorRT, so it is left as it is.")
        return _Timings(cache, may_overwrite_file=is_our_file)

    def _attach_timing_cache(self, config: Any, serialized: bytes) -> Any:
        """The cache, or None if TensorRT refuses it."""
        cache = config.create_timing_cache(serialized)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
        self.library.take_errors()
        return None

    def _save_timings(self, config: Any) -> None:
        """A failure is ignored: the file only saves time."""
        with suppress(InputError, OSError), whole_file(self.timing_cache) as draft:
            draft.write_bytes(bytes(config.get_timing_cache().serialize()))


def _allow_lower_precision(
    trt: Any, network: Any, config: Any, typed_model: onnx.ModelProto, graph: PreparedGraph
) -> None:
    """Ask a weakly typed network, as nearly as flags can, for the types that `typed_model` has."""
    if graph.precision == "fp32":
        return
    config.set_flag(trt.BuilderFlag.FP16)
    if graph.precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    # TensorRT may drop a preferred constraint. The plan check shows if one that mattered was dropped.
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    for tensor in inputs + outputs:
        if tensor.name in graph.contract.float16:
            tensor.dtype = trt.DataType.HALF
    _pin_fp32_layers(trt, network, typed_model)


def _pin_fp32_layers(trt: Any, network: Any, typed_model: onnx.ModelProto) -> None:
    nodes = [node for node in graphs.to_graph(typed_model).nodes if node.op not in ("Cast", "DequantizeLinear")]
    fp32_names = {node.name for node in nodes if graphs.is_float32(node.outputs[0])}
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in fp32_names and layer.get_output(0).dtype == trt.DataType.FLOAT:
            layer.precision = trt.DataType.FLOAT
            for index in range(layer.num_outputs):
                if layer.get_output(index).dtype == trt.DataType.FLOAT:
                    layer.set_output_type(index, trt.DataType.FLOAT)


@dataclass
class _Phase:
    steps: int
    steps_done: int = 0


def _progress_monitor(trt: Any, progress: Progress, cancelled: threading.Event) -> Any:
    """The class is made here because its base exists only once TensorRT is loaded."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Phases nest. Each one's steps divide a single step of its parent, which gives one fraction for the bar."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._open_phases: dict[str, _Phase] = {}  # by name, the outermost first
            progress(_PROGRESS_TITLE, 0, _PROGRESS_TOTAL)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._open_phases[phase_name] = _Phase(steps=max(num_steps, 1))

        def step_complete(self, phase_name: str, step: int) -> bool:
            """TensorRT stops building when this returns False."""
            if phase_name in self._open_phases:
                self._open_phases[phase_name].steps_done = step + 1
            fraction = 0.0
            for phase in reversed(list(self._open_phases.values())):
                fraction = min((phase.steps_done + fraction) / phase.steps, 1.0)
            done = int((_PROGRESS_TOTAL - 1) * fraction)  # only `finish` fills the bar
            progress(_PROGRESS_TITLE, done, _PROGRESS_TOTAL)
            return not cancelled.is_set()

        def phase_finish(self, phase_name: str) -> None:
            self._open_phases.pop(phase_name, None)

        def finish(self) -> None:
            progress(_PROGRESS_TITLE, _PROGRESS_TOTAL, _PROGRESS_TOTAL)

    return Monitor()
