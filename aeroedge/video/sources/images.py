"""Finding and decoding image files."""

import os
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import MAX_SIDE

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
MAX_PIXELS = 178_000_000  # Pillow's own limit; the largest survey cameras have 150 million
HEADER_ERRORS = (OSError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, struct.error)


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


@contextmanager
def opened(path: Path) -> Iterator["Image"]:
    """Only its header is read, so one that is too large is refused at once."""
    from PIL import Image

    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side. Cut it into parts.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of large images, and of odd tags
        try:
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                    raise too_large
                yield image
        except Image.DecompressionBombError as error:
            raise too_large from error


def read_image(path: Path) -> np.ndarray | None:
    """Upright 8-bit BGR, or None if the file is damaged."""
    cv2 = require("cv2", "opencv")
    with suppress(*HEADER_ERRORS), opened(path):  # OpenCV reads some kinds of TIFF that Pillow does not
        pass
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
