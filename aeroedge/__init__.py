"""Small-object detectors on drones. README.md says which page of docs/ covers each function."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from aeroedge.core.detections import Detections
from aeroedge.core.errors import AeroEdgeError, DeviceError, EngineError, InputError, ModelError, require
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import inspect_engine
from aeroedge.core.version import VERSION as __version__
from aeroedge.runtime.detector import Detector
from aeroedge.runtime.offline_cores import guard_onnxruntime as _guard_onnxruntime
from aeroedge.video.outputs.draw import annotate
from aeroedge.video.sources.opening import open_source

if TYPE_CHECKING:
    from aeroedge.benchmark.telemetry.tegrastats import read_tegrastats
    from aeroedge.compiler.build import build_engine
    from aeroedge.compiler.export import export
    from aeroedge.compiler.importing.options import ModelOptions
    from aeroedge.compiler.int8.calibration import calibrate
    from aeroedge.compiler.recipe import read_recipe
    from aeroedge.core.results import FoundObject, Result
    from aeroedge.data.folder import read_dataset
    from aeroedge.flight.camera import Camera
    from aeroedge.flight.locator import Locator
    from aeroedge.models.catalog import list_models
    from aeroedge.tracking.focus.focus import Focus
    from aeroedge.tracking.tracker import Tracker
    from aeroedge.training.fine_tune import fine_tune
    from aeroedge.training.train import train
    from aeroedge.video.outputs.background import Writer
    from aeroedge.video.sources.live import LiveSource
    from aeroedge.workflows.benchmarking import benchmark_engines
    from aeroedge.workflows.demo import demo
    from aeroedge.workflows.detect import detect
    from aeroedge.workflows.doctor import doctor
    from aeroedge.workflows.evaluate import evaluate
    from aeroedge.workflows.pipeline.pipeline import Pipeline
    from aeroedge.workflows.submission import write_submission

__all__ = [
    "AeroEdgeError",
    "Camera",
    "Detections",
    "Detector",
    "DeviceError",
    "EngineError",
    "Focus",
    "FoundObject",
    "Frame",
    "InputError",
    "LiveSource",
    "Locator",
    "ModelError",
    "ModelOptions",
    "Pipeline",
    "Result",
    "Tracker",
    "Writer",
    "__version__",
    "annotate",
    "benchmark_engines",
    "build_engine",
    "calibrate",
    "demo",
    "detect",
    "doctor",
    "evaluate",
    "export",
    "fine_tune",
    "inspect_engine",
    "list_models",
    "open_source",
    "read_dataset",
    "read_recipe",
    "read_tegrastats",
    "train",
    "write_submission",
]

# ONNX Runtime's official wheels report to Microsoft unless this is set before they load. Nothing above loads them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
_guard_onnxruntime()  # which would abort the process on a Jetson in a low power mode

# These load on first use, so that a program pays only for those that it needs.
_LAZY = {
    "Camera": "flight.camera",
    "FoundObject": "core.results",
    "LiveSource": "video.sources.live",
    "Locator": "flight.locator",
    "ModelOptions": "compiler.importing.options",
    "Pipeline": "workflows.pipeline.pipeline",
    "Result": "core.results",
    "Focus": "tracking.focus.focus",
    "Tracker": "tracking.tracker",
    "Writer": "video.outputs.background",
    "benchmark_engines": "workflows.benchmarking",
    "build_engine": "compiler.build",
    "calibrate": "compiler.int8.calibration",
    "demo": "workflows.demo",
    "detect": "workflows.detect",
    "doctor": "workflows.doctor",
    "evaluate": "workflows.evaluate",
    "export": "compiler.export",
    "fine_tune": "training.fine_tune",
    "list_models": "models.catalog",
    "read_dataset": "data.folder",
    "read_recipe": "compiler.recipe",
    "read_tegrastats": "benchmark.telemetry.tegrastats",
    "train": "training.train",
    "write_submission": "workflows.submission",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'aeroedge' has no attribute {name!r}")
    if name in ("train", "fine_tune"):
        for module in ("torch", "safetensors", "matplotlib"):
            require(module, "train")
        require("cv2", "train,opencv")
    if name in ("benchmark_engines", "demo"):
        for module in ("jinja2", "matplotlib", "psutil"):
            require(module, "train" if name == "demo" else "benchmark")
    return getattr(importlib.import_module(f"aeroedge.{_LAZY[name]}"), name)
