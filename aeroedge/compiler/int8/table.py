"""The calibration table, in our JSON and in TensorRT's cache format. docs/formats.md describes both."""

import hashlib
import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.qdq import INT8_MAX
from aeroedge.core.errors import InputError
from aeroedge.core.files import read_versioned, to_json

FORMAT_VERSION = 2
CACHE_SUFFIX = ".cache"
_CACHE_HEADER = "TRT-100300-EntropyCalibration2"
# The cache format has no field for a hash or a size, so they are written as the name of a tensor that no model has.
_FINGERPRINT_PREFIX = "aeroedge-"
_FINGERPRINT_NAME = re.compile(_FINGERPRINT_PREFIX + r"(?P<sha256>\w+)(?:-(?P<height>\d+)-(?P<width>\d+))?")
_REMEDY = "Make a new table with aeroedge calibrate, or pass a folder of images."


class TunedLayer(msgspec.Struct, frozen=True):
    weights: bytes  # float16, in the INT8 steps of the model's own weights
    biases: bytes  # float32


class CalibrationTable(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    method: str
    model_sha256: str  # of the model and its preprocessing: see `model_fingerprint`
    data_sha256: str | None  # None, like `frames`, when read from a TensorRT cache
    frames: int | None
    ranges: dict[str, Annotated[float, msgspec.Meta(ge=0)]]  # by tensor: the |value| that maps to 127
    peaks: dict[str, float]  # by tensor: the largest |value| seen, which decides what may be FP16
    size_hw: tuple[int, int] | None = None  # so that a build can take the input shape that calibration chose
    busiest_cells: tuple[int, ...] = ()  # by level: the most active cells in any one frame
    lows: dict[str, float] = {}  # by tensor: the least value seen
    means: dict[str, bytes] = {}  # by tensor: each channel's mean, as float32
    errors: dict[str, float] = {}  # by method tried: the output error with every layer in INT8
    sensitivity: dict[str, Annotated[float, msgspec.Meta(ge=0)]] = {}  # by layer: the error with it alone INT8
    tuned: dict[str, TunedLayer] = {}  # by layer
    tuning_errors: tuple[float, float] | None = None  # on held-out frames, before and after


def model_fingerprint(source: Source) -> str:
    """A hash of the model, its input size and its preprocessing. A table is valid only where this is the same."""
    spec = msgspec.structs.asdict(source.contract.input)
    if spec["placement"] == "centre":  # tables that have no placement in their hash are centred, and must stay valid
        del spec["placement"]
    return hashlib.sha256(source.sha256.encode() + msgspec.json.encode(spec)).hexdigest()


def table_bytes(table: CalibrationTable, as_cache: bool = False) -> bytes:
    return _cache_bytes(table) if as_cache else to_json(table)


def _cache_bytes(table: CalibrationTable) -> bytes:
    scales = {}
    for name, limit in table.ranges.items():
        nonzero_limit = limit if limit else 1  # a tensor that is always zero still needs a positive scale
        scales[name] = nonzero_limit / INT8_MAX
    fingerprint_name = _FINGERPRINT_PREFIX + table.model_sha256
    if table.size_hw:
        height, width = table.size_hw
        fingerprint_name += f"-{height}-{width}"
    scales[fingerprint_name] = 1.0

    lines = [_CACHE_HEADER]
    lines += [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    return "".join(f"{line}\n" for line in lines).encode()


def is_table(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() in (".json", CACHE_SUFFIX) or _is_cache(path))


def _is_cache(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(64).lstrip().startswith("TRT-")


def size_of_table(path: Path) -> tuple[int, int] | None:
    """The input's height and width at calibration, if the table records them."""
    return _read_unchecked(path).size_hw


def read_table(path: Path, source: Source, needed: Iterable[str]) -> CalibrationTable:
    """A table that is known to be this model's, and to cover the tensors in `needed`."""
    table = _read_unchecked(path)
    fingerprint = model_fingerprint(source)
    was_written_by_tensorrt = _is_cache(path) and not table.model_sha256
    if was_written_by_tensorrt:  # only its tensor names can be checked
        table = msgspec.structs.replace(table, model_sha256=fingerprint)
    if table.model_sha256 != fingerprint:
        raise InputError(f"{path} was made for other weights, or another input size or preprocessing. {_REMEDY}")
    missing = [name for name in needed if name not in table.ranges]
    if missing:
        raise InputError(
            f"{path} does not fit this model: it has no range for {missing[0]!r} and {len(missing) - 1} more. {_REMEDY}"
        )
    return table


def _read_unchecked(path: Path) -> CalibrationTable:
    """A table in either format, whichever model it is for."""
    if not _is_cache(path):
        return read_versioned(path, CalibrationTable, FORMAT_VERSION, InputError, _REMEDY)
    header, scales = read_cache(path)
    model_sha256, size_hw = _find_fingerprint(scales)
    return CalibrationTable(
        method=header,
        model_sha256=model_sha256,
        data_sha256=None,
        frames=None,
        ranges={name: scale * INT8_MAX for name, scale in scales.items() if not name.startswith(_FINGERPRINT_PREFIX)},
        peaks={},
        size_hw=size_hw,
    )


def _find_fingerprint(tensor_names: Iterable[str]) -> tuple[str, tuple[int, int] | None]:
    """The model's hash and input size in a cache: an empty string and None where it has none."""
    for name in tensor_names:
        if found := _FINGERPRINT_NAME.fullmatch(name):
            size_hw = (int(found["height"]), int(found["width"])) if found["height"] else None
            return found["sha256"], size_hw
    return "", None


def read_cache(path: Path) -> tuple[str, dict[str, float]]:
    """A TensorRT calibration cache's header, and the scale of each tensor."""
    header = ""
    scales = {}
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    for number, raw_line in enumerate(text.splitlines(), 1):
        line = raw_line.strip()
        if not line:
            continue
        if not header:
            header = line
            continue
        name, _, hex_digits = line.rpartition(":")  # names may hold colons
        scale = _parse_scale(hex_digits)
        is_valid = bool(name) and 0 <= scale < math.inf  # NaN fails this too
        if not is_valid:
            raise InputError(f"{path}, line {number}: found {line[:80]!r}, not 'name: 8 hex digits'. {_REMEDY}")
        scales[name.strip()] = scale
    return header, scales


def _parse_scale(hex_digits: str) -> float:
    """A big-endian float32, or NaN if the text is not one. Zero may be written as one digit."""
    if hex_digits.strip() == "0":
        return 0.0
    try:
        (scale,) = struct.unpack(">f", bytes.fromhex(hex_digits))
    except (ValueError, struct.error):
        return math.nan
    return scale
