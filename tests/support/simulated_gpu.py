"""The CUDA driver API, simulated as harshly as its documentation allows.

Queued work does not run until something waits for it. A graph replays the arguments that it captured. New memory holds
NaNs. Mapped host memory has another address on the GPU, and a kernel may use only that one. Every address is checked,
when the work runs, against the live allocations of the right context. Methods named cu... are the driver's; a
parameter is a 64-bit word unless it is annotated.
"""

import ctypes
import itertools
import mmap
import struct
import tempfile
import threading
import time
from collections import Counter, deque
from ctypes import c_char_p, c_int, c_uint
from dataclasses import dataclass, field

from tests.support.native import host_kernels

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND, NOT_READY = 1, 201, 400, 500, 600
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901
PRIMARY_CONTEXT = 0x1000
_THREAD_LOCAL_CAPTURE, _NON_BLOCKING, _BLOCKING_SYNC, _DISABLE_TIMING = 1, 1, 1, 2

_libc = ctypes.CDLL(None)
_handles = itertools.count(0x2000, 16)


class CudaError(Exception):
    def __init__(self, code):
        self.code = code


@dataclass
class Allocation:
    size: int
    on_host: bool
    context: int
    pooled: bool = False  # as from cudaMallocAsync, which reports no context
    to_device: int = 0  # from an address in it to the GPU's address for the same byte
    mapping: mmap.mmap | None = None


@dataclass
class Stream:
    context: int
    non_blocking: bool = False
    queue: deque = field(default_factory=deque)
    queued: int = 0
    capture: list | None = None
    capture_thread: int | None = None
    capture_broken: bool = False

    def run_until(self, position):
        while self.queued - len(self.queue) < position:
            self.queue.popleft()()


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


