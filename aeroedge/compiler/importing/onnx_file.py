"""Reading an ONNX file that a user gave us."""

from pathlib import Path

import onnx

from aeroedge.core.errors import ModelError, first_line
from aeroedge.runtime.graph_files import external_data_paths

MAX_MODEL_BYTES = 1_000_000_000  # four times the largest YOLO; protobuf itself ends at 2 GB


def read_onnx(path: Path) -> onnx.ModelProto:
    """With its external weights, which must lie in its own folder. Sizes are checked before anything is read."""
    _check_size(path, path.stat().st_size)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        weights_bytes = sum(file.stat().st_size for file in _weight_files(model, path))
        _check_size(path, weights_bytes)
        onnx.load_external_data_for_model(model, str(path.parent))
    except ModelError:
        raise
    except Exception as error:  # from protobuf or the file system
        raise _not_onnx(path, first_line(error)) from error
    # onnx does not load a sparse tensor's weights, and ONNX Runtime would go looking for them.
    if any(external_data_paths(model)):
        raise _not_onnx(path, "some of its weights cannot be loaded")
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise _not_onnx(path, "it holds no complete graph")
    return model


def _not_onnx(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is cut off or is not an ONNX file ({reason}). Copy or export it again.")


def _weight_files(model: onnx.ModelProto, path: Path) -> set[Path]:
    folder = path.parent.resolve()
    files = set()
    for location in external_data_paths(model):
        file = (folder / location).resolve()
        if not file.is_relative_to(folder):
            raise ModelError(f"{path} keeps weights in {location}, outside its folder. Export it again, as one file.")
        files.add(file)
    return files


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        found_mb = size_bytes // 10**6
        limit_mb = MAX_MODEL_BYTES // 10**6
        raise ModelError(f"{path} holds {found_mb:,} MB, and the limit is {limit_mb:,}. Use a smaller model.")
