"""The memory resources that gpuflow and dask-cuda name."""

import threading
from dataclasses import dataclass, replace

from fake_cuda import real, runtime

_lock = threading.RLock()


class CudaMemoryResource:
    def allocate(self, nbytes):
        try:
            return runtime.malloc(nbytes)
        except real.CUDARuntimeError as error:
            raise MemoryError(f"std::bad_alloc: out_of_memory: {error}") from None

    def deallocate(self, ptr, nbytes):
        runtime.free(ptr)


class ManagedMemoryResource(CudaMemoryResource):
    pass


class UpstreamResourceAdaptor:
    def __init__(self, upstream_mr):
        self.upstream_mr = upstream_mr

    def get_upstream(self):
        return self.upstream_mr


class ArenaMemoryResource(UpstreamResourceAdaptor):
    pass


class PoolMemoryResource(UpstreamResourceAdaptor):
    def __init__(self, upstream_mr, initial_pool_size, maximum_pool_size=None):
        super().__init__(upstream_mr)
        self._size_bytes, self._used_bytes, self._most_bytes = 0, 0, maximum_pool_size or 2**62
        self._chunks = {}
        self._grow(initial_pool_size)

    def __del__(self):
        for ptr, nbytes in self._chunks.items():
            self.upstream_mr.deallocate(ptr, nbytes)

    def _grow(self, nbytes):
        self._chunks[self.upstream_mr.allocate(nbytes)] = nbytes
        self._size_bytes += nbytes

    def pool_size(self):
        return self._size_bytes

    def allocate(self, nbytes):
        with _lock:
            if self._used_bytes + nbytes > self._most_bytes:
                raise MemoryError("std::bad_alloc: out_of_memory: Maximum pool size exceeded")
            if (short_bytes := self._used_bytes + nbytes - self._size_bytes) > 0:
                self._grow(short_bytes)
            self._used_bytes += nbytes
            return runtime._map(nbytes)

    def deallocate(self, ptr, nbytes):
        with _lock:
            self._used_bytes -= nbytes
            del runtime._blocks[ptr]


@dataclass
class Statistics:
    current_bytes: int = 0
    peak_bytes: int = 0
    total_bytes: int = 0


class StatisticsResourceAdaptor(UpstreamResourceAdaptor):
    def __init__(self, upstream_mr):
        super().__init__(upstream_mr)
        self._stack = [Statistics()]

    @property
    def allocation_counts(self):
        return replace(self._stack[-1])

    def push_counters(self):
        self._stack.append(Statistics())

    def pop_counters(self):
        inner = self._stack.pop()
        self._add(inner.current_bytes, inner.peak_bytes, inner.total_bytes)

    def allocate(self, nbytes):
        ptr = self.upstream_mr.allocate(nbytes)
        self._add(nbytes, nbytes, nbytes)
        return ptr

    def deallocate(self, ptr, nbytes):
        self.upstream_mr.deallocate(ptr, nbytes)
        self._add(-nbytes, 0, 0)

    def _add(self, current_bytes, peak_bytes, total_bytes):
        with _lock:
            top = self._stack[-1]
            top.peak_bytes = max(top.peak_bytes, top.current_bytes + peak_bytes)
            top.current_bytes += current_bytes
            top.total_bytes += total_bytes


_current = [CudaMemoryResource()]


def get_current_device_resource():
    return _current[0]


def set_current_device_resource(mr):
    _current[0] = mr
