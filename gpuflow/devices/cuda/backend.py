"""One worker's hold on its GPU."""

import functools
import gc
import os
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from types import ModuleType

import cupy
from cupy.cuda import runtime

from gpuflow.devices import faults, mps, nvml
from gpuflow.devices.account import Books
from gpuflow.devices.allocation import current_allocation
from gpuflow.devices.contract import DeviceInfo, Effort, Gate, Meter, Reading
from gpuflow.devices.cuda.allocator import Allocator
from gpuflow.devices.cuda.audit import Audit
from gpuflow.devices.cuda.context import Context
from gpuflow.devices.cuda.generators import restore_generators
from gpuflow.devices.cuda.holdings import Holdings
from gpuflow.devices.cuda.identity import identify
from gpuflow.devices.cuda.kernels import KernelRecorder
from gpuflow.devices.cuda.meter import PEAK_METHOD, CudaMeter
from gpuflow.devices.cuda.plans import Plans
from gpuflow.devices.cuda.rapids import Rmm
from gpuflow.devices.cuda.slot import Slot
from gpuflow.devices.cuda.upstreams import Upstreams
from gpuflow.devices.driver import installation, libraries
from gpuflow.devices.driver.accounts import loaded_meter
from gpuflow.devices.programs import MeteredGpuProgramMeter, ProgramMeter, SampledGpuProgramMeter
from gpuflow.errors import DeviceError

#: CuPy's allocator and the driver meter's slot are the process's.
_one_in_process = threading.Lock()


@functools.cache
def _lasting(ordinal: int) -> tuple[Books, Rmm, Plans, Slot]:
    """Results and running tasks outlive a run, and with them what counts them."""
    return Books(), Rmm(), Plans(), Slot(loaded_meter())


