"""All that this process knowingly holds on its device, with each byte counted once."""

from collections.abc import Iterable
from typing import Any

from gpuflow.devices.account import Books
from gpuflow.devices.cuda.allocator import Block
from gpuflow.devices.cuda.libraries import Counts, Jax, Library, Torch
from gpuflow.devices.cuda.rapids import Rmm
from gpuflow.devices.cuda.upstreams import Upstreams
from gpuflow.devices.residents import Buffer, Footprint, Residents, distinct_bytes
from gpuflow.devices.walking import library_of

#: Their arrays show in their own counters.
_COUNTING = frozenset({"torch", "jax", "jaxlib", "cudf", "pylibcudf"})
_MAX_OWNERS = 32


class Holdings:
    def __init__(self, ordinal: int, books: Books, rmm: Rmm, upstreams: Upstreams) -> None:
        self.rmm = rmm
        self.libraries: tuple[Library, ...] = (Torch(ordinal), rmm, Jax(ordinal))
        self._books, self._upstreams = books, upstreams
        self._adopted = Residents()
        #: Arrays that were received or unspilled. RMM's counters have them too, unless they came before gpuflow did.
        self.received = Residents()

    def adopt(self, value: object) -> int:
        return self._adopted.adopt(value, self._footprint_of)

    def counts(self) -> dict[Library, Counts]:
        return {library: counts for library in self.libraries if (counts := library.counts()) is not None}

    def unmetered_bytes(self, counts: dict[Library, Counts]) -> int:
        counted_bytes = sum(each.used_bytes for each in counts.values())
        return self._adopted.total_bytes() + counted_bytes + self._before_counting_bytes(counts)

    def held_bytes(self) -> int:
        """In use, or in a cache that gives way to a CuPy task."""
        counts = self.counts()
        cached_bytes = sum(each.cached_bytes for library, each in counts.items() if library.shares_cache)
        return self._outside_libraries_bytes(counts) + sum(each.used_bytes for each in counts.values()) + cached_bytes

    def known_bytes(self) -> int:
        """All that explains NVML's figure for the process."""
        counts = self.counts()
        # A block on its way between a cache and an account shows only in the upstream's own total.
        outside_bytes = max(self._outside_libraries_bytes(counts), self._upstreams.taken_bytes())
        return outside_bytes + sum(each.used_bytes + each.cached_bytes for each in counts.values())

    def _outside_libraries_bytes(self, counts: dict[Library, Counts]) -> int:
        # A pool's cache is reckoned from RMM's counters, so it already includes what they missed.
        missed_bytes = max(self._before_counting_bytes(counts) - counts.get(self.rmm, Counts()).cached_bytes, 0)
        with self._books:
            metered_bytes = self._books.allocated_bytes
        return metered_bytes + self._adopted.total_bytes() + self._upstreams.cached_bytes() + missed_bytes

    def _before_counting_bytes(self, counts: dict[Library, Counts]) -> int:
        return max(self.received.total_bytes() - counts.get(self.rmm, Counts()).used_bytes, 0)

    def _footprint_of(self, array: Any) -> Footprint:
        library = library_of(type(array))
        if library == "cupy":
            return Footprint(distinct_bytes(array), self._unmetered_buffers(array))
        if library == "numba":
            return Footprint(array.nbytes, [Buffer(array.__cuda_array_interface__["data"][0], array.nbytes, array)])
        if library == "torch":
            return Footprint(array.nbytes if array.is_cuda else 0)
        if library in ("jax", "jaxlib"):
            return Footprint(array.nbytes if any(device.platform == "gpu" for device in array.devices()) else 0)
        if library == "cudf":
            return Footprint(_cudf_bytes(array))
        return Footprint(array.size if library == "rmm" else 0)

    def _unmetered_buffers(self, array: Any) -> Iterable[Buffer]:
        memory, owner = array.data.mem, None
        for _ in range(_MAX_OWNERS):
            owner = getattr(memory, "_owner", None)
            if not hasattr(getattr(owner, "data", None), "mem"):
                break
            memory = owner.data.mem  # type: ignore[union-attr]
        if isinstance(owner, Block):
            if owner.books is self._books:
                return []
        elif library_of(type(owner)) in _COUNTING or type(memory).__name__ == "DLPackMemory":
            return []
        buffer = Buffer(memory.ptr, memory.size, array)
        if library_of(type(owner)) == "rmm":
            self.received.watch(buffer)
            return []
        return [buffer]


def _cudf_bytes(value: Any) -> int:
    """A data frame's own `memory_usage` answers on the device, which would wait for the tasks and be charged to one."""
    if not hasattr(type(value), "columns"):
        return int(value.memory_usage())
    return int(value.index.memory_usage() + sum(column.memory_usage(index=False) for _, column in value.items()))
