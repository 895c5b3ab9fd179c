"""`layers.json`: the layers of a TensorRT plan."""

from typing import Any

import msgspec

from aeroedge.core.errors import EngineError
from aeroedge.core.files import read_versioned
from aeroedge.core.manifest import LAYERS, EngineFolder

FORMAT_VERSION = 1


class Layer(msgspec.Struct, frozen=True):
    name: str
    type: str | None
    precision: str | None  # None, like `type` and `time_ms`, where TensorRT does not tell
    time_ms: float | None
    details: dict[str, Any]  # all that TensorRT's inspector says of it


class LayerReport(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    library: str
    layers: tuple[Layer, ...]


def read_layer_report(folder: EngineFolder) -> LayerReport | None:
    if LAYERS not in folder.manifest.sha256:
        return None
    return read_versioned(folder.file(LAYERS), LayerReport, FORMAT_VERSION, EngineError, folder.rebuild_hint)
