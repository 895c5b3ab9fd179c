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
_STAGE_COLORS = {"upload": "#b07aa1", "preprocess": "#f28e2b", "network": "#4e79a7", "decode": "#59a14f"}
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_LABEL_CHARS = 36


def draw_charts(report: Report) -> dict[str, bytes]:
    """Each chart's SVG, by its title."""
    plots: dict[str, Callable[[Axes, Report], None]] = {
        "Accuracy against latency": _plot_accuracy,
        "Latency distribution": _plot_distribution,
        "Where a frame's time goes": _plot_stages,
        "Power over the run": partial(_plot_sensor, "W", _watts),
        "Hottest sensor over the run": partial(_plot_sensor, "°C", _hottest_c),
        "Latency over the soak": _plot_soak,
    }
    charts = {}
    with matplotlib.rc_context(_STYLE):
        for title, plot in plots.items():
            figure = Figure(figsize=(5.6, 3.4), layout="constrained")
            axes = figure.subplots()
            plot(axes, report)
            if not axes.has_data():
                continue
            legend_columns = len(_STAGE_COLORS) if plot is _plot_stages else 1
            figure.legend(loc="outside lower center", ncols=legend_columns, fontsize=9)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
            charts[title] = svg.getvalue()
    return charts


def _watts(reading: Reading) -> float | None:
    return reading.watts


def _hottest_c(reading: Reading) -> float | None:
    return max(reading.temperatures_c.values(), default=None)


def _series(index: int, title: str) -> dict:
    """An engine has the same colour in every chart."""
    return {"color": f"C{index}", "label": title[:_MAX_LABEL_CHARS]}


def _start_y_at_zero(axes: Axes) -> None:
    _, top = axes.get_ylim()
    axes.set_ylim(0, top * 1.1)


def _plot_accuracy(axes: Axes, report: Report) -> None:
    for index, (title, _, result) in enumerate(report.numbered()):
        latency = result.latency
        if latency is None or result.map50_95 is None:
            continue
        left_and_right_ms = np.array([[0], [latency.p99_ms - latency.p50_ms]])
        axes.errorbar(latency.p50_ms, 100 * result.map50_95, xerr=left_and_right_ms, fmt="o", **_series(index, title))
    axes.margins(0.15)
    axes.set(xlabel="p50 to p99, ms", ylabel="mAP50-95", xlim=(0, None))
    _start_y_at_zero(axes)


def _plot_distribution(axes: Axes, report: Report) -> None:
    for index, (title, _, result) in enumerate(report.numbered()):
        count = len(result.times_ms)
        if count:
            percent_done = np.arange(1, count + 1) * 100 / count
            axes.step(np.sort(result.times_ms), percent_done, where="post", **_series(index, title))
    if not axes.has_data():
        return
    for camera_fps in {run.camera_fps for run in report.runs}:
        axes.axvline(1e3 / camera_fps, color="grey", linestyle=":", label=f"A frame at {camera_fps:g} FPS")
    axes.set(xlabel="Frame to boxes, ms", ylabel="% of frames done", xlim=(0, None))


def _plot_stages(axes: Axes, report: Report) -> None:
    stages_by_label = {}
    for title, _, result in report.numbered():
        label = title[: _MAX_LABEL_CHARS // 2]
        if result.passes:
            label += ", one pass"
        stages_by_label[label] = result.stages_ms
    left_ms = np.zeros(len(stages_by_label))
    for stage, color in _STAGE_COLORS.items():
        times_ms = [stages_ms.get(stage, 0) for stages_ms in stages_by_label.values()]
        if any(times_ms):
            axes.barh(list(stages_by_label), times_ms, height=0.6, left=left_ms, color=color, label=stage)
            left_ms += times_ms
    axes.invert_yaxis()
    axes.set(xlabel="Median, ms")


def _plot_sensor(unit: str, value_of: Callable[[Reading], float | None], axes: Axes, report: Report) -> None:
    for index, run in enumerate(report.runs):
        times_s = [reading.time_s for reading in run.readings]
        values = np.array([value_of(reading) for reading in run.readings], float)  # None becomes NaN: a gap
        if np.isfinite(values).any():
            label = f" {run.machine.name[:_MAX_LABEL_CHARS]}"  # matplotlib hides a label that starts with "_"
            axes.plot(times_s, values, _LINE_STYLES[index % len(_LINE_STYLES)], color="0.2", label=label)
    if axes.has_data() and len(report.runs) == 1:
        _shade_flat_out_periods(axes, report)
    axes.set(xlabel="Seconds", ylabel=unit)


def _shade_flat_out_periods(axes: Axes, report: Report) -> None:
    for index, (title, _, result) in enumerate(report.numbered()):
        label = f"{title}, flat out"
        for load in (result.flat_out, result.soak_load):
            if load:
                axes.axvspan(load.start_s, load.end_s, alpha=0.15, **_series(index, label))
                label = ""  # one entry in the legend for each engine


def _plot_soak(axes: Axes, report: Report) -> None:
    for index, (title, _, result) in enumerate(report.numbered()):
        if result.soak and result.soak_load:
            times_s = [window.end_s - result.soak_load.start_s for window in result.soak]
            medians_ms = [window.p50_ms for window in result.soak]
            axes.plot(times_s, medians_ms, **_series(index, title))
    axes.set(xlabel="Seconds", ylabel="Median, ms")
    _start_y_at_zero(axes)
