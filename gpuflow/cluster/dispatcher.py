"""Between Dask's scheduler and `Placement`: ready tasks go in, and decisions come out as transitions and orders."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Any

from distributed import Scheduler

from gpuflow.cluster.dask_internals import SchedulerGate
from gpuflow.cluster.fleet import Fleet, Member
from gpuflow.cluster.jobs import Job, asks_for_several_gpus
from gpuflow.cluster.messages import OP
from gpuflow.cluster.preparation import Preparation
from gpuflow.cluster.recorder import Recorder
from gpuflow.errors import ClusterError, GpuflowError
from gpuflow.placement import Fail, Grant, Grow, Lease, Placement, Refuse, Restart, Revoke, Spill, Trim, Warn

#: A task whose input cannot be received is tried again after a pause that doubles, this many times.
_FETCH_TRIES = 6
_FIRST_FETCH_PAUSE_S = 0.05
_ANSWER_POLL_S = 0.001


class Dispatcher:
    def __init__(
        self,
        scheduler: Scheduler,
        run_id: str,
        placement: Placement,
        fleet: Fleet,
        recorder: Recorder,
        preparation: Preparation,
        *,
        is_answer_near: Callable[[], bool],
        warn: Callable[[str], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._run_id, self._placement, self._fleet = scheduler, run_id, placement, fleet
        self._recorder, self._preparation, self._warn, self._on_fault = recorder, preparation, warn, on_fault
        self._is_answer_near = is_answer_near
        self._loop = asyncio.get_running_loop()
        self._is_due = self._is_closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_s = 0.0
        self._addressees: dict[Member, None] = {}
        self._workers_changed = False
        #: Each worker's status and resources when restrictions were last looked at.
        self._offers: dict[str, object] = {}
        #: Tasks that are ready, or hold a lease for which Dask still counts them as processing.
        self.jobs: dict[Hashable, Job] = {}
        self._restricted: dict[Hashable, Job] = {}
        #: Tasks to fail as soon as they are ready.
        self._doomed: dict[Hashable, tuple[GpuflowError, bool]] = {}
        self._failures: list[Fail] = []
        self._failed_fetches: dict[Hashable, int] = {}
        self.gate = SchedulerGate(scheduler, self.note_workers_changed, self._retry_fetch)

    def close(self) -> None:
        self._is_closed = True
        for member in self._fleet.members.values():
            self.order(member, "detach")
        self._send_orders()
        self.gate.remove()

    # What happens to tasks. These run inside Dask's transitions, which must not be entered again.

    def note_ready(self, job: Job, ts: Any) -> None:
        self.jobs[job.key] = job
        if ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions:
            self._restricted[job.key] = job
            job.allowed = self.gate.allowed_workers(ts)
        error, job.is_recorded = self._doomed.pop(job.key, (None, False))
        if job.resources and "cuda" in self._fleet.backends:
            error = error or asks_for_several_gpus(job)
        if error:
            self._failures.append(Fail(job, error))
        elif not self._preparation.holds(job):
            self._placement.submit(job, time.monotonic())
        self.wake()

    def note_gone(self, key: Hashable) -> None:
        """It is no longer ready or processing. A lease is closed by its worker, as the thread may still run."""
        if (job := self.jobs.pop(key, None)) is None:
            return
        self._restricted.pop(key, None)
        if (lease := job.lease) is None:
            self._placement.withdraw(key)
            self._preparation.withdraw(job)
        elif lease.id in self._placement.ledger.leases:
            self._placement.cancelled(lease)
            self._order_for(lease, "cancel")

    def forget(self, key: Hashable) -> None:
        self._placement.forget(key)
        self._doomed.pop(key, None)
        self._failed_fetches.pop(key, None)

    def doom(self, key: Hashable, error: GpuflowError, *, is_recorded: bool) -> None:
        self._doomed[key] = (error, is_recorded)

    def fail_waiting(self, error: GpuflowError) -> None:
        self._failures += [Fail(job, error) for job in self.jobs.values() if job.lease is None]
        self.wake()

    def requeue(self, lease: Lease) -> None:
        if self.jobs.get(lease.task.key) is lease.task and not self._is_closed:
            self.gate.requeue(lease.task.key)

    def note_workers_changed(self) -> None:
        self._workers_changed = True
        self.wake()

    def order(self, member: Member, *order: Any) -> None:
        member.orders.append(order)
        self._addressees[member] = None
        self.wake()

    def wake(self) -> None:
        """One round serves every event of this turn of the loop."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._round)

    def _round(self) -> None:
        if self._is_closed:
            return
        if self._is_answer_near():
            self._loop.call_later(_ANSWER_POLL_S, self._round)
            return
        try:
            self._decide()
        except Exception as error:
            self._on_fault(error)

    def _decide(self) -> None:
        placement, now_s = self._placement, time.monotonic()
        if self._workers_changed:
            self._follow_workers()
        if self._preparation:
            for job in self._preparation.take_prepared(time.time()):
                placement.submit(job, now_s)
        failures, self._failures = self._failures, []
        for failure in failures:
            self._fail(failure)
        failures, admitted, has_resubmitted = [], {}, False
        for decision in placement.decide(now_s):
            match decision:
                case Grant(lease):
                    if self._grant(lease, now_s):
                        admitted[lease.task.key] = lease.worker.id
                case Grow(lease):
                    self._order_for(lease, "grow", lease.size_bytes)
                case Trim(lease, floor_bytes):
                    self._order_for(lease, "trim", floor_bytes)
                case Revoke(lease):
                    self._order_for(lease, "revoke")
                case Restart(lease, reason):
                    self._order_for(lease, "restart", reason)
                case Refuse(lease, error):
                    self._order_for(lease, "refuse", type(error).__name__, str(error), False)
                case Spill(worker, target_bytes, keep, thorough):
                    self.order(self._fleet.members[worker.id], "spill", target_bytes, keep, thorough)
                case Fail(Job(lease=None, guessed_inputs=[_, *_]) as job):
                    self._resubmit_without_guesses(job)
                    has_resubmitted = True
                case Fail():
                    failures.append(decision)
                case Warn(device_id, message):
                    self._recorder.event("stall", message, device_id=device_id)
                    self._warn(message)
        # A worker must have a task's terms before Dask's order to run it.
        self._send_orders()
        self._is_due = False
        if self._workers_changed or self._failures or has_resubmitted:
            self.wake()
        if admitted:
            self.gate.admit(admitted)
        for failure in failures:
            self._fail(failure)
        self._set_timer(placement.next_decision_s, now_s)

    def _grant(self, lease: Lease, now_s: float) -> bool:
        job, address = lease.task, lease.worker.id
        assert isinstance(job, Job)
        if job.key in self._restricted:
            job.allowed = self.gate.allowed_workers(self._scheduler.tasks[job.key])  # type: ignore[index]
        if not self.gate.is_running(address) or (job.allowed is not None and address not in job.allowed):
            # Dask retires workers and changes restrictions without telling its plugins.
            self._placement.ended(lease, now_s)
            self._placement.submit(job, now_s)
            self.note_workers_changed()
            return False
        job.lease = lease
        self._restricted.pop(job.key, None)
        device_ids = () if job.devices == 0 else (lease.worker.device.id, *(each.id for each in lease.companions))
        limit_bytes = lease.size_bytes if device_ids else None
        terms = (limit_bytes, job.description.paths, device_ids, lease.has_slot, job.external, job.reruns_itself)
        self._order_for(lease, "grant", *terms, lease.solitary and not lease.is_probe)
        return True

    def _resubmit_without_guesses(self, job: Job) -> None:
        """A guess is no reason to refuse a task."""
        guessed, job.guessed_inputs = set(job.guessed_inputs), ()
        job.inputs = {key: size for key, size in job.inputs.items() if key not in guessed}
        self._placement.submit(job, job.ready_s)

    def _fail(self, failure: Fail) -> None:
        job, error = failure.task, failure.error
        assert isinstance(job, Job)
        if job.lease is not None:
            self._order_for(job.lease, "refuse", type(error).__name__, str(error), True)
        if self.jobs.get(job.key) is job:
            if job.lease is None and not job.is_recorded:
                self._recorder.refused(job, error)
            self.gate.fail(job.key, error)

    def _follow_workers(self) -> None:
        self._workers_changed = False
        for address, member in self._fleet.members.items():
            accepting = self.gate.is_running(address) and not member.is_poisoned
            if accepting != member.worker.accepting:
                self._placement.set_accepting(member.worker, accepting)
            if ws := self._scheduler.workers.get(address):
                member.worker.resources = ws.resources
        offers: dict[str, object] = {
            ws.address: (ws.status, dict(ws.resources)) for ws in self._scheduler.workers.values()
        }
        if offers != self._offers:
            self._offers = offers
            self._review_restrictions()

    def _review_restrictions(self) -> None:
        # Many tasks have the same restrictions, and Dask's answer costs a walk over the workers.
        answers: dict[Hashable, frozenset[str] | None] = {}
        for key, job in self._restricted.items():
            ts: Any = self._scheduler.tasks[key]  # type: ignore[index]
            restrictions = (ts.worker_restrictions, ts.host_restrictions, (ts.resource_restrictions or {}).items())
            question = (ts.loose_restrictions, *(frozenset(each or ()) for each in restrictions))
            if question not in answers:
                answers[question] = self.gate.allowed_workers(ts)
            if answers[question] != job.allowed:
                job.allowed = answers[question]
                if key in self._placement.backlog:
                    self._placement.submit(job, job.ready_s)

    def _retry_fetch(self, dependency: Any, address: str, why: str | None) -> None:
        for ts in dependency.waiters or ():
            job = self.jobs.get(ts.key)
            if job is None or job.lease is None or job.lease.worker.id != address or job.lease.started_s is not None:
                continue
            tries = self._failed_fetches[job.key] = self._failed_fetches.get(job.key, 0) + 1
            if tries >= _FETCH_TRIES:
                message = f"worker {address} failed {tries} times to receive {dependency.key} for task {job.key}: {why}"
                self.doom(job.key, ClusterError(message), is_recorded=False)
            self._loop.call_later(_FIRST_FETCH_PAUSE_S * 2**tries, self._fetch_again, job.lease, dependency.key)

    def _fetch_again(self, lease: Lease, dependency_key: Hashable) -> None:
        if lease.id in self._placement.ledger.leases and lease.started_s is None:
            self.requeue(lease)
            self.gate.clear_failed_fetch(dependency_key, lease.worker.id)

    def _order_for(self, lease: Lease, name: str, *arguments: Any) -> None:
        if member := self._fleet.members.get(lease.worker.id):
            self.order(member, name, lease.task.key, lease.id, *arguments)

    def _send_orders(self) -> None:
        for member in self._addressees:
            if member.worker.id in self._scheduler.workers:
                self._scheduler.worker_send(member.worker.id, {"op": OP, "run": self._run_id, "orders": member.orders})
            member.orders = []
        self._addressees.clear()

    def _set_timer(self, due_s: float | None, now_s: float) -> None:
        if due_s is None or (self._timer is not None and self._timer_due_s <= due_s):
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due_s = self._loop.call_later(due_s - now_s, self._on_timer), due_s

    def _on_timer(self) -> None:
        self._timer = None
        self.wake()
