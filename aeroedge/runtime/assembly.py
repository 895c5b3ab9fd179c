"""Putting together the pipeline that runs an engine folder."""

from aeroedge.core.errors import EngineError
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.notices import warn
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Backend
from aeroedge.runtime import machine
from aeroedge.runtime.backends.base import HostNetwork, Pipeline
from aeroedge.runtime.backends.select import (
    CPU_BACKENDS,
    check_backend,
    device_loader,
    host_loader,
    open_device,
    parallel_openvino_networks,
)
from aeroedge.runtime.cpu import CpuPipeline, CpuPool
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.overflow import DenseFallback


def open_pipeline(folder: EngineFolder, backend: Backend | None, options: DecodeOptions, *, tile: bool) -> Pipeline:
    """With no `backend`, it runs on the one that the folder was built for."""
    manifest = folder.manifest
    if backend is None and manifest.cpu_fallback and machine.has_nvidia_gpu():
        raise EngineError(
            f"{folder.path} was built on a machine with no GPU, and this one has a GPU. {folder.rebuild_hint}\n"
            f"To run it on the CPU all the same, use {option('backend', 'onnxruntime')}."
        )
    backend = backend or manifest.backend
    check_backend(backend)
    if backend == "openvino" and tile:
        return _openvino_pool(folder, options)
    if backend in CPU_BACKENDS:
        return _cpu_pipeline(folder, backend, options)
    return _cuda_pipeline(folder, backend, options)


def _cpu_pipeline(folder: EngineFolder, backend: Backend, options: DecodeOptions) -> CpuPipeline:
    fallback = None
    if dense := folder.dense_network:
        fallback = DenseFallback(host_loader(backend, folder, dense), dense.contract)
    load_network = host_loader(backend, folder, folder.network)
    return CpuPipeline(load_network(), folder.manifest.contract, options, fallback)


def _openvino_pool(folder: EngineFolder, options: DecodeOptions) -> CpuPool:
    networks = parallel_openvino_networks(folder, folder.network)
    fallback = None
    if dense := folder.dense_network:
        # Each pipeline takes a dense network of its own at its first overflow, so there must be one for each.
        dense_networks = parallel_openvino_networks(folder, dense)
        networks = networks[: len(dense_networks)]
        fallback = DenseFallback[HostNetwork](dense_networks.pop, dense.contract)
    return CpuPool([CpuPipeline(network, folder.manifest.contract, options, fallback) for network in networks])


def _cuda_pipeline(folder: EngineFolder, backend: Backend, options: DecodeOptions) -> Pipeline:
    device = open_device(backend)  # before the import, since it explains a missing GPU or missing CUDA bindings
    from aeroedge.runtime.cuda.pipeline import CudaPipeline

    load_network = device_loader(backend, folder, folder.network, device)
    dense = folder.dense_network
    fallback = None
    if dense and backend == "tensorrt" and not dense.plan:
        warn(
            f"{folder.path} has a sparse head and no dense plan, so crowded frames are cut short. {folder.rebuild_hint}"
        )
    elif dense:
        fallback = DenseFallback(device_loader(backend, folder, dense, device), dense.contract)
    return CudaPipeline(device, load_network, folder.manifest.contract, options, fallback)
