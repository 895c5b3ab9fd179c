"""Searching a large frame in overlapping tiles, and merging what they find. A tile is a view, and is never copied."""

from functools import lru_cache
from itertools import product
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
EDGE_PX = 3  # a box that ends this near a seam, which is a region's edge inside the frame, is taken to be cut by it
PIECE_SHARE = 0.8  # a cut box with this much of its area inside a whole box is a piece of the same object
_SAME_OBJECT_IOU = 0.5
_BOXES_PER_DETECTION = 4  # the merge takes only the best boxes, this many for each allowed detection, to bound its time
_MIN_AREA = 1e-9  # keeps a division finite

# Columns of (n, 4) xyxy, repeated to line up with all four of another box.
_TOP_LEFT_TWICE = [0, 1, 0, 1]
_BOTTOM_RIGHT_TWICE = [2, 3, 2, 3]


class Tiling(NamedTuple):
    """How a frame is cut into tiles.

    With no `overlap_px`, tiles overlap by a fifth and the whole frame gets a pass too, for large objects.
    The large tiles of `--size full` have an `overlap_px`, and hold large objects themselves.
    """

    tile_hw: tuple[int, int]
    overlap_px: int | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "Tiling":
        overlap_px = manifest.request.overlap_px if manifest.request else None
        return cls(manifest.contract.input.size_hw, overlap_px)

    @property
    def searches_whole_frame(self) -> bool:
        return self.overlap_px is None

    @lru_cache(maxsize=16)  # noqa: B019 (the cache keeps `self` alive, but that is only a few numbers)
    def regions(self, frame_hw: tuple[int, int]) -> np.ndarray:
        """(n, 4) xyxy, one for each pass of the network. The whole frame, if it is among them, comes first."""
        tiles = self.tiles(frame_hw)
        if len(tiles) == 1 or not self.searches_whole_frame:
            return tiles
        height, width = frame_hw
        return np.vstack([(0, 0, width, height), tiles])

    def tiles(self, frame_hw: tuple[int, int]) -> np.ndarray:
        """(n, 4) xyxy, row by row."""
        frame_h, frame_w = frame_hw
        tile_h, tile_w = self.tile_hw
        rows = self._spans(frame_h, tile_h)
        columns = self._spans(frame_w, tile_w)
        return np.array([(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)])

    def _spans(self, frame_side: int, tile_side: int) -> list[tuple[int, int]]:
        """The start and end of each tile along one axis, spread evenly."""
        overlap = tile_side * USUAL_OVERLAP if self.overlap_px is None else min(self.overlap_px, tile_side / 2)
        last_start = frame_side - tile_side
        steps = max(0, ceil(last_start / (tile_side - overlap)))
        spans = []
        for step in range(steps + 1):
            exact_start = step * last_start / max(steps, 1)
            start = 2 * ceil(exact_start / 2)  # on an even pixel, where YUV's chroma samples start
            spans.append((start, min(start + tile_side, frame_side)))
        return spans


def detect_in_tiles(pipeline: Pipeline, tiling: Tiling, limit: int, frame: Frame) -> Detections:
    """Search all of the frame's regions, and merge their boxes into at most `limit` detections."""
    frame_hw = pipeline.size_hw(frame)
    regions = tiling.regions(frame_hw)
    boxes = pipeline.search(frame, regions)
    if len(regions) == 1:
        return boxes.found
    if tiling.searches_whole_frame:
        boxes = without_small_in_whole_frame(boxes, tiling.tile_hw)
    return merge(boxes, regions, frame_hw, limit).found


def without_small_in_whole_frame(boxes: RegionBoxes, tile_hw: tuple[int, int]) -> RegionBoxes:
    """Drop the first region's boxes that fit in the tiles' overlap, since some tile shows each of those whole.

    The whole frame is seen shrunken, so its small boxes are loose or false, and may yet outscore a tile's.
    """
    xyxy = boxes.found.xyxy[: boxes.counts[0]]
    overlap_wh = USUAL_OVERLAP * np.array(tile_hw[::-1])
    small_rows = np.flatnonzero((xyxy[:, 2:] - xyxy[:, :2] < overlap_wh).all(axis=1))
    kept_rows = np.delete(np.arange(len(boxes.found)), small_rows)
    counts = boxes.counts.copy()
    counts[0] -= len(small_rows)
    return RegionBoxes(boxes.found[kept_rows], counts)


