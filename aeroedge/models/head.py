"""The anchor-free, decoupled head of both detectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aeroedge.models.blocks import Conv

_CLASS_PRIOR = 0.002  # the share of cells that hold a given class, at which training starts

# Boxes start at about three strides a side, so that small objects overlap them from the first step.
_START_DISTANCE = 1.5  # in strides
_START_BIN_SLOPE = -0.5  # logits that fall by this much a bin give about that distance


class HeadOutput(NamedTuple):
    """A map for each level."""

    logits: list[Tensor]  # (batch, classes, h, w)
    raw_distances: list[Tensor]  # (batch, 4 * bins, h, w)


class Head(nn.Module):
    """With one bin, distances are regressed directly. With more, each is the mean of a distribution (DFL)."""

    def __init__(
        self, level_channels: Sequence[int], class_count: int, box_channels: int, class_channels: int, bins: int
    ) -> None:
        super().__init__()
        self.box_features = nn.ModuleList(_box_branch(channels, box_channels) for channels in level_channels)
        self.class_features = nn.ModuleList(_class_branch(channels, class_channels) for channels in level_channels)
        side_bias = _START_BIN_SLOPE * torch.arange(bins) if bins > 1 else torch.tensor([_START_DISTANCE])
        class_bias = torch.full([class_count], math.log(_CLASS_PRIOR))
        self.boxes = nn.ModuleList(_output_layer(box_channels, side_bias.repeat(4)) for _ in level_channels)
        self.classes = nn.ModuleList(_output_layer(class_channels, class_bias) for _ in level_channels)

    def forward(self, levels: Sequence[Tensor]) -> HeadOutput:
        logits = []
        for x, branch, output_layer in zip(levels, self.class_features, self.classes, strict=True):
            logits.append(output_layer(branch(x)))
        raw_distances = []
        for x, branch, output_layer in zip(levels, self.box_features, self.boxes, strict=True):
            raw_distances.append(output_layer(branch(x)))
        return HeadOutput(logits, raw_distances)


def _box_branch(in_channels: int, channels: int) -> nn.Module:
    return nn.Sequential(Conv(in_channels, channels, kernel=3), Conv(channels, channels, kernel=3))


def _class_branch(in_channels: int, channels: int) -> nn.Module:
    """Two depthwise separable convolutions."""
    return nn.Sequential(
        Conv(in_channels, in_channels, kernel=3, groups=in_channels),
        Conv(in_channels, channels),
        Conv(channels, channels, kernel=3, groups=channels),
        Conv(channels, channels),
    )


def _output_layer(in_channels: int, bias: Tensor) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, len(bias), kernel_size=1)
    layer.bias = nn.Parameter(bias.clone())
    return layer


def distances_of(raw: Tensor) -> Tensor:
    """From (..., bins) to (...), in strides."""
    bins = raw.shape[-1]
    if bins == 1:
        return raw[..., 0]
    return raw.softmax(dim=-1) @ torch.arange(bins, dtype=raw.dtype, device=raw.device)
