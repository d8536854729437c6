"""A recorded run, as work to simulate."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpuflow.analysis.columns import Floats, floats
from gpuflow.analysis.leftovers import leftovers
from gpuflow.analysis.loader import RecordedRun
from gpuflow.errors import InputError
from gpuflow.records import Row, json_object, known_members
from gpuflow.simulation.contention import Contention
from gpuflow.simulation.workload import Machine, Phase, Work, Workload
from gpuflow.store.layout import StorePath

#: Each becomes several Python objects, and takes a few hundred microseconds to simulate under each policy.
MOST_ATTEMPTS = 1_000_000
_COLUMNS = [
    *("attempt_id", "key", "kind", "kind_version", "worker", "device_id", "backend", "features", "dependencies"),
    *("status", "output_bytes", "ready_at", "started_at", "ended_at", "duration_s", "wait_reason"),
    *("peak_bytes", "host_peak_bytes", "usage", "extra"),
]
#: Restarted and lost attempts are left out: the simulation makes restarts of its own.
_REPLAYED = ("ok", "error", "cancelled")
#: A curve of memory is rounded up to this many heights, and dips shorter than this share of its life are filled.
_HEIGHTS = 12
_LEAST_DIP_SHARE = 0.02
#: A task that became ready this long after its last input was submitted later by the script.
_LATE_S = 0.25
#: One that started sooner than this after another's end was already queued on its worker.
_HANDOVER_S = 0.001
#: Where the records do not say: what `gpuflow run` gives a device.
DEFAULT_THREADS = 8


@dataclass(frozen=True)
class RecordedWorkload:
    """What a simulation takes from a run."""

    run_id: str
    workload: Workload
    #: Empty for an import.
    machines: list[Machine]
    backend: str
    #: The attempts replayed, with times in seconds and JSON as dicts.
    rows: list[Row]
    #: From the first task being ready to the last one's end.
    makespan_s: float | None
    contention: Contention
    caveats: list[str]


def load_recording(store: StorePath, run_id: str) -> RecordedWorkload:
    run = RecordedRun(store, run_id, also=_COLUMNS)
    if (count := len(run.read("attempts", ["run_id"]))) > MOST_ATTEMPTS:
        raise InputError(f"run {run_id} has {count:,} attempts; at most {MOST_ATTEMPTS:,} can be simulated")
    contention = Contention(run)
    attempts = list(_rows(run.attempts.table.select(_COLUMNS), contention.alone_s))
    rows = [row for row in attempts if row["status"] in _REPLAYED and row["duration_s"] is not None]
    if not rows:
        raise InputError(f"run {run_id} has no finished attempt with a run time, so there is nothing to simulate")
    rows = _in_order_of_start(rows)
    machines = _machines(run)
    works = _works(rows, {machine.name: machine.model for machine in machines})
    for leftover in leftovers(run):
        if leftover.attempt_id in works:
            works[leftover.attempt_id].kept_bytes = leftover.size_bytes

    caveats = list(contention.caveats)
    if count := sum(row["peak_bytes"] is None for row in rows):
        caveats.append(f"Tasks without a measured peak count as needing no memory: {count:,}.")
    if keys := {row["key"] for row in attempts}.difference(row["key"] for row in rows):
        caveats.append(f"Tasks that never ran to an end, or have no run time, are left out: {len(keys):,}.")
    is_timed = all(row["ready_at"] is not None and row["ended_at"] is not None for row in rows)
    phases = _phases(rows, works) if is_timed else [Phase(list(works.values()))]
    workload = Workload(phases, contention.slowdown, _trip_s(rows) if is_timed else Workload.trip_s)
    makespan_s = max(row["ended_at"] for row in rows) - min(row["ready_at"] for row in rows) if is_timed else None
    if count := sum(work.submitted_s > max(1.0, 0.1 * (makespan_s or 0.0)) for work in works.values()):
        caveats.append(f"Tasks that were submitted in mid-run come no sooner on faster hardware: {count:,}.")
    backend = machines[0].backend if machines else Counter(row["backend"] for row in rows).most_common(1)[0][0]
    return RecordedWorkload(run_id, workload, machines, backend or "host", rows, makespan_s, contention, caveats)


def _rows(table: pa.Table, alone_s: Floats) -> Iterator[Row]:
    table = table.append_column("alone_s", pa.array(alone_s))
    for name in ("ready_at", "started_at", "ended_at"):
        table = table.set_column(table.column_names.index(name), name, pa.array(floats(table[name]), from_pandas=True))
    for batch in table.to_batches(4096):
        for row in batch.to_pylist():
            row["key"] = row["key"] or row["attempt_id"]
            row["kind"], row["extra"] = row["kind"] or "", json_object(row["extra"])
            row["features"] = known_members(row["features"])
            if row["duration_s"] is not None and not 0 <= row["duration_s"] < math.inf:
                row["duration_s"] = None
            row["usage"] = _staircase(row["usage"] or (), max(row["peak_bytes"] or 0, 0), row["duration_s"] or 0.0)
            yield row


def _in_order_of_start(rows: list[Row]) -> list[Row]:
    """But each after those that it depends on: a trace may have no times, and two workers' clocks may disagree."""
    rows = sorted(rows, key=lambda row: row["started_at"] or 0.0)
    unseen = {row["attempt_id"]: row for row in rows}
    ordered = []
    for first in rows:
        # A row is taken out of `unseen` as it is entered, so a cycle in a trace is cut where it closes.
        path = [(first, iter(first["dependencies"] or ()))] if unseen.pop(first["attempt_id"], None) else []
        while path:
            if source := next((unseen.pop(each) for each in path[-1][1] if each in unseen), None):
                path.append((source, iter(source["dependencies"] or ())))
            else:
                ordered.append(path.pop()[0])
    return ordered


