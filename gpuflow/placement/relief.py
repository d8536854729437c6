"""Making room on a full device without losing work, and telling when nothing can."""

import enum
from collections.abc import Hashable, Iterable, Mapping

from gpuflow.errors import DoesNotFit, GpuflowError, Stalled
from gpuflow.placement.decisions import Decision, Revoke, Spill, Trim, Warn
from gpuflow.placement.ledger import Activity, Device, Lease, Ledger, Spillable, Worker
from gpuflow.placement.outlook import holds_memory, is_progressing, is_stuck, leases_of
from gpuflow.placement.work import Policy, Task
from gpuflow.units import format_seconds, format_size

#: Results that cannot be spilled get this many times the patience to be released.
_GRACE = 10
#: A holder that is only quiet may be sleeping or reading, so it gets this many times the stall timeout.
_QUIET_HOLDER_FACTOR = 12
_HOLDERS_NAMED = 5


class Prospect(enum.Enum):
    #: Memory is on its way back.
    COMING = enum.auto()
    #: Only tasks that are stuck or blocked hold what is missing.
    HELD = enum.auto()
    #: No other task holds anything, and nothing more can be spilled.
    EXHAUSTED = enum.auto()


class Relief:
    def __init__(self, ledger: Ledger, policy: Policy, decisions: list[Decision]) -> None:
        self._ledger, self._policy, self._decisions = ledger, policy, decisions
        #: By device: when it was found at a dead end. An entry lasts while each round finds that again.
        self._stalled_since_s: dict[str, float] = {}
        self._still_stalled: dict[str, float] = {}
        self._warned: set[tuple[str, float]] = set()
        self._more_workers_expected = False

    def begin_round(self, *, more_workers_expected: bool) -> None:
        self._more_workers_expected = more_workers_expected
        self._stalled_since_s, self._still_stalled = self._still_stalled, {}

    def is_stalled(self, device: Device) -> bool:
        return device.id in self._still_stalled

    def keep_stall(self, device: Device) -> None:
        if (since_s := self._stalled_since_s.get(device.id)) is not None:
            self._still_stalled[device.id] = since_s

    def make_room(self, worker: Worker, need_bytes: int, task: Task, now_s: float) -> Prospect:
        """Trim, spill and take back unstarted leases, as far as waiting alone will not give that much room."""
        rivals = worker.rivals(need_bytes)
        others = [lease for lease in leases_of(rivals) if lease.task is not task and holds_memory(lease)]
        progressing = [lease for lease in others if is_progressing(lease, now_s)]
        for lease in others:
            # A quiet task may only be starved of the processor, and soon need again what it has needed before.
            is_spared = progressing and lease.activity is Activity.IDLE and lease.has_used_most
            if is_stuck(lease, now_s) and not (is_spared or lease.is_sampled or lease.trimming or lease.trimmed):
                lease.trimming = True
                self._decisions.append(Trim(lease, 0))
        if not progressing:
            self.keep_stall(worker.device)  # a trim or a spill that is only tried again does not end it
        if any(lease.trimming for lease in others) or any(rival.spilling for rival in rivals):
            return Prospect.COMING

        short_bytes = need_bytes - worker.room_bytes
        # Left alone, results would crowd the tasks out until they ran one at a time.
        if 2 * sum(rival.resident_bytes for rival in rivals) < worker.reach_bytes:
            short_bytes -= sum(lease.size_bytes for lease in progressing if not lease.seceded)
        if short_bytes > 0 and self.spill(rivals, short_bytes, {worker: task.inputs}, now_s, thorough=not progressing):
            return Prospect.COMING
        if progressing:
            return Prospect.COMING
        unstarted = [lease for lease in others if lease.started_s is None]
        for lease in unstarted:
            self.revoke(lease)
        return Prospect.COMING if unstarted else Prospect.HELD if others else Prospect.EXHAUSTED

    def spill(
        self,
        workers: list[Worker],
        size_bytes: int,
        keep: Mapping[Worker, Iterable[Hashable]],
        now_s: float,
        *,
        thorough: bool,
    ) -> bool:
        """Ask the fullest worker that may have something to give. Returns whether there was one."""
        known_dry = Spillable.NOTHING if thorough else Spillable.NO_RESULTS
        able = [w for w in workers if w.resident_bytes and w.spillable < known_dry]
        # Results are released without notice, so a dry worker is asked again now and then.
        for worker in workers:
            if worker.spillable and now_s - worker.spilled_at_s > _GRACE / 2 * self._policy.patience_s:
                worker.spillable = Spillable.MAYBE
        if not able:
            return False
        worker = max(able, key=lambda w: w.resident_bytes)
        worker.spilling = True
        self._decisions.append(
            Spill(worker, max(0, worker.resident_bytes - size_bytes), tuple(keep.get(worker, ())), thorough)
        )
        return True

    def revoke(self, lease: Lease) -> None:
        if not lease.ending:
            # Nothing queues there again until a thread has turned over, or the task could be sent straight back.
            lease.ending, lease.worker.turnover_s = True, float("-inf")
            self._decisions.append(Revoke(lease))

    def verdict(self, worker: Worker, task: Task, total_bytes: int, now_s: float) -> GpuflowError | None:
        """At a dead end: the error to end it with, once waiting has had its chance."""
        device, policy = worker.device, self._policy
        since_s = self._still_stalled[device.id] = self._stalled_since_s.get(device.id, now_s)
        if self._more_workers_expected:
            return None
        waited_s = now_s - since_s
        holders = [ls for ls in device.leases.values() if ls.task is not task and holds_memory(ls)]
        held_bytes = sum(lease.size_bytes for lease in worker.leases.values() if lease.task is task)
        missing_bytes = total_bytes - held_bytes + worker.incoming_bytes_for(task) - worker.room_bytes
        others_could_leave = device.best_capacity_bytes - device.capacity_bytes >= missing_bytes
        if not holders and not others_could_leave:
            if waited_s < min(_GRACE * policy.patience_s, policy.stall_timeout_s) or policy.wait_for_capacity:
                return None
            return DoesNotFit(f"{_needs(task, total_bytes)}, but {self._holdings(worker, holders)}")
        if waited_s < policy.stall_timeout_s:
            return None
        message = (
            f"{_needs(task, total_bytes)} and nothing has moved for {format_seconds(waited_s)}: "
            f"{self._holdings(worker, holders)}"
        )
        if holders and (waited_s < max(map(self._timeout_s, holders)) or self.anyone_works()):
            if (device.id, since_s) not in self._warned:
                self._warned.add((device.id, since_s))
                self._decisions.append(Warn(device.id, message))
            return None
        return None if policy.wait_for_capacity and not holders else Stalled(message)

    def has_lost_its_threads(self, worker: Worker, now_s: float) -> bool:
        """Whether each has long been held by a task that waits, perhaps for the very task that needs one."""
        lost_count = sum(
            lease.activity is not Activity.BUSY
            and not lease.seceded
            and now_s - lease.activity_since_s >= self._timeout_s(lease)
            for lease in worker.leases.values()
        )
        return lost_count >= worker.threads and not self.anyone_works()

    def anyone_works(self) -> bool:
        """Whether any task in the cluster might still end a wait."""
        return any(
            lease.started_s is not None and lease.wanted_bytes is None and lease.activity is Activity.BUSY
            for lease in self._ledger.leases.values()
        )

    def _timeout_s(self, holder: Lease) -> float:
        return self._policy.stall_timeout_s * (_QUIET_HOLDER_FACTOR if holder.activity is Activity.IDLE else 1)

    def _holdings(self, worker: Worker, holders: list[Lease]) -> str:
        device = worker.device
        largest = sorted(holders, key=lambda lease: -lease.size_bytes)[:_HOLDERS_NAMED]
        parts = [f"task {lease.task.key} holds {format_size(lease.size_bytes)}" for lease in largest]
        if resident_bytes := sum(each.resident_bytes for each in device.workers):
            parts.append(f"inputs, results and caches that cannot be spilled hold {format_size(resident_bytes)}")
        if foreign_bytes := device.best_capacity_bytes - device.capacity_bytes:
            parts.append(f"other processes hold {format_size(foreign_bytes)}")
        return f"of the {format_size(worker.reach_bytes)} of device {device.id}, {', '.join(parts) or 'none is free'}"


def too_large(task: Task, total_bytes: int, worker: Worker) -> DoesNotFit:
    return DoesNotFit(
        f"{_needs(task, total_bytes)}, but the largest device open to it, {worker.device.id}, has a capacity of "
        f"{format_size(worker.reach_bytes)} ({worker.reach_bytes} bytes)"
    )


def _needs(task: Task, total_bytes: int) -> str:
    if task.inputs and not total_bytes:
        return f"task {task.key} has {format_size(task.input_bytes)} ({task.input_bytes} bytes) of inputs"
    inputs = f" beside {format_size(task.input_bytes)} of inputs" if task.inputs else ""
    return f"task {task.key} needs {format_size(total_bytes)} ({total_bytes} bytes){inputs}"
