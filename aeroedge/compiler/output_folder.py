"""What a build may do to the folder that it writes: it never destroys another model, nor a file of the user's."""

import hashlib
from pathlib import Path

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.simplify import read_onnx
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.layers import learned_convolutions
from aeroedge.core.errors import EngineError, InputError, ModelError
from aeroedge.core.manifest import FILE_NAMES, MANIFEST, MODEL, PREPARED, SOURCE, TABLE, EngineFolder
from aeroedge.core.overwriting import check_places


def check_output(output: Path, model: str | Path) -> None:
    check_places([], [output])
    is_engine = (output / MANIFEST).is_file() and any((output / name).is_file() for name in (SOURCE, MODEL))
    if output.exists() and not is_engine and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists and is not an engine folder. Give -o a new or empty folder.")
    model_path = Path(model).resolve()
    if (
        model_path in {(output / name).resolve() for name in FILE_NAMES}
        or model_path.parent == (output / PREPARED).resolve()
    ):
        raise InputError(f"Building into {output} would overwrite {model}. To rebuild it, pass the folder as MODEL.")


def open_earlier(output: Path) -> EngineFolder | None:
    """The folder that is there now, if its manifest can be read."""
    try:
        return EngineFolder.open(output)
    except EngineError:
        return None


def owned_files(earlier: EngineFolder | None) -> list[str]:
    """Those that a build replaces. With no manifest to vouch for it, a table is left where it is."""
    if earlier:
        return [*FILE_NAMES, *earlier.file_names]
    return [name for name in FILE_NAMES if name != TABLE]


def holds_other_weights(output: Path, earlier: EngineFolder | None, source: Source) -> bool:
    """The hash alone would not do: one checkpoint, exported at two sizes, has two."""
    if earlier and earlier.manifest.model_sha256 == source.sha256:
        return False
    try:
        stored = read_onnx(output / SOURCE)
    except (ModelError, OSError):  # there is no model to lose
        return False
    return not _weight_hashes(stored) <= _weight_hashes(source.imported.model) | _weight_hashes(source.model)


def _weight_hashes(model: onnx.ModelProto) -> set[bytes]:
    layers = learned_convolutions(graphs.to_graph(model))
    tensors = [tensor for layer in layers for tensor in layer.inputs[1:] if graphs.is_constant(tensor)]
    return {hashlib.sha256(tensor.values.tobytes()).digest() for tensor in tensors}
