"""Keeping an ONNX graph to its own file. A tensor may name another, which a backend would then open."""

from collections.abc import Iterator
from typing import Any

from aeroedge.core.errors import EngineError
from aeroedge.core.manifest import EngineFolder

_KEY = "location"


def external_places(message: Any) -> Iterator[str]:
    """The paths that tensors name, anywhere in an ONNX message: subgraphs, attributes and functions too."""
    for field in message.DESCRIPTOR.fields:
        if field.name == "external_data":
            yield from (entry.value for entry in message.external_data if entry.key == _KEY)
        elif field.message_type:
            value = getattr(message, field.name)
            for child in [value] * message.HasField(field.name) if hasattr(value, "DESCRIPTOR") else value:
                yield from external_places(child)


def stored_graph(folder: EngineFolder, name: str) -> bytes:
    data = folder.file(name).read_bytes()
    if _KEY.encode() in data:  # rare, so that a start on board need not load onnx
        import onnx

        if place := next(external_places(onnx.load_from_string(data)), None):
            raise EngineError(
                f"{folder.path / name} takes weights from {place}, as no build does. Build from the model."
            )
    return data
