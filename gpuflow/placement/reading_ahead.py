"""Keeping the tasks that feed a graph from filling a device before the tasks that they feed can start.

A read is quick, and its result stays until it is used. Left to run whenever they fit, reads would have to be spilled.
"""

from collections.abc import Collection

from gpuflow.placement.ledger import Device, Lease, Worker
from gpuflow.placement.outlook import is_progressing
from gpuflow.placement.work import Estimate, Task

#: Smaller results than this share of a device cannot fill it in the few round trips before they are used.
_NOTABLE_SHARE = 1 / 256
#: The room that each byte being read must leave for the task that will work on it.
_ROOM_PER_BYTE = 2
#: Reading further ahead than this share of a device gains nothing while what was read waits to be worked on.
_AHEAD_SHARE = 1 / 3
#: A task that has run this many times as long as expected, and a second more, may be polling for a read.
_OVERDUE, _GRACE_S = 4, 1.0


def feed_bytes(task: Task, estimate: Estimate | None, device: Device) -> int:
    """What a task without inputs will leave on the device for others to work on, if that is notable."""
    if task.inputs or not task.has_dependents or estimate is None or not estimate.output_bytes:
        return 0
    size_bytes = min(estimate.output_bytes, estimate.likely_bytes)
    return size_bytes if size_bytes >= _NOTABLE_SHARE * device.capacity_bytes else 0


def is_too_far_ahead(size_bytes: int, worker: Worker, backed_up: Collection[str], now_s: float) -> bool:
    """`backed_up` are the workers that hold the inputs of an earlier task that cannot start yet.

    Only tasks that will end by themselves hold a read back, so an idle or stuck device always takes one.
    """
    device = worker.device
    moving = [lease for lease in device.leases.values() if _will_end(lease, now_s)]
    if moving and worker.id in backed_up and device.committed_bytes > _AHEAD_SHARE * device.capacity_bytes:
        return True
    coming_bytes = sum(feed_bytes(lease.task, lease.estimate, device) for lease in moving)
    return coming_bytes > 0 and worker.room_bytes - size_bytes < _ROOM_PER_BYTE * (coming_bytes + size_bytes)


def _will_end(lease: Lease, now_s: float) -> bool:
    is_overdue = lease.work_s(now_s) > _OVERDUE * (lease.duration_s or 0.0) + _GRACE_S
    return lease.uses_device and not is_overdue and is_progressing(lease, now_s)
