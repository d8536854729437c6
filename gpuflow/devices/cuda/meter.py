"""One task on the GPU: what it holds by thread and through the driver under one limit, its RAM and its kernels."""

import gc
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from cupy.cuda import runtime

from gpuflow.devices import host
from gpuflow.devices.account import Books, PythonAccount
from gpuflow.devices.contract import Effort, Gate, Measurement, T
from gpuflow.devices.cuda.audit import CODE_BYTES, LIBRARIES_BYTES
from gpuflow.devices.cuda.generators import run_with_own_seeds
from gpuflow.devices.driver import accounts, libraries
from gpuflow.devices.driver.accounts import DriverAccount
from gpuflow.devices.metering import UNLIMITED_BYTES, AccountMeter, Verdict
from gpuflow.devices.programs import SAMPLED_METHOD
from gpuflow.records import MemoryScope

if TYPE_CHECKING:
    from gpuflow.devices.cuda.backend import CudaBackend

PEAK_METHOD = "cupy_allocator"


class _JointAccount(PythonAccount):
    """The account by thread, sharing its limit with a driver account.

    A block that it frees stays in a pool that the driver cannot use. So the driver's side counts the most that this
    side has held, until the pools are emptied.
    """

    def __init__(self, limit_bytes: int, books: Books, driver: DriverAccount) -> None:
        super().__init__(limit_bytes, books)
        self._driver: DriverAccount | None = driver

    def set_limit(self, limit_bytes: int, /) -> int:
        with self.books:
            if not (driver := self._driver):
                return super().set_limit(limit_bytes)
            driver.page.limit_bytes = limit_bytes  # first, so that nothing is allocated between the count and the limit
            granted_bytes = driver.page.limit_bytes = super().set_limit(limit_bytes)
            return granted_bytes

    def note_pools_emptied(self) -> None:
        with self.books:
            if self._driver:
                self._driver.page.other_bytes = self._live_bytes

    def part(self) -> None:
        """Before the driver account goes to another task."""
        with self.books:
            self._driver = None

    def _total_bytes(self) -> int:
        return self._live_bytes + self._driver.used_bytes if self._driver else self._live_bytes

    def _add(self, size_bytes: int) -> None:
        super()._add(size_bytes)
        if size_bytes > 0 and self._driver and self._live_bytes > self._driver.page.other_bytes:
            self._driver.page.other_bytes = self._live_bytes


