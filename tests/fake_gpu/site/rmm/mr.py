"""The memory resources that gpuflow and dask-cuda name."""

import ctypes
import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from rmm.pylibrmm.stream import DEFAULT_STREAM
from tests.fake_gpu import driver, runtime
from tests.fake_gpu.process import runtime_library

_lock = threading.RLock()
_ATTACH_GLOBAL = 1


def _allocate(function, *arguments):
    try:
        return runtime.fetch(function, *arguments)
    except driver.DriverError as error:
        if error.code != driver.OUT_OF_MEMORY:
            raise
        runtime_library().cudaGetLastError()
        raise MemoryError(f"std::bad_alloc: out_of_memory: {error}") from None


class DeviceMemoryResource:
    pass


class CudaMemoryResource(DeviceMemoryResource):
    def allocate(self, nbytes, stream=DEFAULT_STREAM):
        return _allocate("cudaMalloc", nbytes)

    def deallocate(self, ptr, nbytes, stream=DEFAULT_STREAM):
        with suppress(driver.DriverError):  # RMM's frees never raise
            runtime.free(ptr)


class ManagedMemoryResource(CudaMemoryResource):
    def allocate(self, nbytes, stream=DEFAULT_STREAM):
        return _allocate("cudaMallocManaged", nbytes, _ATTACH_GLOBAL)


class CudaAsyncMemoryResource(DeviceMemoryResource):
    def __init__(self, initial_pool_size=None, release_threshold=None, enable_ipc=False, enable_fabric=False):
        runtime.free(0)
        self._pool = driver.create_pool(runtime.fetch("cudaGetDevice"))
        driver.set_release_threshold(self._pool, 2**64 - 1 if release_threshold is None else release_threshold)
        if initial_pool_size:
            self.deallocate(self.allocate(initial_pool_size), initial_pool_size)

    def __del__(self):
        with suppress(driver.DriverError):
            runtime.call("cudaMemPoolDestroy", self._pool)

    def allocate(self, nbytes, stream=DEFAULT_STREAM):
        return _allocate("cudaMallocFromPoolAsync", nbytes, self._pool, stream.handle)

    def deallocate(self, ptr, nbytes, stream=DEFAULT_STREAM):
        with suppress(driver.DriverError):
            runtime.call("cudaFreeAsync", ptr, stream.handle)


class CallbackMemoryResource(DeviceMemoryResource):
    def __init__(self, allocate_func, deallocate_func):
        self._allocate, self._deallocate = allocate_func, deallocate_func

    def allocate(self, nbytes, stream=DEFAULT_STREAM):
        return self._allocate(nbytes, stream)

    def deallocate(self, ptr, nbytes, stream=DEFAULT_STREAM):
        self._deallocate(ptr, nbytes, stream)


class UpstreamResourceAdaptor(DeviceMemoryResource):
    def __init__(self, upstream_mr):
        self.upstream_mr = upstream_mr

    def get_upstream(self):
        return self.upstream_mr


class ArenaMemoryResource(UpstreamResourceAdaptor):
    pass


class PoolMemoryResource(UpstreamResourceAdaptor):
    """Unlike the real one it never fragments, and grows by just what it lacks."""

    def __init__(self, upstream_mr, initial_pool_size=None, maximum_pool_size=None):
        super().__init__(upstream_mr)
        self._size_bytes, self._used_bytes, self._most_bytes = 0, 0, maximum_pool_size or 2**62
        self._chunks = {}
        self._grow(available_device_memory()[0] // 2 if initial_pool_size is None else initial_pool_size)

    def __del__(self):
        for ptr, nbytes in self._chunks.items():
            self.upstream_mr.deallocate(ptr, nbytes)

    def _grow(self, nbytes):
        self._chunks[self.upstream_mr.allocate(nbytes)] = nbytes
        self._size_bytes += nbytes

    def pool_size(self):
        return self._size_bytes

    def allocate(self, nbytes, stream=DEFAULT_STREAM):
        with _lock:
            if self._used_bytes + nbytes > self._most_bytes:
                raise MemoryError("std::bad_alloc: out_of_memory: Maximum pool size exceeded")
            if (short_bytes := self._used_bytes + nbytes - self._size_bytes) > 0:
                self._grow(short_bytes)
            self._used_bytes += nbytes
        runtime.free(0)
        return driver.fetch("fakeAllocateUncharged", nbytes)

    def deallocate(self, ptr, nbytes, stream=DEFAULT_STREAM):
        with _lock:
            self._used_bytes -= nbytes
        with suppress(driver.DriverError):
            driver.call("fakeFreeUncharged", ptr)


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

    def allocate(self, nbytes, stream=DEFAULT_STREAM):
        ptr = self.upstream_mr.allocate(nbytes, stream)
        self._add(nbytes, nbytes, nbytes)
        return ptr

    def deallocate(self, ptr, nbytes, stream=DEFAULT_STREAM):
        self.upstream_mr.deallocate(ptr, nbytes, stream)
        self._add(-nbytes, 0, 0)

    def _add(self, current_bytes, peak_bytes, total_bytes):
        with _lock:
            top = self._stack[-1]
            top.peak_bytes = max(top.peak_bytes, top.current_bytes + peak_bytes)
            top.current_bytes += current_bytes
            top.total_bytes += total_bytes


_current = [CudaMemoryResource()]


def available_device_memory():
    total_bytes = ctypes.c_size_t()
    return runtime.fetch("cudaMemGetInfo", ctypes.byref(total_bytes)), total_bytes.value


def get_current_device_resource():
    return _current[0]


def set_current_device_resource(mr):
    _current[0] = mr
