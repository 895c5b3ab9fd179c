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
from aeroedge.video.sources.folders import (
    CONVERSION_ADVICE,
    files_under,
    images_among,
    is_unsupported_image,
    no_images_error,
)
from aeroedge.video.sources.images import MAX_FILES_NAMED, is_image, read_image, unreadable_error
from aeroedge.video.sources.sampling import spread

if TYPE_CHECKING:
    from aeroedge.video.sources.live import LiveSource

_TEXT_SUFFIXES = (".yaml", ".yml", ".json", ".xml", ".txt")
_SOURCE_ADVICE = "Give an image, a folder of images or a video file."


class FrameSource(Protocol):
    """Frames from files. It may be read more than once.

    If part of it is damaged, it yields all the good frames and then raises an InputError.
    """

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
        images = images_among(files, path)
        if not images:
            raise no_images_error(files, path)
        return Images(tuple(images))
    if not path.is_file():
        looks_like_a_pipeline = " ! " in str(path)
        advice = "Put gst: before a GStreamer pipeline." if looks_like_a_pipeline else _SOURCE_ADVICE
        raise InputError(f"{shown(str(path))} is not a file or a folder. {advice}")
    if is_image(path):
        return Images((path,))

    suffix = path.suffix.lower()
    if is_unsupported_image(path) and suffix != ".gif":  # a GIF is read as a video
        raise InputError(f"{path} is a {suffix[1:].upper()} picture, and those are not read. {CONVERSION_ADVICE}.")
    if suffix in _TEXT_SUFFIXES:
        raise InputError(f"{path} is text, and pictures are needed. {_SOURCE_ADVICE}")
    from aeroedge.video.sources.video_file import open_video

    return open_video(path)


@dataclass(frozen=True)
class Images:
    """Image files as a FrameSource."""

    files: tuple[Path, ...]
    fps = None

    def __len__(self) -> int:
        return len(self.files)

    def sample(self, count: int) -> "Images":
        return Images(tuple(self.files[index] for index in spread(len(self), count)))

    def __iter__(self) -> Iterator[Frame]:
        damaged = []
        size_errors = []
        for index, path in enumerate(self.files):
            try:
                image = read_image(path)
            except InputError as too_large:
                size_errors.append(too_large)
                continue
            if image is None:
                damaged.append(path)
            else:
                yield Frame((image,), index=index, source=str(path))

        errors = size_errors[:MAX_FILES_NAMED]
        if damaged:
            errors.append(unreadable_error(damaged))
        if errors:
            raise InputError("\n".join(str(error) for error in errors))
