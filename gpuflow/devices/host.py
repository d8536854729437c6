"""The `host` back end: NumPy's arrays in RAM are the device's memory."""

import gc
import itertools
import mmap
import os
import socket
import tempfile
from array import array
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import psutil
from dask.system import CPU_COUNT
from numpy._core.multiarray import get_handler_name  # type: ignore[attr-defined, unused-ignore]

from gpuflow.devices import faults
from gpuflow.devices.account import AllocationTracker, PythonAccount
from gpuflow.devices.contract import DeviceInfo, Effort, Gate, Meter, ProgramMeter, Telemetry
from gpuflow.devices.discovery import current_allocation
from gpuflow.devices.metering import UNLIMITED_BYTES, Account, AccountMeter
from gpuflow.devices.programs import SampledProgramMeter
from gpuflow.devices.residents import Buffer, Footprint, Residents, distinct_bytes
from gpuflow.devices.walking import library_of

try:
    from gpuflow.devices._numpy_account import NumpyAccount
except ImportError:
    NumpyAccount = None  # type: ignore[assignment, misc]

NO_EXTENSION = "gpuflow's C extension is not built, so NumPy's memory is neither measured nor limited"
BUILD_ADVICE = "reinstall gpuflow where a C compiler and Python's headers are present"

#: Ends a chain of bases that runs in a circle.
_MAX_BASES = 32
_backend_numbers = itertools.count()


def unlimited_account() -> Account | None:
    """For counting NumPy's memory where it is not the device's."""
    return None if NumpyAccount is None else NumpyAccount(UNLIMITED_BYTES, "gpuflow-unlimited", array("q", [0]), b"")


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
            peak_method=None if NumpyAccount is None else "numpy_allocator",
            allocation=current_allocation(),
        )
        # Tells this back end's arrays from those of other workers in the process, and of earlier runs.
        self._handler_name = f"gpuflow-{next(_backend_numbers)}"
        self._metered_resident_bytes = array("q", [0])
        self._residents = Residents()
        self._overflow_folder = os.fsencode(os.path.abspath(overflow_folder or tempfile.gettempdir()))

    def meter(self, limit_bytes: int | None, gate: Gate, *, has_slot: bool = False) -> Meter:
        if limit_bytes is None:
            limit_bytes = UNLIMITED_BYTES
        if NumpyAccount is None:
            return AccountMeter(PythonAccount(limit_bytes, AllocationTracker()), gate, None)
        account = NumpyAccount(limit_bytes, self._handler_name, self._metered_resident_bytes, self._overflow_folder)
        return AccountMeter(account, gate, self.device.peak_method)

    def program_meter(self, limit_bytes: int | None, gate: Gate, device_ids: Sequence[str]) -> ProgramMeter:
        return SampledProgramMeter(limit_bytes)

    def exempt_thread(self) -> None:
        """Only a task's own thread is charged."""

    def beat(self) -> None:
        """A blocked allocation holds no lock."""

    def adopt(self, value: object) -> int:
        return self._residents.adopt(value, self._footprint_of)

    def resident_bytes(self) -> int:
        return self._metered_resident_bytes[0] + self._residents.total_bytes()

    def cached_bytes(self, *, is_shared: bool) -> int:
        return 0

    def release_caches(self, effort: Effort = Effort.EVERYTHING) -> None:
        """Nothing is cached, but dead results may be held by reference cycles."""
        if effort is Effort.EVERYTHING:
            gc.collect()

    def read(self) -> Telemetry:
        """A host device is a budget, not hardware, so it has no telemetry."""
        return Telemetry()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return faults.is_out_of_memory(error)

    def is_poisoned_by(self, error: BaseException) -> bool:
        return False

    def close(self) -> None:
        pass

    def _footprint_of(self, value: Any) -> Footprint:
        if isinstance(value, np.ndarray):
            return Footprint(distinct_bytes(value), self._unmetered_buffers(value))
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
        return Footprint()

    def _unmetered_buffers(self, view: np.ndarray[Any, Any]) -> list[Buffer]:
        innermost, root = _innermost(view)
        if isinstance(root, mmap.mmap) or (root is innermost and get_handler_name(root) == self._handler_name):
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
