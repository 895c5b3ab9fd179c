"""Searching a large frame in overlapping tiles, and merging what they find. A tile is a view, and is never copied."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from math import ceil

import numpy as np

from aeroedge.core.boxes import areas, paired_ious, pairs_along_x, survivors
from aeroedge.core.contract import Contract
from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.runtime.backends.base import Pipeline
from aeroedge.runtime.decode import DecodeOptions

MIN_OVERLAP = 0.2  # of a tile's side
_EDGE_PX = 3  # a box that ends this near a seam is taken for a piece of its object
_SAME_IOU = 0.5
_PIECE_SHARE = 0.8  # of a cut box, within a whole one
_BOXES_PER_DETECTION = 4  # going into the merge, which bounds its time


def detect_in_tiles(pipeline: Pipeline, contract: Contract, options: DecodeOptions, frame: Frame) -> Detections:
    parts: list[Detections] = []
    pending: deque[Callable[[], list[Detections]]] = deque()
    with pipeline.resident(frame) as whole:
        regions = tile_regions(whole.size_hw, contract.input.size_hw)
        tiles = [whole.cropped(*region) for region in regions.tolist()]
        try:
            for start in range(0, len(tiles), contract.batch):
                pending.append(pipeline.submit(*tiles[start : start + contract.batch]))
                if len(pending) == pipeline.frames_in_flight:
                    parts += pending.popleft()()
        finally:  # after an error too, nothing may still be reading the frame
            for result in pending:
                parts += result()
    return merge(parts, regions, options.max_detections)


@lru_cache(maxsize=16)
def tile_regions(frame_hw: tuple[int, int], tile_hw: tuple[int, int]) -> np.ndarray:
    """(n, 4) corners: the whole frame, then its tiles if it is larger than one."""
    rows, columns = map(_spans, frame_hw, tile_hw)
    tiles = [(left, top, right, bottom) for top, bottom in rows for left, right in columns]
    return np.array([(0, 0, *frame_hw[::-1]), *(tiles if len(tiles) > 1 else [])])


def _spans(length: int, tile: int) -> list[tuple[int, int]]:
    """Spread evenly. They start on even pixels, where YUV's chroma samples do."""
    steps = max(0, ceil((length - tile) / (tile * (1 - MIN_OVERLAP))))
    starts = [2 * ceil(step * (length - tile) / max(steps, 1) / 2) for step in range(steps + 1)]
    return [(start, min(start + tile, length)) for start in starts]


def merge(parts: list[Detections], regions: np.ndarray, limit: int) -> Detections:
    """One box for each object, from what was found in each region. The first region is the whole frame."""
    if len(parts) == 1:
        return parts[0]
    view = np.arange(len(parts)).repeat(list(map(len, parts)))
    confidence = np.concatenate([part.confidence for part in parts])
    order = np.argsort(-confidence, kind="stable")[: _BOXES_PER_DETECTION * limit]
    truncated = len(order) < len(view) or any(part.truncated for part in parts)
    view, confidence = view[order], confidence[order]
    class_id = np.concatenate([part.class_id for part in parts])[order]
    region = regions[view].astype(np.float32)
    xyxy = np.concatenate([part.xyxy for part in parts])[order] + region[:, [0, 1, 0, 1]]
    is_cut = ((np.abs(xyxy - region) < _EDGE_PX) & (region != regions[0])).any(axis=1)

    # Of two boxes on one object, a whole one beats a piece, and otherwise the surer wins. Class plays no part, since
    # half a truck looks like a car.
    surer, other = _same_objects(xyxy, view, region, is_cut)
    pieces, turned = is_cut[surer] & is_cut[other], is_cut[surer] & ~is_cut[other]
    winner, loser = np.where(turned, other, surer)[~pieces], np.where(turned, surer, other)[~pieces]
    alive = survivors(len(xyxy), winner, loser)

    # An object that no region shows whole is put together from its pieces.
    pieces &= alive[surer] & alive[other]
    first = _first_of_group(len(xyxy), surer[pieces], other[pieces])
    joined = np.flatnonzero(first != np.arange(len(xyxy)))
    np.minimum.at(xyxy[:, :2], first[joined], xyxy[joined, :2])
    np.maximum.at(xyxy[:, 2:], first[joined], xyxy[joined, 2:])
    alive[joined] = False

    kept = np.flatnonzero(alive)
    return Detections(xyxy, confidence, class_id, truncated or len(kept) > limit)[kept[:limit]]


def _same_objects(
    xyxy: np.ndarray, view: np.ndarray, region: np.ndarray, is_cut: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs from different regions that show one object, as (lower, higher) positions.

    They agree where both regions can see; or one is cut by a seam, and lies within the other, which is whole.
    """
    one, other = pairs_along_x(xyxy[:, 0], xyxy[:, 2])
    near = (view[one] != view[other]) & (xyxy[one, 1] < xyxy[other, 3]) & (xyxy[other, 1] < xyxy[one, 3])
    one, other = one[near], other[near]
    seen = (
        xyxy[a].clip(region[b][:, [0, 1, 0, 1]], region[b][:, [2, 3, 2, 3]]) for a, b in ((one, other), (other, one))
    )
    piece, whole = np.where(is_cut[one], one, other), np.where(is_cut[one], other, one)
    inside = xyxy[piece].clip(xyxy[whole][:, [0, 1, 0, 1]], xyxy[whole][:, [2, 3, 2, 3]])
    is_within = (is_cut[one] != is_cut[other]) & (whole < piece) & (areas(inside) > _PIECE_SHARE * areas(xyxy[piece]))
    same = (paired_ious(*seen) > _SAME_IOU) | is_within
    return np.minimum(one, other)[same], np.maximum(one, other)[same]


def _first_of_group(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each position, the lowest that a chain of pairs leads to."""
    first = np.arange(count)
    while (first[one] != first[other]).any():
        np.minimum.at(first, one, first[other])
        np.minimum.at(first, other, first[one])
    return first
