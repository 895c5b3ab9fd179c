"""OpenVINO, which runs INT8 and bf16 for real on x86 CPUs."""

import importlib.util
import sys
from functools import cache
from typing import Any

import numpy as np

from aeroedge.core.contract import DISTANCES, LOGITS
from aeroedge.core.errors import ModelError, first_line, require
from aeroedge.runtime.backends.base import HostNetwork


def is_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


@cache
def _core() -> Any:
    # Importing it sends Intel a usage report, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "openvino").Core()


def has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def cpu_network(model: bytes, bf16: bool) -> HostNetwork:
    core = _core()
    # Left to itself, it lowers the precision wherever the CPU allows, and no gate would have seen that.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16" if bf16 and has_bf16() else "f32"}
    try:
        request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    except RuntimeError as error:
        raise ModelError(f"OpenVINO cannot load the model: {first_line(error)}\nUse --backend onnxruntime.") from error

    def run(images: np.ndarray) -> list[np.ndarray]:
        outputs = request.infer([images], share_inputs=True)
        return [outputs[LOGITS], outputs[DISTANCES]]

    return run
