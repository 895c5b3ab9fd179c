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
        self._library = library = _matching_library(folder, gpu)
        self._contexts: dict[int, Any] = {}
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(folder.file(stored.plan).read_bytes())
        if self._engine is None:
            raise EngineError(
                f"{library.title} cannot load {folder.path / stored.plan} on {gpu.name}: {library.take_errors()}\n"
                + folder.rebuild_hint
            )
        self._check_tensors(folder, stored)
        self._config = self._kernel_cache = None
        if library.is_rtx:  # it compiles its kernels as each context is made, unless a cache has them
            self._config = self._engine.create_runtime_config()
            self._kernel_cache = self._config.create_runtime_cache()
            if folder.is_intact(KERNEL_CACHE):  # it turns down one from another GPU or driver
                self._kernel_cache.deserialize(folder.file(KERNEL_CACHE).read_bytes())
            self._config.set_runtime_cache(self._kernel_cache)

    def _check_tensors(self, folder: EngineFolder, stored: StoredNetwork) -> None:
        """With another shape or type, the kernels would read and write past their buffers."""
        data_types = self._library.trt.DataType
        for name, shape in stored.contract.shapes.items():
            data_type = data_types.HALF if stored.contract.dtypes[name] == np.float16 else data_types.FLOAT
            found_shape, found_type = tuple(self._engine.get_tensor_shape(name)), self._engine.get_tensor_dtype(name)
            if (found_shape, found_type) != (shape, data_type):
                raise EngineError(
                    f"The plan's {name} is {found_shape} of {found_type.name}; "
                    f"the manifest says {shape} of {data_type.name}. {folder.rebuild_hint}"
                )

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        settings = [] if self._config is None else [self._config]
        context = self._contexts[stream] = self._engine.create_execution_context(*settings)
        if context is None or not all(context.set_tensor_address(name, at) for name, at in addresses.items()):
            raise DeviceError(
                f"TensorRT cannot set up the engine: {self._library.take_errors()}\n"
                "Free some GPU memory, or build with a smaller input."
            )

        def enqueue() -> None:
            if not self._contexts[stream].execute_async_v3(stream):
                raise DeviceError(f"TensorRT cannot run the engine: {self._library.take_errors()}")

        return enqueue

    def describe_layers(self) -> str:
        """TensorRT's own JSON."""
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
        # Each must go before what it was made from.
        self._contexts.clear()
        self._config = None
        self._kernel_cache = None
        self._engine = None
        self._runtime = None


def _matching_library(folder: EngineFolder, gpu: Gpu) -> Library:
    """The library that built the plan. Both sides of a mismatch are named here, as TensorRT would name neither."""
    manifest, plan = folder.manifest, folder.manifest.plan
    if plan is None:
        was_for_another = manifest.request is not None and manifest.request.backend not in ("auto", "tensorrt")
        option = " --backend tensorrt" if was_for_another else ""
        raise EngineError(f"{folder.path} has no TensorRT plan yet. {folder.rebuild_hint}{option}")

    def mismatch(here: str) -> EngineError:
        target = f" for {manifest.gpu.name} (compute capability {manifest.gpu.capability})" if manifest.gpu else ""
        return EngineError(
            f"{folder.path / PLAN} was built by {TITLES[plan.library]} {plan.version} on {manifest.platform}{target}, "
            f"but {here}. {folder.rebuild_hint}"
        )

    if manifest.platform != machine.platform_name():
        raise mismatch(f"this machine is {machine.platform_name()} with {gpu.name}")
    # A TensorRT-RTX plan serves every RTX card; a TensorRT plan serves one architecture.
    if plan.library == "tensorrt" and manifest.gpu and manifest.gpu.capability != gpu.capability:
        raise mismatch(f"this machine has {gpu.name} (compute capability {gpu.capability})")
    # TensorRT itself only warns of this, and the plan may then be slow or wrong.
    built_with = manifest.gpu.multiprocessors if manifest.gpu else None
    if plan.library == "tensorrt" and built_with not in (None, gpu.multiprocessors):
        power_mode = " (another module, or another power mode)" if gpu.integrated else ""
        raise mismatch(f"that had {built_with} multiprocessors and this GPU has {gpu.multiprocessors}{power_mode}")
    library = load_library(plan.library)
    if library.version != plan.version:
        raise mismatch(f"this machine has {library.title}")
    return library
