"""Making an engine folder: graphs are prepared, which any machine can do, and then compiled for this one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from aeroedge.compiler.build_data import BuildData
from aeroedge.compiler.build_log import BuildLog, logged
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source, load_source, name_of
from aeroedge.compiler.output_folder import check_output, holds_other_weights, open_earlier, owned_files
from aeroedge.compiler.recipe import read_recipe
from aeroedge.compiler.request import merged_request
from aeroedge.compiler.sizes import full_size_source, shaped_source, sizes_to_prepare, wants_full_size
from aeroedge.compiler.steps import BuildSteps
from aeroedge.compiler.store import PreparedStore
from aeroedge.compiler.targets.choose import choose_targets
from aeroedge.compiler.writer import write_manifest
from aeroedge.core.errors import InputError
from aeroedge.core.files import recover_folder, whole_folder
from aeroedge.core.manifest import LOG, EngineFolder, Manifest
from aeroedge.core.notices import warn
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Backend, HeadChoice, Precision, Request
from aeroedge.core.progress import Progress, silent
from aeroedge.data.folder import read_dataset
from aeroedge.evaluation.classes import Groups, map_classes


def build_engine(
    model: str | Path,
    output: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    precision: Precision | Literal["auto"] | None = None,
    backend: Backend | Literal["auto"] | None = None,
    head: HeadChoice | None = None,
    batch: int | None = None,
    fps: float | None = None,
    sizes: Sequence[int] | None = None,
    tile: bool | None = None,
    calibration: str | Path | None = None,
    method: str | None = None,
    val: str | Path | None = None,
    class_map: Groups | None = None,
    check_frames: bool | None = None,
    weights: str | Path | None = None,
    options: ModelOptions | None = None,
    max_frames: int | None = None,
    workspace_mb: int | None = None,
    timing_cache: str | Path | None = None,
    replace: bool = False,
    progress: Progress = silent,
) -> EngineFolder:
    """Build `model` (starter, a checkpoint, an ONNX file, module:factory or an engine folder) for this machine.

    `output` defaults to engines/NAME; an engine folder is rebuilt in place. `calibration` is an image folder, a video
    or a table, and `val` a labelled dataset. An option left at None comes from `recipe`, or else from the request that
    the folder was last built with, or else is `Request`'s. If anything fails, a folder at `output` is left as it was.
    """
    recover_folder(Path(model))
    rebuilt = EngineFolder.open(model) if Path(model).is_dir() else None
    name = rebuilt.manifest.name if rebuilt else name_of(model)
    if not output:
        output = model if rebuilt else Path("engines") / name
    output = Path(output)
    recover_folder(output)
    check_output(output, model)
    if class_map and not val:
        raise InputError(f"{option('class_map')} names the classes to score, so it needs {option('val')}.")

    options = options or ModelOptions()
    given = _without_none(
        backend=backend,
        precision=precision,
        head=head,
        batch=batch,
        method=method,
        max_frames=max_frames,
        workspace_mb=workspace_mb,
        check_frames=check_frames,
        fps=fps,
        sizes=sizes,
        tile=tile,
    )
    from_recipe = read_recipe(recipe) if recipe else {}
    request, long_sides = merged_request(rebuilt.manifest if rebuilt else None, from_recipe, given, options)
    is_full_size = wants_full_size(options, request)

    with logged() as log:
        timing_cache = Path(timing_cache) if timing_cache else None
        targets = choose_targets(request, has_recipe=bool(recipe), timing_cache=timing_cache, progress=progress)
        dataset = read_dataset(val) if val else None
        # At full size the model is loaded at its own size, since the data has a say in the size of its tiles.
        load_options = msgspec.structs.replace(options, full_size=False, frame_hw=None) if is_full_size else options
        source = load_source(model, weights, load_options, progress)
        class_names = source.contract.head.class_names
        classes = map_classes(class_names, dataset.class_names, class_map, needed=()) if dataset else None
        data = BuildData(Path(calibration) if calibration else None, dataset, classes, rebuilt)

        if is_full_size:
            source, request = full_size_source(source, request, options.frame_hw, data)
        else:
            source, request = shaped_source(source, request, options, data, is_rebuild=rebuilt is not None)
        if rebuilt and not val:
            _warn_if_tiling_changed(rebuilt.manifest, request)

        with _draft_of(output, source, rebuilt, replace) as store:
            sizes_hw = sizes_to_prepare(source, request, options, long_sides, data, store)
            request = msgspec.structs.replace(request, sizes_hw=sizes_hw)
            steps = BuildSteps(source, request, targets, data, store, progress)
            steps.prepare(named_method=method or from_recipe.get("method"))
            manifest = _compile_and_install(steps, store, log, name=name, request=request)
    return EngineFolder(output, manifest)


def _without_none(**keywords: Any) -> dict[str, Any]:
    return {keyword: value for keyword, value in keywords.items() if value is not None}


def _warn_if_tiling_changed(earlier: Manifest, request: Request) -> None:
    if earlier.gate and request.tile != earlier.tiles_by_default:
        use = "in tiles" if request.tile else "on whole frames"
        warn(
            f"Its accuracy was not measured {use}, as it will now be used. "
            "Build it again with calibration frames and a labelled validation set."
        )


@contextmanager
def _draft_of(output: Path, source: Source, rebuilt: EngineFolder | None, replace: bool) -> Iterator[PreparedStore]:
    """The store of a draft folder, which starts with what earlier builds prepared and becomes `output` on success."""
    earlier = open_earlier(output)
    replaces_another_model = holds_other_weights(output, earlier, source)
    if replaces_another_model and not replace:
        raise InputError(
            f"{output} holds another model, which this build would destroy. "
            f"Give {option('output')} another folder, or pass {option('replace', True)}."
        )
    with whole_folder(output, owned_files(earlier)) as draft:
        store = PreparedStore(draft)
        if earlier and not replaces_another_model:
            store.carry_over(earlier, source.sha256, skip_damaged=True)
        if rebuilt:
            store.carry_over(rebuilt, source.sha256, skip_damaged=False)
        yield store


def _compile_and_install(
    steps: BuildSteps, store: PreparedStore, log: BuildLog, name: str, request: Request
) -> Manifest:
    """Compile the candidates, make the draft folder the best one's, and write its manifest."""
    engine, size_results = steps.compile(scratch=store.draft / "candidates")
    files = steps.install(engine, store.draft)
    folder = write_manifest(
        EngineFolder(store.draft, engine.folder.manifest),
        new_files={**files, LOG: log.contents},
        name=name,
        request=request,
        attempts=engine.attempts,
        sizes=size_results,
        preparations=tuple(store.preparations.values()),
        tables=tuple(store.tables),
        warnings=tuple(log.warnings),
        build_s=round(log.elapsed_s, 1),
    )
    return folder.manifest
