"""The `host` back end: NumPy's arrays in RAM are the device's memory."""

import gc
import itertools
import mmap
import os
import socket
import tempfile
from array import array
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import psutil
from dask.system import CPU_COUNT
from numpy._core.multiarray import get_handler_name  # type: ignore[attr-defined, unused-ignore]

from gpuflow.devices import faults
from gpuflow.devices.account import AllocationTracker, PythonAccount
from gpuflow.devices.contract import DeviceInfo, Effort, Entry, Gate, LimitAction, Meter, ProgramMeter, Telemetry
from gpuflow.devices.discovery import current_allocation
from gpuflow.devices.metering import UNLIMITED_BYTES, AccountMeter
from gpuflow.devices.programs import SampledProgramMeter
from gpuflow.devices.residents import Buffer, Footprint, Residents, distinct_bytes
from gpuflow.devices.walking import LARGE_OBJECT_BYTES, Remainder, arrays_in, library_of

try:
    from gpuflow.devices._numpy_account import NumpyAccount
    from gpuflow.devices.ram.audit import process_audit, release_free_ram
    from gpuflow.devices.ram.meter import EXACT_METHOD, RamMeter
except ImportError:
    NumpyAccount = None  # type: ignore[assignment, misc]

NO_EXTENSION = "gpuflow's C extension is not built, so NumPy's memory is neither measured nor limited"
BUILD_ADVICE = "reinstall gpuflow where a C compiler and Python's headers are present"

#: Ends a chain of bases that runs in a circle.
_MAX_BASES = 32
_backend_numbers = itertools.count()
_SCALARS = frozenset({type(None), bool, int, float})
_UNLIMITED_HANDLER = "gpuflow-unlimited"


def ram_meter(kind: str) -> Meter | None:
    """For measuring a task's RAM where that is not the device's memory. It limits nothing."""
    if NumpyAccount is None:
        return None
    account = NumpyAccount(UNLIMITED_BYTES, _UNLIMITED_HANDLER, array("q", [0]), b"")
    return RamMeter(account, lambda _: LimitAction.RETRY, kind, partial(_unmetered_bytes_in, _UNLIMITED_HANDLER))


def exempt_thread_from_audit() -> None:
    """The RAM that the calling thread takes is the worker's."""
    if NumpyAccount is not None:
        process_audit().exempt_threads()


class HostBackend:
    def __init__(self, worker_name: str, warn: Callable[[str], None], overflow_folder: str | None = None) -> None:
        if NumpyAccount is None:
            warn(f"{NO_EXTENSION}; {BUILD_ADVICE}")
        self.arrays: ModuleType = np
        self.device = DeviceInfo(
            device_id=worker_name,
            backend="host",
            host=socket.gethostname(),
            extra={"cores": CPU_COUNT},
            total_bytes=psutil.virtual_memory().total,
            peak_method=None if NumpyAccount is None else EXACT_METHOD,
            allocation=current_allocation(),
        )
        # Tells this back end's arrays from those of other workers in the process, and of earlier runs.
        self._handler_name = f"gpuflow-{next(_backend_numbers)}"
        self._metered_resident_bytes = array("q", [0])
        self._residents, self._handed_over = Residents(), Residents()
        self._overflow_folder = os.fsencode(os.path.abspath(overflow_folder or tempfile.gettempdir()))
        self._footprint_of = partial(_footprint_of, self._handler_name)
        self._unmetered_bytes_in = partial(_unmetered_bytes_in, self._handler_name)
        if NumpyAccount is not None:
            process_audit().follow(self._residents)
        self.exempt_thread()

    def meter(self, limit_bytes: int | None, gate: Gate, *, has_slot: bool = False, kind: str = "") -> Meter:
        if limit_bytes is None:
            limit_bytes = UNLIMITED_BYTES
        if NumpyAccount is None:
            return AccountMeter(PythonAccount(limit_bytes, AllocationTracker()), gate, None)
        account = NumpyAccount(limit_bytes, self._handler_name, self._metered_resident_bytes, self._overflow_folder)
        return RamMeter(account, gate, kind, self._unmetered_bytes_in)

    def program_meter(self, limit_bytes: int | None, gate: Gate, device_ids: Sequence[str]) -> ProgramMeter:
        return SampledProgramMeter(limit_bytes)

    def exempt_thread(self) -> None:
        exempt_thread_from_audit()

    def beat(self) -> None:
        """A blocked allocation holds no lock."""

    def adopt(self, value: object, entry: Entry | None = None) -> int:
        if entry is None or type(value) in _SCALARS:
            return self._residents.adopt(value, self._footprint_of)
        remainder = Remainder()
        copy_bytes = self._residents.adopt(value, self._footprint_of, remainder)
        sizes_bytes = dict(remainder.large_bytes)
        # A small result must cost the ledger nothing, since each change of it is a message.
        if (rest_bytes := remainder.small_bytes + entry.hidden_bytes) >= LARGE_OBJECT_BYTES:
            sizes_bytes[id(entry)] = rest_bytes
        for key, size_bytes in sizes_bytes.items():
            self._residents.watch(Buffer(key, size_bytes, entry))
        return copy_bytes + sum(sizes_bytes.values())

    def hand_over(self, value: object) -> None:
        """A script in this process has taken this result. Like the rest of its RAM, that is outside the budget."""
        file_maps = cache(_file_maps)

        def counted_part(each: Any) -> Footprint:
            buffers = [buffer for buffer in self._footprint_of(each).buffers if self._residents.counts(buffer.key)]
            owner = _innermost(each)[1] if isinstance(each, np.ndarray) else None
            if isinstance(owner, np.ndarray) and get_handler_name(owner) == self._handler_name:
                has_overflowed = any(owner.ctypes.data in span for span in file_maps())
                buffers += [] if has_overflowed else [Buffer(id(owner), owner.nbytes, owner)]
            return Footprint(0, buffers)

        self._handed_over.adopt(value, counted_part)

    def resident_bytes(self) -> int:
        counted_bytes = self._metered_resident_bytes[0] + self._residents.total_bytes()
        return max(0, counted_bytes - self._handed_over.total_bytes())

    def cached_bytes(self, *, is_shared: bool) -> int:
        return 0

    def release_caches(self, effort: Effort = Effort.EVERYTHING) -> None:
        """Dead results may be held by reference cycles. What allocators keep of them goes before the next task."""
        if effort is Effort.EVERYTHING:
            gc.collect()
            if NumpyAccount is not None:
                release_free_ram()

    def read(self) -> Telemetry:
        """A host device is a budget, not hardware, so it has no telemetry."""
        return Telemetry()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return faults.is_out_of_memory(error)

    def is_poisoned_by(self, error: BaseException) -> bool:
        return False

    def close(self) -> None:
        pass


