"""All of a run's outputs. Each has a writer on a thread of its own, and grows as the frames come.

From a camera they grow under their final names. From files they grow under partial names, and are renamed when the
job is complete, so that neither an earlier result nor the work so far is ever lost.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from aeroedge.core.errors import require
from aeroedge.core.files import make_parent, reserved
from aeroedge.core.notices import warn
from aeroedge.core.redaction import shown
from aeroedge.core.results import Result
from aeroedge.flight.pose_address import PoseAddress
from aeroedge.video.outputs.background import Writer, WriterThread
from aeroedge.video.outputs.geojson import GeoJsonWriter
from aeroedge.video.outputs.lines import LinesFile, LinesPipe
from aeroedge.video.outputs.pictures import AnnotatedPictures
from aeroedge.video.outputs.review.writer import ReviewWriter
from aeroedge.video.outputs.sender import Link, Sender, UdpLink
from aeroedge.video.outputs.table import CsvWriter
from aeroedge.video.outputs.videos import AnnotatedVideo
from aeroedge.video.sources.folders import files_under
from aeroedge.workflows.pipeline.destinations import MAVLINK, Destination
from aeroedge.workflows.pipeline.names import PictureNames, check_names, crops_in, on_disk, with_free_names
from aeroedge.workflows.pipeline.plan import Plan
from aeroedge.workflows.pipeline.summary import Summary

# By kind of destination, the writers that need nothing but a path.
_PLAIN_WRITERS: dict[str, Callable[[Path], Writer]] = {
    "jsonl": LinesFile,
    "csv": CsvWriter,
    "geojson": GeoJsonWriter,
    "review": ReviewWriter,
}


class Outputs:
    """The constructor refuses whatever could not be written later. Each writer starts with its first result."""

    def __init__(self, plan: Plan) -> None:
        self.has_missing_frames = False  # set it to keep the partial names
        self._plan = plan
        self._destinations = list(dict.fromkeys(plan.destinations))  # without repeats
        self._overwrites = plan.reads_files or plan.replace  # if not, a name that is taken gets a number
        has_several_feeds = len(plan.feeds) > 1
        self._picture_names = {feed.name: PictureNames(feed, has_several_feeds) for feed in plan.feeds}

        self._has_started = False
        self._is_lossless = True  # whether detection waits for a slow writer
        self._threads: dict[Destination, WriterThread] = {}
        self._user_threads: list[WriterThread] = []  # of Pipeline.add_writer
        self._senders: dict[Destination, Sender] = {}
        self._written_paths: list[str] = []
        self._locks_and_links = ExitStack()
        self._open_threads = ExitStack()
        check_names(self._with_final_names(), plan, self._picture_names)

    def __enter__(self) -> "Outputs":
        with ExitStack() as stack:
            if self._plan.reads_files:
                for destination, path in on_disk(self._destinations):
                    stack.enter_context(reserved(destination.partial_path if destination.is_folder else path))
            for destination in self._destinations:
                if destination.kind == "send":
                    link = stack.enter_context(closing(self._open_link(destination)))
                    self._senders[destination] = Sender(link)
            self._locks_and_links = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._locks_and_links:
            self._open_threads.close()
            is_complete = error_type is None and not self.has_missing_frames and not self._has_failed_writer
            for destination, path in on_disk(self._threads):
                if self._plan.reads_files:
                    if is_complete:
                        _move_into_place(destination, path)
                    else:
                        path = destination.partial_path
                if path.exists():
                    self._written_paths.append(str(path))
            if error_type and self._written_paths:
                warn(f"Stopped early. The results so far are in {', '.join(self._written_paths)}.")

    def write(self, result: Result) -> None:
        if not self._has_started:
            self._start(result)
        for destination in self._destinations:
            if destination.source_name not in (None, result.source_name):
                continue
            if destination not in self._threads:
                name = "standard output" if destination.target == "-" else shown(str(destination.target))
                self._threads[destination] = self._start_thread(name, self._open_writer(destination))
            self._threads[destination].submit(result)
        for thread in self._user_threads:
            thread.submit(result)

    def end_source(self, name: str) -> None:
        """Close that source's own video encoders now, since a run may have hundreds of sources."""
        for destination, thread in list(self._threads.items()):  # a copy, since another camera may add to it
            if destination.source_name == name:
                thread.close()

    @property
    def should_stop_run(self) -> bool:
        """A live camera's frames come only once, so its run goes on until no output has a reader."""
        if self._is_lossless:
            return self._has_failed_writer
        threads = self._all_threads
        return len(threads) > 0 and all(thread.has_broken_pipe for thread in threads)

    def add_to(self, summary: Summary) -> None:
        summary.written = self._written_paths
        summary.left_out = {thread.name: thread.left_out for thread in self._all_threads if thread.left_out}
        summary.unsent = sum(sender.unsent for sender in self._senders.values())

    def errors(self) -> list[str]:
        return [
            f"Cannot write {thread.name}: {thread.failure}. "
            f"It lacks {thread.left_out} frame(s) or its end. Check where it goes."
            for thread in self._all_threads
            if thread.failure
        ]

    @property
    def _all_threads(self) -> list[WriterThread]:
        return [*self._threads.values(), *self._user_threads]

    @property
    def _has_failed_writer(self) -> bool:
        return any(thread.failure for thread in self._all_threads)

    def _with_final_names(self) -> list[Destination]:
        return self._destinations if self._overwrites else with_free_names(self._destinations)

    def _start(self, first_result: Result) -> None:
        # Only a frame shows whether a source is live: a GStreamer pipeline may be reading a file.
        is_live = first_result.stamp.unix_time_s is not None
        self._is_lossless = not is_live
        self._destinations = self._with_final_names()
        self._user_threads = [self._start_thread(type(writer).__name__, writer) for writer in self._plan.writers]
        self._has_started = True

    def _start_thread(self, name: str, writer: Writer) -> WriterThread:
        thread = WriterThread(name, writer, lossless=self._is_lossless)
        self._open_threads.callback(thread.close)
        return thread

    def _open_link(self, destination: Destination) -> Link:
        assert destination.rate
        if destination.target != MAVLINK:
            return UdpLink(str(destination.target), destination.rate)
        require("pymavlink", "flight")
        from aeroedge.flight.mavlink import StatusTexts

        return StatusTexts(PoseAddress.of(str(self._plan.pose)), destination.rate)

    def _open_writer(self, destination: Destination) -> Writer:
        if destination.kind == "send":
            return self._senders[destination]
        target = destination.target
        if isinstance(target, Path):
            target = destination.partial_path if self._plan.reads_files else target
            self._make_room(destination, target)

        if destination.kind == "video":
            return self._open_video(destination, target)
        if isinstance(target, str):
            return LinesPipe(target)
        if destination.kind == "images":
            return AnnotatedPictures(target, self._picture_names)
        return _PLAIN_WRITERS[destination.kind](target)

    def _open_video(self, destination: Destination, target: Path | str) -> Writer:
        feed = next(feed for feed in self._plan.feeds if feed.name == destination.source_name)
        return AnnotatedVideo(
            target,
            fps=None if feed.footage is None else feed.footage.fps,
            kbit_per_s=None if destination.rate is None else round(destination.rate),
            is_camera=feed.footage is None,
        )

    def _make_room(self, destination: Destination, path: Path) -> None:
        """Remove what an earlier run left where this one will write. `check_names` has found that it may go."""
        make_parent(path)
        if not self._overwrites:
            return
        if path.is_file():
            path.unlink()
        elif self._plan.reads_files and path.is_dir():  # the partial folder, and never the user's own
            shutil.rmtree(path)
        elif destination.kind == "review":
            _remove_crops(path)


def _remove_crops(review_folder: Path) -> None:
    for crop in crops_in(review_folder):
        crop.unlink()


def _move_into_place(destination: Destination, target: Path) -> None:
    """Give a complete output its final name. A folder's files are moved one by one, so that others there stay."""
    partial = destination.partial_path
    if not destination.is_folder:
        partial.replace(target.resolve())
        return
    if destination.kind == "review":
        _remove_crops(target)
    for file in files_under(partial):
        final_path = target / file.relative_to(partial)
        make_parent(final_path)
        file.replace(final_path)
    shutil.rmtree(partial)