class CudaBackend:
    def __init__(
        self, warn: Callable[[str], None], *, kernels: bool, driver_meter: bool, pool_limit_bytes: int | None
    ) -> None:
        if not _one_in_process.acquire(blocking=False):
            raise DeviceError("only one worker in a process can use a GPU; start the workers with processes=True")
        with ExitStack() as undo:
            undo.callback(_one_in_process.release)
            self._warn = warn
            self._installation = _install(warn) if driver_meter else None
            self._open(undo, warn, kernels, pool_limit_bytes)
            self._undo = undo.pop_all()

    def _open(self, undo: ExitStack, warn: Callable[[str], None], kernels: bool, pool_limit_bytes: int | None) -> None:
        os.environ.update(libraries.library_settings(os.environ))
        self.arrays: ModuleType = cupy
        self.ordinal: int = runtime.getDevice()
        gpu = identify(self.ordinal, warn)
        self._sensors = nvml.Sensors(gpu, warn)
        undo.callback(self._sensors.close)
        self.context = Context(self.ordinal)
        self._context_bytes = self._installation.context_bytes if self._installation else 0

        self.driver = loaded_meter()
        if self.driver:
            self.driver.device.value = self.ordinal
            undo.callback(self.driver.beat, is_last=True)
        books, self._rmm, self.plans, self.slot = _lasting(self.ordinal)
        self._upstreams = Upstreams(self.ordinal, self._rmm)
        undo.callback(self._upstreams.close)
        release_caches = functools.partial(self.release_caches, Effort.EVERYTHING)
        self.allocator = Allocator(self.ordinal, books, self._rmm, self._upstreams, self.driver, release_caches)
        undo.callback(self.allocator.close)
        undo.callback(restore_generators)
        self.allocator.install()
        self._holdings = Holdings(books, self._rmm, self._upstreams, self.driver)
        self.audit = Audit(self._holdings, self._sensors, self.context, self._context_bytes)
        #: Whether a library that only the audit sees has kept memory, on which later tasks may draw unseen.
        self.has_kept_memory = False
        self._meters: set[CudaMeter] = set()
        self._programs: weakref.WeakSet[SampledGpuProgramMeter] = weakref.WeakSet()
        self.kernels = KernelRecorder(self.ordinal, warn) if kernels else None
        if self.kernels:
            undo.callback(self.kernels.close)
        # The driver meter counts what was cached before as no task's, and would again when a task drew on it.
        self.release_caches(Effort.POOLS)
        undo.callback(self.release_caches, Effort.POOLS)

        limits = (pool_limit_bytes if self._rmm.is_configured else None, self._rmm.limit_bytes)
        has_mps = mps.is_running(os.environ) or self._sensors.has_mps_clients()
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
            meters_tasks=self.driver is not None,
            meters_programs=self._installation is not None,
            context_bytes=self._context_bytes,
            is_exclusive_process=gpu.is_exclusive_process and not has_mps,
            is_added="GPUFLOW_ADDED_WORKER" in os.environ,
            allocation=current_allocation(),
            extra={
                "upstream": self.allocator.upstream_name,
                "mps": has_mps,
                "mig_parent": gpu.card_uuid if gpu.is_instance else None,
                "process_memory": self.audit.unexplained_bytes() is not None if self.context.exists else None,
                "driver_meter": self.driver is not None,
                "context_bytes": self._context_bytes or None,
            },
        )

    def meter(self, limit_bytes: int | None, gate: Gate, *, has_slot: bool = False) -> Meter:
        meter = CudaMeter(self, limit_bytes, gate, has_slot)
        self._meters.add(meter)
        return meter

    def forget(self, meter: CudaMeter) -> None:
        self._meters.discard(meter)

    def program_meter(self, limit_bytes: int | None, gate: Gate, device_ids: Sequence[str]) -> ProgramMeter:
        if device_ids and self.device.is_exclusive_process and self.context.exists:
            self._warn(
                f"a Python task has used {self.device.device_id}, which is in the compute mode Exclusive_Process, so "
                "programs cannot use it until that worker ends; with MPS (--mps) they can"
            )
        meter = SampledGpuProgramMeter(limit_bytes, device_ids)
        if self._installation and len(device_ids) == 1:  # one that has several has them whole
            release_caches = functools.partial(self.release_caches, Effort.POOLS)
            meter = MeteredGpuProgramMeter(limit_bytes, device_ids[0], self._installation, gate, release_caches)
        self._programs.add(meter)
        return meter

    def exempt_thread(self) -> None:
        self.allocator.exempt_thread()

    def beat(self) -> None:
        if self.driver:
            self.driver.beat()

    def begin_audit(self) -> int | None:
        if not self._context_bytes:
            runtime.free(0)  # makes the context, which would otherwise pass for the task's own memory
        return self.audit.unexplained_bytes()

    def adopt(self, value: object) -> int:
        return self._holdings.adopt(value)

    def resident_bytes(self) -> int:
        return self._holdings.resident_bytes()

    def cached_bytes(self, *, is_shared: bool) -> int:
        meters = list(self._meters)
        elsewhere_bytes = sum(each.driver_account.held_elsewhere_bytes() for each in meters if each.driver_account)
        used_bytes = self.resident_bytes() + sum(each.metered_bytes for each in meters) - elsewhere_bytes
        kept_bytes = 0 if is_shared else self._holdings.unused_pool_bytes()
        return max(self._holdings.held_bytes() - used_bytes - kept_bytes, 0)

    def release_caches(self, effort: Effort = Effort.EVERYTHING) -> None:
        accounts = [each.driver_account for each in self.slot.running]
        is_any_blocked = any(each and each.page.request_bytes for each in accounts)
        if effort is Effort.EVERYTHING and not (is_any_blocked and libraries.blocks_under_a_lock()):
            gc.collect()
        if not self.context.exists:
            return
        libraries.spare_graph_captures()
        libraries.empty_caches(is_any_blocked=is_any_blocked)
        with suppress(RuntimeError):  # a poisoned process can free nothing
            if effort is Effort.EVERYTHING:
                self.plans.release()
            if effort >= Effort.POOLS:
                self._upstreams.release_caches()
                self._rmm.release_cache()
                if self.driver:
                    # A pool gives back only what it has seen freed, but this wait would spoil a task's capture.
                    if libraries.is_any_loaded() and not self.slot.holder:
                        runtime.deviceSynchronize()
                    self.driver.trim_pools()

    def read(self) -> Reading:
        sensors, free_bytes, held_bytes = self._sensors, None, None
        with suppress(RuntimeError):
            if holder := self.slot.holder:
                holder.audit()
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
        return self.context.is_poisoned()

    def close(self) -> None:
        with suppress(RuntimeError):
            self._undo.close()

    def _held_bytes(self) -> int:
        total_bytes = self._holdings.held_bytes() - (0 if self.context.exists else self._context_bytes)
        for meter in list(self._meters):
            total_bytes += meter.sampled_bytes
            if account := meter.driver_account:
                account.count_processes()
                total_bytes += account.held_elsewhere_bytes()
        return total_bytes + sum(program.held_bytes() for program in self._programs)

    def _free_bytes(self) -> int:
        free_bytes = self._sensors.free_bytes()
        return int(runtime.memGetInfo()[0]) if free_bytes is None else free_bytes


def _install(warn: Callable[[str], None]) -> installation.Installation | None:
    try:
        installed = installation.install()
    except DeviceError as error:
        if installation.FAULT_VARIABLE not in os.environ:
            warn(installation.fallback_warning(error))
        return None
    if loaded_meter() is None:
        warn(
            "the workers have not loaded the driver meter, so their PyTorch, JAX, cuDF and Numba tasks are sampled and "
            f"not limited; {installation.HOW_TO_ENABLE}"
        )
    return installed
