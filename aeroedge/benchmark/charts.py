"""A report's charts, as SVG. One with nothing to show is left out."""

import io
from collections.abc import Callable
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aeroedge.benchmark.report import Reading, Report

_STYLE: dict = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
_STAGES = {"upload": "#b07aa1", "preprocess": "#f28e2b", "network": "#4e79a7", "decode": "#59a14f"}
_LONGEST_LABEL = 36


def draw_charts(report: Report) -> dict[str, bytes]:
    """By title."""
    painters: dict[str, Callable[[Axes, Report], None]] = {
        "Accuracy against latency": _accuracy,
        "Latency distribution": _distribution,
        "Where a frame's time goes": _stages,
        "Power over the run": partial(_over_time, "W", lambda one: one.watts),
        "Hottest sensor over the run": partial(
            _over_time, "°C", lambda x: max(x.temperatures_c.values(), default=None)
        ),
        "Latency over the soak": _soak,
    }
    charts = {}
    with matplotlib.rc_context(_STYLE):
        for title, paint in painters.items():
            figure = Figure(figsize=(5.6, 3.4), layout="constrained")
            paint(axes := figure.subplots(), report)
            if axes.has_data():
                figure.legend(loc="outside lower center", ncols=4 if paint is _stages else 1, fontsize=9)
                figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
                charts[title] = svg.getvalue()
    return charts


def _style(at: int, title: str) -> dict:
    return {"color": f"C{at}", "label": title[:_LONGEST_LABEL]}


def _accuracy(axes: Axes, report: Report) -> None:
    for at, (title, _, result) in enumerate(report.numbered()):
        if result.latency and result.map50_95 is not None:
            p50_ms, tail_ms = result.latency.p50_ms, np.array([[0], [result.latency.p99_ms - result.latency.p50_ms]])
            axes.errorbar(p50_ms, 100 * result.map50_95, xerr=tail_ms, fmt="o", **_style(at, title))
    axes.margins(0.15)
    axes.set(xlabel="p50 to p99, ms", ylabel="mAP50-95", xlim=(0, None))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)


def _distribution(axes: Axes, report: Report) -> None:
    for at, (title, _, result) in enumerate(report.numbered()):
        if count := len(result.times_ms):
            axes.step(
                np.sort(result.times_ms), np.arange(1, count + 1) * 100 / count, where="post", **_style(at, title)
            )
    for camera_fps in {run.camera_fps for run in report.runs} if axes.has_data() else ():
        axes.axvline(1e3 / camera_fps, color="grey", linestyle=":", label=f"A frame at {camera_fps:g} FPS")
    axes.set(xlabel="Frame to boxes, ms", ylabel="% of frames done", xlim=(0, None))


def _stages(axes: Axes, report: Report) -> None:
    splits = {
        title[: _LONGEST_LABEL // 2] + (", one pass" if result.passes else ""): result.stages_ms
        for title, _, result in report.numbered()
    }
    left = np.zeros(len(splits))
    for stage, colour in _STAGES.items():
        if any(times_ms := [split.get(stage, 0) for split in splits.values()]):
            axes.barh(list(splits), times_ms, 0.6, left, color=colour, label=stage)
            left += times_ms
    axes.invert_yaxis()
    axes.set(xlabel="Median, ms")


def _over_time(unit: str, value_of: Callable[[Reading], float | None], axes: Axes, report: Report) -> None:
    for at, run in enumerate(report.runs):
        values = np.array([value_of(one) for one in run.readings], float)  # None leaves a gap
        if np.isfinite(values).any():
            label, dashes = f" {run.machine.name[:_LONGEST_LABEL]}", ["-", "--", ":", "-."][at % 4]
            axes.plot([one.time_s for one in run.readings], values, dashes, color="0.2", label=label)
    for at, (title, _, result) in enumerate(report.numbered() if axes.has_data() and len(report.runs) == 1 else ()):
        for order, load in enumerate(filter(None, [result.flat_out, result.soak_load])):
            axes.axvspan(load.start_s, load.end_s, alpha=0.15, **_style(at, "" if order else f"{title}, flat out"))
    axes.set(xlabel="Seconds", ylabel=unit)


def _soak(axes: Axes, report: Report) -> None:
    for at, (title, _, result) in enumerate(report.numbered()):
        if result.soak and result.soak_load:
            times_s = [window.end_s - result.soak_load.start_s for window in result.soak]
            axes.plot(times_s, [window.p50_ms for window in result.soak], **_style(at, title))
    axes.set(xlabel="Seconds", ylabel="Median, ms")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
