"""A desktop card's sensors. NVML starts on a Jetson too, but reads nothing there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aeroedge.benchmark.report import Reading
from aeroedge.core.errors import require

_THERMAL_REASONS = 0x20 | 0x40  # the clock reasons SwThermalSlowdown and HwThermalSlowdown


@contextmanager
def nvml_sensor(pci_bus_id: str) -> Iterator[Callable[[], Reading] | None]:
    """The card is found by its bus, since NVML and CUDA number cards differently. None if NVML cannot reach it."""
    nvml = require("pynvml", "benchmark")

    def ask(function: Callable[..., Any], *arguments: Any) -> Any:
        """None where this card has no such sensor."""
        try:
            return function(*arguments)
        except nvml.NVMLError:
            return None

    def read() -> Reading:
        power_mw = ask(nvml.nvmlDeviceGetPowerUsage, card)
        energy_mj = ask(nvml.nvmlDeviceGetTotalEnergyConsumption, card)
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, card)
        load = ask(nvml.nvmlDeviceGetUtilizationRates, card)
        throttle_reasons = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, card)
        temperature_c = ask(nvml.nvmlDeviceGetTemperature, card, nvml.NVML_TEMPERATURE_GPU)
        return Reading(
            watts=None if power_mw is None else power_mw / 1000,
            energy_j=None if energy_mj is None else energy_mj / 1000,
            temperatures_c={} if temperature_c is None else {"gpu": temperature_c},
            gpu_mhz=ask(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_SM),
            gpu_load=None if load is None else load.gpu / 100,
            gpu_memory_mb=None if memory is None else memory.used / 1e6,
            throttled=None if throttle_reasons is None else bool(throttle_reasons & _THERMAL_REASONS),
        )

    ask(nvml.nvmlInit)
    try:
        card = ask(nvml.nvmlDeviceGetHandleByPciBusId, pci_bus_id)
        yield read if card else None
    finally:
        ask(nvml.nvmlShutdown)
