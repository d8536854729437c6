"""One task on the GPU: running it under its account, making room at its limit, and saying what it held."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from cupy.cuda import runtime

from gpuflow.devices import host
from gpuflow.devices.contract import Effort, Gate, LimitAction, Measurement, T
from gpuflow.devices.cuda.account import CudaAccount
from gpuflow.devices.cuda.allocator import Allocator
from gpuflow.devices.cuda.audit import Audit
from gpuflow.devices.cuda.caches import Caches
from gpuflow.devices.cuda.context import Context
from gpuflow.devices.cuda.generators import RandomGenerators
from gpuflow.devices.cuda.kernels import KernelRecorder
from gpuflow.devices.cuda.slot import Slot, Tenant
from gpuflow.devices.driver import accounts, libraries
from gpuflow.devices.driver.accounts import DriverAccount, DriverMeter
from gpuflow.devices.metering import UNLIMITED_BYTES, AccountMeter
from gpuflow.devices.programs import SAMPLED_METHOD
from gpuflow.records import MemoryScope

PEAK_METHOD = "cupy_allocator"


@dataclass(frozen=True)
class SharedParts:
    """What the meters of one process have in common."""

    context: Context
    allocator: Allocator
    driver: DriverMeter | None
    slot: Slot
    #: The tasks whose meters are not yet closed, those of earlier runs included.
    tenants: set[Tenant]
    caches: Caches
    audit: Audit
    generators: RandomGenerators
    kernels: KernelRecorder | None


class CudaMeter:
    def __init__(self, shared: SharedParts, limit_bytes: int | None, gate: Gate, has_slot: bool, kind: str) -> None:
        self._shared, self._gate = shared, gate
        is_placed, limit_bytes = limit_bytes is not None, UNLIMITED_BYTES if limit_bytes is None else limit_bytes
        driver = DriverAccount.open(limit_bytes, self._make_room_for_driver) if shared.driver else None
        self._account = CudaAccount(limit_bytes, shared.allocator.tracker, driver)
        self._by_thread = AccountMeter(self._account, self._make_room_for_thread, PEAK_METHOD)
        self.tenant = Tenant(self._account, has_slot, is_placed)
        shared.tenants.add(self.tenant)
        self._one_request = threading.Lock()
        self._capture = shared.kernels and shared.kernels.capture()
        self._ram = host.ram_meter(kind)

    @property
    def live_bytes(self) -> int:
        return self._account.live_bytes + self.tenant.sampled_bytes

    @property
    def ram_bytes(self) -> int:
        return self._ram.live_bytes if self._ram else 0

    @property
    def overflow_bytes(self) -> int:
        return self._account.overflow_bytes

    @property
    def peak_bytes(self) -> int:
        return max(self._account.peak_bytes, self._account.driver_peak_bytes) + self.tenant.most_sampled_bytes

    @property
    def limit_bytes(self) -> int:
        return self._account.limit_bytes

    @property
    def scope(self) -> MemoryScope:
        if self.tenant.is_per_process:
            return MemoryScope.PROCESS
        may_start_library = self.tenant.has_slot and (libraries.is_any_loaded() or self._by_thread.is_importing)
        return MemoryScope.UNKNOWN if may_start_library and not self._account.block_count else MemoryScope.THREAD

    def set_limit(self, limit_bytes: int) -> int:
        return self._account.set_limit(max(limit_bytes, self.live_bytes))

    def abort(self) -> None:
        self._by_thread.abort()

    def run(self, call: Callable[[], T]) -> T:
        shared = self._shared
        shared.context.prepare_thread()
        shared.allocator.install()
        call = partial(shared.allocator.charging, self._account, self._by_thread, call)
        layers: list[Callable[[Callable[[], T]], T]] = [  # from the inside out
            self._counting_ram,
            self._finishing_libraries,
            shared.context.run,
            shared.generators.run,
            self._as_tenant,
            self._charging_driver if shared.driver else self._without_driver_meter,
        ]
        if shared.kernels and self._capture:
            layers.append(partial(shared.kernels.run, self._capture))
        for layer in layers:
            call = partial(layer, call)
        return call()

    def close(self) -> Measurement:
        shared, tenant = self._shared, self.tenant
        peak_bytes, is_per_process, used_driver = (
            self.peak_bytes,
            tenant.is_per_process,
            self._account.used_driver_at_ns,
        )
        is_lower_bound = self._account.was_refused or tenant.is_uncertain
        measurement = self._by_thread.close()
        shared.tenants.discard(tenant)
        measurement.peak_bytes, measurement.is_per_process = peak_bytes, is_per_process
        measurement.peak_is_lower_bound |= is_lower_bound
        if tenant.most_sampled_bytes:
            measurement.peak_method = SAMPLED_METHOD
            over_bytes = peak_bytes - measurement.overflow_bytes - self.limit_bytes
            measurement.overdrawn_bytes = max(measurement.overdrawn_bytes, over_bytes)
        elif used_driver:
            measurement.peak_method = accounts.PEAK_METHOD
        if is_per_process:
            measurement.usage = []  # a cache gives nothing back until the end
        if tenant.is_uncertain and not peak_bytes:
            measurement = Measurement(None, None, is_per_process=tenant.used_process_state)
        if self._ram:
            ram = self._ram.close()
            measurement.host_peak_bytes, measurement.audited_bytes = ram.peak_bytes, ram.audited_bytes
        if shared.kernels and self._capture:
            measurement.kernels = shared.kernels.rows(self._capture)
        return measurement

    # The layers around the task, from the outside in

    def _charging_driver(self, call: Callable[[], T]) -> T:
        driver, account = self._shared.driver, self._account.driver
        assert driver and account
        previous = driver.bind_thread(account.address)
        try:
            return call()
        finally:
            driver.bind_thread(previous)

    def _without_driver_meter(self, call: Callable[[], T]) -> T:
        allocator = self._shared.allocator
        try:
            return call()
        finally:
            # A task that sets CuPy's allocator takes the meter away until the next task starts.
            self.tenant.is_uncertain |= allocator.is_open and not allocator.is_installed()
            # Memory may come and go between two samples, so only a process with no context is known to have had none.
            self.tenant.is_uncertain |= not self.peak_bytes and self._shared.context.exists

    def _as_tenant(self, call: Callable[[], T]) -> T:
        shared, tenant = self._shared, self.tenant
        if tenant.has_slot:
            # The ledger counts the pools as free, but no other library can allocate from them.
            shared.caches.release(Effort.POOLS if tenant.is_placed else Effort.LIBRARIES)
            shared.audit.begin(tenant)
        random_state = libraries.random_state() if tenant.has_slot else None
        shared.caches.plans.unpark()
        shared.slot.enter(tenant)
        try:
            return call()
        finally:
            try:
                shared.caches.plans.park()
                if tenant is shared.slot.holder:
                    shared.audit.sample(tenant)
                    if not self._account.block_count and (tenant.is_placed or not tenant.had_co_tenants):
                        tenant.used_process_state |= libraries.has_drawn_or_seeded(random_state)
                self._release_own_caches()
                shared.audit.note_kept_memory(tenant)
            finally:
                shared.slot.leave(tenant)

    def _finishing_libraries(self, call: Callable[[], T]) -> T:
        """Other libraries than CuPy have threads and streams of their own."""
        try:
            result = call()
            if self.tenant.has_slot or self._account.used_driver_at_ns:
                libraries.wait_for_results(result)
            return result
        finally:
            if self.tenant.is_per_process and self._shared.context.exists:
                with suppress(RuntimeError):  # a co-tenant may be capturing a graph
                    runtime.deviceSynchronize()

    def _counting_ram(self, call: Callable[[], T]) -> T:
        return self._ram.run(call) if self._ram else call()

    def _release_own_caches(self) -> None:
        """What emptying a library's cache takes off the account shows that the task has used that cache."""
        tenant, account, caches = self.tenant, self._account, self._shared.caches
        if driver := account.driver:
            driver.count_processes()  # writes off those that have ended
        if account.overflow_bytes:
            caches.plans.release()  # a work area in RAM would slow every later transform
        if account.used_driver_at_ns or tenant.most_sampled_bytes:
            before_bytes = account.driver_bytes + account.driver_overflow_bytes
            caches.release(Effort.LIBRARIES)
            tenant.used_process_state |= account.driver_bytes + account.driver_overflow_bytes < before_bytes
            if tenant.is_per_process and self._shared.driver:
                caches.release(Effort.POOLS)

    # At the limit

    def _make_room_for_thread(self, total_bytes: int) -> LimitAction:
        caches, held_bytes = self._shared.caches, self._account.live_bytes
        with caches.plans.parked(), self._one_request:
            if self._account.used_driver_at_ns:
                caches.release(Effort.LIBRARIES)
            if self._account.live_bytes < held_bytes:
                return LimitAction.RETRY
            if (action := self._gate(total_bytes)) is LimitAction.REFUSE:
                caches.plans.release()  # the caller looks again before it refuses
            return action

    def _make_room_for_driver(self, size_bytes: int) -> LimitAction:
        """In a thread of its own, while the one that allocates waits in the driver meter."""
        account, caches = self._account, self._shared.caches
        if is_torch_locked := libraries.blocks_under_a_lock():
            caches.tensors.keep()
        with self._one_request:
            caches.release(Effort.POOLS)
            account.note_pools_emptied()
            if not account.driver or (total_bytes := account.live_bytes + size_bytes) <= account.limit_bytes:
                return LimitAction.RETRY
            if self._by_thread.is_importing:  # whoever could grant the memory may need the module's import lock first
                account.limit_driver(total_bytes)
                return LimitAction.RETRY
            if (action := self._gate(total_bytes)) is not LimitAction.REFUSE:
                return action
        if not is_torch_locked:
            gc.collect()
            caches.release(Effort.LIBRARIES)
        return LimitAction.RETRY if account.live_bytes + size_bytes < total_bytes else LimitAction.REFUSE
