"""`--size full`: the input that shows a frame at its own resolution, in the fewest passes."""

import itertools
from math import ceil, prod

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.layers import attention_products
from aeroedge.core.contract import MAX_INPUT_SIDE
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.frame import MAX_SIDE
from aeroedge.core.letterbox import fitting_size_hw
from aeroedge.data.dataset import Dataset

SizeHW = tuple[int, int]
MOST_PIXELS = 2_300_000  # of an input: a quarter of 4K with its overlap. Building it takes about 2.5 GB.
_MOST_ATTENTION_SHARE = 0.25  # of the multiply-adds. It grows with the area, so past this more tiles are cheaper.
_MOST_TILES_ALONG = 64
_USUAL_OVERLAP_PX, _OVERLAP_LIMITS_PX, _OBJECTS_WITHIN_OVERLAP = 64, (32, 256), 90  # the last is a percentile


def overlap_for(labelled: Dataset | None) -> int:
    """Wide enough that some tile shows nine objects in ten whole. The others are put together from their pieces."""
    xyxy = np.concatenate([sample.xyxy for sample in labelled.samples]) if labelled else np.zeros((0, 4))
    if not len(xyxy):
        return _USUAL_OVERLAP_PX
    long_sides = (xyxy[:, 2:] - xyxy[:, :2]).max(axis=1)
    return int(np.clip(np.percentile(long_sides, _OBJECTS_WITHIN_OVERLAP), *_OVERLAP_LIMITS_PX))


def at_full_size(source: Source, frame_hw: SizeHW, overlap_px: int) -> Source:
    """The model at the size of the largest tile that memory and its attention allow, which may be the whole frame."""
    if min(frame_hw) < 1 or max(frame_hw) > MAX_SIDE:
        raise InputError(f"The frame is {frame_hw[1]}x{frame_hw[0]}. Each side must be from 1 to {MAX_SIDE} pixels.")
    own_pixels, refusals = prod(source.imported.size_hw), []
    too_many_pixels = max(MOST_PIXELS, own_pixels) + 1
    for tile_hw in _tile_sizes(frame_hw, overlap_px):
        if prod(tile_hw) >= too_many_pixels:
            continue
        try:
            resized = source.at_size(tile_hw)
        except ModelError as error:  # area attention, for one, takes only some sizes
            refusals.append(error)
            if len(refusals) == _MOST_TILES_ALONG:
                break
            continue
        if prod(tile_hw) <= own_pixels or _attention_share(resized) <= _MOST_ATTENTION_SHARE:
            return resized
        too_many_pixels = prod(tile_hw)
    remedy = "To search at full resolution in tiles of its own size, use --tile in place of --size full."
    raise ModelError(f"{refusals[0]}\n{remedy}" if refusals else f"No input size suits this frame. {remedy}")


def _tile_sizes(frame_hw: SizeHW, overlap_px: int) -> list[SizeHW]:
    """Those of grids that just cover the frame. The fewest tiles come first; of as many, the fewest pixels."""
    grids = []
    for counts in itertools.product(range(1, _MOST_TILES_ALONG + 1), repeat=2):
        height, width = (
            ceil((side + (count - 1) * overlap_px) / count) for side, count in zip(frame_hw, counts, strict=True)
        )
        tile_hw = fitting_size_hw((height, width))
        if max(tile_hw) <= MAX_INPUT_SIDE:
            grids.append((prod(counts), prod(tile_hw), tile_hw))
    return list(dict.fromkeys(tile_hw for _, _, tile_hw in sorted(grids)))


def _attention_share(source: Source) -> float:
    graph = graphs.to_graph(source.model)
    total = sum(map(graphs.multiply_adds, graph.nodes))
    return sum(map(graphs.multiply_adds, attention_products(graph))) / max(total, 1)