def _file_maps() -> list[range]:
    """The addresses of this process's unlinked files, which the overflow's are."""
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0].split(b"-") for line in maps if line.endswith(b"(deleted)\n")]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _unmetered_bytes_in(handler_name: str, value: object) -> tuple[int, bool]:
    """What it holds outside that handler's blocks, and whether it may hide more."""
    remainder = Remainder()
    sizes_bytes: dict[Hashable, int] = {}
    for each in arrays_in(value, remainder):
        with suppress(Exception):
            sizes_bytes.update((buffer.key, buffer.size_bytes) for buffer in _footprint_of(handler_name, each).buffers)
    return sum(sizes_bytes.values()) + remainder.size_bytes, remainder.may_hide_more


def _footprint_of(handler_name: str, value: Any) -> Footprint:
    if isinstance(value, np.ndarray):
        return Footprint(distinct_bytes(value), _unmetered_buffers(handler_name, value))
    library = library_of(type(value))
    if library == "pyarrow":
        # Columns and chunks are made on demand, so it is the value itself that holds their buffers.
        columns = getattr(value, "columns", [value])
        chunks = (chunk for column in columns for chunk in getattr(column, "chunks", [column]))
        buffers = (part for chunk in chunks for part in chunk.buffers() if part is not None)
        return Footprint(value.nbytes, [Buffer(("at", part.address), part.size, value) for part in buffers])
    if library == "torch" and value.device.type == "cpu":
        storage = value.untyped_storage()
        return Footprint(value.nbytes, [Buffer(("at", storage.data_ptr()), storage.nbytes(), value)])
    if library == "polars":
        return Footprint(size_bytes := value.estimated_size(), [Buffer(id(value), size_bytes, value)])
    return Footprint()


def _unmetered_buffers(handler_name: str, view: np.ndarray[Any, Any]) -> list[Buffer]:
    innermost, root = _innermost(view)
    if isinstance(root, mmap.mmap) or (root is innermost and get_handler_name(root) == handler_name):
        return []
    size_bytes = len(root) if isinstance(root, bytes | bytearray) else distinct_bytes(innermost)
    # Other owners do not tell their size, so each array that they lend to stands for its own part.
    key = id(root if isinstance(root, bytes | bytearray) else innermost)
    return [Buffer(key, size_bytes, innermost)]


def _innermost(view: np.ndarray[Any, Any]) -> tuple[np.ndarray[Any, Any], object]:
    """The last array in a view's chain of bases, and the object that owns the memory."""
    root: object = view
    for _ in range(_MAX_BASES):
        base = root.obj if isinstance(root, memoryview) else getattr(root, "base", None)
        if base is None:
            break
        root = base
        if isinstance(root, np.ndarray):
            view = root
    return view, root
