"""The names that results get on disk, and whether those may be written."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from aeroedge.core import overwriting
from aeroedge.core.frame import Frame
from aeroedge.flight.logs.subtitles import subtitles_beside
from aeroedge.video.outputs.review.writer import CROPS, PAGE
from aeroedge.video.sources.folders import files_under
from aeroedge.video.sources.images import is_photo
from aeroedge.workflows.pipeline.destinations import FOLDERS, Destination
from aeroedge.workflows.pipeline.feed import Feed
from aeroedge.workflows.pipeline.plan import Plan

_KINDS = {
    "jsonl": overwriting.JSON_LINES,
    "csv": overwriting.OBJECTS,
    "geojson": overwriting.MAP,
    "video": overwriting.VIDEO,
}


def on_disk(destinations: Iterable[Destination]) -> list[tuple[Destination, Path]]:
    return [(one, one.target) for one in destinations if isinstance(one.target, Path)]


class PictureNames:
    """A photo's copy has the photo's place under its source. A video's frames are named after it, and numbered."""

    def __init__(self, feed: Feed, is_one_of_several: bool) -> None:
        source = Path(feed.source)
        self._feed, self._stem = feed, feed.name if feed.files or is_one_of_several else "frame"
        is_folder = bool(feed.files) and source.is_dir()
        self._root = source if is_folder else source.parent
        self._within = Path(feed.name if is_folder and is_one_of_several else "")

    def __call__(self, frame: Frame) -> Path:
        return (
            self._of_photo(Path(str(frame.source))) if is_photo(frame) else Path(f"{self._stem}_{frame.index:06}.jpg")
        )

    def _of_photo(self, photo: Path) -> Path:
        return self._within / photo.relative_to(self._root)

    def planned(self, folder: Path) -> list[Path]:
        """Every photo's copy; or, of a video's frames, those that are there already."""
        if self._feed.files and not self._feed.is_video:
            return [folder / self._of_photo(photo) for photo in self._feed.files.files]
        name = re.compile(rf"{re.escape(self._stem)}_\d{{6,}}\.jpg", re.I)
        return [path for path in folder.glob("*") if name.fullmatch(path.name)]


def crops_in(review: Path) -> list[Path]:
    return [path for path in (review / CROPS).glob("*.jpg") if path.stem.isdecimal()]


def check_names(destinations: Sequence[Destination], plan: Plan, picture_names: Mapping[str, PictureNames]) -> None:
    outputs: list[overwriting.Output] = []
    folders = []
    for one, path in on_disk(destinations):
        partials = [one.partial] if plan.is_of_files else []  # a camera's results grow under their own names
        if one.option not in FOLDERS:
            outputs += [(file, _KINDS[one.option]) for file in (path, *partials)]
            continue
        folders += [path, *partials]
        files = [file for partial in partials if partial.is_dir() for file in files_under(partial)]
        if one.option == "review":
            files += [path / PAGE, *crops_in(path)]
        else:
            files += [file for names in picture_names.values() for file in names.planned(path)]
        outputs += [(file, overwriting.REVIEW if file.name == PAGE else overwriting.PICTURE) for file in files]
    sources = [file for feed in plan.feeds if feed.files for file in feed.files.files]
    named = [file for feed in plan.feeds for file in (feed.options.engine, feed.lens_file)]
    named += [str(address).partition("?")[0] for address in (plan.pose, plan.ground.terrain) if address]
    named += [subtitles_beside(feed.files.files[0]) for feed in plan.feeds if feed.files]
    overwriting.check_outputs(outputs, [*sources, *named, plan.pose], plan.replace, folders)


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
