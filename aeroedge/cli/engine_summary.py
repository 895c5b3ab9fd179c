"""What `build-engine` and `inspect` print of an engine folder."""

from collections import Counter
from collections.abc import Sequence

from rich.table import Table

from aeroedge.cli.output import out, print_table
from aeroedge.core.contract import Head, InputSpec
from aeroedge.core.layer_report import LayerReport
from aeroedge.core.manifest import PREPARED, Manifest
from aeroedge.core.prepared import Border, GraphKind, PreparedGraph
from aeroedge.runtime.backends.tensorrt_library import TITLES
from aeroedge.runtime.tiles import Tiling

_SLOWEST_LAYERS = 10


def print_manifest(manifest: Manifest) -> None:
    _print_engine(manifest)
    _print_prepared(manifest)
    if len(manifest.attempts) > 1:
        attempts = [[one.candidate, one.outcome, _figure(one.latency_ms, ".2f")] for one in manifest.attempts]
        print_table([["Candidate", "Outcome", "ms a frame"], *attempts], text_columns=2)
    if manifest.sizes:
        _print_sizes(manifest)


def _head(head: Head) -> str:
    cells = f"{head.cell_count} {'queries' if head.kind == 'queries' else 'cells'}"
    strides = f"strides {', '.join(map(str, head.strides))}"
    if head.is_sparse:
        cells += f", sparse ({', '.join(map(str, head.sparse))} at {strides})"
    elif head.has_levels:
        cells += f", {strides}"
    parts = [cells, "needs NMS" if head.needs_nms else "NMS-free"]
    if head.needs_nms and head.class_blind:
        parts[-1] += " across classes"
    if head.needs_nms and head.iou is not None:
        parts[-1] += f" at IoU {head.iou:g}"
    if head.confidence is not None:
        parts.append(f"confidence {head.confidence:g}")
    return f"{head.family}: {', '.join(parts)}" if head.family else ", ".join(parts)


def _placement(spec: InputSpec) -> str:
    where = " at the right and bottom" if spec.placement == "corner" else ""
    return "stretched" if spec.placement == "stretch" else f"padding {spec.pad_color}{where}"


