"""Recognising checkpoints that we will not open."""

import zipfile
from pathlib import Path
from shlex import quote

from aeroedge.core.errors import ModelError


def refuse_ultralytics_checkpoint(path: Path) -> None:
    """Such a file is a pickled program. It is searched as bytes, never loaded."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("data.pkl")]
            if pickles and b"ultralytics.nn" in archive.open(pickles[0]).read(1 << 22):
                raise ModelError(
                    f"{path} is an Ultralytics checkpoint, which only Ultralytics can open. Export it there first:\n"
                    f"  yolo export model={quote(str(path))} format=onnx opset=19\n"
                    f"  aeroedge build-engine {quote(str(path.with_suffix('.onnx')))}"
                )
