"""The CUDA driver: checked calls, and the context that they run in.

Throughout this package, `owner` is an ExitStack that frees a GPU resource when it closes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from aeroedge.core.errors import DeviceError, first_line
from aeroedge.core.manifest import Gpu

_NAME_BYTES = 256
_BUS_ID_BYTES = 32


def call(function: Any, *arguments: Any) -> Any:
    """Call a driver function and return its one result, if it has one."""
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            remedy = "Close other programs that use the GPU, or build with a smaller input."
        else:
            remedy = (
                "Check that the NVIDIA driver works and that this user may open the GPU (in Docker: --runtime nvidia)."
            )
        raise DeviceError(f"{function.__name__} failed with {status.name}. {remedy}")
    return results[0] if results else None


@contextmanager
def current(context: int) -> Iterator[None]:
    """Make a context current on this thread, then put back whatever was: PyCUDA's, torch's or none."""
    call(cu.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        call(cu.cuCtxPopCurrent)


def release(context: int, owner: ExitStack) -> None:
    """Free all that `owner` holds, from any thread."""
    with current(context):
        owner.close()


def new_stream(owner: ExitStack) -> int:
    """Non-blocking, so that it neither waits for the application's default stream nor holds it up."""
    stream = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    owner.callback(call, cu.cuStreamDestroy, stream)
    return stream


def new_waiter(owner: ExitStack, stream: int) -> Callable[[], None]:
    """A call that sleeps until the stream's work is done. For one thread at a time.

    cuStreamSynchronize would spin a core, unless we changed the flags of a context that we may share.
    """
    flags = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
    event = call(cu.cuEventCreate, flags)
    owner.callback(call, cu.cuEventDestroy, event)

    def wait() -> None:
        call(cu.cuEventRecord, event, stream)
        call(cu.cuEventSynchronize, event)

    return wait


@cache
def _primary_context(ordinal: int) -> int:
    """Retained once and kept, since lent frames may outlive every detector."""
    return int(call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal)))


class Device:
    """The first visible GPU; CUDA_VISIBLE_DEVICES chooses among several.

    With `share_current_context`, a context that the caller has made current (PyCUDA's) is used in place of the
    primary one, so that its arrays can be read where they are.
    """

    ordinal = 0

    def __init__(self, share_current_context: bool) -> None:
        try:
            call(cu.cuInit, 0)
        except RuntimeError as error:  # the bindings raise when there is no driver library at all
            raise DeviceError(
                f"This machine has an NVIDIA GPU, but its driver cannot be loaded ({first_line(error)}). "
                "Install the driver; in Docker, pass --runtime nvidia."
            ) from error
        handle = call(cu.cuDeviceGet, self.ordinal)
        self.gpu = _describe(handle)
        self.cuda_major: int = call(cu.cuDriverGetVersion) // 1000  # 12060 is CUDA 12.6
        shared_context = _current_context_on(handle) if share_current_context else None
        self.context = shared_context or _primary_context(self.ordinal)

    def pci_bus_id(self) -> str:
        handle = call(cu.cuDeviceGet, self.ordinal)
        return _from_c_string(call(cu.cuDeviceGetPCIBusId, _BUS_ID_BYTES, handle))


def _describe(handle: Any) -> Gpu:
    def attribute(which: Any) -> int:
        return call(cu.cuDeviceGetAttribute, which, handle)

    attributes = cu.CUdevice_attribute
    major = attribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    minor = attribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    return Gpu(
        name=_from_c_string(call(cu.cuDeviceGetName, _NAME_BYTES, handle)),
        capability=f"{major}.{minor}",
        integrated=bool(attribute(attributes.CU_DEVICE_ATTRIBUTE_INTEGRATED)),
        multiprocessors=attribute(attributes.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
    )


def _current_context_on(handle: Any) -> int | None:
    """This thread's current context, if it has one and that is on this GPU."""
    context = int(call(cu.cuCtxGetCurrent))
    if context and int(call(cu.cuCtxGetDevice)) == int(handle):
        return context
    return None


def _from_c_string(buffer: bytes) -> str:
    return buffer.split(b"\0")[0].decode()
