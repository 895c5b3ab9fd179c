"""Writing pictures. Those that we drew on carry a mark, and a photo's copy keeps the photo's tags."""

import io
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.files import whole_file
from aeroedge.core.frame import Frame
from aeroedge.core.overwriting import DRAWN_MARK, LIVE_MARK
from aeroedge.core.results import Result
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.draw import annotate
from aeroedge.video.sources.images import HEADER_ERRORS, is_photo, opened

# Description, make, model, date, artist and copyright. The other tags of the first list tell how the original's
# pixels are stored and turned, which is not so of the copy.
_KEPT_TAGS = (0x010E, 0x010F, 0x0110, 0x0132, 0x013B, 0x8298)
_EXIF, _GPS, _XMP = 0x8769, 0x8825, 0x02BC
_TAGS_WITH_OFFSETS = (0x927C, 0xA005)  # the maker's note and the interoperability list point into the original file


def write_image(path: Path, image: np.ndarray) -> None:
    _write(path, _encoded(path, image))


def write_drawn(path: Path, image: np.ndarray, original: Path | None = None, is_live: bool = False) -> None:
    picture = (original and _with_tags_of(original, image)) or _encoded(path, image)
    _write(path, picture + (LIVE_MARK if is_live else b"") + DRAWN_MARK)


def _write(path: Path, contents: bytes) -> None:
    with whole_file(path) as draft:
        draft.write_bytes(contents)


def _encoded(path: Path, image: np.ndarray) -> bytes:
    suffix = {".jfif": ".jpg", ".pgm": ".ppm"}.get(path.suffix.lower(), path.suffix)
    return require("cv2", "opencv").imencode(suffix, image)[1].tobytes()


def _with_tags_of(original: Path, image: np.ndarray) -> bytes | None:
    """In the original's format. None if it has no tags that can be read."""
    from PIL import Image, PngImagePlugin

    with suppress(*HEADER_ERRORS), opened(original) as photo:
        tags, kept, xmp = photo.getexif(), Image.Exif(), photo.info.get("xmp", b"")
        kept.update({tag: tags[tag] for tag in _KEPT_TAGS if tag in tags})
        for group in (_EXIF, _GPS):
            if values := {tag: value for tag, value in tags.get_ifd(group).items() if tag not in _TAGS_WITH_OFFSETS}:
                kept[group] = values
        if not (kept or xmp):
            return None
        options: dict[str, Any] = {"format": photo.format, "quality": 95, "xmp": _upright(xmp)}
        if photo.format == "MPO":  # a JPEG with a preview after it
            options["format"] = "JPEG"
        elif photo.format == "PNG":
            options |= {"pnginfo": PngImagePlugin.PngInfo(), "compress_level": 1}
            options["pnginfo"].add_itxt("XML:com.adobe.xmp", options["xmp"])
        elif photo.format == "TIFF":
            del options["quality"]
            kept.update({_XMP: options["xmp"]} if xmp else {})
        rgb = Image.frombytes("RGB", image.shape[1::-1], image.tobytes(), "raw", "BGR")
        rgb.save(file := io.BytesIO(), exif=kept.tobytes(), **options)
        return file.getvalue()
    return None


def _upright(xmp: bytes) -> bytes:
    return re.sub(rb"""(tiff:Orientation(?:=["']|>))\d""", rb"\g<1>1", xmp)


class AnnotatedPictures(Writer):
    """`names` gives, by source, a frame's place within the folder."""

    needs_frame = True

    def __init__(self, folder: Path, names: Mapping[str, Callable[[Frame], Path]]) -> None:
        self._folder, self._names = folder, names

    def write(self, result: Result) -> None:
        assert result.frame
        original = Path(str(result.frame.source)) if is_photo(result.frame) else None
        picture = annotate(result.frame, result.found, result.class_names)
        path = self._folder / self._names[result.source_name](result.frame)
        write_drawn(path, picture, original, is_live=result.stamp.unix_time_s is not None)
