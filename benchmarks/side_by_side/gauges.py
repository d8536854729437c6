"""Peak memory and energy of one run, measured alike for every policy and without gpuflow's own meters."""

import gc
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pynvml
from distributed import Client

_SAMPLE_INTERVAL_S = 0.005


class Usage(NamedTuple):
    peak_bytes: int | None
    energy_j: float | None


class HostGauge:
    """The rise of the worker's resident memory, by the kernel's high-water mark: no spike is too short for it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._before_bytes = sum(client.run(_reset_high_water_mark).values())

    def stop(self) -> Usage:
        return Usage(max(sum(self._client.run(_high_water_bytes).values()) - self._before_bytes, 0), None)


def _reset_high_water_mark() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return _high_water_bytes()


def _high_water_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class GpuGauge:
    """The rise of the whole card's used memory, caches included, sampled through NVML; and its energy counter."""

    def __init__(self, uuid: str) -> None:
        pynvml.nvmlInit()
        self._device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._used_bytes: list[int] = []
        self._sample()
        self._before_j = self._energy_j()
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._sampler.start()

    def stop(self) -> Usage:
        after_j = self._energy_j()
        self._stopped.set()
        self._sampler.join()
        self._sample()
        pynvml.nvmlShutdown()
        peak_bytes = max(self._used_bytes) - self._used_bytes[0] if self._used_bytes else None
        # A counter that has not moved has not been updated yet.
        has_energy = self._before_j is not None and after_j is not None and after_j > self._before_j
        return Usage(peak_bytes, after_j - self._before_j if has_energy else None)  # type: ignore[operator]

    def _keep_sampling(self) -> None:
        while not self._stopped.wait(_SAMPLE_INTERVAL_S):
            self._sample()

    def _sample(self) -> None:
        with suppress(pynvml.NVMLError):
            self._used_bytes.append(pynvml.nvmlDeviceGetMemoryInfo(self._device).used)

    def _energy_j(self) -> float | None:
        try:
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._device)) / 1000
        except pynvml.NVMLError:
            return None


def release_caches(on_gpu: bool) -> None:
    """On a worker, between runs: what one run cached must not hide the next one's memory, nor crowd another cluster."""
    gc.collect(1 if on_gpu else 2)  # a GPU's time is too short for the full one
    if on_gpu and (cupy := sys.modules.get("cupy")):
        cupy.get_default_memory_pool().free_all_blocks()
    if on_gpu and (torch := sys.modules.get("torch")):
        torch.cuda.empty_cache()
