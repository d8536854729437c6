"""Turning what happens in a run into rows of the store. Each loses its secrets here, before anything shows it."""

import itertools
import time
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from gpuflow.cluster.numbering import AttemptNumbers
from gpuflow.cluster.protocol import Outcome
from gpuflow.cluster.task import ReadyTask
from gpuflow.devices import DeviceInfo, EnergyAccount
from gpuflow.placement import Lease, Node
from gpuflow.records import MAX_NEIGHBOURS, Row
from gpuflow.store import StoreWriter
from gpuflow.tasks import name_of, noting_origins, redact_row, redact_text

#: For the live page, as is the next.
_RECENT_SAMPLES = 4000
_FUNCTIONS_LISTED = 200
#: A shorter wait between a worker's loop and its thread is no sign that inputs were brought back.
_LEAST_UNSPILL_S = 0.002


@dataclass(slots=True, eq=False)
class OpenRecord:
    """An attempt that has started."""

    id: str
    number: int
    task: ReadyTask
    lease: Lease | None
    worker: str
    device: DeviceInfo
    started_at: float
    neighbours: list[str] = field(default_factory=list)
    #: By kind, the seconds for which others ran beside it.
    overlap_s: dict[str, float] = field(default_factory=dict)
    is_journalled: bool = False

    @property
    def is_on_device(self) -> bool:
        return self.task.devices != 0

    @property
    def backend(self) -> str:
        """A task that takes no device is measured in RAM, even on a GPU's worker."""
        return self.device.backend if self.is_on_device else "host"


@dataclass(slots=True)
class FunctionTotals:
    function: str
    attempts: int = 0
    failed: int = 0
    restarted: int = 0
    seconds: float = 0.0
    max_peak_bytes: int | None = None
    max_peak_is_lower_bound: bool = False
    predicted: int = 0
    too_low: int = 0


