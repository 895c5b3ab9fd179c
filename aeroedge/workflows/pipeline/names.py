"""The names that results get on disk, and whether those may be written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from aeroedge.core import overwriting
from aeroedge.core.frame import Frame
from aeroedge.flight.logs.subtitles import subtitles_beside
from aeroedge.video.outputs.review.writer import CROPS_FOLDER, PAGE_FILE
from aeroedge.video.sources.folders import files_under
from aeroedge.video.sources.images import is_photo
from aeroedge.workflows.pipeline.destinations import Destination
from aeroedge.workflows.pipeline.feed import Feed
from aeroedge.workflows.pipeline.plan import Plan

_FILE_KINDS = {  # by kind of destination
    "jsonl": overwriting.JSON_LINES,
    "csv": overwriting.OBJECTS,
    "geojson": overwriting.MAP,
    "video": overwriting.VIDEO,
}


def on_disk(destinations: Iterable[Destination]) -> list[tuple[Destination, Path]]:
    """Those that are files or folders, each with its path."""
    return [(destination, destination.target) for destination in destinations if isinstance(destination.target, Path)]


def crops_in(review_folder: Path) -> list[Path]:
    return [path for path in (review_folder / CROPS_FOLDER).glob("*.jpg") if path.stem.isdecimal()]


class PictureNames:
    """Where one feed's annotated pictures go, within the output folder.

    A photo's copy keeps the photo's path under its source. A video's frames get the feed's name and a number.
    """

    def __init__(self, feed: Feed, is_one_of_several: bool) -> None:
        self._feed = feed
        is_lone_camera = feed.footage is None and not is_one_of_several
        self._frame_prefix = "frame" if is_lone_camera else feed.name

        source = Path(feed.source)
        is_folder = feed.footage is not None and source.is_dir()
        self._source_folder = source if is_folder else source.parent
        # Two folders may hold photos of the same name.
        self._subfolder = Path(feed.name) if is_folder and is_one_of_several else Path()

    def __call__(self, frame: Frame) -> Path:
        if is_photo(frame):
            return self._name_of_copy(Path(str(frame.source)))
        return Path(f"{self._frame_prefix}_{frame.index:06}.jpg")

    def paths_to_check(self, output_folder: Path) -> list[Path]:
        """Every photo's copy; or, of a video's frames, those that are in the folder already."""
        footage = self._feed.footage
        if footage is not None and not self._feed.is_video:
            return [output_folder / self._name_of_copy(photo) for photo in footage.files]
        frame_name = re.compile(re.escape(self._frame_prefix) + r"_\d{6,}\.jpg", re.IGNORECASE)
        return [path for path in output_folder.glob("*") if frame_name.fullmatch(path.name)]

    def _name_of_copy(self, photo: Path) -> Path:
        return self._subfolder / photo.relative_to(self._source_folder)


def check_names(destinations: Sequence[Destination], plan: Plan, picture_names: Mapping[str, PictureNames]) -> None:
    """Raise InputError if any file that the run would write or remove may not be."""
    outputs: list[overwriting.Output] = []
    folders = []
    for destination, path in on_disk(destinations):
        # A camera's results grow under their final names.
        paths = [path, destination.partial_path] if plan.reads_files else [path]
        if not destination.is_folder:
            outputs += [(file, _FILE_KINDS[destination.kind]) for file in paths]
            continue

        folders += paths
        files = []
        if plan.reads_files and destination.partial_path.is_dir():
            files += files_under(destination.partial_path)
        if destination.kind == "review":
            files += [path / PAGE_FILE, *crops_in(path)]
        else:
            for names in picture_names.values():
                files += names.paths_to_check(path)
        for file in files:
            file_kind = overwriting.REVIEW if file.name == PAGE_FILE else overwriting.PICTURE
            outputs.append((file, file_kind))
    overwriting.check_outputs(outputs, _inputs_of(plan), plan.replace, folders)


def _inputs_of(plan: Plan) -> list[str | Path | None]:
    """All that the run may read. `check_outputs` ignores any that is not a file."""
    inputs: list[str | Path | None] = [plan.pose]
    for address in (plan.pose, plan.ground.terrain):
        if address:
            path, _, _settings = str(address).partition("?")
            inputs.append(path)
    for feed in plan.feeds:
        inputs += [feed.detector_options.engine, feed.camera_file]
        if feed.footage is not None:
            inputs += feed.footage.files
            inputs.append(subtitles_beside(feed.footage.files[0]))
    return inputs


def with_free_names(destinations: Sequence[Destination]) -> list[Destination]:
    """If any name is taken, all get the same number: a service that restarts must not overwrite the flight so far."""
    candidates = list(destinations)
    number = 1
    while any(_is_taken(path) for _, path in on_disk(candidates)):
        number += 1
        candidates = [_numbered(destination, number) for destination in destinations]
    return candidates


def _is_taken(path: Path) -> bool:
    """An empty folder is not."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _numbered(destination: Destination, number: int) -> Destination:
    if isinstance(destination.target, str):
        return destination
    path = destination.target.resolve()
    return replace(destination, target=path.with_stem(f"{path.stem}-{number}"))
