"""Building a tiny engine here, and comparing what the GPU does with it to what the CPU does."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx

from aeroedge.compiler.build import build_engine
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.detections import Detections
from aeroedge.core.errors import DeviceError
from aeroedge.core.frame import Frame, PixelFormat, plane_shapes
from aeroedge.core.manifest import EngineFolder, Manifest
from aeroedge.core.prepared import Backend, HeadChoice, Precision
from aeroedge.evaluation.agreement import soft_agreement
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.cpu import host_detector
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.detector import DEFAULT_MAX_DETECTIONS, Detector
from aeroedge.video.outputs.pictures import write_image
from aeroedge.video.sources import live
from aeroedge.workflows.diagnosis.finding import Checks, Finding
from aeroedge.workflows.diagnosis.tiny_model import STRIDE, tiny_model

_DENSE_INPUT_HW = (96, 128)
_DENSE_CLASS_BIAS = -0.3
# A sparse head needs many cells, and most of them below the threshold.
_SPARSE_INPUT_HW = (192, 256)
_SPARSE_CLASS_BIAS = -2.4
_CALIBRATION_FRAMES = 4

_FRAME_HW = (180, 322)
_TILED_FRAME_HW = (150, 200)
# Boxes from this confidence up must agree. Both sides detect at a lower one, so that a near miss still finds its match.
_COMPARED_CONFIDENCE = 0.5
_OPTIONS = DecodeOptions(confidence=0.4, iou=None, max_detections=DEFAULT_MAX_DETECTIONS)
_MIN_AGREEMENT = 0.97
_MIN_BOXES = 10  # a frame with fewer counts as having this many, so that finding nothing cannot pass

_TEST_CAMERA = "gst:videotestsrc num-buffers=1 pattern=snow ! video/x-raw,format=NV12,width=160,height=120"
_MAX_MEAN_LUMA_DIFFERENCE = 2  # in grey levels, between that camera's frame read in place and its copy
_REPORT_IT = "Send the report file to the project."


class SelfTest:
    """The checks that build an engine and run it.

    The build itself compares the engine with its graph. The other checks compare the GPU's preprocessing and decoding
    with the CPU's, around that same engine. So a fault in either half fails a check of its own.
    """

    def __init__(self, scratch: Path, backend: Backend) -> None:
        self._scratch = scratch
        self._backend = backend
        self._fp16_engine = scratch / "fp16"

    def checks(self) -> Checks:
        """The first builds the engine that the others need."""
        if self._backend in CPU_BACKENDS:
            return {"CPU engine": partial(self._check_build, "fp32")}
        checks: Checks = {
            "FP16 engine": partial(self._check_build, "fp16"),
            "Kernels": self._check_kernels,
            "Graph capture": self._check_graph_capture,
            "Zero-copy": self._check_lent_frame,
            "Tiles": self._check_tiles,
        }
        if machine.is_jetson():
            checks["Camera buffers"] = self._check_camera_buffers
        checks["INT8 engine"] = partial(self._check_build, "int8")
        checks["Sparse head"] = partial(self._check_build, "fp16", head="sparse")
        return checks

    def _check_build(self, precision: Precision, head: HeadChoice = "dense") -> Finding:
        is_sparse = head == "sparse"
        size_hw = _SPARSE_INPUT_HW if is_sparse else _DENSE_INPUT_HW
        class_bias = _SPARSE_CLASS_BIAS if is_sparse else _DENSE_CLASS_BIAS
        model_path = self._scratch / "tiny.onnx"
        onnx.save(tiny_model(size_hw, class_bias), model_path)
        needs_calibration = precision == "int8" or is_sparse
        folder = build_engine(
            model_path,
            self._scratch / ("sparse" if is_sparse else precision),
            precision=precision,
            backend=self._backend,
            head=head,
            batch=1 if is_sparse else 2,
            calibration=self._write_calibration_frames(size_hw) if needs_calibration else None,
            options=ModelOptions(strides=(STRIDE,), size_hw=size_hw),
        )
        return _finding_of_build(folder.manifest)

    def _write_calibration_frames(self, size_hw: tuple[int, int]) -> Path:
        folder = self._scratch / "frames"
        for seed in range(_CALIBRATION_FRAMES):
            write_image(folder / f"{seed}.png", _noise("bgr", size_hw, seed).planes[0])
        return folder

    def _check_kernels(self) -> Finding:
        formats: tuple[PixelFormat, ...] = ("bgr", "nv12", "i420")
        frames = [_noise(pixel_format, _FRAME_HW, seed=0) for pixel_format in formats]
        with self._open_detector() as detector:
            results = _detect(detector, frames)
        return self._compare_with_cpu("BGR, NV12 and I420", results)

    def _check_graph_capture(self) -> Finding:
        """Frames of changing size show whether the capture froze anything that belongs to a frame."""
        frames = [_noise("bgr", (97 + 20 * step, 300 - 30 * step), seed=1) for step in range(6)]
        is_capturable = self._backend != "onnxruntime-cuda"
        with self._open_detector() as detector:
            if is_capturable and not detector.uses_cuda_graph:
                return Finding("failed", "it runs without a CUDA graph, and so more slowly", _REPORT_IT)
            results = _detect(detector, frames)
        return self._compare_with_cpu(f"{len(frames)} sizes in turn", results)

    def _check_lent_frame(self) -> Finding:
        noise = _noise("nv12", _FRAME_HW, seed=2)
        with self._open_detector() as detector:
            lent = detector.lend_frame(_FRAME_HW, "nv12")
            for plane, pixels in zip(lent.planes, noise.planes, strict=True):
                plane[:] = pixels
            results = _detect(detector, [lent])
        return self._compare_with_cpu("a lent NV12 frame", results)

    def _check_tiles(self) -> Finding:
        with self._open_detector(tile=True) as detector:
            results = _detect(detector, [_noise("nv12", _TILED_FRAME_HW, seed=3)])
        return self._compare_with_cpu("a tiled frame", results, tile=True)

    def _check_camera_buffers(self) -> Finding:
        """Whether a Jetson's camera buffers (NVMM) are read in place, and rightly."""
        try:
            source = live.LiveSource(_TEST_CAMERA)
            frames = list(source)
        except DeviceError:
            return Finding("missing", "not tried, since it needs GStreamer")
        if source.memory != live.IN_PLACE:
            return Finding("missing", f"frames come by {source.memory}: {source.why_copied}", _REPORT_IT)

        copied_frames = list(live.LiveSource(_TEST_CAMERA, zero_copy=False))
        luma_in_place = frames[0].copied().planes[0].astype(int)
        luma_copied = copied_frames[0].planes[0]
        if np.abs(luma_in_place - luma_copied).mean() > _MAX_MEAN_LUMA_DIFFERENCE:
            return Finding("failed", "NVMM read in place shows other pixels than its copy", _REPORT_IT)

        with self._open_detector() as detector:
            results = _detect(detector, frames)
        return self._compare_with_cpu(source.memory, results)

    def _open_detector(self, tile: bool = False) -> Detector:
        return Detector(self._fp16_engine, confidence=_OPTIONS.confidence, tile=tile)

    def _compare_with_cpu(self, what: str, results: list[tuple[Frame, Detections]], tile: bool = False) -> Finding:
        """Run the same engine on the same frames, between the CPU's preprocessing and decoding."""
        from aeroedge.runtime.cuda.bare import bare_network

        folder = EngineFolder.open(self._fp16_engine)
        with bare_network(folder) as network:
            detect_on_cpu = host_detector(network, folder.manifest.contract, _OPTIONS, tile)
            agreements = [_agreement(on_gpu, detect_on_cpu(frame)) for frame, on_gpu in results]
        worst = np.min(agreements)  # unlike Python's min, it passes a NaN on
        detail = f"{what}: {worst:.1%} agreement with the CPU"
        if worst >= _MIN_AGREEMENT:
            return Finding("ok", detail)
        return Finding("failed", detail, _REPORT_IT)


