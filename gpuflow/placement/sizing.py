"""How large a lease should be: at first, when it grows, and along a pattern."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

from gpuflow.placement.ledger import Device, Lease
from gpuflow.placement.work import Estimate, Task

#: Covers the small arrays around a task's large ones, each of which would otherwise cost a round trip.
_SLACK_BYTES = 64 * 1024

#: Where a kind's first lease starts between its likely peak (0) and its upper bound (1), and what a restart adds.
FIRST_CAUTION = 0.1
CAUTION_PER_RESTART = 0.3
#: The share of its peak that a task may hold on average, for its pattern to be followed.
_PATTERN_WORTH = 2 / 3


@dataclass(slots=True)
class Request:
    """What a task asks of one device."""

    estimate: Estimate | None
    size_bytes: int
    is_sampled: bool
    uses_device: bool
    solitary: bool
    pattern: tuple[tuple[float, int], ...] | None = None
    needs_slot: bool = False
    #: The part of its size that is for a program's CUDA contexts and code.
    overhead_bytes: int = 0

    @property
    def duration_s(self) -> float | None:
        return self.estimate.duration_s if self.estimate else None


def request(task: Task, device: Device, estimate: Estimate | None, caution: float) -> Request:
    """Too low a lease costs a metered task a wait, and rarely a restart; too high a one costs its neighbours' time.

    So it starts near the likely peak, and nearer the upper bound for a kind that has had restarts. A task that cannot
    wait or restart gets the upper bound, and so does a program, which may escape its meter in a container.
    """
    if task.devices == 0:
        return Request(estimate, 0, is_sampled=task.external, uses_device=False, solitary=False)
    setback = task.setback
    solitary = task.exclusive or bool(task.devices) or (setback is not None and setback.alone)
    is_per_process = task.external or (estimate is not None and estimate.is_per_process)
    is_unmeasurable = estimate is not None and estimate.is_unmeasurable
    is_sampled = is_unmeasurable or (is_per_process and not is_metered(task, device))
    solitary = solitary or is_unmeasurable or (task.external and device.is_exclusive_process)
    pattern, overhead_bytes = None, 0
    if task.declared_bytes is not None:
        size = task.declared_bytes
    elif estimate is None:
        size = 0
    elif is_sampled or task.external or not task.restartable or not estimate.upper_bytes:
        size = estimate.upper_bytes
    elif estimate.pattern and setback is None and caution < 1 and _pattern_pays(estimate, device):
        pattern = estimate.pattern
        size = pattern[0][1]
    else:
        likely, upper = estimate.likely_bytes, estimate.upper_bytes
        size = min(upper, int(1.02 * likely + _SLACK_BYTES + caution * (upper - likely)))
    if task.external and not is_sampled and task.declared_bytes is None:
        overhead_bytes = max(device.context_bytes, estimate.unmetered_bytes if estimate else 0)
        size += overhead_bytes
    if setback is not None:
        size = max(size, setback.floor_bytes, setback.retry_bytes)
        if setback.alone and setback.out_of_memory_count:
            size = max(size, device.capacity_bytes)
    uses_device = bool(size or task.inputs or is_per_process or solitary or estimate is None)
    # A kind needs the slot until it is known not to.
    needs_slot = device.backend == "cuda" and not task.external and (is_per_process or estimate is None)
    return Request(estimate, size, is_sampled, uses_device, solitary, pattern, needs_slot, overhead_bytes)


def is_metered(task: Task, device: Device) -> bool:
    """Whether all that the task might allocate there can be held up."""
    return device.meters_programs if task.external else device.meters_tasks or device.backend == "host"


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


def probe_bytes(device: Device) -> int:
    """A metered probe's first lease: enough that small tasks never have to ask."""
    return device.capacity_bytes // 64


def grown_bytes(lease: Lease, wanted_bytes: int) -> int:
    """What to give where there is room. The margin widens with each growth, so that many small ones take few trips."""
    if lease.pattern and (levels := [level for _, level in lease.pattern if level >= wanted_bytes]):
        return min(levels)
    if wanted_bytes <= lease.most_bytes:
        return lease.most_bytes  # it was trimmed between two of its peaks
    return int(wanted_bytes * (1 + min(0.5, 0.02 * 2 ** min(lease.growths, 5)))) + _SLACK_BYTES


def is_surprise(lease: Lease, size_bytes: int) -> bool:
    """Whether this is so far beyond the prediction that the task's final need is anyone's guess."""
    expected = max(lease.first_bytes, lease.estimate.upper_bytes if lease.estimate else 0)
    return size_bytes > 1.25 * expected + lease.worker.device.capacity_bytes / 100


def pattern_step(lease: Lease, now_s: float) -> int:
    assert lease.pattern
    return max(0, bisect_right(lease.pattern, lease.work_s(now_s), key=itemgetter(0)) - 1)


def peak_to_come_bytes(lease: Lease, now_s: float) -> int:
    peak = max(level for _, level in lease.pattern[pattern_step(lease, now_s) :]) if lease.pattern else 0
    return max(peak, lease.wanted_bytes or 0)


def repeats_past_peak(lease: Lease, wanted_bytes: int, now_s: float) -> bool:
    return peak_to_come_bytes(lease, now_s) < wanted_bytes <= 1.1 * (lease.seen_bytes or 0)


def can_all_peak(room_bytes: int, holdings: Iterable[tuple[int, int]]) -> bool:
    """The banker's test on (held, peak to come): whether the tasks can reach their peaks one after another."""
    for rise, held in sorted((peak - held, held) for held, peak in holdings):
        if rise > max(room_bytes, 0):
            return False
        room_bytes += held
    return True