class Merged(NamedTuple):
    found: Detections  # in the frame's pixels
    is_cut: np.ndarray  # (n, 4) bool: the sides that a seam cut, and that no other region's box completed


class _FrameBoxes(NamedTuple):
    """The boxes of all regions in the frame's pixels, most confident first."""

    xyxy: np.ndarray  # (n, 4), each clipped to its region
    corners: np.ndarray | None  # (n, 4, 2), if they are oriented
    region_index: np.ndarray  # (n,): the region that each was found in
    region_xyxy: np.ndarray  # (n, 4): that region
    is_side_cut: np.ndarray  # (n, 4) bool: the sides that lie on a seam
    is_cut: np.ndarray  # (n,) bool: any side does, so the box may be only a piece of its object


def merge(boxes: RegionBoxes, regions: np.ndarray, frame_hw: tuple[int, int], limit: int) -> Merged:
    """One box for each object, from what was found in each region."""
    order = np.argsort(-boxes.found.confidence, kind="stable")[: _BOXES_PER_DETECTION * limit]
    best = boxes.found[order]
    region_index = np.arange(len(regions)).repeat(boxes.counts)[order]
    placed = _place_in_frame(best, region_index, regions, frame_hw)

    better, worse = _same_object_pairs(placed)
    both_cut = placed.is_cut[better] & placed.is_cut[worse]
    is_kept = _suppress_duplicates(placed.is_cut, better[~both_cut], worse[~both_cut])

    # An object that no region shows whole is put together from its pieces.
    are_pieces = both_cut & is_kept[better] & is_kept[worse]
    root = _component_roots(len(best), better[are_pieces], worse[are_pieces])
    absorbed = np.flatnonzero(root != np.arange(len(best)))
    _grow_roots(placed, root, absorbed)
    is_kept[absorbed] = False
    is_still_cut = _sides_still_cut(placed, root)

    xyxy = placed.xyxy
    if placed.corners is not None:  # `xyxy` ends at a region's edge, and an oriented box may reach past that
        height, width = frame_hw
        xyxy = oriented.bounds_of(placed.corners).clip(0, (width, height, width, height)).astype(np.float32)

    kept = np.flatnonzero(is_kept)
    truncated = best.truncated or len(best) < len(boxes.found) or len(kept) > limit
    kept = kept[:limit]
    found = Detections(xyxy, best.confidence, best.class_id, truncated=truncated, xyxyxyxy=placed.corners)
    return Merged(found[kept], is_still_cut[kept])


def _place_in_frame(
    found: Detections, region_index: np.ndarray, regions: np.ndarray, frame_hw: tuple[int, int]
) -> _FrameBoxes:
    region_xyxy = regions[region_index].astype(np.float32)
    xyxy = found.xyxy + region_xyxy[:, _TOP_LEFT_TWICE]
    corners = None
    if found.xyxyxyxy is not None:
        corners = found.xyxyxyxy + region_xyxy[:, None, :2]
    height, width = frame_hw
    is_seam = region_xyxy != (0, 0, width, height)
    is_side_cut = is_seam & (np.abs(xyxy - region_xyxy) < EDGE_PX)
    return _FrameBoxes(
        xyxy=xyxy,
        corners=corners,
        region_index=region_index,
        region_xyxy=region_xyxy,
        is_side_cut=is_side_cut,
        is_cut=is_side_cut.any(axis=1),
    )


def _same_object_pairs(boxes: _FrameBoxes) -> tuple[np.ndarray, np.ndarray]:
    """The pairs from different regions that show one object, as the indices of the more and the less confident box.

    Either they agree where both regions can see, or one is cut and lies inside a more confident one that is whole.
    Class plays no part, since half a truck looks like a car.
    """
    x1, y1, x2, y2 = boxes.xyxy.T
    first, second = pairs_along_x(x1, x2)
    overlap_in_y = (y1[first] < y2[second]) & (y1[second] < y2[first])
    may_match = overlap_in_y & (boxes.region_index[first] != boxes.region_index[second])
    first = first[may_match]
    second = second[may_match]

    # These two names are true only where just one of a pair is cut. For other pairs the order does not matter.
    piece = np.where(boxes.is_cut[first], first, second)
    whole = np.where(boxes.is_cut[first], second, first)
    piece_region = boxes.region_xyxy[piece]
    whole_region = boxes.region_xyxy[whole]
    if boxes.corners is None:
        overlap = _upright_overlap(boxes.xyxy[piece], boxes.xyxy[whole], piece_region, whole_region)
    else:
        overlap = _oriented_overlap(boxes.corners[piece], boxes.corners[whole], piece_region, whole_region)

    just_one_is_cut = boxes.is_cut[first] != boxes.is_cut[second]
    whole_is_more_confident = whole < piece
    is_piece_of_whole = just_one_is_cut & whole_is_more_confident & (overlap.share_inside > PIECE_SHARE)
    is_same = (overlap.visible_iou > _SAME_OBJECT_IOU) | is_piece_of_whole
    return np.minimum(first, second)[is_same], np.maximum(first, second)[is_same]


