"""Whether a task may run on a worker: ever, and now.

A filter changes nothing. Its answer is the `wait_reason` that the task's record gets.
"""

from collections.abc import Collection, Iterable, Iterator

from gpuflow.errors import ClusterError, DoesNotFit, GpuflowError
from gpuflow.placement.ledger import Ledger
from gpuflow.placement.queues import QUEUE_AHEAD_S, PendingQueue, Reservation, longest_queueable_s
from gpuflow.placement.sharing import Sharing
from gpuflow.placement.state import START_UP_TIME, Activity, Device, Lease, Node, Policy, Task, Worker
from gpuflow.records import Estimate, MemoryScope
from gpuflow.units import format_size

# Root-task throttling. A read is quick, and its result stays until it is used. Left to run whenever they fit, the tasks
# that feed a graph would fill a device before the tasks that they feed could start.
#: Smaller results than this share of a device cannot fill it in the few round trips before they are used.
_NOTABLE_SHARE = 1 / 256
#: The room that each byte being read must leave for the task that will work on it.
_ROOM_PER_BYTE = 2
#: Reading further ahead than this share of a device gains nothing while what was read waits to be worked on.
_AHEAD_SHARE = 1 / 3
#: A task that has run this many times as long as expected, and a second more, may be polling for a read.
_OVERDUE, _GRACE_S = 4, 1.0


#: Sharing stops holding back a queue that has not moved for so many run times, so that no task starves.
_NEGLECT = 20


