"""Frames from an image, a folder of images or a video file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Protocol

import numpy as np

from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import Frame
from aeroedge.video.sampling import spread

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


class FrameSource(Protocol):
    """It may be read more than once. If part of it is damaged, the good frames come first and then an InputError."""

    @property
    def files(self) -> tuple[Path, ...]: ...

    @property
    def fps(self) -> Fraction | None: ...

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Frame]: ...

    def sample(self, count: int) -> "FrameSource":
        """At most `count` of the frames, spread evenly."""


def open_source(path: str | Path) -> FrameSource:
    """An image, a video file, or a folder whose images (those in its subfolders too) are read in order of name."""
    path = Path(path)
    if path.is_dir():
        return Images(_images_under(path))
    if not path.is_file():
        raise InputError(f"{path} is not a file or a folder. Give an image, a folder of images or a video file.")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return Images((path,))
    from aeroedge.video.video_file import open_video

    return open_video(path)


def _images_under(folder: Path) -> tuple[Path, ...]:
    found = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)  # such as macOS's ._ files
    ]
    if not found:
        raise InputError(
            f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}). Give a folder that does, or one video file."
        )
    # Numbers are compared as numbers: frame2 comes before frame10.
    return tuple(sorted(found, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)), path)))


@dataclass(frozen=True)
class Images:
    files: tuple[Path, ...]
    fps = None

    def __len__(self) -> int:
        return len(self.files)

    def sample(self, count: int) -> "Images":
        return Images(tuple(self.files[position] for position in spread(len(self), count)))

    def __iter__(self) -> Iterator[Frame]:
        broken = []
        for index, path in enumerate(self.files):
            if (image := _read_image(path)) is None:
                broken.append(path)
            else:
                yield Frame((image,), index=index, source=str(path))
        if broken:
            more = f" and {len(broken) - 5} more" if len(broken) > 5 else ""
            raise InputError(
                f"Cannot read {', '.join(map(str, broken[:5]))}{more}: cut off, damaged or not an image. "
                "Copy it again, or remove it."
            )


def _read_image(path: Path) -> np.ndarray | None:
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
