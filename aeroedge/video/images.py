"""Finding and decoding image files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from aeroedge.core.errors import InputError, require

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def files_under(folder: Path) -> list[Path]:
    """In order of name, through linked folders too, less hidden ones such as macOS's ._ files."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    # Numbers are compared as numbers: frame2 comes before frame10.
    return sorted(found, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)), path))


def unreadable(paths: Sequence[Path]) -> InputError:
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return InputError(
        f"Cannot read {', '.join(map(str, paths[:5]))}{more}: cut off, damaged or not an image. "
        "Copy it again, or remove it."
    )


def read_image(path: Path) -> np.ndarray | None:
    """Upright 8-bit BGR, or None if the file is damaged."""
    cv2 = require("cv2", "opencv")
    try:
        data = path.read_bytes()
        return None if _is_cut_off_jpeg(data) else cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except (OSError, cv2.error):
        return None


def _is_cut_off_jpeg(data: bytes) -> bool:
    """OpenCV 4, which JetPack has, fills in the missing part and says nothing."""
    if not data.startswith(b"\xff\xd8"):
        return False
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] not in b"\xda\xff":
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")  # past a header: its thumbnail has an end marker too
    return data.rfind(b"\xff\xd9") < at
