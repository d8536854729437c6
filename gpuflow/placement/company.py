"""Whether a task may join those already on a device, memory aside."""

from gpuflow.placement.ledger import Activity, Device, Lease, Worker
from gpuflow.placement.outlook import is_stuck
from gpuflow.placement.sizing import Request, is_metered
from gpuflow.placement.work import Policy, Task
from gpuflow.records import MemoryScope

#: In multiples of the patience: how long a task is waited for that may be slow to show how it allocates, and how long a
#: Python probe that must run alone waits for a device to empty before it settles for company.
_START_UP_TIME = 30
_PROBE_DRAIN_TIME = 5
#: What an unfinished probe has used so far is scaled by this where growing is dear, for itself and for its siblings.
PROBE_MARGIN = 1.5


def gives_way(lease: Lease, policy: Policy, now_s: float) -> bool:
    """Whether a lease that would keep others out must let them in, since it may be waiting for one of them."""
    task, device = lease.task, lease.worker.device
    if lease.seceded or lease.activity >= Activity.WAITING:
        return True
    if _owns_device(task) or lease.started_s is None or (task.external and device.is_exclusive_process):
        return False
    return is_stuck(lease, now_s) or (lease.is_probe and _has_had_time(lease, policy, now_s))


def _has_had_time(lease: Lease, policy: Policy, now_s: float) -> bool:
    """To show what it is. That takes longer where the memory that it may yet take cannot be held up."""
    is_open = lease.scope is MemoryScope.UNKNOWN or (
        lease.scope is MemoryScope.PROCESS and not is_metered(lease.task, lease.worker.device)
    )
    factor = _START_UP_TIME if is_open else 1
    return lease.started_s is not None and now_s - lease.started_s > factor * policy.patience_s


def slot_objection(request: Request, worker: Worker, policy: Policy, now_s: float) -> str | None:
    """Two tasks of a library with one cache and one seed for its process would disturb each other there."""
    for lease in worker.leases.values() if request.needs_slot else ():
        if not lease.has_slot or lease.seceded or lease.activity >= Activity.WAITING:
            continue
        if lease.scope is MemoryScope.PROCESS:
            # It is quiet whenever it waits for its kernels.
            if not is_stuck(lease, now_s) or now_s - lease.activity_since_s < _START_UP_TIME * policy.patience_s:
                return "opaque"
        elif not (is_stuck(lease, now_s) or _has_had_time(lease, policy, now_s)):
            return "opaque" if lease.work_s(now_s) > policy.patience_s else "probe"
    return None


def probe_of(kind: str, device: Device) -> Lease | None:
    return next((lease for lease in device.leases.values() if lease.is_probe and lease.task.kind == kind), None)


def probes_alone(task: Task, device: Device, policy: Policy, now_s: float) -> bool:
    """Only a device with nothing else on it survives memory that no meter holds up."""
    return not is_metered(task, device) and (
        task.external or is_empty(device, now_s) or now_s - task.ready_s < _PROBE_DRAIN_TIME * policy.patience_s
    )


def is_empty(device: Device, now_s: float) -> bool:
    """Tasks that are stuck do not count: they may be waiting for the very task that wants the device."""
    return not any(
        lease.uses_device
        and lease.activity < Activity.WAITING
        and (_owns_device(lease.task) or not is_stuck(lease, now_s))
        for lease in device.leases.values()
    )


def _owns_device(task: Task) -> bool:
    return task.exclusive or bool(task.devices)


def objection(task: Task, request: Request, worker: Worker, policy: Policy, now_s: float) -> str | None:
    """The `wait_reason` for which the task cannot start there now, if any."""
    if task.resources and not _has_resources(task, worker):
        return "resources"
    estimate, device = request.estimate, worker.device
    if estimate and estimate.host_bytes and not _has_host_room(estimate.host_bytes, worker, now_s):
        return "host_memory"
    if not request.uses_device:
        return None
    if device.solitary_count:
        for lease in device.leases.values():
            if lease.solitary and not gives_way(lease, policy, now_s):
                return "probe" if lease.is_probe else "exclusive"
    if request.solitary and not is_empty(device, now_s):
        return "exclusive" if estimate or _owns_device(task) else "probe"
    if _is_immovable(task) and any(_is_immovable(ls.task) and not is_stuck(ls, now_s) for ls in device.leases.values()):
        return "exclusive"
    return None


def _is_immovable(task: Task) -> bool:
    """Two such tasks could block each other with no restart to part them."""
    return not task.restartable and not task.external and task.declared_bytes is None


def _has_resources(task: Task, worker: Worker) -> bool:
    assert task.resources
    taken = [lease.task.resources for lease in worker.leases.values() if lease.task.resources]
    return all(
        amount + sum(each.get(name, 0) for each in taken) <= worker.resources.get(name, 0) + 1e-9
        for name, amount in task.resources.items()
    )


def _has_host_room(host_bytes: int, worker: Worker, now_s: float) -> bool:
    """A task alone always may run, as it would on stock Dask."""
    others = [ls.estimate.host_bytes for ls in worker.leases.values() if ls.estimate and not is_stuck(ls, now_s)]
    return worker.host_room_bytes is None or not any(others) or host_bytes + sum(others) <= worker.host_room_bytes
