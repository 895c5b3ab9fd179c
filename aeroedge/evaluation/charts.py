"""Precision against recall, and the confusion matrix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aeroedge.core.files import whole_file
from aeroedge.core.overwriting import DRAWN_MARK
from aeroedge.evaluation.matching import ALL_AREAS, IOU_50, Matches
from aeroedge.evaluation.scores import RECALLS, Ranking, confusion_matrix

_MARKED_CONFIDENCES = (0.05, 0.1, 0.25, 0.5, 0.75)
_TEXT_BACKGROUND = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
_MAX_NAME_LENGTH = 30

# With more classes than these, the commonest are shown.
_MAX_CURVES = 10
_MAX_CONFUSION_ROWS = 20


@contextmanager
def _chart(path: Path, size_inches: tuple[float, float]) -> Iterator[Axes]:
    plain_text = matplotlib.rc_context({"text.parse_math": False})  # a $ in a class name stays a $
    with plain_text, whole_file(path) as draft:
        figure = Figure(figsize=size_inches, layout="constrained")
        yield figure.subplots()
        with draft.open("wb") as file:
            figure.savefig(file, dpi=120, format="png")
            file.write(DRAWN_MARK)


def draw_pr_curves(path: Path, matches: Sequence[Matches], class_names: Sequence[str]) -> None:
    ranking = Ranking(matches, len(class_names))
    curves = ranking.precision_curves()[:, ALL_AREAS, IOU_50]  # (classes, RECALLS)
    commonest_rows = np.argsort(-ranking.object_counts[:, ALL_AREAS])[:_MAX_CURVES]
    with _chart(path, size_inches=(8.5, 5.5)) as axes:
        # Each label starts with a space, since matplotlib leaves out one that starts with an underscore.
        for row in np.sort(commonest_rows):
            name = class_names[int(ranking.class_ids[row])][:_MAX_NAME_LENGTH]
            axes.plot(RECALLS, curves[row], linewidth=1.2, label=f" {name}  {curves[row].mean():.1%}")
        axes.plot(RECALLS, curves.mean(axis=0), "k", linewidth=3, label=f" all classes  {curves.mean():.1%}")
        _mark_confidences(axes, ranking)
        axes.set(title="Precision against recall, at IoU 0.5", xlabel="Recall", ylabel="Precision")
        axes.set(xlim=(0, 1), ylim=(0, 1.01))
        axes.grid(alpha=0.3)
        axes.legend(title="AP50", loc="upper left", bbox_to_anchor=(1, 1))


def _mark_confidences(axes: Axes, ranking: Ranking) -> None:
    """The mean curve has no thresholds of its own, so each mark is at the classes' mean precision and recall."""
    for confidence in _MARKED_CONFIDENCES:
        precision, recall, _ = ranking.precision_recall_f1(confidence).mean(axis=0)
        if recall > 0:
            axes.plot(recall, precision, "ko", markerfacecolor="white", zorder=3)
            axes.annotate(
                f"{confidence:g}",
                xy=(recall, precision),
                xytext=(6, 6),
                textcoords="offset points",
                bbox=_TEXT_BACKGROUND,
            )
    axes.plot([], [], "ko", markerfacecolor="white", label=" all, at a confidence")  # only for the legend


def draw_confusion(path: Path, matches: Sequence[Matches], class_names: Sequence[str], confidence: float) -> None:
    all_counts = confusion_matrix(matches, len(class_names), confidence)
    all_shares = all_counts / np.maximum(all_counts.sum(axis=1, keepdims=True), 1)
    class_ids = _commonest_classes(all_counts)
    names = [class_names[class_id][:_MAX_NAME_LENGTH] for class_id in class_ids]
    with_background = [*class_ids, len(class_names)]
    shown = np.ix_(with_background, with_background)
    counts = all_counts[shown]
    shares = all_shares[shown]

    side_inches = 3.5 + 0.45 * len(class_ids)
    with _chart(path, size_inches=(side_inches + 1, side_inches)) as axes:
        picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
        axes.set_xticks(range(len(counts)), [*names, "(missed)"], rotation=45, ha="right")
        axes.set_yticks(range(len(counts)), [*names, "(no object)"])
        axes.set(title=f"At confidence {confidence:g} and IoU 0.5", xlabel="Detected as", ylabel="Labelled as")
        axes.figure.colorbar(picture, label="Share of the row", shrink=0.7)


def _commonest_classes(confusion: np.ndarray) -> list[int]:
    """The ids, ascending, of the classes that have the most labels and detections. Those with none are left out."""
    totals = confusion.sum(axis=0) + confusion.sum(axis=1)
    class_totals = totals[:-1]  # the last is the background's
    commonest = np.argsort(-class_totals)[:_MAX_CONFUSION_ROWS].tolist()
    return sorted(class_id for class_id in commonest if class_totals[class_id] > 0)
