"""Running a TensorRT plan."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aeroedge.core.errors import DeviceError, EngineError
from aeroedge.core.manifest import KERNEL_CACHE, PLAN, EngineFolder, Gpu, StoredNetwork
from aeroedge.runtime import machine
from aeroedge.runtime.backends.tensorrt_library import TITLES, Library, load_library


class TensorRtNetwork:
    capturable = True

    def __init__(self, folder: EngineFolder, stored: StoredNetwork, gpu: Gpu) -> None:
        assert stored.plan
        library = _matching_library(folder, gpu)
        self._library = library
        self._contexts: dict[int, Any] = {}  # execution contexts, by stream
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(folder.file(stored.plan).read_bytes())
        if self._engine is None:
            raise EngineError(
                f"{library.title} cannot load {folder.path / stored.plan} on {gpu.name}: {library.take_errors()}\n"
                + folder.rebuild_hint
            )
        self._check_tensors(folder, stored)
        self._config: Any = None
        self._kernel_cache: Any = None
        if library.is_rtx:
            self._load_kernel_cache(folder)

    def _load_kernel_cache(self, folder: EngineFolder) -> None:
        """TensorRT-RTX compiles its kernels as each execution context is made, unless a cache has them."""
        self._config = self._engine.create_runtime_config()
        self._kernel_cache = self._config.create_runtime_cache()
        if folder.is_intact(KERNEL_CACHE):  # TensorRT-RTX itself rejects a cache from another GPU or driver
            self._kernel_cache.deserialize(folder.file(KERNEL_CACHE).read_bytes())
        self._config.set_runtime_cache(self._kernel_cache)

    def _check_tensors(self, folder: EngineFolder, stored: StoredNetwork) -> None:
        """With another shape or type, the kernels would read and write past their buffers."""
        data_types = self._library.trt.DataType
        for name, shape in stored.contract.shapes.items():
            is_fp16 = stored.contract.dtypes[name] == np.float16
            data_type = data_types.HALF if is_fp16 else data_types.FLOAT
            found_shape = tuple(self._engine.get_tensor_shape(name))
            found_type = self._engine.get_tensor_dtype(name)
            if found_shape != shape or found_type != data_type:
                raise EngineError(
                    f"The plan's {name} is {found_shape} of {found_type.name}; "
                    f"the manifest says {shape} of {data_type.name}. {folder.rebuild_hint}"
                )

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        if self._config is None:
            context = self._engine.create_execution_context()
        else:
            context = self._engine.create_execution_context(self._config)
        self._contexts[stream] = context
        is_bound = context is not None and all(
            context.set_tensor_address(name, address) for name, address in addresses.items()
        )
        if not is_bound:
            raise DeviceError(
                f"TensorRT cannot set up the engine: {self._library.take_errors()}\n"
                "Free some GPU memory, or build with a smaller input."
            )

        def enqueue() -> None:
            if not self._contexts[stream].execute_async_v3(stream):
                raise DeviceError(f"TensorRT cannot run the engine: {self._library.take_errors()}")

        return enqueue

    def describe_layers(self) -> str:
        """The engine's layers, in TensorRT's own JSON."""
        inspector = self._engine.create_engine_inspector()
        return inspector.get_engine_information(self._library.trt.LayerInformationFormat.JSON)

    def report_layer_times(self, profiler: Any) -> None:
        """From now on, each run that is not replayed from a CUDA graph tells `profiler` what each layer took."""
        for context in self._contexts.values():
            context.profiler = profiler

    def compiled_kernels(self) -> bytes | None:
        """TensorRT-RTX's cache, once the network has run."""
        return None if self._kernel_cache is None else bytes(self._kernel_cache.serialize())

    def close(self) -> None:
        # In this order: each object must be freed before the one that made it.
        self._contexts.clear()
        self._config = None
        self._kernel_cache = None
        self._engine = None
        self._runtime = None


def _matching_library(folder: EngineFolder, gpu: Gpu) -> Library:
    """The library that built the plan. Both sides of a mismatch are named here, as TensorRT would name neither."""
    manifest = folder.manifest
    plan = manifest.plan
    built_for = manifest.gpu
    if plan is None:
        command = folder.rebuild_hint
        if manifest.request is not None and manifest.request.backend not in ("auto", "tensorrt"):
            command += " --backend tensorrt"  # a rebuild would otherwise repeat the folder's last request
        raise EngineError(f"{folder.path} has no TensorRT plan yet. {command}")

    def mismatch(difference: str) -> EngineError:
        target = f" for {built_for.name} (compute capability {built_for.capability})" if built_for else ""
        return EngineError(
            f"{folder.path / PLAN} was built by {TITLES[plan.library]} {plan.version} on {manifest.platform}{target}, "
            f"but {difference}. {folder.rebuild_hint}"
        )

    if manifest.platform != machine.platform_name():
        raise mismatch(f"this machine is {machine.platform_name()} with {gpu.name}")
    # A TensorRT-RTX plan serves every RTX card; a TensorRT plan serves one architecture.
    if plan.library == "tensorrt" and built_for:
        if built_for.capability != gpu.capability:
            raise mismatch(f"this machine has {gpu.name} (compute capability {gpu.capability})")
        # TensorRT itself only warns of this, and the plan may then be slow or wrong.
        if built_for.multiprocessors not in (None, gpu.multiprocessors):
            cause = " (another module, or another power mode)" if gpu.integrated else ""
            raise mismatch(
                f"that had {built_for.multiprocessors} multiprocessors and this GPU has {gpu.multiprocessors}{cause}"
            )
    library = load_library(plan.library)
    if library.version != plan.version:
        raise mismatch(f"this machine has {library.title}")
    return library
