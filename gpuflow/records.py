"""The store's tables, and the plain data that packages on one floor exchange.

A `Row` is a record on its way into the store: a dict by column name, in which a missing column is null, a timestamp is
seconds since the epoch, and a JSON column is a dict. Columns are frozen for a format version; additions go in `extra`.
"""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, TypeAlias

import pyarrow as pa

FORMAT_VERSION = 1

Features: TypeAlias = Mapping[str, float | str]
Row: TypeAlias = dict[str, Any]
#: Steps of (seconds since the start, bytes from then on).
Pattern: TypeAlias = tuple[tuple[float, int], ...]
Status: TypeAlias = Literal["ok", "restarted", "oom", "error", "cancelled", "lost"]


class MemoryScope(IntEnum):
    """By what a running task's device memory can be told from its co-tenants', as far as it has shown."""

    #: It has allocated nothing yet, and may be about to start a library such as PyTorch.
    UNKNOWN = 0
    THREAD = 1
    #: It needs a process to itself: a worker's slot, or a program's own.
    PROCESS = 2


@dataclass(frozen=True, slots=True)
class Estimate:
    """What the predictor expects of a task, and placement sizes its lease by."""

    upper_bytes: int
    likely_bytes: int
    duration_s: float | None = None
    pattern: Pattern | None = None
    #: Its memory can be told from its co-tenants' only by process.
    is_per_process: bool = False
    #: An upper bound on its RAM beside a GPU.
    host_bytes: int = 0
    basis: str | None = None
    #: The size of its result, or of the largest of its kind.
    output_bytes: int | None = None
    #: What a program holds beside its peak: its CUDA contexts and code.
    unmetered_bytes: int = 0
    #: Nothing can tell its size, and sharing has failed it.
    is_unmeasurable: bool = False
    #: Some of its device memory passes through no meter, so nothing holds it to a lease.
    is_sampled: bool = False
    #: It rests on attempts whose RAM was not audited. One task must show what they missed before the rest start.
    needs_probe: bool = False


#: The outcomes in a `run_ended` event that are no fault of the run's, and did not cut it short.
ORDERLY_OUTCOMES = ("ok", "replaced", "scheduler_closed")

#: String columns that hold a JSON object.
JSON_COLUMNS = frozenset({"extra", "features", "versions", "settings", "environment", "counters"})

#: Bounds on the lists in one row of `attempts`.
MAX_USAGE_POINTS = 64
MAX_NEIGHBOURS = 64

#: Snakemake touches a job's outputs once it has ended, and xarray closes a file after its last task. Either may
#: come this much later.
TOUCHED_WITHIN_S = 60.0

_TEXT = pa.string()
_TIME = pa.timestamp("us", tz="UTC")
_INT = pa.int64()
_REAL = pa.float64()
_FILES = pa.list_(pa.struct({"path": _TEXT, "size": _INT, "mtime": _TIME}))

RUNS = pa.schema(
    {
        "run_id": _TEXT,
        "name": _TEXT,
        "source": _TEXT,  # "live", or the format that it was imported from
        "started_at": _TIME,
        "command": pa.list_(_TEXT),
        "script_hash": _TEXT,
        "git_commit": _TEXT,
        "versions": _TEXT,
        "settings": _TEXT,
        "environment": _TEXT,
        "extra": _TEXT,
    }
)

EVENTS = pa.schema(
    {
        "run_id": _TEXT,
        "time": _TIME,
        # run_ended (extra.outcome), worker_joined (extra.threads), worker_left, spill (extra.bytes), stall,
        # warning, calibration
        "event": _TEXT,
        "worker": _TEXT,
        "device_id": _TEXT,
        "message": _TEXT,
        "extra": _TEXT,
    }
)

DEVICES = pa.schema(
    {
        "run_id": _TEXT,
        "device_id": _TEXT,  # NVML's UUID on `cuda`, the worker's name on `host`
        "backend": _TEXT,
        "uuid": _TEXT,
        "model": _TEXT,
        "capacity_bytes": _INT,  # what could be leased when the device joined
        "total_bytes": _INT,
        "driver": _TEXT,
        "compute_capability": _TEXT,
        "host": _TEXT,
        "extra": _TEXT,
    }
)

