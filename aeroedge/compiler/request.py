"""What a build is asked for: the options given, over a recipe's, over those that the folder was last built with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import msgspec

from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.int8.calibration import check_method
from aeroedge.compiler.int8.frames import check_max_frames
from aeroedge.core.contract import MAX_BATCH
from aeroedge.core.errors import InputError
from aeroedge.core.manifest import CHECK_FRAMES, Manifest
from aeroedge.core.option_names import option
from aeroedge.core.prepared import DEFAULT_WORKSPACE_MB, HeadChoice, Precision, Request
from aeroedge.runtime.backends.select import check_backend


def merged_request(
    rebuilt: Manifest | None, from_recipe: Mapping[str, Any], given: Mapping[str, Any], options: ModelOptions
) -> tuple[Request, Sequence[int]]:
    """The request, and the long sides to prepare. Both mappings hold keywords of `build_engine`."""
    earlier = _stored_request(rebuilt) if rebuilt else Request()
    changes = dict(from_recipe)
    was_full_size = earlier.overlap_px is not None
    if names_a_size(options):  # that overrides whatever chose the size earlier: a frame rate, or full size
        changes["fps"] = None
        if was_full_size:
            changes["overlap_px"] = None
            changes["tile"] = False

    is_full_size = options.full_size or (was_full_size and not names_a_size(options))
    is_tiled = (changes | dict(given)).get("tile", earlier.tile)
    if is_full_size or is_tiled:
        _check_nothing_shrinks_the_frame(given)
        changes["fps"] = None
        changes["sizes"] = ()
    if options.full_size and "tile" in given:
        raise InputError(
            f"{option('full_size', True)} decides by itself whether it needs tiles. Leave {option('tile')} out."
        )

    changes |= given
    long_sides = changes.pop("sizes", ())
    request = msgspec.structs.replace(earlier, **changes)
    _check(request)
    return request, long_sides


def names_a_size(options: ModelOptions) -> bool:
    """A frame's size does not count: it only gives the input's proportions."""
    return bool(options.size_hw or options.long_side)


def _check_nothing_shrinks_the_frame(given: Mapping[str, Any]) -> None:
    if "fps" in given or "sizes" in given:
        raise InputError(
            f"{option('fps')} and {option('sizes')} choose how far to shrink a frame, and {option('full_size', True)} "
            f"and {option('tile', True)} do not shrink it. Leave out the first two. On video, "
            "aeroedge detect --focus auto holds the camera's rate."
        )


def _stored_request(manifest: Manifest) -> Request:
    """A manifest of version 3 or older has no request, which is then inferred from what was built."""
    if manifest.request:
        return manifest.request
    tried_only_int8 = all("INT8" in attempt.candidate for attempt in manifest.attempts)
    int8_was_named = manifest.precision == "int8" and tried_only_int8
    return Request(
        backend="tensorrt" if manifest.plan else "auto",
        precision="int8" if int8_was_named else "auto",
        batch=manifest.contract.batch,
        check_frames=CHECK_FRAMES in manifest.sha256,
        workspace_mb=manifest.plan.workspace_mb if manifest.plan else DEFAULT_WORKSPACE_MB,
    )


def _check(request: Request) -> None:
    if request.backend != "auto":
        check_backend(request.backend)
    if request.precision not in ("auto", *get_args(Precision)):
        raise InputError(f"Unknown precision {request.precision!r}. Use auto, {', '.join(get_args(Precision))}.")
    if request.head not in get_args(HeadChoice):
        raise InputError(f"Unknown head {request.head!r}. Use {', '.join(get_args(HeadChoice))}.")
    check_method(request.method)
    if not 1 <= request.batch <= MAX_BATCH:
        raise InputError(f"The batch is {request.batch}. It must be from 1 to {MAX_BATCH}.")
    if request.batch > 1 and request.head == "sparse":
        raise InputError(f"A batched engine has a dense head. Use {option('head', 'dense')}, or {option('batch', 1)}.")
    if request.workspace_mb < 1:
        raise InputError(f"The workspace is {request.workspace_mb} MB. It must be 1 or more.")
    check_max_frames(request.max_frames)
    if request.fps is not None and not 0 < request.fps < math.inf:  # written so that it catches NaN
        raise InputError(
            f"{option('fps')} is {request.fps:g}. Give the rate to hold, above 0, as in {option('fps', 30)}."
        )
