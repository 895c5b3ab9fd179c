"""How far a predicted box is from its target. Boxes are (..., 4) corners, and results (...)."""

import math

import torch
from torch import Tensor

_EPSILON = 1e-7
_ANGLE_PADDING_PX = 1e-3  # atan2 has no gradient for a box with no size
_SHAPE_POWER = 4  # Shape-IoU's theta


def iou(predicted: Tensor, target: Tensor) -> Tensor:
    top_left = torch.maximum(predicted[..., :2], target[..., :2])
    bottom_right = torch.minimum(predicted[..., 2:], target[..., 2:])
    intersection = _area((bottom_right - top_left).clamp(min=0))
    union = _area(_size_wh(predicted)) + _area(_size_wh(target)) - intersection
    return intersection / (union + _EPSILON)


def ciou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    overlap = iou(predicted, target)
    angle_error = _aspect_angle(predicted) - _aspect_angle(target)
    aspect = (2 / math.pi * angle_error).square()
    aspect_weight = (aspect / (1 - overlap + aspect + _EPSILON)).detach()  # the paper's alpha
    return 1 - overlap + _centre_offsets(predicted, target).sum(dim=-1) + aspect_weight * aspect


def shape_iou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """AeroLight's equations 1 and 2. An error along the target's short side weighs more than one along its long one."""
    predicted_wh = _size_wh(predicted)
    target_wh = _size_wh(target)
    weights = 2 * target_wh.flip(-1) / target_wh.sum(dim=-1, keepdim=True)  # x by the height, y by the width
    distance = (weights * _centre_offsets(predicted, target)).sum(dim=-1)
    size_error = weights * (predicted_wh - target_wh).abs() / torch.maximum(predicted_wh, target_wh)
    shape = (1 - torch.exp(-size_error)).pow(_SHAPE_POWER).sum(dim=-1)
    return 1 - iou(predicted, target) + (distance + shape) / 2


BOX_LOSSES = {"ciou": ciou_loss, "shape-iou": shape_iou_loss}


def _size_wh(xyxy: Tensor) -> Tensor:
    return (xyxy[..., 2:] - xyxy[..., :2]).clamp(min=0)  # a head without DFL can turn a box inside out


def _area(size_wh: Tensor) -> Tensor:
    return size_wh[..., 0] * size_wh[..., 1]


def _aspect_angle(xyxy: Tensor) -> Tensor:
    width, height = (_size_wh(xyxy) + _ANGLE_PADDING_PX).unbind(dim=-1)
    return torch.atan2(width, height)


def _centre_offsets(predicted: Tensor, target: Tensor) -> Tensor:
    """(..., 2): the squared offsets in x and y, over the squared diagonal of the box that encloses both."""
    bottom_right = torch.maximum(predicted[..., 2:], target[..., 2:])
    top_left = torch.minimum(predicted[..., :2], target[..., :2])
    enclosing_wh = bottom_right - top_left
    offsets = (predicted[..., :2] + predicted[..., 2:] - target[..., :2] - target[..., 2:]) / 2
    return offsets.square() / (enclosing_wh.square().sum(dim=-1, keepdim=True) + _EPSILON)
