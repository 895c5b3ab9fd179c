"""The object that runs on board."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from aeroedge.core.detections import Detections
from aeroedge.core.errors import EngineError
from aeroedge.core.frame import ColorMatrix, Frame, PixelFormat, as_frame
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.prepared import Backend
from aeroedge.runtime.backends.base import Pipeline
from aeroedge.runtime.backends.select import open_pipeline
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.tiles import detect_in_tiles

Image = TypeVar("Image")

DEFAULT_CONFIDENCE, DEFAULT_IOU, DEFAULT_MAX_DETECTIONS = 0.25, 0.7, 4096
DEFAULT_OPTIONS = DecodeOptions(DEFAULT_CONFIDENCE, DEFAULT_IOU, DEFAULT_MAX_DETECTIONS)


class Detector:
    """Finds objects with an engine folder. One detector may be called from any number of threads.

    `backend` overrides the one that the folder was built for. `iou` is the overlap past which NMS drops a box, for
    heads that need it. A frame with more than `max_detections` objects comes back with `truncated` set.
    With `tile`, a large frame is searched at full resolution in tiles of the engine's input size, and whole as well.
    """

    def __init__(
        self,
        engine: str | Path,
        *,
        confidence: float = DEFAULT_CONFIDENCE,
        iou: float = DEFAULT_IOU,
        max_detections: int = DEFAULT_MAX_DETECTIONS,
        backend: Backend | None = None,
        tile: bool = False,
    ) -> None:
        self._tile = tile
        self._options = options = DecodeOptions(confidence, iou, max_detections)
        folder = EngineFolder.open(engine)
        self.manifest = folder.manifest
        self.class_names = folder.manifest.contract.head.class_names
        self.backend = backend or folder.manifest.backend
        self._pipeline: Pipeline | None = open_pipeline(folder, backend, options, tile)
        self.uses_cuda_graph = self._pipeline.uses_cuda_graph

    def __call__(self, image: Any) -> Detections:
        """`image` is a Frame, or a (height, width, 3) uint8 BGR array on the host or on the GPU."""
        if self._tile:
            return detect_in_tiles(self._open(), self.manifest.contract, self._options, as_frame(image))
        return self._open().submit(as_frame(image))()[0]

    def stream(self, images: Iterable[Image]) -> Iterator[tuple[Image, Detections]]:
        """Yield each image with its detections, in order. On a GPU the next batch is already running meanwhile.

        So leave a lent or GPU buffer untouched until it has been yielded; two batches' worth, used in turn, are enough.
        A live source is not read ahead, since that would age every result by a frame.
        """
        if self._tile or getattr(images, "no_read_ahead", False):
            return ((image, self(image)) for image in images)
        return self._overlapped(images)

    def _overlapped(self, images: Iterable[Image]) -> Iterator[tuple[Image, Detections]]:
        pending: deque[tuple[list[Image], Callable[[], list[Detections]]]] = deque()
        depth = self._open().frames_in_flight
        batches = in_batches(images, self.manifest.contract.batch)
        failure = None
        while True:
            try:
                batch = next(batches)
                pending.append((batch, self._open().submit(*map(as_frame, batch))))
            except StopIteration:
                break
            except Exception as error:  # the frames in flight are still good: hand them over first
                failure = error
                break
            if len(pending) == depth:
                batch, result = pending.popleft()
                yield from zip(batch, result(), strict=True)
        for batch, result in pending:
            yield from zip(batch, result(), strict=True)
        if failure:
            raise failure

    def lend_frame(
        self,
        size_hw: tuple[int, int],
        pixel_format: PixelFormat = "bgr",
        *,
        matrix: ColorMatrix = "bt601",
        full_range: bool = False,
    ) -> Frame:
        """A frame whose NumPy planes the GPU can read. Fill them, pass the frame, and reuse it.

        A Jetson reads it in place; a discrete GPU uploads it directly. It lives for as long as any view of it.
        """
        height, width = size_hw
        return Frame(self._open().lend_planes(pixel_format, (height, width)), pixel_format, matrix, full_range)

    def close(self) -> None:
        """Wait for frames in flight, then free the engine and its memory."""
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Pipeline:
        if (pipeline := self._pipeline) is None:
            raise EngineError("This Detector is closed. Use it inside its `with` block, or make a new one.")
        return pipeline


def in_batches(images: Iterable[Image], size: int) -> Iterator[list[Image]]:
    """If the source fails, what it gave before still comes first."""
    batch: list[Image] = []
    try:
        for image in images:
            batch.append(image)
            if len(batch) == size:
                yield batch
                batch = []
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