def _print_engine(manifest: Manifest) -> None:
    spec, head, plan, check = manifest.contract.input, manifest.contract.head, manifest.plan, manifest.check
    precision = manifest.precision.upper()
    if manifest.int8_convolutions:
        precision += f" in {manifest.int8_convolutions} of {manifest.convolutions} convolutions"
    if manifest.int8_share:
        precision += f", {manifest.int8_share:.0%} of the multiply-adds"
    if manifest.borders:
        precision += f", {len(manifest.borders)} borders"
    if manifest.fp32_for_range:
        precision += f"; {len(manifest.fp32_for_range)} layers stay FP32 for their range"
    names = ", ".join(head.class_names[:8]) + (", ..." if len(head.class_names) > 8 else "")
    share = manifest.kept_by_reshaping
    kept = "" if share is None else f", which gives the float model {share:.1%} of its mAP50-95"
    window_hw = manifest.contract.attention_window_hw
    was_hw, gate = manifest.reshaped_from_hw, manifest.gate
    rows = {
        "Model": manifest.name,
        "Backend": f"{TITLES[plan.library]} {plan.version}, {plan.typing} typing" if plan else manifest.backend,
        "Precision": precision,
        "Built on": ", ".join([manifest.platform, *([manifest.gpu.name] if manifest.gpu else [])]),
        "Input": f"{spec.size_hw[1]}x{spec.size_hw[0]} {spec.channel_order.upper()}, scale {spec.scale:.6g}, "
        f"mean {spec.mean}, std {spec.std}, {_placement(spec)}",
        "Tiles": _tiles(manifest),
        "Attention": window_hw and f"kept to windows of about {_size(window_hw)}",
        "Batch": manifest.contract.batch > 1 and manifest.contract.batch,
        "Reshaped": was_hw and f"from {was_hw[1]}x{was_hw[0]}{kept}",
        "Head": _head(head),
        "Classes": f"{len(head.class_names)}: {names}",
        "Calibration": manifest.calibration_frames
        and f"{manifest.calibration_frames} frames, {manifest.calibration_method or 'entropy'}",
        "Plan check": manifest.plan_check or (plan and manifest.request and "not run, for want of a GPU"),
        "Against float": check
        and f"logits {check.logit_error:.1%} and distances {check.distance_error:.1%} off, on {check.frames}",
        "Accuracy": "\n".join([f"{gate.verdict}, on {gate.frames}", *map(str, gate.measures)])
        if gate
        else _ungated(manifest),
        "Files": ", ".join(dict.fromkeys(f"{PREPARED}/" if "/" in name else name for name in manifest.sha256)),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            table.add_row(label, str(value))
    out.print(table, soft_wrap=False)


def _ungated(manifest: Manifest) -> str:
    if manifest.precision == "fp32":
        return "this engine is the float model"
    return "not measured, for want of frames: pass --val or --calibration"


def _print_prepared(manifest: Manifest) -> None:
    rows = [
        [_size(graph.contract.input.size_hw), GraphKind.of(graph).title(), _verdict(graph), *_figures(graph)]
        for preparation in manifest.preparations
        for graph in preparation.graphs
        if GraphKind.of(graph).has_fp16
    ]
    is_the_engine_alone = len(rows) == 1 and manifest.precision in ("fp16", "int8")
    if rows and not is_the_engine_alone:
        print_table(
            [["Input", "Graph for a GPU", "Gate", "mAP50-95 kept", "In INT8", "Borders"], *rows], text_columns=3
        )


def _verdict(graph: PreparedGraph) -> str:
    if graph.refusal:
        return "refused"
    if not graph.gate:
        return "no frames"
    return graph.gate.verdict + ", no labels" * (graph.gate.map_share is None and bool(graph.gate.measures))


def _figures(graph: PreparedGraph) -> list[str]:
    map_share = graph.gate.map_share if graph.gate else None
    return [_figure(map_share, ".1%"), _figure(graph.int8_share or None, ".0%"), str(len(graph.borders) or "-")]


def _print_sizes(manifest: Manifest) -> None:
    built_hw, rows = manifest.contract.input.size_hw, []
    for one in manifest.sizes:
        fps = 1000 / one.latency_ms if one.latency_ms else None
        figures = [_figure(one.map50_95, ".1%"), _figure(one.latency_ms, ".2f"), _figure(fps, ".1f")]
        rows.append([_size(one.size_hw) + " (kept)" * (one.size_hw == built_hw), one.candidate, *figures])
    print_table([["Input", "Engine", "mAP50-95", "ms a frame", "FPS"], *rows], text_columns=2)
    scores = {one.size_hw: one.map50_95 for one in manifest.sizes if one.latency_ms and one.map50_95 is not None}
    if len(manifest.sizes) == 1:
        out.print(
            "Only one size is prepared. To choose among more, build with --sizes, and with --val to see their accuracy."
        )
    elif built_hw in scores and (best_hw := max(scores, key=scores.__getitem__)) < built_hw:
        out.print(f"The smaller {_size(best_hw)} scored higher on your labels. To build it: --size {_size(best_hw)}")


def print_borders(manifest: Manifest) -> None:
    """The engine's own, or else those of the INT8 graph that a GPU will get at this size."""
    prepared = [one for one in manifest.preparations if one.contract == manifest.contract.plain()]
    of_graphs = [graph.borders for one in prepared for graph in one.graphs if graph.borders]
    borders: Sequence[Border] = manifest.borders or next(iter(of_graphs), ())
    if borders:
        rows = [[one.tensor, one.into.replace("int8", "INT8"), "x".join(map(str, one.shape))] for one in borders]
        print_table([[f"{len(borders)} borders of INT8", "Into", "Shape"], *rows], text_columns=2)


def print_layers(report: LayerReport) -> None:
    counts = Counter((layer.precision or "untold").upper() for layer in report.layers)
    out.print(
        f"The plan has {len(report.layers)} layers: {', '.join(f'{n} {name}' for name, n in counts.most_common())}."
    )
    slowest = sorted(report.layers, key=lambda layer: -(layer.time_ms or 0))[:_SLOWEST_LAYERS]
    rows = [[one.name, (one.precision or "-").upper(), _figure(one.time_ms, ".3f")] for one in slowest]
    print_table([["Slowest layers", "Precision", "ms"], *rows], text_columns=2)


def _tiles(manifest: Manifest) -> str | None:
    request = manifest.request
    if not (request and request.tile):
        return None
    if not request.frame_hw:
        return "by default"
    passes = len(Tiling.of(manifest).regions(request.frame_hw))
    overlap = f", overlapping by {request.overlap_px} pixels or more" if request.overlap_px else ""
    return f"by default: {passes} pass(es) for {_size(request.frame_hw)}{overlap}"


def _size(size_hw: tuple[int, int]) -> str:
    return f"{size_hw[1]}x{size_hw[0]}"


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
