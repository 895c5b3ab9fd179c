"""Building at full size: the input that shows a frame at its own resolution, in the fewest passes."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.layers import attention_products, work_share
from aeroedge.core.contract import MAX_INPUT_SIDE
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.frame import MAX_SIDE
from aeroedge.core.letterbox import fitting_size_hw
from aeroedge.core.option_names import option
from aeroedge.data.dataset import Dataset

SizeHW = tuple[int, int]

MAX_INPUT_PIXELS = 2_300_000  # a quarter of 4K with its overlap. Building it takes about 2.5 GB.
_MAX_ATTENTION_SHARE = 0.25  # of the multiply-adds. It grows with the area, so past this more tiles are cheaper.
_MAX_TILES_PER_SIDE = 64
_MAX_REFUSED_SIZES = 64  # a model that refuses this many is taken to have a fixed size

_DEFAULT_OVERLAP_PX = 64
_MIN_OVERLAP_PX = 32
_MAX_OVERLAP_PX = 256
_OVERLAP_PERCENTILE = 90  # of the objects' long sides


class _Grid(NamedTuple):
    """Tiles that just cover a frame. The cheapest sorts first."""

    tile_count: int
    tile_pixels: int
    tile_hw: SizeHW


def overlap_for(labelled: Dataset | None) -> int:
    """In pixels: enough that some tile shows nine objects in ten whole. The others are merged from their pieces."""
    if not labelled:
        return _DEFAULT_OVERLAP_PX
    xyxy = np.concatenate([sample.xyxy for sample in labelled.samples])
    if not len(xyxy):
        return _DEFAULT_OVERLAP_PX
    long_sides_px = (xyxy[:, 2:] - xyxy[:, :2]).max(axis=1)
    overlap_px = np.percentile(long_sides_px, _OVERLAP_PERCENTILE)
    return int(np.clip(overlap_px, _MIN_OVERLAP_PX, _MAX_OVERLAP_PX))


def at_full_size(source: Source, frame_hw: SizeHW, overlap_px: int) -> Source:
    """The model at the size of the largest tile that memory and its attention allow, which may be the whole frame."""
    height, width = frame_hw
    if min(frame_hw) < 1 or max(frame_hw) > MAX_SIDE:
        raise InputError(f"The frame is {width}x{height}. Each side must be from 1 to {MAX_SIDE} pixels.")
    exported_pixels = math.prod(source.imported.size_hw)  # that many are always allowed
    max_pixels = max(MAX_INPUT_PIXELS, exported_pixels)
    refusals = []
    for tile_hw in _tile_sizes(frame_hw, overlap_px):
        tile_pixels = math.prod(tile_hw)
        if tile_pixels > max_pixels:
            continue
        try:
            resized = source.at_size(tile_hw)
        except ModelError as error:  # area attention, for one, takes only some sizes
            refusals.append(error)
            if len(refusals) == _MAX_REFUSED_SIZES:
                break
            continue
        if tile_pixels <= exported_pixels or _attention_share(resized) <= _MAX_ATTENTION_SHARE:
            return resized
        max_pixels = tile_pixels - 1  # a tile at least this large would have as much attention

    problem = str(refusals[0]) if refusals else "No input size suits this frame."
    raise ModelError(
        f"{problem}\nTo search at full resolution in tiles of its own size, "
        f"use {option('tile', True)} in place of {option('full_size', True)}."
    )


def _tile_sizes(frame_hw: SizeHW, overlap_px: int) -> list[SizeHW]:
    """Those of the grids that just cover the frame, each once. The fewest tiles come first, then the fewest pixels."""
    height, width = frame_hw
    grids = []
    for rows, columns in itertools.product(range(1, _MAX_TILES_PER_SIDE + 1), repeat=2):
        needed_hw = (_tile_side_px(height, rows, overlap_px), _tile_side_px(width, columns, overlap_px))
        tile_hw = fitting_size_hw(needed_hw)
        if max(tile_hw) <= MAX_INPUT_SIDE:
            grids.append(_Grid(rows * columns, math.prod(tile_hw), tile_hw))
    return list(dict.fromkeys(grid.tile_hw for grid in sorted(grids)))


def _tile_side_px(frame_side_px: int, tile_count: int, overlap_px: int) -> int:
    summed_sides_px = frame_side_px + (tile_count - 1) * overlap_px
    return math.ceil(summed_sides_px / tile_count)


def _attention_share(source: Source) -> float:
    graph = graphs.to_graph(source.model)
    return work_share(graph, attention_products(graph))
