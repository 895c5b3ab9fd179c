"""The detection loss: for one head, and for the two heads of a network that needs no NMS."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from aeroedge.core.contract import grid_cells
from aeroedge.models.head import distances_of
from aeroedge.training.assignment import TOP_CELLS, Assignment, Targets, assign
from aeroedge.training.box_losses import BOX_LOSSES

LOSS_PARTS = ("box", "class", "distance")

# As in YOLO's recipes.
_BOX_GAIN = 7.5
_CLASS_GAIN = 0.5
_DISTANCE_GAIN = 1.5

_TEACHER_SHARE_AT_START = 0.8
_TEACHER_SHARE_AT_END = 0.1


def teacher_share(fraction_done: float) -> float:
    """The one-to-many head's share of the loss. It falls over the run, in favour of the head that is deployed."""
    return _TEACHER_SHARE_AT_START + fraction_done * (_TEACHER_SHARE_AT_END - _TEACHER_SHARE_AT_START)


def distribution_focal_loss(bin_logits: Tensor, distances: Tensor) -> Tensor:
    """Cross entropy of (..., bins) logits against the two bins around each distance, weighted by nearness."""
    bins = torch.arange(bin_logits.shape[-1], device=bin_logits.device)
    in_range = distances.clamp(0, len(bins) - 1)
    nearness = (1 - (in_range[..., None] - bins).abs()).clamp(min=0)
    return -(nearness * bin_logits.log_softmax(dim=-1)).sum(dim=-1)


class DetectionLoss:
    def __init__(self, size_hw: tuple[int, int], strides: tuple[int, ...], box_loss: str, device: torch.device) -> None:
        height, width = size_hw
        self._cells = torch.tensor(grid_cells(size_hw, strides).T, device=device)  # (cells of an image, 3)
        self._size_whwh = torch.tensor([width, height, width, height], device=device)
        self._box_loss = BOX_LOSSES[box_loss]

    def __call__(self, outputs: Sequence[Tensor], targets: Targets, fraction_done: float) -> Tensor:
        """The LOSS_PARTS, weighted. `outputs` are the head's logits and raw distances, then any teacher's."""
        logits, raw_distances = outputs[:2]
        has_teacher = len(outputs) > 2
        if not has_teacher:
            return self.of_head(logits, raw_distances, targets, cells_per_object=TOP_CELLS)
        teacher_logits, teacher_distances = outputs[2:]
        one_to_one = self.of_head(logits, raw_distances, targets, cells_per_object=1)
        one_to_many = self.of_head(teacher_logits, teacher_distances, targets, cells_per_object=TOP_CELLS)
        return one_to_one.lerp(one_to_many, teacher_share(fraction_done))

    def of_head(self, logits: Tensor, raw_distances: Tensor, targets: Targets, cells_per_object: int) -> Tensor:
        """`logits` is (batch, cells, classes), and `raw_distances` (batch, cells, 4 * bins)."""
        logits = logits.flatten(0, 1).float()  # (cells of the batch, classes)
        raw_distances = raw_distances.flatten(0, 1).unflatten(1, (4, -1))  # (cells of the batch, 4, bins)
        with torch.no_grad():
            pair_xyxy = self._decode(raw_distances[targets.pair_cell].float(), targets.pair_cell)
        assignment = assign(targets, logits, pair_xyxy, cells_per_object)
        class_loss = _class_loss(logits, assignment, targets)

        cell, weight = assignment
        assigned = raw_distances[cell].float()  # (objects, TOP_CELLS, 4, bins)
        target_xyxy = targets.xyxy[:, None]
        box_errors = self._box_loss(self._decode(assigned, cell), target_xyxy)
        box_loss = (weight * box_errors).sum()
        distance_errors = self._distance_errors(assigned, cell, target_xyxy)
        distance_loss = (weight * distance_errors.mean(dim=-1)).sum()

        parts = torch.stack([_BOX_GAIN * box_loss, _CLASS_GAIN * class_loss, _DISTANCE_GAIN * distance_loss])
        return parts / weight.sum().clamp(min=1)

    def _centre_and_stride(self, cell: Tensor) -> tuple[Tensor, Tensor]:
        """(..., 2) in strides, and (..., 1) in pixels."""
        rows = self._cells[cell % len(self._cells)]
        return rows[..., :2], rows[..., 2:]

    def _decode(self, raw_distances: Tensor, cell: Tensor) -> Tensor:
        """(..., 4) corners in input pixels."""
        centre, stride = self._centre_and_stride(cell)
        distances = distances_of(raw_distances)
        return torch.cat([centre - distances[..., :2], centre + distances[..., 2:]], dim=-1) * stride

    def _distance_errors(self, raw_distances: Tensor, cell: Tensor, target_xyxy: Tensor) -> Tensor:
        """(..., 4): one for each side."""
        centre, stride = self._centre_and_stride(cell)
        left_top = centre - target_xyxy[..., :2] / stride
        right_bottom = target_xyxy[..., 2:] / stride - centre
        target_distances = torch.cat([left_top, right_bottom], dim=-1)
        bins = raw_distances.shape[-1]
        if bins > 1:
            return distribution_focal_loss(raw_distances, target_distances)
        # YOLO26 has no DFL: it takes the L1 error, as a share of the picture.
        return (raw_distances[..., 0] - target_distances).abs() * stride / self._size_whwh


def _class_loss(logits: Tensor, assignment: Assignment, targets: Targets) -> Tensor:
    """Binary cross entropy, which is softplus(logit) - score * logit. The score is zero at all but assigned cells."""
    cell, weight = assignment
    # A cell in an ignored region counts only if it is assigned.
    is_counted = logits.new_ones(len(logits)).index_fill_(0, targets.ignored_cell, 0)
    is_assigned = (weight > 0).flatten().float()
    is_counted.scatter_reduce_(0, cell.flatten(), is_assigned, reduce="amax")
    softplus_sum = F.softplus(logits).sum(dim=1) @ is_counted
    assigned_logits = logits[cell, targets.class_id[:, None]]
    return softplus_sum - (weight * assigned_logits).sum()
