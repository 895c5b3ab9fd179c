"""AeroLight: YOLOv12n's backbone, a pyramid moved one level finer, and Dynamic Feature Fusion."""

from torch import nn

from aeroedge.models.attention import DFF, a2c2f
from aeroedge.models.blocks import Conv, c3k, c3k2
from aeroedge.models.head import Head
from aeroedge.models.network import Neck, Network


def aerolight(class_count: int, fine_pyramid: bool, dff: bool) -> Network:
    """With both switches off it has the layout of YOLOv12n, the paper's baseline."""
    stages: list[nn.Module] = [
        nn.Sequential(Conv(3, 16, 3, 2), Conv(16, 32, 3, 2), c3k2(32, 64, 16)),
        nn.Sequential(Conv(64, 64, 3, 2), c3k2(64, 128, 32)),
        nn.Sequential(Conv(128, 128, 3, 2), a2c2f(128, 128, depth=2, areas=4)),
        nn.Sequential(Conv(128, 256, 3, 2), a2c2f(256, 256, depth=2, areas=1)),
    ]
    if fine_pyramid:
        inputs, widths, strides = [64, 128, 128, 256], [64, 64, 64], (4, 8, 16)
    else:
        inputs, widths, strides = [128, 128, 256], [64, 128, 256], (8, 16, 32)
        stages[:2] = [nn.Sequential(*stages[:2])]
    neck = Neck(inputs, widths, top_down=a2c2f, bottom_up=DFF if dff else _plain_fusion)
    head = Head(widths, class_count, box_width=64, class_width=32 if fine_pyramid else 64, bins=16)
    return Network(stages, neck, head, None, strides)


def _plain_fusion(inputs: int, outputs: int) -> nn.Module:
    return c3k2(inputs, outputs, outputs // 2, c3k)
