"""Each task's kernel launches, from CUPTI's activity records. A profiler that fails warns once and records nothing."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from cupy.cuda import runtime

from gpuflow.devices.contract import T
from gpuflow.devices.faults import first_line
from gpuflow.devices.occupancy import Multiprocessor, theoretical_occupancy
from gpuflow.records import Row

#: For one attempt. Launches of further shapes are left out, and the rows say so.
MAX_SHAPES = 1000

#: Within the 1 to 10 MB that CUPTI advises.
_BUFFER_BYTES = 4 * 2**20
#: Records that wait for their other half. Most calls are no launches, and never get one.
_MAX_UNMATCHED = 200_000
#: Plain KERNEL would run the kernels one at a time. The two API kinds are what correlation records are made for.
_KINDS = ("CONCURRENT_KERNEL", "EXTERNAL_CORRELATION", "DRIVER", "RUNTIME")


class _Shape(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    local_bytes: int


@dataclass(eq=False)
class Capture:
    number: int
    #: Launches, and their nanoseconds unless one of them was not timed.
    totals: dict[_Shape, tuple[int, int | None]] = field(default_factory=dict)
    may_be_incomplete: bool = False


class KernelRecorder:
    def __init__(self, ordinal: int, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._captures: dict[int, Capture] = {}
        self._running: set[Capture] = set()
        #: By CUPTI's id of the launching call. The two halves may arrive in either order.
        self._callers: OrderedDict[int, int] = OrderedDict()
        self._launches: OrderedDict[int, list[tuple[_Shape, int | None]]] = OrderedDict()
        self._limits = _multiprocessor(ordinal)
        self._cupti: Any = None
        self.is_working = True
        self._guarded(self._start)

    def capture(self) -> Capture:
        return Capture(next(self._numbers))

    def run(self, capture: Capture, call: Callable[[], T]) -> T:
        """`call` must leave no kernel running."""
        if not self.is_working:
            return call()
        cupti = self._cupti
        kind = cupti.ExternalCorrelationKind.CUSTOM0
        with self._lock:
            self._captures[capture.number] = capture
            self._running.add(capture)
        self._guarded(lambda: cupti.activity_push_external_correlation_id(kind, capture.number))
        try:
            return call()
        finally:
            self._guarded(lambda: cupti.activity_pop_external_correlation_id(kind))
            with self._lock:
                self._running.discard(capture)
                # CUPTI keeps back a buffer that a neighbour's running kernel is in. Forcing it would spoil that record.
                capture.may_be_incomplete |= bool(self._running)
                flag = 0 if self._running else cupti.ActivityFlag.FLUSH_FORCED
            self._guarded(lambda: cupti.activity_flush_all(flag))

    def rows(self, capture: Capture) -> list[Row]:
        with self._lock:
            self._captures.pop(capture.number, None)
        return [
            {
                "name": shape.name,
                "grid": list(shape.grid),
                "block": list(shape.block),
                "registers": shape.registers,
                "shared_memory_bytes": shape.shared_bytes,
                "launches": launches,
                "duration_s": None if duration_ns is None else duration_ns / 1e9,
                "theoretical_occupancy": self._occupancy(shape),
                "method": "cupti",
                "extra": {"local_memory_bytes": shape.local_bytes, "may_be_incomplete": capture.may_be_incomplete},
            }
            for shape, (launches, duration_ns) in capture.totals.items()
        ]

    def close(self) -> None:
        self.is_working = False
        for name in _KINDS if self._cupti is not None else ():
            with suppress(Exception):
                self._cupti.activity_disable(getattr(self._cupti.ActivityKind, name))

    def _start(self) -> None:
        cupti = self._cupti = import_module("cupti.cupti")
        cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._on_buffer)
        for name in _KINDS:
            cupti.activity_enable(getattr(cupti.ActivityKind, name))

    def _guarded(self, call: Callable[[], object]) -> None:
        try:
            if self.is_working:
                call()
        except Exception as error:
            self.close()
            if isinstance(error, ModuleNotFoundError):
                self._warn("kernels are not recorded, since cupti-python is missing; gpuflow[cu13] brings it")
            else:
                cause = first_line(error)
                self._warn(f"kernels are not recorded, since CUPTI refused ({cause}); is another profiler running?")

    def _on_buffer(self, records: Iterable[Any]) -> None:
        try:
            with self._lock:
                for record in records:
                    self._note(record)
        except Exception as error:  # CUPTI must not be called from its own callback, so it is left running
            self._warn(f"some kernels are not recorded, since CUPTI's records cannot be read: {type(error).__name__}")

    def _note(self, record: Any) -> None:
        cupti = self._cupti
        if record.kind == cupti.ActivityKind.CONCURRENT_KERNEL:
            self._launches.setdefault(record.correlation_id, []).append(_launch_of(record))
        elif (
            record.kind == cupti.ActivityKind.EXTERNAL_CORRELATION
            and record.external_kind == cupti.ExternalCorrelationKind.CUSTOM0
        ):
            self._callers[record.correlation_id] = record.external_id
        else:
            return
        # The caller is kept, since one launch of a graph runs many kernels.
        if (number := self._callers.get(record.correlation_id)) is not None:
            for shape, duration_ns in self._launches.pop(record.correlation_id, ()):
                if capture := self._captures.get(number):
                    _add(capture, shape, duration_ns)
        for unmatched in (self._callers, self._launches):
            if len(unmatched) > _MAX_UNMATCHED:
                unmatched.popitem(last=False)

    def _occupancy(self, shape: _Shape) -> float | None:
        threads = shape.block[0] * shape.block[1] * shape.block[2]
        return theoretical_occupancy(self._limits, threads, shape.registers, shape.shared_bytes) if threads else None


def _launch_of(record: Any) -> tuple[_Shape, int | None]:
    shape = _Shape(
        str(record.name),
        (int(record.grid_x), int(record.grid_y), int(record.grid_z)),
        (int(record.block_x), int(record.block_y), int(record.block_z)),
        int(record.registers_per_thread),
        int(record.static_shared_memory + record.dynamic_shared_memory),
        int(record.local_memory_per_thread),
    )
    return shape, int(record.end - record.start) if 0 < record.start <= record.end else None


def _add(capture: Capture, shape: _Shape, duration_ns: int | None) -> None:
    if shape not in capture.totals and len(capture.totals) >= MAX_SHAPES:
        capture.may_be_incomplete = True
        return
    launches, total_ns = capture.totals.get(shape, (0, 0))
    capture.totals[shape] = launches + 1, None if total_ns is None or duration_ns is None else total_ns + duration_ns


def _multiprocessor(ordinal: int) -> Multiprocessor:
    attributes = (
        runtime.cudaDevAttrMaxThreadsPerMultiProcessor,
        runtime.cudaDevAttrMaxBlocksPerMultiprocessor,
        runtime.cudaDevAttrMaxRegistersPerMultiprocessor,
        runtime.cudaDevAttrMaxSharedMemoryPerMultiprocessor,
        runtime.cudaDevAttrReservedSharedMemoryPerBlock,
    )
    return Multiprocessor(*(runtime.deviceGetAttribute(attribute, ordinal) for attribute in attributes))
