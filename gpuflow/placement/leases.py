"""How large a lease is at first, and what it claims of its node."""

from gpuflow.placement.reclaim import Retries
from gpuflow.placement.state import Device, Lease, Policy, Task, TaskPredictor, Worker
from gpuflow.records import Estimate, MemoryScope, Pattern

#: Covers the small arrays around a task's large ones, each of which would otherwise cost a round trip.
SLACK_BYTES = 64 * 1024
#: The share of its peak that a task may hold on average, for its pattern to be followed.
_PATTERN_WORTH = 2 / 3
#: What an unfinished probe has used so far is scaled by this where growing is dear, for itself and for its siblings.
PROBE_MARGIN = 1.5
#: In multiples of the patience: how long a Python probe that must run alone waits for a device to empty before it
#: settles for co-tenants.
_PROBE_DRAIN_TIME = 5


class LeaseSizer:
    def __init__(self, policy: Policy, predictor: TaskPredictor, retries: Retries) -> None:
        self._policy, self._predictor, self._retries = policy, predictor, retries

    def size_and_duration(self, task: Task, device: Device) -> tuple[int, float | None]:
        """By the task's estimate alone. It is much cheaper than a proposal."""
        estimate = self._predictor.estimate(task, device)
        is_empty = task.devices == 0 or _starts_empty(task, estimate)
        size_bytes = 0 if is_empty else self._first_size(task, device, estimate)[0]
        return size_bytes, estimate.duration_s if estimate else None

    def propose(self, task: Task, worker: Worker, now_s: float) -> Lease:
        """The lease that the task would ask of the worker now."""
        estimate = self._predictor.estimate(task, worker.device)
        if task.devices == 0:
            lease = Lease(task, worker, 0, estimate, uses_device=False, is_sampled=task.external)
        elif _starts_empty(task, estimate):
            lease = Lease(task, worker, 0, estimate, uses_device=False)
        else:
            lease = self._share_of_device(task, worker, estimate, now_s)
        lease.cores, lease.ram_bytes = min(task.threads, worker.node.cores), task.ram_bytes
        if worker.device.backend == "cuda" or (task.devices == 0 and task.external):
            lease.ram_bytes = max(task.ram_bytes, _expected_ram_bytes(task, worker, estimate))
        return lease

    def _share_of_device(self, task: Task, worker: Worker, estimate: Estimate | None, now_s: float) -> Lease:
        device = worker.device
        size_bytes, is_sampled, pattern, overhead_bytes = self._first_size(task, device, estimate)
        is_exclusive = (
            task.owns_device
            or (task.retry is not None and task.retry.exclusive)
            or (estimate is not None and estimate.is_unmeasurable)
            or (task.external and device.is_exclusive_process)
        )
        # A kind is taken to need the device, and its process's slot, until it is known not to.
        may_be_per_process = estimate is None or estimate.is_per_process
        is_unknown = estimate is None or estimate.needs_probe
        uses_device = bool(
            size_bytes or task.inputs or task.external or may_be_per_process or is_unknown or is_exclusive
        )
        has_slot = may_be_per_process and device.backend == "cuda" and not task.external
        if is_unknown:
            probe = device.probe_of(task.kind)
            if not estimate and probe and probe.scope is MemoryScope.THREAD and probe.gives_way(self._policy, now_s):
                has_slot = False
            if probe and task.declared_bytes is None:
                margin = 1 if probe.scope is MemoryScope.THREAD else PROBE_MARGIN
                size_bytes = max(size_bytes, int(margin * (probe.seen_bytes or 0)) + overhead_bytes)
            elif estimate is None and task.declared_bytes is None and self._probes_alone(task, device, now_s):
                is_exclusive = True
        return Lease(
            task, worker, size_bytes, estimate, uses_device, is_exclusive, is_sampled, has_slot, pattern, overhead_bytes
        )

    def _first_size(
        self, task: Task, device: Device, estimate: Estimate | None
    ) -> tuple[int, bool, Pattern | None, int]:
        """The lease's `size_bytes`, `is_sampled`, `pattern` and `overhead_bytes`.

        Too low a lease costs a metered task a wait, and rarely an overflow; too high a one costs its co-tenants' time.
        So it starts near the likely peak, and nearer the upper bound for a kind that has had deadlocks. A long task,
        whose overflow would be long too, gets the upper bound. So do one that cannot wait, and a program, which may
        escape its meter in a container.
        """
        retry, safety_margin = task.retry, self._retries.safety_margin(task.kind)
        is_per_process = task.external or (estimate is not None and estimate.is_per_process)
        is_sampled = (estimate is not None and estimate.is_unmeasurable) or (is_per_process and not device.meters(task))
        pattern, overhead_bytes = None, 0
        if task.declared_bytes is not None:
            size = task.declared_bytes
        elif estimate is None:
            size = 0
        elif (
            is_sampled
            or estimate.is_sampled
            or task.external
            or not estimate.upper_bytes
            or self._is_long(task, estimate)
        ):
            size = estimate.upper_bytes
        elif estimate.pattern and retry is None and safety_margin < 1 and _pattern_pays(estimate, device):
            pattern = estimate.pattern
            size = pattern[0][1]
        else:
            likely, upper = estimate.likely_bytes, estimate.upper_bytes
            size = min(upper, int(1.02 * likely + SLACK_BYTES + safety_margin * (upper - likely)))
        if task.external and not is_sampled and task.declared_bytes is None:
            overhead_bytes = max(device.context_bytes, estimate.unmetered_bytes if estimate else 0)
            size += overhead_bytes
        if retry is not None:
            size = max(size, retry.floor_bytes, retry.retry_bytes)
            if retry.exclusive and retry.out_of_memory_count:
                size = max(size, device.capacity_bytes)
        return size, is_sampled, pattern, overhead_bytes

    def _is_long(self, task: Task, estimate: Estimate) -> bool:
        return not task.restartable and (estimate.duration_s or 0.0) >= self._policy.grace_s

    def _probes_alone(self, task: Task, device: Device, now_s: float) -> bool:
        """Only a device with nothing else on it survives memory that no meter holds up."""
        return not device.meters(task) and (
            task.external
            or device.is_empty(now_s)
            or now_s - task.ready_s < _PROBE_DRAIN_TIME * self._policy.patience_s
        )


