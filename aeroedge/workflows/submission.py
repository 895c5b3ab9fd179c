"""Results in the form that VisDrone's server and toolkit score."""

from collections import Counter
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.files import whole_folder
from aeroedge.core.option_names import option
from aeroedge.core.overwriting import SUBMISSION, check_places
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.data.formats import visdrone
from aeroedge.data.formats.tree import Tree
from aeroedge.evaluation.classes import Groups, map_classes
from aeroedge.evaluation.matching import MAX_DETECTIONS
from aeroedge.video.sources.opening import Images
from aeroedge.workflows.scored_model import open_for_scoring


def write_submission(
    model: str | Path,
    data: str | Path,
    output: str | Path,
    *,
    split: str | None = None,
    class_map: Groups | None = None,
    size_hw: tuple[int, int] | None = None,
    device: str = "auto",
    backend: Backend | None = None,
    tile: bool | None = None,
    progress: Progress = silent,
) -> int:
    """Write NAME.txt into `output` for each image under `data`, which needs no labels. Returns their number."""
    output = Path(output)
    images = _images(Path(data), split)
    check_places([], [output])
    earlier = list(output.glob("*"))
    if not all(map(_is_a_result_file, earlier)):
        raise InputError(f"{output} is in use, and results have the same names as label files. Give a new folder.")
    owned = [path.name for path in earlier if path.suffix == ".txt"]
    with open_for_scoring(model, size_hw, device, backend, tile) as opened, whole_folder(output, owned) as draft:
        classes = map_classes(opened.contract.head.class_names, visdrone.CLASS_NAMES, class_map, needed=())
        # A group of classes is submitted as the first of VisDrone's that it holds.
        first_of_group = [classes.from_data.tolist().index(group) for group in range(len(classes.names))]
        for frame in images:
            found = classes.apply(opened.detect(frame.planes[0]))[:MAX_DETECTIONS]
            lines = visdrone.result_lines(found, [first_of_group[group] for group in found.class_id])
            (draft / f"{images.files[frame.index].stem}.txt").write_text(lines)
            progress("Detecting", frame.index + 1, len(images))
    return len(images)


def _is_a_result_file(path: Path) -> bool:
    """That of an image with no objects is empty."""
    is_empty_file = path.is_file() and path.stat().st_size == 0
    return is_empty_file or SUBMISSION.matches(path)


def _images(data: Path, split: str | None) -> Images:
    tree = Tree(data)
    by_split = Counter(map(tree.split_of, tree.images))
    if split is None and len(by_split) > 1:
        raise InputError(f"{data} holds several splits: {', '.join(by_split)}. Choose one with {option('split')}.")
    images = tuple(path for path in tree.images if split in (None, tree.split_of(path)))
    if not images:
        raise InputError(f"{data} holds no {split + ' ' if split else ''}images. Give the folder of those to submit.")
    stem, count = Counter(path.stem for path in images).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} images under {data} are called {stem}. Each result file needs a name of its own.")
    return Images(images)
