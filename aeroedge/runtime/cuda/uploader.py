"""Getting a frame to where the kernel can read it, with as few copies as its memory allows.

The frame is in          Integrated GPU (Jetson)     Discrete GPU
GPU memory               read in place               read in place
a lent frame             read in place               one upload
an ordinary array        one host copy               one host copy, one upload

A lent frame is one from Detector.lend_frame, which is in pinned memory already.
"""

from contextlib import ExitStack
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.boxes import areas
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.runtime.cuda.arrays import View
from aeroedge.runtime.cuda.driver import Device, call, current, new_waiter
from aeroedge.runtime.cuda.memory import PinnedMemory, device_memory, pinned_behind

_POINTER_ATTRIBUTES = (
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
)
_MIN_RATIO_TO_SKIP_ROWS = 3  # halving blends both rows of each pair


class _SampledRows(NamedTuple):
    """The rows of a plane that resizing reads: the same ones of each group of `group_size`."""

    group_size: int
    in_group: slice


_ALL_ROWS = _SampledRows(group_size=1, in_group=slice(0, 1))


class FrameUploader:
    """The staging buffers for one frame. They grow to the largest frame seen.

    Each method gives the frame's planes as views that a kernel on `stream` can read. They are valid until the next
    call, so call only when the stream has finished with the frame before.
    """

    def __init__(self, owner: ExitStack, device: Device, stream: int) -> None:
        self._device = device
        self._stream = stream
        self._event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)  # marks a producer's work
        owner.callback(call, cu.cuEventDestroy, self._event)
        # On the host: pinned memory, and its planes in the last frame's shapes.
        self._pinned: PinnedMemory | None = None
        self._pinned_planes: tuple[np.ndarray, ...] = ()
        # On the GPU. It has an owner of its own, so that it can be freed when it has to grow.
        self._device_buffer_owner = owner.enter_context(ExitStack())
        self._device_buffer = 0
        self._device_buffer_bytes = 0
        owner.callback(self._drop_pinned)

    def from_host(self, planes: tuple[np.ndarray, ...], resized_h: int) -> list[View]:
        """For a frame that will be resized to this height. Rows that the kernel will not read are not copied."""
        if self._is_lent(planes):
            return self._from_pinned(planes)
        staged = self._pinned_planes_like(planes)
        rows_by_plane = [_sampled_rows(len(plane), resized_h) for plane in planes]
        for plane, target, rows in zip(planes, staged, rows_by_plane, strict=True):
            _copy_rows(plane, target, rows)
        return self._from_pinned(staged, rows_by_plane)

    def regions_from_host(self, frame: Frame, regions: np.ndarray) -> list[View]:
        """For a frame that will be read only in these regions. If they are small, only they are copied on the host."""
        height, width = frame.size_hw
        if self._is_lent(frame.planes) or areas(regions).sum() > height * width / 2:
            return self.from_host(frame.planes, resized_h=height)
        staged = replace(frame, planes=self._pinned_planes_like(frame.planes))
        for region in regions.tolist():
            for target, plane in zip(staged.cropped(*region).planes, frame.cropped(*region).planes, strict=True):
                target[:] = plane
        return self._from_pinned(staged.planes)

    def from_gpu(self, views: list[View]) -> list[View]:
        """For a frame in GPU memory. The stream waits for whatever is still writing it."""
        contexts = [self._context_of(view) for view in views]
        for view, context in zip(views, contexts, strict=True):
            if view.stream is not None:
                self._wait_for(view.stream, context)
        our_context = self._device.context
        if all(context == our_context for context in contexts):
            return views
        targets = self._device_views_like(views)  # a kernel cannot read another context's memory
        for view, target, context in zip(views, targets, contexts, strict=True):
            source, size_bytes = view.span()
            destination = target.span().start
            call(cu.cuMemcpyPeerAsync, destination, our_context, source, context, size_bytes, self._stream)
        return targets

    def _is_lent(self, planes: tuple[np.ndarray, ...]) -> bool:
        for plane in planes:
            memory = pinned_behind(plane)
            if memory is None or memory.context != self._device.context:
                return False
        return True

    def _from_pinned(
        self, planes: tuple[np.ndarray, ...], rows_by_plane: list[_SampledRows] | None = None
    ) -> list[View]:
        views = [_host_view(plane) for plane in planes]
        if self._device.gpu.integrated:
            return [_mapped_on_gpu(view) for view in views]
        if rows_by_plane is None:
            rows_by_plane = [_ALL_ROWS] * len(views)
        targets = self._device_views_like(views)
        for view, target, rows in zip(views, targets, rows_by_plane, strict=True):
            self._upload(view, target, rows)
        return targets

    def _upload(self, view: View, target: View, rows: _SampledRows) -> None:
        if rows.group_size == 1:
            source, size_bytes = view.span()
            call(cu.cuMemcpyHtoDAsync, target.span().start, source, size_bytes, self._stream)
            return
        # A 2D copy in which each "row" is a whole group, of which only the sampled rows are copied.
        row_bytes = view.strides[0]
        group_bytes = rows.group_size * row_bytes
        offset = rows.in_group.start * row_bytes
        copy = cu.CUDA_MEMCPY2D()
        copy.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_HOST
        copy.srcHost = view.address + offset
        copy.srcPitch = group_bytes
        copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.dstDevice = target.address + offset
        copy.dstPitch = group_bytes
        copy.WidthInBytes = (rows.in_group.stop - rows.in_group.start) * row_bytes
        copy.Height = view.shape[0] // rows.group_size
        call(cu.cuMemcpy2DAsync, copy, self._stream)

    def _context_of(self, view: View) -> int:
        memory_type, ordinal, context = call(
            cu.cuPointerGetAttributes, len(_POINTER_ATTRIBUTES), _POINTER_ATTRIBUTES, view.address
        )
        is_cuda_memory = bool(memory_type)
        if not is_cuda_memory or ordinal != self._device.ordinal:
            where = f"on GPU {ordinal}" if is_cuda_memory else "not in memory that CUDA knows"
            raise InputError(
                f"The frame is {where}, and the detector runs on GPU {self._device.ordinal}. Move it there."
            )
        if int(context) == 0:  # memory from a pool belongs to no context, and every context can read it
            return self._device.context
        return int(context)

    def _wait_for(self, producer_stream: int, context: int) -> None:
        if context == self._device.context:
            call(cu.cuEventRecord, self._event, producer_stream)
            call(cu.cuStreamWaitEvent, self._stream, self._event, 0)
        else:  # our event cannot be recorded in another context, so the host waits
            with current(context), ExitStack() as owner:
                wait = new_waiter(owner, producer_stream)
                wait()

    def _pinned_planes_like(self, planes: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        shapes = tuple(plane.shape for plane in planes)
        last_shapes = tuple(plane.shape for plane in self._pinned_planes)
        if shapes != last_shapes:
            size_bytes = sum(prod(shape) for shape in shapes)
            if self._pinned is None or self._pinned.size_bytes < size_bytes:
                self._drop_pinned()  # first, so that the old and the new are not held at once
                self._pinned = PinnedMemory(self._device.context, size_bytes)
            self._pinned_planes = self._pinned.planes(shapes)
        return self._pinned_planes

    def _drop_pinned(self) -> None:
        self._pinned = None
        self._pinned_planes = ()

    def _device_views_like(self, views: list[View]) -> list[View]:
        """A place in our device buffer for each view, with the same strides."""
        spans = [view.span() for view in views]
        needed_bytes = sum(span.size_bytes for span in spans)
        if needed_bytes > self._device_buffer_bytes:
            self._device_buffer_bytes = 0  # in case the allocation fails
            self._device_buffer_owner.close()
            self._device_buffer = device_memory(self._device_buffer_owner, needed_bytes)
            self._device_buffer_bytes = needed_bytes
        targets = []
        start = self._device_buffer
        for view, span in zip(views, spans, strict=True):
            targets.append(replace(view, address=start + (view.address - span.start)))
            start += span.size_bytes
        return targets


def _host_view(plane: np.ndarray) -> View:
    """Of an array in pinned memory."""
    address = plane.__array_interface__["data"][0]
    return View(address, plane.shape, plane.strides, plane.dtype, owner=pinned_behind(plane))


def _mapped_on_gpu(host_view: View) -> View:
    """The same pinned memory, at the address that kernels have for it."""
    memory = host_view.owner
    return replace(host_view, address=memory.device + (host_view.address - memory.host))


def _sampled_rows(height: int, resized_h: int) -> _SampledRows:
    """Shrinking by a whole ratio samples the middle one or two rows of each group: 1080p to 360 needs a third."""
    ratio, remainder = divmod(height, resized_h)
    if remainder or ratio < _MIN_RATIO_TO_SKIP_ROWS:
        return _ALL_ROWS
    return _SampledRows(group_size=ratio, in_group=slice((ratio - 1) // 2, ratio // 2 + 1))


def _copy_rows(plane: np.ndarray, target: np.ndarray, rows: _SampledRows) -> None:
    if rows.group_size == 1:
        target[:] = plane
    else:
        grouped_shape = (-1, rows.group_size, *plane.shape[1:])
        target.reshape(grouped_shape)[:, rows.in_group] = plane.reshape(grouped_shape)[:, rows.in_group]
