"""Which of the leases in someone's way will end by themselves, and when."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuflow.placement.ledger import Activity, Lease, Worker
from gpuflow.placement.work import Task

#: A task may pass a larger one if this share of its run time is over when the larger one's turn comes.
_OVERTAKING_SHARE = 0.8


def is_stuck(lease: Lease, now_s: float) -> bool:
    """Whether it may be waiting for a task that has not run yet. A task that sleeps as long as usual is not."""
    if lease.activity is Activity.IDLE:
        return lease.duration_s is None or lease.work_s(now_s) > 2 * lease.duration_s
    return lease.activity is not Activity.BUSY


def holds_memory(lease: Lease) -> bool:
    # A task that has seceded may have gathered stored results, and lets go of them only by ending.
    may_pin_results = lease.seceded and (lease.wanted_bytes is not None or lease.ending)
    return bool(lease.size_bytes or lease.task.inputs or may_pin_results)


def is_progressing(lease: Lease, now_s: float) -> bool:
    if lease.started_s is None:
        return lease.ending or _will_get_thread(lease.worker, now_s)
    return lease.wanted_bytes is None and not is_stuck(lease, now_s)


def has_idle_thread(worker: Worker) -> bool:
    return sum(ls.started_s is not None and not ls.seceded for ls in worker.leases.values()) < worker.threads


def _will_get_thread(worker: Worker, now_s: float) -> bool:
    held_up = sum(
        not lease.seceded and (lease.wanted_bytes is not None or is_stuck(lease, now_s))
        for lease in worker.leases.values()
    )
    return held_up < worker.threads


def leases_of(workers: Iterable[Worker]) -> list[Lease]:
    return [lease for worker in workers for lease in worker.leases.values()]


def remaining_s(lease: Lease, now_s: float) -> float | None:
    """A task that is late is expected to be as late again."""
    return None if lease.duration_s is None else abs(lease.duration_s - lease.work_s(now_s))


@dataclass(slots=True)
class Claim:
    """A blocked task's hold on a device: others may go first only if they will not delay it."""

    worker: Worker
    #: When its turn was first expected. It never moves later, so overtaking comes to an end.
    turn_s: float | None = None
    #: What will be left beside it then. None where waiting will not make room, so that holding others back is useless.
    spare_bytes: int | None = 0
    #: It wants the device empty, so it holds back even the tasks that need no room.
    for_all: bool = False
    #: Its task works on results that are already there, so tasks that would only add to those must not slip past.
    has_inputs: bool = False
    #: Its task is running, and waits for its lease to grow.
    is_growth: bool = False

    def review(self, need_bytes: int, now_s: float, *, alone: bool = False) -> None:
        worker, self.for_all = self.worker, alone
        rivals = worker.rivals(need_bytes)
        ending, lasting_bytes = [], 0
        for lease in leases_of(rivals):
            if lease.seceded or is_stuck(lease, now_s):
                lasting_bytes += lease.size_bytes
            elif lease.uses_device and lease.wanted_bytes is None:
                left_s = remaining_s(lease, now_s)
                ending.append((float("inf") if left_s is None else left_s, lease.size_bytes))
        if lasting_bytes and need_bytes > worker.reach_bytes - lasting_bytes:
            self.spare_bytes = None
            return
        room, wait_s = worker.room_bytes, 0.0
        for left_s, size_bytes in sorted(ending):
            if room >= need_bytes and not alone:
                break
            room, wait_s = room + size_bytes, left_s
        self.spare_bytes = 0 if alone else max(0, room - need_bytes)
        if self.turn_s is None and wait_s < float("inf"):
            self.turn_s = now_s + wait_s

    def lets_pass(self, task: Task, need_bytes: int, duration_s: float | None, now_s: float) -> bool:
        if self.spare_bytes is None or self._ends_in_time(task, duration_s, now_s):
            return True
        return self.spare_bytes > 0 and need_bytes <= self.spare_bytes

    def note_passing(self, task: Task, need_bytes: int, duration_s: float | None, now_s: float) -> None:
        if self.spare_bytes and not self._ends_in_time(task, duration_s, now_s):
            self.spare_bytes = max(0, self.spare_bytes - need_bytes)

    def _ends_in_time(self, task: Task, duration_s: float | None, now_s: float) -> bool:
        if self.has_inputs and not task.inputs:
            return False
        return (
            duration_s is not None and self.turn_s is not None and now_s + _OVERTAKING_SHARE * duration_s < self.turn_s
        )
