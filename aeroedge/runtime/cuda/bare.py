"""A GPU network without preprocessing or decoding. A build checks it, and a benchmark takes its time as the floor."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.manifest import EngineFolder, StoredNetwork
from aeroedge.runtime.backends.base import DeviceNetwork
from aeroedge.runtime.backends.select import device_loader, open_device
from aeroedge.runtime.cuda.driver import call, current, new_stream, new_waiter
from aeroedge.runtime.cuda.memory import tensor_memory
from aeroedge.runtime.cuda.replay import Replay


class BareNetwork:
    """Calling it is calling a HostNetwork: NumPy arrays go in and come out."""

    def __init__(self, owner: ExitStack, network: DeviceNetwork, contract: Contract) -> None:
        self.network = network
        self._contract = contract
        self._stream = new_stream(owner)
        self._wait = new_waiter(owner, self._stream)
        self._tensors = tensor_memory(owner, contract)
        self._upload(np.zeros(contract.shapes[IMAGES]))
        self._enqueue = network.bind(self._tensors, self._stream)
        self._replay = Replay(owner, self._stream, [self._enqueue], capturable=network.capturable)

    def run(self) -> None:
        """Run once on the last input, and wait."""
        self._replay.launch()
        self._wait()

    def run_uncaptured(self) -> None:
        """The same without the CUDA graph, so that a profiler sees each layer."""
        self._enqueue()
        self._wait()

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        self._upload(images)
        self._replay.launch()
        outputs = []
        for name in (LOGITS, DISTANCES):
            output = np.empty(self._contract.shapes[name], self._contract.dtypes[name])
            call(cu.cuMemcpyDtoHAsync, output.ctypes.data, self._tensors[name], output.nbytes, self._stream)
            outputs.append(output)
        self._wait()
        return outputs

    def _upload(self, images: np.ndarray) -> None:
        images = np.ascontiguousarray(images, self._contract.dtypes[IMAGES])
        call(cu.cuMemcpyHtoDAsync, self._tensors[IMAGES], images.ctypes.data, images.nbytes, self._stream)
        self._wait()


@contextmanager
def bare_network(folder: EngineFolder, stored: StoredNetwork | None = None) -> Iterator[BareNetwork]:
    """One of the folder's networks, on its own GPU backend. Its context stays current on this thread throughout."""
    backend = folder.manifest.backend
    stored = stored or folder.network
    device = open_device(backend)
    load_network = device_loader(backend, folder, stored, device)
    with current(device.context), ExitStack() as owner, closing(load_network()) as network:
        yield BareNetwork(owner, network, stored.contract)
