"""Device memory, and host memory that the GPU can reach. Allocate with the context current."""

import weakref
from contextlib import ExitStack, suppress
from math import prod

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.contract import Contract
from aeroedge.core.errors import DeviceError
from aeroedge.runtime.cuda.driver import call, current


def device_memory(owner: ExitStack, size_bytes: int) -> int:
    """The address of memory that is freed when `owner` closes. It is 256-byte aligned, as TensorRT needs."""
    address = call(cu.cuMemAlloc, size_bytes)
    owner.callback(call, cu.cuMemFree, address)
    return int(address)


def tensor_memory(owner: ExitStack, contract: Contract) -> dict[str, int]:
    """An address for each of the network's tensors."""
    return {name: device_memory(owner, contract.size_bytes(name)) for name in contract.shapes}


class PinnedMemory:
    """Mapped page-locked memory. Arrays made from it keep it alive, so none of them can dangle.

    `host` is its address for the CPU, and `device` its address for kernels.
    """

    def __init__(self, context: int, size_bytes: int) -> None:
        self.context = context
        self.size_bytes = size_bytes
        self.host = int(call(cu.cuMemHostAlloc, size_bytes, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        finalizer = weakref.finalize(self, _free_pinned, context, self.host)
        finalizer.atexit = False  # the driver frees it when the process ends
        self.device = int(call(cu.cuMemHostGetDevicePointer, self.host, 0))
        self.__array_interface__ = {"shape": (size_bytes,), "typestr": "|u1", "data": (self.host, False), "version": 3}

    def planes(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[np.ndarray, ...]:
        """uint8 arrays of these shapes, one after another."""
        memory = np.asarray(self)
        planes = []
        start = 0
        for shape in shapes:
            end = start + prod(shape)
            planes.append(memory[start:end].reshape(shape))
            start = end
        return tuple(planes)


def _free_pinned(context: int, host: int) -> None:
    with suppress(DeviceError), current(context):  # a shared context may be gone, and its memory with it
        call(cu.cuMemFreeHost, host)


def pinned_behind(array: object) -> PinnedMemory | None:
    """The pinned memory that an array is a view of, if any."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, PinnedMemory) else None
