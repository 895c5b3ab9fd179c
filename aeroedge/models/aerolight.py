"""AeroLight: YOLOv12n's backbone, a pyramid moved one level finer, and Dynamic Feature Fusion."""

from torch import nn

from aeroedge.models.attention import DFF, a2c2f
from aeroedge.models.blocks import Conv, c3k, c3k2
from aeroedge.models.head import Head
from aeroedge.models.network import Neck, Network


def aerolight(class_count: int, *, fine_pyramid: bool, dff: bool) -> Network:
    """With both switches off it has the layout of YOLOv12n, the paper's baseline."""
    to_stride_4 = nn.Sequential(_downsample(3, 16), _downsample(16, 32), c3k2(32, 64, hidden_channels=16))
    to_stride_8 = nn.Sequential(_downsample(64, 64), c3k2(64, 128, hidden_channels=32))
    to_stride_16 = nn.Sequential(_downsample(128, 128), a2c2f(128, 128, depth=2, areas=4))
    to_stride_32 = nn.Sequential(_downsample(128, 256), a2c2f(256, 256, depth=2, areas=1))
    if fine_pyramid:
        stages = [to_stride_4, to_stride_8, to_stride_16, to_stride_32]
        stage_channels = [64, 128, 128, 256]
        level_channels = [64, 64, 64]
        strides = (4, 8, 16)
        class_channels = 32
    else:
        stages = [nn.Sequential(to_stride_4, to_stride_8), to_stride_16, to_stride_32]
        stage_channels = [128, 128, 256]
        level_channels = [64, 128, 256]
        strides = (8, 16, 32)
        class_channels = 64
    neck = Neck(stage_channels, level_channels, top_down=a2c2f, bottom_up=DFF if dff else _plain_fusion)
    head = Head(level_channels, class_count, box_channels=64, class_channels=class_channels, bins=16)
    return Network(stages, neck, head, teacher=None, strides=strides)


def _downsample(in_channels: int, out_channels: int) -> Conv:
    return Conv(in_channels, out_channels, kernel=3, stride=2)


def _plain_fusion(in_channels: int, out_channels: int) -> nn.Module:
    return c3k2(in_channels, out_channels, hidden_channels=out_channels // 2, make_unit=c3k)
