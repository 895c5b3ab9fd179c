"""Compiling the kernels with NVRTC, and launching them."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from importlib.resources import files

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from aeroedge.core.errors import DeviceError, first_line
from aeroedge.runtime import machine
from aeroedge.runtime.cuda.driver import Device, call

Argument = ctypes.c_void_p | ctypes.c_int | ctypes.c_float


def kernel_source() -> str:
    folder = files(__package__) / "kernels"
    names = ("half.cu", "tensors.cu", "job.cu", "preprocess.cu", "decode.cu", "oriented.cu")
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


@cache
def compile_cubin(capability: str) -> bytes:
    """Machine code, not PTX: a driver loads any cubin of its CUDA major version, but no PTX newer than itself."""
    _, program = nvrtc.nvrtcCreateProgram(kernel_source().encode(), b"aeroedge.cu", 0, [], [])
    # Without fused multiply-adds the kernels round as NumPy does.
    options = [f"--gpu-architecture=sm_{capability.replace('.', '')}".encode(), b"--fmad=false", b"--std=c++17"]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(
                f"NVRTC cannot compile the kernels for compute capability {capability}: {log[:-1].decode().strip()}\n"
                "A GPU newer than NVRTC needs a newer one: pip install -U '.[cuda13]' in the aeroedge checkout."
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Program:
    """The kernels, loaded into the current context."""

    def __init__(self, owner: ExitStack, device: Device) -> None:
        remedy = f"In the aeroedge checkout, run: pip install '.[cuda{min(device.cuda_major, 13)}]'"
        if machine.is_jetson():  # where the extras bring no NVRTC
            remedy = (
                "Use JetPack's own: sudo apt install nvidia-jetpack, "
                "and pip uninstall nvidia-cuda-nvrtc nvidia-cuda-nvrtc-cu12"
            )
        try:
            _, major, _ = nvrtc.nvrtcVersion()
        except RuntimeError as error:
            raise DeviceError(f"NVRTC cannot be loaded ({first_line(error)}). {remedy}") from error
        if major > device.cuda_major:
            raise DeviceError(f"NVRTC is from CUDA {major}, and the driver is for CUDA {device.cuda_major}. {remedy}")
        self._module = call(cu.cuModuleLoadData, compile_cubin(device.gpu.capability))
        owner.callback(call, cu.cuModuleUnload, self._module)

    def launcher(
        self, name: str, threads: int, block: int, arguments: Sequence[Argument], stream: int
    ) -> Callable[[], None]:
        """A call that queues kernel `name` with at least `threads` threads, in blocks of `block`."""
        function = call(cu.cuModuleGetFunction, self._module, name.encode())
        parameters = (tuple(argument.value for argument in arguments), tuple(map(type, arguments)))
        blocks = -(-threads // block)
        return partial(call, cu.cuLaunchKernel, function, blocks, 1, 1, block, 1, 1, 0, stream, parameters, 0)
