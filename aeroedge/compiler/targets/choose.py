"""Choosing what to build for on this machine."""

from pathlib import Path

from aeroedge.compiler.targets.base import Target
from aeroedge.compiler.targets.cuda import CudaTarget
from aeroedge.compiler.targets.openvino import OpenVinoTarget
from aeroedge.compiler.targets.tensorrt import TensorRtTarget
from aeroedge.core.errors import InputError
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Request
from aeroedge.core.progress import Progress
from aeroedge.runtime import machine
from aeroedge.runtime.backends import openvino
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.backends.tensorrt_library import has_library


class PreparingTarget(Target):
    """For a build that prepares for TensorRT on another machine. Its own engine only lets the folder run here."""

    compares_engines = False

    def __init__(self) -> None:
        super().__init__("onnxruntime", cpu_fallback=True)


def choose_targets(request: Request, has_recipe: bool, timing_cache: Path | None, progress: Progress) -> list[Target]:
    """The usual one first, then any that `auto` may find to be faster."""
    backend = request.backend
    if request.precision == "bf16" and not (backend == "openvino" and openvino.has_bf16()):
        raise InputError(
            f"bf16 needs {option('backend', 'openvino')}, and a CPU that has it. Use {option('precision', 'auto')}."
        )
    if backend == "openvino":
        return [OpenVinoTarget()]
    if backend != "auto" and backend != "tensorrt":
        return [Target(backend) if backend in CPU_BACKENDS else CudaTarget(backend)]

    has_gpu = machine.has_nvidia_gpu()
    if backend == "auto" and not has_gpu:
        return _cpu_fallbacks(request)
    has_tensorrt = has_library(has_gpu)
    # A recipe is for a board that may be elsewhere, so it compiles here only if it can. Without a recipe, either a GPU
    # or TensorRT shows that the user means to compile here, and the lack of the other may then be an error.
    compiles_here = (has_gpu and has_tensorrt) if has_recipe else (has_gpu or has_tensorrt)
    if backend == "tensorrt" and not compiles_here:
        return [PreparingTarget()]
    return [TensorRtTarget(has_gpu, request.workspace_mb, timing_cache, progress)]


def _cpu_fallbacks(request: Request) -> list[Target]:
    targets = [Target("onnxruntime", cpu_fallback=True)]
    if request.precision == "auto" and openvino.is_installed():
        targets.append(OpenVinoTarget(cpu_fallback=True))
    return targets