def _finding_of_build(manifest: Manifest) -> Finding:
    assert manifest.check
    built_with: str = manifest.backend
    if manifest.plan:
        built_with += f", {manifest.plan.typing} typing"
    accuracy = manifest.plan_check or f"its logits are {manifest.check.logit_error:.1%} off the float model's"
    detail = f"{built_with}; {accuracy}"
    abandoned = [attempt for attempt in manifest.attempts if not attempt.outcome.startswith("kept")]
    if not abandoned:
        return Finding("ok", detail)
    reasons = "; ".join(f"{attempt.candidate}: {attempt.outcome}" for attempt in abandoned)
    return Finding("missing", f"{detail}. It fell back from {reasons}", _REPORT_IT)


def _detect(detector: Detector, frames: list[Frame]) -> list[tuple[Frame, Detections]]:
    """Each frame, copied to where the CPU can read it, with its detections."""
    return [(frame.copied(), found) for frame, found in detector.stream(frames)]


def _agreement(on_gpu: Detections, on_cpu: Detections) -> float:
    """From 0 to 1."""
    credit, box_count = soft_agreement(on_gpu, on_cpu, _COMPARED_CONFIDENCE)
    return credit / max(box_count, _MIN_BOXES)


def _noise(pixel_format: PixelFormat, size_hw: tuple[int, int], seed: int) -> Frame:
    """A frame of random pixels. If it is read even one pixel off, a random network finds other boxes in it."""
    rng = np.random.default_rng(seed)
    planes = tuple(rng.integers(0, 256, shape, np.uint8) for shape in plane_shapes(pixel_format, size_hw))
    return Frame(planes, pixel_format)
