"""Building a tiny engine here, and holding what the GPU does with it against the CPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from aeroedge.compiler.build import build_engine
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.detections import Detections
from aeroedge.core.errors import DeviceError
from aeroedge.core.frame import Frame, PixelFormat, plane_shapes
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.prepared import Backend, HeadChoice, Precision
from aeroedge.evaluation.agreement import soft_agreement
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.cpu import CpuPipeline
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.detector import DEFAULT_MAX_DETECTIONS, Detector
from aeroedge.runtime.tiles import detect_in_tiles
from aeroedge.video.outputs.pictures import write_image
from aeroedge.video.sources import live
from aeroedge.workflows.diagnosis.finding import Checks, Finding
from aeroedge.workflows.diagnosis.tiny_model import STRIDE, tiny_model

_SIZE_HW, _SPARSE_SIZE_HW, _FRAME_HW = (96, 128), (192, 256), (180, 322)
_SURE, _UNSURE = 0.5, DecodeOptions(0.4, None, DEFAULT_MAX_DETECTIONS)
_LEAST_AGREEMENT, _LEAST_BOXES = 0.97, 10
_REPORT_IT = "Send the report file to the project."
_PATTERN = "gst:videotestsrc num-buffers=1 pattern=snow ! video/x-raw,format=NV12,width=160,height=120"


class SelfTest:
    """The engine is held against its graph by its build. The rest is held against the CPU's preprocessing and
    decoding around that same engine, so that a fault in either half shows as its own.
    """

    def __init__(self, scratch: Path, backend: Backend) -> None:
        self._scratch, self._backend = scratch, backend

    def checks(self) -> Checks:
        """The first builds the engine that the others need."""
        if self._backend in CPU_BACKENDS:
            return {"CPU engine": partial(self._build, "fp32")}
        checks: Checks = {"FP16 engine": partial(self._build, "fp16"), "Kernels": self._kernels}
        checks |= {"Graph capture": self._graph, "Zero-copy": self._lent, "Tiles": self._tiles}
        if machine.is_jetson():
            checks["Camera buffers"] = self._camera_buffers
        return checks | {
            "INT8 engine": partial(self._build, "int8"),
            "Sparse head": partial(self._build, "fp16", "sparse"),
        }

    def _build(self, precision: Precision, head: HeadChoice = "dense") -> Finding:
        # A sparse head needs many cells, and most of them quiet.
        size_hw, class_bias = (_SPARSE_SIZE_HW, -2.4) if head == "sparse" else (_SIZE_HW, -0.3)
        onnx.save(tiny_model(size_hw, class_bias), model := self._scratch / "tiny.onnx")
        needs_frames = precision == "int8" or head == "sparse"
        for seed in range(4 * needs_frames):
            write_image(self._scratch / "frames" / f"{seed}.png", _noise("bgr", size_hw, seed).planes[0])
        manifest = build_engine(
            model,
            self._scratch / (precision if head == "dense" else head),
            precision=precision,
            backend=self._backend,
            head=head,
            batch=2 if head == "dense" else 1,
            calibration=self._scratch / "frames" if needs_frames else None,
            options=ModelOptions(strides=(STRIDE,), size_hw=size_hw),
        ).manifest
        assert manifest.check
        how = f"{manifest.backend}, {manifest.plan.typing} typing" if manifest.plan else manifest.backend
        against_float = f"its logits are {manifest.check.logit_error:.1%} off the float model's"
        detail = f"{how}; {manifest.plan_check or against_float}"
        if given_up := [
            f"{one.candidate}: {one.outcome}" for one in manifest.attempts if not one.outcome.startswith("kept")
        ]:
            return Finding("missing", f"{detail}. It fell back from {'; '.join(given_up)}", _REPORT_IT)
        return Finding("ok", detail)

    def _kernels(self) -> Finding:
        formats: tuple[PixelFormat, ...] = ("bgr", "nv12", "i420")
        return self._compare("BGR, NV12 and I420", lambda _: [_noise(one, _FRAME_HW, 0) for one in formats])

    def _graph(self) -> Finding:
        with Detector(self._scratch / "fp16") as detector:
            if not detector.uses_cuda_graph and self._backend != "onnxruntime-cuda":
                return Finding("failed", "it runs without a CUDA graph, and so more slowly", _REPORT_IT)
        sizes_hw = [(97 + 20 * step, 300 - 30 * step) for step in range(6)]
        return self._compare("6 sizes in turn", lambda _: [_noise("bgr", size_hw, 1) for size_hw in sizes_hw])

    def _lent(self) -> Finding:
        def frames(detector: Detector) -> list[Frame]:
            lent = detector.lend_frame(_FRAME_HW, "nv12")
            for plane, pixels in zip(lent.planes, _noise("nv12", _FRAME_HW, 2).planes, strict=True):
                plane[:] = pixels
            return [lent]

        return self._compare("a lent NV12 frame", frames)

    def _tiles(self) -> Finding:
        return self._compare("a tiled frame", lambda _: [_noise("nv12", (150, 200), 3)], tile=True)

    def _camera_buffers(self) -> Finding:
        try:
            frames = list(source := live.LiveSource(_PATTERN))
        except DeviceError:
            return Finding("missing", "not tried, for want of GStreamer")
        if source.memory != live.IN_PLACE:
            return Finding("missing", f"frames come by {source.memory}: {source.why_copied}", _REPORT_IT)
        copied, *_ = live.LiveSource(_PATTERN, zero_copy=False)
        if np.abs(frames[0].copied().planes[0].astype(int) - copied.planes[0]).mean() > 2:
            return Finding("failed", "NVMM read in place shows other pixels than its copy", _REPORT_IT)
        return self._compare(source.memory, lambda _: frames)

    def _compare(self, what: str, make_frames: Callable[[Detector], list[Frame]], tile: bool = False) -> Finding:
        from aeroedge.runtime.cuda.bare import bare_network

        folder = EngineFolder.open(self._scratch / "fp16")
        with Detector(folder.path, confidence=_UNSURE.confidence, tile=tile) as detector:
            results = [(frame.copied(), found) for frame, found in detector.stream(make_frames(detector))]
        with bare_network(folder) as network:
            cpu = CpuPipeline(network, folder.manifest.contract, _UNSURE)

            def on_cpu(frame: Frame) -> Detections:
                if tile:
                    return detect_in_tiles(cpu, detector.tiling, _UNSURE.max_detections, frame)
                return cpu.submit(frame)()[0]

            scores = np.array([soft_agreement(found, on_cpu(frame), _SURE) for frame, found in results])
        least = (scores[:, 0] / np.maximum(scores[:, 1], _LEAST_BOXES)).min()
        detail = f"{what}: {least:.1%} agreement with the CPU"
        return Finding("ok", detail) if least >= _LEAST_AGREEMENT else Finding("failed", detail, _REPORT_IT)


def _noise(pixel_format: PixelFormat, size_hw: tuple[int, int], seed: int) -> Frame:
    """Any slip of a pixel changes what a random network finds in it."""
    rng = np.random.default_rng(seed)
    return Frame(
        tuple(rng.integers(0, 256, shape, np.uint8) for shape in plane_shapes(pixel_format, size_hw)), pixel_format
    )
