"""Nextflow's trace file, with any choice of fields, in raw or in human units."""

import re
from collections.abc import Collection
from dataclasses import replace

from gpuflow.formats.columns import TaskTable, present
from gpuflow.formats.quantities import BINARY_SIZES, terms
from gpuflow.formats.traces import TracedTask, rows_from

SOURCE = "nextflow"

_STATUSES = {
    "completed": "ok",
    "cached": "ok",
    "failed": "error",
    "aborted": "cancelled",
    **dict.fromkeys(("new", "submitted", "running"), "lost"),
}
#: A task's name is its process, and then its tag or number in brackets.
_TAG = re.compile(r" +\(.*", re.DOTALL)
#: What Nextflow writes when a task left no exit code.
_NO_EXIT_CODE = 2**31 - 1
_EXTRA = ("hash", "read_bytes", "requested_bytes")
#: Nextflow's own trace has no GPU columns; patched versions and plugins add them. `gpu_mem` is the card's size.
_GPU_MEMORY = "(?:gpumem(?:ory)?|vram)(?:used|usage)?"
_GPU_UNIT = f"(?P<unit>{'|'.join(BINARY_SIZES)})?"
_GPU_PEAK, _GPU_MEAN = (
    re.compile(f"(?:{word}{_GPU_MEMORY}|{_GPU_MEMORY}{word}|gpu{word}mem(?:ory)?(?:used)?){_GPU_UNIT}")
    for word in ("(?:peak|max)", "(?:avg|mean)")
)


def is_header(labels: Collection[str]) -> bool:
    names = set(labels)
    is_measured = bool(names & {"peakrss", "realtime"}) or {"taskid", "hash", "status"} <= names
    return is_measured and bool(names & {"process", "name"})


def is_gpu_peak(label: str) -> bool:
    return _GPU_PEAK.fullmatch(label) is not None


def read(table: TaskTable) -> list[TracedTask]:
    table = _in_raw_units(table)
    records = rows_from(
        **{name: table.texts(name) for name in ("process", "name", "hash", "status", "hostname")},
        exit=table.values("exit"),
        attempt=table.counts("attempt"),
        # Nextflow's MB is 2**20 bytes, and a bare duration is in milliseconds.
        peak=table.sizes("peakrss", BINARY_SIZES),
        rss=table.sizes("rss", BINARY_SIZES),
        gpu_peak=_gpu_sizes(table, _GPU_PEAK),
        gpu_mean=_gpu_sizes(table, _GPU_MEAN),
        read_bytes=table.sizes("rchar", BINARY_SIZES),
        requested_bytes=table.sizes("memory", BINARY_SIZES),
        input=table.sizes("inputsize", BINARY_SIZES),
        realtime=table.seconds("realtime", bare=1e-3),
        since_submit=table.seconds("duration", bare=1e-3),
        **{name: table.moments(name) for name in ("submit", "start", "complete")},
    )
    tasks = []
    for index, record in enumerate(records):
        exit_code = record["exit"] if isinstance(record["exit"], int | float) else _NO_EXIT_CODE
        status = _STATUSES.get(
            (record["status"] or ("completed" if exit_code in (_NO_EXIT_CODE, 0) else "failed")).lower()
        )
        if status is None:
            raise table.fault(index, "status", f"which is none of {', '.join(_STATUSES).upper()}")
        started_at, ended_at = record["start"], record["complete"]
        if ended_at is None and None not in (record["submit"], record["since_submit"]):
            ended_at = record["submit"] + record["since_submit"]
        if started_at is None and None not in (ended_at, record["realtime"]):
            started_at = ended_at - record["realtime"]
        row = {
            "kind": record["process"] or (record["name"] and _TAG.sub("", record["name"])),
            "key": record["name"],
            "attempt": record["attempt"],
            "status": status,
            "error": f"exit code {exit_code:.0f}" if status == "error" and exit_code != _NO_EXIT_CODE else None,
            "worker": record["hostname"],
            "ready_at": record["submit"],
            "started_at": started_at,
            "ended_at": ended_at,
            "duration_s": record["realtime"],
            # It is 0 for a task that ended before it was first looked at.
            "peak_bytes": record["peak"] or record["rss"] or None,
            "peak_is_lower_bound": not record["peak"],
            "backend": "host",
            "input_bytes": record["input"],
            # What a task read is not known before it runs, and may be many times its input, so it is no feature.
            "extra": {name: record[name] for name in _EXTRA if record[name] is not None},
        }
        # The trace of a resumed run lists the cached tasks again, with the same hash and figures.
        identity = record["hash"] and (record["hash"].lower(), row["key"], record["peak"] or None, row["duration_s"])
        task = TracedTask(row, identity)
        if gpu_bytes := record["gpu_peak"] or record["gpu_mean"]:
            task.on_gpu = {
                "backend": "cuda",
                "peak_bytes": gpu_bytes,
                "peak_is_lower_bound": not record["gpu_peak"],
                "host_peak_bytes": record["peak"] or None,
            }
        tasks.append(task)
    return tasks


def _gpu_sizes(table: TaskTable, form: re.Pattern[str]) -> list[int | None]:
    match = next(filter(None, map(form.fullmatch, table.labels)), None)
    return table.sizes(match and match[0], BINARY_SIZES, BINARY_SIZES.get(match["unit"], 1.0) if match else 1.0)


def _in_raw_units(table: TaskTable) -> TaskTable:
    """Old traces can have each field twice: rounded for people, and as a bare number. The exact one is kept."""

    def is_raw(position: int) -> bool:
        found = [terms(str(cell)) for row in table.rows if (cell := present(row[position])) is not None]
        return bool(found) and all(len(each) == 1 and not each[0].unit for each in found)

    labels = table.labels
    raw = [position for position, name in enumerate(labels) if labels.count(name) > 1 and is_raw(position)]
    exact = {labels[position] for position in raw}
    if not exact:
        return table
    kept = [position for position, name in enumerate(labels) if position in raw or name not in exact]
    rows = [[row[position] for position in kept] for row in table.rows]
    return replace(table, headings=[table.headings[position] for position in kept], rows=list(rows))
