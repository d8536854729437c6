"""Where CuPy's blocks come from: one long-lived source that all tasks share, so that no task calls `cudaFree`."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import cupy
from cupy.cuda import memory

from gpuflow.devices.cuda import mempools
from gpuflow.devices.cuda.rapids import MANAGED_MEMORY, Rmm
from gpuflow.devices.cuda.streams import Streams
from gpuflow.errors import DeviceError

#: From bytes to a `MemoryPointer`.
Allocate: TypeAlias = Callable[[int], Any]

_KEEP_EVERYTHING = 2**64 - 1


class Upstream(NamedTuple):
    name: str
    allocate: Allocate


class Upstreams:
    def __init__(self, ordinal: int, rmm: Rmm, streams: Streams) -> None:
        self._rmm, self._streams = rmm, streams
        self._default_pool = cupy.get_default_memory_pool()
        self._users_pool: Any = None
        self._mempool = mempools.current_mempool(ordinal)
        self._kept_before_bytes: int | None = None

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
        if self._mempool is None or self._default_pool.get_limit() or "ucxx" in sys.modules:
            return Upstream("cupy_pool", self._default_pool.malloc)
        if self._kept_before_bytes is None:
            self._kept_before_bytes = mempools.keep_up_to(self._mempool, _KEEP_EVERYTHING)
        # CuPy's pool caches for each stream apart, and one small array can pin a large block of it.
        return Upstream("cuda_malloc_async", self._allocate_in_stream_order)

    def cached_bytes(self) -> int:
        return int(sum(pool.free_bytes() for pool in self._pools()) + mempools.idle_bytes(self._mempool))

    def taken_bytes(self) -> int:
        """In CuPy's blocks and caches together."""
        pooled_bytes = sum(pool.total_bytes() for pool in self._pools()) + mempools.reserved_bytes(self._mempool)
        return int(pooled_bytes + self._rmm.cupy_bytes)

    def release_caches(self) -> None:
        for pool in self._pools():
            pool.free_all_blocks()
        mempools.trim(self._mempool)

    def close(self) -> None:
        if self._mempool is not None and self._kept_before_bytes is not None:
            mempools.keep_up_to(self._mempool, self._kept_before_bytes)
            mempools.trim(self._mempool)

    def _pools(self) -> list[Any]:
        return [self._default_pool] if self._users_pool is None else [self._default_pool, self._users_pool]

    def _allocate_in_stream_order(self, size_bytes: int) -> Any:
        # A user's own stream may be capturing a graph, and a free on the legacy stream holds up all the others.
        if cupy.cuda.get_current_stream().ptr in self._streams.pointers:
            return memory.malloc_async(size_bytes)
        return self._default_pool.malloc(size_bytes)


def _refuse_managed(allocator: Allocate) -> None:
    block = allocator(1).mem
    kind = getattr(block, "identity", type(block).__name__)  # a pool's block names what is beneath it
    if kind in ("ManagedMemory", "SystemMemory"):
        raise DeviceError(MANAGED_MEMORY.format(f"CuPy's allocator gives {kind}"))
