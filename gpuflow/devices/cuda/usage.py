"""All that this process knowingly holds on its device, with each byte counted once.

The driver meter knows all of it. Without that, it is the sum of the blocks, pools and stored arrays that can be seen.
"""

from collections.abc import Iterable
from typing import Any

from gpuflow.devices.account import AllocationTracker
from gpuflow.devices.cuda.allocator import ChargedBlock
from gpuflow.devices.cuda.caches import StoredTensors
from gpuflow.devices.cuda.rapids import Rmm
from gpuflow.devices.cuda.upstreams import Upstreams
from gpuflow.devices.driver.accounts import DriverMeter
from gpuflow.devices.residents import Buffer, Footprint, Residents, distinct_bytes
from gpuflow.devices.walking import array_library_of, library_of

#: Ends a chain of owners that runs in a circle.
_MAX_OWNERS = 32


class ProcessUsage:
    def __init__(
        self,
        tracker: AllocationTracker,
        rmm: Rmm,
        upstreams: Upstreams,
        driver: DriverMeter | None,
        tensors: StoredTensors,
    ) -> None:
        self._tensors = tensors
        self._tracker, self._rmm, self._upstreams, self._driver = tracker, rmm, upstreams, driver
        self._adopted = Residents()

    def adopt(self, value: object) -> int:
        return self._adopted.adopt(value, self._footprint_of)

    def resident_bytes(self) -> int:
        with self._tracker:
            total_bytes = self._tracker.resident_bytes + self._adopted.total_bytes()
        if self._driver:
            total_bytes += max(self._driver.unattributed_bytes() - self._rmm.pool_bytes(), 0)
        return total_bytes

    def held_bytes(self) -> int:
        if self._driver:
            return self._driver.held_bytes()
        with self._tracker:
            used_bytes = self._tracker.allocated_bytes + self._adopted.total_bytes()
        cached_bytes = self._upstreams.cached_bytes() + self._rmm.cached_bytes() + self.unused_pool_bytes()
        # A block on its way between a cache and an account shows only in the upstream's own total.
        return max(used_bytes + cached_bytes, self._upstreams.taken_bytes())

    def unused_pool_bytes(self) -> int:
        """What only RMM and CuPy can have. Arrays from before the pool was hooked are adopted."""
        return max(self._rmm.unused_pool_bytes() - self._adopted.total_bytes(), 0) if self._rmm.has_pool else 0

    def _footprint_of(self, array: Any) -> Footprint:
        library = array_library_of(type(array))
        if library == "cupy":
            return Footprint(distinct_bytes(array), self._uncharged_buffers(array))
        if library == "torch" and array.is_cuda:
            self._tensors.watch(array)
            storage = array.untyped_storage()
            copy_bytes = min(array.nbytes, storage.nbytes())
            buffer = Buffer(storage.data_ptr(), storage.nbytes(), array)
        elif library in ("jax", "jaxlib") and any(device.platform == "gpu" for device in array.devices()):
            copy_bytes, buffer = array.nbytes, Buffer(id(array), array.nbytes, array)
        elif library == "numba":
            copy_bytes, buffer = array.nbytes, Buffer(array.__cuda_array_interface__["data"][0], array.nbytes, array)
        elif library in ("cudf", "rmm"):
            copy_bytes = _cudf_bytes(array) if library == "cudf" else array.size
            buffer = Buffer(id(array), 0 if self._rmm.is_configured else copy_bytes, array)
        else:
            return Footprint()
        return Footprint(copy_bytes, [] if self._driver else [buffer])

    def _uncharged_buffers(self, array: Any) -> Iterable[Buffer]:
        memory, owner = array.data.mem, None
        for _ in range(_MAX_OWNERS):
            owner = getattr(memory, "_owner", None)
            if not hasattr(getattr(owner, "data", None), "mem"):
                break
            memory = owner.data.mem  # type: ignore[union-attr]
        if isinstance(owner, ChargedBlock) or self._rmm.has_charged(memory.ptr):
            return []
        is_in_pool = self._rmm.has_pool and library_of(type(owner)) == "rmm"
        return [Buffer(memory.ptr, memory.size, array)] if is_in_pool or not self._driver else []


def _cudf_bytes(value: Any) -> int:
    """A data frame's own `memory_usage` answers on the device, which would wait for the tasks and be charged to one."""
    if not hasattr(type(value), "columns"):
        return int(value.memory_usage())
    return int(value.index.memory_usage() + sum(column.memory_usage(index=False) for _, column in value.items()))
