"""The anchor-free, decoupled head of both detectors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from aeroedge.models.blocks import Conv

_PRIOR = 0.002  # the share of cells that hold a given class, at which training starts


class Head(nn.Module):
    """With one bin, distances are regressed directly. With more, each is the mean of a distribution (DFL)."""

    def __init__(self, widths: Sequence[int], class_count: int, box_width: int, class_width: int, bins: int) -> None:
        super().__init__()
        self.box_features = nn.ModuleList(
            nn.Sequential(Conv(width, box_width, 3), Conv(box_width, box_width, 3)) for width in widths
        )
        self.class_features = nn.ModuleList(
            nn.Sequential(*_separable(width, class_width), *_separable(class_width, class_width)) for width in widths
        )
        # Boxes start at about three strides a side, so that small objects overlap them from the first step.
        start = -0.5 * torch.arange(bins) if bins > 1 else torch.tensor([1.5])
        prior = torch.full([class_count], math.log(_PRIOR))
        self.boxes = nn.ModuleList(_last_layer(box_width, start.repeat(4)) for _ in widths)
        self.classes = nn.ModuleList(_last_layer(class_width, prior) for _ in widths)

    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """For each level, logits (batch, classes, h, w) and raw distances (batch, 4 * bins, h, w)."""
        return (
            [last(features(x)) for x, features, last in zip(levels, self.class_features, self.classes, strict=True)],
            [last(features(x)) for x, features, last in zip(levels, self.box_features, self.boxes, strict=True)],
        )


def _separable(inputs: int, outputs: int) -> list[nn.Module]:
    return [Conv(inputs, inputs, 3, groups=inputs), Conv(inputs, outputs)]


def _last_layer(inputs: int, bias: Tensor) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, len(bias), 1)
    layer.bias = nn.Parameter(bias.clone())
    return layer


def distances_of(raw: Tensor) -> Tensor:
    """From (..., bins) to (...), in strides."""
    bins = raw.shape[-1]
    if bins == 1:
        return raw[..., 0]
    return raw.softmax(-1) @ torch.arange(bins, dtype=raw.dtype, device=raw.device)