def _starts_empty(task: Task, estimate: Estimate | None) -> bool:
    has_used_device = task.retry or (estimate and (estimate.upper_bytes or estimate.unmetered_bytes))
    return task.may_need_no_device and not has_used_device


def _expected_ram_bytes(task: Task, worker: Worker, estimate: Estimate | None) -> int:
    """A task that takes no device is measured in RAM. An unknown kind claims some, so that it waits on a full node."""
    if estimate:
        return estimate.upper_bytes if task.devices == 0 else estimate.host_bytes
    siblings = (lease.held_ram_bytes for lease in worker.node.leases.values() if lease.task.kind == task.kind)
    return int(PROBE_MARGIN * max(siblings, default=0)) or SLACK_BYTES


def _pattern_pays(estimate: Estimate, device: Device) -> bool:
    """Each step up costs a trip to the scheduler, so memory must be short and the pattern must save much of it."""
    assert estimate.pattern
    if 2 * (device.committed_bytes + estimate.likely_bytes) < device.capacity_bytes:
        return False
    if not (duration_s := estimate.duration_s):
        return True
    byte_seconds, until_s = 0.0, duration_s
    for from_s, level_bytes in reversed(estimate.pattern):
        byte_seconds, until_s = byte_seconds + level_bytes * max(0.0, until_s - from_s), min(until_s, from_s)
    return byte_seconds <= _PATTERN_WORTH * duration_s * max(level for _, level in estimate.pattern)


def takes_unmetered_ram(lease: Lease) -> bool:
    """Whether a smaller lease would not hold its task to less, by its kind's history or by what its probe shows."""
    device = lease.worker.device
    if lease.estimate and lease.estimate.is_sampled:
        return True
    probe = device.probe_of(lease.task.kind) if device.backend == "host" and lease.is_of_unknown_kind else None
    return probe is not None and probe.scope is MemoryScope.UNKNOWN and not lease.task.external


def probe_bytes(device: Device) -> int:
    """Enough that small arrays never have to be asked for: a metered probe's first lease, and an overflow's margin."""
    return device.capacity_bytes // 64
