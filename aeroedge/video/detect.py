"""Running a detector over a source and writing what it finds."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.files import refuse_overwriting
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import FILE_NAMES, Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE, DEFAULT_IOU, DEFAULT_MAX_DETECTIONS, Detector
from aeroedge.video.draw import annotate
from aeroedge.video.sinks import jsonl_sink, video_sink, write_image
from aeroedge.video.sources import FrameSource, open_source


@dataclass
class DetectSummary:
    backend: str
    frames: int = 0
    truncated_frames: int = 0
    by_class: Counter[str] = field(default_factory=Counter)
    elapsed_s: float = 0.0  # decoding and writing included


def detect(
    engine: str | Path,
    source: str | Path,
    *,
    jsonl: str | Path | None = None,
    video: str | Path | None = None,
    images: str | Path | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    iou: float = DEFAULT_IOU,
    max_detections: int = DEFAULT_MAX_DETECTIONS,
    backend: Backend | None = None,
    progress: Progress = silent,
) -> DetectSummary:
    """Detect in an image, a folder or a video; write JSON lines, an annotated video, a folder of annotated images.

    If part of the source is damaged, the outputs are written for all the rest and then an InputError names that part.
    """
    frames = open_source(source)
    _check_outputs(Path(engine), Path(source), frames, jsonl, video, images)
    damage: list[InputError] = []
    with ExitStack() as stack:
        detector = Detector(engine, confidence=confidence, iou=iou, max_detections=max_detections, backend=backend)
        names = stack.enter_context(detector).class_names
        write_line = stack.enter_context(jsonl_sink(Path(jsonl), names)) if jsonl else None
        write_video = stack.enter_context(video_sink(Path(video), frames.fps)) if video else None
        summary, total, started = DetectSummary(detector.backend), len(frames), time.perf_counter()
        for frame, found in detector.stream(_until_damage(frames, damage)):
            if write_line:
                write_line(frame, found)
            if video or images:
                picture = annotate(frame, found, names)
                if write_video:
                    write_video(picture, frame.time_s)
                if images:
                    write_image(Path(images) / _image_name(Path(source), frame), picture)
            summary.frames += 1
            summary.truncated_frames += found.truncated
            summary.by_class.update(names[class_id] for class_id in found.class_id.tolist())
            progress("Detecting", summary.frames, total)
        if damage and not summary.frames:
            raise damage[0]
    if damage:
        raise InputError(f"{damage[0]}\nThe other {summary.frames} frame(s) were processed, and their results written.")
    summary.elapsed_s = time.perf_counter() - started
    return summary


def _until_damage(frames: FrameSource, damage: list[InputError]) -> Iterator[Frame]:
    try:
        yield from frames
    except InputError as error:
        damage.append(error)


def _image_name(source: Path, frame: Frame) -> Path:
    if frame.time_s is not None:
        return Path(f"{source.stem}_{frame.index:06}.jpg")
    return Path(str(frame.source)).relative_to(source if source.is_dir() else source.parent)


def _check_outputs(
    engine: Path,
    source: Path,
    frames: FrameSource,
    jsonl: str | Path | None,
    video: str | Path | None,
    images: str | Path | None,
) -> None:
    inputs = [*frames.files, *(engine / name for name in FILE_NAMES)]
    for output, other in ((jsonl, video), (video, jsonl)):
        if output:
            refuse_overwriting(Path(output), [*inputs, other])
    if images and frames.fps is None:
        folder, root = Path(images).resolve(), source if source.is_dir() else source.parent
        if {folder / path.relative_to(root) for path in frames.files} & {path.resolve() for path in frames.files}:
            raise InputError(f"Annotated images in {images} would overwrite the originals. Choose another folder.")
