"""Stand-ins for the counters of PyTorch and JAX, and for CUPTI, over the fake GPU's memory."""

import sys
import threading
from enum import IntEnum
from types import SimpleNamespace

from tests.fake_gpu import runtime


class CachingAllocator:
    """Like PyTorch's, it keeps what is freed."""

    def __init__(self):
        self.used = self.reserved = self.peak = self.total = 0
        self._chunks = []

    def allocate(self, size_bytes):
        if (short_bytes := self.used + size_bytes - self.reserved) > 0:
            try:
                self._chunks.append(runtime.malloc(short_bytes))
            except RuntimeError:
                raise RuntimeError(f"CUDA out of memory. Tried to allocate {size_bytes} bytes") from None
            self.reserved += short_bytes
        self.used += size_bytes
        self.total += size_bytes
        self.peak = max(self.peak, self.used)

    def free(self, size_bytes):
        self.used -= size_bytes

    def use(self, size_bytes):
        self.allocate(size_bytes)
        self.free(size_bytes)

    def empty_cache(self):
        while self._chunks and not self.used:
            runtime.free(self._chunks.pop())
            self.reserved = 0


def torch():
    """Starts it in this process, if need be, and returns its allocator."""
    if "torch.cuda" not in sys.modules:
        heap = CachingAllocator()
        sys.modules["torch.cuda"] = SimpleNamespace(
            heap=heap,
            is_initialized=lambda: True,
            empty_cache=heap.empty_cache,
            reset_peak_memory_stats=lambda device: setattr(heap, "peak", heap.used),
            memory_stats_as_nested_dict=lambda device: {
                "allocated_bytes": {"all": {"current": heap.used, "peak": heap.peak, "allocated": heap.total}},
                "reserved_bytes": {"all": {"current": heap.reserved}},
            },
        )
    return sys.modules["torch.cuda"].heap


def jax():
    heap = CachingAllocator()
    device = SimpleNamespace(
        memory_stats=lambda: {
            "bytes_in_use": heap.used,
            "peak_bytes_in_use": heap.peak,
            "pool_bytes": heap.reserved,
            "num_allocs": heap.total,
        }
    )
    backend = SimpleNamespace(local_devices=lambda: [device])
    sys.modules["jax._src.xla_bridge"] = SimpleNamespace(_backends={"cuda": backend})
    return heap


class Cupti:
    ActivityKind = IntEnum("ActivityKind", "CONCURRENT_KERNEL EXTERNAL_CORRELATION DRIVER RUNTIME")
    ActivityFlag = IntEnum("ActivityFlag", "FLUSH_FORCED")
    ExternalCorrelationKind = IntEnum("ExternalCorrelationKind", "CUSTOM0")

    def __init__(self):
        self.enabled = set()
        self._callers, self._records, self._launches = {}, [], 0
        self._lock = threading.Lock()
        sys.modules["cupti.cupti"] = self
        sys.modules["cupti"] = SimpleNamespace(cupti=self, __path__=[])

    def launch(self, name, block=256, registers=32, shared_bytes=0, duration_ns=1000):
        kinds = self.ActivityKind
        with self._lock:
            self._launches += 1
            call = {"correlation_id": self._launches}
            shape = {"grid_x": 10, "grid_y": 1, "grid_z": 1, "block_x": block, "block_y": 1, "block_z": 1}
            sizes = {"static_shared_memory": 0, "dynamic_shared_memory": shared_bytes, "local_memory_per_thread": 0}
            times = {"start": 5, "end": 0 if duration_ns is None else 5 + duration_ns}
            kernel = {"name": name, "registers_per_thread": registers, **shape, **sizes, **times}
            records = [SimpleNamespace(kind=kinds.CONCURRENT_KERNEL, **call, **kernel)]
            if (number := self._callers.get(threading.get_ident())) is not None:
                caller = {"external_kind": self.ExternalCorrelationKind.CUSTOM0, "external_id": number}
                records.insert(self._launches % 2, SimpleNamespace(kind=kinds.EXTERNAL_CORRELATION, **call, **caller))
            self._records += [*records, SimpleNamespace(kind=kinds.DRIVER, **call)]

    def activity_register_callbacks(self, requested, completed):
        self._completed = completed

    def activity_enable(self, kind):
        self.enabled.add(kind)

    def activity_disable(self, kind):
        self.enabled.discard(kind)

    def activity_push_external_correlation_id(self, kind, number):
        self._callers[threading.get_ident()] = number

    def activity_pop_external_correlation_id(self, kind):
        return self._callers.pop(threading.get_ident())

    def activity_flush_all(self, flag):
        with self._lock:
            records, self._records = self._records, []
            self._completed(records)
