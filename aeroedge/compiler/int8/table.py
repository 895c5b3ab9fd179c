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
_CACHE_TIE = "aeroedge-"  # the format has no room for a hash, so ours is the name of a tensor that no model has
_CACHE_TIE_LINE = re.compile(_CACHE_TIE + r"(\w+)(?:-(\d+)-(\d+))?")  # the hash, then the height and width
_REMEDY = "Make a new table with aeroedge calibrate, or pass a folder of images."


class TunedLayer(msgspec.Struct, frozen=True):
    weights: bytes  # float16, in the INT8 steps of the model's own weights
    biases: bytes  # float32


class CalibrationTable(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    method: str
    model_sha256: str  # of the model and its preprocessing: see `tie_of`
    data_sha256: str | None  # None, like `frames`, when read from a TensorRT cache
    frames: int | None
    ranges: dict[str, Annotated[float, msgspec.Meta(ge=0)]]  # by tensor: the |value| that maps to 127
    peaks: dict[str, float]  # by tensor: the largest |value| seen, which decides what may be FP16
    size_hw: tuple[int, int] | None = None  # so that a build can take the input shape that calibration chose
    busiest_cells: tuple[int, ...] = ()
    lows: dict[str, float] = {}  # by tensor: the least value seen
    means: dict[str, bytes] = {}  # by tensor: each channel's mean, as float32
    errors: dict[str, float] = {}  # by method tried: the output error with every layer in INT8
    sensitivity: dict[str, Annotated[float, msgspec.Meta(ge=0)]] = {}  # by layer: that with it alone in INT8
    tuned: dict[str, TunedLayer] = {}  # by layer
    tuning_errors: tuple[float, float] | None = None  # on held-out frames, before and after


def tie_of(source: Source) -> str:
    spec = msgspec.structs.asdict(source.contract.input)
    if spec["placement"] == "centre":  # stored tables were tied before there was a choice
        del spec["placement"]
    return hashlib.sha256(source.sha256.encode() + msgspec.json.encode(spec)).hexdigest()


def table_bytes(table: CalibrationTable, as_cache: bool = False) -> bytes:
    if not as_cache:
        return to_json(table)
    scales = {name: (limit or 1) / INT8_MAX for name, limit in table.ranges.items()}
    scales[_CACHE_TIE + "-".join(map(str, [table.model_sha256, *(table.size_hw or ())]))] = 1.0
    lines = [_CACHE_HEADER, *(f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items())]
    return "\n".join([*lines, ""]).encode()


def is_table(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() in (".json", CACHE_SUFFIX) or _is_cache(path))


def _is_cache(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(64).lstrip().startswith("TRT-")


def _read_untied(path: Path) -> CalibrationTable:
    if not _is_cache(path):
        return read_versioned(path, CalibrationTable, FORMAT_VERSION, InputError, _REMEDY)
    header, scales = read_cache(path)
    tie = next(filter(None, map(_CACHE_TIE_LINE.fullmatch, scales)), None)
    return CalibrationTable(
        method=header,
        model_sha256=tie[1] if tie else "",
        data_sha256=None,
        frames=None,
        ranges={name: scale * INT8_MAX for name, scale in scales.items() if not name.startswith(_CACHE_TIE)},
        peaks={},
        size_hw=(int(tie[2]), int(tie[3])) if tie and tie[2] else None,
    )


def size_of_table(path: Path) -> tuple[int, int] | None:
    return _read_untied(path).size_hw


def read_table(path: Path, source: Source, needed: Iterable[str]) -> CalibrationTable:
    """A table that is known to be this model's, and to cover the tensors in `needed`."""
    table = _read_untied(path)
    if _is_cache(path) and not table.model_sha256:  # TensorRT's own: only its names can be checked
        table = msgspec.structs.replace(table, model_sha256=tie_of(source))
    if table.model_sha256 != tie_of(source):
        raise InputError(f"{path} was made for other weights, or another input size or preprocessing. {_REMEDY}")
    if missing := [name for name in needed if name not in table.ranges]:
        raise InputError(
            f"{path} does not fit this model: it has no range for {missing[0]!r} and {len(missing) - 1} more. {_REMEDY}"
        )
    return table


def read_cache(path: Path) -> tuple[str, dict[str, float]]:
    """The header, and the scale of each tensor."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    (_, header), *lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    scales = {}
    for number, line in lines:
        name, _, bits = line.rpartition(":")  # names may hold colons
        try:
            (scale,) = struct.unpack(">f", bytes.fromhex("00000000" if bits.strip() == "0" else bits))
        except (ValueError, struct.error):
            scale = math.nan
        if not (name and 0 <= scale < math.inf):
            raise InputError(f"{path}, line {number}: found {line[:80]!r}, not 'name: 8 hex digits'. {_REMEDY}")
        scales[name.strip()] = scale
    return header, scales
