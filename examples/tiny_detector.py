"""A detector small enough to read, in the form that aeroedge takes from any PyTorch user.

aeroedge build-engine examples/tiny_detector.py:TinyDetector --weights tiny.safetensors --size 640x384
"""

import torch
from torch import nn


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class TinyDetector(nn.Module):
    class_names = ("car", "truck")
    strides = (8,)
    needs_nms = True

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(block(3, 8, 2), block(8, 16, 2), block(16, 32, 2), block(32, 32), block(32, 32))
        self.classes = nn.Conv2d(32, len(self.class_names), 1)
        self.boxes = nn.Conv2d(32, 4, 1)
        nn.init.constant_(self.classes.bias, -4)  # most cells are empty

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.body(images)
        return {
            "logits": self.classes(features).flatten(2),  # (batch, classes, cells)
            "distances": self.boxes(features).flatten(2),  # (batch, 4, cells): left, top, right, bottom, in strides
        }
