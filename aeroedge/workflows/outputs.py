"""The one stack of outputs. Each has a writer on a thread of its own, and grows as the frames come.

From a camera they grow under their own names. From files they grow under partial names, and take their own when the
job is complete, so that neither an earlier result nor the work so far is ever lost.
"""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from aeroedge.core.detections import Detections
from aeroedge.core.files import make_parent, reserved
from aeroedge.core.frame import Frame
from aeroedge.core.notices import warn
from aeroedge.core.stamp import Stamp
from aeroedge.flight.geojson import GeoJsonWriter
from aeroedge.video.outputs.background import Background, Writer
from aeroedge.video.outputs.lines import LinesFile, LinesPipe
from aeroedge.video.outputs.pictures import AnnotatedPictures
from aeroedge.video.outputs.videos import AnnotatedVideo
from aeroedge.video.sources.folders import files_under
from aeroedge.video.sources.opening import FrameSource
from aeroedge.workflows.destinations import Destination, PictureNames, check_destinations, on_disk, with_free_names

_WAITING_RESULTS, _WAITING_PICTURES = 1024, 3


class Outputs:
    """Making one refuses whatever could not be written later. `files` is None for a camera."""

    def __init__(
        self,
        destinations: Sequence[Destination],
        source: str | Path,
        files: FrameSource | None,
        inputs: Iterable[str | Path | None],
        replace: bool,
    ) -> None:
        self._files, self._names = files, PictureNames(Path(source) if files else None)
        self._destinations, self._replaces = destinations, bool(files or replace)
        check_destinations(self._named(), self._names, files.files if files else (), inputs, replace)
        self.backgrounds: list[Background] = []
        self.lacks_frames = False  # set it to keep the partial names
        self.written: list[str] = []
        self._lossless = True
        self._reservations, self._writers = ExitStack(), ExitStack()

    def __enter__(self) -> "Outputs":
        with ExitStack() as reservations:
            for one, path in on_disk(self._destinations) if self._files else ():
                reservations.enter_context(reserved(one.partial if one.option == "images" else path))
            self._reservations = reservations.pop_all()
        return self

    def start(self, class_names: Sequence[str], lossless: bool) -> None:
        """Call it once there is a result, so that a job which never gets one leaves nothing."""
        self._lossless, self._destinations = lossless, self._named()
        for one in self._destinations:
            place = one.target if isinstance(one.target, str) else self._cleared_place(one)
            writer = self._writer(one.option, place, class_names)
            capacity = _WAITING_PICTURES if writer.draws else _WAITING_RESULTS
            background = Background("standard output" if place == "-" else str(one.target), writer, capacity, lossless)
            self.backgrounds.append(self._writers.enter_context(closing(background)))

    def write(self, frame: Frame, stamp: Stamp, found: Detections) -> None:
        for background in self.backgrounds:
            if not background.draws:
                background.offer(lambda: (stamp, found))
            else:  # a camera needs its buffer back
                background.offer(lambda: (frame if self._files else frame.copied(), found))

    @property
    def cannot_go_on(self) -> bool:
        """A live camera's frames come only once, so its other outputs go on whatever happens to one."""
        if self._lossless:
            return any(one.failure for one in self.backgrounds)
        return bool(self.backgrounds) and all(one.has_no_reader for one in self.backgrounds)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._reservations:
            self._writers.close()
            kept = on_disk(self._destinations[: len(self.backgrounds)])
            is_complete = not (error_type or self.lacks_frames or any(one.failure for one in self.backgrounds))
            if self._files and is_complete:
                for one, path in kept:
                    _give_its_name(one.partial, path)
            is_partial = self._files and not is_complete
            places = [one.partial if is_partial else path for one, path in kept]
            self.written = [str(place) for place in places if place.exists()]
            if error_type and self.written:
                warn(f"Stopped early. The results so far are in {', '.join(self.written)}.")

    def _named(self) -> Sequence[Destination]:
        return self._destinations if self._replaces else with_free_names(self._destinations)

    def _cleared_place(self, one: Destination) -> Path:
        place = one.partial if self._files else Path(one.target)
        make_parent(place)
        if self._replaces and place.is_file():
            place.unlink()
        elif self._files and place.is_dir():
            shutil.rmtree(place)
        return place

    def _writer(self, option: str, place: Path | str, class_names: Sequence[str]) -> Writer:
        if option == "jsonl":
            return LinesPipe(place, class_names) if isinstance(place, str) else LinesFile(place, class_names)
        if option == "geojson":
            return GeoJsonWriter(Path(place), class_names)
        if option == "images":
            return AnnotatedPictures(Path(place), self._names, class_names)
        return AnnotatedVideo(place, class_names, self._files.fps if self._files else None, of_camera=not self._files)


def _give_its_name(partial: Path, target: Path) -> None:
    if not partial.is_dir():
        partial.replace(target.resolve())
        return
    for picture in files_under(partial):
        make_parent(place := target / picture.relative_to(partial))
        picture.replace(place)
    shutil.rmtree(partial)
