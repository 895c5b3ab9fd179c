"""Getting a frame to where the kernel can read it, with as few copies as its memory allows.

The frame is in          Integrated GPU (Jetson)     Discrete GPU
GPU memory               read in place               read in place
a lent frame             read in place               one upload
an ordinary array        one host copy               one host copy, one upload
"""

from contextlib import ExitStack
from dataclasses import replace
from math import prod

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.errors import InputError
from aeroedge.runtime.cuda.arrays import View
from aeroedge.runtime.cuda.driver import Device, call, current, new_waiter
from aeroedge.runtime.cuda.memory import PinnedMemory, device_memory, pinned_behind

_OWNERSHIP = (
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
)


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
        memories = [pinned_behind(plane) for plane in planes]
        if not all(memory and memory.context == self._device.context for memory in memories):
            planes = self._stage(planes, resized_h)
        views = [View(p.__array_interface__["data"][0], p.shape, p.strides, p.dtype, pinned_behind(p)) for p in planes]
        if self._device.gpu.integrated:
            return [replace(view, address=view.address - view.owner.host + view.owner.device) for view in views]
        return self._land(views, [None] * len(views))

    def from_gpu(self, views: list[View]) -> list[View]:
        contexts = [self._context_of(view) for view in views]
        for view, context in zip(views, contexts, strict=True):
            if view.stream is not None:
                self._wait_for(view.stream, context)
        if all(context == self._device.context for context in contexts):
            return views
        return self._land(views, contexts)  # a kernel cannot read another context's memory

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

    def _stage(self, planes: tuple[np.ndarray, ...], resized_h: int) -> tuple[np.ndarray, ...]:
        shapes = tuple(plane.shape for plane in planes)
        if shapes != tuple(plane.shape for plane in self._staged):
            size_bytes = sum(map(prod, shapes))
            if self._pinned is None or self._pinned.size_bytes < size_bytes:
                self._drop_pinned()
                self._pinned = PinnedMemory(self._device.context, size_bytes)
            self._staged = self._pinned.planes(shapes)
        for staged, plane in zip(self._staged, planes, strict=True):
            for rows in _rows_read(len(plane), resized_h):
                staged[rows] = plane[rows]
        return self._staged

    def _drop_pinned(self) -> None:
        self._pinned, self._staged = None, ()

    def _land(self, views: list[View], contexts: list[int] | list[None]) -> list[View]:
        """Queue a copy of each view into our device memory, from its context or (None) from pinned memory."""
        spans = [view.span() for view in views]
        if (needed := sum(size_bytes for _, size_bytes in spans)) > self._landing_bytes:
            self._landing_bytes = 0
            self._landing_owner.close()
            self._landing, self._landing_bytes = device_memory(self._landing_owner, needed), needed
        landed, target = [], self._landing
        for view, (lowest, size_bytes), context in zip(views, spans, contexts, strict=True):
            if context is None:
                call(cu.cuMemcpyHtoDAsync, target, lowest, size_bytes, self._stream)
            else:
                call(cu.cuMemcpyPeerAsync, target, self._device.context, lowest, context, size_bytes, self._stream)
            landed.append(replace(view, address=target + view.address - lowest))
            target += size_bytes
        return landed


def _rows_read(height: int, resized_h: int) -> list[slice]:
    """Shrinking by a whole ratio samples the middle one or two rows of each group: 1080p to 360 needs a third."""
    step, left_over = divmod(height, resized_h)
    if left_over or step < 3:
        return [slice(None)]
    return [slice(first, None, step) for first in {(step - 1) // 2, step // 2}]
