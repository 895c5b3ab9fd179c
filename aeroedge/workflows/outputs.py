"""Where `detect` puts its results. From files they appear whole at the end; from a camera they grow as it runs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path

from aeroedge.core.detections import Detections
from aeroedge.core.files import make_parent, refuse_non_file, refuse_overwriting
from aeroedge.core.frame import Frame
from aeroedge.core.stamp import Stamp
from aeroedge.flight.geojson import GeoJsonWriter
from aeroedge.video.outputs.background import Background, Writer
from aeroedge.video.outputs.draw import annotate
from aeroedge.video.outputs.encoder import VideoStream, rtp_target
from aeroedge.video.outputs.growing import GrowingJsonl
from aeroedge.video.outputs.sinks import check_video_name, jsonl_sink, video_sink, write_image

_WAITING_RESULTS, _WAITING_PICTURES = 1024, 3
Sink = Callable[[Frame, Stamp, Detections], object]


@dataclass
class Outputs:
    """`paths` may hold jsonl, geojson, video and images."""

    paths: dict[str, Path]
    rtp: str | None
    backgrounds: list[Background] = field(default_factory=list)

    @classmethod
    def of(cls, inputs: Sequence[str | Path | None], **targets: str | Path | None) -> "Outputs":
        """Refuses now what could not be written later."""
        rtp = str(targets.pop("video")) if "://" in str(targets["video"]) else None
        paths = {kind: Path(target) for kind, target in targets.items() if target}
        if rtp:
            rtp_target(rtp)
        if "video" in paths:
            check_video_name(paths["video"])
        files = [path for kind, path in paths.items() if kind != "images"]
        for at, path in enumerate(files):
            refuse_overwriting(path, [*inputs, *files[:at]])
            refuse_non_file(path)
        return cls(paths, rtp)

    @contextmanager
    def whole(self, names: Sequence[str], root: Path, fps: Fraction | None) -> Iterator[list[Sink]]:
        """Annotated images are named after their places under `root`, or after the video that it is."""
        sinks: list[Sink] = []
        with ExitStack() as owner:
            if path := self.paths.get("jsonl"):
                write_line = owner.enter_context(jsonl_sink(path, names))
                sinks.append(lambda _, stamp, found: write_line(stamp, found))
            if path := self.paths.get("geojson"):
                features = owner.enter_context(closing(GeoJsonWriter(path, names)))
                sinks.append(lambda _, stamp, found: features.write(stamp, found))
            if path := self.paths.get("video"):
                write_video = owner.enter_context(video_sink(path, fps))
                sinks.append(lambda frame, _, found: write_video(annotate(frame, found, names), frame.time_s))
            if path := self.paths.get("images"):
                write_picture = _Pictures(path, root, names).write
                sinks.append(lambda frame, _, found: write_picture(frame, found))
            if self.rtp:
                sinks.append(self._drawing(owner, self.rtp, _Video(self.rtp, names), lossless=True))
            yield sinks
            if "geojson" in self.paths:
                features.finish()

    @contextmanager
    def growing(self, names: Sequence[str], lossless: bool) -> Iterator[list[Sink]]:
        self._avoid_existing()
        sinks: list[Sink] = []
        with ExitStack() as owner:
            for kind, path in self.paths.items():
                make_parent(path)
                if kind in ("jsonl", "geojson"):
                    writer = GrowingJsonl(path, names) if kind == "jsonl" else GeoJsonWriter(path, names)
                    sinks.append(partial(_offer_result, self._start(owner, path, writer, _WAITING_RESULTS, lossless)))
                else:
                    drawer = _Video(path, names) if kind == "video" else _Pictures(path, Path("frame"), names)
                    sinks.append(self._drawing(owner, path, drawer, lossless))
            if self.rtp:
                sinks.append(self._drawing(owner, self.rtp, _Video(self.rtp, names), lossless))
            yield sinks

    def _avoid_existing(self) -> None:
        """All get one number if any exists: a service that restarts must not overwrite the flight so far."""
        given, numbers = self.paths, itertools.count(2)
        while any(any(path.iterdir()) if path.is_dir() else path.exists() for path in self.paths.values()):
            number = next(numbers)
            self.paths = {
                kind: path.resolve().with_stem(f"{path.resolve().stem}-{number}") for kind, path in given.items()
            }

    def _drawing(self, owner: ExitStack, target: Path | str, writer: Writer, lossless: bool) -> Sink:
        background = self._start(owner, target, writer, _WAITING_PICTURES, lossless)
        return lambda frame, _, found: background.offer(lambda: (frame.copied(), found))

    def _start(self, owner: ExitStack, target: Path | str, writer: Writer, capacity: int, lossless: bool) -> Background:
        self.backgrounds.append(owner.enter_context(closing(Background(str(target), writer, capacity, lossless))))
        return self.backgrounds[-1]


def _offer_result(background: Background, _: Frame, stamp: Stamp, found: Detections) -> None:
    background.offer(lambda: (stamp, found))


class _Video(VideoStream):
    def __init__(self, target: Path | str, class_names: Sequence[str]) -> None:
        super().__init__(target)
        self._class_names = class_names

    def write(self, frame: Frame, found: Detections) -> None:
        self.encode(annotate(frame, found, self._class_names), frame.time_s)


class _Pictures(Writer):
    def __init__(self, folder: Path, root: Path, class_names: Sequence[str]) -> None:
        self._folder, self._root, self._class_names = folder, root, class_names

    def write(self, frame: Frame, found: Detections) -> None:
        is_photo = frame.time_s is None and self._root.exists()
        name = (
            image_place(Path(str(frame.source)), self._root) if is_photo else f"{self._root.stem}_{frame.index:06}.jpg"
        )
        write_image(self._folder / name, annotate(frame, found, self._class_names))


def image_place(image: Path, root: Path) -> Path:
    return image.relative_to(root if root.is_dir() else root.parent)
