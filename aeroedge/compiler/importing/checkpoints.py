"""Recognising checkpoints that we will not open."""

import zipfile
from pathlib import Path
from shlex import quote

from aeroedge.core.errors import ModelError

_BYTES_SEARCHED = 4 * 2**20  # a pickle names its classes near its start


def refuse_ultralytics_checkpoint(path: Path) -> None:
    if _is_ultralytics_checkpoint(path):
        raise ModelError(
            f"{path} is an Ultralytics checkpoint, which only Ultralytics can open. Export it there first:\n"
            f"  yolo export model={quote(str(path))} format=onnx opset=19\n"
            f"  aeroedge build-engine {quote(str(path.with_suffix('.onnx')))}"
        )


def _is_ultralytics_checkpoint(path: Path) -> bool:
    """Such a file holds a pickle, which would run code if it were loaded. So it is only searched as bytes."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        pickle_names = [name for name in archive.namelist() if name.endswith("data.pkl")]
        if not pickle_names:
            return False
        with archive.open(pickle_names[0]) as pickled:
            return b"ultralytics.nn" in pickled.read(_BYTES_SEARCHED)
