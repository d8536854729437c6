"""RMM's memory resource, which cuDF and the arrays that `distributed` receives come from."""

import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import cupy

from gpuflow.devices.cuda.libraries import Counts
from gpuflow.devices.cuda.mempools import idle_bytes, trim
from gpuflow.errors import DeviceError

MANAGED_MEMORY = (
    "gpuflow refuses managed memory ({}): it can exceed the device, so no lease bounds it and NVML does not see it"
)

_MANAGED = frozenset({"ManagedMemoryResource", "SystemMemoryResource", "SamHeadroomMemoryResource"})
_KEEPING_OR_LIMITING = frozenset({"PoolMemoryResource", "CudaAsyncMemoryResource", "LimitingResourceAdaptor"})
#: Until one of these is loaded, whatever passes through RMM is being received or unspilled, and is no task's.
_CLIENTS = ("pylibcudf", "pylibraft", "cuml", "cuvs", "xgboost", "rmm.allocators.numba", "rmm.allocators.torch")


class _Counted:
    """The user's resource, with adaptors over it that count CuPy's blocks apart from all others."""

    def __init__(self, rmm: Any, resource: Any) -> None:
        #: The resource and its upstreams, by the names of their types.
        self.chain = {type(each).__name__: each for each in _with_upstreams(resource)}
        if managed := _MANAGED.intersection(self.chain):
            raise DeviceError(MANAGED_MEMORY.format(f"RMM's {min(managed)}, as from rmm_managed_memory"))
        if "ArenaMemoryResource" in self.chain:
            raise DeviceError("gpuflow refuses RMM's ArenaMemoryResource, which does not tell its size; use a pool")
        counting = rmm.mr.StatisticsResourceAdaptor
        self.cupy, self.totals = counting(resource), counting(resource)
        #: The current resource. Its top counters are those since the last `reset_peak`.
        self.peaks = counting(self.totals)
        self.peaks.push_counters()
        self.mempool = _mempool_of(rmm, self.chain.get("CudaAsyncMemoryResource"))


class Rmm:
    """A `Library`. Its counting adaptors stay when a run ends, as results that they have counted may outlive it."""

    peak_method = "rmm_counters"
    shares_cache = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counted: _Counted | None = None
        self._rmm: Any = None
        with suppress(Exception):  # absent, or built for another CUDA
            self._rmm = import_module("rmm")
            self._rmm.register_reinitialize_hook(self._let_go)

    @property
    def is_configured(self) -> bool:
        """Whether the user has chosen a resource that keeps or limits memory."""
        counted = self._counted
        return counted is not None and not _KEEPING_OR_LIMITING.isdisjoint(counted.chain)

    @property
    def limit_bytes(self) -> int | None:
        counted = self._counted
        limiter = None if counted is None else counted.chain.get("LimitingResourceAdaptor")
        return None if limiter is None else int(limiter.get_allocation_limit())

    @property
    def cupy_bytes(self) -> int:
        counted = self._counted
        return 0 if counted is None else int(counted.cupy.allocation_counts.current_bytes)

    @property
    def has_clients(self) -> bool:
        return any(name in sys.modules for name in _CLIENTS)

    def follow(self) -> bool:
        """Take up the current resource, which the user may replace at any time. Returns whether it is new."""
        with suppress(AttributeError, KeyError):  # cuDF is absent, or halfway through its import
            if sys.modules["cudf"].get_option("spill"):
                raise DeviceError(
                    "gpuflow refuses cuDF's own spilling, which moves memory behind the ledger's back; "
                    "leave out enable_cudf_spill and CUDF_SPILL, and gpuflow spills the results itself"
                )
        if self._rmm is None:
            return False
        with self._lock:
            resource = self._rmm.mr.get_current_device_resource()
            if self._counted is not None and resource is self._counted.peaks:
                return False
            self._counted = _Counted(self._rmm, resource)
            self._rmm.mr.set_current_device_resource(self._counted.peaks)
            return True

    def allocate(self, size_bytes: int) -> Any:
        """For CuPy. It goes past the other libraries' counters, since the meter counts it."""
        counted, stream = self._counted, self._rmm.pylibrmm.stream.Stream(obj=cupy.cuda.get_current_stream())
        buffer = self._rmm.DeviceBuffer(size=size_bytes, stream=stream, mr=counted and counted.cupy)
        memory = cupy.cuda.UnownedMemory(buffer.ptr, size_bytes, buffer, cupy.cuda.runtime.getDevice())
        return cupy.cuda.MemoryPointer(memory, 0)

    def counts(self) -> Counts | None:
        if (counted := self._counted) is None:
            return None
        totals, cached_bytes = counted.totals.allocation_counts, idle_bytes(counted.mempool)
        if (pool := counted.chain.get("PoolMemoryResource")) is not None:
            cached_bytes = pool.pool_size() - totals.current_bytes - self.cupy_bytes
        peak_bytes = counted.peaks.allocation_counts.peak_bytes
        return Counts(totals.current_bytes, totals.total_bytes, max(cached_bytes, 0), peak_bytes)

    def reset_peak(self) -> None:
        with self._lock:
            if self._counted is not None:
                self._counted.peaks.pop_counters()
                self._counted.peaks.push_counters()

    def growth_bytes(self, start: Counts, end: Counts) -> int | None:
        return end.peak_bytes

    def release_cache(self) -> None:
        """Only an asynchronous resource can: a pool never shrinks."""
        if (counted := self._counted) is not None:
            trim(counted.mempool)

    def _let_go(self) -> None:
        """A pool keeps its memory for as long as anything refers to it."""
        with self._lock:
            self._counted = None


def _mempool_of(rmm: Any, resource: Any) -> int | None:
    """RMM keeps its handle to itself, but the driver tells which pool a block came from."""
    if resource is None:
        return None
    driver = import_module("cuda.bindings.driver")
    block = rmm.DeviceBuffer(size=1, mr=resource)
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
    status, mempool = driver.cuPointerGetAttribute(attribute, block.ptr)
    return None if status else int(mempool) or None


def _with_upstreams(resource: Any) -> Iterator[Any]:
    yield resource
    if hasattr(resource, "get_upstream"):
        yield from _with_upstreams(resource.get_upstream())
