"""Finding the images in a folder, and reporting what else it holds."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.core.overwriting import is_drawn
from aeroedge.video.sources.images import is_image

# fmt: off
_VIDEO_SUFFIXES = {
    ".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".flv", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".mxf",
    ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg",
}
_UNSUPPORTED_IMAGE_SUFFIXES = {
    ".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2", ".gif", ".exr",
    ".dng", ".raw", ".arw", ".cr2", ".cr3", ".nef", ".orf", ".raf", ".rw2", ".iiq", ".3fr",
}
# What cameras, labelling tools and aeroedge itself keep beside pictures. These are skipped without a warning.
_SIDECAR_SUFFIXES = {
    ".txt", ".xml", ".json", ".jsonl", ".geojson", ".yaml", ".yml", ".toml", ".csv", ".names", ".labels", ".cache",
    ".md", ".html", ".pdf", ".log", ".tlog", ".srt", ".xmp", ".mrk", ".nav", ".obs", ".bin", ".rtk", ".db", ".ini",
    ".tfw", ".jgw", ".prj", ".aae", ".thm", ".lrf",
}
# fmt: on
CONVERSION_ADVICE = "Convert them to JPEG, PNG or TIFF"


def is_unsupported_image(path: Path) -> bool:
    """FFmpeg would open some of these, but give only one tile or the preview."""
    return path.suffix.lower() in _UNSUPPORTED_IMAGE_SUFFIXES


def files_under(folder: Path) -> list[Path]:
    """All files in natural order, following links. Hidden ones, such as macOS's ._ files, are left out."""
    files: list[Path] = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=_warn_of_unreadable_folder, followlinks=True):
        real_parent = Path(parent).resolve()
        if real_parent in visited:  # links can form a cycle
            subfolders.clear()
            continue
        visited.add(real_parent)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files, key=_natural_order)


def _natural_order(path: Path) -> tuple[str, Path]:
    """A sort key that pads numbers with zeros, so that frame2 comes before frame10."""
    padded = re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
    return padded, path


def _warn_of_unreadable_folder(error: OSError) -> None:
    warn(f"Skipped the folder {error.filename}: {error.strerror}.")


def images_among(files: Sequence[Path], folder: Path) -> list[Path]:
    """The images, with a warning for what is skipped. Annotated copies are skipped unless there is nothing else."""
    images = [path for path in files if is_image(path)]
    annotated = {path for path in images if is_drawn(path)}
    if 0 < len(annotated) < len(images):
        warn(f"In {folder}, skipped {count_with_example(sorted(annotated), 'picture')} that aeroedge drew.")
        images = [path for path in images if path not in annotated]
    if images:
        skipped = _describe_skipped(files)
        if skipped:
            warn(f"In {folder}, skipped {skipped}")
    return images


def no_images_error(files: Sequence[Path], folder: Path) -> InputError:
    if skipped := _describe_skipped(files):
        return InputError(f"{folder} holds no images that can be read, only {skipped}")
    return InputError(f"{folder} holds no images. Give a folder of JPEG, PNG or TIFF files, or one video file.")


def _describe_skipped(files: Sequence[Path]) -> str:
    """A sentence for each kind of file that is not read, with what to do about it. Empty if there are none."""
    videos, pictures, unknown = [], [], []
    for path in files:
        suffix = path.suffix.lower()
        if suffix in _VIDEO_SUFFIXES:
            videos.append(path)
        elif suffix in _UNSUPPORTED_IMAGE_SUFFIXES:
            pictures.append(path)
        elif suffix and suffix not in _SIDECAR_SUFFIXES and not is_image(path):
            unknown.append(path)

    sentences = []
    if videos:
        sentences.append(f"{count_with_example(videos, 'video')}. Give each by itself, in place of the folder.")
    if pictures:
        sentences.append(
            f"{count_with_example(pictures, 'picture')} in a format that is not read. {CONVERSION_ADVICE}."
        )
    if unknown:
        sentences.append(f"{count_with_example(sorted(unknown), 'file')} of another kind.")
    return " Also ".join(sentences)


def count_with_example(paths: Sequence[Path], noun: str) -> str:
    """A count with an example, as in "3 videos (a.mp4, ...)"."""
    if len(paths) == 1:
        return f"1 {noun} ({paths[0]})"
    return f"{len(paths)} {noun}s ({paths[0]}, ...)"