class Filters:
    def __init__(self, ledger: Ledger, policy: Policy, sharing: Sharing, pending: PendingQueue) -> None:
        self._ledger, self._policy, self._sharing, self._pending = ledger, policy, sharing, pending
        #: By kind, the workers that an objective has chosen for it.
        self.plans: dict[str, frozenset[str]] = {}
        # The current round's:
        self._now_s = 0.0
        self._reservations: dict[Device, Reservation] = {}
        #: The workers that hold inputs of the tasks that were passed over.
        self._backed_up: set[str] = set()
        #: The nodes that are kept for a task that was passed over: why, and the longest that it may have to wait.
        self._kept_nodes: dict[Node, tuple[str, float]] = {}

    def begin_round(self, now_s: float, reservations: dict[Device, Reservation]) -> None:
        """Admission adds to the reservations as the round goes on."""
        self._now_s, self._reservations = now_s, reservations
        self._backed_up.clear()
        self._kept_nodes.clear()

    def keep_node(self, options: list[tuple[Lease, str]]) -> None:
        """For a task that lacks cores or RAM on each. Smaller ones would otherwise take them as they came free."""
        if free := [(lease, reason) for lease, reason in options if lease.worker.node not in self._kept_nodes]:
            lease, reason = min(free, key=lambda option: len(option[0].worker.node.leases))
            holders, now_s = self._ledger.node_holders(lease.worker.node, self._now_s), self._now_s
            if all(each.may_be_polling(self._policy.stall_timeout_s, now_s) for each in holders):
                return  # they may be waiting for one of the smaller tasks
            left_s = (each.work_s(now_s) if each.duration_s is None else each.remaining_s(now_s) for each in holders)
            self._kept_nodes[lease.worker.node] = reason, max(filter(None, left_s), default=0.0)

    def note_wait(self, task: Task, reason: str) -> None:
        """A task that waits for a worker or a resource says nothing of how busy its inputs' device is."""
        if task.inputs and reason not in ("no_worker", "resources"):
            self._backed_up.update(task.nearby_bytes)

    def allowed(self, task: Task) -> frozenset[str] | None:
        """A plan narrows the choice only while one of its workers can take the task."""
        if (plan := self.plans.get(task.kind)) is None:
            return task.allowed
        workers = (self._ledger.workers.get(name) for name in plan if task.allowed is None or name in task.allowed)
        usable = frozenset(w.id for w in workers if w and w.accepting and could_hold(task, w))
        return usable or task.allowed

    def wait_reason(self, lease: Lease) -> str | None:
        """Why a proposed lease cannot be granted now."""
        task, worker, device, now_s = lease.task, lease.worker, lease.worker.device, self._now_s
        need_bytes = lease.size_bytes + (worker.incoming_bytes_for(task) if task.inputs else 0)
        if worker.active_count >= worker.threads and not self._may_queue(lease, need_bytes):
            return "threads"
        if lease.is_of_unknown_kind and task.declared_bytes is None and lease.uses_device:
            probe = device.probe_of(task.kind)
            if probe and not probe.gives_way(self._policy, now_s):
                return "probe"
        if reason := self.co_tenant_reason(lease):
            return reason
        reservation = self._reservations.get(device)
        # A probe that asks for nothing may turn out to use no device, and if it does use one it has to ask.
        if (
            reservation
            and not reservation.allows_backfill(task, need_bytes, lease.duration_s, now_s)
            and (need_bytes or lease.is_exclusive or (lease.uses_device and reservation.for_all))
        ):
            return "growth" if reservation.is_growth else "larger_task"
        if need_bytes:
            if any(each.is_spilling for each in device.workers):
                return "spill"
            taken_bytes = need_bytes - (lease.standby.lacks_bytes if lease.standby else 0)
            if taken_bytes > worker.room_bytes or not self._keeps_peaks_reachable(lease, need_bytes):
                return "memory"
            feed_bytes = _feed_bytes(task, lease.estimate, device)
            if feed_bytes and _is_throttled(feed_bytes, worker, self._backed_up, now_s):
                return "read_ahead"
        if task.retry and not could_hold(task, worker):
            return "memory"
        if self._sharing.has_advice and self._sharing.may_hold_back(lease) and self._interferes(lease):
            return "interference"
        # Last, since another worker process is started for a task that lacks nothing else.
        return self.slot_reason(lease) if lease.has_slot else None

    def co_tenant_reason(self, lease: Lease) -> str | None:
        """Why it cannot join the tasks that are there, device memory aside."""
        task, worker, estimate, now_s = lease.task, lease.worker, lease.estimate, self._now_s
        if task.resources and not _has_resources(task, worker):
            return "resources"
        if (lease.cores or lease.ram_bytes) and (reason := self._node_reason(lease)):
            return reason
        if not lease.uses_device:
            return None
        device = worker.device
        if device.exclusive_count and (holder := self._ledger.exclusive_holder(device, now_s)):
            return "probe" if holder.is_probe else "exclusive"
        if lease.is_exclusive and not device.is_empty(now_s):
            return "exclusive" if estimate or task.owns_device else "probe"
        return None

    def slot_reason(self, lease: Lease) -> str | None:
        """Two tasks of a library with one cache and one seed for its process would disturb each other there."""
        policy, now_s = self._policy, self._now_s
        for other in lease.worker.leases.values() if lease.has_slot else ():
            if not other.has_slot or other.has_seceded or other.activity is Activity.WAITING:
                continue
            is_stuck = other.is_stuck(now_s)
            if other.scope is not MemoryScope.THREAD:
                # It is quiet whenever it waits for its kernels, or for its library to load from a slow disk.
                is_stuck &= now_s - other.activity_since_s >= START_UP_TIME * policy.patience_s
            is_stuck |= other.may_be_polling(policy.stall_timeout_s, now_s)
            if other.scope is MemoryScope.PROCESS and not is_stuck:
                return "opaque"
            if not (is_stuck or other.has_had_time(policy, now_s)):
                return "opaque" if other.work_s(now_s) > policy.patience_s else "probe"
        return None

    def is_neglected(self, lease: Lease) -> bool:
        waited_s = self._now_s - self._pending.queue_of(lease.task).served_s
        return waited_s > _NEGLECT * max(lease.duration_s or 0.0, self._policy.patience_s)

    def _node_reason(self, lease: Lease) -> str | None:
        reason, wait_s = self._kept_nodes.get(lease.worker.node, (None, 0.0))
        is_rival = lease.cores if reason == "cores" else lease.ram_bytes
        if reason and is_rival and (lease.duration_s is None or lease.duration_s > wait_s):
            return reason
        return self._ledger.node_shortage(lease, self._now_s)

    def _may_queue(self, lease: Lease, need_bytes: int) -> bool:
        """A queued task's lease lies idle, so only short tasks queue, and only where memory is plentiful."""
        worker, duration_s = lease.worker, lease.duration_s
        return (
            duration_s is not None
            and duration_s < longest_queueable_s(worker)
            and lease.may_wait_on_worker
            and self._now_s - worker.turnover_s < 2 * QUEUE_AHEAD_S
            and (not need_bytes or 2 * (worker.room_bytes - need_bytes) > worker.device.capacity_bytes)
        )

    def _keeps_peaks_reachable(self, lease: Lease, need_bytes: int) -> bool:
        """Tasks with patterns take turns at their peaks. That is safe while some order lets every one get there."""
        worker = lease.worker
        if not lease.pattern and not worker.device.patterned_count:
            return True
        holdings = [(ls.size_bytes, ls.peak_to_come_bytes(self._now_s)) for ls in worker.device.leases.values()]
        peak_bytes = max(level for _, level in lease.pattern) if lease.pattern else 0
        return can_all_peak(worker.room_bytes - need_bytes, [*holdings, (lease.size_bytes, peak_bytes)])

    def _interferes(self, lease: Lease) -> bool:
        task, device, sharing = lease.task, lease.worker.device, self._sharing
        if not sharing.competes(task, device, uses_memory=lease.uses_device):
            return False
        if sharing.excess_count(task, device) and not (lease.standby and lease.standby.needs_place):
            return True
        return sharing.clashes(task, device) and not self.is_neglected(lease)


