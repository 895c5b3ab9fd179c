"""What `build-engine` and `inspect` print of an engine folder."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rich.table import Table

from aeroedge.cli.output import out, print_table
from aeroedge.core.contract import Contract, Head, InputSpec
from aeroedge.core.layer_report import LayerReport
from aeroedge.core.manifest import PREPARED, Manifest
from aeroedge.core.prepared import Border, GraphKind, PreparedGraph
from aeroedge.runtime.backends.tensorrt_library import TITLES
from aeroedge.runtime.tiles import Tiling

_SLOWEST_LAYERS = 10
_CLASS_NAMES_SHOWN = 8


def print_manifest(manifest: Manifest) -> None:
    _print_engine(manifest)
    _print_prepared(manifest)
    if len(manifest.attempts) > 1:
        attempts = [[tried.candidate, tried.outcome, _figure(tried.latency_ms, ".2f")] for tried in manifest.attempts]
        print_table([["Candidate", "Outcome", "ms a frame"], *attempts], text_columns=2)
    if manifest.sizes:
        _print_sizes(manifest)


def _print_engine(manifest: Manifest) -> None:
    contract = manifest.contract
    rows = {  # those that are None are left out
        "Model": manifest.name,
        "Backend": _backend(manifest),
        "Precision": _precision(manifest),
        "Built on": f"{manifest.platform}, {manifest.gpu.name}" if manifest.gpu else manifest.platform,
        "Input": _input(contract.input),
        "Tiles": _tiles(manifest),
        "Attention": _attention(contract),
        "Batch": str(contract.batch) if contract.batch > 1 else None,
        "Reshaped": _reshaping(manifest),
        "Head": _head(contract.head),
        "Classes": _classes(contract.head),
        "Calibration": _calibration(manifest),
        "Plan check": _plan_check(manifest),
        "Against float": _output_errors(manifest),
        "Accuracy": _accuracy(manifest),
        "Files": _files(manifest),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows.items():
        if text:
            table.add_row(label, text)
    out.print(table, soft_wrap=False)


def _backend(manifest: Manifest) -> str:
    plan = manifest.plan
    return f"{TITLES[plan.library]} {plan.version}, {plan.typing} typing" if plan else manifest.backend


def _precision(manifest: Manifest) -> str:
    text = manifest.precision.upper()
    if manifest.int8_convolutions:
        text += f" in {manifest.int8_convolutions} of {manifest.convolutions} convolutions"
    if manifest.int8_share:
        text += f", {manifest.int8_share:.0%} of the multiply-adds"
    if manifest.borders:
        text += f", {len(manifest.borders)} borders"
    if manifest.fp32_for_range:
        text += f"; {len(manifest.fp32_for_range)} layers stay FP32 for their range"
    return text


def _input(spec: InputSpec) -> str:
    placements = {
        "centre": f"padding {spec.pad_color}",
        "corner": f"padding {spec.pad_color} at the right and bottom",
        "stretch": "stretched",
    }
    normalisation = f"scale {spec.scale:.6g}, mean {spec.mean}, std {spec.std}"
    return f"{_size(spec.size_hw)} {spec.channel_order.upper()}, {normalisation}, {placements[spec.placement]}"


def _tiles(manifest: Manifest) -> str | None:
    request = manifest.request
    if not (request and request.tile):
        return None
    if not request.frame_hw:
        return "by default"
    passes = len(Tiling.of(manifest).regions(request.frame_hw))
    overlap = f", overlapping by {request.overlap_px} pixels or more" if request.overlap_px else ""
    return f"by default: {passes} pass(es) for {_size(request.frame_hw)}{overlap}"


def _attention(contract: Contract) -> str | None:
    window_hw = contract.attention_window_hw
    return f"kept to windows of about {_size(window_hw)}" if window_hw else None


def _reshaping(manifest: Manifest) -> str | None:
    if not manifest.reshaped_from_hw:
        return None
    text = f"from {_size(manifest.reshaped_from_hw)}"
    if manifest.kept_by_reshaping is not None:
        text += f", which gives the float model {manifest.kept_by_reshaping:.1%} of its mAP50-95"
    return text


def _head(head: Head) -> str:
    parts = [_cells(head), _nms(head)]
    if head.confidence is not None:
        parts.append(f"confidence {head.confidence:g}")
    text = ", ".join(parts)
    return f"{head.family}: {text}" if head.family else text


def _cells(head: Head) -> str:
    if head.kind == "queries":
        return f"{head.cell_count} queries"
    if head.is_sparse:
        return f"{head.cell_count} cells, sparse ({_listed(head.sparse)} at strides {_listed(head.strides)})"
    if head.has_levels:
        return f"{head.cell_count} cells, strides {_listed(head.strides)}"
    return f"{head.cell_count} cells"


def _nms(head: Head) -> str:
    if not head.needs_nms:
        return "NMS-free"
    text = "needs NMS"
    if head.class_blind:
        text += " across classes"
    if head.iou is not None:
        text += f" at IoU {head.iou:g}"
    return text


def _classes(head: Head) -> str:
    names = list(head.class_names[:_CLASS_NAMES_SHOWN])
    if len(head.class_names) > _CLASS_NAMES_SHOWN:
        names.append("...")
    return f"{len(head.class_names)}: {_listed(names)}"


def _calibration(manifest: Manifest) -> str | None:
    if not manifest.calibration_frames:
        return None
    method = manifest.calibration_method or "entropy"  # the only method of the folders that name none
    return f"{manifest.calibration_frames} frames, {method}"


def _plan_check(manifest: Manifest) -> str | None:
    if manifest.plan_check:
        return manifest.plan_check
    if manifest.plan and manifest.request:  # a folder with no request is older than the check
        return "not run, since there was no GPU"
    return None


def _output_errors(manifest: Manifest) -> str | None:
    check = manifest.check
    if not check:
        return None
    return f"logits {check.logit_error:.1%} and distances {check.distance_error:.1%} off, on {check.frames}"


def _accuracy(manifest: Manifest) -> str:
    if gate := manifest.gate:
        return "\n".join([f"{gate.verdict}, on {gate.frames}", *map(str, gate.measures)])
    if manifest.precision == "fp32":
        return "this engine is the float model"
    return "not measured, since no frames were given: pass --val or --calibration"


def _files(manifest: Manifest) -> str:
    """The prepared graphs are shown as their one folder."""
    names = [f"{PREPARED}/" if "/" in name else name for name in manifest.sha256]
    return _listed(dict.fromkeys(names))


def _print_prepared(manifest: Manifest) -> None:
    rows = []
    for preparation in manifest.preparations:
        for graph in preparation.graphs:
            kind = GraphKind.of(graph)
            if kind.has_fp16:  # only a GPU's graphs do
                rows.append([_size(graph.contract.input.size_hw), kind.title(), _verdict(graph), *_figures(graph)])
    is_the_engine_alone = len(rows) == 1 and manifest.precision in ("fp16", "int8")
    if rows and not is_the_engine_alone:
        headings = ["Input", "Graph for a GPU", "Gate", "mAP50-95 kept", "In INT8", "Borders"]
        print_table([headings, *rows], text_columns=3)


def _verdict(graph: PreparedGraph) -> str:
    if graph.refusal:
        return "refused"
    if not graph.gate:
        return "no frames"
    if graph.gate.measures and graph.gate.map_share is None:
        return f"{graph.gate.verdict}, no labels"
    return graph.gate.verdict


def _figures(graph: PreparedGraph) -> list[str]:
    map_share = graph.gate.map_share if graph.gate else None
    int8_share = f"{graph.int8_share:.0%}" if graph.int8_share else "-"
    borders = str(len(graph.borders)) if graph.borders else "-"
    return [_figure(map_share, ".1%"), int8_share, borders]


def _print_sizes(manifest: Manifest) -> None:
    built_hw = manifest.contract.input.size_hw
    rows = [["Input", "Engine", "mAP50-95", "ms a frame", "FPS"]]
    scores = {}
    for size in manifest.sizes:
        title = _size(size.size_hw)
        if size.size_hw == built_hw:
            title += " (kept)"
        fps = 1000 / size.latency_ms if size.latency_ms else None
        figures = [_figure(size.map50_95, ".1%"), _figure(size.latency_ms, ".2f"), _figure(fps, ".1f")]
        rows.append([title, size.candidate, *figures])
        if size.latency_ms and size.map50_95 is not None:
            scores[size.size_hw] = size.map50_95
    print_table(rows, text_columns=2)

    if len(manifest.sizes) == 1:
        out.print(
            "Only one size is prepared. To choose among more, build with --sizes, and with --val to see their accuracy."
        )
    elif built_hw in scores:
        best_hw = max(scores, key=lambda size_hw: scores[size_hw])
        if best_hw < built_hw:
            best = _size(best_hw)
            out.print(f"The smaller {best} scored higher on your labels. To build it: --size {best}")


def print_borders(manifest: Manifest) -> None:
    borders = manifest.borders or _prepared_borders(manifest)
    if not borders:
        return
    rows = [[f"{len(borders)} borders of INT8", "Into", "Shape"]]
    for border in borders:
        rows.append([border.tensor, border.into.replace("int8", "INT8"), "x".join(map(str, border.shape))])
    print_table(rows, text_columns=2)


def _prepared_borders(manifest: Manifest) -> Sequence[Border]:
    """Those of the INT8 graph that a GPU will get at this size."""
    for preparation in manifest.preparations:
        if preparation.contract == manifest.contract.plain():
            for graph in preparation.graphs:
                if graph.borders:
                    return graph.borders
    return ()


def print_layers(report: LayerReport) -> None:
    counts = Counter((layer.precision or "unknown").upper() for layer in report.layers)
    by_precision = _listed(f"{count} {precision}" for precision, count in counts.most_common())
    out.print(f"The plan has {len(report.layers)} layers: {by_precision}.")
    slowest_first = sorted(report.layers, key=lambda layer: layer.time_ms or 0, reverse=True)
    rows = [["Slowest layers", "Precision", "ms"]]
    for layer in slowest_first[:_SLOWEST_LAYERS]:
        rows.append([layer.name, (layer.precision or "-").upper(), _figure(layer.time_ms, ".3f")])
    print_table(rows, text_columns=2)


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _size(size_hw: tuple[int, int]) -> str:
    return f"{size_hw[1]}x{size_hw[0]}"


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
