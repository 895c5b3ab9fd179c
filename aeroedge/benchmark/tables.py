"""A report's figures as rows of text, for the page, the Markdown and the terminal alike."""

from aeroedge.benchmark.report import Load, Report, Result, Run

UNAVAILABLE = "unavailable"


def figure_rows(report: Report) -> list[list[str]]:
    """A column for each engine, under its title."""
    columns = {title: _figures(run, result) for title, run, result in report.numbered()}
    labels: list[str] = []
    for column in columns.values():  # a row that only some engines have goes after the one that it follows there
        at = 0
        for label in column:
            if label not in labels:
                labels.insert(at, label)
            at = labels.index(label) + 1
    return [["", *columns], *([label, *(one.get(label, "-") for one in columns.values())] for label in labels)]


def _figures(run: Run, result: Result) -> dict[str, str]:
    latency, paced, startup, watts, fps = result.latency, result.paced, result.startup, result.watts, result.fps
    at_pace, loaded = f"at {run.camera_fps:g} FPS", result.soak_load or result.flat_out
    figures = {"Runs with": result.ran_with, "Input": f"{result.size_hw[1]}x{result.size_hw[0]}"}
    if result.map50 is not None and result.map50_95 is not None:
        figures["mAP50 / mAP50-95"] = _text(100 * result.map50, 100 * result.map50_95)
    if latency:
        spread = latency.p50_ms, latency.p90_ms, latency.p99_ms, latency.worst_ms
        figures["Frame to boxes, ms: p50 / p90 / p99 / worst"] = _text(*spread, digits=2)
    if result.passes:
        figures["Passes a frame"] = _text(result.passes)
    if focus := result.focus:
        share = focus.share_of_all_tiles
        figures["Objects shown, in percent of all tiles'"] = _text(share and 100 * share)
        figures["Longest wait for a look, s"] = _text(focus.longest_unseen_s, digits=2)
    part_of, each = ("One pass's", " (one pass)") if result.passes else ("Of which", "")
    figures |= {f"{part_of} {name}, ms": _text(ms, digits=2) for name, ms in result.stages_ms.items()}
    figures |= {f"{name}{each}, ms": _text(ms, digits=2) for name, ms in result.beside_ms.items()}
    figures["FPS flat out"] = _text(fps)
    if paced:
        figures[f"Frames {at_pace}: due / dropped / late"] = f"{paced.frames} / {paced.dropped} / {paced.late}"
        figures[f"Frame age {at_pace}, ms: p50 / p99"] = _text(paced.age.p50_ms, paced.age.p99_ms)
    loads: list[Load | None] = [run.idle, result.paced_load, result.flat_out]
    figures["Watts: idle / paced / flat out"] = _text(*(one.watts if one else None for one in loads))
    for rail in result.flat_out.rails_w if result.flat_out else ():
        figures[f"Of which {rail}"] = _text(*(one.rails_w.get(rail) if one else None for one in loads))
    figures["Joules a frame / FPS a watt"] = _text(watts / fps, fps / watts, digits=3) if watts and fps else UNAVAILABLE
    if loaded:
        figures["Hottest, °C"] = _text(loaded.hottest_c)
        figures["Clocks, MHz: CPU / GPU"] = _text(loaded.cpu_mhz, loaded.gpu_mhz, digits=0)
    if startup:
        figures["Process start to first boxes, s"] = _text(startup.first_boxes_s, digits=2)
        figures["Process memory, MB"] = _text(startup.process_mb, digits=0)
        if startup.shared_pool_mb is not None:
            figures["Memory of the CPU and GPU together, MB"] = _text(startup.shared_pool_mb, digits=0)
        elif "upload" in result.stages_ms:
            figures["GPU memory, MB"] = _text(startup.gpu_mb, digits=0)
    figures["Engine size, MB"] = _text(result.engine_mb)
    figures[f"JSON lines {at_pace}, kB/s"] = _text(result.result_bytes_per_s and result.result_bytes_per_s / 1000)
    return figures


def _text(*values: float | None, digits: int = 1) -> str:
    if all(value is None for value in values):
        return UNAVAILABLE
    return " / ".join(UNAVAILABLE if value is None else f"{value:.{digits}f}" for value in values)


def setting_rows(run: Run) -> dict[str, str]:
    machine, share = run.machine, run.sampling_share
    return {
        "Date": run.date + ", interrupted" * run.interrupted,
        "Command": run.command,
        "Frames": run.frames,
        **({"Power mode": machine.power_mode} if machine.power_mode else {}),
        "Sensors": machine.sensors + ("" if share is None else f"; reading them took {share:.2%} of a core"),
        **machine.details,
    }
