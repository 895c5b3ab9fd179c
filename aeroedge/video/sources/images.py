"""Decoding image files."""

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import MAX_SIDE, Frame
from aeroedge.core.notices import warn
from aeroedge.core.stretch import Stretcher

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_PIXELS = 178_000_000  # Pillow's own limit; the largest survey cameras have 150 million
_LEAST_PEAK_OF_16_BITS = 1 << 14  # a colour picture that stays below this holds a sensor's raw 10 to 14 bits
_JPEG_START = b"\xff\xd8"
HEADER_ERRORS = (OSError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, struct.error)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_photo(frame: Frame) -> bool:
    """Whether it came from an image file. Frames of some videos have no time either."""
    return frame.time_s is None and is_image(Path(frame.source or ""))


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
    with suppress(*HEADER_ERRORS, EOFError), opened(path) as header:  # OpenCV reads kinds of TIFF that Pillow does not
        _say_if_a_stack(path, header)
    try:
        data = path.read_bytes()
        if data.startswith(_JPEG_START):
            return None if _is_cut_off_jpeg(data) else cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    except (OSError, cv2.error):
        return None
    if image is None:
        return None
    image = image if image.dtype == np.uint8 else _to_8_bits(image)
    return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image


def _to_8_bits(image: np.ndarray) -> np.ndarray:
    if image.ndim == 3 and (image == image[..., :1]).all():  # grey, saved as colour
        image = image[..., 0]
    if image.ndim == 3 and image.dtype == np.uint16 and image.max() >= _LEAST_PEAK_OF_16_BITS:
        return (image >> 8).astype(np.uint8)
    return Stretcher()(image)


def _say_if_a_stack(path: Path, header: "Image") -> None:
    """Further pictures of another size are previews."""
    if header.format in ("TIFF", "WEBP", "PNG") and getattr(header, "is_animated", False):
        first_size = header.size
        header.seek(1)
        if header.size == first_size:
            warn(f"{path} holds several pictures, and only the first is read. Save each as a file of its own.")


def _is_cut_off_jpeg(data: bytes) -> bool:
    """OpenCV 4, which JetPack has, fills in the missing part and says nothing."""
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] not in b"\xda\xff":
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")  # past a header: its thumbnail has an end marker too
    return data.rfind(b"\xff\xd9") < at
