"""Which pending task starts where, and which one reserves a device while others backfill."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpuflow.errors import GpuflowError
from gpuflow.placement.events import Decision, Fail, Grant
from gpuflow.placement.filters import Filters, allocations, could_hold, open_workers, refusal, too_large, ways_out
from gpuflow.placement.leases import LeaseSizer, probe_bytes, takes_unmetered_ram
from gpuflow.placement.ledger import Ledger
from gpuflow.placement.queues import KindQueue, PendingQueue, Reservation, WalkDepth, WorkerIndex
from gpuflow.placement.reclaim import Prospect, Reclaimer, Retries
from gpuflow.placement.scoring import Scoring
from gpuflow.placement.sharing import Sharing
from gpuflow.placement.standby import standby_terms
from gpuflow.placement.state import Activity, Device, Lease, Policy, Task, TaskPredictor, Worker

#: A round looks past this many blocked tasks of a queue for one that fits, or twice as many in all, and lets this many
#: reserve a device.
_LOOKAHEAD = 48
_MAX_RESERVATIONS = 4
#: A task this much shorter than a blocked one may backfill where that one could not.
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
        predictor: TaskPredictor,
        reclaimer: Reclaimer,
        retries: Retries,
        sharing: Sharing,
        decisions: list[Decision],
    ) -> None:
        self._ledger, self._reclaimer, self._retries = ledger, reclaimer, retries
        self._policy, self._sharing, self._decisions = policy, sharing, decisions
        self.pending = PendingQueue()
        self.filters = Filters(ledger, policy, sharing, self.pending)
        self.depth = WalkDepth()
        self._index = WorkerIndex(ledger)
        self._sizer = LeaseSizer(policy, predictor, retries)
        self._scoring = Scoring(ledger, predictor, sharing, self.pending, self._sizer, self.filters)
        self._reservations_by_key: dict[Hashable, Reservation] = {}
        #: When every thread was last found taken, or no worker was there.
        self._full_at_s, self._full_reason = float("-inf"), "threads"
        # The current round's:
        self._now_s = 0.0
        self._reservations: dict[Device, Reservation] = {}
        self._growing_count = 0
        self._may_refuse = True
        self._bars: dict[KindQueue, _Bar] = {}

    def withdraw(self, key: Hashable) -> None:
        self.pending.remove(key)
        self._reservations_by_key.pop(key, None)

    def decide(self, now_s: float, growth_reservations: dict[Device, Reservation], *, may_refuse: bool) -> None:
        self._now_s, self._reservations, self._growing_count = now_s, growth_reservations, len(growth_reservations)
        self._may_refuse = may_refuse
        self._sharing.begin_round(now_s)
        self._scoring.begin_round()
        self._bars.clear()
        self.filters.begin_round(now_s, growth_reservations)
        first_decision, blocked_count = len(self._decisions), 0
        self._index.refresh()
        self.depth.begin_round()
        for task, queue in self.pending.walk():
            if not self._index.workers:
                self._full_at_s, self._full_reason = now_s, "threads" if self._ledger.workers else "no_worker"
                break
            reservation_count = len(self._reservations)
            reason = self._consider(task, queue)
            if reason is None or len(self._reservations) > reservation_count:
                self.depth.note_useful()
            if reason is None:
                queue.served_s = now_s
                self._scoring.note_grant()
                self._index.refresh()
                continue
            task.wait_reason = queue.reason = "threads" if reason == "inputs" else reason
            queue.reason_at_s = now_s
            self.filters.note_wait(task, reason)
            queue.blocked_count += 1
            blocked_count += 1
            has_looked_enough = queue.blocked_count >= _LOOKAHEAD or blocked_count >= 2 * _LOOKAHEAD
            queue.passed_over = reason not in _OWN_REASONS or has_looked_enough
            # A task that is kept to some workers says nothing of what the others could take.
            is_unrestricted = task.allowed is None or len(task.allowed) >= len(self._ledger.workers)
            if queue.blocked_count == 1 and is_unrestricted and self.depth.stops_at_blocked_queue(self._index, now_s):
                if queue.reason == "threads":  # any other may not hold for the tasks that were not reached
                    self._full_at_s, self._full_reason = now_s, "threads"
                break
        else:
            self.depth.note_end(now_s)
        for decision in self._decisions[first_decision:]:
            if isinstance(decision, Grant):
                self.withdraw(decision.lease.task.key)
            elif isinstance(decision, Fail):
                self.withdraw(decision.task.key)

    def _consider(self, task: Task, queue: KindQueue) -> str | None:
        """Start or fail the task, or return why it must wait."""
        if task.wait_reason is None and max(queue.reason_at_s, self._full_at_s) >= task.ready_s:
            task.wait_reason = queue.reason if queue.reason_at_s >= self._full_at_s else self._full_reason
        if task.devices and task.devices > 1:
            return self._consider_group(task, task.devices)
        if (bar := self._bars.get(queue)) and self._is_no_easier(task, bar):
            return bar.reason
        allowed = self.filters.allowed(task)
        is_cornered = bool(task.retry and task.retry.dead_ends)
        candidates = list(self._index.candidates(task, allowed, everywhere=is_cornered))
        reservation = self._reservations_by_key.get(task.key)
        if (
            reservation
            and reservation.worker not in candidates
            and self._index.workers.get(reservation.worker.id) is reservation.worker
        ):
            candidates += [reservation.worker] if allowed is None or reservation.worker.id in allowed else []

        reason = "threads" if self._ledger.workers and allowed != frozenset() else "no_worker"
        options, reservable, short_of_node, nearly = [], [], [], []
        for worker in candidates:
            lease = self._sizer.propose(task, worker, self._now_s)
            if (why := self.filters.wait_reason(lease)) is None:
                options.append(lease)
                continue
            reason = why if reason not in _OWN_REASONS and why != "threads" else reason
            if why in ("cores", "host_memory"):
                short_of_node.append((lease, why))
            elif why in ("memory", "interference") and self._policy.stands_by:
                nearly.append((lease, why))
            # A reservation outlasts its spills, or the clock on a dead end would start anew with each.
            is_own_spill = why == "spill" and reservation is not None and reservation.worker is worker
            if why == "memory" or is_own_spill or (lease.is_exclusive and why in ("exclusive", "probe")):
                reservable.append(lease)
        if options:
            return self._start_on_best(task, options, is_due=reservation is not None)
        if any(self._stand_by(*each) for each in nearly):
            return None
        if short_of_node and not reservable:
            self.filters.keep_node(short_of_node)
        if len(self._reservations) - self._growing_count >= _MAX_RESERVATIONS:
            # A device that only holds results would otherwise idle until a reservation came free.
            reservable = [each for each in reservable if not each.worker.device.leases]
        reservation_count = len(self._reservations)
        if reservable and self._reserve(task, reservable):
            return None
        if (
            reason in _OWN_REASONS
            and reservation_count == len(self._reservations)
            and not (task.retry or lease.pattern)
        ):
            need_bytes = lease.size_bytes + task.input_bytes
            self._bars[queue] = _Bar(worker.device, need_bytes, lease.duration_s, task.resources, reason)
        return reason

    def _start_on_best(self, task: Task, options: list[Lease], *, is_due: bool) -> str | None:
        if len(options) > 1:
            if any(lease.estimate is None for lease in options):  # it cannot move if it outgrows its device
                options.sort(key=lambda lease: -lease.worker.reach_bytes)
            options.sort(key=self._scoring.cost_s)
        for lease in options:
            if self._sharing.has_advice and not is_due and self._scoring.is_outscored(lease, self._now_s):
                continue
            if task.nearby_bytes and self._scoring.should_await_inputs_holder(task, lease.worker, self._now_s):
                return "inputs"
            self._grant(lease)
            return None
        return "interference"

    def _stand_by(self, lease: Lease, reason: str) -> bool:
        if (standby := standby_terms(lease, self._sharing, self._now_s)) is None:
            return False
        if self.filters.wait_reason(lease := replace(lease, standby=standby)):
            return False
        if standby.needs_place or not lease.worker.leaving:  # a result that is being dropped is no cause of a wait
            lease.task.wait_reason = reason
        self._grant(lease)
        return True

    def _is_no_easier(self, task: Task, bar: _Bar) -> bool:
        """Room only shrinks within a round. Without this, looking ahead would be most of a round's work."""
        if (
            task.resources
            and bar.resources
            and any(size < bar.resources[name] for name, size in task.resources.items())
        ):
            return False
        size_bytes, duration_s = self._sizer.size_and_duration(task, bar.device)
        is_shorter = (duration_s or 0.0) < _CLEARLY_SHORTER * (bar.duration_s or 0.0)
        return size_bytes >= bar.need_bytes and not is_shorter

    def _reserve(self, task: Task, options: list[Lease]) -> bool:
        """Hold a device for a blocked task, and make room on it. Returns whether that started or failed the task."""
        old = self._reservations_by_key.get(task.key)
        options = [ls for ls in options if ls.worker.device not in self._reservations and could_hold(task, ls.worker)]
        if task.inputs and not all(ls.worker.could_take_inputs(task) for ls in options):
            able = [w for w in open_workers(self._ledger, task) if w.could_take_inputs(task)]
            options = [ls for ls in options if not able or ls.worker in able]
        if task.retry and task.retry.dead_ends:
            options = [ls for ls in options if not self._is_left_behind(task, ls.worker)]
        if not options:
            error = refusal(self._ledger, task) if self._may_refuse and (task.retry or task.floor_bytes) else None
            return self._fail(task, error)

        def merit(lease: Lease) -> tuple[float, bool, bool, bool, int]:
            worker = lease.worker
            # A lease can differ between devices, so those that could hold it are all equally good.
            is_enough = lease.size_bytes + task.input_bytes <= worker.reach_bytes
            enough_bytes = math.inf if is_enough else worker.reach_bytes
            has_slot = not self.filters.slot_reason(lease)
            is_same = old is not None and old.worker is worker
            return enough_bytes, not worker.device.leases, has_slot, is_same, worker.room_bytes

        lease = max(options, key=merit)
        worker = lease.worker
        total_bytes = lease.size_bytes + task.input_bytes
        if total_bytes > worker.reach_bytes and any(
            w.reach_bytes > 1.01 * worker.reach_bytes
            and w.accepting
            and w.device.backend == worker.device.backend
            and not (task.retry and w.id in task.retry.dead_ends)
            and not self._reclaimer.has_lost_its_threads(w, self._now_s)
            for w in open_workers(self._ledger, task)
        ):
            return False
        reservation = old if old and old.worker is worker else Reservation(worker, has_inputs=bool(task.inputs))
        self._reservations[worker.device] = self._reservations_by_key[task.key] = reservation
        incoming_bytes = worker.incoming_bytes_for(task)
        peak_bytes = max(level for _, level in lease.pattern) if lease.pattern else lease.size_bytes
        need_bytes = min(peak_bytes + incoming_bytes, worker.reach_bytes)
        reservation.review(need_bytes, self._now_s, exclusive=lease.is_exclusive)
        if self.filters.co_tenant_reason(lease):
            return False
        prospect = self._reclaimer.make_room(worker, need_bytes, task, self._now_s)
        return not self.filters.slot_reason(lease) and self._try_anyway(lease, need_bytes, prospect)

    def _try_anyway(
        self, lease: Lease, need_bytes: int, prospect: Prospect, other_devices: tuple[Device, ...] = ()
    ) -> bool:
        """Where no more room will come, the task gets what there is. Returns whether it was started or failed."""
        task, worker, reclaimer, now_s = lease.task, lease.worker, self._reclaimer, self._now_s
        if self.filters.co_tenant_reason(lease):  # a lease that was revoked to make room counts until it is back
            return False
        incoming_bytes = worker.incoming_bytes_for(task)
        room_bytes = max(worker.room_bytes, 0)
        if prospect is not Prospect.COMING:
            # A prediction is no reason to wait, unless nothing could hold the task to less.
            least_bytes = max(task.floor_bytes, lease.overhead_bytes)
            if lease.is_sampled and lease.estimate and prospect is Prospect.HELD:
                least_bytes = max(least_bytes, lease.estimate.likely_bytes)
            elif prospect is Prospect.HELD and takes_unmetered_ram(lease):
                least_bytes = max(least_bytes, lease.size_bytes)
            if least_bytes + incoming_bytes <= room_bytes or (worker.device.soft and prospect is Prospect.EXHAUSTED):
                size_bytes = max(least_bytes, min(lease.size_bytes, room_bytes - incoming_bytes))
                self._grant(replace(lease, size_bytes=size_bytes, pattern=None), other_devices)
                return True
        if prospect is Prospect.EXHAUSTED:
            if task.floor_bytes + min(task.input_bytes, incoming_bytes + worker.resident_bytes) > worker.reach_bytes:
                return self._may_refuse and self._fail(task, too_large(task, task.floor_bytes, worker))
            if not other_devices and self._has_way_out(task, worker):
                task.retry = self._retries.note(task)
                task.retry.dead_ends.update(each.id for each in worker.device.workers)
                return False
        can_overflow = not (lease.is_sampled or other_devices) and lease.overhead_bytes <= room_bytes
        if prospect is Prospect.COMING and (not can_overflow or takes_unmetered_ram(lease)):
            return False
        if not reclaimer.is_wait_in_vain(worker, need_bytes, task, prospect, now_s):
            return False
        if not can_overflow:
            error = reclaimer.stall_error(worker, task, need_bytes - incoming_bytes, now_s)
            is_hard = worker.device.backend == "cuda" or (task.retry and task.retry.out_of_memory_count)
            if is_hard and (task.floor_bytes or lease.overhead_bytes):
                return self._fail(task, error)
            # It will pass the capacity, so a holder that may only be reading gets the whole timeout.
            if not error and any(each.activity is Activity.IDLE for each in worker.device.tenants.values()):
                return False
        inputs_overflow = incoming_bytes + lease.overhead_bytes > room_bytes
        size_bytes = min(lease.size_bytes, room_bytes - (0 if inputs_overflow else incoming_bytes))
        self._grant(replace(lease, size_bytes=size_bytes, pattern=None, inputs_overflow=inputs_overflow), other_devices)
        return True

    def _has_way_out(self, task: Task, worker: Worker) -> bool:
        others = ways_out(self._ledger, task, worker, task.floor_bytes, self.filters.allowed(task))
        return any(not self._reclaimer.has_lost_its_threads(other, self._now_s) for other in others)

    def _is_left_behind(self, task: Task, worker: Worker) -> bool:
        return task.retry is not None and worker.id in task.retry.dead_ends and self._has_way_out(task, worker)

    def _consider_group(self, task: Task, count: int) -> str | None:
        able = (worker for worker in open_workers(self._ledger, task) if worker.accepting and could_hold(task, worker))
        if not (large_enough := [devices for devices in allocations(able, count) if len(devices) >= count]):
            return None if self._may_refuse and self._fail(task, refusal(self._ledger, task)) else "no_worker"

        def occupancy(device: Device) -> int:
            return len(device.tenants)

        groups = [
            {d: devices[d] for d in sorted((d for d in devices if d not in self._reservations), key=occupancy)[:count]}
            for devices in large_enough
        ]
        group = min((g for g in groups if len(g) == count), key=lambda g: sum(map(occupancy, g)), default=None)
        if group is None:
            return "larger_task"
        is_free = all(self._ledger.admits(device, self._now_s, exclusive=True) for device in group)
        if is_free and self._start_on_group(task, group):
            return None
        for device in group:
            self._reservations[device] = Reservation(device.workers[0], for_all=True)
        return "exclusive"

    def _start_on_group(self, task: Task, group: dict[Device, list[Worker]]) -> bool:
        """Make room on each of these empty devices. Returns whether the task was started or failed."""
        vacant = [w for workers in group.values() for w in workers if w.active_count < w.threads]
        if (worker := max(vacant, key=lambda w: w.reach_bytes, default=None)) is None:
            return False
        lease = self._sizer.propose(task, worker, self._now_s)
        other_devices = tuple(each for each in group if each is not worker.device)
        if (why := self.filters.wait_reason(lease)) not in (None, "memory", "spill"):
            if why in ("cores", "host_memory"):
                self.filters.keep_node([(lease, why)])
            return False
        is_room_coming = why == "spill"
        # A program's size is the most that it holds on any one device, so stored results make way for that on each.
        for other in (max(group[device], key=lambda w: w.reach_bytes) for device in other_devices):
            if why != "spill" and (need_bytes := min(lease.size_bytes, other.reach_bytes)) > other.room_bytes:
                is_room_coming |= self._reclaimer.make_room(other, need_bytes, task, self._now_s) is Prospect.COMING
        if is_room_coming:
            self._reclaimer.keep_stall(worker.device)  # a spill that is only tried again does not end it
            return False
        if why is None:
            self._grant(lease, other_devices)
            return True
        need_bytes = min(lease.size_bytes + worker.incoming_bytes_for(task), worker.reach_bytes)
        prospect = self._reclaimer.make_room(worker, need_bytes, task, self._now_s)
        return self._try_anyway(lease, need_bytes, prospect, other_devices)

    def _grant(self, lease: Lease, other_devices: tuple[Device, ...] = ()) -> None:
        task, worker = lease.task, lease.worker
        device, size_bytes, now_s = worker.device, lease.size_bytes, self._now_s
        incoming_bytes = worker.incoming_bytes_for(task) if lease.awaited_inputs else 0
        reservation = self._reservations.get(device)
        if reservation is not None and reservation is self._reservations_by_key.get(task.key):
            del self._reservations[device]
        elif reservation is not None:
            reservation.note_backfill(task, size_bytes + incoming_bytes, lease.duration_s, now_s)
        unknown = lease.is_of_unknown_kind and lease.uses_device
        is_probe = unknown and device.probe_of(task.kind) is None
        available_bytes = worker.room_bytes - incoming_bytes
        if lease.is_exclusive and (lease.is_sampled or task.external):
            size_bytes = max(size_bytes, available_bytes)
        elif unknown and task.declared_bytes is None and reservation is None:
            size_bytes = max(size_bytes, min(probe_bytes(device), available_bytes))
        self._ledger.grant(lease, size_bytes, now_s, is_probe=is_probe, other_devices=other_devices)
        self._decisions.append(Grant(lease))

    def _fail(self, task: Task, error: GpuflowError | None) -> bool:
        if error is not None:
            self._decisions.append(Fail(task, error))
        return error is not None
