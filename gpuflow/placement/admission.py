"""Which ready task starts where."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from gpuflow.errors import GpuflowError
from gpuflow.placement import company, sizing
from gpuflow.placement.backlog import Backlog, Queue
from gpuflow.placement.choice import Choice
from gpuflow.placement.decisions import Decision, Fail, Grant
from gpuflow.placement.eligibility import allocations, could_hold, open_workers, refusal, ways_out
from gpuflow.placement.ledger import Device, Lease, Ledger, Worker
from gpuflow.placement.outlook import Claim
from gpuflow.placement.relief import Prospect, Relief, too_large
from gpuflow.placement.setbacks import Setbacks
from gpuflow.placement.sharing import Sharing
from gpuflow.placement.sizing import Request
from gpuflow.placement.vacancies import Vacancies
from gpuflow.placement.vetting import Vetting
from gpuflow.placement.work import Advisor, Policy, Task
from gpuflow.records import MemoryScope

#: A round looks past this many blocked tasks of a queue for one that fits, or twice as many in all, and lets this many
#: claim a device.
_LOOKAHEAD = 48
_MAX_CLAIMS = 4
_CLEARLY_SHORTER = 0.8
#: Reasons that concern one task. Any other stops its whole queue.
_OWN_REASONS = ("memory", "larger_task", "growth", "inputs", "resources")


class _Bar(NamedTuple):
    """What a blocked task asked for, as sized for one device."""

    device: Device
    need_bytes: int
    duration_s: float | None
    resources: Mapping[str, float] | None
    reason: str


class Admission:
    def __init__(
        self,
        ledger: Ledger,
        policy: Policy,
        advisor: Advisor,
        relief: Relief,
        setbacks: Setbacks,
        sharing: Sharing,
        decisions: list[Decision],
    ) -> None:
        self._ledger, self._policy, self._advisor, self._relief = ledger, policy, advisor, relief
        self._setbacks, self._sharing, self._decisions = setbacks, sharing, decisions
        self._choice = Choice(ledger, advisor, sharing)
        self.backlog = Backlog()
        self.vacancies = Vacancies(ledger)
        self.vetting = Vetting(ledger, policy, advisor, setbacks, sharing, self.backlog)
        self._claims_by_key: dict[Hashable, Claim] = {}
        #: When every thread was last found taken, or no worker was there.
        self._full_at_s, self._full_reason = float("-inf"), "threads"
        # The current round's:
        self._now_s = 0.0
        self._claims: dict[Device, Claim] = {}
        self._growing_count = 0
        self._may_refuse = True
        self._bars: dict[Queue, _Bar] = {}

    def withdraw(self, key: Hashable) -> None:
        self.backlog.remove(key)
        self._claims_by_key.pop(key, None)

    def decide(self, now_s: float, growth_claims: dict[Device, Claim], *, may_refuse: bool) -> None:
        self._now_s, self._claims, self._growing_count = now_s, growth_claims, len(growth_claims)
        self._may_refuse = may_refuse
        self._choice.begin_round()
        self._bars.clear()
        self.vetting.begin_round(now_s, growth_claims)
        first_decision, blocked_count = len(self._decisions), 0
        self.vacancies.refresh()
        for task, queue in self.backlog.walk():
            if not self.vacancies.workers:
                self._full_at_s, self._full_reason = now_s, "threads" if self._ledger.workers else "no_worker"
                break
            reason = self._consider(task, queue)
            if reason is None:
                queue.served_s = now_s
                self.vetting.note_start()
                self.vacancies.refresh()
                continue
            task.wait_reason = queue.reason = "threads" if reason == "inputs" else reason
            queue.reason_at_s = now_s
            self.vetting.note_wait(task, reason)
            queue.blocked_count += 1
            blocked_count += 1
            has_looked_enough = queue.blocked_count >= _LOOKAHEAD or blocked_count >= 2 * _LOOKAHEAD
            queue.passed_over = reason not in _OWN_REASONS or has_looked_enough
        for decision in self._decisions[first_decision:]:
            if isinstance(decision, Grant):
                self.withdraw(decision.lease.task.key)
            elif isinstance(decision, Fail):
                self.withdraw(decision.task.key)

    def _consider(self, task: Task, queue: Queue) -> str | None:
        """Start or fail the task, or return why it must wait."""
        if task.wait_reason is None and max(queue.reason_at_s, self._full_at_s) >= task.ready_s:
            task.wait_reason = queue.reason if queue.reason_at_s >= self._full_at_s else self._full_reason
        if task.devices and task.devices > 1:
            return self._consider_group(task, task.devices)
        if (bar := self._bars.get(queue)) and self._is_no_easier(task, bar):
            return bar.reason
        allowed = self.vetting.allowed(task)
        is_cornered = bool(task.setback and task.setback.dead_ends)
        candidates = list(self.vacancies.candidates(task, allowed, everywhere=is_cornered))
        claim = self._claims_by_key.get(task.key)
        if claim and claim.worker not in candidates and self.vacancies.workers.get(claim.worker.id) is claim.worker:
            candidates += [claim.worker] if allowed is None or claim.worker.id in allowed else []

        reason = "threads" if self._ledger.workers and allowed != frozenset() else "no_worker"
        options, claimable = [], []
        for worker in candidates:
            request = self.vetting.request(task, worker)
            if (objection := self.vetting.objection(task, request, worker)) is None:
                options.append((worker, request))
                continue
            reason = objection if reason not in _OWN_REASONS and objection != "threads" else reason
            # A claim outlasts the spills that it asks for, or the clock on a dead end would start anew with each.
            is_own_spill = objection == "spill" and claim is not None and claim.worker is worker
            if objection == "memory" or is_own_spill or (request.solitary and objection in ("exclusive", "probe")):
                claimable.append((worker, request))
        if options:
            return self._start_on_best(task, options, is_due=claim is not None)
        if len(self._claims) - self._growing_count >= _MAX_CLAIMS:
            # A device that only holds results would otherwise idle until a claim came free.
            claimable = [(worker, request) for worker, request in claimable if not worker.device.leases]
        claim_count = len(self._claims)
        if claimable and self._claim(task, claimable):
            return None
        if reason in _OWN_REASONS and claim_count == len(self._claims) and not (task.setback or request.pattern):
            need_bytes = request.size_bytes + task.input_bytes
            self._bars[queue] = _Bar(worker.device, need_bytes, request.duration_s, task.resources, reason)
        return reason

    def _start_on_best(self, task: Task, options: list[tuple[Worker, Request]], *, is_due: bool) -> str | None:
        if len(options) > 1:
            options.sort(key=lambda option: self._choice.cost_s(task, option[1], option[0]))
        for worker, request in options:
            if self._sharing.has_advice and not is_due and self.vetting.is_outshone(task, request, worker):
                continue
            if task.nearby_bytes and self._choice.should_await_inputs_holder(task, worker, self._now_s):
                return "inputs"
            self._grant(task, worker, request)
            return None
        return "interference"

    def _is_no_easier(self, task: Task, bar: _Bar) -> bool:
        """Room only shrinks within a round. Without this, looking ahead would be most of a round's work."""
        if (
            task.resources
            and bar.resources
            and any(size < bar.resources[name] for name, size in task.resources.items())
        ):
            return False
        estimate = self._advisor.estimate(task, bar.device)
        request = sizing.request(task, bar.device, estimate, self._setbacks.caution(task.kind))
        is_shorter = (request.duration_s or 0.0) < _CLEARLY_SHORTER * (bar.duration_s or 0.0)
        return request.size_bytes >= bar.need_bytes and not is_shorter

    def _claim(self, task: Task, options: list[tuple[Worker, Request]]) -> bool:
        """Hold a device for a blocked task, and make room on it. Returns whether that started or failed the task."""
        old = self._claims_by_key.get(task.key)
        options = [(w, request) for w, request in options if w.device not in self._claims and could_hold(task, w)]
        if task.setback and task.setback.dead_ends:
            options = [(w, request) for w, request in options if not self._is_left_behind(task, w)]
        if not options:
            error = refusal(self._ledger, task) if self._may_refuse and (task.setback or task.floor_bytes) else None
            return self._fail(task, error)

        def merit(option: tuple[Worker, Request]) -> tuple[float, bool, bool, bool, int]:
            worker, request = option
            # A request can differ between devices, so those that could hold it are all equally good.
            is_enough = request.size_bytes + task.input_bytes <= worker.reach_bytes
            enough_bytes = math.inf if is_enough else worker.reach_bytes
            has_slot = not company.slot_objection(request, worker, self._policy, self._now_s)
            is_same = old is not None and old.worker is worker
            return enough_bytes, not worker.device.leases, has_slot, is_same, worker.room_bytes

        worker, request = max(options, key=merit)
        total_bytes = request.size_bytes + task.input_bytes
        if total_bytes > worker.reach_bytes and any(
            w.reach_bytes > 1.01 * worker.reach_bytes
            and w.accepting
            and w.device.backend == worker.device.backend
            and not (task.setback and w.id in task.setback.dead_ends)
            and not self._relief.has_lost_its_threads(w, self._now_s)
            for w in open_workers(self._ledger, task)
        ):
            return False
        claim = old if old and old.worker is worker else Claim(worker, has_inputs=bool(task.inputs))
        self._claims[worker.device] = self._claims_by_key[task.key] = claim
        incoming_bytes = worker.incoming_bytes_for(task)
        peak_bytes = max(level for _, level in request.pattern) if request.pattern else request.size_bytes
        need_bytes = min(peak_bytes + incoming_bytes, worker.reach_bytes)
        claim.review(need_bytes, self._now_s, alone=request.solitary)
        if request.solitary and not company.is_empty(worker.device, self._now_s):
            return False
        if company.objection(task, request, worker, self._policy, self._now_s):
            return False
        prospect = self._relief.make_room(worker, need_bytes, task, self._now_s)
        if prospect is Prospect.COMING or company.slot_objection(request, worker, self._policy, self._now_s):
            return False
        return self._try_anyway(task, request, worker, prospect)

    def _try_anyway(
        self, task: Task, request: Request, worker: Worker, prospect: Prospect, companions: Iterable[Device] = ()
    ) -> bool:
        """No more room will come. A prediction is no reason to refuse, so the task gets what there is."""
        least_bytes = max(task.floor_bytes, request.overhead_bytes)
        if request.is_sampled and request.estimate and prospect is Prospect.HELD:
            least_bytes = max(least_bytes, request.estimate.likely_bytes)
        incoming_bytes = worker.incoming_bytes_for(task)
        available_bytes = max(worker.room_bytes, 0) - incoming_bytes
        if least_bytes <= available_bytes or worker.device.soft:
            request.size_bytes = max(least_bytes, min(request.size_bytes, available_bytes))
            request.pattern = None
            lease = self._grant(task, worker, request, companions)
            lease.overdrawn_bytes = max(0, request.size_bytes - available_bytes)
            return True
        if prospect is Prospect.EXHAUSTED and task.floor_bytes + task.input_bytes > worker.reach_bytes:
            return self._may_refuse and self._fail(task, too_large(task, task.floor_bytes, worker))
        if prospect is Prospect.EXHAUSTED and not companions and self._has_way_out(task, worker):
            task.setback = self._setbacks.note(task)
            task.setback.dead_ends.update(each.id for each in worker.device.workers)
            return False
        return self._fail(task, self._relief.verdict(worker, task, least_bytes, self._now_s))

    def _has_way_out(self, task: Task, worker: Worker) -> bool:
        others = ways_out(self._ledger, task, worker, task.floor_bytes, self.vetting.allowed(task))
        return any(not self._relief.has_lost_its_threads(other, self._now_s) for other in others)

    def _is_left_behind(self, task: Task, worker: Worker) -> bool:
        return task.setback is not None and worker.id in task.setback.dead_ends and self._has_way_out(task, worker)

    def _consider_group(self, task: Task, count: int) -> str | None:
        able = (worker for worker in open_workers(self._ledger, task) if worker.accepting and could_hold(task, worker))
        if not (large_enough := [devices for devices in allocations(able, count) if len(devices) >= count]):
            return None if self._may_refuse and self._fail(task, refusal(self._ledger, task)) else "no_worker"

        def occupancy(device: Device) -> int:
            return sum(lease.uses_device for lease in device.leases.values())

        groups = [
            {d: devices[d] for d in sorted((d for d in devices if d not in self._claims), key=occupancy)[:count]}
            for devices in large_enough
        ]
        group = min((g for g in groups if len(g) == count), key=lambda g: sum(map(occupancy, g)), default=None)
        if group is None:
            return "larger_task"
        if all(company.is_empty(device, self._now_s) for device in group) and self._start_on_group(task, group):
            return None
        for device in group:
            self._claims[device] = Claim(device.workers[0], for_all=True)
        return "exclusive"

    def _start_on_group(self, task: Task, group: dict[Device, list[Worker]]) -> bool:
        """Make room on each of these empty devices. Returns whether the task was started or failed."""
        vacant = [w for workers in group.values() for w in workers if w.active_count < w.threads]
        if (worker := max(vacant, key=lambda w: w.reach_bytes, default=None)) is None:
            return False
        request, companions = self.vetting.request(task, worker), [each for each in group if each is not worker.device]
        if (objection := self.vetting.objection(task, request, worker)) not in (None, "memory"):
            return False
        # A program's size is the most that it holds on any one device, so stored results make way for that on each.
        is_room_coming = False
        for other in (max(group[device], key=lambda w: w.reach_bytes) for device in companions):
            if (need_bytes := min(request.size_bytes, other.reach_bytes)) > other.room_bytes:
                is_room_coming |= self._relief.make_room(other, need_bytes, task, self._now_s) is Prospect.COMING
        if is_room_coming:
            return False
        if objection is None:
            self._grant(task, worker, request, companions)
            return True
        need_bytes = min(request.size_bytes + worker.incoming_bytes_for(task), worker.reach_bytes)
        prospect = self._relief.make_room(worker, need_bytes, task, self._now_s)
        return prospect is not Prospect.COMING and self._try_anyway(task, request, worker, prospect, companions)

    def _grant(self, task: Task, worker: Worker, request: Request, companions: Iterable[Device] = ()) -> Lease:
        device, size_bytes, now_s = worker.device, request.size_bytes, self._now_s
        incoming_bytes = worker.incoming_bytes_for(task) if task.inputs else 0
        claim = self._claims.get(device)
        if claim is not None and claim is self._claims_by_key.get(task.key):
            del self._claims[device]
        elif claim is not None:
            claim.note_passing(task, size_bytes + incoming_bytes, request.duration_s, now_s)
        unknown = request.estimate is None and request.uses_device
        is_probe = unknown and company.probe_of(task.kind, device) is None
        available_bytes = worker.room_bytes - incoming_bytes
        if request.solitary and (request.is_sampled or task.external):
            size_bytes = max(size_bytes, available_bytes)
        elif unknown and task.declared_bytes is None and claim is None:
            size_bytes = max(size_bytes, min(sizing.probe_bytes(device), available_bytes))
        lease = Lease(
            task,
            worker,
            size_bytes,
            request.estimate,
            now_s,
            is_probe=is_probe,
            is_sampled=request.is_sampled,
            has_slot=request.needs_slot,
            uses_device=request.uses_device,
            solitary=request.solitary,
            pattern=request.pattern,
            companions=tuple(companions),
            scope=_first_scope(task, request),
        )
        if request.uses_device and (task.external or device.backend == "cuda"):
            for other in device.leases.values():
                if other.uses_device:
                    other.had_company = lease.had_company = True
        self._ledger.open(lease)
        self._decisions.append(Grant(lease))
        return lease

    def _fail(self, task: Task, error: GpuflowError | None) -> bool:
        if error is not None:
            self._decisions.append(Fail(task, error))
        return error is not None


def _first_scope(task: Task, request: Request) -> MemoryScope:
    if request.needs_slot and request.estimate:
        return MemoryScope.PROCESS
    return MemoryScope.UNKNOWN if task.external or request.needs_slot else MemoryScope.THREAD
