"""Task-aligned assignment: which cells are trained to predict which object.

Only the pairs of an object and a cell inside it are ever formed. Aerial objects are small, so that is a few thousand
pairs an image, where a table of all objects against all cells would have millions. Nothing here waits for the GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from aeroedge.training.augment import IGNORED
from aeroedge.training.box_losses import iou

TOP_CELLS = 10

# A pair's alignment is score ** SCORE_POWER * IoU ** IOU_POWER. It is handled as its log, since it may be tiny.
SCORE_POWER = 0.5
IOU_POWER = 6.0
_MIN_LOG_ALIGNMENT = -500.0
_IOU_STEPS = 2**20  # IoUs are compared as whole numbers of these

_PADDING_XYXY = (0, 0, 1, 1)


class Targets(NamedTuple):
    """A batch's labels. Cells are numbered through the whole batch, an image after another.

    The last object is padding, so that every index is valid in a batch with no objects. It has one pair, and a
    `pair_count` of 0, so it is never assigned.
    """

    xyxy: Tensor  # (objects, 4) in input pixels
    class_id: Tensor  # (objects,)
    pair_count: Tensor  # (objects,)
    pair_object: Tensor  # (pairs,) ascending
    pair_cell: Tensor  # (pairs,)
    ignored_cell: Tensor  # the cells in ignored regions


class Assignment(NamedTuple):
    """Each is (objects, TOP_CELLS). The weight is the score to be learnt, and zero in a place that is not used."""

    cell: Tensor
    weight: Tensor


class _Pairs(NamedTuple):
    box: np.ndarray  # (pairs,) ascending
    cell: np.ndarray  # (pairs,)


def make_targets(
    labels: Sequence[np.ndarray], size_hw: tuple[int, int], strides: Sequence[int], small_target_aware: bool
) -> Targets:
    """From each image's (n, 5) corners and class ids."""
    image_index = np.repeat(np.arange(len(labels)), [len(rows) for rows in labels])
    table = np.vstack(labels)
    is_ignored = table[:, 4] == IGNORED
    xyxy = table[~is_ignored, :4]
    class_id = table[~is_ignored, 4]

    # A small object may lie between the cells' centres. Grown, it holds at least 2x2 of the finest.
    search_xyxy = _grown(xyxy, min_half_side=strides[0]) if small_target_aware else xyxy
    pairs = _cells_inside(search_xyxy, image_index[~is_ignored], size_hw, strides)
    ignored = _cells_inside(table[is_ignored, :4], image_index[is_ignored], size_hw, strides)
    padding_object = len(xyxy)
    return Targets(
        xyxy=torch.tensor(np.vstack([xyxy, _PADDING_XYXY]), dtype=torch.float32),
        class_id=torch.tensor(np.append(class_id, 0), dtype=torch.int64),
        pair_count=torch.tensor(np.bincount(pairs.box, minlength=padding_object + 1)),
        pair_object=torch.tensor(np.append(pairs.box, padding_object)),
        pair_cell=torch.tensor(np.append(pairs.cell, 0)),
        ignored_cell=torch.tensor(ignored.cell),
    )


def _grown(xyxy: np.ndarray, min_half_side: int) -> np.ndarray:
    centre = (xyxy[:, :2] + xyxy[:, 2:]) / 2
    top_left = np.minimum(xyxy[:, :2], centre - min_half_side)
    bottom_right = np.maximum(xyxy[:, 2:], centre + min_half_side)
    return np.hstack([top_left, bottom_right])


