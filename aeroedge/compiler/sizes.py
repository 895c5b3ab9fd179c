"""Input sizes: those to prepare, and the largest that holds a frame rate."""

import math
from collections.abc import Callable, Sequence

import msgspec

from aeroedge.compiler.build_data import BuildData
from aeroedge.compiler.compile import BestEngine
from aeroedge.compiler.full_size import SizeHW, at_full_size, overlap_for
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source, frame_sizes
from aeroedge.compiler.request import names_a_size
from aeroedge.compiler.store import PreparedStore
from aeroedge.core.contract import Contract
from aeroedge.core.errors import AeroEdgeError, InputError, ModelError, first_line
from aeroedge.core.manifest import SizeResult
from aeroedge.core.notices import warn
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Request
from aeroedge.runtime.tiles import Tiling

MAX_SIZES = 8
_DEFAULT_SCALES = (0.625, 1.5, 2.0)  # of the model's long side: for 640, they give 384, 960 and 1280
_SIZE_STEP_PX = 32
_MAX_SHARE_OF_PERIOD = 0.9  # the rest of a frame's time is left to the camera, the tracker and a warm board


def wants_full_size(options: ModelOptions, request: Request) -> bool:
    """A folder that was built at full size stays so for another camera."""
    if names_a_size(options):
        if options.full_size:
            raise InputError("full_size leaves nothing to size_hw or long_side. Give one of the three.")
        return False
    was_full_size = request.overlap_px is not None
    return options.full_size or (was_full_size and options.frame_hw is not None)


def full_size_source(
    source: Source, request: Request, frame_hw: SizeHW | None, data: BuildData
) -> tuple[Source, Request]:
    """The model at the size that shows the camera's frames unshrunk; and the request, with the tiling for that."""
    if not frame_hw:
        frame_hw = max(frame_sizes(data.frame_sources), key=math.prod, default=request.frame_hw)
    if not frame_hw:
        raise InputError(
            f"{option('full_size', True)} needs the camera's size. "
            f"Add {option('frame_hw', (2160, 3840))}, or its frames with {option('calibration')}."
        )
    overlap_px = overlap_for(data.val)
    source = at_full_size(source.for_full_size(), frame_hw, overlap_px)
    tiles = Tiling(source.size_hw, overlap_px).regions(frame_hw)
    return source, msgspec.structs.replace(request, frame_hw=frame_hw, tile=len(tiles) > 1, overlap_px=overlap_px)


def shaped_source(
    source: Source, request: Request, options: ModelOptions, data: BuildData, is_rebuild: bool
) -> tuple[Source, Request]:
    """The model at the size that suits the user's frames or table; and the request, with the size of those frames."""
    frame_hw = options.frame_hw or source.common_frame_hw(data.frame_sources)
    if frame_hw:
        request = msgspec.structs.replace(request, frame_hw=frame_hw)
    if data.table_size_hw and not options.asks_for_size:
        return source.at_size(data.table_size_hw), request
    keeps_its_shape = is_rebuild or request.tile or bool(options.size_hw or options.frame_hw)
    if keeps_its_shape:
        return source, request
    return source.shaped_like(frame_hw), request


def sizes_to_prepare(
    source: Source,
    request: Request,
    options: ModelOptions,
    long_sides: Sequence[int],
    data: BuildData,
    store: PreparedStore,
) -> tuple[SizeHW, ...]:
    """The first is the one to build, unless a frame rate chooses. `request.sizes_hw` has the last build's."""
    if len(long_sides) > MAX_SIZES:
        raise InputError(
            f"{option('sizes')} lists {len(long_sides)} sizes, and at most {MAX_SIZES} are prepared. Give fewer."
        )
    earlier_extra_sizes = request.sizes_hw[1:]
    sizes = [source.size_hw]
    if long_sides:
        listed = [_size_for(long_side, source, request) for long_side in long_sides]
        sizes = sizes + listed if names_a_size(options) else listed
    elif request.fps and data.frame_sources and not earlier_extra_sizes:
        sizes += _default_sizes(source, request)
    elif request.fps:
        sizes += [stored.input.size_hw for stored in store.preparations if _same_but_for_size(stored, source.contract)]
        sizes += request.sizes_hw
    elif not options.asks_for_size:
        sizes += earlier_extra_sizes
    return tuple(dict.fromkeys(sizes))  # each once, in order


def _size_for(long_side: int, source: Source, request: Request) -> SizeHW:
    options = ModelOptions(long_side=long_side, frame_hw=request.frame_hw)
    checked_options = options.over(ModelOptions())
    return source.size_for(checked_options, source.size_hw)


def _default_sizes(source: Source, request: Request) -> list[SizeHW]:
    """None is larger than the camera's frame, and none is one that the model cannot take."""
    max_side_px = max(request.frame_hw) if request.frame_hw else math.inf
    sizes = []
    for scale in _DEFAULT_SCALES:
        wanted_px = min(scale * max(source.size_hw), max_side_px)
        steps = max(1, int(wanted_px // _SIZE_STEP_PX))
        long_side = steps * _SIZE_STEP_PX
        try:
            resized = source.at_size(_size_for(long_side, source, request))
        except (ModelError, InputError) as error:
            warn(f"A long side of {long_side} is left out. {first_line(error)}")
        else:
            sizes.append(resized.size_hw)
    return sizes


def _same_but_for_size(first: Contract, second: Contract) -> bool:
    resized_input = msgspec.structs.replace(first.input, size_hw=second.input.size_hw)
    return resized_input == second.input and first.head.class_names == second.head.class_names


def largest_at_frame_rate(
    fps: float, sizes_hw: Sequence[SizeHW], build: Callable[[SizeHW], BestEngine]
) -> tuple[BestEngine, dict[SizeHW, BestEngine]]:
    """The largest engine that holds `fps`, or else the smallest; and every engine that was built, by size.

    Sizes are built from the smallest up, until one is too slow: a larger one would be too.
    """
    limit_ms = _MAX_SHARE_OF_PERIOD * 1000 / fps
    built: dict[SizeHW, BestEngine] = {}
    chosen = None
    errors = []
    for size_hw in sorted(sizes_hw, key=math.prod):
        try:
            engine = build(size_hw)
        except AeroEdgeError as error:
            errors.append(error)
            height, width = size_hw
            warn(f"There is no engine at {width}x{height}. {first_line(error)}")
            continue
        built[size_hw] = engine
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
            f"{chosen.latency_ms:.1f} ms. It was built all the same. To hold that rate, prepare smaller sizes."
        )
    return chosen, built


def size_result(size_hw: SizeHW, engine: BestEngine | None, float_map50_95: float | None) -> SizeResult:
    if not engine:
        return SizeResult(size_hw, candidate="not built", latency_ms=None, map50_95=float_map50_95)
    map_share = _map_share(engine)
    map50_95 = None
    if map_share is not None and float_map50_95 is not None:
        map50_95 = round(map_share * float_map50_95, 4)
    return SizeResult(size_hw, candidate=str(engine.candidate), latency_ms=engine.latency_ms, map50_95=map50_95)


def _map_share(engine: BestEngine) -> float | None:
    """Its mAP50-95 as a share of the float model's, if that is known."""
    if engine.candidate.kind.precision == "fp32":
        return 1.0
    gate = engine.folder.manifest.gate
    return gate.map_share if gate else None