class CudaMeter:
    def __init__(self, backend: "CudaBackend", limit_bytes: int | None, gate: Gate, has_slot: bool) -> None:
        self._backend, self._gate, self.has_slot = backend, gate, has_slot
        self._is_placed = limit_bytes is not None
        limit_bytes = UNLIMITED_BYTES if limit_bytes is None else limit_bytes
        books = backend.allocator.books
        self.driver_account = driver = backend.driver and DriverAccount.open(limit_bytes, self._make_room_for_driver)
        self._account = _JointAccount(limit_bytes, books, driver) if driver else PythonAccount(limit_bytes, books)
        self._meter = AccountMeter(self._account, self._make_room_for_thread, PEAK_METHOD)
        self._one_request = threading.Lock()
        self._capture = backend.kernels and backend.kernels.capture()
        self._host_peak_bytes: int | None = None
        self._was_refused = False
        self.had_co_tenants = False
        self._began_ns = 0
        self._used_process_cache = False
        #: Some of its memory may have been charged to another task, or to none.
        self._is_uncertain = False
        #: What the audit found when it began, and has found beyond that: now, and at most.
        self._unexplained_before_bytes: int | None = None
        self.sampled_bytes = self._most_sampled_bytes = 0

    @property
    def metered_bytes(self) -> int:
        return self._account.live_bytes

    @property
    def live_bytes(self) -> int:
        return self._account.live_bytes + self.sampled_bytes

    @property
    def peak_bytes(self) -> int:
        driver_bytes = self.driver_account.page.peak_bytes if self.driver_account else 0
        return max(self._account.peak_bytes, int(driver_bytes)) + self._most_sampled_bytes

    @property
    def limit_bytes(self) -> int:
        return self._account.limit_bytes

    @property
    def scope(self) -> MemoryScope:
        if self._is_per_process:
            return MemoryScope.PROCESS
        may_start_library = self.has_slot and (libraries.is_any_loaded() or self._meter.is_importing)
        return MemoryScope.UNKNOWN if may_start_library and not self._account.block_count else MemoryScope.THREAD

    def set_limit(self, limit_bytes: int) -> int:
        return self._account.set_limit(max(limit_bytes, self.live_bytes))

    def abort(self) -> None:
        self._meter.abort()

    def run(self, call: Callable[[], T]) -> T:
        backend = self._backend
        if runtime.getDevice() != backend.ordinal:
            runtime.setDevice(backend.ordinal)
        backend.allocator.install()
        call = partial(backend.allocator.charging, self._account, self._meter, call)
        for layer in (self._counting_ram, self._finishing_libraries, backend.context.run, run_with_own_seeds):
            call = partial(layer, call)
        if backend.kernels and self._capture:
            call = partial(backend.kernels.run, self._capture, call)
        self._begin()
        helpers_blocks_before = backend.allocator.helpers_block_count
        payer = (
            backend.driver.bind_thread(self.driver_account.address) if backend.driver and self.driver_account else None
        )
        try:
            return call()
        finally:
            if backend.driver:
                backend.driver.bind_thread(payer)
            self._end()
            if not backend.driver:
                # A task that sets CuPy's allocator takes the meter away until the next task starts.
                self._is_uncertain |= backend.allocator.is_open and not backend.allocator.is_installed()
                has_helpers = backend.allocator.helpers_block_count != helpers_blocks_before
                self._is_uncertain |= not self.peak_bytes and (has_helpers or self._may_be_unseen())

    def close(self) -> Measurement:
        backend, driver = self._backend, self.driver_account
        peak_bytes, is_per_process, has_used_driver = self.peak_bytes, self._is_per_process, self._allocated_at_ns
        measurement = self._meter.close()
        if driver and backend.driver and isinstance(self._account, _JointAccount):
            self._account.part()
            if driver.used_bytes:
                backend.driver.disown(driver.address)
            self.driver_account = None
            driver.close()
        backend.forget(self)
        measurement.peak_bytes, measurement.is_per_process = peak_bytes, is_per_process
        measurement.peak_is_lower_bound |= self._was_refused or self._is_uncertain
        if self._most_sampled_bytes:
            measurement.peak_method = SAMPLED_METHOD
        elif has_used_driver:
            measurement.peak_method = accounts.PEAK_METHOD
        if is_per_process:
            measurement.usage = []  # a cache gives nothing back until the end
            measurement.overdrawn_bytes = max(measurement.overdrawn_bytes, self._overdrawn_bytes(peak_bytes))
        if self._is_uncertain and not peak_bytes:
            measurement = Measurement(None, None)
        measurement.host_peak_bytes = self._host_peak_bytes
        if backend.kernels and self._capture:
            measurement.kernels = backend.kernels.rows(self._capture)
        return measurement

    def audit(self) -> None:
        """Charge the task for what the audit finds, while it has the slot."""
        backend, before_bytes = self._backend, self._unexplained_before_bytes
        if before_bytes is None or (unexplained_bytes := backend.audit.unexplained_bytes()) is None:
            return
        if self.had_co_tenants and not self._is_placed:  # nobody keeps other users of the process away
            self._is_uncertain |= unexplained_bytes - before_bytes > CODE_BYTES and not self._account.block_count
            self.sampled_bytes = 0
            return
        may_be_libraries = self.had_co_tenants or self._account.block_count or self._allocated_at_ns
        is_data = unexplained_bytes - before_bytes > (LIBRARIES_BYTES if may_be_libraries else CODE_BYTES)
        self.sampled_bytes = unexplained_bytes - before_bytes if is_data else 0
        self._most_sampled_bytes = max(self._most_sampled_bytes, self.sampled_bytes)

    def note_co_tenant(self, other: "CudaMeter") -> None:
        """One of the two is ending. A task that the ledger has kept from the slot is known to need none."""
        if other._is_per_process and other._allocated_at_ns >= self._began_ns:
            may_share_cache = (self.has_slot or not self._is_placed) and not self._account.block_count
            may_own_helpers = not other.has_slot and other._has_helpers
            self._is_uncertain |= self._is_per_process or may_share_cache or may_own_helpers

    @property
    def _allocated_at_ns(self) -> int:
        return int(self.driver_account.page.allocated_at_ns) if self.driver_account else 0

    @property
    def _has_helpers(self) -> bool:
        return bool(self.driver_account and self.driver_account.page.has_helpers)

    @property
    def _is_per_process(self) -> bool:
        """A CuPy task takes a little from the driver too, for cuBLAS and its like, but only in its own thread."""
        is_another_library = self._allocated_at_ns and not self._account.block_count
        return bool(is_another_library or self._used_process_cache or self._has_helpers or self._most_sampled_bytes)

    def _may_be_unseen(self) -> bool:
        """Without the driver meter."""
        backend = self._backend
        return backend.context.exists and (
            backend.audit.is_blind or backend.has_kept_memory or not (self.has_slot or self._is_placed)
        )

    def _overdrawn_bytes(self, peak_bytes: int) -> int:
        return max(peak_bytes - self.limit_bytes, 0) if self._most_sampled_bytes else 0

    def _begin(self) -> None:
        backend = self._backend
        if self.has_slot:
            # The ledger counts the pools as free, but no other library can allocate from them.
            backend.release_caches(Effort.POOLS if self._is_placed else Effort.LIBRARIES)
            self._unexplained_before_bytes = backend.begin_audit()
        self._began_ns = time.monotonic_ns()
        backend.plans.unpark()
        backend.slot.enter(self)

    def _end(self) -> None:
        backend, driver = self._backend, self.driver_account
        backend.plans.park()
        if self is backend.slot.holder:
            self.audit()
        if driver:
            driver.count_processes()
        if self._allocated_at_ns or self._most_sampled_bytes:
            before_bytes = driver.used_bytes if driver else 0
            backend.release_caches(Effort.LIBRARIES)
            self._used_process_cache = bool(driver and driver.used_bytes < before_bytes)
            if self._is_per_process and backend.driver:
                backend.release_caches(Effort.POOLS)
        if self._most_sampled_bytes:
            self.audit()
            self._is_uncertain |= backend.has_kept_memory
            backend.has_kept_memory |= bool(self.sampled_bytes) and not libraries.is_any_loaded()
        backend.slot.leave(self)

    def _make_room_for_thread(self, total_bytes: int) -> bool:
        backend, held_bytes = self._backend, self.metered_bytes
        with backend.plans.parked(), self._one_request:
            if self._allocated_at_ns:
                backend.release_caches(Effort.LIBRARIES)
            if self.metered_bytes < held_bytes or self._gate(total_bytes):
                return True
            backend.plans.release()  # the caller looks again before it refuses
            return False

    def _make_room_for_driver(self, size_bytes: int) -> bool:
        """In a thread of its own, while the one that allocates waits in the driver meter."""
        account, driver = self._account, self.driver_account
        if not (driver and isinstance(account, _JointAccount)):
            return True
        with self._one_request:
            self._backend.release_caches(Effort.POOLS)
            account.note_pools_emptied()
            if (total_bytes := account.live_bytes + size_bytes) <= account.limit_bytes:
                return True
            if self._meter.is_importing:  # whoever could grant the memory may need the module's import lock first
                driver.page.limit_bytes = total_bytes
                return True
            if self._gate(total_bytes):
                return True
        if not libraries.blocks_under_a_lock():
            gc.collect()
            self._backend.release_caches(Effort.LIBRARIES)
        has_room = account.live_bytes + size_bytes < total_bytes
        self._was_refused |= not has_room
        return has_room

    def _counting_ram(self, call: Callable[[], T]) -> T:
        if (account := host.unlimited_account()) is None:
            return call()
        account.enter(lambda *_: Verdict.OVERDRAW)
        try:
            return call()
        finally:
            account.leave()
            self._host_peak_bytes = account.peak_bytes

    def _finishing_libraries(self, call: Callable[[], T]) -> T:
        """Other libraries than CuPy have threads and streams of their own."""
        try:
            result = call()
            if self.has_slot or self._allocated_at_ns:
                libraries.wait_for_results(result)
            return result
        finally:
            if self._is_per_process and self._backend.context.exists:
                with suppress(RuntimeError):  # a co-tenant may be capturing a graph
                    runtime.deviceSynchronize()
