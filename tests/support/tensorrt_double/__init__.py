"""TensorRT on the simulated GPU. It runs graphs with ONNX Runtime, and enforces TensorRT's documented rules."""

import enum
from importlib.machinery import ModuleSpec
from types import ModuleType

from tests.support.tensorrt_api import real_api
from tests.support.tensorrt_double import vetting
from tests.support.tensorrt_double.building import Builder, OnnxParser
from tests.support.tensorrt_double.running import Runtime
from tests.support.tensorrt_double.vetting import Callbacks, IProfiler, IProgressMonitor, checked_call


def play(version):
    """A module that stands in for `tensorrt` at that version, or for `tensorrt_rtx`."""
    api = real_api(version)
    trt = vetting.trt = ModuleType("tensorrt_rtx" if version == "rtx" else "tensorrt")
    trt.__spec__, trt.__version__, trt.api = ModuleSpec(trt.__name__, None), api["__version__"], api
    trt.is_rtx = version == "rtx"
    for name, members in api.items():
        if isinstance(members, dict) and "enum" in members:
            setattr(trt, name, enum.IntEnum(name, members["enum"]))
    trt.ILogger = type(
        "ILogger", (Callbacks,), {"Severity": enum.IntEnum("Severity", api["ILogger"]["Severity"]["enum"])}
    )
    trt.IProgressMonitor, trt.IProfiler = IProgressMonitor, IProfiler
    for double in (Builder, OnnxParser, Runtime):
        setattr(trt, double.__name__, checked_call(double.__name__, "__init__", double))
    # What a test may change or look at.
    trt.builds, trt.unsupported, trt.fail_strong_typing, trt.uncapturable = [], (), False, False
    trt.build_steps, trt.on_step = 4, lambda step: None
    trt.warnings, trt.kernel_compilations = [], 0
    trt.plant = lambda build: None  # from a plan_rules.Build to the name of a fault
    return trt
