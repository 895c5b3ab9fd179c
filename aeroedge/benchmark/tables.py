"""A report's figures as rows of text, for the page, the Markdown and the terminal alike."""

from collections.abc import Iterable

from aeroedge.benchmark.report import Load, Report, Result, Run

UNAVAILABLE = "unavailable"


def figure_rows(report: Report) -> list[list[str]]:
    """A column for each engine, under its title."""
    columns = {title: _figures(run, result) for title, run, result in report.numbered()}
    rows = [["", *columns]]
    for label in _merged_labels(columns.values()):
        rows.append([label, *(column.get(label, "-") for column in columns.values())])
    return rows


def _merged_labels(columns: Iterable[dict[str, str]]) -> list[str]:
    """A row that only some engines have goes after the row that it follows in their columns."""
    labels: list[str] = []
    for column in columns:
        position = 0
        for label in column:
            if label not in labels:
                labels.insert(position, label)
            position = labels.index(label) + 1
    return labels


def _figures(run: Run, result: Result) -> dict[str, str]:
    height, width = result.size_hw
    figures = {"Runs with": result.ran_with, "Input": f"{width}x{height}"}
    if result.map50 is not None and result.map50_95 is not None:
        figures["mAP50 / mAP50-95"] = _text(100 * result.map50, 100 * result.map50_95)
    figures |= _latency_figures(result)
    figures |= _rate_figures(run, result)
    figures |= _power_figures(run, result)
    figures |= _startup_figures(result)
    figures["Engine size, MB"] = _text(result.engine_mb)
    figures[f"JSON lines at {run.camera_fps:g} FPS, kB/s"] = _text(result.result_bytes_per_s, scale=1e-3)
    return figures


def _latency_figures(result: Result) -> dict[str, str]:
    figures = {}
    if latency := result.latency:
        percentiles_ms = latency.p50_ms, latency.p90_ms, latency.p99_ms, latency.worst_ms
        figures["Frame to boxes, ms: p50 / p90 / p99 / worst"] = _text(*percentiles_ms, digits=2)
    if result.passes:
        figures["Passes a frame"] = _text(result.passes)
    if focus := result.focus:
        figures["Objects shown, in percent of all tiles'"] = _text(focus.share_of_all_tiles, scale=100)
        figures["Longest wait for a look, s"] = _text(focus.longest_unseen_s, digits=2)
    for stage, time_ms in result.stages_ms.items():
        label = f"One pass's {stage}, ms" if result.passes else f"Of which {stage}, ms"
        figures[label] = _text(time_ms, digits=2)
    for name, time_ms in result.beside_ms.items():
        label = f"{name} (one pass), ms" if result.passes else f"{name}, ms"
        figures[label] = _text(time_ms, digits=2)
    return figures


def _rate_figures(run: Run, result: Result) -> dict[str, str]:
    figures = {"FPS flat out": _text(result.fps)}
    if paced := result.paced:
        at_pace = f"at {run.camera_fps:g} FPS"
        figures[f"Frames {at_pace}: due / dropped / late"] = f"{paced.frames} / {paced.dropped} / {paced.late}"
        figures[f"Frame age {at_pace}, ms: p50 / p99"] = _text(paced.age.p50_ms, paced.age.p99_ms)
    return figures


def _power_figures(run: Run, result: Result) -> dict[str, str]:
    loads: list[Load | None] = [run.idle, result.paced_load, result.flat_out]
    figures = {"Watts: idle / paced / flat out": _text(*(load.watts if load else None for load in loads))}
    if result.flat_out:
        for rail in result.flat_out.rails_w:
            figures[f"Of which {rail}"] = _text(*(load.rails_w.get(rail) if load else None for load in loads))
    efficiency = UNAVAILABLE
    if result.watts and result.fps:
        efficiency = _text(result.watts / result.fps, result.fps / result.watts, digits=3)
    figures["Joules a frame / FPS a watt"] = efficiency
    if longest_load := result.soak_load or result.flat_out:
        figures["Hottest, °C"] = _text(longest_load.hottest_c)
        figures["Clocks, MHz: CPU / GPU"] = _text(longest_load.cpu_mhz, longest_load.gpu_mhz, digits=0)
    return figures


def _startup_figures(result: Result) -> dict[str, str]:
    startup = result.startup
    if not startup:
        return {}
    figures = {
        "Process start to first boxes, s": _text(startup.first_boxes_s, digits=2),
        "Process memory, MB": _text(startup.process_mb, digits=0),
    }
    if startup.shared_pool_mb is not None:
        figures["Memory of the CPU and GPU together, MB"] = _text(startup.shared_pool_mb, digits=0)
    elif result.ran_on_gpu:
        figures["GPU memory, MB"] = _text(startup.gpu_mb, digits=0)
    return figures


def _text(*values: float | None, digits: int = 1, scale: float = 1) -> str:
    if all(value is None for value in values):
        return UNAVAILABLE
    return " / ".join(UNAVAILABLE if value is None else f"{value * scale:.{digits}f}" for value in values)


def setting_rows(run: Run) -> dict[str, str]:
    machine = run.machine
    rows = {"Date": run.date, "Command": run.command, "Frames": run.frames}
    if run.interrupted:
        rows["Date"] += ", interrupted"
    if machine.power_mode:
        rows["Power mode"] = machine.power_mode
    rows["Sensors"] = machine.sensors
    if run.sampling_share is not None:
        rows["Sensors"] += f"; reading them took {run.sampling_share:.2%} of a core"
    return rows | machine.details
