"""Why tasks wait now, under the reasons that their records will get."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from distributed import Scheduler

from gpuflow.placement import Placement


def placed_wait_reasons(placement: Placement) -> Counter[str]:
    """While no thread is free the queues are not looked at, and keep reasons that no longer hold."""
    workers = placement.ledger.workers.values()
    if any(worker.accepting and worker.active_count < worker.threads for worker in workers):
        return placement.pending.count_by_wait_reason()
    return +Counter({"threads" if workers else "no_worker": len(placement.pending)})


class DaskQueue:
    """In `record` mode: the ready tasks that Dask holds back, on the scheduler or on a worker."""

    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._scheduler = scheduler
        #: Each task's reason, and since when it has been ready.
        self._waits: dict[Hashable, tuple[str, float]] = {}
        self._counts: Counter[str] = Counter()
        for key, ts in scheduler.tasks.items():
            if ts.state in ("queued", "no-worker"):
                self.note_transition(key, ts.state, now)

    def wait_reasons(self) -> Counter[str]:
        return +self._counts

    def note_transition(self, key: Any, state: str, now: float) -> None:
        earlier_reason, since = self.remove(key) or (None, now)
        if state == "queued":
            reason = "threads" if self._scheduler.workers else "no_worker"
        elif state == "no-worker":
            reason = "no_worker"
        elif state == "processing":
            reason = _reason_on_worker(self._scheduler.tasks[key]) or earlier_reason or ""
        else:
            return
        if reason:
            self._waits[key] = reason, since
            self._counts[reason] += 1

    def remove(self, key: Hashable) -> tuple[str, float] | None:
        if wait := self._waits.pop(key, None):
            self._counts[wait[0]] -= 1
        return wait


def _reason_on_worker(ts: Any) -> str | None:
    """Dask sends a worker more tasks than it can start. The worker's figures already count this one."""
    if (ws := ts.processing_on) is None:
        return None
    if any(ws.used_resources.get(name, 0) > ws.resources.get(name, 0) for name in ts.resource_restrictions or ()):
        return "resources"
    return "threads" if len(ws.processing) - len(ws.long_running) > ws.nthreads else None
