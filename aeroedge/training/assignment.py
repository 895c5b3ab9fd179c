"""Task-aligned assignment: which cells answer for which object.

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
SCORE_POWER, IOU_POWER = 0.5, 6.0
_FLOOR = -500.0  # of a log alignment


class Targets(NamedTuple):
    """A batch's labels. Cells are numbered through the whole batch, an image after another."""

    xyxy: Tensor  # (objects, 4) in input pixels
    class_id: Tensor  # (objects,)
    pair_count: Tensor  # (objects,)
    pair_object: Tensor  # (pairs,) ascending
    pair_cell: Tensor  # (pairs,)
    ignored_cell: Tensor


class Assignment(NamedTuple):
    """Each is (objects, TOP_CELLS). The weight is the score to be learnt, and zero in a place that is not used."""

    cell: Tensor
    weight: Tensor


def make_targets(
    labels: Sequence[np.ndarray], size_hw: tuple[int, int], strides: Sequence[int], small_target_aware: bool
) -> Targets:
    """From each image's (n, 5) corners and class ids."""
    image = np.repeat(np.arange(len(labels)), list(map(len, labels)))
    table = np.vstack(labels)
    ignored = table[:, 4] == IGNORED
    xyxy, class_id = table[~ignored, :4], table[~ignored, 4]
    reach = xyxy
    if small_target_aware:  # an object may lie between the cells' centres; so each reaches at least 2x2 of the finest
        centre = (xyxy[:, :2] + xyxy[:, 2:]) / 2
        reach = np.hstack([np.minimum(xyxy[:, :2], centre - strides[0]), np.maximum(xyxy[:, 2:], centre + strides[0])])
    pair_object, pair_cell = _cells_inside(reach, image[~ignored], size_hw, strides)
    # A last object with one pair, which its count of 0 disowns, keeps every index valid when there are no others.
    return Targets(
        torch.tensor(np.vstack([xyxy, [0, 0, 1, 1]]), dtype=torch.float32),
        torch.tensor(np.append(class_id, 0), dtype=torch.int64),
        torch.tensor(np.bincount(pair_object, minlength=len(xyxy) + 1)),
        torch.tensor(np.append(pair_object, len(xyxy))),
        torch.tensor(np.append(pair_cell, 0)),
        torch.tensor(_cells_inside(table[ignored, :4], image[ignored], size_hw, strides)[1]),
    )


def _cells_inside(
    xyxy: np.ndarray, image: np.ndarray, size_hw: tuple[int, int], strides: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each box's position, once for each cell whose centre it holds; and those cells."""
    stride = np.array(strides)[:, None]
    grid_xy = np.array(size_hw[::-1]) // stride  # (levels, 2)
    level_cells = grid_xy.prod(axis=1)
    low, high = (
        np.ceil(corner[:, None] / stride - 0.5).clip(0, grid_xy).astype(np.int64)
        for corner in np.split(xyxy, 2, axis=1)
    )  # each (boxes, levels, 2)
    first = image[:, None] * level_cells.sum() + level_cells.cumsum() - level_cells
    first = (first + low[..., 1] * grid_xy[:, 0] + low[..., 0]).ravel()
    width, height = (high - low).reshape(-1, 2).T
    counts = width * height
    block = np.repeat(np.arange(len(counts)), counts)  # a block is one box on one level
    row, column = np.divmod(np.arange(len(block)) - (counts.cumsum() - counts)[block], width[block])
    box, level = np.divmod(block, len(strides))
    return box, first[block] + row * grid_xy[level, 0] + column


@torch.no_grad()
def assign(targets: Targets, logits: Tensor, pair_xyxy: Tensor, cells_each: int) -> Assignment:
    """`logits` is (cells, classes), and `pair_xyxy` the box that each pair's cell predicts."""
    overlap = iou(pair_xyxy, targets.xyxy[targets.pair_object])
    log_score = F.logsigmoid(logits[targets.pair_cell, targets.class_id[targets.pair_object]])
    log_alignment = (SCORE_POWER * log_score + IOU_POWER * overlap.clamp(min=1e-9).log()).clamp(min=_FLOOR)
    # One sort ranks the pairs of all objects: by object, then best first.
    order = (targets.pair_object.double() * -2 * _FLOOR - log_alignment).argsort(stable=True)
    rank = torch.arange(TOP_CELLS, device=order.device)
    first = targets.pair_count.cumsum(0) - targets.pair_count
    top = order[(first[:, None] + rank).clamp(max=len(order) - 1)]
    cell, overlap, used = targets.pair_cell[top], overlap[top], rank < targets.pair_count[:, None]

    # A cell that several objects want goes to the one that it overlaps most. No two claims are equal.
    claim = ((overlap * 2**20).long() * len(top) + torch.arange(1, len(top) + 1, device=top.device)[:, None]) * used
    strongest = claim.new_zeros(len(logits)).scatter_reduce_(0, cell.flatten(), claim.flatten(), "amax")
    used &= claim == strongest[cell]
    used &= used.cumsum(1) <= cells_each

    # An object's best cell learns to score its best IoU, and the others less, as they are less aligned.
    log_alignment = log_alignment[top].masked_fill(~used, _FLOOR)
    relative = (log_alignment - log_alignment.amax(1, keepdim=True)).exp()
    return Assignment(cell, relative * (overlap * used).amax(1, keepdim=True) * used)
