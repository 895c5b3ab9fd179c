"""The processes that train together: one, or those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from aeroedge.core.errors import DeviceError
from aeroedge.models.detector import choose_device

_TIMEOUT = timedelta(hours=2)  # the others wait while the main process validates
_MAX_LOADER_THREADS = 16
_RESERVED_CORES = 2  # of each process's share, which its loader threads leave free


@dataclass(frozen=True)
class World:
    """This process's device, its rank, and the number of processes."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """The main process alone keeps the time, validates, and writes to the run's folder."""
        return self.rank == 0

    @property
    def loader_threads(self) -> int:
        if self.device.type == "cpu":
            return 1  # the network needs the cores
        local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        cores_each = (os.cpu_count() or 1) // local_processes
        return max(1, min(cores_each - _RESERVED_CORES, _MAX_LOADER_THREADS))

    def broadcast(self, value: float) -> float:
        """The main process's value. Every process must call it."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64)  # on the CPU, so that reading it waits for no GPU
        distributed.broadcast(shared, src=0)
        return shared.item()


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    """A process group that the caller has set up is used, and left open."""
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        gpu_count = torch.cuda.device_count()
        if device.index >= gpu_count:
            raise DeviceError(
                f"There are more processes here than the {gpu_count} GPUs. Use --nproc-per-node {gpu_count}"
            )
        torch.cuda.set_device(device)
    owns_group = not distributed.is_initialized()
    if owns_group:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield World(device, rank=distributed.get_rank(), size=distributed.get_world_size())
    finally:
        if owns_group:
            distributed.destroy_process_group()
