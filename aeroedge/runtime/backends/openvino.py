"""OpenVINO, which has real INT8 and bf16 kernels for x86 CPUs. The other CPU backends only simulate INT8."""

import importlib.util
import io
import os
import sys
import threading
from functools import cache
from typing import Any

import numpy as np

from aeroedge.core.contract import DISTANCES, LOGITS
from aeroedge.core.errors import ModelError, first_line, require
from aeroedge.core.option_names import option
from aeroedge.runtime.backends.base import HostNetwork

_MAX_STREAMS = 4  # a 1080p frame has only nine tiles to share out
# OpenVINO's bindings set up their tables in the first run, and release the GIL meanwhile. A second thread that starts
# then waits for the tables while it holds the GIL, and both hang.
_FIRST_RUN_LOCK = threading.Lock()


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
    """The OpenVINO version and the CPU. A blob, which is a compiled model, loads only where these are the same."""
    core = _core()
    version = core.get_versions("CPU")["CPU"].build_number
    cpu_name = core.get_property("CPU", "FULL_DEVICE_NAME")
    features = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return f"OpenVINO {version} on {cpu_name} ({', '.join(features)})"


def compile_blob(model: bytes, bf16: bool) -> bytes:
    """A blob loads in a fifth of the time that compiling takes."""
    blob = io.BytesIO()
    _compile(model, bf16).export_model(blob)
    return blob.getvalue()


def blob_network(blob: bytes, bf16: bool) -> HostNetwork:
    compiled = _core().import_model(io.BytesIO(blob), "CPU", _settings(bf16))
    return _network(compiled)


def cpu_network(model: bytes, bf16: bool) -> HostNetwork:
    return _network(_compile(model, bf16))


def parallel_networks(model: bytes, bf16: bool) -> list[HostNetwork]:
    """Networks that each use some of the cores. Each is slower than one that has them all; together they are faster."""
    streams = min(os.cpu_count() or 1, _MAX_STREAMS)
    compiled = _compile(model, bf16, streams)
    count = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    return [_network(compiled) for _ in range(count)]


def _settings(bf16: bool) -> dict[str, str]:
    # By default OpenVINO lowers the precision wherever the CPU allows, which the accuracy gate would not have measured.
    precision = "bf16" if bf16 and has_bf16() else "f32"
    return {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}


def _compile(model: bytes, bf16: bool, streams: int = 1) -> Any:
    core = _core()
    settings = _settings(bf16)
    if streams > 1:
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(streams)}
    try:
        return core.compile_model(core.read_model(model), "CPU", settings)
    except RuntimeError as error:
        raise ModelError(
            f"OpenVINO cannot load the model: {first_line(error)}\nUse {option('backend', 'onnxruntime')}."
        ) from error


def _network(compiled: Any) -> HostNetwork:
    request = compiled.create_infer_request()
    has_run = False

    def infer(images: np.ndarray) -> list[np.ndarray]:
        outputs = request.infer([images], share_inputs=True)
        return [outputs[LOGITS], outputs[DISTANCES]]

    def run(images: np.ndarray) -> list[np.ndarray]:
        nonlocal has_run
        if has_run:
            return infer(images)
        with _FIRST_RUN_LOCK:
            outputs = infer(images)
        has_run = True
        return outputs

    return run
