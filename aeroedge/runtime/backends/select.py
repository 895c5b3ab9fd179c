"""From a backend's name to its device and its networks. Each library is imported only when it is chosen."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, get_args

from aeroedge.core.errors import DeviceError, EngineError, InputError, require
from aeroedge.core.manifest import EngineFolder, StoredNetwork
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Backend
from aeroedge.runtime import machine
from aeroedge.runtime.backends import openvino
from aeroedge.runtime.backends.base import DeviceNetwork, HostNetwork
from aeroedge.runtime.graph_files import stored_graph

if TYPE_CHECKING:
    from aeroedge.runtime.cuda.driver import Device

CPU_BACKENDS = ("onnxruntime", "openvino", "torch")


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise InputError(f"Unknown backend {backend!r}. Use one of {', '.join(get_args(Backend))}.")


def host_network(backend: str, model: bytes, bf16: bool = False) -> HostNetwork:
    """Load a serialised ONNX model on one of the CPU backends. Only OpenVINO has bf16."""
    if backend == "onnxruntime":
        from aeroedge.runtime.backends.onnxruntime import cpu_network

        return cpu_network(model)
    if backend == "openvino":
        return openvino.cpu_network(model, bf16)
    require("torch", "torch")
    from aeroedge.runtime.backends.torch import cpu_network as torch_network

    return torch_network(model)


def host_loader(backend: str, folder: EngineFolder, stored: StoredNetwork) -> Callable[[], HostNetwork]:
    """A call that loads one of the folder's networks on a CPU backend.

    The file is read now, since a rebuild may have replaced the folder by the time of that call.
    """
    manifest = folder.manifest
    bf16 = manifest.precision == "bf16"
    if backend == "openvino":
        _check_openvino_can_run(folder)
        if stored.blob and manifest.blob_for == openvino.blob_target():
            blob = folder.file(stored.blob).read_bytes()
            return partial(openvino.blob_network, blob, bf16)
    model = stored_graph(folder, stored.graph)
    if backend == "onnxruntime" and manifest.precision in ("fp16", "int8"):
        from aeroedge.runtime.widening import widened

        # Its CPU provider, in JetPack 6's version 1.23, computes Q/DQ between FP16 layers wrongly.
        model = widened(model)
    return partial(host_network, backend, model, bf16)


def parallel_openvino_networks(folder: EngineFolder, stored: StoredNetwork) -> list[HostNetwork]:
    """Several instances of one of the folder's networks, to be run at the same time from different threads."""
    _check_openvino_can_run(folder)
    model = stored_graph(folder, stored.graph)
    return openvino.parallel_networks(model, bf16=folder.manifest.precision == "bf16")


def _check_openvino_can_run(folder: EngineFolder) -> None:
    """INT8 for any other backend has signed inputs, which overflow the sums of OpenVINO's AVX2 kernels."""
    manifest = folder.manifest
    if manifest.precision == "int8" and manifest.backend != "openvino":
        raise EngineError(
            f"{folder.path} is INT8 for {manifest.backend}, which OpenVINO would compute wrongly. "
            f"{folder.rebuild_hint} --backend openvino"
        )


def open_device(backend: Backend) -> "Device":
    """The GPU, with the CUDA context that this backend needs."""
    if not machine.has_nvidia_gpu():
        raise DeviceError(
            f"The {backend} backend needs an NVIDIA GPU, and none was found. "
            f"To run the same graph on the CPU, use {option('backend', 'onnxruntime')}."
        )
    is_jetpack_6 = machine.is_jetson() and sys.version_info < (3, 12)  # JetPack 7 has Python 3.12 and CUDA 13
    require("cuda.bindings.driver", extra="cuda12" if is_jetpack_6 else "cuda13")
    from aeroedge.runtime.cuda.driver import Device

    # TensorRT works in any context. Torch and ONNX Runtime switch to the primary one, so they must start there.
    return Device(share_current_context=backend == "tensorrt")


def device_loader(
    backend: str, folder: EngineFolder, stored: StoredNetwork, device: "Device"
) -> Callable[[], DeviceNetwork]:
    """A call that loads one of the folder's networks on a GPU backend. Make the device's context current first."""
    if backend == "tensorrt":
        from aeroedge.runtime.backends.tensorrt import TensorRtNetwork

        return partial(TensorRtNetwork, folder, stored, device.gpu)
    model = stored_graph(folder, stored.graph)
    if backend == "onnxruntime-cuda":
        from aeroedge.runtime.backends.onnxruntime import OrtCudaNetwork

        return partial(OrtCudaNetwork, model, stored.contract, device.ordinal)
    require("torch", "torch")
    from aeroedge.runtime.backends.torch import TorchCudaNetwork

    return partial(TorchCudaNetwork, model, stored.contract, device.ordinal)
