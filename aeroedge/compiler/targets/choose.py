"""Choosing what to build for on this machine."""

from dataclasses import dataclass
from typing import Literal, get_args

from aeroedge.core.errors import InputError
from aeroedge.core.manifest import Backend, Gpu, Precision
from aeroedge.runtime import machine
from aeroedge.runtime.backends import openvino
from aeroedge.runtime.backends.select import CPU_BACKENDS, check_backend, open_device
from aeroedge.runtime.backends.tensorrt_library import Library, find_library


@dataclass(frozen=True)
class Target:
    backend: Backend
    precision: Precision
    cpu_fallback: bool
    gpu: Gpu | None
    library: Library | None
    alternatives: tuple[tuple[Backend, Precision], ...]  # what `auto` may find to be faster


def choose_target(backend: Backend | Literal["auto"], precision: Precision | Literal["auto"]) -> Target:
    if precision not in ("auto", *get_args(Precision)):
        raise InputError(f"Unknown precision {precision!r}. Use auto, {', '.join(get_args(Precision))}.")
    has_gpu = backend not in CPU_BACKENDS and machine.has_nvidia_gpu()
    cpu_fallback = backend == "auto" and not has_gpu
    if backend == "auto":
        backend = "tensorrt" if has_gpu else "onnxruntime"
    check_backend(backend)
    on_cpu = backend in CPU_BACKENDS
    library = find_library(has_gpu) if backend == "tensorrt" else None
    builds_blind = library is not None and not has_gpu  # TensorRT-RTX alone
    gpu = None if on_cpu or builds_blind else open_device(backend).gpu
    if precision == "bf16" and not (backend == "openvino" and openvino.has_bf16()):
        raise InputError("bf16 needs --backend openvino, and a CPU that has it. Use --precision auto.")
    if precision != "auto":
        return Target(backend, precision, cpu_fallback, gpu, library, ())
    with_openvino = backend == "openvino" or (cpu_fallback and openvino.is_installed())
    worth_trying: dict[tuple[Backend, Precision], bool] = {
        ("tensorrt", "int8"): backend == "tensorrt",  # ONNX Runtime and torch only simulate INT8
        ("openvino", "fp32"): with_openvino and cpu_fallback,
        ("openvino", "bf16"): with_openvino and openvino.has_bf16(),
        ("openvino", "int8"): with_openvino,
    }
    alternatives = [kind for kind, is_worth in worth_trying.items() if is_worth]
    return Target(backend, "fp32" if on_cpu else "fp16", cpu_fallback, gpu, library, tuple(alternatives))
