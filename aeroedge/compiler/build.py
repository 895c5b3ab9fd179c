"""Making an engine folder: graphs are prepared, which any machine can do, and then compiled for this one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from aeroedge.compiler.build_log import logged
from aeroedge.compiler.footage import Footage
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import load_source, name_of
from aeroedge.compiler.output_folder import check_output, holds_other_weights, open_earlier, owned_files
from aeroedge.compiler.recipe import read_recipe
from aeroedge.compiler.request import merged_request
from aeroedge.compiler.sizes import full_size_source, shaped_source, sizes_to_prepare, wants_full_size
from aeroedge.compiler.steps import Steps
from aeroedge.compiler.store import Store
from aeroedge.compiler.targets.choose import choose_targets
from aeroedge.compiler.writer import sealed
from aeroedge.core.errors import InputError
from aeroedge.core.files import recover_folder, whole_folder
from aeroedge.core.manifest import LOG, EngineFolder
from aeroedge.core.notices import warn
from aeroedge.core.prepared import Backend, HeadChoice, Precision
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
    output = Path(output or (model if rebuilt else Path("engines") / name))
    recover_folder(output)
    check_output(output, model)
    if class_map and not val:
        raise InputError("--map names the classes to score, so it needs --val.")
    options = options or ModelOptions()
    keywords = {
        "backend": backend,
        "precision": precision,
        "head": head,
        "batch": batch,
        "method": method,
        "max_frames": max_frames,
        "workspace_mb": workspace_mb,
        "check_frames": check_frames,
        "fps": fps,
        "sizes": sizes,
        "tile": tile,
    }
    given = {keyword: value for keyword, value in keywords.items() if value is not None}
    from_recipe = read_recipe(recipe) if recipe else {}
    request, long_sides = merged_request(rebuilt.manifest if rebuilt else None, from_recipe, given, options)
    is_full_size = wants_full_size(options, request)

    with logged() as log:
        targets = choose_targets(request, bool(recipe), Path(timing_cache) if timing_cache else None, progress)
        labelled = read_dataset(val) if val else None
        as_exported = msgspec.structs.replace(options, full_size=False, frame_hw=None)
        source = load_source(model, weights, as_exported if is_full_size else options, progress)
        class_names = source.contract.head.class_names
        classes = map_classes(class_names, labelled.class_names, class_map, needed=()) if labelled else None
        footage = Footage(Path(calibration) if calibration else None, labelled, classes, rebuilt)
        if is_full_size:
            source, request = full_size_source(source, request, options.frame_hw, footage)
        else:
            source, request = shaped_source(source, request, options, footage, bool(rebuilt))
        if rebuilt and rebuilt.manifest.gate and request.tile != rebuilt.manifest.tiles_by_default and not val:
            use = "in tiles" if request.tile else "on whole frames"
            warn(f"Its accuracy was not measured {use}, as it will now be used. Give --calibration and --val again.")
        earlier = open_earlier(output)
        replaces = holds_other_weights(output, earlier, source)
        if replaces and not replace:
            raise InputError(
                f"{output} holds another model, which this build would destroy. "
                "Give -o another folder, or pass --replace."
            )

        with whole_folder(output, owned_files(earlier)) as draft:
            store = Store(draft)
            if earlier and not replaces:
                store.carry_over(earlier, source.sha256, skips_damage=True)
            if rebuilt:
                store.carry_over(rebuilt, source.sha256, skips_damage=False)
            sizes_hw = sizes_to_prepare(source, request, options, long_sides, footage, store)
            request = msgspec.structs.replace(request, sizes_hw=sizes_hw)

            steps = Steps(source, request, targets, footage, store, progress)
            steps.prepare(named_method=method or from_recipe.get("method"))
            engine, size_results = steps.compile(draft / "candidates")
            files = steps.move_in(engine, draft)
            folder = sealed(
                EngineFolder(draft, engine.folder.manifest),
                {**files, LOG: log.contents},
                name=name,
                request=request,
                attempts=engine.attempts,
                sizes=size_results,
                preparations=tuple(store.preparations.values()),
                tables=tuple(store.tables),
                warnings=tuple(log.warnings),
                build_s=round(log.elapsed_s, 1),
            )
    return EngineFolder(output, folder.manifest)
