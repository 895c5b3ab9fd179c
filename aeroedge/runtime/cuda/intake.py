"""Getting a frame to where the kernel can read it, with as few copies as its memory allows.

The frame is in          Integrated GPU (Jetson)     Discrete GPU
GPU memory               read in place               read in place
a lent frame             read in place               one upload
an ordinary array        one host copy               one host copy, one upload
"""

from collections.abc import Sequence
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

_OWNERSHIP = (
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
)


class _Rows(NamedTuple):
    step: int
    taken: slice  # of each group of `step` rows


_ALL_ROWS = _Rows(1, slice(0, 1))


class Intake:
    """One slot's staging buffers. They grow to the largest frame seen. Use it only while the slot is idle."""

    def __init__(self, owner: ExitStack, device: Device, stream: int) -> None:
        self._device, self._stream = device, stream
        self._event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        owner.callback(call, cu.cuEventDestroy, self._event)
        self._pinned: PinnedMemory | None = None
        self._staged: tuple[np.ndarray, ...] = ()
        self._landing_owner = owner.enter_context(ExitStack())
        self._landing, self._landing_bytes = 0, 0
        owner.callback(self._drop_pinned)

    def from_host(self, planes: tuple[np.ndarray, ...], resized_h: int) -> list[View]:
        """For a frame that will be resized to this height. Rows that the kernel will not read are left behind."""
        if self._is_lent(planes):
            return self._from_pinned(planes)
        staged, rows_by_plane = self._staging_for(planes), [_rows_read(len(plane), resized_h) for plane in planes]
        for target, plane, (step, taken) in zip(staged, planes, rows_by_plane, strict=True):
            if step == 1:
                target[:] = plane
            else:
                in_groups = (-1, step, *plane.shape[1:])
                target.reshape(in_groups)[:, taken] = plane.reshape(in_groups)[:, taken]
        return self._from_pinned(staged, rows_by_plane)

    def regions_from_host(self, frame: Frame, regions: np.ndarray) -> list[View]:
        """Of a frame that is mostly outside the regions, only they are copied on the host."""
        height, width = frame.size_hw
        if self._is_lent(frame.planes) or areas(regions).sum() > height * width / 2:
            return self.from_host(frame.planes, height)
        staged = replace(frame, planes=self._staging_for(frame.planes))
        for region in regions.tolist():
            for target, plane in zip(staged.cropped(*region).planes, frame.cropped(*region).planes, strict=True):
                target[:] = plane
        return self._from_pinned(staged.planes)

    def _is_lent(self, planes: tuple[np.ndarray, ...]) -> bool:
        return all(memory and memory.context == self._device.context for memory in map(pinned_behind, planes))

    def _from_pinned(self, planes: tuple[np.ndarray, ...], rows_by_plane: Sequence[_Rows] = ()) -> list[View]:
        views = [View(p.__array_interface__["data"][0], p.shape, p.strides, p.dtype, pinned_behind(p)) for p in planes]
        if self._device.gpu.integrated:
            return [replace(view, address=view.address - view.owner.host + view.owner.device) for view in views]
        landed = self._landing_for(views)
        for view, target, rows in zip(views, landed, rows_by_plane or [_ALL_ROWS] * len(views), strict=True):
            self._upload(view, target, rows)
        return landed

    def _upload(self, view: View, target: View, rows: _Rows) -> None:
        if rows.step == 1:
            lowest, size_bytes = view.span()
            call(cu.cuMemcpyHtoDAsync, target.span()[0], lowest, size_bytes, self._stream)
            return
        row_bytes, copy = view.strides[0], cu.CUDA_MEMCPY2D()
        offset = rows.taken.start * row_bytes
        copy.srcMemoryType, copy.srcHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, view.address + offset
        copy.dstMemoryType, copy.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, target.address + offset
        copy.srcPitch = copy.dstPitch = rows.step * row_bytes
        copy.WidthInBytes, copy.Height = rows.taken.stop * row_bytes - offset, view.shape[0] // rows.step
        call(cu.cuMemcpy2DAsync, copy, self._stream)

    def from_gpu(self, views: list[View]) -> list[View]:
        contexts = [self._context_of(view) for view in views]
        for view, context in zip(views, contexts, strict=True):
            if view.stream is not None:
                self._wait_for(view.stream, context)
        if all(context == self._device.context for context in contexts):
            return views
        landed = self._landing_for(views)  # a kernel cannot read another context's memory
        for view, target, context in zip(views, landed, contexts, strict=True):
            lowest, size_bytes = view.span()
            ends = target.span()[0], self._device.context, lowest, context
            call(cu.cuMemcpyPeerAsync, *ends, size_bytes, self._stream)
        return landed

    def _context_of(self, view: View) -> int:
        memory_type, ordinal, context = call(cu.cuPointerGetAttributes, len(_OWNERSHIP), _OWNERSHIP, view.address)
        if not memory_type or ordinal != self._device.ordinal:
            where = f"on GPU {ordinal}" if memory_type else "not in memory that CUDA knows"
            raise InputError(
                f"The frame is {where}, and the detector runs on GPU {self._device.ordinal}. Move it there."
            )
        return int(context) or self._device.context  # pooled memory belongs to no context, and serves them all

    def _wait_for(self, producer: int, context: int) -> None:
        if context == self._device.context:
            call(cu.cuEventRecord, self._event, producer)
            call(cu.cuStreamWaitEvent, self._stream, self._event, 0)
        else:
            with current(context), ExitStack() as owner:
                new_waiter(owner, producer)()

    def _staging_for(self, planes: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        shapes = tuple(plane.shape for plane in planes)
        if shapes != tuple(plane.shape for plane in self._staged):
            size_bytes = sum(map(prod, shapes))
            if self._pinned is None or self._pinned.size_bytes < size_bytes:
                self._drop_pinned()
                self._pinned = PinnedMemory(self._device.context, size_bytes)
            self._staged = self._pinned.planes(shapes)
        return self._staged

    def _drop_pinned(self) -> None:
        self._pinned, self._staged = None, ()

    def _landing_for(self, views: list[View]) -> list[View]:
        """A place in our device memory for each view, laid out as it is."""
        spans = [view.span() for view in views]
        if (needed := sum(size_bytes for _, size_bytes in spans)) > self._landing_bytes:
            self._landing_bytes = 0
            self._landing_owner.close()
            self._landing, self._landing_bytes = device_memory(self._landing_owner, needed), needed
        landed, target = [], self._landing
        for view, (lowest, size_bytes) in zip(views, spans, strict=True):
            landed.append(replace(view, address=target + view.address - lowest))
            target += size_bytes
        return landed


def _rows_read(height: int, resized_h: int) -> _Rows:
    """Shrinking by a whole ratio samples the middle one or two rows of each group: 1080p to 360 needs a third."""
    step, left_over = divmod(height, resized_h)
    if left_over or step < 3:
        return _ALL_ROWS
    return _Rows(step, slice((step - 1) // 2, step // 2 + 1))
