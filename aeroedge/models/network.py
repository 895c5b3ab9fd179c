"""What both detectors are made of: backbone stages, a PAN-FPN neck, and one or two heads."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from aeroedge.core.contract import DISTANCES, LOGITS
from aeroedge.models.blocks import Conv
from aeroedge.models.head import Head, distances_of

Fusion = Callable[[int, int], nn.Module]  # makes a block from its input and output widths


class Neck(nn.Module):
    """Top-down from the coarsest map to the finest, then bottom-up for as many levels as `widths` has.

    `inputs` are the widths of the backbone's maps, and `widths` those of the results; both run from fine to coarse.
    """

    def __init__(self, inputs: Sequence[int], widths: Sequence[int], top_down: Fusion, bottom_up: Fusion) -> None:
        super().__init__()
        sent_down = [*widths[: len(inputs) - 1], inputs[-1]]
        self.top_down = nn.ModuleList(
            top_down(above + lateral, width)
            for lateral, (width, above) in zip(inputs, pairwise(sent_down), strict=False)
        )
        self.shrink = nn.ModuleList(Conv(width, width, 3, 2) for width in widths[:-1])
        self.bottom_up = nn.ModuleList(
            bottom_up(below + lateral, width)
            for lateral, (below, width) in zip(sent_down[1:], pairwise(widths), strict=False)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        maps = list(maps)
        for level in reversed(range(len(self.top_down))):
            above = F.interpolate(maps[level + 1], scale_factor=2)
            maps[level] = self.top_down[level](torch.cat([above, maps[level]], 1))
        levels = maps[:1]
        for shrink, fuse, lateral in zip(self.shrink, self.bottom_up, maps[1:], strict=False):
            levels.append(fuse(torch.cat([shrink(levels[-1]), lateral], 1)))
        return levels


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
        self.neck, self.head, self.teacher = neck, head, teacher
        self.strides, self.needs_nms = strides, teacher is None

    def features(self, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return self.neck(maps)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """The tensors of core/contract.py."""
        logits, raw = (torch.cat([x.flatten(2) for x in maps], 2) for maps in self.head(self.features(images)))
        return {LOGITS: logits, DISTANCES: distances_of(raw.unflatten(1, (4, -1)).transpose(2, 3))}

    def for_inference(self) -> "Network":
        """Fold the batch norms away. The network cannot be trained or saved afterwards."""
        for module in list(self.eval().modules()):
            if isinstance(module, Conv):
                module.fold_norm()
        return self
