"""From a backend's name to a running pipeline. Each library is imported only when it is chosen."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, get_args

from aeroedge.core.errors import DeviceError, EngineError, InputError, require
from aeroedge.core.manifest import BLOB, MODEL, Backend, EngineFolder
from aeroedge.runtime import machine
from aeroedge.runtime.backends import openvino
from aeroedge.runtime.backends.base import DeviceNetwork, HostNetwork, Pipeline
from aeroedge.runtime.cpu import CpuPipeline, CpuPool
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.graph_files import stored_graph

if TYPE_CHECKING:
    from aeroedge.runtime.cuda.driver import Device

CPU_BACKENDS = ("onnxruntime", "openvino", "torch")


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise InputError(f"Unknown backend {backend!r}. Use one of {', '.join(get_args(Backend))}.")


def open_pipeline(
    folder: EngineFolder, backend: Backend | None, options: DecodeOptions, tile: bool = False
) -> Pipeline:
    manifest = folder.manifest
    if backend is None and manifest.cpu_fallback and machine.has_nvidia_gpu():
        raise EngineError(
            f"{folder.path} was built on a machine with no GPU, and this one has a GPU. {folder.rebuild_hint}\n"
            "To run it on the CPU all the same, choose the backend onnxruntime."
        )
    backend = backend or manifest.backend
    check_backend(backend)
    if backend == "openvino" and tile:
        _check_for_openvino(folder)
        networks = openvino.side_by_side(stored_graph(folder, MODEL), manifest.precision == "bf16")
        return CpuPool(networks, manifest.contract, options)
    if backend in CPU_BACKENDS:
        return CpuPipeline(folder_network(backend, folder), manifest.contract, options)
    device = open_device(backend)
    from aeroedge.runtime.cuda.pipeline import CudaPipeline

    return CudaPipeline(device, device_network(backend, folder, device), manifest.contract, options)


def open_device(backend: Backend) -> "Device":
    if not machine.has_nvidia_gpu():
        raise DeviceError(
            f"The {backend} backend needs an NVIDIA GPU, and none was found. "
            "To run the same graph on the CPU, choose the backend onnxruntime (--backend onnxruntime)."
        )
    require("cuda.bindings.driver", "cuda12" if machine.is_jetson() and sys.version_info < (3, 12) else "cuda13")
    from aeroedge.runtime.cuda.driver import Device

    # TensorRT works in any context. Torch and ONNX Runtime switch to the primary one, so they must start there.
    return Device(share_current_context=backend == "tensorrt")


def folder_network(backend: str, folder: EngineFolder) -> HostNetwork:
    manifest, bf16 = folder.manifest, folder.manifest.precision == "bf16"
    if backend == "openvino":
        _check_for_openvino(folder)
        if manifest.blob_for == openvino.blob_target():
            return openvino.blob_network(folder.file(BLOB).read_bytes(), bf16)
    return host_network(backend, stored_graph(folder, MODEL), bf16)


def _check_for_openvino(folder: EngineFolder) -> None:
    if folder.manifest.precision == "int8" and (built_for := folder.manifest.backend) != "openvino":
        raise EngineError(  # signed inputs overflow AVX2's sums
            f"{folder.path} is INT8 for {built_for}, which OpenVINO would compute wrongly. "
            f"{folder.rebuild_hint} --backend openvino"
        )


def host_network(backend: str, model: bytes, bf16: bool = False) -> HostNetwork:
    if backend == "onnxruntime":
        from aeroedge.runtime.backends.onnxruntime import cpu_network

        return cpu_network(model)
    if backend == "openvino":
        return openvino.cpu_network(model, bf16)
    require("torch", "torch")
    from aeroedge.runtime.backends.torch import cpu_network as torch_network

    return torch_network(model)


def device_network(backend: str, folder: EngineFolder, device: "Device") -> Callable[[], DeviceNetwork]:
    """Loading is put off until the pipeline has made its context current."""
    if backend == "tensorrt":
        from aeroedge.runtime.backends.tensorrt import TensorRtNetwork

        return lambda: TensorRtNetwork(folder, device.gpu)
    model, shapes = stored_graph(folder, MODEL), folder.manifest.contract.shapes
    if backend == "onnxruntime-cuda":
        from aeroedge.runtime.backends.onnxruntime import OrtCudaNetwork

        return lambda: OrtCudaNetwork(model, shapes, device.ordinal)
    require("torch", "torch")
    from aeroedge.runtime.backends.torch import TorchCudaNetwork

    return lambda: TorchCudaNetwork(model, shapes, device.ordinal)
