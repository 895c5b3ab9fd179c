"""Frames from an image, a folder of images, a video file or a camera."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.core.redaction import shown
from aeroedge.video.addresses import is_camera
from aeroedge.video.sources.folders import CONVERT_IT, files_under, images_among, is_other_picture, no_images_error
from aeroedge.video.sources.images import is_image, read_image, unreadable
from aeroedge.video.sources.sampling import spread

if TYPE_CHECKING:
    from aeroedge.video.sources.live import LiveSource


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


def open_source(source: str | Path) -> "FrameSource | LiveSource":
    """Files, as `open_files` reads them; or a camera, a stream or a GStreamer pipeline. See docs/cameras.md."""
    if not is_camera(source):
        return open_files(source)
    from aeroedge.video.sources.live import LiveSource

    return LiveSource(str(source))


def open_files(path: str | Path) -> FrameSource:
    """An image, a video file, or a folder whose images (those in its subfolders too) are read in order of name."""
    path = Path(path)
    if path.is_dir():
        files = files_under(path)
        if images := images_among(files, path):
            return Images(tuple(images))
        raise no_images_error(files, path)
    if not path.is_file():
        remedy = "Put gst: before a GStreamer pipeline." if " ! " in str(path) else ""
        raise InputError(
            f"{shown(str(path))} is not a file or a folder. "
            + (remedy or "Give an image, a folder of images or a video file.")
        )
    if is_image(path):
        return Images((path,))
    if is_other_picture(path) and path.suffix.lower() != ".gif":
        raise InputError(f"{path} is a {path.suffix[1:].upper()} picture, and those are not read. {CONVERT_IT}.")
    if path.suffix.lower() in (".yaml", ".yml", ".json", ".xml", ".txt"):
        raise InputError(f"{path} is text, and pictures are needed. Give an image, a folder of images or a video file.")
    from aeroedge.video.sources.video_file import open_video

    return open_video(path)


@dataclass(frozen=True)
class Images:
    files: tuple[Path, ...]
    fps = None

    def __len__(self) -> int:
        return len(self.files)

    def sample(self, count: int) -> "Images":
        return Images(tuple(self.files[position] for position in spread(len(self), count)))

    def __iter__(self) -> Iterator[Frame]:
        broken, faults = [], []
        for index, path in enumerate(self.files):
            try:
                image = read_image(path)
            except InputError as too_large:
                faults.append(too_large)
                continue
            if image is None:
                broken.append(path)
            else:
                yield Frame((image,), index=index, source=str(path))
        if faults := [*faults[:5], *([unreadable(broken)] if broken else [])]:
            raise InputError("\n".join(map(str, faults)))
