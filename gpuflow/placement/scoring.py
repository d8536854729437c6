"""Which of the workers that could take a task suits it best, and whether waiting would be better still."""

from itertools import islice

from gpuflow.placement.filters import Filters
from gpuflow.placement.leases import LeaseSizer
from gpuflow.placement.ledger import Ledger
from gpuflow.placement.queues import PendingQueue
from gpuflow.placement.sharing import Sharing, is_sizeable
from gpuflow.placement.state import Lease, Task, TaskPredictor, Worker

#: What a task of unknown duration counts as when workers are compared.
_TYPICAL_DURATION_S = 0.5
#: A task gives a place up to one of so many others, which bounds the cost of a round. The other must suit the
#: co-tenants this much better, which is more than noise.
_MAX_ALTERNATIVES = 32
_CLEARLY_BETTER = 1.03


class Scoring:
    def __init__(
        self,
        ledger: Ledger,
        predictor: TaskPredictor,
        sharing: Sharing,
        pending: PendingQueue,
        sizer: LeaseSizer,
        filters: Filters,
    ) -> None:
        self._ledger, self._predictor, self._sharing = ledger, predictor, sharing
        self._pending, self._sizer, self._filters = pending, sizer, filters
        #: By worker, the work that has been told to wait for it in this round.
        self._deferred_s: dict[str, float] = {}
        #: By worker, how well each of the next tasks would suit it. Any grant outdates that.
        self._alternatives: dict[Worker, list[tuple[float, Task]]] = {}

    def begin_round(self) -> None:
        self._deferred_s.clear()
        self._alternatives.clear()

    def note_grant(self) -> None:
        self._alternatives.clear()

    def cost_s(self, lease: Lease) -> float:
        """Roughly, how long until the task would be done there."""
        task, worker, device, known_s = lease.task, lease.worker, lease.worker.device, lease.duration_s
        load = worker.active_count / worker.threads
        if self._sharing.has_advice and is_sizeable(known_s):
            load += self._sharing.friction(task, device)
        if len(device.workers) > 1:
            load += len(device.leases) / sum(each.threads for each in device.workers)
        cost_s = (_TYPICAL_DURATION_S if known_s is None else known_s + 1e-4) * (1 + load)
        return cost_s + self._fetch_s(task, worker) if task.nearby_bytes else cost_s

    def is_outscored(self, lease: Lease, now_s: float) -> bool:
        """Whether a device's last place should go to a task of the same urgency that suits its co-tenants better."""
        task, worker, sharing = lease.task, lease.worker, self._sharing
        if not (lease.uses_device and is_sizeable(lease.duration_s) and sharing.is_last_place(worker.device)):
            return False
        fit = sharing.fit(task, worker.device)
        if fit is None or self._filters.is_neglected(lease):
            return False
        if worker not in self._alternatives:
            others = islice(self._pending.upcoming(), _MAX_ALTERNATIVES)
            self._alternatives[worker] = [(self._fit_if_free_to_start(other, worker, now_s), other) for other in others]
        return any(
            other_fit > _CLEARLY_BETTER * fit and other.priority[:1] == task.priority[:1]
            for other_fit, other in self._alternatives[worker]
        )

    def should_await_inputs_holder(self, task: Task, elsewhere: Worker, now_s: float) -> bool:
        """Whether a thread beside the inputs will come free sooner than they could be moved."""
        fetch_s = self._fetch_s(task, elsewhere)
        if not fetch_s or now_s - task.ready_s > fetch_s:
            return False
        holder = self._ledger.workers.get(max(task.nearby_bytes, key=task.nearby_bytes.__getitem__))
        if not holder or not holder.accepting or (task.allowed is not None and holder.id not in task.allowed):
            return False
        waits_s = [left_s for ls in holder.leases.values() if (left_s := ls.remaining_s(now_s)) is not None]
        if not waits_s:
            return False
        ahead_s = self._deferred_s.get(holder.id, 0.0)
        if min(waits_s) + ahead_s >= fetch_s:
            return False
        self._deferred_s[holder.id] = ahead_s + holder.active_s / max(holder.active_count, 1) / holder.threads
        return True

    def _fetch_s(self, task: Task, worker: Worker) -> float:
        """Beyond what the best-placed worker would take."""
        extra_bytes = max(task.nearby_bytes.values()) - task.nearby_bytes.get(worker.id, 0)
        return self._predictor.transfer_s(extra_bytes) if extra_bytes else 0.0

    def _fit_if_free_to_start(self, task: Task, worker: Worker, now_s: float) -> float:
        allowed, lease = self._filters.allowed(task), self._sizer.propose(task, worker, now_s)
        is_open = (allowed is None or worker.id in allowed) and task.devices is None and lease.uses_device
        if not (is_open and is_sizeable(lease.duration_s)) or self._filters.wait_reason(lease):
            return 0.0
        return self._sharing.fit(task, worker.device) or 0.0
