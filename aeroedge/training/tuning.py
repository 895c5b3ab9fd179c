"""Settings of the process that make training faster."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def tuned_for_training(device: torch.device) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
