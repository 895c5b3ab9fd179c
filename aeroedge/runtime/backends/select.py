"""From a backend's name to a running pipeline. Each library is imported only when it is chosen."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, get_args

from aeroedge.core.errors import DeviceError, EngineError, InputError, require
from aeroedge.core.manifest import MODEL, EngineFolder, StoredNetwork
from aeroedge.core.notices import warn
from aeroedge.core.prepared import Backend
from aeroedge.runtime import machine
from aeroedge.runtime.backends import openvino
from aeroedge.runtime.backends.base import DeviceNetwork, HostNetwork, Pipeline
from aeroedge.runtime.cpu import CpuPipeline, CpuPool
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.graph_files import stored_graph
from aeroedge.runtime.overflow import DenseFallback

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
    contract, dense = manifest.contract, folder.dense_network
    if backend == "openvino" and tile:
        return _side_by_side(folder, options)
    if backend in CPU_BACKENDS:
        on_host = DenseFallback(host_loader(backend, folder, dense), dense.contract) if dense else None
        return CpuPipeline(host_loader(backend, folder, folder.network)(), contract, options, on_host)
    device = open_device(backend)
    from aeroedge.runtime.cuda.pipeline import CudaPipeline

    load_network = device_loader(backend, folder, folder.network, device)
    if dense and backend == "tensorrt" and not dense.plan:
        warn(
            f"{folder.path} has a sparse head and no dense plan, so crowded frames are cut short. {folder.rebuild_hint}"
        )
        dense = None
    on_device = DenseFallback(device_loader(backend, folder, dense, device), dense.contract) if dense else None
    return CudaPipeline(device, load_network, contract, options, on_device)


def _side_by_side(folder: EngineFolder, options: DecodeOptions) -> CpuPool:
    _check_for_openvino(folder)
    manifest, dense = folder.manifest, folder.dense_network
    bf16 = manifest.precision == "bf16"
    networks = openvino.side_by_side(stored_graph(folder, MODEL), bf16)
    fallback = None
    if dense:  # each pipeline that loads it takes a network of its own
        dense_networks = openvino.side_by_side(stored_graph(folder, dense.graph), bf16)
        fallback = DenseFallback[HostNetwork](dense_networks.pop, dense.contract)
        networks = networks[: len(dense_networks)]
    return CpuPool([CpuPipeline(network, manifest.contract, options, fallback) for network in networks])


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


def host_loader(backend: str, folder: EngineFolder, stored: StoredNetwork) -> Callable[[], HostNetwork]:
    """The file is read now, since a rebuild may have replaced the folder by the time that the network is loaded."""
    manifest, bf16 = folder.manifest, folder.manifest.precision == "bf16"
    if backend == "openvino":
        _check_for_openvino(folder)
        if stored.blob and manifest.blob_for == openvino.blob_target():
            return partial(openvino.blob_network, folder.file(stored.blob).read_bytes(), bf16)
    model = stored_graph(folder, stored.graph)
    if backend == "onnxruntime" and manifest.precision in ("fp16", "int8"):
        from aeroedge.runtime.widening import widened

        # Its CPU provider, in JetPack 6's version 1.23, computes Q/DQ between FP16 layers wrongly.
        model = widened(model)
    return partial(host_network, backend, model, bf16)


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


def device_loader(
    backend: str, folder: EngineFolder, stored: StoredNetwork, device: "Device"
) -> Callable[[], DeviceNetwork]:
    """Loading is put off until the pipeline has made its context current."""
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