class Recorder:
    def __init__(self, writer: StoreWriter, run_id: str) -> None:
        self._writer, self._run_id = writer, run_id
        self._serials = itertools.count(1)
        self._numbers = AttemptNumbers()
        self._energy: dict[str, EnergyAccount] = {}
        #: Rows whose energy the device's next sample will tell.
        self.awaiting_energy: dict[str, Row] = {}
        self._devices: set[str] = set()
        #: By device; None for the tasks that take none.
        self.running: dict[str | None, dict[str, OpenRecord]] = {}
        self.most_running: Counter[str | None] = Counter()
        self.statuses: Counter[str] = Counter()
        #: What the script raised. It is often a task's error again, and then holds that task's secrets.
        self.script_error: str | None = None
        self._secrets_of_failed: set[str] = set()
        self.functions: dict[str, FunctionTotals] = {}
        self.recent_samples: deque[Row] = deque(maxlen=_RECENT_SAMPLES)
        self._workers_that_spilled: set[str | None] = set()
        self._until_closed = ExitStack()

    def run(self, row: Row) -> None:
        self._until_closed.enter_context(noting_origins())
        self._append("runs", {**row, "run_id": self._run_id, "source": "live", "started_at": time.time()})

    def event(
        self,
        event: str,
        message: str | None = None,
        worker: str | None = None,
        device_id: str | None = None,
        **extra: Any,
    ) -> None:
        if event == "spill":
            self._workers_that_spilled.add(worker)
        row = {"event": event, "message": message, "worker": worker, "device_id": device_id, "extra": extra or None}
        self._append("events", {"run_id": self._run_id, "time": time.time(), **row})

    def device(self, info: DeviceInfo, capacity_bytes: int, node: Node, *, soft: bool) -> None:
        if info.device_id in self._devices:
            return
        self._devices.add(info.device_id)
        if info.has_energy_counter:
            self._energy[info.device_id] = EnergyAccount()
        columns = ("device_id", "backend", "uuid", "model", "total_bytes", "driver", "compute_capability", "host")
        extra = {**info.extra, "soft": soft, "peak_method": info.peak_method, "pool_limit_bytes": info.pool_limit_bytes}
        extra.update(node_cores=node.cores, node_ram_bytes=node.ram_bytes)
        row = {name: getattr(info, name) for name in columns}
        self._append("devices", {"run_id": self._run_id, "capacity_bytes": capacity_bytes, "extra": extra, **row})

    def sample(self, row: Row, counter_j: float | None) -> None:
        row["run_id"], row["running"] = self._run_id, len(self.running.get(row["device_id"], ()))
        if account := self._energy.get(row["device_id"]):
            row["energy_j"], row["idle_energy_j"] = account.sample(row["time"], counter_j) or (None, None)
            self._write_settled(account)
        self.recent_samples.append(dict(row))
        self._writer.append("samples", row)

    def started(self, task: ReadyTask, lease: Lease | None, worker: str, device: DeviceInfo, at: float) -> OpenRecord:
        record = OpenRecord(self._new_id(), self._numbers.next(str(task.key)), task, lease, worker, device, at)
        device_id = device.device_id if record.is_on_device else None
        beside = self.running.setdefault(device_id, {})
        beside[record.id] = record
        if len(beside) > self.most_running[device_id]:
            self.most_running[device_id] = len(beside)
        if self._energy and device_id in self._energy:
            self._energy[device_id].started(record.id, at)
        return record

    def journal_running(self) -> None:
        """Most attempts end before this is next called, and are then written only once."""
        for beside in self.running.values():
            for record in beside.values():
                if not record.is_journalled:
                    record.is_journalled = True
                    self._writer.begin(redact_row(self._row_at_start(record), record.task.description.secrets))

    def ended(self, record: OpenRecord, outcome: Outcome) -> Row:
        loading_s, record.started_at = outcome.started_at - record.started_at, outcome.started_at
        self._leave(record, outcome.ended_at)
        row, lease = self._row_at_start(record), record.lease
        elapsed_s = outcome.ended_at - outcome.started_at
        row.update(
            status=outcome.status,
            error=outcome.error,
            output_bytes=outcome.output_bytes,
            ended_at=outcome.ended_at,
            duration_s=max(elapsed_s - outcome.stalled_s, 0.0),
            stalled_s=outcome.stalled_s,
            neighbours=record.neighbours,
            overdrawn_bytes=max(outcome.overdrawn_bytes, lease.overdrawn_bytes if lease else 0),
            peak_bytes=outcome.peak_bytes,
            peak_method=outcome.peak_method,
            peak_is_lower_bound=None if outcome.peak_bytes is None else outcome.peak_is_lower_bound,
            host_peak_bytes=outcome.host_peak_bytes,
            usage=[{"t_s": t_s, "bytes": size} for t_s, size in outcome.usage] if outcome.usage else None,
        )
        extra = row["extra"]
        if record.is_on_device:
            # Overlaps that neighbours booked are from when it was handed to a thread, which is before it started.
            concurrency = 1 + sum(record.overlap_s.values()) / elapsed_s if elapsed_s > 0 else 1.0
            row["concurrency"] = min(concurrency, float(self.most_running[record.device.device_id]))
        if loading_s >= _LEAST_UNSPILL_S and record.task.inputs and record.worker in self._workers_that_spilled:
            extra["unspill_s"] = round(loading_s, 4)
        if lease and lease.started_s and record.task.nearby_bytes.get(record.worker, 0) < record.task.dependency_bytes:
            extra["fetch_s"] = round(lease.started_s - lease.granted_s, 4)
        if record.overlap_s:
            extra["overlap_s"] = record.overlap_s
        if outcome.input_files or outcome.output_files:
            row.update(input_files=outcome.input_files, output_files=outcome.output_files)
        extra.update(outcome.extra or ())
        for kernel in outcome.kernels:
            ids = {"run_id": self._run_id, "attempt_id": record.id, "device_id": row["device_id"]}
            self._append("kernels", {**kernel, **ids})
        self._write(row, record.task)
        return row

    def lost(self, record: OpenRecord, why: str) -> None:
        if not any(record.id in beside for beside in self.running.values()):
            return  # the run's end has recorded it, and its worker left while the store was sealed
        self._leave(record, time.time())
        self._write({**self._row_at_start(record), "status": "lost", "error": why}, record.task)

    def refused(self, task: ReadyTask, error: Exception) -> None:
        row = self._row_of(task, self._new_id(), self._numbers.next(str(task.key)))
        status = "oom" if isinstance(error, MemoryError) else "error"
        self._write({**row, "status": status, "error": redact_text(f"{type(error).__name__}: {error}")}, task)

    def close(self, outcome: str) -> None:
        for record in [each for beside in self.running.values() for each in beside.values()]:
            self.lost(record, "the run ended before it did")
        for account in self._energy.values():
            account.close()
            self._write_settled(account)
        told = redact_row({"error": self.script_error}, list(self._secrets_of_failed)) if self.script_error else {}
        self.event("run_ended", outcome, outcome=outcome, **told)
        self._until_closed.close()

    def _leave(self, record: OpenRecord, at: float) -> None:
        """Each pair's overlap is booked on both when the first of them ends."""
        device_id = record.device.device_id if record.is_on_device else None
        beside = self.running[device_id]
        del beside[record.id]
        if device_id is None:
            return
        if self._energy and device_id in self._energy:
            self._energy[device_id].ended(record.id, at)
        for other in beside.values():
            overlap_s = at - max(record.started_at, other.started_at)
            if overlap_s > 0:
                for one, neighbour in ((record, other), (other, record)):
                    one.overlap_s[neighbour.task.kind] = one.overlap_s.get(neighbour.task.kind, 0.0) + overlap_s
                    if len(one.neighbours) < MAX_NEIGHBOURS:
                        one.neighbours.append(neighbour.id)

    def _row_of(self, task: ReadyTask, attempt_id: str, number: int) -> Row:
        kind = task.description.kind
        return {
            "attempt_id": attempt_id,
            "run_id": self._run_id,
            "key": str(task.key),
            "attempt": number,
            "kind": kind.name,
            "kind_version": kind.version,
            "function": name_of(task.key, kind),
            "code_hash": kind.code_hash,
            "features": task.description.features,
            "dependencies": task.dependencies,
            "input_bytes": task.dependency_bytes,
            "ready_at": task.ready_at,
            "wait_reason": task.wait_reason,
            "extra": {} if task.declared_bytes is None else {"declared_bytes": task.declared_bytes},
        }

    def _row_at_start(self, record: OpenRecord) -> Row:
        row, lease = self._row_of(record.task, record.id, record.number), record.lease
        if record.task.output_paths:
            row["extra"]["output_paths"] = record.task.output_paths
        row.update(worker=record.worker, backend=record.backend, started_at=record.started_at)
        if record.task.threads:
            row["extra"]["threads"] = record.task.threads
        if record.task.ram_bytes:
            row["extra"]["declared_ram_bytes"] = record.task.ram_bytes
        if not record.is_on_device:
            return row
        row["device_id"] = record.device.device_id
        if lease is None:
            return row
        row.update(first_lease_bytes=lease.first_bytes, final_lease_bytes=lease.most_bytes)
        extra = row["extra"]
        if estimate := lease.estimate:
            row.update(predicted_bytes=estimate.upper_bytes, predicted_s=estimate.duration_s)
            extra["basis"] = estimate.basis
        if lease.growths:
            extra["growths"] = lease.growths
        if lease.is_probe:
            extra["probe"] = True
        if lease.other_devices:
            extra["devices"] = [row["device_id"], *(device.id for device in lease.other_devices)]
        return row

    def _append(self, table: str, row: Row) -> None:
        self._writer.append(table, redact_row(row))

    def _write(self, row: Row, task: ReadyTask) -> None:
        row = redact_row(row, task.description.secrets)
        if row.get("error"):
            self._secrets_of_failed.update(task.description.secrets)
        self._count(row)
        if self._energy and row.get("device_id") in self._energy:
            self.awaiting_energy[row["attempt_id"]] = row
        else:
            self._writer.append("attempts", row)

    def _write_settled(self, account: EnergyAccount) -> None:
        for attempt_id, energy_j, method in account.settled():
            if row := self.awaiting_energy.pop(attempt_id, None):
                self._writer.append("attempts", {**row, "energy_j": energy_j, "energy_method": method})

    def _count(self, row: Row) -> None:
        status, peak_bytes, predicted_bytes = row["status"], row.get("peak_bytes"), row.get("predicted_bytes")
        self.statuses[status] += 1
        name = row["function"]
        if name not in self.functions and len(self.functions) >= _FUNCTIONS_LISTED:
            name = "(others)"
        totals = self.functions.get(name) or self.functions.setdefault(name, FunctionTotals(name))
        totals.attempts += 1
        totals.failed += status in ("oom", "error", "lost")
        totals.restarted += status == "restarted"
        totals.seconds += row.get("duration_s", 0.0)
        if peak_bytes is not None:
            if totals.max_peak_bytes is None or peak_bytes > totals.max_peak_bytes:
                totals.max_peak_bytes, totals.max_peak_is_lower_bound = peak_bytes, row["peak_is_lower_bound"]
            if predicted_bytes is not None:
                totals.predicted += 1
                totals.too_low += peak_bytes > predicted_bytes

    def _new_id(self) -> str:
        return f"{self._run_id}-{next(self._serials)}"
