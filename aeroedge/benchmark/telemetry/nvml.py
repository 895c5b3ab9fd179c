"""A desktop card's sensors. NVML starts on a Jetson too, but reads nothing there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aeroedge.benchmark.report import Reading
from aeroedge.core.errors import require

_FOR_HEAT = 0x20 | 0x40  # the clock reasons SwThermalSlowdown and HwThermalSlowdown


@contextmanager
def nvml_sensor(pci_bus_id: str) -> Iterator[Callable[[], Reading] | None]:
    """The card is found by its bus, since NVML and CUDA number cards differently. None if NVML cannot reach it."""
    nvml = require("pynvml", "benchmark")

    def ask(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except nvml.NVMLError:
            return None

    def read() -> Reading:
        power_mw, energy_mj, memory, load, reasons = (
            ask(function, card)
            for function in (
                nvml.nvmlDeviceGetPowerUsage,
                nvml.nvmlDeviceGetTotalEnergyConsumption,
                nvml.nvmlDeviceGetMemoryInfo,
                nvml.nvmlDeviceGetUtilizationRates,
                nvml.nvmlDeviceGetCurrentClocksThrottleReasons,
            )
        )
        heat_c = ask(nvml.nvmlDeviceGetTemperature, card, nvml.NVML_TEMPERATURE_GPU)
        return Reading(
            watts=power_mw and power_mw / 1000,
            energy_j=energy_mj and energy_mj / 1000,
            temperatures_c={} if heat_c is None else {"gpu": heat_c},
            gpu_mhz=ask(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_SM),
            gpu_load=load and load.gpu / 100,
            gpu_memory_mb=memory and memory.used / 1e6,
            throttled=None if reasons is None else bool(reasons & _FOR_HEAT),
        )

    ask(nvml.nvmlInit)
    try:
        card = ask(nvml.nvmlDeviceGetHandleByPciBusId, pci_bus_id)
        yield read if card else None
    finally:
        ask(nvml.nvmlShutdown)
