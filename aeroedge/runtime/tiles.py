"""Searching a large frame in overlapping tiles, and merging what they find. A tile is a view, and is never copied."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from aeroedge.core import oriented
from aeroedge.core.boxes import areas, paired_intersections, paired_ious, pairs_along_x, survivors
from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import Manifest
from aeroedge.runtime.backends.base import Pipeline, RegionBoxes

USUAL_OVERLAP = 0.2  # of a tile's side
EDGE_PX = 3  # a box that ends this near a seam is taken for a piece of its object
_SAME_IOU = 0.5
PIECE_SHARE = 0.8  # of a cut box, within a whole one
_BOXES_PER_DETECTION = 4  # going into the merge, which bounds its time


class Tiling(NamedTuple):
    """With no `overlap_px`, tiles overlap by a fifth and the whole frame gets a pass too, for large objects.

    The large tiles of `--size full` have an `overlap_px`, and hold large objects themselves.
    """

    tile_hw: tuple[int, int]
    overlap_px: int | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "Tiling":
        return cls(manifest.contract.input.size_hw, manifest.request.overlap_px if manifest.request else None)

    @lru_cache(maxsize=16)  # noqa: B019 (it keeps a few numbers alive)
    def regions(self, frame_hw: tuple[int, int]) -> np.ndarray:
        """(n, 4) corners. The whole frame, if it is among them, comes first."""
        tiles = self.tiles(frame_hw)
        has_whole_frame = len(tiles) > 1 and self.overlap_px is None
        return np.vstack([(0, 0, *frame_hw[::-1]), tiles]) if has_whole_frame else tiles

    def tiles(self, frame_hw: tuple[int, int]) -> np.ndarray:
        """(n, 4) corners, row by row."""
        rows, columns = map(self._spans, frame_hw, self.tile_hw)
        return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])

    def _spans(self, length: int, tile: int) -> list[tuple[int, int]]:
        """Spread evenly. They start on even pixels, where YUV's chroma samples do."""
        overlap = tile * USUAL_OVERLAP if self.overlap_px is None else min(self.overlap_px, tile / 2)
        steps = max(0, ceil((length - tile) / (tile - overlap)))
        starts = [2 * ceil(step * (length - tile) / max(steps, 1) / 2) for step in range(steps + 1)]
        return [(start, min(start + tile, length)) for start in starts]


def detect_in_tiles(pipeline: Pipeline, tiling: Tiling, limit: int, frame: Frame) -> Detections:
    frame_hw = pipeline.size_hw(frame)
    regions = tiling.regions(frame_hw)
    boxes = pipeline.search(frame, regions)
    return boxes.found if len(regions) == 1 else merge(boxes, regions, frame_hw, limit).found


class Merged(NamedTuple):
    found: Detections  # in the frame's pixels
    is_cut: np.ndarray  # (n, 4) bool: the sides that a region's edge cut, and that no other region's box completed


