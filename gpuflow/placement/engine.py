"""The one object that the live scheduler, the simulator and the property tests drive."""

from collections.abc import Hashable, Iterable

from gpuflow.errors import DoesNotFit
from gpuflow.placement.admission import Admission
from gpuflow.placement.events import Decision, Fail, Grow, Warn
from gpuflow.placement.filters import refusal
from gpuflow.placement.growth import LeaseGrowth
from gpuflow.placement.leases import PROBE_MARGIN
from gpuflow.placement.ledger import Ledger
from gpuflow.placement.queues import QUEUE_AHEAD_S, PendingQueue, put_longest_first
from gpuflow.placement.reclaim import PatternTrimmer, Reclaimer, Retries
from gpuflow.placement.sharing import Sharing, is_sizeable
from gpuflow.placement.standby import review_standbys
from gpuflow.placement.state import Activity, Device, Lease, LeaseState, Policy, Spillable, Task, TaskPredictor, Worker
from gpuflow.records import MemoryScope
from gpuflow.units import format_size


class Placement:
    """Report events as they happen, then call `decide` once for all of them, and again at `next_decision_s`."""

    def __init__(self, predictor: TaskPredictor, policy: Policy | None = None) -> None:
        self.policy = policy = policy or Policy()
        self.ledger = ledger = Ledger(policy)
        self.sharing = Sharing(policy)
        #: While workers are still joining, no task is refused for the lack of a large enough device.
        self.more_workers_expected = False
        #: When time alone may change a decision; None if it cannot.
        self.next_decision_s: float | None = None
        self._predictor = predictor
        self._decisions: list[Decision] = []
        self._retries = Retries(ledger)
        self._reclaimer = Reclaimer(ledger, policy, self._decisions)
        self._growth = LeaseGrowth(ledger, policy, self._reclaimer, self._retries, self._decisions)
        self._admission = Admission(
            ledger, policy, predictor, self._reclaimer, self._retries, self.sharing, self._decisions
        )
        self._trimmer = PatternTrimmer(ledger, self._decisions)
        self._sampled_probes: dict[int, Lease] = {}
        self._overfull: dict[str, Worker] = {}
        self._next_sweep_s = float("-inf")
        self._has_warned = False

    @property
    def pending(self) -> PendingQueue:
        return self._admission.pending

    @property
    def _may_refuse(self) -> bool:
        return not (self.more_workers_expected or self.policy.wait_for_capacity)

    # Workers and devices

    def add_worker(self, worker: Worker) -> None:
        self.ledger.add_worker(worker)

    def remove_worker(self, worker: Worker) -> None:
        """Closes its leases. Their tasks must be submitted again."""
        for lease in worker.leases.values():
            self._forget(lease)
        self._overfull.pop(worker.id, None)
        self.ledger.remove_worker(worker)

    def set_accepting(self, worker: Worker, accepting: bool) -> None:
        self.ledger.set_accepting(worker, accepting)

    def set_capacity(self, device: Device, capacity_bytes: int, lost_for_good_bytes: int = 0) -> None:
        self.ledger.set_capacity(device, capacity_bytes, lost_for_good_bytes)
        self._check_fullness(device.workers[0])

    def set_used_ram(self, worker: Worker, used_bytes: int) -> None:
        """Of its node. Report it together with what the worker's tasks hold of that."""
        worker.node.used_ram_bytes = used_bytes

    def is_stalled(self, device: Device) -> bool:
        """Whether a task waits there for memory that no running task will give back."""
        return self._reclaimer.is_stalled(device)

    def set_resident(
        self, worker: Worker, resident_bytes: int, arrived: Iterable[Hashable] = (), left: Iterable[Hashable] = ()
    ) -> None:
        """`arrived` and `left` are the keys of stored results that came onto the device and went off it."""
        self.ledger.set_resident(worker, resident_bytes, arrived, left)
        self._check_fullness(worker)

    def released(self, worker: Worker, key: Hashable, size_bytes: int) -> None:
        """The worker has been told to drop this result."""
        if key in worker.resident_keys:
            worker.leaving[key] = size_bytes

    def spilled(self, worker: Worker, spillable: Spillable, now_s: float) -> None:
        """Report the new resident bytes first, and in order with the ends of the worker's tasks."""
        self.ledger.end_spill(worker, spillable, now_s)

    # Tasks that wait

    def submit(self, task: Task, now_s: float) -> None:
        self.withdraw(task.key)
        task.ready_s, task.retry = now_s, self._retries.recall(task)
        if (task.declared_bytes or task.devices) and self._may_refuse and (error := refusal(self.ledger, task)):
            self._decisions.append(Fail(task, error))
        else:
            if not task.nearby_bytes:
                put_longest_first(task, self.ledger, self._predictor)
            self.pending.add(task)

    def withdraw(self, key: Hashable) -> None:
        self._admission.withdraw(key)

    def forget(self, identity: Hashable) -> None:
        """Drop the retry state of a task that will not run again."""
        self._retries.forget(identity)

    def plan(self, kind: str, workers: Iterable[str] | None) -> None:
        """Keep a kind's tasks to these workers while any of them can take them. None lifts the plan."""
        if workers is None:
            self._admission.filters.plans.pop(kind, None)
        else:
            self._admission.filters.plans[kind] = frozenset(workers)

    # Tasks that hold a lease

    def promoted(self, lease: Lease, now_s: float) -> None:
        """By its worker. Report first what the worker freed for it."""
        self.ledger.promote(lease, now_s)
        self._check_fullness(lease.worker)

    def started(self, lease: Lease, now_s: float) -> None:
        self.ledger.start(lease, now_s)
        if lease.pattern:
            self._trimmer.look_at(lease, now_s)
        if lease.is_probe and lease.is_sampled and lease.estimate is None:
            self._sampled_probes[lease.id] = lease

    def blocked(self, lease: Lease, held_bytes: int, wanted_bytes: int, now_s: float) -> None:
        """The task has lowered its limit to what it holds on the device, and waits to hold `wanted_bytes` there."""
        if lease.pattern:
            self._trimmer.note_blocked(lease, wanted_bytes, now_s)
        self.ledger.block(lease, held_bytes, wanted_bytes, now_s)
        self._growth.add(lease)

    def cancelled(self, lease: Lease) -> None:
        """Its thread runs on, as on stock Dask, and keeps its lease. A restartable one does not wait for memory."""
        self.ledger.cancel(lease)

    def overdrew(self, lease: Lease, held_bytes: int) -> None:
        """The task holds more than its lease, by allocations that could not be refused."""
        self.ledger.overdraw(lease, held_bytes)
        self._check_fullness(lease.worker)

    def overflowed(self, lease: Lease, overflow_bytes: int, now_s: float) -> None:
        """What the task holds in the next tier now. Report it ahead of `blocked`."""
        self.ledger.set_overflow(lease, overflow_bytes, now_s)
        if overflow_bytes and not self._has_warned and now_s - lease.overflow_since_s >= self.policy.grace_s:
            self._has_warned = True
            self._decisions.append(Warn(lease.worker.device.id, _overflow_warning(lease)))

    def trimmed(self, lease: Lease, size_bytes: int | None) -> None:
        """None if the task was blocked, and so not trimmed."""
        self.ledger.end_trim(lease, size_bytes)

    def observed(self, lease: Lease, activity: Activity, peak_bytes: int | None, now_s: float) -> None:
        self.ledger.observe(lease, activity, peak_bytes, now_s)

    def holds_ram(self, lease: Lease, held_bytes: int) -> None:
        lease.held_ram_bytes = held_bytes

    def set_scope(self, lease: Lease, scope: MemoryScope) -> None:
        self.ledger.set_scope(lease, scope)

    def seceded(self, lease: Lease) -> None:
        self.ledger.secede(lease)

    def out_of_memory(self, lease: Lease, message: str) -> DoesNotFit | None:
        """The device refused the task. Its next attempt gets more room; if there is none, returns the error."""
        return self._retries.note_out_of_memory(lease, message, may_refuse=self._may_refuse)

    def suspect(self, task: Task) -> None:
        """It may have harmed its process, so its next attempt runs alone."""
        self._retries.note(task).exclusive = True

    def ended(self, lease: Lease, now_s: float, work_s: float | None = None) -> None:
        """`work_s` is the run time, stalls left out, of a task that succeeded. Ending twice is harmless."""
        if lease.state is not LeaseState.CLOSED:
            self._forget(lease)
            self.ledger.close(lease)
        if work_s is None:
            return
        lease.worker.device.finished_s = now_s
        self.sharing.note_end(lease.task.kind, work_s)
        if (task := lease.task).retry:
            self.forget(task.key if task.identity is None else task.identity)

    # Decisions

    def decide(self, now_s: float) -> list[Decision]:
        self._reclaimer.begin_round()
        wake_s = self._trimmer.decide(now_s)
        if now_s >= self._next_sweep_s:
            self._next_sweep_s = now_s + QUEUE_AHEAD_S
            self._recall_queued(now_s)
            self._shrink_sampled_probes(now_s)
        if self.ledger.standbys:
            self._decisions += review_standbys(self.ledger, self.sharing, self._reclaimer, now_s)
        reservations = {}
        if self._growth.has_work:
            reservations = self._growth.decide(now_s, more_workers_expected=self.more_workers_expected)
            for decision in self._decisions:
                if isinstance(decision, Grow) and decision.lease.pattern:
                    wake_s = min(wake_s, self._trimmer.note_growth(decision.lease, now_s))
        self._admission.decide(now_s, reservations, may_refuse=self._may_refuse)
        wake_s = min(wake_s, self._admission.depth.next_decision_s)
        if self._overfull:
            self._shed_excess(now_s)
        if self.pending or self.ledger.leases or self._overfull:
            wake_s = min(wake_s, now_s + min(self.policy.patience_s / 4, QUEUE_AHEAD_S))
        self.next_decision_s = wake_s if wake_s < float("inf") else None
        decisions = self._decisions.copy()
        self._decisions.clear()
        return decisions

    def _recall_queued(self, now_s: float) -> None:
        """There is no work stealing, so a task queued behind unexpectedly long ones goes back to the queue.

        So does one that was taken for brief, and would now crowd its kind.
        """
        self.sharing.begin_round(now_s)
        idle, is_busy = None, dict[Worker, bool]()
        for lease in self.ledger.unstarted.values():
            worker, allowed = lease.worker, lease.task.allowed
            if not worker.accepting or (worker.active_count > worker.threads and self._would_crowd(lease)):
                self._reclaimer.revoke(lease)
            elif now_s - worker.turnover_s > 2 * QUEUE_AHEAD_S:
                if worker not in is_busy:
                    is_busy[worker] = not worker.has_idle_thread
                if not is_busy[worker]:
                    continue
                if idle is None:
                    idle = {w.id for w in self.ledger.workers.values() if w.accepting and w.active_count < w.threads}
                if idle and (allowed is None or not idle.isdisjoint(allowed)):
                    self._reclaimer.revoke(lease)

    def _would_crowd(self, lease: Lease) -> bool:
        sharing, task, device = self.sharing, lease.task, lease.worker.device
        if not sharing.has_advice or is_sizeable(lease.duration_s) or not sharing.may_hold_back(lease):
            return False
        # It is counted among the device's tasks already.
        return sharing.competes(task, device, uses_memory=lease.uses_device) and sharing.excess_count(task, device) > 1

    def _shrink_sampled_probes(self, now_s: float) -> None:
        """Each was given the whole device, and its own code cannot be asked to trim."""
        for lease in self._sampled_probes.values():
            if lease.gives_way(self.policy, now_s):
                kept_bytes = max(int(PROBE_MARGIN * (lease.seen_bytes or 0)), lease.task.floor_bytes)
                self.ledger.shrink(lease, kept_bytes)

    def _check_fullness(self, worker: Worker) -> None:
        if worker.room_bytes < 0:
            self._overfull[worker.id] = worker

    def _shed_excess(self, now_s: float) -> None:
        """Scattered data, overdrafts and other processes arrive without asking."""
        for worker in list(self._overfull.values()):
            contenders = worker.contenders(0)
            if not any(contender.is_spilling for contender in contenders) and (
                worker.room_bytes >= 0
                or not self._reclaimer.spill(contenders, -worker.room_bytes, {}, now_s, thorough=False)
            ):
                del self._overfull[worker.id]

    def _forget(self, lease: Lease) -> None:
        self._growth.forget(lease)
        self._sampled_probes.pop(lease.id, None)
        if lease.pattern:
            self._trimmer.forget(lease)


def _overflow_warning(lease: Lease) -> str:
    device = lease.worker.device
    return (
        f"task {lease.task.key} is running slowly, with {format_size(lease.overflow_bytes)} in "
        f"{'RAM' if device.backend == 'cuda' else 'a file'}, since no room could be made on device {device.id}; "
        "declare its size with @gpuflow.task(peak_bytes=...), mark it restartable=True if it may run twice, "
        "and have other tasks free their arrays before they wait"
    )