ATTEMPTS = pa.schema(
    {
        "attempt_id": _TEXT,
        "run_id": _TEXT,
        "key": _TEXT,
        "attempt": _INT,  # counts from 1 for each key of a run
        "kind": _TEXT,  # a readable name and a hash of the function structure, or the name that the user gave
        "kind_version": _TEXT,  # changes with the code, and with the versions of the libraries that supply it
        "function": _TEXT,
        "code_hash": _TEXT,
        "worker": _TEXT,
        "device_id": _TEXT,  # null for a task that took no lease
        "backend": _TEXT,
        "features": _TEXT,
        "dependencies": pa.list_(_TEXT),
        "input_files": _FILES,
        "output_files": _FILES,
        "input_bytes": _INT,
        "status": _TEXT,
        "error": _TEXT,  # why it failed or was restarted
        "output_bytes": _INT,
        "ready_at": _TIME,
        "started_at": _TIME,
        "ended_at": _TIME,
        "duration_s": _REAL,  # stalls excluded
        "stalled_s": _REAL,
        # What last held it back: threads, memory, probe, larger_task, growth, spill, read_ahead, exclusive,
        # opaque, host_memory, cores, resources, no_worker, interference. Null if nothing did.
        "wait_reason": _TEXT,
        "neighbours": pa.list_(_TEXT),
        "concurrency": _REAL,  # mean number of tasks running on its device while it ran, itself included
        "predicted_bytes": _INT,  # the upper bound
        "predicted_s": _REAL,
        "first_lease_bytes": _INT,
        "final_lease_bytes": _INT,  # the largest that it grew to
        "overdrawn_bytes": _INT,
        "peak_bytes": _INT,  # its own allocations: result included, inputs not
        # Exact: numpy_allocator, cupy_allocator, driver_meter. Sampled: nvml_process, process_rss, process_tree_pss.
        # From another tool: imported. In older stores, a library's own: torch_counters, rmm_counters, jax_counters.
        "peak_method": _TEXT,
        "peak_is_lower_bound": pa.bool_(),
        "host_peak_bytes": _INT,  # RAM beside the device's memory, on `cuda`
        "usage": pa.list_(pa.struct({"t_s": _REAL, "bytes": _INT})),  # the most held from `t_s` to the next point
        "energy_j": _REAL,
        "energy_method": _TEXT,  # nvml_counter, nvml_apportioned, too_short, imported
        "extra": _TEXT,
    }
)

SAMPLES = pa.schema(
    {
        "run_id": _TEXT,
        "device_id": _TEXT,
        "time": _TIME,
        "used_bytes": _INT,  # by running tasks and stored results
        "leased_bytes": _INT,  # promised to tasks, their incoming inputs included
        "resident_bytes": _INT,  # stored results and allocator caches
        "capacity_bytes": _INT,
        "running": _INT,
        "power_w": _REAL,
        "utilisation": _REAL,  # share of time in which any kernel ran, 0 to 1
        "energy_j": _REAL,  # the device's counter since the previous sample
        "idle_energy_j": _REAL,  # the part of that which no attempt was given
        "extra": _TEXT,
    }
)

KERNELS = pa.schema(
    {
        "run_id": _TEXT,
        "attempt_id": _TEXT,  # null for an imported profile
        "device_id": _TEXT,
        "name": _TEXT,
        "grid": pa.list_(_INT),
        "block": pa.list_(_INT),
        "registers": _INT,  # per thread
        "shared_memory_bytes": _INT,  # per block, static and dynamic
        "launches": _INT,
        "duration_s": _REAL,  # of all the launches together
        "theoretical_occupancy": _REAL,  # 0 to 1
        "method": _TEXT,  # cupti, ncu, nvprof
        "counters": _TEXT,
        "extra": _TEXT,
    }
)

SCHEMAS: Mapping[str, pa.Schema] = {
    "runs": RUNS,
    "events": EVENTS,
    "devices": DEVICES,
    "attempts": ATTEMPTS,
    "samples": SAMPLES,
    "kernels": KERNELS,
}


def json_object(text: str | None) -> Row:
    """Parse a JSON column. Other tools may write to a store, so one that holds anything else counts as empty."""
    try:
        value = json.loads(text or "{}")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def known_members(text: str | None) -> Row:
    """Of a JSON column, without those that are null."""
    return {name: value for name, value in json_object(text).items() if value is not None}


def has_overflowed(attempt: Row) -> bool:
    """If so, its run time says nothing of its kind's."""
    return isinstance(extra := attempt.get("extra"), dict) and bool(extra.get("overflow_bytes"))


def command_line(arguments: object) -> str | None:
    """A recorded command as a shell would take it."""
    if not arguments or not isinstance(arguments, list):
        return None
    return shlex.join("" if argument is None else str(argument) for argument in arguments)
