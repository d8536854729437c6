"""The meter by thread on a GPU: it charges each block of CuPy's, or of an RMM pool, to the calling thread's task.

It is the process's allocator, not a thread's: inside `using_allocator`, `set_allocator` raises, and importing cuDF
calls that.
"""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import cupy
from cupy.cuda import memory, runtime

from gpuflow.devices import faults
from gpuflow.devices.account import AllocationTracker, PythonAccount, Tier
from gpuflow.devices.contract import T
from gpuflow.devices.cuda.rapids import Rmm, RmmBlock
from gpuflow.devices.cuda.upstreams import Allocate, Upstreams
from gpuflow.devices.driver.accounts import DriverMeter
from gpuflow.devices.metering import UNLIMITED_BYTES, AccountMeter
from gpuflow.errors import DeviceError

#: CUDA aligns blocks to this.
_UNIT_BYTES = 512
_charge_keys = itertools.count()
#: cudaHostAllocPortable and cudaHostAllocMapped.
_PINNED_FLAGS = 1 | 2

_Take: TypeAlias = Callable[[int, Tier], Any]


class ChargedBlock:
    """Owns an upstream block. Its death credits the account, from whichever thread."""

    __slots__ = ("__weakref__", "pointer", "tier")

    def __init__(self, pointer: Any, tier: Tier) -> None:
        self.pointer, self.tier = pointer, tier


class _AllocatingThread(threading.local):
    task: tuple[PythonAccount, AccountMeter] | None = None
    is_allocating = False


_thread = _AllocatingThread()


class Allocator:
    def __init__(
        self,
        ordinal: int,
        tracker: AllocationTracker,
        rmm: Rmm,
        upstreams: Upstreams,
        driver: DriverMeter | None,
        release_caches: Callable[[], None],
    ) -> None:
        self.tracker = tracker
        #: For threads that run no task, where there is no driver meter. It is closed, so what they hold is resident.
        self._unattributed = PythonAccount(UNLIMITED_BYTES, tracker)
        self._unattributed.close()
        self.is_open = True
        self._ordinal, self._rmm, self._upstreams = ordinal, rmm, upstreams
        self._driver, self._release_caches = driver, release_caches
        self._lock = threading.Lock()
        self._hook: _Hook | None = None

    @property
    def upstream_name(self) -> str | None:
        return None if self._hook is None else self._hook.upstream.name

    def install(self) -> None:
        """Put the meter over RMM's resource and CuPy's allocator, which users and libraries may replace at any time."""
        with self._lock:
            if not self.is_open:
                return
            is_new, current = self._rmm.follow(self._charge_for_rmm), cupy.cuda.get_allocator()
            if is_new or current is not self._hook:
                users = current.users if isinstance(current, _Hook) else current
                self._hook = _Hook(self, users, self._upstreams)
                cupy.cuda.set_allocator(self._hook)

    def is_installed(self) -> bool:
        return cupy.cuda.get_allocator() is self._hook

    def close(self) -> None:
        with self._lock:
            self.is_open = False
            if isinstance(current := cupy.cuda.get_allocator(), _Hook):
                cupy.cuda.set_allocator(current.users)

    def exempt_thread(self) -> None:
        if self._driver:
            self._driver.bind_thread(self._driver.unattributed)

    def charging(self, account: PythonAccount, meter: AccountMeter, call: Callable[[], T]) -> T:
        _thread.task = account, meter
        try:
            return meter.run(call)
        finally:
            _thread.task = None

    def allocate_for_cupy(self, upstream: Allocate, is_rmm: bool, size_bytes: int) -> Any:
        if (ordinal := runtime.getDevice()) != self._ordinal:
            if _thread.task is None or _thread.task[0].limit_bytes == UNLIMITED_BYTES:
                return cupy.get_default_memory_pool().malloc(size_bytes)
            raise DeviceError(
                f"a Python task may use only its worker's GPU, and this one allocated on CUDA device {ordinal}; "
                "run work for several GPUs as a program, with gpuflow.command(..., devices=N)"
            )
        block = self._charged(upstream, is_rmm, size_bytes)
        return memory.MemoryPointer(memory.UnownedMemory(block.pointer.ptr, size_bytes, block, ordinal), 0)

    def _charge_for_rmm(self, size_bytes: int, upstream: Allocate) -> RmmBlock:
        if _thread.is_allocating or not (size_bytes and self.is_open):
            return RmmBlock(upstream(size_bytes))
        block = self._charged(upstream, True, size_bytes)
        if block.tier is Tier.PINNED_RAM:
            return RmmBlock(block.pointer.ptr, block, has_overflowed=True)
        return RmmBlock(block.pointer, block)

    def _charged(self, upstream: Allocate, is_rmm: bool, size_bytes: int) -> ChargedBlock:
        take = partial(self._take, upstream, is_rmm)
        if task := _thread.task:
            return task[1].shielded(partial(_charge_account, task[0], take), size_bytes)
        if self._driver:
            return _charge_slot(self._driver, take, size_bytes)
        return _charge_account(self._unattributed, take, size_bytes)

    def _take(self, upstream: Allocate, is_rmm: bool, size_bytes: int, tier: Tier) -> Any:
        if tier is Tier.PINNED_RAM:
            return self._take_pinned(size_bytes)
        if driver := self._driver:
            # An RMM pool was made before any task ran, so it is unattributed, and what it grows by joins it there.
            payer = driver.bind_thread(driver.unattributed if is_rmm and self._rmm.has_pool else driver.upstream)
        _thread.is_allocating = True
        try:
            for is_last_try in (False, True):
                try:
                    return upstream(size_bytes)
                except (MemoryError, RuntimeError) as error:
                    if not faults.is_out_of_memory(error):
                        raise
                if not is_last_try:
                    # The room may be in another library's cache, or in frees that are still queued.
                    gc.collect()
                    runtime.deviceSynchronize()
                    self._release_caches()
            raise memory.OutOfMemoryError(size_bytes, self.tracker.allocated_bytes)
        finally:
            _thread.is_allocating = False
            if driver:
                driver.bind_thread(payer)

    def _take_pinned(self, size_bytes: int) -> Any:
        """Nothing caches it. Its death frees it, which waits for the kernels that are queued."""
        if driver := self._driver:
            payer = driver.bind_thread(driver.pinned_upstream)
        try:
            return memory.Memory(size_bytes) if driver else cupy.cuda.PinnedMemory(size_bytes, _PINNED_FLAGS)
        except runtime.CUDARuntimeError as error:
            if not faults.is_out_of_memory(error):
                raise
            raise memory.OutOfMemoryError(size_bytes, self.tracker.allocated_bytes) from None
        finally:
            if driver:
                driver.bind_thread(payer)


