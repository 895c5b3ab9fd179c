"""How far a predicted box is from its label. Boxes are (..., 4) corners, and results (...)."""

import math

import torch
from torch import Tensor

_EPSILON = 1e-7
_SHAPE_POWER = 4  # Shape-IoU's theta


def iou(found: Tensor, wanted: Tensor) -> Tensor:
    low, high = torch.maximum(found[..., :2], wanted[..., :2]), torch.minimum(found[..., 2:], wanted[..., 2:])
    shared = _area((high - low).clamp(min=0))
    return shared / (_area(_sides(found)) + _area(_sides(wanted)) - shared + _EPSILON)


def ciou_loss(found: Tensor, wanted: Tensor) -> Tensor:
    overlap = iou(found, wanted)
    found_angle, wanted_angle = (torch.atan2(*(_sides(box) + 1e-3).unbind(-1)) for box in (found, wanted))
    aspect = (2 / math.pi * (found_angle - wanted_angle)).square()
    balance = (aspect / (1 - overlap + aspect + _EPSILON)).detach()
    return 1 - overlap + _centre_offsets(found, wanted).sum(-1) + balance * aspect


def shape_iou_loss(found: Tensor, wanted: Tensor) -> Tensor:
    """AeroLight's equations 1 and 2. An error along the label's short side weighs more than one along its long side."""
    found_sides, wanted_sides = _sides(found), _sides(wanted)
    weights = 2 * wanted_sides.flip(-1) / wanted_sides.sum(-1, keepdim=True)  # x by the height, y by the width
    distance = (weights * _centre_offsets(found, wanted)).sum(-1)
    discrepancy = weights * (found_sides - wanted_sides).abs() / torch.maximum(found_sides, wanted_sides)
    shape = (1 - torch.exp(-discrepancy)).pow(_SHAPE_POWER).sum(-1)
    return 1 - iou(found, wanted) + (distance + shape) / 2


BOX_LOSSES = {"ciou": ciou_loss, "shape-iou": shape_iou_loss}


def _sides(xyxy: Tensor) -> Tensor:
    return (xyxy[..., 2:] - xyxy[..., :2]).clamp(min=0)  # a head without DFL can turn a box inside out


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _centre_offsets(found: Tensor, wanted: Tensor) -> Tensor:
    """(..., 2): the squared offsets in x and y, over the squared diagonal of the box that holds both."""
    hull = torch.maximum(found[..., 2:], wanted[..., 2:]) - torch.minimum(found[..., :2], wanted[..., :2])
    offsets = (found[..., :2] + found[..., 2:] - wanted[..., :2] - wanted[..., 2:]) / 2
    return offsets.square() / (hull.square().sum(-1, keepdim=True) + _EPSILON)
