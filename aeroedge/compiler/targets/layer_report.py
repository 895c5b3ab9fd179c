"""What TensorRT made of a graph: each fused layer, with its precision and its time."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from aeroedge.core.layer_report import Layer, LayerReport
from aeroedge.runtime.backends.tensorrt import TensorRtNetwork
from aeroedge.runtime.backends.tensorrt_library import Library

_PROFILED_RUNS = 20
# TensorRT names a type within a phrase, such as "Thirty-two wide channel vectorized row major Int8 format".
_PRECISION_BY_KEYWORD = {
    "int8": "int8",
    "bf16": "bf16",
    "bfloat": "bf16",
    "fp16": "fp16",
    "half": "fp16",
    "fp32": "fp32",
    "float": "fp32",
}


def report_layers(library: Library, network: TensorRtNetwork, run: Callable[[], None]) -> LayerReport:
    """`run` runs `network` once, outside any CUDA graph, so that TensorRT can time each layer."""
    times_ms: dict[str, list[float]] = defaultdict(list)

    class Profiler(library.trt.IProfiler):  # type: ignore[misc, name-defined]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            times_ms[layer_name].append(ms)

    profiler = Profiler()  # held in a variable so that it outlives the runs: TensorRT only borrows it
    network.report_layer_times(profiler)
    for _ in range(_PROFILED_RUNS):
        run()

    layers = []
    engine_info = msgspec.json.decode(network.describe_layers())
    for entry in engine_info.get("Layers", []):
        details: dict[str, Any] = entry if isinstance(entry, dict) else {"Name": entry}  # some entries are only a name
        name = details.get("Name", "")
        time_ms = round(statistics.median(times_ms[name]), 5) if name in times_ms else None
        layers.append(Layer(name, details.get("LayerType"), _precision(details), time_ms, details))
    return LayerReport(library=library.title, layers=tuple(layers))


def _precision(details: dict[str, Any]) -> str | None:
    """A layer's precision. Inputs go before outputs, since an INT8 convolution that ends a region writes floats."""
    for tensor in (*details.get("Inputs", ()), *details.get("Outputs", ())):
        phrase = f"{tensor.get('Format/Datatype', '')} {tensor.get('Datatype', '')}".lower()
        for keyword, precision in _PRECISION_BY_KEYWORD.items():
            if keyword in phrase:
                return precision
    return None
