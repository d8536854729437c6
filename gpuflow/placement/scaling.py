"""When a GPU gets more worker processes, and when it gives them up.

A process has one slot for a task that allocates through anything but CuPy, so such tasks share a GPU only through
several. Each costs a context on the GPU, RAM, and seconds to start.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeAlias

from gpuflow.placement.engine import Placement
from gpuflow.placement.state import Device, Lease, Task, TaskPredictor, Worker
from gpuflow.records import MemoryScope

#: An added worker that has had no task for this long is retired.
IDLE_S = 60.0

#: About what a process takes to import its libraries and make a context, until a start has been timed.
_FIRST_START_S = 4.0
#: A worker is added only if it will have work for this share of the time that it takes to start.
_LEAST_WORK_SHARE = 0.5
#: A GPU's workers multiply by at most this before sharing has been measured again.
_GROWTH = 4
#: These bound the cost of a look at the pending tasks, and let a kind's share of a core follow its recent tasks.
_LOOKAHEAD = 64
_CPU_SHARES_KEPT = 32


@dataclass(eq=False)
class WorkerGroup:
    """A worker that gpuflow started, and those that were added beside it."""

    first: Worker
    added: list[Worker] = field(default_factory=list)
    #: Those of `added` that take no more tasks, and those that hold something that cannot move.
    retiring: set[Worker] = field(default_factory=set)
    pinned: set[Worker] = field(default_factory=set)
    starting_count: int = 0
    #: The most workers that it may have now.
    most_count: int = 1
    #: Its share of the node's cores.
    cores: float = 1.0
    #: What the GPU has free beyond a stated capacity. Contexts come out of that first.
    spare_bytes: int = 0
    is_short_of_ram: bool = False

    @property
    def device(self) -> Device:
        return self.first.device

    @property
    def staying(self) -> list[Worker]:
        return [self.first, *(worker for worker in self.added if worker not in self.retiring)]


class Add(NamedTuple):
    group: WorkerGroup
    #: The RAM that the tasks which it is for are expected to take.
    task_ram_bytes: int


class Retire(NamedTuple):
    """It takes no more tasks, and leaves once those that it has are done and its results have moved."""

    worker: Worker
    #: Its task can only finish on the first worker, and starts again there.
    abandons_task: bool = False


Change: TypeAlias = Add | Retire


class _Waiting(NamedTuple):
    kind: str
    size_bytes: int
    duration_s: float
    ram_bytes: int


class ScalingPolicy:
    def __init__(self, placement: Placement, predictor: TaskPredictor) -> None:
        self._placement, self._predictor = placement, predictor
        #: From asking for a worker until it has joined.
        self.start_s = _FIRST_START_S
        self._cpu_shares: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_CPU_SHARES_KEPT))
        self._last_used_s: dict[str, float] = {}
        self._stalled_since_s: dict[str, float] = {}
        #: By device, a task that was abandoned for it. No worker is added there until it has run.
        self._abandoned: dict[str, Hashable] = {}

    def note_cpu_share(self, kind: str, share: float) -> None:
        """How much of a core one of a kind's tasks kept busy."""
        self._cpu_shares[kind].append(share)

    def note_used(self, worker_id: str, now_s: float) -> None:
        if worker_id in self._last_used_s:
            self._last_used_s[worker_id] = now_s

    def tasks_without_slot(self, device: Device) -> list[tuple[Task, int]]:
        """The first task and the length of each queue that a new worker could serve."""
        pending = self._placement.pending
        return [
            (task, count)
            for task, count in pending.heads()
            if "opaque" in (task.wait_reason, pending.queue_of(task).reason)
            and task.allowed is None
            and not (task.external or task.resources or task.exclusive or task.devices)
            and self._is_per_process(task, device)
        ]

    def decide(self, groups: list[WorkerGroup], now_s: float) -> list[Change]:
        self._last_used_s = {
            worker.id: now_s if worker.leases else self._last_used_s.get(worker.id, now_s)
            for group in groups
            for worker in group.added
        }
        self._stalled_since_s = {
            group.device.id: self._stalled_since_s.get(group.device.id, now_s)
            for group in groups
            if self._placement.is_stalled(group.device)
        }
        changes: list[Change] = []
        growable = []
        for group in groups:
            retirements = list(self._retirements(group, now_s)) if group.added else []
            changes += retirements
            if not retirements and self._may_grow(group):
                growable.append(group)
        if growable and (queues := self.tasks_without_slot(growable[0].device)):
            changes += self._additions(growable, queues, sum(group.starting_count for group in groups), now_s)
        return changes

    # Adding

    def _is_per_process(self, task: Task, device: Device) -> bool:
        """An unknown kind waits for a slot too, and may then turn out to use only CuPy."""
        if estimate := self._predictor.estimate(task, device):
            return estimate.is_per_process
        leases = self._placement.ledger.leases.values()
        return any(lease.scope is MemoryScope.PROCESS and lease.task.kind == task.kind for lease in leases)

    def _may_grow(self, group: WorkerGroup) -> bool:
        if (key := self._abandoned.get(group.device.id)) is not None:
            leases = self._placement.ledger.leases.values()
            if group.added or key in self._placement.pending or any(lease.task.key == key for lease in leases):
                return False
            del self._abandoned[group.device.id]
        return (
            len(group.staying) + group.starting_count < group.most_count
            and not (group.retiring or group.is_short_of_ram or self._placement.is_stalled(group.device))
            and all(worker.accepting and worker.leases for worker in group.staying)
        )

    def _additions(
        self, groups: list[WorkerGroup], queues: list[tuple[Task, int]], starting_count: int, now_s: float
    ) -> Iterator[Add]:
        """One worker at a time goes to the GPU that has the fewest, while one more pays."""
        kinds = {task.kind for task, _ in queues}
        running = [lease for lease in self._placement.ledger.leases.values() if lease.task.kind in kinds]
        # A kind of unknown run time takes at least as long as one of its tasks has run so far.
        elapsed_s = max((lease.work_s(now_s) for lease in running), default=0.0)
        waiting = {group: self._waiting(queues, group.device, elapsed_s) for group in groups}
        duration_s = statistics.fmean(task.duration_s for task in waiting[groups[0]])
        if not duration_s:
            return
        free_in_s = [self._free_in_s(lease, now_s) for lease in running]
        taken_count = sum(math.ceil(max(0.0, self.start_s - each) / duration_s) for each in free_in_s)
        left_count = sum(count for _, count in queues) - taken_count

        counts = {group: len(group.staying) + group.starting_count for group in groups}
        new_count = starting_count + 1
        while counts and new_count <= left_count:
            if left_count * duration_s / (len(running) + new_count) < _LEAST_WORK_SHARE * self.start_s:
                return
            group = min(counts, key=counts.__getitem__)
            if not self._has_use_for(group, counts[group] + 1, waiting[group], kinds):
                del counts[group]
                continue
            counts[group] += 1
            new_count += 1
            yield Add(group, max(task.ram_bytes for task in waiting[group]))

    def _has_use_for(self, group: WorkerGroup, count: int, waiting: list[_Waiting], kinds: set[str]) -> bool:
        """Whether so many of the tasks could run at once, by the GPU's memory and the node's cores."""
        present_count = len(group.staying)
        if count > min(group.most_count, _GROWTH * present_count):
            return False
        if (count - 0.5) * statistics.fmean(self._cpu_share(task.kind) for task in waiting) > group.cores:
            return False
        device = group.device
        capacity_bytes = device.capacity_bytes - max(
            0, (count - present_count) * device.context_bytes - group.spare_bytes
        )
        sizes = [lease.size_bytes for lease in device.leases.values() if lease.task.kind in kinds]
        for task in waiting:
            if capacity_bytes < task.size_bytes <= group.first.reach_bytes:
                break  # the worker would be retired for this one
            sizes.append(task.size_bytes)
        # The very smallest seldom run all at once, so each counts as the second largest of them.
        smallest = sorted(sizes)[:count]
        return len(smallest) == count and (count - 1) * smallest[-2] + smallest[-1] <= capacity_bytes

    def _waiting(self, queues: list[tuple[Task, int]], device: Device, unknown_s: float) -> list[_Waiting]:
        """The next tasks of these queues, the most urgent first."""
        pending = self._placement.pending
        entries = sorted(entry for head, _ in queues for entry in islice(pending.queue_of(head).entries, _LOOKAHEAD))
        waiting = []
        for _, _, task in entries[:_LOOKAHEAD]:
            estimate = self._predictor.estimate(task, device)
            duration_s = estimate.duration_s if estimate and estimate.duration_s is not None else unknown_s
            ram_bytes = estimate.host_bytes if estimate else 0
            waiting.append(_Waiting(task.kind, self._need_bytes(task, device), duration_s, ram_bytes))
        return waiting

    def _need_bytes(self, task: Task, device: Device) -> int:
        estimate = self._predictor.estimate(task, device)
        likely_bytes = estimate.likely_bytes if estimate and task.declared_bytes is None else 0
        return max(task.floor_bytes, likely_bytes) + task.input_bytes

    def _cpu_share(self, kind: str) -> float:
        """The median, because a process's first task also imports its libraries."""
        return statistics.median_low(self._cpu_shares.get(kind) or [1.0])

    @staticmethod
    def _free_in_s(lease: Lease, now_s: float) -> float:
        left_s = lease.remaining_s(now_s)
        return lease.work_s(now_s) if left_s is None else left_s

    # Retiring

    def _retirements(self, group: WorkerGroup, now_s: float) -> Iterable[Retire]:
        device = group.device
        movable = [worker for worker in group.added if worker not in group.pinned]
        # A device also looks stalled for the moment that it takes its workers to empty their caches.
        is_stalled = now_s - self._stalled_since_s.get(device.id, now_s) >= self._placement.policy.patience_s
        # A context that is in the way lowers the capacity, and leaves the reach as it was.
        too_large = range(device.capacity_bytes + 1, group.first.reach_bytes + 1)
        blocked = {
            lease: need_bytes
            for lease in device.leases.values()
            if lease.wanted_bytes and (need_bytes := lease.wanted_bytes + lease.task.input_bytes) in too_large
        }
        needs = [*blocked.values(), *(need for need in self._needs_of_waiting(group) if need in too_large)]

        if is_stalled and len(group.added) == len(movable) == 1:
            for lease in blocked:
                if lease.worker in movable and lease.task.restartable:
                    self._abandoned[device.id] = lease.task.key
                    return [Retire(lease.worker, abandons_task=True)]

        in_need = {lease.worker for lease in blocked}
        spare = [worker for worker in movable if worker not in group.retiring and worker not in in_need]
        spare.sort(key=lambda worker: (len(worker.leases), worker.resident_bytes))
        short_bytes = max(needs, default=0) - device.capacity_bytes
        count = max(0, math.ceil(short_bytes / max(device.context_bytes, 1)) - len(group.retiring))
        is_pressed = group.is_short_of_ram or (is_stalled and bool(too_large))
        return [
            Retire(worker)
            for place, worker in enumerate(spare)
            if place < count or (not worker.leases and (is_pressed or now_s - self._last_used_s[worker.id] >= IDLE_S))
        ]

    def _needs_of_waiting(self, group: WorkerGroup) -> Iterator[int]:
        """Of the tasks that are next, and that no other GPU could take as it is."""
        devices = self._placement.ledger.devices.values()
        for task, _ in self._placement.pending.heads():
            if task.wait_reason == "memory" and (task.allowed is None or group.first.id in task.allowed):
                need_bytes = self._need_bytes(task, group.device)
                if task.allowed is not None or all(need_bytes > each.capacity_bytes for each in devices):
                    yield need_bytes
