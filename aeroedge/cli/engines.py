"""The commands that make and use engines."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

import aeroedge
from aeroedge.cli.engine_summary import print_borders, print_layers, print_manifest
from aeroedge.cli.model_options import with_model_options
from aeroedge.cli.options import BACKENDS, ClassMap, Device, Engine, Replace, choice, groups_of
from aeroedge.cli.output import out, print_json, progress_bars
from aeroedge.compiler.defaults import DEFAULT_TUNING_STEPS
from aeroedge.core.errors import InputError
from aeroedge.core.layer_report import read_layer_report
from aeroedge.core.manifest import CHECK_FRAMES, EngineFolder
from aeroedge.core.prepared import DEFAULT_MAX_FRAMES, DEFAULT_WORKSPACE_MB
from aeroedge.models.catalog import CATALOG

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="starter, starter-thermal, a checkpoint, a name from `models`, an ONNX file, module:factory, "
        "or an engine folder.",
    ),
]
Weights = Annotated[Path | None, typer.Option(help="For a PyTorch module: safetensors, or a saved state dict.")]
MaxFrames = Annotated[int, typer.Option(help="Calibrate on at most this many frames, spread evenly.")]
Method = Annotated[str, typer.Option(help="INT8 ranges by entropy, percentile or mse; auto measures all three.")]
Footage = Annotated[Path, typer.Option(help="A folder of images, or a video.")]
OutputFile = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]


def _say_if_untrained(model: str) -> None:
    if model in CATALOG:
        out.print(f"{model} is untrained: it shows the speed, and detects nothing. Use starter, or train it first.")


@with_model_options
def export(model: Model, output: OutputFile, options: Any, weights: Weights = None, replace: Replace = False) -> None:
    """Write a model as plain YOLO-style ONNX. A PyTorch module is checked against its export."""
    with progress_bars() as progress:
        contract = aeroedge.export(model, output, weights=weights, options=options, replace=replace, progress=progress)
    from aeroedge.compiler.export import output_shape  # the command line starts without the compiler

    out.print(f"Wrote {output}: {list(contract.input.shape)} in, {list(output_shape(contract.head))} out.")
    _say_if_untrained(model)


@with_model_options
def calibrate(
    model: Model,
    data: Footage,
    output: OutputFile,
    options: Any,
    method: Method = "auto",
    weights: Weights = None,
    max_frames: MaxFrames = DEFAULT_MAX_FRAMES,
    replace: Replace = False,
) -> None:
    """Measure INT8 ranges and save them as a table: JSON, or TensorRT's format if the name ends in .cache."""
    with progress_bars() as progress:
        table = aeroedge.calibrate(
            model,
            data,
            output,
            method=choice(method),
            weights=weights,
            options=options,
            max_frames=max_frames,
            replace=replace,
            progress=progress,
        )
    errors = ", ".join(f"{name} {error}" for name, error in table.errors.items())
    out.print(f"Output error with every layer in INT8: {errors}.")
    out.print(f"Wrote {output}: {table.method} ranges for {len(table.ranges)} tensors, from {table.frames} frames.")


@with_model_options
def fine_tune(
    model: Model,
    data: Footage,
    output: OutputFile,
    options: Any,
    steps: Annotated[int, typer.Option(help="Training steps, of one frame each.")] = DEFAULT_TUNING_STEPS,
    method: Method = "auto",
    device: Device = "auto",
    weights: Weights = None,
    max_frames: MaxFrames = DEFAULT_MAX_FRAMES,
    replace: Replace = False,
) -> None:
    """Calibrate, then tune the INT8 weights to follow the float model. Build with --calibration on the table."""
    with progress_bars() as progress:
        table = aeroedge.fine_tune(
            model,
            data,
            output,
            steps=steps,
            method=choice(method),
            device=choice(device),
            weights=weights,
            options=options,
            max_frames=max_frames,
            replace=replace,
            progress=progress,
        )
    before, after = table.tuning_errors or (None, None)
    out.print(f"Output error on held-out frames: {before} before tuning, and {after} after.")
    if table.tuned:
        out.print(f"Wrote {output}.")
    else:
        out.print(f"Wrote {output}, without the tuned weights, which were no better.")


def _long_sides(sizes: str | None) -> list[int] | None:
    try:
        return None if sizes is None else [int(side) for side in sizes.split(",")]
    except ValueError as error:
        raise InputError(f"--sizes is {sizes!r}. Give the inputs' long sides, as in --sizes 640,960,1280.") from error


