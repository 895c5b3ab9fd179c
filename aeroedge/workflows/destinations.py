"""Where `detect` was asked to put its results, and the names that they get."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from aeroedge.core import overwriting
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.core.redaction import is_address, shown
from aeroedge.video.outputs.gstreamer_encoder import rtp_target
from aeroedge.video.outputs.lines import is_pipe
from aeroedge.video.outputs.videos import check_video_name
from aeroedge.video.sources.folders import files_under
from aeroedge.video.sources.images import is_image, is_photo

Targets = str | Path | Sequence[str | Path] | None
_KINDS = {"jsonl": overwriting.JSON_LINES, "geojson": overwriting.MAP, "video": overwriting.VIDEO}
_PARTIAL_PICTURES = "images.partial"


@dataclass(frozen=True)
class Destination:
    option: str  # jsonl, geojson, video or images
    target: Path | str  # text for what is not kept on disk: a pipe, or an RTP address

    @property
    def partial(self) -> Path:
        """Where results grow until the job is complete."""
        path = Path(self.target)
        if self.option == "images":
            return path / _PARTIAL_PICTURES
        path = path.resolve() if path.is_symlink() else path
        return path.with_stem(f"{path.stem}.partial")


def parse_destinations(**given: Targets) -> list[Destination]:
    return [
        _destination(option, str(target))
        for option, targets in given.items()
        for target in ([targets] if isinstance(targets, str | Path) else targets or ())
        if target
    ]


def _destination(option: str, text: str) -> Destination:
    if option == "video" and is_address(text):
        rtp_target(text)
        return Destination(option, text)
    if option == "jsonl" and is_address(text):
        raise InputError(
            f"--jsonl takes a file, and {shown(text)} is an address. To send the lines, give --jsonl - and pipe "
            "standard output into a program that does, such as socat."
        )
    if is_pipe(text):
        if option != "jsonl":
            raise InputError(f"--{option} is {text}, and only --jsonl can go to a pipe or a device. Give a name.")
        return Destination(option, text)
    if option == "video":
        check_video_name(Path(text))
    return Destination(option, Path(text))


def on_disk(destinations: Iterable[Destination]) -> list[tuple[Destination, Path]]:
    return [(one, one.target) for one in destinations if isinstance(one.target, Path)]


class PictureNames:
    """A photo's copy has the photo's place under the source. A video's frames are named after it, and numbered."""

    def __init__(self, source: Path | None) -> None:
        self._stem = source.stem if source else "frame"
        self._root = source if source and source.is_dir() else Path(source or "").parent

    def __call__(self, frame: Frame) -> Path:
        if is_photo(frame):
            return Path(str(frame.source)).relative_to(self._root)
        return Path(f"{self._stem}_{frame.index:06}.jpg")

    def planned(self, folder: Path, files: Sequence[Path]) -> list[Path]:
        """Every photo's copy; or, of a video's frames, those that are there already."""
        if files and is_image(files[0]):
            return [folder / photo.relative_to(self._root) for photo in files]
        name = re.compile(rf"{re.escape(self._stem)}_\d{{6,}}\.jpg", re.I)
        return [path for path in folder.glob("*") if name.fullmatch(path.name)]


def check_destinations(
    destinations: Sequence[Destination],
    names: PictureNames,
    files: Sequence[Path],
    inputs: Iterable[str | Path | None],
    may_replace: bool,
) -> None:
    """`files` are those of the source, and none for a camera, whose results grow under their own names."""
    outputs: list[overwriting.Output] = []
    folders = []
    for one, path in on_disk(destinations):
        if one.option == "images":
            folders += [path, *([one.partial] if files else [])]
            earlier = files_under(one.partial) if files and one.partial.is_dir() else []
            outputs += [(picture, overwriting.PICTURE) for picture in (*names.planned(path, files), *earlier)]
        else:
            outputs += [(file, _KINDS[one.option]) for file in (path, *([one.partial] if files else []))]
    overwriting.check_places([path for path, _ in outputs], folders)
    overwriting.check_outputs(outputs, [*files, *inputs], may_replace)


def with_free_names(destinations: Sequence[Destination]) -> list[Destination]:
    """All get one number if any exists: a service that restarts must not overwrite the flight so far."""
    named, numbers = list(destinations), itertools.count(2)
    while any(any(path.iterdir()) if path.is_dir() else path.exists() for _, path in on_disk(named)):
        number = next(numbers)
        named = [_numbered(one, number) for one in destinations]
    return named


def _numbered(one: Destination, number: int) -> Destination:
    if isinstance(one.target, str):
        return one
    path = one.target.resolve()
    return replace(one, target=path.with_stem(f"{path.stem}-{number}"))
