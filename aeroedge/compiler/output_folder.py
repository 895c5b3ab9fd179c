"""What a build may do to the folder that it writes: it never destroys another model, nor a file of the user's."""

import hashlib
from pathlib import Path

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.onnx_file import read_onnx
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.layers import learned_convolutions
from aeroedge.core.errors import EngineError, InputError, ModelError
from aeroedge.core.manifest import FILE_NAMES, MANIFEST, MODEL, PREPARED, SOURCE, TABLE, EngineFolder
from aeroedge.core.option_names import option
from aeroedge.core.overwriting import check_places


def check_output(output: Path, model: str | Path) -> None:
    """Refuse an `output` that is neither new, empty nor an engine folder, or whose own files include `model`."""
    check_places([], [output])
    if output.exists() and not (_is_engine_folder(output) or _is_empty_folder(output)):
        raise InputError(f"{output} exists and is not an engine folder. Give {option('output')} a new or empty folder.")
    model_path = Path(model).resolve()
    is_engine_file = model_path in {(output / name).resolve() for name in FILE_NAMES}
    is_prepared_file = model_path.parent == (output / PREPARED).resolve()
    if is_engine_file or is_prepared_file:
        raise InputError(
            f"Building into {output} would overwrite {model}. To rebuild it, pass the folder as the model."
        )


def _is_engine_folder(path: Path) -> bool:
    has_model = (path / SOURCE).is_file() or (path / MODEL).is_file()
    return has_model and (path / MANIFEST).is_file()


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def open_earlier(output: Path) -> EngineFolder | None:
    """The folder that is there now, if its manifest can be read."""
    try:
        return EngineFolder.open(output)
    except EngineError:
        return None


def owned_files(earlier: EngineFolder | None) -> list[str]:
    """The files that a build replaces. Without a manifest that lists it, a table may be the user's, and stays."""
    if earlier:
        return [*FILE_NAMES, *earlier.file_names]
    return [name for name in FILE_NAMES if name != TABLE]


def holds_other_weights(output: Path, earlier: EngineFolder | None, source: Source) -> bool:
    """Whether the model in `output` has weights that `source` lacks.

    The model's hash alone cannot tell: one checkpoint, exported at two sizes, has two hashes.
    """
    if earlier and earlier.manifest.model_sha256 == source.sha256:
        return False
    try:
        stored = read_onnx(output / SOURCE)
    except (ModelError, OSError):  # there is no model to lose
        return False
    new_weights = _weight_hashes(source.imported.model) | _weight_hashes(source.model)
    return not _weight_hashes(stored).issubset(new_weights)


def _weight_hashes(model: onnx.ModelProto) -> set[bytes]:
    hashes = set()
    for layer in learned_convolutions(graphs.to_graph(model)):
        for parameter in layer.inputs[1:]:
            if graphs.is_constant(parameter):
                hashes.add(hashlib.sha256(parameter.values.tobytes()).digest())
    return hashes
