"""Aero-YOLO26: ghost bottlenecks with channel attention, heads at strides 4, 8 and 16, and no NMS."""

from functools import partial

from torch import nn

from aeroedge.models.blocks import SPPF, Conv, c2f_ghost_eca
from aeroedge.models.head import Head
from aeroedge.models.network import Neck, Network


def aero_yolo26(
    class_count: int, width: int, depths: tuple[int, ...], ghost: bool, eeca: bool, slim_sppf: bool
) -> Network:
    """`width` is the stem's; `depths` count the bottlenecks at strides 2, 4, 8 and 16, then in each neck block."""
    c2f = partial(c2f_ghost_eca, ghost=ghost, eeca=eeca)

    def stage(inputs: int, depth: int) -> list[nn.Module]:
        return [Conv(inputs, 2 * inputs, 3, 2), c2f(2 * inputs, 2 * inputs, depth)]

    stages = [
        nn.Sequential(Conv(3, width, 3), *stage(width, depths[0]), *stage(2 * width, depths[1])),
        nn.Sequential(*stage(4 * width, depths[2])),
        nn.Sequential(*stage(8 * width, depths[3]), SPPF(16 * width, slim_sppf)),
    ]
    widths = [4 * width, 8 * width, 16 * width]
    fuse = partial(c2f, depth=depths[4])
    head, teacher = (Head(widths, class_count, box_width=2 * width, class_width=4 * width, bins=1) for _ in range(2))
    return Network(stages, Neck(widths, widths, fuse, fuse), head, teacher, strides=(4, 8, 16))
