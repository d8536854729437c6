"""One worker's hold on its GPU."""

import functools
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
from gpuflow.devices.account import AllocationTracker
from gpuflow.devices.contract import DeviceInfo, Effort, Entry, Gate, Meter, ProgramMeter, Telemetry
from gpuflow.devices.cuda.allocator import Allocator
from gpuflow.devices.cuda.audit import Audit
from gpuflow.devices.cuda.caches import Caches, FftPlans
from gpuflow.devices.cuda.context import Context
from gpuflow.devices.cuda.generators import RandomGenerators
from gpuflow.devices.cuda.identity import identify
from gpuflow.devices.cuda.kernels import KernelRecorder
from gpuflow.devices.cuda.meter import PEAK_METHOD, CudaMeter, SharedParts
from gpuflow.devices.cuda.rapids import Rmm
from gpuflow.devices.cuda.slot import Slot, Tenant
from gpuflow.devices.cuda.upstreams import Upstreams
from gpuflow.devices.cuda.usage import ProcessUsage
from gpuflow.devices.discovery import current_allocation
from gpuflow.devices.driver import installation, libraries
from gpuflow.devices.driver.accounts import loaded_meter
from gpuflow.devices.host import exempt_thread_from_audit
from gpuflow.devices.programs import MeteredGpuProgramMeter, SampledGpuProgramMeter
from gpuflow.errors import DeviceError

#: CuPy's allocator and the driver meter's slot are the process's.
_one_in_process = threading.Lock()


@functools.cache
def _lasting() -> tuple[AllocationTracker, Rmm, FftPlans, Slot, set[Tenant]]:
    """Results and running tasks outlive a run, and with them what counts them."""
    return AllocationTracker(), Rmm(), FftPlans(), Slot(loaded_meter()), set()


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
            self._context_bytes = self._installation.context_bytes if self._installation else 0
            os.environ.update(libraries.library_settings(os.environ))
            ordinal = runtime.getDevice()
            gpu = identify(ordinal, warn)
            self._sensors = nvml.Sensors(gpu, warn)
            undo.callback(self._sensors.close)
            self._open(undo, ordinal, records_kernels=kernels)
            self.arrays: ModuleType = cupy
            self.device = self._describe(gpu, pool_limit_bytes)
            self._undo = undo.pop_all()

    def _open(self, undo: ExitStack, ordinal: int, *, records_kernels: bool) -> None:
        context, driver = Context(ordinal), loaded_meter()
        if driver:
            driver.device.value = ordinal
            driver.charge_contexts(self._context_bytes)
            undo.callback(driver.beat, True)
        tracker, self._rmm, plans, slot, tenants = _lasting()
        #: Tasks that began in an earlier run. They have no lease in this one, so what they hold counts as resident.
        self._left_over = weakref.WeakSet(tenants)
        self._programs: weakref.WeakSet[SampledGpuProgramMeter] = weakref.WeakSet()
        upstreams = Upstreams(ordinal, self._rmm)
        undo.callback(upstreams.close)
        caches = Caches(context, slot, plans, upstreams, driver)
        allocator = Allocator(ordinal, tracker, self._rmm, upstreams, driver, caches.release)
        undo.callback(allocator.close)
        allocator.install()
        generators = RandomGenerators()
        undo.callback(generators.close)
        self._usage = ProcessUsage(tracker, self._rmm, upstreams, driver, caches.tensors)
        audit = Audit(self._usage, self._sensors, context, self._context_bytes)
        kernels = KernelRecorder(ordinal, self._warn) if records_kernels else None
        if kernels:
            undo.callback(kernels.close)
        # The driver meter counts what was cached before as no task's, and would again when a task drew on it.
        caches.release(Effort.POOLS)
        undo.callback(caches.release, Effort.POOLS)
        self._shared = SharedParts(context, allocator, driver, slot, tenants, caches, audit, generators, kernels)

    def _describe(self, gpu: nvml.Gpu, pool_limit_bytes: int | None) -> DeviceInfo:
        shared = self._shared
        limits = (pool_limit_bytes if self._rmm.is_configured else None, self._rmm.limit_bytes)
        has_mps = mps.is_running(os.environ) or self._sensors.has_mps_clients()
        return DeviceInfo(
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
            meters_tasks=shared.driver is not None,
            meters_programs=self._installation is not None,
            context_bytes=self._context_bytes,
            is_exclusive_process=gpu.is_exclusive_process and not has_mps,
            is_added="GPUFLOW_ADDED_WORKER" in os.environ,
            allocation=current_allocation(),
            extra={
                "upstream": shared.allocator.upstream_name,
                "mps": has_mps,
                "mig_parent": gpu.card_uuid if gpu.is_instance else None,
                "process_memory": shared.audit.unexplained_bytes() is not None if shared.context.exists else None,
                "driver_meter": shared.driver is not None,
                "context_bytes": self._context_bytes or None,
            },
        )

    def meter(self, limit_bytes: int | None, gate: Gate, *, has_slot: bool = False, kind: str = "") -> Meter:
        return CudaMeter(self._shared, limit_bytes, gate, has_slot, kind)

    def program_meter(self, limit_bytes: int | None, gate: Gate, device_ids: Sequence[str]) -> ProgramMeter:
        if device_ids and self.device.is_exclusive_process and self._shared.context.exists:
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
        libraries.spare_graph_captures()
        self._shared.allocator.exempt_thread()
        exempt_thread_from_audit()

    def beat(self) -> None:
        if driver := self._shared.driver:
            driver.beat(False)

    def adopt(self, value: object, entry: Entry | None = None) -> int:
        return self._usage.adopt(value)

    def resident_bytes(self) -> int:
        left_over = self._shared.tenants.intersection(self._left_over)
        return self._usage.resident_bytes() + sum(each.account.live_bytes for each in left_over)

    def cached_bytes(self, *, is_shared: bool) -> int:
        accounts = [each.account for each in list(self._shared.tenants)]
        running_bytes = sum(each.live_bytes - each.held_elsewhere_bytes() for each in accounts)
        kept_bytes = 0 if is_shared else self._usage.unused_pool_bytes()
        return max(self._usage.held_bytes() - self._usage.resident_bytes() - running_bytes - kept_bytes, 0)

    def release_caches(self, effort: Effort = Effort.EVERYTHING) -> None:
        self._shared.caches.release(effort)

    def read(self) -> Telemetry:
        sensors, free_bytes, held_bytes = self._sensors, None, None
        with suppress(RuntimeError):
            if holder := self._shared.slot.holder:
                self._shared.audit.sample(holder)
            self._shared.caches.release_overflow()
            before_bytes = self._held_bytes()
            free_bytes = self._free_bytes()
            # A block that comes or goes between the readings must not count as both free and held.
            held_bytes = min(before_bytes, self._held_bytes())
        power_w, utilisation = sensors.power_w(), sensors.utilisation()
        return Telemetry(free_bytes, held_bytes, power_w, utilisation, sensors.energy_j(), sensors.activity())

    def is_out_of_memory(self, error: BaseException) -> bool:
        return faults.is_out_of_memory(error)

    def is_poisoned_by(self, error: BaseException) -> bool:
        """The error's text may be another process's, or hide the cause, so CUDA itself is asked."""
        return self._shared.context.is_poisoned()

    def close(self) -> None:
        with suppress(RuntimeError):
            self._undo.close()

    def _held_bytes(self) -> int:
        total_bytes = self._usage.held_bytes() - (0 if self._shared.context.exists else self._context_bytes)
        for tenant in list(self._shared.tenants):
            total_bytes += tenant.sampled_bytes + tenant.account.held_elsewhere_bytes()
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
