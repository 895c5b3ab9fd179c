"""What TensorRT made of a graph: each fused layer, with its precision and its time."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from aeroedge.core.layer_report import Layer, LayerReport
from aeroedge.runtime.backends.tensorrt import TensorRtNetwork
from aeroedge.runtime.backends.tensorrt_library import Library

_RUNS = 20
# TensorRT names a type within a phrase, such as "Thirty-two wide channel vectorized row major Int8 format".
_PRECISIONS = {
    "int8": "int8",
    "bf16": "bf16",
    "bfloat": "bf16",
    "fp16": "fp16",
    "half": "fp16",
    "fp32": "fp32",
    "float": "fp32",
}


def report_layers(library: Library, network: TensorRtNetwork, run: Callable[[], None]) -> LayerReport:
    times_ms: dict[str, list[float]] = defaultdict(list)

    class Profiler(library.trt.IProfiler):  # type: ignore[misc, name-defined]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            times_ms[layer_name].append(ms)

    profiler = Profiler()  # named so that it outlives the runs: TensorRT only borrows it
    network.report_layer_times(profiler)
    for _ in range(_RUNS):
        run()

    layers = []
    for described in msgspec.json.decode(network.describe_layers()).get("Layers", []):
        details: dict[str, Any] = described if isinstance(described, dict) else {"Name": described}
        name = details.get("Name", "")
        time_ms = round(statistics.median(times_ms[name]), 5) if name in times_ms else None
        layers.append(Layer(name, details.get("LayerType"), _precision(details), time_ms, details))
    return LayerReport(library=library.title, layers=tuple(layers))


def _precision(details: dict[str, Any]) -> str | None:
    """That of its first input: an INT8 convolution that ends a region writes floats."""
    for tensor in (*details.get("Inputs", ()), *details.get("Outputs", ())):
        phrase = f"{tensor.get('Format/Datatype', '')} {tensor.get('Datatype', '')}".lower()
        if precision := next((name for word, name in _PRECISIONS.items() if word in phrase), None):
            return precision
    return None
