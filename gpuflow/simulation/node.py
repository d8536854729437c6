"""A simulated device and its worker: how fast its tasks advance, and what they and the stored results hold."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field

from gpuflow.placement import Lease, Worker
from gpuflow.records import Row
from gpuflow.simulation.workload import Machine, Slowdown, Work


@dataclass(slots=True, eq=False)
class SimulatedAttempt:
    """One attempt."""

    work: Work
    lease: Lease
    node: SimulatedWorker
    limit_bytes: int
    time_factor: float
    #: In seconds of `work.duration_s`: how far it has come, where it next does something, and its pace.
    done_s: float = 0.0
    target_s: float = 0.0
    pace: float = 0.0
    next_step: int = 0
    held_bytes: int = 0
    started_s: float | None = None
    blocked_at_s: float | None = None
    stalled_s: float = 0.0
    overflow_bytes: int = 0
    has_overfilled: bool = False
    overlap_s: dict[str, float] = field(default_factory=dict)

    def row(self, status: str, now_s: float) -> Row:
        """What a worker would have recorded."""
        assert self.started_s is not None
        work, elapsed_s = self.work, now_s - self.started_s
        duration_s = (now_s if self.blocked_at_s is None else self.blocked_at_s) - self.started_s - self.stalled_s
        stretch = duration_s / work.duration_s if work.duration_s else 1.0
        return {
            "kind": work.kind,
            "kind_version": work.version,
            "features": work.features,
            "status": status,
            "peak_bytes": max(size for _, size in work.usage[: self.next_step + 1]),
            "duration_s": duration_s,
            "output_bytes": work.output_bytes if status == "ok" else None,
            "usage": [(at_s * stretch, size) for at_s, size in work.usage],
            "concurrency": 1 + sum(self.overlap_s.values()) / elapsed_s if elapsed_s else 1.0,
            "extra": {"overlap_s": self.overlap_s, "opaque": work.is_per_process},
        }


class SimulatedWorker:
    def __init__(self, machine: Machine, worker: Worker, slowdown: Slowdown) -> None:
        self.machine, self.worker, self._slowdown = machine, worker, slowdown
        self.queued: deque[SimulatedAttempt] = deque()
        self.running: list[SimulatedAttempt] = []
        #: The results on the device, least recently used first.
        self.stored: dict[Work, int] = {}
        self.stored_bytes = 0
        #: By running tasks, their inputs and what tasks have left for good, which no spill can move.
        self.pinned_bytes = 0
        #: Its next event. Any other in the simulator's heap is void.
        self.planned: tuple[float, SimulatedAttempt] | None = None
        self._users: Counter[Work] = Counter()
        self._advanced_s = 0.0

    @property
    def used_bytes(self) -> int:
        return self.stored_bytes + sum(run.held_bytes for run in self.running)

    def advance(self, now_s: float) -> None:
        elapsed_s, self._advanced_s = now_s - self._advanced_s, now_s
        for run in self.running:
            run.done_s += run.pace * elapsed_s

    def set_paces(self) -> None:
        """Call it after `advance`, whenever a task has started, stopped, blocked or been let go."""
        tenants: dict[str, int] = {}
        for run in self.running:
            if run.blocked_at_s is None and run.work.devices != 0:
                tenants[run.work.kind] = tenants.get(run.work.kind, 0) + 1
        slowdowns = {kind: self._slowdown(kind, tenants) for kind in tenants}
        for run in self.running:
            is_blocked = run.blocked_at_s is not None
            run.pace = 0.0 if is_blocked else 1 / (run.time_factor * slowdowns.get(run.work.kind, 1.0))

    def next_due(self) -> tuple[float, SimulatedAttempt | None]:
        first_s, first = float("inf"), None
        for run in self.running:
            if run.pace and (left_s := (run.target_s - run.done_s) / run.pace) < first_s:
                first_s, first = left_s, run
        return self._advanced_s + max(first_s, 0.0), first

    def enter(self, run: SimulatedAttempt, now_s: float) -> None:
        run.started_s = now_s
        self.running.append(run)
        for source in run.work.inputs:
            self._users[source] += 1
            self.pinned_bytes += source.output_bytes * (self._users[source] == 1)

    def hold(self, run: SimulatedAttempt, size_bytes: int) -> None:
        """The task takes its next step."""
        usage = run.work.usage
        self.pinned_bytes += size_bytes - run.held_bytes
        run.held_bytes, run.next_step = size_bytes, run.next_step + 1
        run.target_s = usage[run.next_step][0] if run.next_step < len(usage) else run.work.duration_s

    def leave(self, run: SimulatedAttempt, now_s: float) -> None:
        self.pinned_bytes -= run.held_bytes
        self.running.remove(run)
        for source in run.work.inputs:
            self._users[source] -= 1
            if not self._users[source]:
                del self._users[source]
                self.pinned_bytes -= source.output_bytes
        for other in self.running if run.work.devices != 0 else ():
            overlap_s = now_s - max(run.started_s or 0.0, other.started_s or 0.0)
            if overlap_s > 0 and other.work.devices != 0:
                run.overlap_s[other.work.kind] = run.overlap_s.get(other.work.kind, 0.0) + overlap_s
                other.overlap_s[run.work.kind] = other.overlap_s.get(run.work.kind, 0.0) + overlap_s

    def store(self, result: Work) -> None:
        self.drop(result)
        self.stored[result] = result.output_bytes
        self.stored_bytes += result.output_bytes

    def keep_for_good(self, size_bytes: int) -> None:
        self.stored_bytes += size_bytes
        self.pinned_bytes += size_bytes

    def drop(self, result: Work) -> None:
        self.stored_bytes -= self.stored.pop(result, 0)

    def spill(self, target_bytes: int, keep: set[object]) -> list[Work]:
        keep.update(key for lease in self.worker.leases.values() for key in lease.task.inputs)
        evicted, left_bytes = [], self.stored_bytes
        for result, size_bytes in self.stored.items():
            if left_bytes <= target_bytes:
                break
            if result.key not in keep:
                evicted.append(result)
                left_bytes -= size_bytes
        for result in evicted:
            self.drop(result)
        return evicted
