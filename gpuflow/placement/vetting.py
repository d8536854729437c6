"""What a task would ask of a worker, and what stands against starting it there now."""

from itertools import islice

from gpuflow.placement import company, reading_ahead, sizing
from gpuflow.placement.backlog import Backlog
from gpuflow.placement.eligibility import could_hold
from gpuflow.placement.ledger import Device, Ledger, Worker
from gpuflow.placement.outlook import Claim
from gpuflow.placement.setbacks import Setbacks
from gpuflow.placement.sharing import Sharing, is_sizeable
from gpuflow.placement.sizing import Request
from gpuflow.placement.vacancies import QUEUE_AHEAD_S, longest_queueable_s
from gpuflow.placement.work import Advisor, Policy, Task
from gpuflow.records import MemoryScope

#: A task gives a place up to one of so many others, if that one suits the neighbours this much better. Sharing stops
#: picking on a queue that has not moved for so many run times.
_MAX_RIVALS = 32
_CLEARLY_BETTER = 1.03
_NEGLECT = 20


class Vetting:
    """It changes nothing. An objection is the `wait_reason` that the task's record gets."""

    def __init__(
        self, ledger: Ledger, policy: Policy, advisor: Advisor, setbacks: Setbacks, sharing: Sharing, backlog: Backlog
    ) -> None:
        self._ledger, self._policy, self._advisor = ledger, policy, advisor
        self._setbacks, self._sharing, self._backlog = setbacks, sharing, backlog
        #: By kind, the workers that an objective has chosen for it.
        self.plans: dict[str, frozenset[str]] = {}
        # The current round's:
        self._now_s = 0.0
        self._claims: dict[Device, Claim] = {}
        self._rivals: dict[Worker, list[tuple[float, Task]]] = {}
        #: The workers that hold inputs of the tasks that were passed over.
        self._backed_up: set[str] = set()

    def begin_round(self, now_s: float, claims: dict[Device, Claim]) -> None:
        """Admission adds to the claims as the round goes on."""
        self._now_s, self._claims = now_s, claims
        self._sharing.begin_round(now_s)
        self._rivals.clear()
        self._backed_up.clear()

    def note_start(self) -> None:
        self._rivals.clear()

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

    def request(self, task: Task, worker: Worker) -> Request:
        device = worker.device
        request = sizing.request(task, device, self._advisor.estimate(task, device), self._setbacks.caution(task.kind))
        if request.estimate is not None or not request.uses_device:
            return request
        probe = company.probe_of(task.kind, device)
        if probe and probe.scope is MemoryScope.THREAD and company.gives_way(probe, self._policy, self._now_s):
            request.needs_slot = False
        if task.declared_bytes is None:
            if probe:
                margin = 1 if probe.scope is MemoryScope.THREAD else company.PROBE_MARGIN
                seen_bytes = int(margin * (probe.seen_bytes or 0))
                request.size_bytes = max(request.size_bytes, seen_bytes + request.overhead_bytes)
            elif company.probes_alone(task, device, self._policy, self._now_s):
                request.solitary = True
        return request

    def objection(self, task: Task, request: Request, worker: Worker) -> str | None:
        device, now_s, estimate = worker.device, self._now_s, request.estimate
        need_bytes = request.size_bytes + (worker.incoming_bytes_for(task) if task.inputs else 0)
        if worker.active_count >= worker.threads and not self._may_queue(task, request, worker, need_bytes):
            return "threads"
        if estimate is None and task.declared_bytes is None and request.uses_device:
            probe = company.probe_of(task.kind, device)
            if probe and not company.gives_way(probe, self._policy, now_s):
                return "probe"
        if objection := company.objection(task, request, worker, self._policy, now_s):
            return objection
        claim = self._claims.get(device)
        held_back = claim and not claim.lets_pass(task, need_bytes, request.duration_s, now_s)
        # A probe that asks for nothing may turn out to use no device, and if it does use one it has to ask.
        if held_back and (need_bytes or request.solitary or (request.uses_device and claim and claim.for_all)):
            return "growth" if claim and claim.is_growth else "larger_task"
        if need_bytes:
            if any(each.spilling for each in device.workers):
                return "spill"
            if need_bytes > worker.room_bytes or not self._keeps_peaks_reachable(request, worker, need_bytes):
                return "memory"
            feed_bytes = reading_ahead.feed_bytes(task, estimate, device)
            if feed_bytes and reading_ahead.is_too_far_ahead(feed_bytes, worker, self._backed_up, now_s):
                return "read_ahead"
        if task.setback and not could_hold(task, worker):
            return "memory"
        if self._sharing.has_advice and is_sizeable(duration_s := request.duration_s):
            competes = self._sharing.competes(task, device, uses_memory=request.uses_device)
            if competes and self._hinders(task, device, duration_s or 0.0):
                return "interference"
        # Last, since another worker process is started for a task that lacks nothing else.
        return company.slot_objection(request, worker, self._policy, now_s)

    def _may_queue(self, task: Task, request: Request, worker: Worker, need_bytes: int) -> bool:
        """A queued task's lease lies idle, so only short tasks queue, and only where memory is plentiful."""
        estimate = request.estimate
        return (
            estimate is not None
            and estimate.duration_s is not None
            and estimate.duration_s < longest_queueable_s(worker)
            and not (request.solitary or request.is_sampled or request.needs_slot or task.external)
            and self._now_s - worker.turnover_s < 2 * QUEUE_AHEAD_S
            and (not need_bytes or 2 * (worker.room_bytes - need_bytes) > worker.device.capacity_bytes)
        )

    def _keeps_peaks_reachable(self, request: Request, worker: Worker, need_bytes: int) -> bool:
        """Tasks with patterns take turns at their peaks. That is safe while some order lets every one get there."""
        if not request.pattern and not worker.device.patterned_count:
            return True
        holdings = [(ls.size_bytes, sizing.peak_to_come_bytes(ls, self._now_s)) for ls in worker.device.leases.values()]
        peak_bytes = max(level for _, level in request.pattern) if request.pattern else 0
        return sizing.can_all_peak(worker.room_bytes - need_bytes, [*holdings, (request.size_bytes, peak_bytes)])

    def _hinders(self, task: Task, device: Device, duration_s: float) -> bool:
        if self._sharing.is_crowded(task, device):
            return True
        return self._sharing.clashes(task, device) and not self._is_neglected(task, duration_s)

    def is_outshone(self, task: Task, request: Request, worker: Worker) -> bool:
        """Whether a device's last place should go to a task of the same urgency that suits its neighbours better."""
        device, sharing = worker.device, self._sharing
        if not (request.uses_device and is_sizeable(request.duration_s) and sharing.is_last_place(device)):
            return False
        fit = sharing.fit(task, device)
        if fit is None or self._is_neglected(task, request.duration_s or 0.0):
            return False
        if worker not in self._rivals:
            rivals = islice(self._backlog.upcoming(), _MAX_RIVALS)
            self._rivals[worker] = [(self._fit_if_free_to_start(rival, worker), rival) for rival in rivals]
        return any(
            rival_fit > _CLEARLY_BETTER * fit and rival.priority[:1] == task.priority[:1]
            for rival_fit, rival in self._rivals[worker]
        )

    def _fit_if_free_to_start(self, task: Task, worker: Worker) -> float:
        allowed, request = self.allowed(task), self.request(task, worker)
        is_open = (allowed is None or worker.id in allowed) and task.devices is None and request.uses_device
        if not (is_open and is_sizeable(request.duration_s)) or self.objection(task, request, worker):
            return 0.0
        return self._sharing.fit(task, worker.device) or 0.0

    def _is_neglected(self, task: Task, duration_s: float) -> bool:
        waited_s = self._now_s - self._backlog.queue_of(task).served_s
        return waited_s > _NEGLECT * max(duration_s, self._policy.patience_s)
