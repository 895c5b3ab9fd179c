"""Compiling the kernels with NVRTC, and launching them."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from importlib.resources import files
from math import ceil

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from aeroedge.core.errors import DeviceError, first_line
from aeroedge.runtime import machine
from aeroedge.runtime.cuda.driver import Device, call, current

Argument = ctypes.c_void_p | ctypes.c_int | ctypes.c_float

# Compiled as one source, in this order: each file may use those before it.
_KERNEL_FILES = ("half.cu", "tensors.cu", "job.cu", "preprocess.cu", "decode.cu", "oriented.cu")
_NEWEST_CUDA_EXTRA = 13  # the package has the extras cuda12 and cuda13


def kernel_source() -> str:
    folder = files(__package__) / "kernels"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in _KERNEL_FILES)


@cache
def compile_cubin(capability: str) -> bytes:
    """Machine code, not PTX: a driver loads any cubin of its CUDA major version, but no PTX newer than itself."""
    _, program = nvrtc.nvrtcCreateProgram(kernel_source().encode(), b"aeroedge.cu", 0, [], [])
    options = [
        f"--gpu-architecture=sm_{capability.replace('.', '')}".encode(),
        b"--fmad=false",  # without fused multiply-adds the kernels round as NumPy does
        b"--std=c++17",
    ]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(
                f"NVRTC cannot compile the kernels for compute capability {capability}: {_compiler_log(program)}\n"
                "A GPU newer than NVRTC needs a newer one: pip install -U '.[cuda13]' in the aeroedge checkout."
            )
        _, size_bytes = nvrtc.nvrtcGetCUBINSize(program)
        cubin = bytearray(size_bytes)
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _compiler_log(program: object) -> str:
    _, size_bytes = nvrtc.nvrtcGetProgramLogSize(program)
    log = bytearray(size_bytes)
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.rstrip(b"\0").decode().strip()


class Program:
    """The kernels, loaded into the current context."""

    def __init__(self, owner: ExitStack, device: Device) -> None:
        _check_nvrtc(device)
        self._module = call(cu.cuModuleLoadData, compile_cubin(device.gpu.capability))
        owner.callback(call, cu.cuModuleUnload, self._module)

    def launcher(
        self, name: str, arguments: Sequence[Argument], *, threads: int, block_size: int, stream: int
    ) -> Callable[[], None]:
        """A call that queues kernel `name` on `stream`, with enough blocks for `threads` threads."""
        function = call(cu.cuModuleGetFunction, self._module, name.encode())
        grid_xyz = (ceil(threads / block_size), 1, 1)
        block_xyz = (block_size, 1, 1)
        shared_bytes = 0
        values = tuple(argument.value for argument in arguments)
        types = tuple(type(argument) for argument in arguments)
        no_extra = 0
        return partial(
            call, cu.cuLaunchKernel, function, *grid_xyz, *block_xyz, shared_bytes, stream, (values, types), no_extra
        )


def check_kernels_load(device: Device) -> None:
    """Raises DeviceError unless the kernels compile and load on this GPU. No engine runs there without them."""
    with current(device.context), ExitStack() as owner:
        Program(owner, device)


def _check_nvrtc(device: Device) -> None:
    if machine.is_jetson():  # where the extras bring no NVRTC
        remedy = (
            "Use JetPack's own: sudo apt install nvidia-jetpack, "
            "and pip uninstall nvidia-cuda-nvrtc nvidia-cuda-nvrtc-cu12"
        )
    else:
        remedy = f"In the aeroedge checkout, run: pip install '.[cuda{min(device.cuda_major, _NEWEST_CUDA_EXTRA)}]'"
    try:
        _, major, _ = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(f"NVRTC cannot be loaded ({first_line(error)}). {remedy}") from error
    if major > device.cuda_major:
        raise DeviceError(f"NVRTC is from CUDA {major}, and the driver is for CUDA {device.cuda_major}. {remedy}")
