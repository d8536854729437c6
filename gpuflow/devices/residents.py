"""The stored buffers that no meter counted: received, scattered, unspilled, or made by another allocator."""

import math
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from gpuflow.devices.walking import PLAIN_TYPES, Remainder, arrays_in


class Buffer(NamedTuple):
    #: The same for every array that shares the buffer.
    key: Hashable
    size_bytes: int
    #: Weakly referable, and keeps the buffer alive.
    holder: object


class Footprint(NamedTuple):
    """What one array takes on a device."""

    copy_bytes: int = 0
    #: Those of its buffers that nothing else counts.
    buffers: Iterable[Buffer] = ()


class Residents:
    """Counts each buffer once, until the last of its known holders dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._total_bytes = 0
        #: Of all the buffers that it has ever counted.
        self.adopted_bytes = 0
        self._sizes_bytes: dict[Hashable, int] = {}
        self._holder_counts: Counter[Hashable] = Counter()
        self._watches: dict[tuple[Hashable, int], weakref.ref[object]] = {}
        #: A holder can die in any thread, even one that has the lock, so its death is only noted here.
        self._dead: deque[tuple[Hashable, int]] = deque()

    def adopt(self, value: object, footprint_of: Callable[[Any], Footprint], remainder: Remainder | None = None) -> int:
        """Watch the buffers of every array in the value. Returns the bytes of a copy."""
        if remainder is None and type(value) in PLAIN_TYPES:
            return 0
        copy_bytes = 0
        for array in arrays_in(value, remainder):
            # An array of a kind that cannot be read stays uncounted; its task must not fail for that.
            with suppress(Exception):
                footprint = footprint_of(array)
                copy_bytes += footprint.copy_bytes
                for buffer in footprint.buffers:
                    self.watch(buffer)
        return copy_bytes

    def counts(self, key: Hashable) -> bool:
        with self._lock:
            self._forget_dead()
            return key in self._sizes_bytes

    def total_bytes(self) -> int:
        if self._dead:
            with self._lock:
                self._forget_dead()
        return self._total_bytes

    def died_bytes(self) -> int:
        """Of all the buffers that it has counted and that are gone."""
        with self._lock:
            self._forget_dead()
            return self.adopted_bytes - self._total_bytes

    def watch(self, buffer: Buffer) -> None:
        watch = (buffer.key, id(buffer.holder))
        with self._lock:
            # Ids and addresses are reused, so the dead go first.
            self._forget_dead()
            if watch in self._watches:
                return
            self._watches[watch] = weakref.ref(buffer.holder, lambda _: self._dead.append(watch))
            self._holder_counts[buffer.key] += 1
            if buffer.key not in self._sizes_bytes:
                self._sizes_bytes[buffer.key] = buffer.size_bytes
                self._total_bytes += buffer.size_bytes
                self.adopted_bytes += buffer.size_bytes

    def _forget_dead(self) -> None:
        while self._dead:
            watch = key, _ = self._dead.popleft()
            del self._watches[watch]
            self._holder_counts[key] -= 1
            if not self._holder_counts[key]:
                del self._holder_counts[key]
                self._total_bytes -= self._sizes_bytes.pop(key)


def distinct_bytes(view: Any) -> int:
    """An array's size with its broadcast axes left out, as Dask leaves them out when it sends one."""
    if 0 not in view.strides or not view.size:
        return int(view.nbytes)
    return int(view.itemsize * math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride))