def _staircase(points: Sequence[Row], peak_bytes: int, duration_s: float) -> list[tuple[float, int]]:
    """A few steps that never understate the curve. Without a curve, the peak is held throughout."""
    if not points or not peak_bytes:
        return [(0.0, peak_bytes)]
    steps: list[tuple[float, int]] = []
    for point in points:
        at_s = min(point["t_s"] or 0.0, duration_s) if steps else 0.0
        size_bytes = min(peak_bytes, -(-(point["bytes"] or 0) * _HEIGHTS // peak_bytes) * peak_bytes // _HEIGHTS)
        while steps and steps[-1][1] < size_bytes and at_s - steps[-1][0] < _LEAST_DIP_SHARE * duration_s:
            at_s = steps.pop()[0]
        if not steps or steps[-1][1] != size_bytes:
            steps.append((at_s, size_bytes))
    return steps if any(size == peak_bytes for _, size in steps) else [(0.0, peak_bytes)]


def _machines(run: RecordedRun) -> list[Machine]:
    return [
        Machine(
            row["device_id"],
            row["capacity_bytes"],
            _most_threads(run.worker_events.get(row["device_id"], [])) or DEFAULT_THREADS,
            row["backend"] or "host",
            row["model"],
            row["host"] or "",
            bool((extra := json_object(row["extra"])).get("soft")),
            node_limits=(extra["node_cores"], extra["node_ram_bytes"]) if "node_cores" in extra else None,
        )
        for row in run.read("devices").to_pylist()
        if row["device_id"] and row["capacity_bytes"]
    ]


def _most_threads(events: Sequence[Row]) -> int:
    """That a device's workers ever had together."""
    threads_of: dict[str, int] = {}
    most = 0
    for event in events:
        if event["event"] == "worker_joined":
            threads_of[event["worker"]] = json_object(event["extra"]).get("threads") or DEFAULT_THREADS
            most = max(most, sum(threads_of.values()))
        else:
            threads_of.pop(event["worker"], None)
    return most


def _works(rows: list[Row], models: Mapping[str, str | None]) -> dict[str, Work]:
    """By attempt, in the order in which they started, which stands in for Dask's priorities."""
    works: dict[str, Work] = {}
    names: Counter[str] = Counter()
    for row in rows:
        extra, takes_no_device = row["extra"], bool(models) and row["device_id"] is None
        # Only a device's tasks slow each other in a simulation, so any other keeps the time that it took.
        duration_s = row["duration_s" if takes_no_device else "alone_s"]
        scale = duration_s / (row["duration_s"] or 1.0)
        names[row["key"]] += 1
        ram_bytes = row["peak_bytes" if takes_no_device else "host_peak_bytes"] or 0
        inputs = [works[source] for source in dict.fromkeys(row["dependencies"] or ()) if source in works]
        # A result is made of what the task allocated, or of its inputs, as a view or a frame with shared columns is.
        most_output_bytes = row["usage"][-1][1] + sum(source.output_bytes for source in inputs)
        works[row["attempt_id"]] = Work(
            row["key"] if names[row["key"]] == 1 else f"{row['key']} ({names[row['key']]})",
            row["kind"],
            duration_s,
            [(0.0, 0)] if takes_no_device else [(at_s * scale, size) for at_s, size in row["usage"]],
            row["features"],
            row["kind_version"],
            inputs,
            0 if takes_no_device else max(0, min(row["output_bytes"] or 0, most_output_bytes)),
            declared_bytes=extra.get("declared_bytes"),
            is_per_process=bool(extra.get("opaque")),
            devices=0 if takes_no_device else len(extra.get("devices") or ()) or None,
            model=models.get(row["device_id"]),
            threads=extra.get("threads") or 0,
            ram_bytes=max(ram_bytes, extra.get("declared_ram_bytes") or 0),
        )
    return works


def _phases(rows: list[Row], works: Mapping[str, Work]) -> list[Phase]:
    """A task submitted when nothing was running or waiting starts a phase: the script had waited for its results."""
    ended_at = {works[row["attempt_id"]]: row["ended_at"] for row in rows}
    phases: list[tuple[list[Work], float]] = []
    began_at = busy_until = -math.inf
    for row in sorted(rows, key=lambda row: row["ready_at"]):
        work, ready_at = works[row["attempt_id"]], row["ready_at"]
        if not phases or ready_at - max((ended_at[source] for source in work.inputs), default=-math.inf) > _LATE_S:
            if ready_at > busy_until:
                phases.append(([], ready_at - busy_until if phases else 0.0))
                began_at = ready_at
            work.submitted_s = ready_at - began_at
        phases[-1][0].append(work)
        busy_until = max(busy_until, row["ended_at"])
    for rank, work in enumerate(works.values()):
        work.rank = rank
    return [Phase(*phase) for phase in phases]


def _trip_s(rows: list[Row]) -> float:
    """The mean time from the event that let a task start to its start, with the longest few cut short."""
    ends = sorted(row["ended_at"] for row in rows)
    ended_at = {row["attempt_id"]: row["ended_at"] for row in rows}
    trips = []
    for row in rows:
        if (started_at := row["started_at"]) is None:
            continue
        place = bisect_right(ends, started_at)
        since_end_s = started_at - ends[place - 1] if place else math.inf
        if row["wait_reason"] is None and since_end_s > _HANDOVER_S:
            cause_at = max((ended_at.get(source, 0.0) for source in row["dependencies"] or ()), default=0.0)
            trips.append(started_at - (cause_at if row["ready_at"] - cause_at < _LATE_S else row["ready_at"]))
        elif _HANDOVER_S < since_end_s < math.inf:
            trips.append(since_end_s)
    if not trips:
        return Workload.trip_s
    return float(np.clip(trips, _HANDOVER_S, min(np.quantile(trips, 0.9), _LATE_S)).mean().clip(_HANDOVER_S))
