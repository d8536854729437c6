"""Where CuPy's blocks come from: one long-lived source that all tasks share, so that no task calls `cudaFree`."""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import cupy
from cupy.cuda import memory

from gpuflow.devices.cuda import mempools
from gpuflow.devices.cuda.rapids import MANAGED_MEMORY, Rmm
from gpuflow.errors import DeviceError

#: From bytes to a `MemoryPointer`.
Allocate: TypeAlias = Callable[[int], Any]

#: By default a pool gives all back at each synchronisation, and so after each task.
_KEEP_EVERYTHING = 2**64 - 1
_DEFAULT_STREAMS = (cupy.cuda.Stream.null.ptr, cupy.cuda.Stream.ptds.ptr)


class Upstream(NamedTuple):
    name: str
    allocate: Allocate


class Upstreams:
    def __init__(self, ordinal: int, rmm: Rmm) -> None:
        self._ordinal, self._rmm = ordinal, rmm
        self._default_pool = cupy.get_default_memory_pool()
        self._users_pool: Any = None
        #: Found at the first allocation, since asking for it makes a CUDA context.
        self._mempool: int | None = None
        self._kept_before_bytes = 0
        self._lock = threading.Lock()

    def choose(self, allocator: Allocate) -> Upstream:
        """The upstream that stands for the allocator that the user has given CuPy, or left it with."""
        pool = getattr(allocator, "__self__", None)
        if pool is not self._default_pool and getattr(allocator, "__name__", None) != "rmm_cupy_allocator":
            _refuse_managed(allocator)
            if isinstance(pool, memory.MemoryPool):
                self._users_pool = pool
            return Upstream("user", allocator)
        if self._rmm.is_configured:
            # Otherwise CuPy would have only what the pool leaves.
            return Upstream("rmm", self._rmm.allocate)
        # The limit of CUPY_GPU_MEMORY_LIMIT is the pool's, and UCX shares only plain blocks between processes.
        if not mempools.are_supported(self._ordinal) or self._default_pool.get_limit() or "ucxx" in sys.modules:
            return Upstream("cupy_pool", self._default_pool.malloc)
        # One small array can pin a large block of CuPy's own pool.
        return Upstream("cuda_malloc_async", self._allocate_in_stream_order)

    def cached_bytes(self) -> int:
        return int(sum(pool.free_bytes() for pool in self._pools()) + mempools.idle_bytes(self._mempool))

    def taken_bytes(self) -> int:
        """In CuPy's blocks and caches together."""
        return int(sum(pool.total_bytes() for pool in self._pools()) + mempools.reserved_bytes(self._mempool))

    def release_caches(self) -> None:
        for pool in self._pools():
            pool.free_all_blocks()
        if self._mempool is not None:
            cupy.cuda.get_current_stream().synchronize()  # the driver gives back only what it has seen freed
            mempools.trim(self._mempool)
        self._rmm.release_cache()

    def close(self) -> None:
        if self._mempool is not None:
            mempools.keep_up_to(self._mempool, self._kept_before_bytes)
            mempools.trim(self._mempool)

    def _pools(self) -> list[Any]:
        return [self._default_pool] if self._users_pool is None else [self._default_pool, self._users_pool]

    def _allocate_in_stream_order(self, size_bytes: int) -> Any:
        # A user's own stream may be capturing a graph, or be destroyed before the block is freed on it.
        if cupy.cuda.get_current_stream().ptr not in _DEFAULT_STREAMS:
            return self._default_pool.malloc(size_bytes)
        if self._mempool is None:
            with self._lock:
                if self._mempool is None:
                    mempool = int(cupy.cuda.runtime.deviceGetMemPool(self._ordinal))
                    self._kept_before_bytes = mempools.keep_up_to(mempool, _KEEP_EVERYTHING)
                    self._mempool = mempool
        return memory.malloc_async(size_bytes)


def _refuse_managed(allocator: Allocate) -> None:
    block = allocator(1).mem
    kind = getattr(block, "identity", type(block).__name__)  # a pool's block names what is beneath it
    if kind in ("ManagedMemory", "SystemMemory"):
        raise DeviceError(MANAGED_MEMORY.format(f"CuPy's allocator gives {kind}"))
