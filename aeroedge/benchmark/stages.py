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
        contract = folder.manifest.contract
        self._frames = frames
        self._images = np.zeros(contract.shapes[IMAGES], np.float32)
        self._preprocess = Preprocessor(contract.input, self._images[:1])
        self._decode = Decoder(contract, options)
        self._network = host_loader(folder.manifest.backend, folder, folder.network)()
        self._preprocess(frames[0])
        # Calls to time beside the whole frame, by their titles in the report.
        self.beside: dict[str, Callable[[int], object]] = {BARE: lambda _: self._network(self._images)}

    def time_ms(self, number: int) -> dict[str, float]:
        frame = self._frames[number % len(self._frames)]
        started_s = time.perf_counter()
        letterbox = self._preprocess(frame)
        preprocessed_s = time.perf_counter()
        logits, distances = self._network(self._images)
        inferred_s = time.perf_counter()
        self._decode(logits[0], distances[0], letterbox)
        decoded_s = time.perf_counter()
        return {
            "preprocess": (preprocessed_s - started_s) * 1e3,
            "network": (inferred_s - preprocessed_s) * 1e3,
            "decode": (decoded_s - inferred_s) * 1e3,
        }
