"""Scoring a checkpoint or an engine on a labelled dataset."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError, require
from aeroedge.core.files import to_json, whole_file
from aeroedge.core.overwriting import EVALUATION, PICTURE, check_outputs
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.data.corruptions import CORRUPTIONS, Corruption
from aeroedge.data.dataset import Dataset
from aeroedge.data.folder import read_dataset
from aeroedge.evaluation.classes import ClassMap, Groups, map_classes
from aeroedge.evaluation.matching import Matches
from aeroedge.evaluation.scores import FOR_SCORING, Detect, Scores, match_dataset, score
from aeroedge.evaluation.thresholds import AtRecall, at_recall
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE
from aeroedge.video.outputs.pictures import write_annotated
from aeroedge.workflows.scored_model import ScoredModel, open_for_scoring

FORMAT_VERSION = 1
REPORT = "evaluation.json"
_WORST_FRAMES = 6
_CURVES = "pr_curves.png"
_CONFUSION = "confusion.png"
_FRAME_PICTURES = [f"{kind}_{rank}.jpg" for kind in ("worst", "heat") for rank in range(1, _WORST_FRAMES + 1)]


class Evaluation(Scores, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    model: str
    ran_with: str
    size_hw: tuple[int, int]
    data_format: str
    scored_as: dict[str, str | None]  # each labelled class of the data; None if it was left out
    robustness: dict[str, Scores]  # empty unless it was asked for
    at_recall: tuple[AtRecall, ...] = ()  # likewise
    tile: bool = False  # the images were searched in tiles of `size_hw`
    oriented: bool = False  # the model and the labels both have oriented boxes, and those were matched


def evaluate(
    model: str | Path,
    data: str | Path,
    output: str | Path | None = None,
    *,
    split: str | None = None,
    class_map: Groups | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    recall: float | None = None,
    robustness: bool = False,
    size_hw: tuple[int, int] | None = None,
    device: str = "auto",
    backend: Backend | None = None,
    tile: bool | None = None,
    replace: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """Score an engine folder, a checkpoint or `starter`. The folder `output` gets the report and the pictures.

    `confidence` is for precision, recall, F1 and the pictures; AP does not depend on it. `class_map` lists the classes
    to score, each as the names that count as it. `size_hw` and `device` are for a checkpoint, `backend` for an engine.
    With `tile`, images are searched in tiles; an engine that was built for tiles is scored so by default.
    """
    _check_thresholds(confidence, recall)
    if output:
        require("matplotlib", "evaluate")
        pictures = [(Path(output, name), PICTURE) for name in (_CURVES, _CONFUSION, *_FRAME_PICTURES)]
        check_outputs([(Path(output, REPORT), EVALUATION), *pictures], (), replace)
    dataset = read_dataset(data, split)
    labelled_ids = np.flatnonzero(dataset.object_counts).tolist()
    labelled = {dataset.class_names[class_id]: class_id for class_id in labelled_ids}
    with open_for_scoring(model, size_hw, device, backend, tile) as opened:
        classes = map_classes(opened.contract.head.class_names, dataset.class_names, class_map, labelled)
        scored = dataset.with_classes(classes.names, classes.from_data)
        if not scored.object_counts.any():
            raise InputError(f"{data} has no label of {', '.join(classes.names)}. Map classes that it has.")

        def detect(image: np.ndarray) -> Detections:
            return classes.apply(opened.detect(image))

        matches = match_dataset(detect, scored, progress=progress)
        has_oriented_labels = any(sample.xyxyxyxy is not None for sample in scored.samples)
        evaluation = Evaluation(
            **msgspec.structs.asdict(score(matches, classes.names, confidence)),
            model=opened.name,
            ran_with=opened.ran_with,
            size_hw=opened.contract.input.size_hw,
            tile=opened.tile,
            oriented=opened.contract.head.is_oriented and has_oriented_labels,
            data_format=dataset.format,
            scored_as={name: _scored_name(classes, class_id) for name, class_id in labelled.items()},
            robustness=_under_corruptions(detect, scored, confidence, progress) if robustness else {},
            at_recall=tuple(at_recall(matches, classes.names, recall)) if recall else (),
        )
        if output:
            _write_pictures(Path(output), opened, matches, classes.names, confidence)
            with whole_file(Path(output, REPORT)) as draft:
                draft.write_bytes(to_json(evaluation))
    return evaluation


def _check_thresholds(confidence: float, recall: float | None) -> None:
    """Each comparison is written so that NaN fails it."""
    lowest = FOR_SCORING.confidence
    if not lowest <= confidence <= 1:
        raise InputError(f"confidence is {confidence}. It must be from {lowest} to 1, such as 0.25.")
    if recall is not None and not 0 < recall <= 1:
        raise InputError(f"recall is {recall}. It must be above 0 and at most 1, such as 0.9.")


def _scored_name(classes: ClassMap, data_class_id: int) -> str | None:
    """The class that one of the data's counts as, or None if it is left out."""
    scored_id = classes.from_data[data_class_id]
    return classes.names[scored_id] if scored_id >= 0 else None


def _under_corruptions(detect: Detect, dataset: Dataset, confidence: float, progress: Progress) -> dict[str, Scores]:
    def scores_under(name: str, corrupt: Corruption) -> Scores:
        rng = np.random.default_rng(0)  # every model meets the same weather
        step = f"Scoring in {name.replace('_', ' ')}"
        matches = match_dataset(lambda image: detect(corrupt(image, rng)), dataset, step, progress)
        return score(matches, dataset.class_names, confidence)

    return {name: scores_under(name, corrupt) for name, corrupt in CORRUPTIONS.items()}


def _write_pictures(
    folder: Path, opened: ScoredModel, matches: Sequence[Matches], class_names: Sequence[str], confidence: float
) -> None:
    from aeroedge.evaluation import charts, overlays

    charts.draw_pr_curves(folder / _CURVES, matches, class_names)
    charts.draw_confusion(folder / _CONFUSION, matches, class_names, confidence)
    for name in _FRAME_PICTURES:  # an earlier report may have had more of them
        (folder / name).unlink(missing_ok=True)
    can_draw_heat = opened.contract.head.has_levels and not opened.tile
    network = opened.load_network() if can_draw_heat else None
    for rank, frame in enumerate(overlays.worst_frames(matches, confidence, _WORST_FRAMES), 1):
        write_annotated(folder / f"worst_{rank}.jpg", overlays.draw_errors(frame, confidence))
        if network:
            image = frame.sample.read()
            heat = overlays.class_activation(network, opened.contract, image)
            write_annotated(folder / f"heat_{rank}.jpg", overlays.draw_heat(image, heat))
