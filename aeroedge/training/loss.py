"""The detection loss: for one head, and for the two heads of a network that needs no NMS."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from aeroedge.core.contract import grid_cells
from aeroedge.models.head import distances_of
from aeroedge.training.assignment import TOP_CELLS, Targets, assign
from aeroedge.training.box_losses import BOX_LOSSES

PARTS = ("box", "class", "distance")
_BOX_GAIN, _CLASS_GAIN, _DISTANCE_GAIN = 7.5, 0.5, 1.5
_TEACHER_SHARE_AT_START, _TEACHER_SHARE_AT_END = 0.8, 0.1


def teacher_share(done: float) -> float:
    """The progressive balance: the one-to-many head leads at first, and hands over to the one that is deployed."""
    return _TEACHER_SHARE_AT_START + done * (_TEACHER_SHARE_AT_END - _TEACHER_SHARE_AT_START)


def distribution_focal_loss(raw: Tensor, distances: Tensor) -> Tensor:
    """Cross entropy of (..., bins) logits against the two bins around each distance, weighted by nearness."""
    bins = torch.arange(raw.shape[-1], device=raw.device)
    nearness = (1 - (distances.clamp(0, len(bins) - 1)[..., None] - bins).abs()).clamp(min=0)
    return -(nearness * raw.log_softmax(-1)).sum(-1)


class DetectionLoss:
    def __init__(self, size_hw: tuple[int, int], strides: tuple[int, ...], box_loss: str, device: torch.device) -> None:
        self._cells = torch.tensor(grid_cells(size_hw, strides).T, device=device)  # (cells, 3)
        self._size_xyxy = torch.tensor(size_hw[::-1] * 2, device=device)
        self._box_loss = BOX_LOSSES[box_loss]

    def __call__(self, outputs: Sequence[Tensor], targets: Targets, done: float) -> Tensor:
        """The PARTS, weighted. `outputs` are the head's logits and raw distances, then any teacher's."""
        if len(outputs) == 2:
            return self.of_head(outputs[0], outputs[1], targets, TOP_CELLS)
        one_to_one = self.of_head(outputs[0], outputs[1], targets, 1)
        return one_to_one.lerp(self.of_head(outputs[2], outputs[3], targets, TOP_CELLS), teacher_share(done))

    def of_head(self, logits: Tensor, raw: Tensor, targets: Targets, cells_each: int) -> Tensor:
        """`logits` is (batch, cells, classes), and `raw` (batch, cells, 4 * bins)."""
        logits, raw = logits.flatten(0, 1).float(), raw.flatten(0, 1).unflatten(1, (4, -1))
        with torch.no_grad():
            pair_xyxy = self._boxes(raw[targets.pair_cell].float(), targets.pair_cell)
        cell, weight = assign(targets, logits, pair_xyxy, cells_each)

        # Binary cross entropy is softplus(logit) - score * logit, and the score is zero at nearly every cell.
        counted = logits.new_ones(len(logits)).index_fill_(0, targets.ignored_cell, 0)
        counted.scatter_reduce_(0, cell.flatten(), (weight > 0).flatten().float(), "amax")
        class_loss = F.softplus(logits).sum(1) @ counted - (weight * logits[cell, targets.class_id[:, None]]).sum()

        raw, wanted = raw[cell].float(), targets.xyxy[:, None]
        box_loss = (weight * self._box_loss(self._boxes(raw, cell), wanted)).sum()
        centre, stride = self._cells[cell % len(self._cells)].split([2, 1], -1)
        distances = torch.cat([centre - wanted[..., :2] / stride, wanted[..., 2:] / stride - centre], -1)
        if raw.shape[-1] > 1:
            errors = distribution_focal_loss(raw, distances)
        else:  # YOLO26 has no DFL: it takes the L1 error, as a share of the picture
            errors = (raw[..., 0] - distances).abs() * stride / self._size_xyxy
        distance_loss = (weight * errors.mean(-1)).sum()
        parts = _BOX_GAIN * box_loss, _CLASS_GAIN * class_loss, _DISTANCE_GAIN * distance_loss
        return torch.stack(parts) / weight.sum().clamp(min=1)

    def _boxes(self, raw: Tensor, cell: Tensor) -> Tensor:
        centre, stride = self._cells[cell % len(self._cells)].split([2, 1], -1)
        distances = distances_of(raw)
        return torch.cat([centre - distances[..., :2], centre + distances[..., 2:]], -1) * stride
