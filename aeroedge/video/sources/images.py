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
MAX_FILES_NAMED = 5  # in one message
# What Pillow raises for a damaged header.
HEADER_ERRORS = (OSError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, struct.error)

_MIN_PEAK_OF_16_BITS = 1 << 14  # a colour picture that stays below this holds a sensor's raw 10 to 14 bits
_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_JPEG_START_OF_SCAN = 0xDA


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_photo(frame: Frame) -> bool:
    """Whether it came from an image file. The suffix is checked because frames of some videos have no time either."""
    return frame.time_s is None and is_image(Path(frame.source or ""))


def unreadable_error(paths: Sequence[Path]) -> InputError:
    names = ", ".join(str(path) for path in paths[:MAX_FILES_NAMED])
    if len(paths) > MAX_FILES_NAMED:
        names += f" and {len(paths) - MAX_FILES_NAMED} more"
    return InputError(f"Cannot read {names}: cut off, damaged or not an image. Copy it again, or remove it.")


@contextmanager
def open_header(path: Path) -> Iterator["Image"]:
    """The image in Pillow. Only its header is read, so one that is too large is refused before it takes any memory."""
    from PIL import Image

    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side. Cut it into parts.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of large images, and of odd tags
        try:
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                    raise too_large
                yield image
        except Image.DecompressionBombError as error:
            raise too_large from error


def read_image(path: Path) -> np.ndarray | None:
    """Upright 8-bit BGR, or None if the file is damaged. Raises InputError if it is too large."""
    cv2 = require("cv2", "opencv")
    # A header that Pillow cannot read is no reason to stop: OpenCV reads more kinds of TIFF.
    with suppress(*HEADER_ERRORS, EOFError), open_header(path) as header:
        _warn_if_multi_page(path, header)
    try:
        data = path.read_bytes()
        is_jpeg = data.startswith(_JPEG_START)
        if is_jpeg and _is_cut_off_jpeg(data):
            return None
        flags = cv2.IMREAD_COLOR if is_jpeg else cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except (OSError, cv2.error):
        return None
    if image is None:
        return None
    if image.dtype != np.uint8:
        image = _to_8_bits(image)
    if image.ndim == 2:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return image


def _to_8_bits(image: np.ndarray) -> np.ndarray:
    """True 16-bit colour keeps its high byte. Anything else is a sensor's raw levels, and is stretched."""
    is_grey_saved_as_colour = image.ndim == 3 and (image == image[..., :1]).all()
    if is_grey_saved_as_colour:
        image = image[..., 0]
    is_16_bit_colour = image.ndim == 3 and image.dtype == np.uint16 and image.max() >= _MIN_PEAK_OF_16_BITS
    if is_16_bit_colour:
        return (image >> 8).astype(np.uint8)
    return Stretcher()(image)


def _warn_if_multi_page(path: Path, header: "Image") -> None:
    has_more_pages = header.format in ("TIFF", "WEBP", "PNG") and getattr(header, "is_animated", False)
    if not has_more_pages:
        return
    first_size = header.size
    header.seek(1)
    if header.size == first_size:  # a page of another size is a preview
        warn(f"{path} holds several pictures, and only the first is read. Save each as a file of its own.")


def _is_cut_off_jpeg(data: bytes) -> bool:
    """OpenCV 4, which JetPack has, fills in the missing part and says nothing.

    The end marker must come after the header segments, since a thumbnail within one has an end marker too.
    """
    offset = len(_JPEG_START)
    # A segment is 0xFF, a marker byte, and a two-byte length that counts itself. A second 0xFF is padding.
    while offset + 1 < len(data) and data[offset] == 0xFF:
        marker = data[offset + 1]
        if marker in (_JPEG_START_OF_SCAN, 0xFF):
            break
        length = int.from_bytes(data[offset + 2 : offset + 4], "big")
        offset += 2 + length
    return data.rfind(_JPEG_END) < offset
