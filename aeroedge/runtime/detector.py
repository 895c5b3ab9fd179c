"""The object that runs on board."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from aeroedge.core.contract import Head
from aeroedge.core.detections import Detections
from aeroedge.core.errors import EngineError
from aeroedge.core.fixed_options import FixedOptions
from aeroedge.core.frame import ColorMatrix, Frame, PixelFormat, as_frame
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.notices import warn
from aeroedge.core.prepared import Backend
from aeroedge.core.stretch import Stretcher
from aeroedge.runtime.assembly import open_pipeline
from aeroedge.runtime.backends.base import Pipeline, RegionBoxes
from aeroedge.runtime.decode import DEFAULT_IOU, DecodeOptions
from aeroedge.runtime.frame_fit import FrameFitCheck
from aeroedge.runtime.streaming import streamed
from aeroedge.runtime.tiles import Tiling, detect_in_tiles

Image = TypeVar("Image")

DEFAULT_CONFIDENCE = 0.25
DEFAULT_MAX_DETECTIONS = 4096
DEFAULT_OPTIONS = DecodeOptions(confidence=DEFAULT_CONFIDENCE, iou=None, max_detections=DEFAULT_MAX_DETECTIONS)

_CLOSED = "This Detector is closed. Use it inside its `with` block, or make a new one."
_FORKED = (
    "This Detector was made before its process forked, and its threads and GPU stayed with the parent. "
    "Make a Detector in each process, or start processes with multiprocessing's 'spawn'."
)
_detectors: "weakref.WeakSet[Detector]" = weakref.WeakSet()


def default_confidence(head: Head) -> float:
    return DEFAULT_CONFIDENCE if head.confidence is None else head.confidence


class Detector(FixedOptions):
    """Finds objects with an engine folder. One detector may be called from any number of threads.

    `backend` overrides the one that the folder was built for. `iou` is the overlap past which NMS drops a box, for
    heads that need it. It and `confidence` default to the model's own, or else to 0.7 and 0.25.
    A frame with more than `max_detections` objects comes back with `truncated` set.
    With `tile`, a large frame is searched at full resolution in tiles of the engine's input size. That is the default
    for an engine that was built for tiles.
    """

    confidence: float
    iou: float
    max_detections: int
    backend: Backend
    tile: bool

    def __init__(
        self,
        engine: str | Path,
        *,
        confidence: float | None = None,
        iou: float | None = None,
        max_detections: int = DEFAULT_MAX_DETECTIONS,
        backend: Backend | None = None,
        tile: bool | None = None,
    ) -> None:
        folder = EngineFolder.open(engine)
        manifest = folder.manifest
        head = manifest.contract.head
        if confidence is None:
            confidence = default_confidence(head)
        if tile is None:
            tile = manifest.tiles_by_default
        options = DecodeOptions(confidence=confidence, iou=iou, max_detections=max_detections)
        options = replace(options, iou=options.iou_for(head))
        if iou not in (None, DEFAULT_IOU) and not head.needs_nms:
            warn(f"{folder.path} needs no NMS, so an iou of {iou} changes nothing.")

        self._fix(
            confidence=options.confidence,
            iou=options.iou,
            max_detections=options.max_detections,
            backend=backend or manifest.backend,
            tile=tile,
        )
        self.manifest = manifest
        self.class_names = head.class_names
        self.tiling = Tiling.of(manifest)
        self._frame_fit = FrameFitCheck(folder.path, manifest.contract.input)
        self._pipeline: Pipeline | None = open_pipeline(folder, backend, options, tile=tile)
        self.uses_cuda_graph = self._pipeline.uses_cuda_graph
        self._why_closed = _CLOSED
        _detectors.add(self)

    def __call__(self, image: Any) -> Detections:
        """`image` is a Frame, or an array on the host or the GPU: BGR of (height, width, 3), or grey."""
        if self.tile:
            return detect_in_tiles(self._pipeline_if_open(), self.tiling, self.max_detections, as_frame(image))
        wait = self._submit(as_frame(image))
        return wait()[0]

    def stream(self, images: Iterable[Image]) -> Iterator[tuple[Image, Detections]]:
        """Yield each image with its detections, in order. On a GPU the next batch is already running meanwhile.

        A live source is not read ahead, since that would delay every result. A source may reuse its buffers.
        """
        if self.tile or getattr(images, "no_read_ahead", False):
            stretch = Stretcher()
            return ((image, self(as_frame(image, stretch))) for image in images)
        depth = self._pipeline_if_open().frames_in_flight
        return streamed(images, self._submit, batch=self.manifest.contract.batch, depth=depth)

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        """The frame's size. Raises InputError if this detector cannot read the frame. Focus uses it."""
        return self._pipeline_if_open().size_hw(frame)

    def search(self, frame: Frame, regions: np.ndarray) -> RegionBoxes:
        """Run the network on each of (n, 4) xyxy regions, whose left and top must be even. Focus uses it."""
        return self._pipeline_if_open().search(frame, regions)

    def _submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        wait = self._pipeline_if_open().submit(*frames)
        for frame in frames:
            self._frame_fit.check(getattr(frame.planes[0], "shape", ()))  # a GPU array need not have a shape
        return wait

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
        planes = self._pipeline_if_open().lend_planes(pixel_format, (height, width))
        return Frame(planes, pixel_format, matrix=matrix, full_range=full_range)

    def close(self) -> None:
        """Wait for frames in flight, then free the engine and its memory."""
        pipeline = self._pipeline
        self._pipeline = None
        if pipeline:
            pipeline.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pipeline_if_open(self) -> Pipeline:
        pipeline = self._pipeline  # read once, since another thread may close the detector
        if pipeline is None:
            raise EngineError(self._why_closed)
        return pipeline


def _disable_detectors_in_child() -> None:
    """Runs in a forked child. Freeing a pipeline there would wait for threads that are gone, so each is leaked."""
    for detector in _detectors:
        if detector._pipeline:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(detector._pipeline))
            detector._pipeline = None
            detector._why_closed = _FORKED


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_disable_detectors_in_child)
