"""Holding a finished engine against the float model, before it is installed.

Its raw outputs show a broken engine: an overflow, a wrong table, a miscompiled layer. The gate then measures accuracy.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.candidates import Candidate
from aeroedge.compiler.evidence import Evidence
from aeroedge.compiler.gate.accuracy import AccuracyGate
from aeroedge.compiler.rewrites.fp16 import with_explicit_rounding
from aeroedge.core.contract import Contract, boxes_xyxy
from aeroedge.core.errors import ModelError
from aeroedge.core.frame import as_frame
from aeroedge.core.manifest import MODEL, Check, EngineFolder, Manifest
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.backends.select import CPU_BACKENDS, folder_network
from aeroedge.runtime.preprocess import Preprocessor
from aeroedge.video.sampling import spread

Outputs = Sequence[np.ndarray]
_CHECK_FRAMES, _SPARSE_CELLS = 4, 200
# FP32 allows for a GPU's TF32. docs/engines.md gives typical values.
ERROR_LIMITS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.2, "int8": 0.3}
_REMEDIES = {
    "fp32": "Try another --backend.",
    "fp16": "Give --calibration frames so that large layers are found and kept in FP32, or use --precision fp32.",
    "bf16": "Use --precision fp32.",
    "int8": "Calibrate on more frames like the drone's, get a table from aeroedge fine-tune, or use --precision fp16.",
}


def vet_engine(
    folder: EngineFolder, candidate: Candidate, evidence: Evidence, accuracy: AccuracyGate | None, progress: Progress
) -> EngineFolder:
    """The folder, with what was measured in its manifest. Raises ModelError if it must not be installed."""
    manifest, gate = folder.manifest, None
    progress("Checking the engine", 0, None)
    with _finished_network(folder) as (network, ran):
        check = _check_outputs(network, ran, manifest, evidence)
        progress("Checking the engine", 1, 1)
        if accuracy and (accuracy.has_stored_reference or not manifest.is_the_float_model):
            gate = accuracy.measure(network, manifest.contract, str(candidate))
    if gate and gate.verdict == "fail":
        lost = "; ".join(str(one) for one in gate.measures if one.high < one.limit)
        raise ModelError(
            f"The {manifest.precision} engine was not installed: on {gate.frames}, against the float model, it has "
            f"{lost}.\n{_REMEDIES[manifest.precision]}{' Or use --head dense.' * candidate.sparse}"
        )
    return EngineFolder(folder.path, msgspec.structs.replace(manifest, check=check, gate=gate))


def _check_outputs(network: HostNetwork, ran: str, manifest: Manifest, evidence: Evidence) -> Check:
    source, precision = evidence.source, manifest.precision
    if evidence.data:
        inputs = [images.copy() for images in itertools.islice(evidence.data.inputs(), _CHECK_FRAMES)]
        described = f"{len(inputs)} of the calibration frames"
    elif evidence.gate_frames:
        preprocess, inputs = Preprocessor(source.contract.input), []
        for image in evidence.gate_frames.sample(_CHECK_FRAMES):
            preprocess(as_frame(image))
            inputs.append(preprocess.images.copy())
        described = f"{len(inputs)} of the gate's frames"
    else:
        inputs, described = [next(graphs.probe_inputs(source.contract.input))], "a generated pattern"
    expected = list(map(cpu_network(source.model.SerializeToString()), inputs))
    found = _in_every_place(network, inputs, manifest.contract.batch)
    expected = [expected[at % len(inputs)] for at in range(len(found))]
    if not all(np.isfinite(values).all() for outputs in expected for values in outputs):
        raise ModelError("The float model itself gives NaN or infinity. Check its weights, --scale, --mean and --std.")
    if manifest.contract.head.sparse:
        pairs = [_at_the_same_cells(*pair, manifest.contract) for pair in zip(found, expected, strict=True)]
        found, expected = ([pair[side] for pair in pairs] for side in (0, 1))
    errors = [
        _relative_error(*(np.concatenate([one[at] for one in side]) for side in (found, expected))) for at in (0, 1)
    ]
    if not np.max(errors) <= ERROR_LIMITS[precision]:
        problem = f"is off by {np.max(errors):.0%}" if np.isfinite(errors).all() else "overflows"
        raise ModelError(
            f"The {precision} engine was not installed: on {described} it {problem}, where "
            f"{ERROR_LIMITS[precision]:.0%} of the float model's spread is allowed. {_REMEDIES[precision]}"
        )
    return Check(ran, described, *errors)


def _in_every_place(network: HostNetwork, inputs: list[np.ndarray], batch: int) -> list[Outputs]:
    """Each input's outputs, the inputs being repeated until the last batch is full."""
    found: list[Outputs] = []
    for start in range(0, len(inputs), batch):
        logits, distances = network(np.concatenate([inputs[at % len(inputs)] for at in range(start, start + batch)]))
        found += zip(logits[:, None], distances[:, None], strict=True)
    return found


def _at_the_same_cells(found: Outputs, expected: Outputs, contract: Contract) -> tuple[Outputs, Outputs]:
    """Some of a sparse head's cells, and the dense head's that have the nearest boxes, both as the dense head gives."""
    cells = contract.dense().cells()
    dense_xyxy = boxes_xyxy(expected[1][0], cells)
    rows = spread(contract.head.cell_count - 1, _SPARSE_CELLS)
    xyxy = boxes_xyxy(found[1][0], contract.cells())[:, rows]
    nearest = [np.abs(dense_xyxy - box[:, None]).sum(axis=0).argmin() for box in xyxy.T]
    distances = expected[1][..., nearest] + (xyxy - dense_xyxy[:, nearest]) * [[-1], [-1], [1], [1]] / cells[2, nearest]
    return [found[0][..., rows], distances], [output[..., nearest] for output in expected]


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    if not np.isfinite(found).all():
        return np.inf
    # The floor serves untrained models, whose outputs hardly vary.
    usual = max(expected.std(dtype=np.float64), 0.05 * np.abs(expected).mean(dtype=np.float64), 1e-6)
    # The median, because cells in the padding all err together and say nothing about the picture.
    return float(np.median(np.abs(found - expected)) / usual)


@contextmanager
def _finished_network(folder: EngineFolder) -> Iterator[tuple[HostNetwork, str]]:
    manifest = folder.manifest
    if manifest.gpu:
        from aeroedge.runtime.cuda.bare import bare_network

        with bare_network(folder) as network:
            yield network, f"the engine, on {manifest.gpu.name}"
    elif manifest.backend in CPU_BACKENDS and (manifest.backend, manifest.precision) != ("onnxruntime", "fp16"):
        yield folder_network(manifest.backend, folder), "the engine, on the CPU"
    else:
        rounded = with_explicit_rounding(onnx.load(folder.file(MODEL)))
        unrun = "; the plan itself has not run, as there is no GPU" if manifest.plan else ""
        yield cpu_network(rounded.SerializeToString()), f"{MODEL} on the CPU, rounded as FP16 would be{unrun}"
