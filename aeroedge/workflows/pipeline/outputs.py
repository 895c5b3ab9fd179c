"""The one stack of outputs. Each has a writer on a thread of its own, and grows as the frames come.

From a camera they grow under their own names. From files they grow under partial names, and take their own when the
job is complete, so that neither an earlier result nor the work so far is ever lost.
"""

import shutil
from contextlib import ExitStack, closing
from pathlib import Path

from aeroedge.core.errors import require
from aeroedge.core.files import make_parent, reserved
from aeroedge.core.notices import warn
from aeroedge.core.redaction import shown
from aeroedge.core.results import Result
from aeroedge.flight.pose_address import PoseAddress
from aeroedge.video.outputs.background import Background, Writer
from aeroedge.video.outputs.geojson import GeoJsonWriter
from aeroedge.video.outputs.lines import LinesFile, LinesPipe
from aeroedge.video.outputs.pictures import AnnotatedPictures
from aeroedge.video.outputs.review.writer import ReviewWriter
from aeroedge.video.outputs.sender import Link, Sender, UdpLink
from aeroedge.video.outputs.table import CsvWriter
from aeroedge.video.outputs.videos import AnnotatedVideo
from aeroedge.video.sources.folders import files_under
from aeroedge.workflows.pipeline.destinations import FOLDERS, MAVLINK, Destination
from aeroedge.workflows.pipeline.names import PictureNames, check_names, crops_in, on_disk, with_free_names
from aeroedge.workflows.pipeline.plan import Plan
from aeroedge.workflows.pipeline.summary import Summary


class Outputs:
    """Making one refuses whatever could not be written later. A writer starts with its first result."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._destinations = plan, list(dict.fromkeys(plan.destinations))
        self._picture_names = {feed.name: PictureNames(feed, len(plan.feeds) > 1) for feed in plan.feeds}
        self._replaces = plan.is_of_files or plan.replace
        check_names(self._named(), plan, self._picture_names)
        self.lacks_frames = False  # set it to keep the partial names
        self._is_lossless = True
        self._started: dict[Destination, Background] = {}
        self._users_own: list[Background] | None = None
        self._senders: dict[Destination, Sender] = {}
        self._held, self._writers = ExitStack(), ExitStack()
        self._written: list[str] = []

    def __enter__(self) -> "Outputs":
        with ExitStack() as held:
            for one, path in on_disk(self._destinations) if self._plan.is_of_files else ():
                held.enter_context(reserved(one.partial if one.option in FOLDERS else path))
            for one in self._destinations:
                if one.option == "send":
                    self._senders[one] = Sender(held.enter_context(closing(self._link(one))))
            self._held = held.pop_all()
        return self

    def write(self, result: Result) -> None:
        if self._users_own is None:
            self._is_lossless, self._destinations = result.stamp.unix_time_s is None, self._named()
            self._users_own = [self._start(type(writer).__name__, writer) for writer in self._plan.writers]
        for one in self._destinations:
            if one.source_name in (None, result.source_name):
                if one not in self._started:
                    name = "standard output" if one.target == "-" else shown(str(one.target))
                    self._started[one] = self._start(name, self._writer(one))
                self._started[one].offer(result)
        for background in self._users_own:
            background.offer(result)

    def end_source(self, name: str) -> None:
        """Its own encoders are done with, and a run may have hundreds of sources."""
        for one, background in list(self._started.items()):
            if one.source_name == name:
                background.close()

    @property
    def cannot_go_on(self) -> bool:
        """A live camera's frames come only once, so its other outputs go on whatever happens to one."""
        if self._is_lossless:
            return any(one.failure for one in self._backgrounds)
        return bool(self._backgrounds) and all(one.has_no_reader for one in self._backgrounds)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._held:
            self._writers.close()
            has_failed = error_type or self.lacks_frames or any(one.failure for one in self._backgrounds)
            is_partial = self._plan.is_of_files and has_failed
            for one, path in on_disk(self._started):
                if self._plan.is_of_files and not has_failed:
                    _give_its_name(one, path)
                if (place := one.partial if is_partial else path).exists():
                    self._written.append(str(place))
            if error_type and self._written:
                warn(f"Stopped early. The results so far are in {', '.join(self._written)}.")

    def conclude(self, summary: Summary) -> list[str]:
        """Fill in the summary's part about outputs, and give their faults."""
        summary.written = self._written
        summary.left_out = {one.name: one.left_out for one in self._backgrounds if one.left_out}
        summary.unsent = sum(sender.unsent for sender in self._senders.values())
        return [
            f"Cannot write {one.name}: {one.failure}. It lacks {one.left_out} frame(s) or its end. Check where it goes."
            for one in self._backgrounds
            if one.failure
        ]

    @property
    def _backgrounds(self) -> list[Background]:
        return [*self._started.values(), *(self._users_own or ())]

    def _named(self) -> list[Destination]:
        return self._destinations if self._replaces else with_free_names(self._destinations)

    def _start(self, name: str, writer: Writer) -> Background:
        return self._writers.enter_context(closing(Background(name, writer, self._is_lossless)))

    def _link(self, one: Destination) -> Link:
        assert one.rate
        if one.target != MAVLINK:
            return UdpLink(str(one.target), one.rate)
        require("pymavlink", "flight")
        from aeroedge.flight.mavlink import StatusTexts

        return StatusTexts(PoseAddress.of(str(self._plan.pose)), one.rate)

    def _writer(self, one: Destination) -> Writer:
        if one.option == "send":
            return self._senders[one]
        place = one.target if isinstance(one.target, str) else self._cleared_place(one)
        if one.option == "video":
            files = next(feed.files for feed in self._plan.feeds if feed.name == one.source_name)
            return AnnotatedVideo(place, files.fps if files else None, round(one.rate or 0), of_camera=not files)
        if isinstance(place, str):
            return LinesPipe(place)
        if one.option == "images":
            return AnnotatedPictures(place, self._picture_names)
        return {"jsonl": LinesFile, "csv": CsvWriter, "geojson": GeoJsonWriter, "review": ReviewWriter}[one.option](
            place
        )

    def _cleared_place(self, one: Destination) -> Path:
        place = one.partial if self._plan.is_of_files else Path(one.target)
        make_parent(place)
        if self._replaces and place.is_file():
            place.unlink()
        elif self._plan.is_of_files and place.is_dir():
            shutil.rmtree(place)
        elif self._replaces and one.option == "review":
            _remove_crops(place)
        return place


def _remove_crops(review: Path) -> None:
    for earlier in crops_in(review):
        earlier.unlink()


def _give_its_name(one: Destination, target: Path) -> None:
    if one.option not in FOLDERS:
        one.partial.replace(target.resolve())
        return
    if one.option == "review":
        _remove_crops(target)
    for file in files_under(one.partial):
        make_parent(place := target / file.relative_to(one.partial))
        file.replace(place)
    shutil.rmtree(one.partial)
