"""Reading frames ahead of their results, so that the GPU never waits and batches are full.

The trap is a source that fills the same memory again, as `capture.read(buffer)` does: reading ahead would overwrite a
frame that is still in use. Such a frame is either copied, or finished before the next is read.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.stretch import Stretcher

Wait = Callable[[], list[Detections]]
Submit = Callable[..., Wait]  # as Pipeline.submit


def streamed(images: Iterable[Any], submit: Submit, batch: int, depth: int) -> Iterator[tuple[Any, Detections]]:
    """Yield each image with its detections, with up to `depth` batches in flight.

    If the source fails, the results of its earlier images are yielded before the error is raised.
    """
    # No code runs between the items of a list, so nothing can overwrite one.
    queue = _BatchQueue(submit, batch, depth, may_reuse_buffers=not isinstance(images, list | tuple))
    source = iter(images)
    failure = None
    while True:
        try:
            must_finish_now = queue.add(next(source))
        except StopIteration:
            break
        except Exception as error:
            failure = error
            break
        yield from queue.results(leave_in_flight=0 if must_finish_now else depth - 1)
    yield from queue.results(leave_in_flight=depth - 1)
    queue.submit_batch()
    yield from queue.results(leave_in_flight=0)
    if failure:
        raise failure


class _Entry(NamedTuple):
    image: Any  # as the source gave it
    copy: Any  # of `image`, or None if none was made
    frame: Frame  # what the pipeline reads: the copy, if there is one


class _BatchQueue:
    """The batch that is being filled, and those that have been submitted."""

    def __init__(self, submit: Submit, batch: int, depth: int, may_reuse_buffers: bool) -> None:
        self._submit = submit
        self._batch = batch
        self._may_reuse_buffers = may_reuse_buffers
        self._reuse = _BufferReuseCheck(window=batch * depth)
        self._stretch = Stretcher()
        self._filling: list[_Entry] = []
        self._in_flight: deque[tuple[list[_Entry], Wait]] = deque()

    def add(self, image: Any) -> bool:
        """Returns whether this image's result must be waited for before the source is read again."""
        may_be_overwritten = self._may_reuse_buffers and self._reuse.may_be_overwritten(image)
        is_live = isinstance(image, Frame) and image.clock_s is not None  # its result would be stale after a wait
        waits_for_batch = self._batch > 1 and not is_live
        copy = _host_copy(image) if waits_for_batch and self._may_reuse_buffers else None
        frame = as_frame(image if copy is None else copy, self._stretch)
        self._filling.append(_Entry(image, copy, frame))

        must_finish_now = is_live or (may_be_overwritten and copy is None)
        if must_finish_now or len(self._filling) == self._batch:
            self.submit_batch()
        return must_finish_now

    def submit_batch(self) -> None:
        """Submit the images that are waiting, if there are any."""
        entries = self._filling
        self._filling = []  # first, so that a batch which fails is not submitted again
        if entries:
            frames = [entry.frame for entry in entries]
            self._in_flight.append((entries, self._submit(*frames)))

    def results(self, leave_in_flight: int) -> Iterator[tuple[Any, Detections]]:
        """Wait for the oldest batches, until only so many are left."""
        while len(self._in_flight) > leave_in_flight:
            entries, wait = self._in_flight.popleft()
            for entry, detections in zip(entries, wait(), strict=True):
                if self._reuse.is_seen and entry.copy is not None:
                    yield entry.copy, detections  # the source's own buffer may show a later frame by now
                else:
                    yield entry.image, detections


class _BufferReuseCheck:
    """Notices a source that gives the same memory twice within `window` images."""

    def __init__(self, window: int) -> None:
        self.is_seen = False
        self._window = window
        self._image_count = 0
        self._recent_addresses: deque[int] = deque(maxlen=window - 1)
        # The images are held too, so that newly allocated memory cannot have one of those addresses.
        self._recent_images: deque[Any] = deque(maxlen=window - 1)

    def may_be_overwritten(self, image: Any) -> bool:
        """Call it once for each image. Until a whole window of different buffers has come, the answer is yes."""
        plane = image.planes[0] if isinstance(image, Frame) else image
        address = _address_of(plane)
        if address in self._recent_addresses:
            self.is_seen = True
        self._recent_addresses.append(address)
        self._recent_images.append(image)
        self._image_count += 1
        return self.is_seen or self._image_count < self._window


def _address_of(plane: Any) -> int:
    if isinstance(plane, np.ndarray):
        return plane.__array_interface__["data"][0]
    interface = getattr(plane, "__cuda_array_interface__", None)
    return interface["data"][0] if interface else id(plane)


def _host_copy(image: Any) -> Any:
    """A copy of an image in host memory, or None for one on the GPU."""
    if isinstance(image, np.ndarray):
        return image.copy()
    if isinstance(image, Frame) and all(isinstance(plane, np.ndarray) for plane in image.planes):
        return image.copied()
    return None
