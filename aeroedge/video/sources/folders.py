"""Finding the images in a folder, and saying what else it holds."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.core.overwriting import is_drawn
from aeroedge.video.sources.images import is_image

_VIDEOS = ".mp4 .mov .m4v .mkv .webm .avi .flv .ts .mts .m2ts .mpg .mpeg .wmv .mxf .h264 .264 .h265 .265 .hevc .mjpeg"
_OTHER_PICTURES = ".heic .heif .hif .avif .jxl .jp2 .gif .exr .dng .raw .arw .cr2 .cr3 .nef .orf .raf .rw2 .iiq .3fr"
# What cameras, labelling tools and aeroedge itself keep beside pictures. Nobody expects boxes from these.
_COMPANIONS = (
    ".txt .xml .json .jsonl .geojson .yaml .yml .toml .csv .names .labels .cache .md .html .pdf .log .tlog .srt .xmp "
    ".mrk .nav .obs .bin .rtk .db .ini .tfw .jgw .prj .aae .thm .lrf"
)
CONVERT_IT = "Convert them to JPEG, PNG or TIFF"


def is_other_picture(path: Path) -> bool:
    """FFmpeg would open some of these, and give one tile or the preview."""
    return path.suffix.lower() in _OTHER_PICTURES.split()


def files_under(folder: Path) -> list[Path]:
    """In order of name, through linked folders too, less hidden ones such as macOS's ._ files."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=_say_unlisted, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    # Numbers are compared as numbers: frame2 comes before frame10.
    return sorted(found, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)), path))


def _say_unlisted(error: OSError) -> None:
    warn(f"Passed over the folder {error.filename}: {error.strerror}.")


def images_among(files: Sequence[Path], folder: Path) -> list[Path]:
    """Less the copies that aeroedge drew on, unless there are no others. All that is passed over is counted aloud."""
    images = list(filter(is_image, files))
    drawn = set(filter(is_drawn, images))
    if 0 < len(drawn) < len(images):
        warn(f"In {folder}, passed over {some(sorted(drawn), 'picture')} that aeroedge drew.")
        images = [path for path in images if path not in drawn]
    if images and (others := _other_footage(files)):
        warn(f"In {folder}, passed over {others}")
    return images


def no_images_error(files: Sequence[Path], folder: Path) -> InputError:
    if others := _other_footage(files):
        return InputError(f"{folder} holds no images that can be read, only {others}")
    return InputError(f"{folder} holds no images. Give a folder of JPEG, PNG or TIFF files, or one video file.")


def _other_footage(files: Sequence[Path]) -> str:
    """Each kind, with its remedy."""
    unread = [path for path in files if not is_image(path) and path.suffix.lower() not in ("", *_COMPANIONS.split())]
    videos = [path for path in unread if path.suffix.lower() in _VIDEOS.split()]
    pictures = list(filter(is_other_picture, unread))
    unknown = sorted(set(unread) - {*videos, *pictures})
    kinds = (
        (videos, "video", ". Give each by itself, in place of the folder."),
        (pictures, "picture", f" in a format that is not read. {CONVERT_IT}."),
        (unknown, "file", " of another kind."),
    )
    return " Also ".join(some(paths, noun) + remedy for paths, noun, remedy in kinds if paths)


def some(paths: Sequence[Path], noun: str) -> str:
    """As in "3 videos (a.mp4, ...)"."""
    return f"1 {noun} ({paths[0]})" if len(paths) == 1 else f"{len(paths)} {noun}s ({paths[0]}, ...)"