def can_all_peak(room_bytes: int, holdings: Iterable[tuple[int, int]]) -> bool:
    """The banker's test on (held, peak to come): whether the tasks can reach their peaks one after another."""
    for rise, held in sorted((peak - held, held) for held, peak in holdings):
        if rise > max(room_bytes, 0):
            return False
        room_bytes += held
    return True


def _has_resources(task: Task, worker: Worker) -> bool:
    assert task.resources
    taken = [lease.task.resources for lease in worker.leases.values() if lease.task.resources]
    return all(
        amount + sum(each.get(name, 0) for each in taken) <= worker.resources.get(name, 0) + 1e-9
        for name, amount in task.resources.items()
    )


def _feed_bytes(task: Task, estimate: Estimate | None, device: Device) -> int:
    """What a task without inputs will leave on the device for others to work on, if that is notable."""
    if task.inputs or not task.has_dependents or estimate is None or not estimate.output_bytes:
        return 0
    size_bytes = min(estimate.output_bytes, estimate.likely_bytes)
    return size_bytes if size_bytes >= _NOTABLE_SHARE * device.capacity_bytes else 0


def _is_throttled(size_bytes: int, worker: Worker, backed_up: Collection[str], now_s: float) -> bool:
    """`backed_up` are the workers that hold the inputs of an earlier task that cannot start yet.

    Only tasks that will end by themselves hold a read back, so an idle or stuck device always takes one.
    """
    device = worker.device
    moving = [lease for lease in device.leases.values() if _will_end(lease, now_s)]
    if moving and worker.id in backed_up and device.committed_bytes > _AHEAD_SHARE * device.capacity_bytes:
        return True
    coming_bytes = sum(_feed_bytes(lease.task, lease.estimate, device) for lease in moving)
    ahead_bytes = sum(each.resident_bytes for each in device.workers) + coming_bytes + size_bytes
    if ahead_bytes > _AHEAD_SHARE * device.capacity_bytes and any(_only_passes_on(lease) for lease in moving):
        return True
    return coming_bytes > 0 and worker.room_bytes - size_bytes < _ROOM_PER_BYTE * (coming_bytes + size_bytes)


def _only_passes_on(lease: Lease) -> bool:
    """As an alias or a view does, whose inputs are then still to be worked on."""
    task = lease.task
    return bool(task.inputs) and task.has_dependents and lease.size_bytes < _NOTABLE_SHARE * task.input_bytes


def _will_end(lease: Lease, now_s: float) -> bool:
    is_overdue = lease.work_s(now_s) > _OVERDUE * (lease.duration_s or 0.0) + _GRACE_S
    return lease.uses_device and not is_overdue and lease.is_progressing(now_s)


# Where a task could ever run, whatever else is running now


def open_workers(ledger: Ledger, task: Task) -> list[Worker]:
    if task.allowed is None:
        return list(ledger.workers.values())
    return [ledger.workers[name] for name in sorted(task.allowed) if name in ledger.workers]


