"""Reading ahead of the results, so that the GPU never waits and batches are full, yet no frame changes meanwhile."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.stretch import Stretcher

Submit = Callable[..., Callable[[], list[Detections]]]


class _Buffers:
    """Watches for a source that fills the same memory again, as `capture.read(buffer)` does."""

    def __init__(self, window: int) -> None:
        # The frames are held, so that fresh memory cannot be given one of their addresses.
        self._recent: deque[tuple[int, Any]] = deque(maxlen=window - 1)
        self._unproven = window - 1
        self.are_reused = False

    def may_change(self, image: Any) -> bool:
        """Until a window's worth of different buffers has come, any source may be such a one."""
        address = _address_of(image.planes[0] if isinstance(image, Frame) else image)
        self.are_reused |= any(address == earlier for earlier, _ in self._recent)
        self._recent.append((address, image))
        self._unproven -= 1
        return self.are_reused or self._unproven >= 0


def _address_of(plane: Any) -> int:
    if isinstance(plane, np.ndarray):
        return plane.__array_interface__["data"][0]
    interface = getattr(plane, "__cuda_array_interface__", None)
    return interface["data"][0] if interface else id(plane)


@dataclass
class _Taken:
    image: Any  # as the source gave it
    frame: Frame
    copy: Any = None  # of `image`, where it waits for a batch to fill


def streamed(images: Iterable[Any], submit: Submit, batch: int, depth: int) -> Iterator[tuple[Any, Detections]]:
    """Up to `depth` batches are in flight. If the source fails, what it gave before still comes first."""
    buffers, stretch = _Buffers(batch * depth), Stretcher()
    is_at_rest = isinstance(images, list | tuple)  # nothing runs between its items that could change one
    filling: list[_Taken] = []
    pending: deque[tuple[list[_Taken], Callable[[], list[Detections]]]] = deque()

    def results(leaving: int) -> Iterator[tuple[Any, Detections]]:
        while len(pending) > leaving:
            taken, wait = pending.popleft()
            for one, found in zip(taken, wait(), strict=True):
                yield one.copy if buffers.are_reused and one.copy is not None else one.image, found

    def submit_filling() -> None:
        taken, filling[:] = list(filling), []
        pending.append((taken, submit(*(one.frame for one in taken))))

    source, failure = iter(images), None
    while True:
        try:
            image = next(source)
            may_change = not is_at_rest and buffers.may_change(image)
            is_live = isinstance(image, Frame) and image.clock_s is not None  # its result would age while we wait
            copy = _copy_of(image) if batch > 1 and not (is_at_rest or is_live) else None
            filling.append(_Taken(image, as_frame(image if copy is None else copy, stretch), copy))
            is_due = is_live or (may_change and copy is None)
            if is_due or len(filling) == batch:
                submit_filling()
        except StopIteration:
            break
        except Exception as error:
            failure = error
            break
        yield from results(leaving=0 if is_due else depth - 1)
    yield from results(leaving=depth - 1)
    if filling:
        submit_filling()
    yield from results(leaving=0)
    if failure:
        raise failure


def _copy_of(image: Any) -> Any:
    """None for what is on the GPU."""
    if isinstance(image, Frame) and all(isinstance(plane, np.ndarray) for plane in image.planes):
        return image.copied()
    return image.copy() if isinstance(image, np.ndarray) else None
