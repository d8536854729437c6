"""Where a task could ever run, whatever else is running now."""

from collections.abc import Iterable, Iterator

from gpuflow.errors import ClusterError, GpuflowError
from gpuflow.placement.ledger import Device, Ledger, Worker
from gpuflow.placement.relief import too_large
from gpuflow.placement.work import Task


def open_workers(ledger: Ledger, task: Task) -> list[Worker]:
    if task.allowed is None:
        return list(ledger.workers.values())
    return [ledger.workers[name] for name in sorted(task.allowed) if name in ledger.workers]


def could_hold(task: Task, worker: Worker) -> bool:
    outgrew_bytes = task.setback.outgrew_bytes if task.setback else 0
    return worker.device.soft or (task.floor_bytes <= worker.reach_bytes and outgrew_bytes < worker.reach_bytes)


def ways_out(
    ledger: Ledger, task: Task, here: Worker, total_bytes: int, allowed: frozenset[str] | None
) -> Iterator[Worker]:
    """The workers open to the task on other devices that are large enough and not yet found to be dead ends."""
    dead_ends = task.setback.dead_ends if task.setback else ()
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
    need_bytes = max(task.floor_bytes, task.setback.outgrew_bytes + 1 if task.setback else 0)
    usable = (w for each in allocations(workers, count) if len(each) >= count for own in each.values() for w in own)
    too_small = (worker for worker in usable if not could_hold(task, worker))
    return too_large(task, need_bytes, max(too_small, key=lambda worker: worker.reach_bytes))


def _why(workers: list[Worker]) -> str:
    """Why a node has fewer devices to give to one program than it has."""
    causes = []
    if any(worker.device.is_mig_instance for worker in workers):
        causes.append("MIG instances are not whole GPUs")
    if len({(w.device.host, w.allocation) for w in workers}) > len({w.device.host for w in workers}):
        causes.append("the devices of separate jobs or containers cannot be combined")
    return f" ({'; '.join(causes)})" if causes else ""
