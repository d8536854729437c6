"""RMM's memory resource, which cuDF and the arrays that `distributed` receives come from.

The driver meter sees all that a plain resource does. One that keeps memory hides its blocks from the driver, so it is
made an upstream of the meter by thread, for RMM's own users as for CuPy.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import cupy

from gpuflow.devices.cuda.mempools import idle_bytes, trim
from gpuflow.errors import DeviceError

MANAGED_MEMORY = (
    "gpuflow refuses managed memory ({}): it can exceed the device, so no lease bounds it and NVML does not see it"
)
_MANAGED = frozenset({"ManagedMemoryResource", "SystemMemoryResource", "SamHeadroomMemoryResource"})
_KEEPING_OR_LIMITING = frozenset({"PoolMemoryResource", "CudaAsyncMemoryResource", "LimitingResourceAdaptor"})


class RmmBlock(NamedTuple):
    address: int
    #: Its death ends the charge, and frees a block that has overflowed.
    charge: object = None
    has_overflowed: bool = False


#: Given a size and a function that allocates it, charges the calling thread.
Charge: TypeAlias = Callable[[int, Callable[[int], Any]], RmmBlock]


class _HookedResource:
    """The user's resource, beneath the callbacks that have each block charged."""

    def __init__(self, rmm: Any, resource: Any, chain: dict[str, Any]) -> None:
        self.chain = chain
        self.counted = rmm.mr.StatisticsResourceAdaptor(resource)
        self.mempool = _mempool_of(rmm, chain.get("CudaAsyncMemoryResource"))
        self.charges: dict[int, RmmBlock] = {}

    def deallocate(self, address: int, size_bytes: int, stream: Any) -> None:
        if not self.charges.pop(address, RmmBlock(address)).has_overflowed:
            self.counted.deallocate(address, size_bytes, stream)


class Rmm:
    """Its callbacks stay over the user's resource when a run ends, since blocks that went through them outlive it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._charge: Charge = lambda size_bytes, allocate: RmmBlock(allocate(size_bytes))
        self._current: Any = None
        self._hooked: _HookedResource | None = None
        #: By the id of its callback resource, which a user may keep and set again.
        self._hooks: weakref.WeakValueDictionary[int, _HookedResource] = weakref.WeakValueDictionary()
        #: Blocks in C++ objects do not keep their resource alive, so one that has been replaced waits here for them.
        self._replaced: list[Any] = []
        self._rmm: Any = None
        with suppress(Exception):  # absent, or built for another CUDA
            self._rmm = import_module("rmm")
            self._rmm.register_reinitialize_hook(self._let_go)

    @property
    def is_configured(self) -> bool:
        """Whether the user has chosen a resource that keeps or limits memory."""
        return self._hooked is not None

    @property
    def limit_bytes(self) -> int | None:
        limiter = self._part("LimitingResourceAdaptor")
        return None if limiter is None else int(limiter.get_allocation_limit())

    @property
    def has_pool(self) -> bool:
        return self._part("PoolMemoryResource") is not None

    def pool_bytes(self) -> int:
        pool = self._part("PoolMemoryResource")
        return 0 if pool is None else int(pool.pool_size())

    def unused_pool_bytes(self) -> int:
        """Blocks from before the pool was hooked count as unused."""
        hooked = self._hooked
        return 0 if hooked is None else max(self.pool_bytes() - int(hooked.counted.allocation_counts.current_bytes), 0)

    def cached_bytes(self) -> int:
        """In the driver's pool beneath an asynchronous resource."""
        hooked = self._hooked
        return 0 if hooked is None else idle_bytes(hooked.mempool)

    def has_charged(self, address: int) -> bool:
        return any(address in each.charges for each in self._hooks.values())

    def follow(self, charge: Charge) -> bool:
        """Take up the current resource, which the user may replace at any time. Returns whether it is new."""
        with suppress(AttributeError, KeyError):  # cuDF is absent, or halfway through its import
            if sys.modules["cudf"].get_option("spill"):
                raise DeviceError(
                    "gpuflow refuses cuDF's own spilling, which moves memory without telling it; "
                    "leave out enable_cudf_spill and CUDF_SPILL, and gpuflow spills the results itself"
                )
        if self._rmm is None:
            return False
        self._charge = charge
        with self._lock:
            resource = self._rmm.mr.get_current_device_resource()
            if resource is self._current:
                return False
            chain = _checked({type(each).__name__: each for each in _with_upstreams(resource)})
            self._let_go()
            if not _KEEPING_OR_LIMITING.isdisjoint(chain):
                hooked = _HookedResource(self._rmm, resource, chain)
                resource = self._rmm.mr.CallbackMemoryResource(
                    partial(self._allocate_for_rmm, hooked), hooked.deallocate
                )
                self._hooks[id(resource)] = hooked
                self._rmm.mr.set_current_device_resource(resource)
            self._current, self._hooked = resource, self._hooks.get(id(resource))
            return True

    def allocate(self, size_bytes: int) -> Any:
        """For CuPy, whose blocks are charged already."""
        hooked, stream = self._hooked, self._rmm.pylibrmm.stream.Stream(obj=cupy.cuda.get_current_stream())
        buffer = self._rmm.DeviceBuffer(size=size_bytes, stream=stream, mr=hooked and hooked.counted)
        memory = cupy.cuda.UnownedMemory(buffer.ptr, size_bytes, buffer, cupy.cuda.runtime.getDevice())
        return cupy.cuda.MemoryPointer(memory, 0)

    def release_cache(self) -> None:
        """Only an asynchronous resource can: a pool never shrinks."""
        if (hooked := self._hooked) is not None:
            trim(hooked.mempool)

    def _allocate_for_rmm(self, hooked: _HookedResource, size_bytes: int, stream: Any) -> int:
        block = self._charge(size_bytes, partial(hooked.counted.allocate, stream=stream))
        hooked.charges[block.address] = block
        return int(block.address)

    def _let_go(self) -> None:
        """A pool keeps its memory for as long as anything refers to it."""
        resources = {id(each): each for each in (*self._replaced, self._current)}
        self._replaced = [each for key, each in resources.items() if key in self._hooks and self._hooks[key].charges]
        self._current = self._hooked = None

    def _part(self, name: str) -> Any:
        hooked = self._hooked
        return None if hooked is None else hooked.chain.get(name)


def _checked(chain: dict[str, Any]) -> dict[str, Any]:
    if managed := _MANAGED.intersection(chain):
        raise DeviceError(MANAGED_MEMORY.format(f"RMM's {min(managed)}, as from rmm_managed_memory"))
    if "ArenaMemoryResource" in chain:
        raise DeviceError("gpuflow refuses RMM's ArenaMemoryResource, which does not tell its size; use a pool")
    return chain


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