def merge(boxes: RegionBoxes, regions: np.ndarray, frame_hw: tuple[int, int], limit: int) -> Merged:
    """One box for each object, from what was found in each region."""
    order = np.argsort(-boxes.found.confidence, kind="stable")[: _BOXES_PER_DETECTION * limit]
    found = boxes.found[order]
    truncated = found.truncated or len(found) < len(boxes.found)
    view = np.arange(len(regions)).repeat(boxes.counts)[order]
    region = regions[view].astype(np.float32)
    xyxy = found.xyxy + region[:, [0, 1, 0, 1]]
    corners = None if found.xyxyxyxy is None else found.xyxyxyxy + region[:, None, :2]
    is_seam = region != (0, 0, *frame_hw[::-1])
    is_side_cut = is_seam & (np.abs(xyxy - region) < EDGE_PX)
    is_cut = is_side_cut.any(axis=1)

    # Of two boxes on one object, a whole one beats a piece, and otherwise the surer wins. Class plays no part, since
    # half a truck looks like a car.
    surer, other = _same_objects(xyxy, corners, view, region, is_cut)
    pieces, turned = is_cut[surer] & is_cut[other], is_cut[surer] & ~is_cut[other]
    winner, loser = np.where(turned, other, surer)[~pieces], np.where(turned, surer, other)[~pieces]
    alive = survivors(len(xyxy), winner, loser)

    # An object that no region shows whole is put together from its pieces.
    pieces &= alive[surer] & alive[other]
    first = _first_of_group(len(xyxy), surer[pieces], other[pieces])
    joined = np.flatnonzero(first != np.arange(len(xyxy)))
    np.minimum.at(xyxy[:, :2], first[joined], xyxy[joined, :2])
    np.maximum.at(xyxy[:, 2:], first[joined], xyxy[joined, 2:])
    if corners is not None:
        for row in np.unique(first[joined]):
            corners[row] = oriented.holding(corners[row], corners[first == row].reshape(-1, 2))
    alive[joined] = False
    is_outermost = np.abs(xyxy[first] - region) < EDGE_PX  # a cut that no other piece reaches past
    row, side = (is_side_cut & is_outermost).nonzero()
    is_still_cut = np.zeros_like(is_side_cut)
    is_still_cut[first[row], side] = True
    if corners is not None:  # until here, a box ended at its region's edge
        xyxy = oriented.bounds_of(corners).clip(0, frame_hw[::-1] * 2).astype(np.float32)

    kept = np.flatnonzero(alive)
    found = Detections(xyxy, found.confidence, found.class_id, truncated or len(kept) > limit, xyxyxyxy=corners)
    return Merged(found[kept[:limit]], is_still_cut[kept[:limit]])


def _same_objects(
    xyxy: np.ndarray, corners: np.ndarray | None, view: np.ndarray, region: np.ndarray, is_cut: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs from different regions that show one object, as (lower, higher) positions.

    They agree where both regions can see; or one is cut by a seam, and lies within the other, which is whole.
    """
    one, other = pairs_along_x(xyxy[:, 0], xyxy[:, 2])
    near = (view[one] != view[other]) & (xyxy[one, 1] < xyxy[other, 3]) & (xyxy[other, 1] < xyxy[one, 3])
    one, other = one[near], other[near]
    piece, whole = np.where(is_cut[one], one, other), np.where(is_cut[one], other, one)
    if corners is None:
        iou_in_both, share_inside = _overlaps(xyxy[piece], xyxy[whole], region[piece], region[whole])
    else:
        iou_in_both, share_inside = _oriented_overlaps(corners[piece], corners[whole], region[piece], region[whole])
    is_within = (is_cut[one] != is_cut[other]) & (whole < piece) & (share_inside > PIECE_SHARE)
    same = (iou_in_both > _SAME_IOU) | is_within
    return np.minimum(one, other)[same], np.maximum(one, other)[same]


def _overlaps(
    a: np.ndarray, b: np.ndarray, a_region: np.ndarray, b_region: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair: the IoU of what both regions see of them, and the share of `a` that lies in `b`."""
    a_seen = a.clip(b_region[:, [0, 1, 0, 1]], b_region[:, [2, 3, 2, 3]])
    b_seen = b.clip(a_region[:, [0, 1, 0, 1]], a_region[:, [2, 3, 2, 3]])
    return paired_ious(a_seen, b_seen), paired_intersections(a, b) / np.maximum(areas(a), 1e-9)


def _oriented_overlaps(
    a: np.ndarray, b: np.ndarray, a_region: np.ndarray, b_region: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same by their corners. The upright boxes of ships that lie side by side would overlap as if they were one."""
    shared = oriented.paired_intersections(a, b)
    a_seen = oriented.paired_intersections(a, oriented.corners_of(b_region))
    b_seen = oriented.paired_intersections(b, oriented.corners_of(a_region))
    return shared / np.maximum(a_seen + b_seen - shared, shared + 1e-9), shared / np.maximum(oriented.areas(a), 1e-9)


def _first_of_group(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each position, the lowest that a chain of pairs leads to."""
    first = np.arange(count)
    while (first[one] != first[other]).any():
        np.minimum.at(first, one, first[other])
        np.minimum.at(first, other, first[one])
    return first
