"""`aeroedge detect`: a pipeline with one engine."""

import threading
from collections.abc import Sequence
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.core.redaction import is_address
from aeroedge.runtime.detector import DEFAULT_MAX_DETECTIONS
from aeroedge.tracking.focus.focus import Passes
from aeroedge.workflows.pipeline.destinations import Targets, as_list
from aeroedge.workflows.pipeline.pipeline import Pipeline, default_name
from aeroedge.workflows.pipeline.selection import Confidence
from aeroedge.workflows.pipeline.summary import Summary


def detect(
    engine: str | Path,
    source: str | Path | Sequence[str | Path],
    *,
    jsonl: Targets = None,
    video: Targets = None,
    images: str | Path | None = None,
    csv: str | Path | None = None,
    geojson: str | Path | None = None,
    review: str | Path | None = None,
    send: str | Sequence[str] | None = None,
    replace: bool = False,
    classes: str | Sequence[str] | None = None,
    confidence: Confidence = None,
    iou: float | None = None,
    max_detections: int = DEFAULT_MAX_DETECTIONS,
    backend: Backend | None = None,
    tile: bool | None = None,
    focus: Passes | None = None,
    track: bool = False,
    pose: str | Path | None = None,
    camera: str | Path | None = None,
    ground_height_m: float | None = None,
    ground_error_m: float | None = None,
    terrain: str | Path | None = None,
    video_start: str | float | None = None,
    duration_s: float | None = None,
    stop: threading.Event | None = None,
    progress: Progress = silent,
) -> Summary:
    """Detect in images, folders, videos or cameras, and write the results. docs/runtime.md lists the options."""
    pipeline = Pipeline(
        jsonl=jsonl,
        csv=csv,
        geojson=geojson,
        review=review,
        images=images,
        send=send,
        replace=replace,
        pose=pose,
        ground_height_m=ground_height_m,
        ground_error_m=ground_error_m,
        terrain=terrain,
        video_start=video_start,
        stop=stop,
    )
    sources = as_list(source)
    names: set[str] = set()
    for path_or_address in sources:
        name = default_name(path_or_address, names)
        names.add(name)
        videos = video
        if len(sources) > 1:
            videos = [_with_source_name(target, name) for target in as_list(video)]
        pipeline.add(
            engine,
            path_or_address,
            classes=classes,
            confidence=confidence,
            iou=iou,
            max_detections=max_detections,
            backend=backend,
            tile=tile,
            focus=focus,
            track=track,
            camera=camera,
            video=videos,
        )
    return pipeline.run(duration_s=duration_s, progress=progress)


def _with_source_name(video: str | Path, source_name: str) -> str:
    """Of several sources, each gets a video of its own: out.mp4?kbps=500 becomes out-NAME.mp4?kbps=500."""
    if is_address(str(video)):
        raise InputError(
            f"{video} can show one source, and there are several. In Python, Pipeline.add gives each its own."
        )
    file_name, question_mark, setting = str(video).partition("?")
    path = Path(file_name)
    renamed = path.with_stem(f"{path.stem}-{source_name}")
    return f"{renamed}{question_mark}{setting}"
