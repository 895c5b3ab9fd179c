"""Holding a finished engine against the float model, before it is installed.

This catches a broken engine: an overflow, a wrong table, a miscompiled layer. It does not measure accuracy.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx

from aeroedge.compiler.half import with_explicit_rounding
from aeroedge.compiler.source import Source
from aeroedge.core.errors import ModelError
from aeroedge.core.manifest import MODEL, Check, EngineFolder
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.backends.select import CPU_BACKENDS, host_network

# FP32 allows for a GPU's TF32. docs/engines.md gives typical values.
ERROR_LIMITS = {"fp32": 0.01, "fp16": 0.1, "int8": 0.3}
_REMEDIES = {
    "fp32": "Try another --backend.",
    "fp16": "Give --calibration frames so that large layers are found and kept in FP32, or use --precision fp32.",
    "int8": "Calibrate on more frames like those that the drone will see, or use --precision fp16.",
}


def check_engine(folder: EngineFolder, source: Source, inputs: list[np.ndarray], described: str) -> Check:
    reference = cpu_network(source.model.SerializeToString())
    expected = [np.concatenate(parts) for parts in zip(*map(reference, inputs), strict=True)]
    if not all(np.isfinite(values).all() for values in expected):
        raise ModelError("The float model itself gives NaN or infinity. Check its weights, --scale, --mean and --std.")
    with _finished_network(folder) as (network, ran):
        found = [np.concatenate(parts) for parts in zip(*map(network, inputs), strict=True)]
    errors = [_relative_error(*pair) for pair in zip(found, expected, strict=True)]
    precision = folder.manifest.precision
    if not np.max(errors) <= ERROR_LIMITS[precision]:
        problem = f"is off by {np.max(errors):.0%}" if np.isfinite(errors).all() else "overflows"
        raise ModelError(
            f"The {precision} engine was not installed: on {described} it {problem}, where "
            f"{ERROR_LIMITS[precision]:.0%} of the float model's spread is allowed. {_REMEDIES[precision]}"
        )
    return Check(ran, described, *errors)


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    if not np.isfinite(found).all():
        return np.inf
    # The floor serves untrained models, whose outputs hardly vary.
    spread = max(expected.std(dtype=np.float64), 0.05 * np.abs(expected).mean(dtype=np.float64), 1e-6)
    # The median, because cells in the padding all err together and say nothing about the picture.
    return float(np.median(np.abs(found - expected)) / spread)


@contextmanager
def _finished_network(folder: EngineFolder) -> Iterator[tuple[HostNetwork, str]]:
    manifest = folder.manifest
    if manifest.gpu:
        from aeroedge.runtime.cuda.bare import bare_network

        with bare_network(folder) as network:
            yield network, f"the engine, on {manifest.gpu.name}"
    elif manifest.backend == "torch" or (manifest.backend in CPU_BACKENDS and manifest.precision != "fp16"):
        yield host_network(manifest.backend, folder.file(MODEL).read_bytes()), "the engine, on the CPU"
    else:
        rounded = with_explicit_rounding(onnx.load(folder.file(MODEL)))
        unrun = "; the plan itself has not run, as there is no GPU" if manifest.plan else ""
        yield cpu_network(rounded.SerializeToString()), f"{MODEL} on the CPU, rounded as FP16 would be{unrun}"
