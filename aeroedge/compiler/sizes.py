"""Input sizes: those to prepare, and the largest that holds a frame rate."""

import math
from collections.abc import Callable, Sequence

import msgspec

from aeroedge.compiler.compile import BestEngine
from aeroedge.compiler.footage import Footage
from aeroedge.compiler.full_size import at_full_size, overlap_for
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source, frame_sizes
from aeroedge.compiler.store import Store
from aeroedge.core.contract import Contract
from aeroedge.core.errors import AeroEdgeError, InputError, ModelError, first_line
from aeroedge.core.manifest import SizeResult
from aeroedge.core.notices import warn
from aeroedge.core.prepared import Request
from aeroedge.runtime.tiles import Tiling

SizeHW = tuple[int, int]
MAX_SIZES = 8
_USUAL_SCALES = (0.625, 1.5, 2.0)  # of the model's long side: for 640, they give 384, 960 and 1280
_STEP_PX = 32
_MOST_OF_A_PERIOD = 0.9  # the rest is left to the camera, the tracker and a warm board


def wants_full_size(options: ModelOptions, request: Request) -> bool:
    """A folder that was built at full size stays so for another camera."""
    names_another_size = bool(options.size_hw or options.long_side)
    if options.full_size and names_another_size:
        raise InputError("full_size leaves nothing to size_hw or long_side. Give one of the three.")
    return options.full_size or (request.overlap_px is not None and bool(options.frame_hw) and not names_another_size)


def full_size_source(
    source: Source, request: Request, frame_hw: SizeHW | None, footage: Footage
) -> tuple[Source, Request]:
    frame_hw = frame_hw or max(frame_sizes(footage.pictures), key=math.prod, default=request.frame_hw)
    if not frame_hw:
        raise InputError(
            "--size full needs the camera's size. Add --frame 3840x2160, or its frames with --calibration."
        )
    overlap_px = overlap_for(footage.val)
    source = at_full_size(source.for_full_size(), frame_hw, overlap_px)
    tile = len(Tiling(source.size_hw, overlap_px).regions(frame_hw)) > 1
    return source, msgspec.structs.replace(request, frame_hw=frame_hw, tile=tile, overlap_px=overlap_px)


def shaped_source(
    source: Source, request: Request, options: ModelOptions, footage: Footage, is_rebuild: bool
) -> tuple[Source, Request]:
    """The model at the size that suits the user's frames or table; and the request, with the size of those frames."""
    frame_hw = options.frame_hw or source.common_frame_hw(footage.pictures)
    request = msgspec.structs.replace(request, frame_hw=frame_hw or request.frame_hw)
    if footage.table_size_hw and not options.asks_for_size:
        return source.at_size(footage.table_size_hw), request
    if is_rebuild or options.size_hw or options.frame_hw or request.tile:
        return source, request
    return source.shaped_like(frame_hw), request


def sizes_to_prepare(
    source: Source, request: Request, options: ModelOptions, long_sides: Sequence[int], footage: Footage, store: Store
) -> tuple[SizeHW, ...]:
    """The first is the one to build, unless a frame rate chooses."""
    if len(long_sides) > MAX_SIZES:
        raise InputError(f"--sizes lists {len(long_sides)} sizes, and at most {MAX_SIZES} are prepared. Give fewer.")
    names_a_size = bool(options.size_hw or options.long_side)
    if long_sides:
        sizes = [source.size_hw] * names_a_size + [_size_for(side, source, request) for side in long_sides]
    elif request.fps and footage.pictures and not request.sizes_hw[1:]:
        sizes = [source.size_hw, *_usual_sizes(source, request)]
    elif request.fps:
        sizes = [source.size_hw, *(one.input.size_hw for one in store.preparations if _is_alike(one, source.contract))]
        sizes += request.sizes_hw
    else:
        sizes = [source.size_hw, *(() if options.asks_for_size else request.sizes_hw[1:])]
    return tuple(dict.fromkeys(sizes))


def _size_for(long_side: int, source: Source, request: Request) -> SizeHW:
    options = ModelOptions(long_side=long_side, frame_hw=request.frame_hw).over(ModelOptions())
    return source.size_for(options, source.size_hw)


def _usual_sizes(source: Source, request: Request) -> list[SizeHW]:
    """None is larger than the camera's frame, and none is one that the model cannot take."""
    largest = max(request.frame_hw) if request.frame_hw else math.inf
    sizes = []
    for scale in _USUAL_SCALES:
        long_side = max(1, int(min(scale * max(source.size_hw), largest) // _STEP_PX)) * _STEP_PX
        try:
            sizes.append(source.at_size(_size_for(long_side, source, request)).size_hw)
        except (ModelError, InputError) as error:
            warn(f"A long side of {long_side} is left out. {first_line(error)}")
    return sizes


def _is_alike(one: Contract, other: Contract) -> bool:
    """In all but size."""
    resized = msgspec.structs.replace(one.input, size_hw=other.input.size_hw)
    return resized == other.input and one.head.class_names == other.head.class_names


def largest_that_holds(
    fps: float, sizes_hw: Sequence[SizeHW], build: Callable[[SizeHW], BestEngine]
) -> tuple[BestEngine, dict[SizeHW, BestEngine]]:
    """And every engine that was built on the way. Past the first size that misses, a larger one would miss too."""
    limit_ms = _MOST_OF_A_PERIOD * 1000 / fps
    built: dict[SizeHW, BestEngine] = {}
    chosen, errors = None, []
    for size_hw in sorted(sizes_hw, key=math.prod):
        try:
            engine = built[size_hw] = build(size_hw)
        except AeroEdgeError as error:
            errors.append(error)
            warn(f"There is no engine at {size_hw[1]}x{size_hw[0]}. {first_line(error)}")
            continue
        assert engine.latency_ms is not None
        if engine.latency_ms > limit_ms:
            break
        chosen = engine
    if not built:
        raise errors[0]
    if not chosen:
        chosen = next(iter(built.values()))
        warn(
            f"No prepared size holds {fps:g} FPS: that allows {limit_ms:.1f} ms a frame, and the smallest takes "
            f"{chosen.latency_ms:.1f} ms. It was built all the same. Prepare smaller inputs with --sizes."
        )
    return chosen, built


def size_result(size_hw: SizeHW, engine: BestEngine | None, float_map50_95: float | None) -> SizeResult:
    if not engine:
        return SizeResult(size_hw, "not built", None, float_map50_95)
    gate = engine.folder.manifest.gate
    share = 1.0 if engine.candidate.kind.precision == "fp32" else gate.map_share if gate else None
    map50_95 = None if share is None or float_map50_95 is None else round(share * float_map50_95, 4)
    return SizeResult(size_hw, str(engine.candidate), engine.latency_ms, map50_95)