def _cells_inside(
    xyxy: np.ndarray, image_index: np.ndarray, size_hw: tuple[int, int], strides: Sequence[int]
) -> _Pairs:
    """Each box with each cell whose centre it holds. On one level, those cells form a rectangle."""
    stride = np.array(strides)[:, None]
    grid_wh = np.array(size_hw[::-1]) // stride  # (levels, 2)
    grid_width = grid_wh[:, 0]
    level_cells = grid_wh.prod(axis=1)
    level_start = level_cells.cumsum() - level_cells

    def first_cell_from(points_xy: np.ndarray) -> np.ndarray:
        """(boxes, levels, 2): the column and row of the first centre that is at or past each point."""
        return np.ceil(points_xy[:, None] / stride - 0.5).clip(0, grid_wh).astype(np.int64)

    start_xy = first_cell_from(xyxy[:, :2])
    stop_xy = first_cell_from(xyxy[:, 2:])

    # These have an entry for each rectangle: box after box, and level after level within a box.
    grid_start = image_index[:, None] * level_cells.sum() + level_start
    corner_cell = (grid_start + start_xy[..., 1] * grid_width + start_xy[..., 0]).ravel()
    width, height = (stop_xy - start_xy).reshape(-1, 2).T
    pair_count = width * height
    first_pair = pair_count.cumsum() - pair_count

    # And these for each pair.
    rectangle = np.repeat(np.arange(len(pair_count)), pair_count)
    position_in_rectangle = np.arange(len(rectangle)) - first_pair[rectangle]
    row, column = np.divmod(position_in_rectangle, width[rectangle])
    box, level = np.divmod(rectangle, len(strides))
    return _Pairs(box, cell=corner_cell[rectangle] + row * grid_width[level] + column)


@torch.no_grad()
def assign(targets: Targets, logits: Tensor, pair_xyxy: Tensor, cells_per_object: int) -> Assignment:
    """`logits` is (cells, classes), and `pair_xyxy` the box that each pair's cell predicts."""
    pair_iou = iou(pair_xyxy, targets.xyxy[targets.pair_object])
    pair_class = targets.class_id[targets.pair_object]
    log_score = F.logsigmoid(logits[targets.pair_cell, pair_class])
    log_iou = pair_iou.clamp(min=1e-9).log()
    pair_log_alignment = (SCORE_POWER * log_score + IOU_POWER * log_iou).clamp(min=_MIN_LOG_ALIGNMENT)

    # From here on, all is (objects, TOP_CELLS), with each object's best aligned pair first.
    top_pair, is_used = _top_pairs(targets, pair_log_alignment)
    cell = targets.pair_cell[top_pair]
    top_iou = pair_iou[top_pair]
    is_used &= _wins_its_cell(cell, top_iou, is_used, cell_count=len(logits))
    is_used &= is_used.cumsum(dim=1) <= cells_per_object

    # An object's best cell learns to score its best IoU, and the others less, as they are less aligned.
    log_alignment = pair_log_alignment[top_pair].masked_fill(~is_used, _MIN_LOG_ALIGNMENT)
    relative_alignment = (log_alignment - log_alignment.amax(dim=1, keepdim=True)).exp()
    best_iou = (top_iou * is_used).amax(dim=1, keepdim=True)
    return Assignment(cell, weight=relative_alignment * best_iou * is_used)


def _top_pairs(targets: Targets, log_alignment: Tensor) -> tuple[Tensor, Tensor]:
    """Each object's TOP_CELLS best pairs, and a mask of the valid places: an object may have fewer pairs."""
    # One sort ranks the pairs of all objects: by object, then best first. No alignment can bridge the spacing.
    object_spacing = -2 * _MIN_LOG_ALIGNMENT
    sort_key = targets.pair_object.double() * object_spacing - log_alignment
    order = sort_key.argsort(stable=True)
    rank = torch.arange(TOP_CELLS, device=order.device)
    first_pair = targets.pair_count.cumsum(dim=0) - targets.pair_count
    position = (first_pair[:, None] + rank).clamp(max=len(order) - 1)
    is_valid = rank < targets.pair_count[:, None]
    return order[position], is_valid


def _wins_its_cell(cell: Tensor, cell_iou: Tensor, is_valid: Tensor, cell_count: int) -> Tensor:
    """A cell that several objects want goes to the one that its box overlaps most; in a tie, to the later one."""
    object_count = len(cell)
    tie_breaker = torch.arange(1, object_count + 1, device=cell.device)[:, None]
    priority = ((cell_iou * _IOU_STEPS).long() * object_count + tie_breaker) * is_valid
    highest = priority.new_zeros(cell_count)
    highest.scatter_reduce_(0, cell.flatten(), priority.flatten(), reduce="amax")
    return priority == highest[cell]
