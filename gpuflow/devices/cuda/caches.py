"""Memory that this process keeps for later, and giving it back to the device."""

import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy
from cupy.cuda import runtime

from gpuflow.devices.contract import Effort
from gpuflow.devices.cuda.context import Context
from gpuflow.devices.cuda.slot import Slot
from gpuflow.devices.cuda.upstreams import Upstreams
from gpuflow.devices.driver import libraries
from gpuflow.devices.driver.accounts import DriverMeter


class FftPlans:
    """CuPy's, which each thread caches with their work areas. Making one is slow, so they stay until memory is short.

    A cache is not thread-safe, so it is emptied only while its thread is *parked*: between tasks, or waiting for room.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked: weakref.WeakKeyDictionary[threading.Thread, Any] = weakref.WeakKeyDictionary()

    def park(self) -> None:
        if "cupy.cuda.cufft" in sys.modules:
            with self._lock:
                self._parked[threading.current_thread()] = cupy.fft.config.get_plan_cache()

    def unpark(self) -> None:
        if "cupy.cuda.cufft" in sys.modules:
            with self._lock:
                self._parked.pop(threading.current_thread(), None)

    @contextmanager
    def parked(self) -> Iterator[None]:
        """A plan that is in use survives, since its caller holds it."""
        self.park()
        try:
            yield
        finally:
            self.unpark()

    def release(self) -> None:
        with self._lock:
            for plans in list(self._parked.values()):
                plans.clear()
            self._parked.clear()  # CuPy collects garbage each time, even for an empty cache


class StoredTensors:
    """Lets the worker drop a result while a blocked allocation holds PyTorch's lock, which freeing it would wait for.

    Each is kept alive through an alias, from the moment that the allocation blocks until none does.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def watch(self, tensor: Any) -> None:
        with self._lock:
            self._tensors[id(tensor)] = tensor

    def keep(self) -> None:
        with self._lock:
            for reference in self._tensors.valuerefs():  # the id of a reference that is kept cannot be reused
                if id(reference) not in self._kept and (tensor := reference()) is not None:
                    self._kept[id(reference)] = reference, tensor.detach()

    def let_go(self) -> None:
        self._kept = {}


class Caches:
    def __init__(
        self, context: Context, slot: Slot, plans: FftPlans, upstreams: Upstreams, driver: DriverMeter | None
    ) -> None:
        self._context, self._slot, self._upstreams, self._driver = context, slot, upstreams, driver
        self.plans = plans
        self.tensors = StoredTensors()

    def release(self, effort: Effort = Effort.EVERYTHING) -> None:
        is_torch_locked = self._is_torch_locked()
        if not is_torch_locked:
            self.tensors.let_go()
            if effort is Effort.EVERYTHING:
                gc.collect()
        if not self._context.exists:
            return
        libraries.spare_graph_captures()
        libraries.empty_caches(is_torch_locked=is_torch_locked)
        with suppress(RuntimeError):  # a poisoned process can free nothing
            if effort is Effort.EVERYTHING:
                self.plans.release()
            if effort >= Effort.POOLS:
                self._release_pools()

    def release_overflow(self) -> None:
        """A library would hand out a cached block of pinned RAM again and again. This does not wait for it.

        A running task keeps such blocks until its lease has room for them, since pinning them anew is slow.
        """
        if holder := self._slot.holder:
            account = holder.account
            is_due = 0 < account.driver_overflow_bytes <= account.limit_bytes - account.live_bytes
        else:
            is_due = bool(self._driver and self._driver.unattributed_overflow_bytes())
        if is_due:
            libraries.empty_caches(is_torch_locked=self._is_torch_locked(), waits=False)

    def _is_torch_locked(self) -> bool:
        return any(each.account.waits_in_driver for each in self._slot.running) and libraries.blocks_under_a_lock()

    def _release_pools(self) -> None:
        self._upstreams.release_caches()
        if self._driver:
            # A pool gives back only what it has seen freed, but this wait would spoil a task's capture.
            if libraries.is_any_loaded() and not self._slot.holder:
                runtime.deviceSynchronize()
            self._driver.trim_pools()
