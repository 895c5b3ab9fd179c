"""Writing pictures. An annotated one ends in a mark that shows it is ours, and keeps its original photo's metadata."""

import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.files import whole_file
from aeroedge.core.frame import Frame
from aeroedge.core.overwriting import DRAWN_MARK, LIVE_MARK
from aeroedge.core.results import Result
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.draw import annotate
from aeroedge.video.sources.images import HEADER_ERRORS, is_photo, open_header

if TYPE_CHECKING:
    from PIL.Image import Exif

# The tags of the main EXIF directory that are copied. The rest tell how the original's pixels are stored and
# rotated, which is not true of the copy.
_COPIED_TAGS = (
    0x010E,  # description
    0x010F,  # make
    0x0110,  # model
    0x0132,  # date
    0x013B,  # artist
    0x8298,  # copyright
)
_EXIF_DIRECTORY = 0x8769
_GPS_DIRECTORY = 0x8825
_XMP_TAG = 0x02BC
_TAGS_WITH_OFFSETS = (0x927C, 0xA005)  # the maker's note and the interoperability list point into the original file
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))\d""")  # as an attribute or as an element
_QUALITY = 95
_OPENCV_SUFFIXES = {".jfif": ".jpg", ".pgm": ".ppm"}  # OpenCV does not know the first, and the second holds only grey


class AnnotatedPictures(Writer):
    """`names` holds, by source name, a function that gives a frame's path within the folder."""

    needs_frame = True

    def __init__(self, folder: Path, names: Mapping[str, Callable[[Frame], Path]]) -> None:
        self._folder = folder
        self._names = names

    def write(self, result: Result) -> None:
        frame = result.frame
        assert frame
        name_of = self._names[result.source_name]
        write_annotated(
            self._folder / name_of(frame),
            annotate(frame, result.found, result.class_names),
            original=Path(str(frame.source)) if is_photo(frame) else None,
            is_live=result.stamp.unix_time_s is not None,
        )


def write_image(path: Path, image: np.ndarray) -> None:
    _write_whole(path, _encode(path, image))


def write_annotated(path: Path, image: np.ndarray, original: Path | None = None, is_live: bool = False) -> None:
    """Write an annotated BGR picture, with the metadata of the photo `original` if there is one."""
    contents = _encode_with_metadata(original, image) if original else None
    if contents is None:
        contents = _encode(path, image)
    marks = LIVE_MARK + DRAWN_MARK if is_live else DRAWN_MARK
    _write_whole(path, contents + marks)


def _write_whole(path: Path, contents: bytes) -> None:
    with whole_file(path) as draft:
        draft.write_bytes(contents)


def _encode(path: Path, image: np.ndarray) -> bytes:
    suffix = _OPENCV_SUFFIXES.get(path.suffix.lower(), path.suffix)
    _, encoded = require("cv2", "opencv").imencode(suffix, image)
    return encoded.tobytes()


def _encode_with_metadata(original: Path, image: np.ndarray) -> bytes | None:
    """In the original's format. None if it has no metadata that can be read."""
    from PIL import Image

    try:
        with open_header(original) as photo:
            exif = _exif_for_copy(photo.getexif())
            xmp = _XMP_ORIENTATION.sub(rb"\g<1>1", photo.info.get("xmp", b""))  # the copy is already upright
            if not exif and not xmp:
                return None
            if photo.format == "TIFF" and xmp:
                exif[_XMP_TAG] = xmp

            height, width = image.shape[:2]
            picture = Image.frombytes("RGB", (width, height), image.tobytes(), "raw", "BGR")
            file = io.BytesIO()
            picture.save(file, exif=exif.tobytes(), **_save_options(photo.format, xmp))
            return file.getvalue()
    except HEADER_ERRORS:
        return None


def _exif_for_copy(original: "Exif") -> "Exif":
    from PIL import Image

    exif = Image.Exif()
    for tag in _COPIED_TAGS:
        if tag in original:
            exif[tag] = original[tag]
    for directory in (_EXIF_DIRECTORY, _GPS_DIRECTORY):
        values = {tag: value for tag, value in original.get_ifd(directory).items() if tag not in _TAGS_WITH_OFFSETS}
        if values:
            exif[directory] = values
    return exif


def _save_options(image_format: str | None, xmp: bytes) -> dict[str, Any]:
    """For Pillow's `save`."""
    from PIL import PngImagePlugin

    options: dict[str, Any] = {"format": image_format, "quality": _QUALITY, "xmp": xmp}
    if image_format == "MPO":  # a JPEG with a preview after it
        options["format"] = "JPEG"
    elif image_format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_itxt("XML:com.adobe.xmp", xmp)
        options["pnginfo"] = chunks
        options["compress_level"] = 1
    elif image_format == "TIFF":
        del options["quality"]  # Pillow refuses it without JPEG compression
    return options