def could_hold(task: Task, worker: Worker) -> bool:
    outgrew_bytes = task.retry.outgrew_bytes if task.retry else 0
    return worker.device.soft or (task.floor_bytes <= worker.reach_bytes and outgrew_bytes < worker.reach_bytes)


def ways_out(
    ledger: Ledger, task: Task, here: Worker, total_bytes: int, allowed: frozenset[str] | None
) -> Iterator[Worker]:
    """The workers open to the task on other devices that are large enough and not yet found to be dead ends."""
    dead_ends = task.retry.dead_ends if task.retry else ()
    return (
        worker
        for worker in ledger.workers.values()
        if worker.device is not here.device
        and worker.device.backend == here.device.backend
        and worker.id not in dead_ends
        and (allowed is None or worker.id in allowed)
        and could_hold(task, worker)
        and worker.reach_bytes >= total_bytes + task.input_bytes
    )


def larger_worker(ledger: Ledger, task: Task, here: Worker, total_bytes: int) -> Worker | None:
    """A worker of the same back end, open to the task, with more to give than this one and at least that much."""
    for worker in ledger.workers.values():
        if (
            worker.reach_bytes > 1.01 * here.reach_bytes  # cards of one model differ by their contexts
            and (worker.device.soft or worker.reach_bytes >= total_bytes)
            and worker.device.backend == here.device.backend
            and (task.allowed is None or worker.id in task.allowed)
        ):
            return worker
    return None


def allocations(workers: Iterable[Worker], count: int) -> list[dict[Device, list[Worker]]]:
    """Each set of devices from which one program may be given `count`, with the workers that could start it.

    A MIG instance serves only alone: it is no whole GPU, and CUDA does not combine it with one.
    """
    found: dict[tuple[str, str, str], dict[Device, list[Worker]]] = {}
    for worker in workers:
        if count == 1 or not worker.device.is_mig_instance:
            key = worker.device.host, worker.device.backend, worker.allocation
            found.setdefault(key, {}).setdefault(worker.device, []).append(worker)
    return list(found.values())


def refusal(ledger: Ledger, task: Task) -> GpuflowError | None:
    """The error for a task that is certain to fit none of the devices open to it."""
    if task.devices == 0:
        return None
    if (task.devices or 1) == 1 and task.allowed is None and any(could_hold(task, w) for w in ledger.workers.values()):
        return None  # the usual answer, without a walk over a large cluster
    if not (workers := open_workers(ledger, task)):
        return None
    count = task.devices or 1
    if count > (most := max(map(len, allocations(workers, count)), default=0)):
        return ClusterError(f"task {task.key} needs {count} devices of one node; the most is {most}{_why(workers)}")
    if any(len(devices) >= count for devices in allocations((w for w in workers if could_hold(task, w)), count)):
        return None
    need_bytes = max(task.floor_bytes, task.retry.outgrew_bytes + 1 if task.retry else 0)
    usable = (w for each in allocations(workers, count) if len(each) >= count for own in each.values() for w in own)
    too_small = (worker for worker in usable if not could_hold(task, worker))
    return too_large(task, need_bytes, max(too_small, key=lambda worker: worker.reach_bytes))


def too_large(task: Task, total_bytes: int, worker: Worker) -> DoesNotFit:
    return DoesNotFit(
        f"{describe_need(task, total_bytes)}, but the largest device it may use, {worker.device.id}, has a capacity of "
        f"{format_size(worker.reach_bytes)} ({worker.reach_bytes} bytes)"
    )


def describe_need(task: Task, total_bytes: int) -> str:
    if task.inputs and not total_bytes:
        return f"task {task.key} has {format_size(task.input_bytes)} ({task.input_bytes} bytes) of inputs"
    inputs = f" beside {format_size(task.input_bytes)} of inputs" if task.inputs else ""
    return f"task {task.key} needs at least {format_size(total_bytes)} ({total_bytes} bytes){inputs}"


def _why(workers: list[Worker]) -> str:
    """Why a node has fewer devices to give to one program than it has."""
    causes = []
    if any(worker.device.is_mig_instance for worker in workers):
        causes.append("MIG instances are not whole GPUs")
    if len({(w.device.host, w.allocation) for w in workers}) > len({w.device.host for w in workers}):
        causes.append("the devices of separate jobs or containers cannot be combined")
    return f" ({'; '.join(causes)})" if causes else ""
