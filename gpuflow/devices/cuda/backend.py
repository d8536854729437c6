"""One worker's hold on its GPU."""

import functools
import gc
import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType

import cupy
from cupy.cuda import runtime

from gpuflow.devices import faults, nvml
from gpuflow.devices.allocation import current_allocation
from gpuflow.devices.contract import DeviceInfo, Gate, Meter, Reading
from gpuflow.devices.cuda.allocator import Allocator
from gpuflow.devices.cuda.holdings import Holdings
from gpuflow.devices.cuda.identity import identify
from gpuflow.devices.cuda.kernels import KernelRecorder
from gpuflow.devices.cuda.meter import PEAK_METHOD, CudaMeter
from gpuflow.devices.cuda.opaque import OpaqueMemory
from gpuflow.devices.cuda.rapids import Rmm
from gpuflow.devices.cuda.streams import Streams
from gpuflow.devices.cuda.upstreams import Upstreams
from gpuflow.errors import DeviceError

#: CuPy's allocator and the libraries' counters are the process's.
_one_in_process = threading.Lock()


@functools.cache
def _lasting(ordinal: int) -> tuple[Streams, Rmm]:
    """Results outlive a run, and with them the streams and the resources that they are freed on."""
    return Streams(), Rmm()


class CudaBackend:
    def __init__(self, warn: Callable[[str], None], *, kernels: bool, pool_limit_bytes: int | None) -> None:
        if not _one_in_process.acquire(blocking=False):
            raise DeviceError("only one worker in a process can use a GPU; start the workers with processes=True")
        with ExitStack() as undo:
            undo.callback(_one_in_process.release)
            self._open(undo, warn, kernels, pool_limit_bytes)
            self._undo = undo.pop_all()

    def _open(self, undo: ExitStack, warn: Callable[[str], None], kernels: bool, pool_limit_bytes: int | None) -> None:
        # Otherwise JAX takes three quarters of the device when it starts.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.arrays: ModuleType = cupy
        self.ordinal: int = runtime.getDevice()
        gpu = identify(self.ordinal, warn)
        self._sensors = nvml.Sensors(gpu, warn)
        undo.callback(self._sensors.close)
        self.streams, self._rmm = _lasting(self.ordinal)
        self._spare_stream = cupy.cuda.Stream(non_blocking=True)
        self._upstreams = Upstreams(self.ordinal, self._rmm, self.streams)
        undo.callback(self._upstreams.close)
        self.allocator = Allocator(self.ordinal, self._upstreams, self._empty_caches)
        undo.callback(self.allocator.close)
        self.follow_allocators()
        self._holdings = Holdings(self.ordinal, self.allocator.books, self._rmm, self._upstreams)
        self.opaque = OpaqueMemory(self._holdings, self._sensors, self.allocator.strays)
        self.kernels = KernelRecorder(self.ordinal, warn) if kernels else None
        if self.kernels:
            undo.callback(self.kernels.close)
        limits = (pool_limit_bytes if self._rmm.is_configured else None, self._rmm.limit_bytes)
        self.device = DeviceInfo(
            device_id=gpu.uuid,
            backend="cuda",
            host=socket.gethostname(),
            total_bytes=gpu.total_bytes or runtime.memGetInfo()[1],
            uuid=gpu.uuid if gpu.uuid.startswith(("GPU-", "MIG-")) else None,
            model=gpu.model,
            driver=nvml.driver_version(),
            compute_capability=gpu.compute_capability,
            pool_limit_bytes=min(filter(None, (*limits, cupy.get_default_memory_pool().get_limit())), default=None),
            peak_method=PEAK_METHOD,
            has_energy_counter=self._sensors.energy_j() is not None,
            is_mig_instance=gpu.uuid.startswith("MIG-"),
            allocation=current_allocation(),
            extra={
                "upstream": self.allocator.upstream_name,
                "mps": self._sensors.has_mps_clients(),
                "mig_parent": gpu.card_uuid if gpu.is_instance else None,
                "process_memory": not self.opaque.is_blind,
            },
        )

    def meter(self, limit_bytes: int | None, gate: Gate, *, watch_opaque: bool = False) -> Meter:
        return CudaMeter(self, limit_bytes, gate, watch_opaque)

    def adopt(self, value: object) -> int:
        return self._holdings.adopt(value)

    def resident_bytes(self) -> int:
        with self.allocator.books as books:
            metered_bytes = books.resident_bytes
        return metered_bytes + self.opaque.resident_bytes()

    def release_caches(self) -> None:
        gc.collect()
        with suppress(RuntimeError):  # a poisoned process can free nothing
            self._empty_caches()

    def read(self) -> Reading:
        sensors, free_bytes, held_bytes = self._sensors, None, None
        with suppress(RuntimeError):
            self.opaque.sample()
            before_bytes = self._held_bytes()
            free_bytes = self._free_bytes()
            # A block that comes or goes between the readings must not count as both free and held.
            held_bytes = min(before_bytes, self._held_bytes())
        power_w, utilisation = sensors.power_w(), sensors.utilisation()
        return Reading(free_bytes, held_bytes, power_w, utilisation, sensors.energy_j(), sensors.activity())

    def is_out_of_memory(self, error: BaseException) -> bool:
        return faults.is_out_of_memory(error)

    def is_poisoned_by(self, error: BaseException) -> bool:
        """The error's text may be another process's, or hide the cause, so CUDA itself is asked."""
        try:
            self._spare_stream.synchronize()
        except RuntimeError:
            return True
        return False

    def close(self) -> None:
        with suppress(RuntimeError):
            self._undo.close()

    def follow_allocators(self) -> None:
        """Users and libraries may replace RMM's resource and CuPy's allocator at any time."""
        if self.allocator.is_open:
            self.allocator.install(afresh=self._rmm.follow())

    def make_room_for_libraries(self, lease_bytes: int) -> None:
        """The ledger counts CuPy's cache as free, but another library cannot allocate from it."""
        if self._upstreams.cached_bytes() and self._free_bytes() < lease_bytes:
            self.streams.release_caches()
            self._upstreams.release_caches()

    def _empty_caches(self) -> None:
        self.streams.release_caches()
        self._upstreams.release_caches()
        for library in self._holdings.libraries:
            library.release_cache()

    def _held_bytes(self) -> int:
        return self._holdings.held_bytes() + self.opaque.hidden_in_tasks_bytes()

    def _free_bytes(self) -> int:
        free_bytes = self._sensors.free_bytes()
        return int(runtime.memGetInfo()[0]) if free_bytes is None else free_bytes
