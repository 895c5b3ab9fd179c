"""Where a frame's time goes on the CPU. gpu_stages.py has the same for a GPU."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from aeroedge.core.contract import IMAGES
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import EngineFolder
from aeroedge.runtime.backends.select import host_loader
from aeroedge.runtime.decode import DecodeOptions, Decoder
from aeroedge.runtime.preprocess import Preprocessor

BARE = "Bare network"


class CpuStages:
    def __init__(self, folder: EngineFolder, frames: Sequence[Frame], options: DecodeOptions) -> None:
        contract, self._frames = folder.manifest.contract, frames
        self._images = np.zeros(contract.shapes[IMAGES], np.float32)
        self._preprocess, self._decode = Preprocessor(contract.input, self._images[:1]), Decoder(contract, options)
        self._network = host_loader(folder.manifest.backend, folder, folder.network)()
        self._preprocess(frames[0])
        self.beside: dict[str, Callable[[int], object]] = {BARE: lambda _: self._network(self._images)}

    def time_ms(self, number: int) -> dict[str, float]:
        marks = [time.perf_counter()]
        box = self._preprocess(self._frames[number % len(self._frames)])
        marks.append(time.perf_counter())
        logits, distances = self._network(self._images)
        marks.append(time.perf_counter())
        self._decode(logits[0], distances[0], box)
        marks.append(time.perf_counter())
        return dict(zip(("preprocess", "network", "decode"), (np.diff(marks) * 1e3).tolist(), strict=True))
