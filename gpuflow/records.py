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
_RUN_ID = (_TEXT, "The run.")
_EXTRA_COLUMN = (_TEXT, "JSON: whatever has no column.")

#: Each table's columns, with their types and meanings, from which docs/reference/store.md is generated. A column
#: without a meaning shares that of the one before it. The meanings stay out of the schemas, which are stored.
COLUMNS: Mapping[str, Mapping[str, tuple[pa.DataType, str | None]]] = {
    "runs": {
        "run_id": _RUN_ID,
        "name": (_TEXT, "The name that you gave, or the script's or imported file's."),
        "source": (_TEXT, "`live`, `calibration`, `nextflow`, `snakemake`, `wfformat`, `table`, `ncu` or `nvprof`."),
        "started_at": (_TIME, "When it began, or was imported."),
        "command": (pa.list_(_TEXT), "The command line, as a list."),
        "script_hash": (_TEXT, "Which code ran."),
        "git_commit": (_TEXT, None),
        "versions": (
            _TEXT,
            "JSON: library versions, gpuflow's settings, and some Slurm, CUDA and UCX variables.",
        ),
        "settings": (_TEXT, None),
        "environment": (_TEXT, None),
        "extra": _EXTRA_COLUMN,
    },
    "events": {
        "run_id": _RUN_ID,
        "time": (_TIME, "When."),
        "event": (
            _TEXT,
            "`launched`, `run_ended`, `worker_joined`, `worker_left`, `spill`, `stall`, `warning` or `calibration`.",
        ),
        "worker": (_TEXT, "Where."),
        "device_id": (_TEXT, None),
        "message": (_TEXT, "In words. The figures are in `extra`."),
        "extra": _EXTRA_COLUMN,
    },
    "devices": {
        "run_id": _RUN_ID,
        "device_id": (_TEXT, "The GPU's UUID on `cuda`, and the worker's name on `host`."),
        "backend": (_TEXT, "`cuda` or `host`."),
        "uuid": (_TEXT, "The hardware."),
        "model": (_TEXT, None),
        "capacity_bytes": (_INT, "What could be leased when the device joined, and all its memory."),
        "total_bytes": (_INT, None),
        "driver": (_TEXT, "Its driver, its generation and its node."),
        "compute_capability": (_TEXT, None),
        "host": (_TEXT, None),
        "extra": _EXTRA_COLUMN,
    },
    "attempts": {
        "attempt_id": (_TEXT, "Unique in the store."),
        "run_id": _RUN_ID,
        "key": (_TEXT, "Dask's key, and which of its executions in the run this is, from 1."),
        "attempt": (_INT, None),
        "kind": (_TEXT, "A name and a hash of the functions that it calls, or the name that you gave."),
        "kind_version": (_TEXT, "Changes with the code, and with the libraries that supply it."),
        "function": (_TEXT, "A readable name, such as `smooth` or `mean@climate.py:8`, and a hash of the code."),
        "code_hash": (_TEXT, None),
        "worker": (_TEXT, "Where it ran. `device_id` is null for a task that took no device."),
        "device_id": (_TEXT, None),
        "backend": (_TEXT, None),
        "features": (_TEXT, "JSON: the arguments and sizes from which it was predicted."),
        "dependencies": (pa.list_(_TEXT), "The ids of the attempts whose results it took."),
        "input_files": (_FILES, "Lists of `path`, `size` and `mtime`."),
        "output_files": (_FILES, None),
        "input_bytes": (_INT, "The size of its inputs."),
        "status": (_TEXT, "`ok`, `restarted`, `oom`, `error`, `cancelled` or `lost`."),
        "error": (_TEXT, "Why it failed or was restarted."),
        "output_bytes": (_INT, "The size of its result."),
        "ready_at": (_TIME, "On the scheduler's clock. A worker's times may be late by the time that a message takes."),
        "started_at": (_TIME, None),
        "ended_at": (_TIME, None),
        "duration_s": (_REAL, "Its time at work, and its time waiting for a larger lease."),
        "stalled_s": (_REAL, None),
        "wait_reason": (_TEXT, "What last held it back, if anything: see the wait reasons below."),
        "neighbours": (pa.list_(_TEXT), f"The ids of up to {MAX_NEIGHBOURS} attempts that shared its device."),
        "concurrency": (_REAL, "The mean number of tasks on its device while it ran, itself included."),
        "predicted_bytes": (_INT, "The predicted upper bound of its memory, and its predicted duration."),
        "predicted_s": (_REAL, None),
        "first_lease_bytes": (_INT, "Its lease at the start, and the largest that it grew to."),
        "final_lease_bytes": (_INT, None),
        "overdrawn_bytes": (_INT, "What it took beyond its lease, in allocations that cannot be refused."),
        "peak_bytes": (_INT, "The most memory that it held: its result included, its inputs not."),
        "peak_method": (
            _TEXT,
            "Exact: `numpy_allocator`, `cupy_allocator`, `driver_meter`. Sampled: `nvml_process`, `process_rss`, "
            "`process_tree_pss`. Another tool's: `imported`. In older stores: `torch_counters`, `rmm_counters`, "
            "`jax_counters`.",
        ),
        "peak_is_lower_bound": (pa.bool_(), "True if it may need more, as when it ran out of memory."),
        "host_peak_bytes": (
            _INT,
            "On `cuda`, its peak of RAM. Sampled for a program, or with `extra.audited_bytes`.",
        ),
        "usage": (
            pa.list_(pa.struct({"t_s": _REAL, "bytes": _INT})),
            f"Up to {MAX_USAGE_POINTS} points of `t_s` and `bytes`: the most held from each point to the next.",
        ),
        "energy_j": (_REAL, "Its energy, by `nvml_counter`, `nvml_apportioned` or `imported`. Null with `too_short`."),
        "energy_method": (_TEXT, None),
        "extra": _EXTRA_COLUMN,
    },
    "samples": {
        "run_id": _RUN_ID,
        "device_id": (_TEXT, "Where and when."),
        "time": (_TIME, None),
        "used_bytes": (_INT, "Held by running tasks and stored results."),
        "leased_bytes": (_INT, "Reserved for tasks, with their incoming inputs."),
        "resident_bytes": (_INT, "Stored results and allocators' caches."),
        "capacity_bytes": (_INT, "The capacity at that moment."),
        "running": (_INT, "The number of tasks."),
        "power_w": (_REAL, "Power, and the share of time in which a kernel ran, from 0 to 1."),
        "utilisation": (_REAL, None),
        "energy_j": (_REAL, "The energy since the previous sample, and the part of it that went to no attempt."),
        "idle_energy_j": (_REAL, None),
        "extra": _EXTRA_COLUMN,
    },
    "kernels": {
        "run_id": _RUN_ID,
        "attempt_id": (_TEXT, "Null for an imported profile."),
        "device_id": (_TEXT, None),
        "name": (_TEXT, "The kernel."),
        "grid": (pa.list_(_INT), "Three dimensions, or their product where a profile gives no more."),
        "block": (pa.list_(_INT), None),
        "registers": (_INT, "For each thread."),
        "shared_memory_bytes": (_INT, "For each block, static and dynamic."),
        "launches": (_INT, "The number of launches, and their total time."),
        "duration_s": (_REAL, None),
        "theoretical_occupancy": (_REAL, "From 0 to 1."),
        "method": (_TEXT, "`cupti`, `ncu` or `nvprof`."),
        "counters": (_TEXT, "JSON: each hardware counter's mean for one launch."),
        "extra": _EXTRA_COLUMN,
    },
}

SCHEMAS: Mapping[str, pa.Schema] = {
    table: pa.schema({name: column[0] for name, column in columns.items()}) for table, columns in COLUMNS.items()
}
RUNS, DEVICES, ATTEMPTS = SCHEMAS["runs"], SCHEMAS["devices"], SCHEMAS["attempts"]
SAMPLES, KERNELS = SCHEMAS["samples"], SCHEMAS["kernels"]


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
