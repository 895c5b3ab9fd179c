"""Aero-YOLO26: ghost bottlenecks with channel attention, heads at strides 4, 8 and 16, and no NMS."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from aeroedge.models.blocks import SPPF, Conv, c2f_ghost_eca
from aeroedge.models.head import Head
from aeroedge.models.network import Neck, Network


def aero_yolo26(
    class_count: int,
    *,
    width: int,
    backbone_depths: Sequence[int],
    neck_depth: int,
    ghost: bool,
    eeca: bool,
    slim_sppf: bool,
    nms: bool,
) -> Network:
    """`width` is the stem's channels. Depths count bottlenecks; the backbone's are at strides 2, 4, 8 and 16.

    With `nms` there is one head, which is trained one-to-many. The deployed layers are the same either way.
    """
    c2f = partial(c2f_ghost_eca, ghost=ghost, eeca=eeca)

    def downsample(in_channels: int, depth: int) -> list[nn.Module]:
        out_channels = 2 * in_channels
        return [Conv(in_channels, out_channels, kernel=3, stride=2), c2f(out_channels, out_channels, depth)]

    stem = Conv(3, width, kernel=3)
    to_stride_2 = downsample(width, backbone_depths[0])
    to_stride_4 = downsample(2 * width, backbone_depths[1])
    to_stride_8 = downsample(4 * width, backbone_depths[2])
    to_stride_16 = downsample(8 * width, backbone_depths[3])
    stages = [
        nn.Sequential(stem, *to_stride_2, *to_stride_4),
        nn.Sequential(*to_stride_8),
        nn.Sequential(*to_stride_16, SPPF(16 * width, slim=slim_sppf)),
    ]
    channels = [4 * width, 8 * width, 16 * width]

    # Layers draw their first weights as they are made, so another order here would change what a seed gives.
    make_head = partial(Head, channels, class_count, box_channels=2 * width, class_channels=4 * width, bins=1)
    head = make_head()
    teacher = None if nms else make_head()
    fusion = partial(c2f, depth=neck_depth)
    neck = Neck(channels, channels, top_down=fusion, bottom_up=fusion)
    return Network(stages, neck, head, teacher=teacher, strides=(4, 8, 16))
