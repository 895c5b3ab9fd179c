"""What both detectors are made of: backbone stages, a PAN-FPN neck, and one or two heads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from aeroedge.core.contract import DISTANCES, LOGITS
from aeroedge.models.blocks import Conv
from aeroedge.models.head import Head, distances_of

Fusion = Callable[[int, int], nn.Module]  # makes a block from its numbers of input and output channels


class Neck(nn.Module):
    """Top-down from the coarsest map to the finest, then bottom-up for as many levels as `out_channels` has.

    `in_channels` are those of the backbone's maps. Both lists run from fine to coarse.
    """

    def __init__(
        self, in_channels: Sequence[int], out_channels: Sequence[int], top_down: Fusion, bottom_up: Fusion
    ) -> None:
        super().__init__()
        coarsest = len(in_channels) - 1
        # Each map's channels after the top-down pass, which leaves the coarsest as it is.
        mid_channels = [*out_channels[:coarsest], in_channels[coarsest]]
        self.top_down = nn.ModuleList(
            top_down(mid_channels[level + 1] + in_channels[level], mid_channels[level]) for level in range(coarsest)
        )
        self.shrink = nn.ModuleList(Conv(channels, channels, kernel=3, stride=2) for channels in out_channels[:-1])
        self.bottom_up = nn.ModuleList(
            bottom_up(out_channels[level - 1] + mid_channels[level], out_channels[level])
            for level in range(1, len(out_channels))
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        maps = list(maps)
        for level in reversed(range(len(self.top_down))):
            upsampled = F.interpolate(maps[level + 1], scale_factor=2)
            maps[level] = self.top_down[level](torch.cat([upsampled, maps[level]], dim=1))
        outputs = [maps[0]]
        for shrink, fuse, lateral in zip(self.shrink, self.bottom_up, maps[1:], strict=False):
            downsampled = shrink(outputs[-1])
            outputs.append(fuse(torch.cat([downsampled, lateral], dim=1)))
        return outputs


class Network(nn.Module):
    """Takes (batch, 3, height, width) RGB from 0 to 1, with sides that are multiples of 32.

    Every stage feeds the neck. `head` makes the detections. A network that needs no NMS also has a `teacher`:
    a one-to-many head that trains the features, and is not exported.
    """

    def __init__(
        self, stages: Sequence[nn.Module], neck: Neck, head: Head, teacher: Head | None, strides: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.neck = neck
        self.head = head
        self.teacher = teacher
        self.strides = strides
        self.needs_nms = teacher is None

    def features(self, x: Tensor) -> list[Tensor]:
        """The neck's maps, one for each of `strides`."""
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return self.neck(maps)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """The tensors of core/contract.py."""
        output = self.head(self.features(images))
        logits = _concat_levels(output.logits)
        raw_distances = _concat_levels(output.raw_distances)
        bins_last = raw_distances.unflatten(1, (4, -1)).transpose(2, 3)  # (batch, 4, cells, bins)
        return {LOGITS: logits, DISTANCES: distances_of(bins_last)}

    def for_inference(self) -> "Network":
        """Fold the batch norms away. The network cannot be trained or saved afterwards."""
        self.eval()
        convs = [module for module in self.modules() if isinstance(module, Conv)]
        for conv in convs:
            conv.fold_norm()
        return self


def _concat_levels(maps: Sequence[Tensor]) -> Tensor:
    """From each level's (batch, channels, h, w) to (batch, channels, cells)."""
    return torch.cat([level.flatten(2) for level in maps], dim=2)
