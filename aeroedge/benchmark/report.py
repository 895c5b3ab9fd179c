"""What a benchmark measures, as report.json holds it. None always means unavailable. docs/formats.md describes it."""

from pathlib import Path

import msgspec
import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.files import read_versioned

FORMAT_VERSION = 1


class Reading(msgspec.Struct, kw_only=True, omit_defaults=True):
    time_s: float = 0.0
    watts: float | None = None  # of the whole module, or the whole card
    rails_w: dict[str, float] = {}
    energy_j: float | None = None  # a counter
    temperatures_c: dict[str, float] = {}
    cpu_mhz: float | None = None  # of the fastest core
    gpu_mhz: float | None = None
    gpu_load: float | None = None  # from 0 to 1
    gpu_memory_mb: float | None = None
    throttled: bool | None = None  # for heat, as the driver says
    process_mb: float | None = None


class Spread(msgspec.Struct, frozen=True):
    """Percentiles of a latency."""

    p50_ms: float
    p90_ms: float
    p99_ms: float
    worst_ms: float

    @classmethod
    def of(cls, times_ms: np.ndarray | list[float]) -> "Spread":
        return cls(*np.percentile(times_ms, [50, 90, 99, 100]).round(4).tolist())


class Load(msgspec.Struct, frozen=True):
    """A stretch of the run, and what the sensors read in it."""

    start_s: float
    end_s: float
    watts: float | None
    rails_w: dict[str, float]
    hottest_c: float | None
    cpu_mhz: float | None
    gpu_mhz: float | None


class Paced(msgspec.Struct, frozen=True):
    """A camera that keeps only its newest frame. Age runs from when a frame was due to when its boxes came."""

    frames: int
    dropped: int
    late: int  # their boxes came after the next frame was due
    age: Spread


class Window(msgspec.Struct, frozen=True):
    """A stretch of a soak test, and its median latency."""

    end_s: float
    p50_ms: float


class Startup(msgspec.Struct, frozen=True):
    first_boxes_s: float
    process_mb: float
    gpu_mb: float | None
    shared_pool_mb: float | None  # on a Jetson: the fall in available memory, which the GPU draws on too


class FocusResult(msgspec.Struct, frozen=True):
    share_of_all_tiles: float | None  # of the objects that a search of all tiles finds, the share that focus shows
    longest_unseen_s: float


class Result(msgspec.Struct, kw_only=True):
    """One engine's figures. It is filled in step by step, so that an interrupted run keeps what it has."""

    name: str
    ran_with: str
    size_hw: tuple[int, int]
    engine_mb: float
    cpu_fallback: bool = False  # it ran on the CPU only because the machine has no GPU
    times_ms: list[float] = []
    latency: Spread | None = None
    beside_ms: dict[str, float] = {}  # medians: the bare network, and other ways in for a frame
    stages_ms: dict[str, float] = {}
    passes: float | None = None  # a frame, in tiles. The two above are then of one pass.
    focus: FocusResult | None = None
    result_bytes_per_s: float | None = None
    fps: float | None = None
    flat_out: Load | None = None
    paced: Paced | None = None
    paced_load: Load | None = None
    startup: Startup | None = None
    map50: float | None = None
    map50_95: float | None = None
    soak: list[Window] = []
    soak_load: Load | None = None

    @property
    def ran_on_gpu(self) -> bool:
        return "upload" in self.stages_ms

    @property
    def watts(self) -> float | None:
        return self.flat_out.watts if self.flat_out else None


class Machine(msgspec.Struct, frozen=True):
    name: str
    details: dict[str, str]  # the system, JetPack, and the libraries' versions
    power_mode: str | None
    sensors: str


class Run(msgspec.Struct, kw_only=True):
    machine: Machine
    date: str
    command: str
    frames: str
    camera_fps: float
    results: list[Result]
    idle: Load | None = None
    readings: list[Reading] = []
    sampling_share: float | None = None  # of one core
    interrupted: bool = False
    note: str = ""  # shown at the top of the report


class Report(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    runs: list[Run]
    over_budget: list[str] = []

    def numbered(self) -> list[tuple[str, Run, Result]]:
        """Every engine of every run, under a title of its own."""
        titled: list[tuple[str, Run, Result]] = []
        for run in self.runs:
            for result in run.results:
                title = f"{len(titled) + 1}. {result.name}"
                if len(self.runs) > 1:
                    title += f" on {run.machine.name}"
                titled.append((title, run, result))
        return titled


def read_report(path: Path) -> Report:
    return read_versioned(path, Report, FORMAT_VERSION, InputError, "Give a report.json from aeroedge benchmark.")
