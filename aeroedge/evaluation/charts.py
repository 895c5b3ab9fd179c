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
from aeroedge.evaluation.matching import Matches
from aeroedge.evaluation.scores import RECALLS, Ranking, confusion_matrix

_MARKED_CONFIDENCES = (0.05, 0.1, 0.25, 0.5, 0.75)
_PAPER = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
_MOST_CURVES, _MOST_ROWS = 10, 20  # past these, the commonest classes are shown


@contextmanager
def _chart(path: Path, size_inches: tuple[float, float]) -> Iterator[Axes]:
    with matplotlib.rc_context({"text.parse_math": False}), whole_file(path) as draft:  # a $ in a name stays a $
        figure = Figure(figsize=size_inches, layout="constrained")
        yield figure.subplots()
        with draft.open("wb") as file:
            figure.savefig(file, dpi=120, format="png")
            file.write(DRAWN_MARK)


def draw_pr_curves(path: Path, matches: Sequence[Matches], class_names: Sequence[str]) -> None:
    ranking = Ranking(matches, len(class_names))
    curves = ranking.precision_curves()[:, 0, 0]
    with _chart(path, (8.5, 5.5)) as axes:
        for row in np.sort(np.argsort(-ranking.objects[:, 0])[:_MOST_CURVES]):
            name = class_names[int(ranking.class_ids[row])]
            axes.plot(RECALLS, curves[row], linewidth=1.2, label=f" {name[:30]}  {curves[row].mean():.1%}")
        axes.plot(RECALLS, curves.mean(axis=0), "k", linewidth=3, label=f" all classes  {curves.mean():.1%}")
        for confidence in _MARKED_CONFIDENCES:
            # The mean curve has no thresholds of its own: these are the classes' mean precision and recall at each.
            precision, recall, _ = ranking.precision_recall_f1(confidence).mean(axis=0)
            if recall > 0:
                axes.plot(recall, precision, "ko", markerfacecolor="white", zorder=3)
                axes.annotate(f"{confidence:g}", (recall, precision), (6, 6), textcoords="offset points", bbox=_PAPER)
        axes.plot([], [], "ko", markerfacecolor="white", label=" all, at a confidence")
        axes.set(title="Precision against recall, at IoU 0.5", xlabel="Recall", ylabel="Precision")
        axes.set(xlim=(0, 1), ylim=(0, 1.01))
        axes.grid(alpha=0.3)
        axes.legend(title="AP50", loc="upper left", bbox_to_anchor=(1, 1))


def draw_confusion(path: Path, matches: Sequence[Matches], class_names: Sequence[str], confidence: float) -> None:
    counts = confusion_matrix(matches, len(class_names), confidence)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    involved = (counts.sum(axis=0) + counts.sum(axis=1))[:-1]
    shown = sorted(one for one in np.argsort(-involved)[:_MOST_ROWS].tolist() if involved[one])
    names, cells = [class_names[one][:30] for one in shown], np.ix_([*shown, -1], [*shown, -1])
    side = 3.5 + 0.45 * len(shown)
    with _chart(path, (side + 1, side)) as axes:
        picture = axes.imshow(shares[cells], cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*counts[cells].nonzero(), strict=True):
            colour = "white" if shares[cells][row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[cells][row, column]), ha="center", va="center", color=colour, size=8)
        axes.set_xticks(range(len(names) + 1), [*names, "(missed)"], rotation=45, ha="right")
        axes.set_yticks(range(len(names) + 1), [*names, "(no object)"])
        axes.set(title=f"At confidence {confidence:g} and IoU 0.5", xlabel="Detected as", ylabel="Labelled as")
        axes.figure.colorbar(picture, label="Share of the row", shrink=0.7)
