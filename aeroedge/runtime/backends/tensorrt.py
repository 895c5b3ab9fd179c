"""Running a TensorRT plan."""

from collections.abc import Callable
from typing import Any

from aeroedge.core.errors import DeviceError, EngineError
from aeroedge.core.manifest import PLAN, EngineFolder, Gpu
from aeroedge.runtime import machine
from aeroedge.runtime.backends.tensorrt_library import TITLES, Library, load_library


class TensorRtNetwork:
    capturable = True

    def __init__(self, folder: EngineFolder, gpu: Gpu) -> None:
        self._library = library = _matching_library(folder, gpu)
        self._contexts: dict[int, Any] = {}
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(folder.file(PLAN).read_bytes())
        if self._engine is None:
            raise EngineError(
                f"{library.title} cannot load {folder.path / PLAN} on {gpu.name}: {library.take_errors()}\n"
                + folder.rebuild_hint
            )
        for name, shape in folder.manifest.contract.shapes.items():
            # The kernels would read and write past their buffers.
            if (found := tuple(self._engine.get_tensor_shape(name))) != shape:
                raise EngineError(f"The plan's {name} is {found}; the manifest says {shape}. {folder.rebuild_hint}")

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        context = self._contexts[stream] = self._engine.create_execution_context()
        if context is None or not all(context.set_tensor_address(name, at) for name, at in addresses.items()):
            raise DeviceError(
                f"TensorRT cannot set up the engine: {self._library.take_errors()}\n"
                "Free some GPU memory, or build with a smaller input."
            )

        def enqueue() -> None:
            if not self._contexts[stream].execute_async_v3(stream):
                raise DeviceError(f"TensorRT cannot run the engine: {self._library.take_errors()}")

        return enqueue

    def close(self) -> None:
        # Contexts must go before their engine, and the engine before its runtime.
        self._contexts.clear()
        self._engine = None
        self._runtime = None


def _matching_library(folder: EngineFolder, gpu: Gpu) -> Library:
    """The library that built the plan. Both sides of a mismatch are named here, as TensorRT would name neither."""
    manifest, plan = folder.manifest, folder.manifest.plan
    if plan is None:
        raise EngineError(f"{folder.path} was built for {manifest.backend}, with no plan. {folder.rebuild_hint}")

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
    library = load_library(plan.library)
    if library.version != plan.version:
        raise mismatch(f"this machine has {library.title}")
    return library