class _Overlap(NamedTuple):
    """For each pair of boxes `a` and `b`."""

    visible_iou: np.ndarray  # of the parts of them that both regions can see
    share_inside: np.ndarray  # of the area of `a`, that lies in `b`


def _upright_overlap(a: np.ndarray, b: np.ndarray, a_region: np.ndarray, b_region: np.ndarray) -> _Overlap:
    a_visible = a.clip(b_region[:, _TOP_LEFT_TWICE], b_region[:, _BOTTOM_RIGHT_TWICE])
    b_visible = b.clip(a_region[:, _TOP_LEFT_TWICE], a_region[:, _BOTTOM_RIGHT_TWICE])
    return _Overlap(
        visible_iou=paired_ious(a_visible, b_visible),
        share_inside=paired_intersections(a, b) / np.maximum(areas(a), _MIN_AREA),
    )


def _oriented_overlap(a: np.ndarray, b: np.ndarray, a_region: np.ndarray, b_region: np.ndarray) -> _Overlap:
    """By (n, 4, 2) corners. The upright boxes of ships that lie side by side would overlap as if they were one."""
    intersection = oriented.paired_intersections(a, b)
    a_visible_area = oriented.paired_intersections(a, oriented.corners_of(b_region))
    b_visible_area = oriented.paired_intersections(b, oriented.corners_of(a_region))
    visible_union = np.maximum(a_visible_area + b_visible_area - intersection, intersection + _MIN_AREA)
    return _Overlap(
        visible_iou=intersection / visible_union,
        share_inside=intersection / np.maximum(oriented.areas(a), _MIN_AREA),
    )


def _suppress_duplicates(is_cut: np.ndarray, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
    """A mask of the boxes that stay. Of each pair, a whole box beats a cut one; otherwise the more confident wins.

    In no pair are both boxes cut.
    """
    winner = np.where(is_cut[better], worse, better)
    loser = np.where(is_cut[better], better, worse)
    return survivors(len(is_cut), winner, loser)


def _component_roots(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Connected components: for each index, the lowest one that a chain of the pairs (first, second) leads to."""
    root = np.arange(count)
    while (root[first] != root[second]).any():
        np.minimum.at(root, first, root[second])
        np.minimum.at(root, second, root[first])
    return root


def _grow_roots(boxes: _FrameBoxes, root: np.ndarray, absorbed: np.ndarray) -> None:
    """Grow each object's most confident piece, in place, until it encloses its `absorbed` pieces."""
    xyxy = boxes.xyxy
    np.minimum.at(xyxy[:, :2], root[absorbed], xyxy[absorbed, :2])
    np.maximum.at(xyxy[:, 2:], root[absorbed], xyxy[absorbed, 2:])
    if boxes.corners is not None:
        for index in np.unique(root[absorbed]):
            points = boxes.corners[root == index].reshape(-1, 2)
            boxes.corners[index] = oriented.holding(boxes.corners[index], points)


def _sides_still_cut(boxes: _FrameBoxes, root: np.ndarray) -> np.ndarray:
    """(n, 4) bool, for the grown boxes: the sides where a piece was cut and no other piece reaches past that seam."""
    root_ends_at_seam = np.abs(boxes.xyxy[root] - boxes.region_xyxy) < EDGE_PX
    piece, side = (boxes.is_side_cut & root_ends_at_seam).nonzero()
    is_still_cut = np.zeros_like(boxes.is_side_cut)
    is_still_cut[root[piece], side] = True
    return is_still_cut
