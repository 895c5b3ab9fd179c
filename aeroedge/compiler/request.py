"""What a build is asked for: the options given, over a recipe's, over those that the folder was last built with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import msgspec

from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.int8.calibration import check_method
from aeroedge.core.contract import MAX_BATCH
from aeroedge.core.errors import InputError
from aeroedge.core.manifest import CHECK_FRAMES, Manifest
from aeroedge.core.prepared import HeadChoice, Precision, Request
from aeroedge.runtime.backends.select import check_backend


def merged_request(
    rebuilt: Manifest | None, from_recipe: Mapping[str, Any], given: Mapping[str, Any], options: ModelOptions
) -> tuple[Request, Sequence[int]]:
    """And the long sides to prepare."""
    earlier, changes = stored_request(rebuilt) if rebuilt else Request(), dict(from_recipe)
    if options.size_hw or options.long_side:  # a size that is named now goes before what chose one earlier
        changes["fps"] = None
        if earlier.overlap_px is not None:
            changes |= {"overlap_px": None, "tile": False}
    stays_full_size = changes.get("overlap_px", earlier.overlap_px) is not None
    if options.full_size or stays_full_size or given.get("tile", changes.get("tile", earlier.tile)):
        if "fps" in given or "sizes" in given:
            raise InputError(
                "--fps and --sizes choose how far to shrink a frame, and --size full and --tile do not shrink it. "
                "Leave them out; on video, aeroedge detect --focus auto holds the camera's rate."
            )
        changes |= {"fps": None, "sizes": ()}
    if options.full_size and "tile" in given:
        raise InputError("--size full decides by itself whether it needs tiles. Leave --tile out.")
    changes |= given
    long_sides = changes.pop("sizes", ())
    request = msgspec.structs.replace(earlier, **changes)
    _check(request)
    return request, long_sides


def stored_request(manifest: Manifest) -> Request:
    """Before version 4 a folder kept none, so it is read from what was built."""
    if manifest.request:
        return manifest.request
    int8_was_named = manifest.precision == "int8" and all("INT8" in one.candidate for one in manifest.attempts)
    request = Request(
        backend="tensorrt" if manifest.plan else "auto",
        precision="int8" if int8_was_named else "auto",
        batch=manifest.contract.batch,
        check_frames=CHECK_FRAMES in manifest.sha256,
    )
    return msgspec.structs.replace(request, workspace_mb=manifest.plan.workspace_mb) if manifest.plan else request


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
        raise InputError("A batched engine has a dense head. Use --head dense, or --batch 1.")
    if request.workspace_mb < 1:
        raise InputError(f"The workspace is {request.workspace_mb} MB. It must be 1 or more.")
    if request.max_frames < 1:
        raise InputError(f"The number of calibration frames is {request.max_frames}. It must be 1 or more.")
    if request.fps is not None and not 0 < request.fps < math.inf:
        raise InputError(f"--fps is {request.fps:g}. Give the rate to hold, above 0, as in --fps 30.")