class SimulatedGpu:
    def __init__(self, integrated):
        self.integrated = integrated
        self.name, self.capability = ("Simulated Orin", (8, 7)) if integrated else ("Simulated RTX", (8, 9))
        self.multiprocessors = 8 if integrated else 128
        self.driver_version = 13020
        self.lock = threading.RLock()
        self.calls = Counter()
        self.failing = {}  # function name -> the error that it returns
        self.violations = []
        self.copied_bytes = []  # the size of each copy that has run
        self.frame_addresses = []  # where each preprocess launch read its first channel
        self.allocations, self.streams, self.events, self.graphs, self.modules, self.functions = {}, {}, {}, {}, {}, {}
        self.timed_events, self.blocking_events, self.event_times_s = set(), set(), {}
        self.spinning_waits = 0  # those that would keep a core busy
        self.egl_images, self.egl_resources = {}, {}  # an image's CUeglFrame and memory; a resource's image
        self._default_streams = {}
        self._thread = threading.local()

    # For tests and the other doubles.

    @property
    def stack(self):
        return self._thread.__dict__.setdefault("stack", [])

    @property
    def context(self):
        if not self.stack:
            raise CudaError(INVALID_CONTEXT)
        return self.stack[-1]

    def live_objects(self):
        return sum(map(len, (self.allocations, self.streams, self.events, self.graphs, self.modules)))

    def frames_in_flight(self):
        return sum(bool(stream.queue) for stream in self.streams.values())

    def stream(self, handle):
        if handle in (0, 1, 2):
            return self._default_streams.setdefault(self.context, Stream(self.context))
        if handle not in self.streams or self.streams[handle].context != self.context:
            raise CudaError(INVALID_HANDLE)
        return self.streams[handle]

    def enqueue(self, handle, work):
        stream = self.stream(handle)
        if stream.capture is not None:
            stream.capture.append(work)
        else:
            stream.queue.append(work)
            stream.queued += 1

    def allocation_at(self, address, size=1):
        found = (a for start, a in self.allocations.items() if start <= address <= start + a.size - size)
        return next(found, None)

    def device_address(self, address):
        return address + self.allocation_at(address).to_device

    def check_reachable(self, address, size, context, by_a_kernel=True):
        allocation = self.allocation_at(address, size)
        assert allocation, f"{size} bytes at {address:#x} are freed, pageable or past the end of an allocation"
        assert allocation.context == context, f"{address:#x} belongs to another context"
        assert not (by_a_kernel and allocation.to_device), f"{address:#x} is the host's address, and not the GPU's"

    def forbid_during_capture(self):
        for stream in self.streams.values():
            if stream.capture_thread == threading.get_ident():
                stream.capture_broken = True
                raise CudaError(CAPTURE_UNSUPPORTED)

    # Device and contexts.

    def cuInit(self, flags: c_uint):
        pass

    def cuDriverGetVersion(self, out):
        _put(out, self.driver_version, c_int)

    def cuDeviceGet(self, out, ordinal: c_int):
        _put(out, ordinal, c_int)

    def cuDeviceGetName(self, out, length: c_int, device: c_int):
        ctypes.memmove(out, self.name.encode() + b"\0", len(self.name) + 1)

    def cuDeviceGetPCIBusId(self, out, length: c_int, device: c_int):
        ctypes.memmove(out, b"ffff:ff:00.0\0", 13)

    def cuDeviceGetAttribute(self, out, attribute: c_int, device: c_int):
        _put(
            out,
            {16: self.multiprocessors, 18: self.integrated, 75: self.capability[0], 76: self.capability[1]}[attribute],
            c_int,
        )

    def cuDevicePrimaryCtxRetain(self, out, device: c_int):
        _put(out, PRIMARY_CONTEXT)

    def cuCtxGetCurrent(self, out):
        _put(out, self.stack[-1] if self.stack else 0)

    def cuCtxGetDevice(self, out):
        _put(out, 0 * self.context, c_int)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent(self, out):
        _put(out, self.context)
        self.stack.pop()

    # Memory.

    def _check_allocation(self, size):
        self.forbid_during_capture()
        if not size:
            raise CudaError(INVALID_VALUE)
        return self.context

    def _free(self, address, on_host):
        self.forbid_during_capture()
        allocation = self.allocations.pop(address)
        assert (allocation.on_host, allocation.context) == (on_host, self.context)
        ctypes.memset(address, 0xFF, allocation.size)
        return allocation

    def cuMemAlloc(self, out, size):
        allocation, address = Allocation(size, False, self._check_allocation(size)), ctypes.c_void_p()
        _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(256), ctypes.c_size_t(size))
        ctypes.memset(address, 0xFF, size)
        self.allocations[address.value] = allocation
        _put(out, address.value)

    def cuMemHostAlloc(self, out, size, flags: c_uint):
        assert flags & 2, "the GPU can reach only mapped host memory"
        context = self._check_allocation(size)
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            for_host, for_gpu = mmap.mmap(file.fileno(), size), mmap.mmap(file.fileno(), size)
        host, device = (ctypes.addressof(ctypes.c_char.from_buffer(one)) for one in (for_host, for_gpu))
        ctypes.memset(host, 0xFF, size)
        self.allocations[host] = Allocation(size, True, context, to_device=device - host, mapping=for_host)
        self.allocations[device] = Allocation(size, True, context, mapping=for_gpu)
        _put(out, host)

    def cuMemFree(self, address):
        self._free(address, on_host=False)
        _libc.free(ctypes.c_void_p(address))

    def cuMemFreeHost(self, address):
        allocation = self._free(address, on_host=True)
        assert allocation.to_device, "it is freed by the host's address"
        del self.allocations[address + allocation.to_device]

    def cuMemHostGetDevicePointer(self, out, address, flags: c_uint):
        self.check_reachable(address, 1, self.context, by_a_kernel=False)
        _put(out, self.device_address(address))

    def cuPointerGetAttributes(self, count: c_uint, attributes, outs, address):
        found = self.allocation_at(address)
        for attribute, out in zip(
            *((kind * count).from_address(at) for kind, at in ((c_int, attributes), (ctypes.c_uint64, outs))),
            strict=True,
        ):
            if attribute == 1:
                _put(out, found.context if found and not found.pooled else 0)
            elif attribute == 3:
                _put(out, self.device_address(address) if found else 0)
            else:  # the memory's type, or its device
                _put(out, {2: 2 - found.on_host, 9: 0}[attribute] if found else 0, c_int)

    def _copy(self, stream, target, source, size, ends):
        def work():
            for address, context in ends:
                self.check_reachable(address, size, context, by_a_kernel=False)
            ctypes.memmove(target, source, size)
            self.copied_bytes.append(size)

        self.enqueue(stream, work)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        ends = [(target, self.context)]
        if self.allocation_at(source):
            ends.append((source, self.context))
        else:  # pageable memory is staged before the call returns
            self.forbid_during_capture()
            source = ctypes.string_at(source, size)
        self._copy(stream, target, source, size, ends)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._copy(stream, target, source, size, [(source, self.context)])

    def cuMemcpyPeerAsync(self, target, target_context, source, source_context, size, stream):
        self._copy(stream, target, source, size, [(target, target_context), (source, source_context)])

    def cuMemcpyDtoH(self, target, source, size):
        self.check_reachable(source, size, self.context)
        ctypes.memmove(target, source, size)

    def cuMemcpy2DUnaligned(self, described):
        """From the device to the host only. CUDA_MEMCPY2D is sixteen fields of eight bytes."""
        fields = (ctypes.c_uint64 * 16).from_address(described)
        source, source_pitch, target, target_pitch, width, height = (fields[at] for at in (4, 6, 10, 13, 14, 15))
        assert (fields[2], fields[9]) == (2, 1) and width <= min(source_pitch, target_pitch)
        for row in range(height):
            self.cuMemcpyDtoH(target + row * target_pitch, source + row * source_pitch, width)

    def cuMemcpy2DAsync(self, described, stream):
        """From pinned memory to the device only."""
        fields = (ctypes.c_uint64 * 16).from_address(described)
        source, source_pitch, target, target_pitch, width, height = (fields[at] for at in (3, 6, 11, 13, 14, 15))
        assert (fields[2], fields[9]) == (1, 2) and width <= min(source_pitch, target_pitch)
        assert self.allocation_at(source), "pageable memory would make the call wait"
        for row in range(height):
            self.cuMemcpyHtoDAsync(target + row * target_pitch, source + row * source_pitch, width, stream)

    # EGL images. Their memory is reachable only while they are registered.

    def cuGraphicsEGLRegisterImage(self, out, image, flags: c_uint):
        assert self.context and image not in self.egl_resources.values()
        _put(out, handle := next(_handles))
        self.egl_resources[handle] = image
        self.allocations |= self.egl_images[image][1]

    def cuGraphicsResourceGetMappedEglFrame(self, out, resource, index: c_uint, level: c_uint):
        frame = self.egl_images[self.egl_resources[resource]][0]
        ctypes.memmove(out, frame, len(frame))

    def cuGraphicsUnregisterResource(self, resource):
        memory = self.egl_images[self.egl_resources.pop(resource)][1]
        if self.context and not self.egl_resources:
            for address in memory:
                del self.allocations[address]

    # Streams and events.

    def cuStreamCreate(self, out, flags: c_uint):
        _put(out, handle := next(_handles))
        self.streams[handle] = Stream(self.context, flags == _NON_BLOCKING)

    def cuStreamDestroy(self, handle):
        assert not self.stream(handle).queue, "a stream was destroyed with work that nobody waited for"
        del self.streams[handle]

    def cuStreamSynchronize(self, handle):
        self.forbid_during_capture()
        self.spinning_waits += 1
        stream = self.stream(handle)
        stream.run_until(stream.queued)

    def cuEventSynchronize(self, handle):
        self.forbid_during_capture()
        self.spinning_waits += handle not in self.blocking_events
        stream, position = self.events[handle]
        stream.run_until(position)

    def cuEventCreate(self, out, flags: c_uint):
        _put(out, handle := next(_handles))
        self.events[handle] = Stream(self.context), 0
        if not flags & _DISABLE_TIMING:
            self.timed_events.add(handle)
        if flags & _BLOCKING_SYNC:
            self.blocking_events.add(handle)

    def cuEventDestroy(self, handle):
        del self.events[handle]

    def cuEventRecord(self, handle, stream):
        stream = self.stream(stream)
        if self.events[handle][0].context != stream.context:
            raise CudaError(INVALID_HANDLE)
        self.event_times_s.pop(handle, None)
        if handle in self.timed_events:
            stream.queue.append(lambda: self.event_times_s.update({handle: time.perf_counter()}))
            stream.queued += 1
        self.events[handle] = stream, stream.queued

    def cuEventElapsedTime(self, out, start, end):
        if not {start, end} <= self.event_times_s.keys():
            raise CudaError(NOT_READY)
        _put(out, (self.event_times_s[end] - self.event_times_s[start]) * 1e3, ctypes.c_float)

    def cuStreamWaitEvent(self, stream, handle, flags: c_uint):
        producer, position = self.events[handle]
        self.enqueue(stream, lambda: producer.run_until(position))

    # Graphs.

    def cuStreamBeginCapture(self, handle, mode: c_int):
        stream = self.stream(handle)
        assert stream.non_blocking and mode == _THREAD_LOCAL_CAPTURE, "this capture would disturb other threads"
        stream.capture, stream.capture_thread, stream.capture_broken = [], threading.get_ident(), False

    def cuStreamEndCapture(self, handle, out):
        stream = self.stream(handle)
        captured, stream.capture, stream.capture_thread = stream.capture, None, None
        if stream.capture_broken:
            raise CudaError(CAPTURE_INVALIDATED)
        _put(out, graph := next(_handles))
        self.graphs[graph] = captured

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        _put(out, executable := next(_handles))
        self.graphs[executable] = list(self.graphs[graph])

    def cuGraphLaunch(self, executable, stream):
        for work in self.graphs[executable]:
            self.enqueue(stream, work)

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    cuGraphExecDestroy = cuGraphDestroy

    # Kernels. NVRTC's real cubin is loaded; the same source, compiled for the host, is what runs.

    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF", "not a cubin"
        (section_table_at,) = struct.unpack("<Q", ctypes.string_at(image + 40, 8))
        _put(out, handle := next(_handles))
        self.modules[handle] = self.context, ctypes.string_at(image, section_table_at)

    def cuModuleUnload(self, handle):
        del self.modules[handle]

    def cuModuleGetFunction(self, out, module, name: c_char_p):
        if b".text." + name + b"\0" not in self.modules[module][1]:
            raise CudaError(NOT_FOUND)
        _put(out, handle := next(_handles))
        self.functions[handle] = module, name.decode()

    def cuLaunchKernel(
        self, function, blocks: c_uint, grid_y: c_uint, grid_z: c_uint, block: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream, parameters, extra,
    ):  # fmt: skip
        (module, name), context = self.functions[function], self.context
        assert (grid_y, grid_z, block_y, block_z, shared_bytes, extra) == (1, 1, 1, 1, 0, 0), "not simulated"
        if not blocks or not 0 < block <= 1024 or self.modules[module][0] != context:
            raise CudaError(INVALID_VALUE)
        get_sizes = host_kernels()[f"sizes_{name}"]
        get_sizes.restype = c_char_p
        addresses = (ctypes.c_uint64 * len(sizes := get_sizes())).from_address(parameters)
        frozen = [ctypes.string_at(address, size) for address, size in zip(addresses, sizes, strict=True)]

        def work():
            assert module in self.modules, "the kernel's module was unloaded"
            pointers = [int.from_bytes(value, "little") for value in frozen if len(value) == 8]
            for pointer in pointers:
                self.check_reachable(pointer, 1, context)
            if name == "preprocess":
                self._check_frame(pointers[0], context)
            ran = host_kernels()[f"run_{name}"](blocks, block, (c_char_p * len(frozen))(*frozen))
            assert ran, f"the threads of {name} did not all reach the same barriers"

        self.enqueue(stream, work)

    def _check_frame(self, job, context):
        *channels, height, width, chroma_h, chroma_w = struct.unpack("<QiiQiiQii4i", ctypes.string_at(job, 64))
        if channels[0]:  # a warm-up has no frame
            self.frame_addresses.append(channels[0])
            for index, (rows, columns) in enumerate([(height, width), *[(chroma_h, chroma_w)] * 2]):
                data, row_step, pixel_step = channels[3 * index : 3 * index + 3]
                for corner in (0, (rows - 1) * row_step + (columns - 1) * pixel_step):
                    self.check_reachable(data + corner, 1, context)