def _charge_account(account: PythonAccount, take: _Take, size_bytes: int) -> ChargedBlock:
    charged_bytes = _rounded(size_bytes)
    if (tier := account.reserve(charged_bytes)) is Tier.NOWHERE:
        raise memory.OutOfMemoryError(size_bytes, account.live_bytes, account.limit_bytes)
    try:
        block = ChargedBlock(take(size_bytes, tier), tier)
    except BaseException:
        account.cancel(charged_bytes, tier)
        raise
    account.confirm(block, charged_bytes, tier)
    return block


def _charge_slot(driver: DriverMeter, take: _Take, size_bytes: int) -> ChargedBlock:
    """The driver meter knows whose thread this is, and can hold it up."""
    if (tier := driver.charge(key := next(_charge_keys), _rounded(size_bytes))) is Tier.NOWHERE:
        raise memory.OutOfMemoryError(size_bytes, driver.held_bytes())
    block = ChargedBlock(None, tier)
    credit = weakref.finalize(block, driver.credit, key)
    try:
        block.pointer = take(size_bytes, tier)
    except BaseException:
        credit()
        raise
    return block


def _rounded(size_bytes: int) -> int:
    return -(-size_bytes // _UNIT_BYTES) * _UNIT_BYTES


class _Hook:
    """What CuPy calls. Users may keep one, set it again later, or call it from an allocator of their own."""

    def __init__(self, allocator: Allocator, users: Allocate, upstreams: Upstreams) -> None:
        self._allocator, self.users, self.upstream = allocator, users, upstreams.choose(users)

    def __call__(self, size_bytes: int) -> Any:
        allocator, upstream = self._allocator, self.upstream.allocate
        if not (size_bytes and allocator.is_open):
            return self.users(size_bytes)
        if _thread.is_allocating:
            return upstream(size_bytes)
        return allocator.allocate_for_cupy(upstream, self.upstream.name == "rmm", size_bytes)
