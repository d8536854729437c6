"""A stand-in for CUPTI, which does not start over a fake driver."""

import sys
import threading
from enum import IntEnum
from types import SimpleNamespace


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
