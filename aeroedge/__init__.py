"""Small-object detectors on drones. docs/runtime.md covers Detector; docs/engines.md the functions that build."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from aeroedge.core.detections import Detections
from aeroedge.core.errors import AeroEdgeError, DeviceError, EngineError, InputError, ModelError
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import inspect_engine
from aeroedge.core.version import VERSION as __version__
from aeroedge.runtime.detector import Detector
from aeroedge.video.detect import detect
from aeroedge.video.draw import annotate
from aeroedge.video.sources import open_source

if TYPE_CHECKING:
    from aeroedge.compiler.build import build_engine
    from aeroedge.compiler.calibration import calibrate
    from aeroedge.compiler.export import export
    from aeroedge.compiler.options import ModelOptions

__all__ = [
    "AeroEdgeError",
    "Detections",
    "Detector",
    "DeviceError",
    "EngineError",
    "Frame",
    "InputError",
    "ModelError",
    "ModelOptions",
    "__version__",
    "annotate",
    "build_engine",
    "calibrate",
    "detect",
    "export",
    "inspect_engine",
    "open_source",
]

# ONNX Runtime's official wheels report to Microsoft unless this is set before they load. Nothing above loads them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The compiler loads on first use, so that a program on board never pays for it.
_COMPILER = {"build_engine": "build", "calibrate": "calibration", "export": "export", "ModelOptions": "options"}


def __getattr__(name: str) -> Any:
    if name not in _COMPILER:
        raise AttributeError(f"module 'aeroedge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"aeroedge.compiler.{_COMPILER[name]}"), name)