@with_model_options
def build_engine(
    model: Model,
    options: Any,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The engine folder. Default: engines/NAME.")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(help="The target: orin-nano, orin-nx, agx-orin, rtx, or a TOML file. Other options override it."),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Frames for INT8: a folder of images, a video, or a table from calibrate.")
    ] = None,
    val: Annotated[Path | None, typer.Option(help="A labelled dataset, on which the engine must keep its AP.")] = None,
    class_map: ClassMap = None,
    precision: Annotated[
        str | None,
        typer.Option(
            help="fp32, fp16, bf16 or int8. By default, INT8 or bf16 only if it is faster and passes on --val."
        ),
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="Keep the largest prepared input that holds this rate here.")
    ] = None,
    sizes: Annotated[str | None, typer.Option(metavar="640,960", help="Long sides to prepare, for --fps.")] = None,
    tile: Annotated[
        bool | None, typer.Option(help="Calibrate and check accuracy on tiles, and let detect use tiles. Default: off.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help=f"{BACKENDS}. Default: tensorrt where there is a GPU.")] = None,
    head: Annotated[
        str | None, typer.Option(help="dense, or sparse to skip empty cells. Default: the faster, if frames are given.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(help="Images in one run, as for the tiles of a frame. Default: 1.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="INT8 ranges by entropy, percentile or mse. Default: the best of the three.")
    ] = None,
    max_frames: Annotated[
        int | None, typer.Option(help=f"Calibrate on at most this many frames. Default: {DEFAULT_MAX_FRAMES}.")
    ] = None,
    check_frames: Annotated[
        bool | None,
        typer.Option(help="Keep 16 of your frames in the folder, so that later rebuilds can be checked. Default: off."),
    ] = None,
    weights: Weights = None,
    workspace_mb: Annotated[
        int | None, typer.Option(help=f"The most scratch memory for TensorRT. Default: {DEFAULT_WORKSPACE_MB}.")
    ] = None,
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file for TensorRT's layer timings. Default: under ~/.cache/aeroedge.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Build over a folder that holds another model.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the whole log, TensorRT's included.")] = False,
) -> None:
    """Turn a model into an engine folder for this machine. Given an engine folder, build it again here."""
    if verbose:
        logging.getLogger("aeroedge").setLevel(logging.DEBUG)
    with progress_bars() as progress:
        folder = aeroedge.build_engine(
            model,
            output,
            recipe=recipe,
            precision=choice(precision),
            backend=choice(backend),
            head=choice(head),
            batch=batch,
            fps=fps,
            sizes=_long_sides(sizes),
            tile=tile,
            calibration=calibration,
            method=choice(method),
            val=val,
            class_map=groups_of(class_map),
            check_frames=check_frames,
            weights=weights,
            options=options,
            max_frames=max_frames,
            workspace_mb=workspace_mb,
            timing_cache=timing_cache,
            replace=replace,
            progress=progress,
        )
    print_manifest(folder.manifest)
    out.print(f"Built {folder.path} in {folder.manifest.build_s:.1f} s.")
    _say_if_untrained(model)
    _say_what_comes_next(folder)


def _say_what_comes_next(folder: EngineFolder) -> None:
    manifest = folder.manifest
    request = manifest.request
    assert request
    if CHECK_FRAMES in manifest.sha256:
        out.print(f"{CHECK_FRAMES} holds some of your frames. To share the folder without them: --no-check-frames")
    is_for_tensorrt = request.backend == "tensorrt"
    if manifest.cpu_fallback:
        if is_for_tensorrt:
            out.print(
                "TensorRT cannot build here, so its graphs are only prepared. Until then the folder runs on the CPU."
            )
        else:
            out.print(f"No NVIDIA GPU was found, so this engine is for {manifest.backend} on the CPU.")
        out.print(f"For TensorRT, copy the folder to a machine with a GPU and run: aeroedge build-engine {folder.path}")
    if request.fps and not manifest.sizes:
        out.print(f"The size that holds {request.fps:g} FPS is chosen when the folder is rebuilt on a GPU.")
    only_simulates_precision = manifest.backend in ("onnxruntime", "torch") and manifest.precision != "fp32"
    if only_simulates_precision and not is_for_tensorrt:
        out.print(f"Here {manifest.precision} only shows what that precision detects. For speed: --precision auto")


def inspect(
    engine: Engine, as_json: Annotated[bool, typer.Option("--json", help="Print the whole manifest.")] = False
) -> None:
    """Show what an engine folder holds, and check its files against their hashes."""
    manifest = aeroedge.inspect_engine(engine)
    if as_json:
        print_json(manifest)
        return
    print_manifest(manifest)
    print_borders(manifest)
    if report := read_layer_report(EngineFolder(Path(engine), manifest)):
        print_layers(report)
    for warning in manifest.warnings:
        out.print(f"The build warned: {warning}")
