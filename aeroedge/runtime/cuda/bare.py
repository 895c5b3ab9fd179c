"""A GPU network with nothing around it: what a build checks, and the floor that a benchmark compares with."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.manifest import EngineFolder
from aeroedge.runtime.backends.base import DeviceNetwork
from aeroedge.runtime.backends.select import device_network, open_device
from aeroedge.runtime.cuda.driver import call, current, new_stream
from aeroedge.runtime.cuda.memory import tensor_memory
from aeroedge.runtime.cuda.replay import Replay


class BareNetwork:
    def __init__(self, owner: ExitStack, network: DeviceNetwork, contract: Contract) -> None:
        self._shapes = contract.shapes
        self._stream = new_stream(owner)
        self._tensors = tensor_memory(owner, contract)
        self._upload(np.zeros(contract.shapes[IMAGES], np.float32))
        self._replay = Replay(owner, self._stream, [network.bind(self._tensors, self._stream)], network.capturable)

    def run(self) -> None:
        """Run once on the last input, and wait."""
        self._replay.launch()
        call(cu.cuStreamSynchronize, self._stream)

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        self._upload(np.ascontiguousarray(images, np.float32))
        self._replay.launch()
        outputs = {name: np.empty(self._shapes[name], np.float32) for name in (LOGITS, DISTANCES)}
        for name, output in outputs.items():
            call(cu.cuMemcpyDtoHAsync, output.ctypes.data, self._tensors[name], output.nbytes, self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        return list(outputs.values())

    def _upload(self, images: np.ndarray) -> None:
        call(cu.cuMemcpyHtoDAsync, self._tensors[IMAGES], images.ctypes.data, images.nbytes, self._stream)
        call(cu.cuStreamSynchronize, self._stream)


@contextmanager
def bare_network(folder: EngineFolder) -> Iterator[BareNetwork]:
    """The folder's network on its own GPU backend. Its context stays current on this thread throughout."""
    backend = folder.manifest.backend
    device = open_device(backend)
    load = device_network(backend, folder, device)
    with current(device.context), ExitStack() as owner, closing(load()) as network:
        yield BareNetwork(owner, network, folder.manifest.contract)
