"""What the workers that gpuflow starts on one machine's GPUs have in common."""

import os
from collections.abc import Sequence
from contextlib import suppress

import dask.config
import psutil
from distributed import Nanny

from gpuflow.devices import mps, nvml
from gpuflow.devices.discovery import able_to_compute
from gpuflow.devices.driver import enable_driver_meter
from gpuflow.devices.node import node_limits
from gpuflow.devices.nvml import Gpu
from gpuflow.errors import DeviceError
from gpuflow.launch.mps import MpsDaemon

#: Workers are added while the processes take less than this share of their RAM, at which Dask begins to spill.
RAM_SHARE = 0.6


class GpuNode:
    """It turns the driver meter on, and starts MPS if asked. Close it once its workers have ended."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        used_count: int,
        workers_per_device: int | None,
        *,
        wants_mps: bool,
        has_rmm_pool: bool = False,
    ) -> None:
        """`used_count` of the GPUs get workers. With `workers_per_device` None, tasks decide how many."""
        self.has_rmm_pool = has_rmm_pool
        self.cores_per_gpu = node_limits().cores / used_count
        #: By the nanny of each added worker, the RAM that its process is expected to take.
        self.promised_bytes: dict[Nanny, int] = {}
        self._is_elastic = workers_per_device is None and not has_rmm_pool
        has_sites_mps = mps.is_running(os.environ)
        self.has_mps = wants_mps or has_sites_mps
        self._unshareable = set() if self.has_mps else {gpu.uuid for gpu in gpus if gpu.is_exclusive_process}
        if (workers_per_device or 1) > 1 and self._unshareable:
            raise DeviceError(
                f"GPU {min(self._unshareable)} is in Exclusive_Process mode, so {workers_per_device} workers can share "
                "it only through MPS; give --mps or mps=True, or ask for one worker on each GPU"
            )
        # Its proof needs a context, which a card in Exclusive_Process mode refuses once an MPS server has it.
        with dask.config.set({"gpuflow.backend": "cuda"}):
            enable_driver_meter()
        self._daemon = MpsDaemon([gpu.uuid for gpu in gpus]) if wants_mps and not has_sites_mps else None
        self._served = {gpu.uuid for gpu in gpus}

    def close(self) -> None:
        if self._daemon:
            self._daemon.close()

    def may_add_workers(self, visible_devices: str) -> bool:
        return self._is_elastic and not any(gpu.uuid in self._unshareable for gpu in gpus_named(visible_devices)[:1])

    def worker_variables(self, visible_devices: str) -> dict[str, str]:
        if not self.has_mps:
            return {}
        uuids = [gpu.uuid for gpu in gpus_named(visible_devices) if gpu.uuid in self._served]
        return {**(self._daemon.variables if self._daemon else {}), "CUDA_VISIBLE_DEVICES": ",".join(uuids)}

    def ram_room_bytes(self) -> int:
        """For one more worker, once those that were added have grown as expected."""
        owed_bytes = sum(max(0, size - rss_bytes(nanny.pid)) for nanny, size in self.promised_bytes.items())
        own = psutil.Process()
        taken_bytes = sum(rss_bytes(process.pid) for process in (own, *own.children(recursive=True)))
        own_room_bytes = RAM_SHARE * node_limits().ram_bytes - taken_bytes
        free_bytes = min(RAM_SHARE * psutil.virtual_memory().available, own_room_bytes)
        return int(free_bytes - owed_bytes)


def gpus_named(visible_devices: str) -> list[Gpu]:
    """In a list that dask-cuda has made, which has indices or UUIDs."""
    cards, gpus = nvml.cards(), []
    for name in map(str.strip, visible_devices.split(",")):
        if name.isdecimal():
            matches = cards[int(name) : int(name) + 1]
        else:
            matches = [gpu for gpu in (*cards, *able_to_compute(cards)) if name and gpu.uuid.startswith(name)]
        gpus += able_to_compute(matches)[:1]
    return gpus


def rss_bytes(pid: int | None) -> int:
    """0 for a process that has ended, or has yet to start."""
    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss) if pid else 0
    return 0
