"""OpenVINO, which runs INT8 and bf16 for real on x86 CPUs."""

import importlib.util
import io
import os
import sys
import threading
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np

from aeroedge.core.contract import DISTANCES, LOGITS
from aeroedge.core.errors import ModelError, first_line, require
from aeroedge.runtime.backends.base import HostNetwork

_MOST_STREAMS = 4  # a 1080p frame has only nine tiles to share out
# OpenVINO's bindings set up their tables in the first run, and let go of the GIL meanwhile. A second thread that comes
# then waits for the tables while it holds the GIL, and both hang.
_FIRST_RUN = threading.Lock()


def is_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


@cache
def _core() -> Any:
    # Importing it sends Intel a usage report, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "openvino").Core()


def has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def blob_target() -> str:
    """What a blob made here is good for."""
    core = _core()
    name, features = (core.get_property("CPU", key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES"))
    return f"OpenVINO {core.get_versions('CPU')['CPU'].build_number} on {name} ({', '.join(features)})"


def compile_blob(model: bytes, bf16: bool) -> bytes:
    """It loads in a fifth of the time that compiling takes."""
    _compile(model, bf16).export_model(blob := io.BytesIO())
    return blob.getvalue()


def blob_network(blob: bytes, bf16: bool) -> HostNetwork:
    return _network(_core().import_model(io.BytesIO(blob), "CPU", _settings(bf16)))


def cpu_network(model: bytes, bf16: bool) -> HostNetwork:
    return _network(_compile(model, bf16))


def side_by_side(model: bytes, bf16: bool) -> list[HostNetwork]:
    """Networks that share the cores out. Each is slower than one that has them all, and together they are faster."""
    compiled = _compile(model, bf16, streams=min(os.cpu_count() or 1, _MOST_STREAMS))
    return [_network(compiled) for _ in range(compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))]


def _settings(bf16: bool) -> dict[str, str]:
    """Left to itself, it lowers the precision wherever the CPU allows, and no gate would have seen that."""
    return {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16" if bf16 and has_bf16() else "f32"}


def _compile(model: bytes, bf16: bool, streams: int = 1) -> Any:
    core, settings = _core(), _settings(bf16)
    if streams > 1:
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(streams)}
    try:
        return core.compile_model(core.read_model(model), "CPU", settings)
    except RuntimeError as error:
        raise ModelError(f"OpenVINO cannot load the model: {first_line(error)}\nUse --backend onnxruntime.") from error


def _network(compiled: Any) -> HostNetwork:
    request, has_run = compiled.create_infer_request(), False

    def run(images: np.ndarray) -> list[np.ndarray]:
        nonlocal has_run
        with nullcontext() if has_run else _FIRST_RUN:
            outputs = request.infer([images], share_inputs=True)
            has_run = True
            return [outputs[LOGITS], outputs[DISTANCES]]

    return run
