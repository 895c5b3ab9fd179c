"""Reading an engine folder's ONNX graphs safely.

A tensor may name another file as its external data, which a backend would then open. Such a graph is refused.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from aeroedge.core.errors import EngineError
from aeroedge.core.manifest import EngineFolder

_PATH_KEY = "location"  # in a tensor's external_data


def external_data_paths(message: Any) -> Iterator[str]:
    """The paths that tensors name, anywhere in an ONNX protobuf message: subgraphs, attributes and functions too."""
    for field in message.DESCRIPTOR.fields:
        if field.name == "external_data":
            yield from (entry.value for entry in message.external_data if entry.key == _PATH_KEY)
        elif field.message_type:
            for child in _child_messages(message, field.name):
                yield from external_data_paths(child)


def _child_messages(message: Any, field_name: str) -> Iterable[Any]:
    value = getattr(message, field_name)
    is_repeated = not hasattr(value, "DESCRIPTOR")
    if is_repeated:
        return value
    return [value] if message.HasField(field_name) else []


def stored_graph(folder: EngineFolder, name: str) -> bytes:
    data = folder.file(name).read_bytes()
    # Few graphs hold these bytes at all, so a start on board seldom needs to import onnx.
    if _PATH_KEY.encode() not in data:
        return data
    import onnx

    external_path = next(external_data_paths(onnx.load_from_string(data)), None)
    if external_path:
        raise EngineError(
            f"{folder.path / name} takes weights from {external_path}, but an engine's graph must hold its own. "
            "Build the engine again from the model."
        )
    return data
