"""Between Dask's scheduler and `Placement`: ready tasks go in, and decisions come out as transitions and orders."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Any

from distributed import Scheduler

from gpuflow.cluster import protocol
from gpuflow.cluster.compat.renewal import results_to_renew
from gpuflow.cluster.compat.scheduler import SchedulerGate, requeue, send_to_worker
from gpuflow.cluster.prediction import Preparation
from gpuflow.cluster.recorder import Recorder
from gpuflow.cluster.registry import WorkerRegistry
from gpuflow.cluster.task import ReadyTask, asks_for_several_gpus
from gpuflow.cluster.unmanaged import UnmanagedQueue
from gpuflow.cluster.worker_state import WorkerState
from gpuflow.errors import ClusterError, GpuflowError
from gpuflow.placement import (
    Fail,
    Grant,
    Grow,
    Lease,
    Overflow,
    Placement,
    Promote,
    Refuse,
    Restart,
    Restore,
    Revoke,
    Spill,
    Trim,
    Warn,
)

#: A task whose input cannot be received is tried again after a pause that doubles, this many times.
_FETCH_TRIES = 6
_FIRST_FETCH_PAUSE_S = 0.05


class Dispatcher:
    def __init__(
        self,
        scheduler: Scheduler,
        run_id: str,
        placement: Placement,
        registry: WorkerRegistry,
        recorder: Recorder,
        preparation: Preparation,
        warn: Callable[[str], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._run_id, self._placement, self._registry = scheduler, run_id, placement, registry
        self._recorder, self._preparation, self._warn, self._on_fault = recorder, preparation, warn, on_fault
        self._loop = asyncio.get_running_loop()
        self._is_due = self._is_closed = self._has_failed = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_s = 0.0
        self._addressees: dict[WorkerState, None] = {}
        self._workers_changed = False
        #: Each worker's status and resources when restrictions were last looked at.
        self._offers: dict[str, object] = {}
        #: Tasks that are ready, or hold a lease for which Dask still counts them as processing.
        self.tasks: dict[Hashable, ReadyTask] = {}
        self._restricted: dict[Hashable, ReadyTask] = {}
        #: Those that left their worker unstarted since the last round. If one is ready again, its wait goes on.
        self._taken_back: dict[Hashable, ReadyTask] = {}
        #: Tasks to fail as soon as they are ready.
        self._to_fail: dict[Hashable, tuple[GpuflowError, bool]] = {}
        self._failures: list[Fail] = []
        self._failed_fetches: dict[Hashable, int] = {}
        #: For a task that is being retried: what it may have changed, and on which worker.
        self._to_renew: dict[Hashable, tuple[list[Any], str]] = {}
        self.gate = SchedulerGate(scheduler, self.note_workers_changed, self._retry_fetch, self._lacks_room)
        self.unmanaged = UnmanagedQueue(scheduler, self.gate, placement.policy.stall_timeout_s)

    def close(self) -> None:
        self._is_closed = True
        self.gate.remove()

    def give_up(self) -> None:
        """From now on every task is unmanaged."""
        self._has_failed, self._is_due = True, False
        self.tasks.clear()
        self.gate.pardoned.clear()
        self.unmanaged.device_ids = {name: state.info.device_id for name, state in self._registry.workers.items()}
        for ts in self._scheduler.unrunnable:
            self.unmanaged.add(ts)
        self.wake()

    # What happens to tasks. These run inside Dask's transitions, which must not be entered again.

    def note_ready(self, task: ReadyTask, ts: Any) -> None:
        self.tasks[task.key] = task
        if ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions:
            self._restricted[task.key] = task
            task.allowed = self.gate.allowed_workers(ts)
        if task.may_need_no_device and not self._registry.meters_all_programs():
            task.devices, task.may_need_no_device = 0, False  # nothing would hold it up if it did use one
        error, task.is_recorded = self._to_fail.pop(task.key, (None, False))
        if task.resources and "cuda" in self._registry.backends:
            error = error or asks_for_several_gpus(task)
        if error:
            self._failures.append(Fail(task, error))
        elif self._registry.lack_gpuflow(task.allowed):
            self.unmanaged.add(ts)
        elif not self._preparation.hold(task):
            self._placement.submit(task, time.monotonic())
        if earlier := self._taken_back.pop(task.key, None):
            task.ready_at, task.wait_reason = earlier.ready_at, earlier.wait_reason
        self.wake()

    def note_gone(self, key: Hashable) -> None:
        """It is no longer ready or processing. A lease is closed by its worker, as the thread may still run."""
        self.gate.pardoned.discard(key)
        if self.unmanaged:
            self.unmanaged.discard(key)
            self.wake()
        if (task := self.tasks.pop(key, None)) is None:
            return
        self._restricted.pop(key, None)
        if (lease := task.lease) is None:
            self._placement.withdraw(key)
            self._preparation.withdraw(task)
            return
        if lease.started_s is None:
            self._taken_back[key] = task
            self.wake()
        if lease.id in self._placement.ledger.leases:
            self._placement.cancelled(lease)
            self._order_for(lease, protocol.CancelTask(key, lease.id))

    def forget(self, key: Hashable) -> None:
        self._placement.forget(key)
        self._taken_back.pop(key, None)
        self._to_fail.pop(key, None)
        self._failed_fetches.pop(key, None)
        self._to_renew.pop(key, None)

    def retry(self, lease: Lease, verdict: GpuflowError | None) -> None:
        """Its task has just failed, perhaps by gpuflow's doing. Unless that is taken back here, the error stands.

        `verdict` is the error to give instead, if no retry could succeed.
        """
        task, address = lease.task, lease.worker.id
        assert isinstance(task, ReadyTask)
        if self.tasks.get(task.key) is not task or task.description.restartable is False:
            return
        if verdict:
            self.fail_when_ready(task.key, verdict, is_recorded=True)
        elif not (task.external or task.restartable):
            if (results := results_to_renew(self._scheduler.tasks[task.key], address)) is None:  # type: ignore[index]
                return
            self._to_renew[task.key] = results, address
        self.gate.pardoned.add(task.key)

    def fail_when_ready(self, key: Hashable, error: GpuflowError, *, is_recorded: bool) -> None:
        self._to_fail[key] = (error, is_recorded)

    def fail_waiting(self, error: GpuflowError) -> None:
        self._failures += [Fail(task, error) for task in self.tasks.values() if task.key in self._placement.pending]
        self.wake()

    def requeue(self, lease: Lease) -> None:
        if self.tasks.get(lease.task.key) is lease.task and not self._is_closed:
            requeue(self._scheduler, lease.task.key, lease.worker.id)

    def note_workers_changed(self) -> None:
        self._workers_changed = True
        self.wake()

    def order(self, state: WorkerState, order: protocol.Order) -> None:
        state.orders.append(order)
        self._addressees[state] = None
        self.wake()

    def wake(self) -> None:
        """One round serves every event of this turn of the loop."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._round)

    def _lacks_room(self) -> bool:
        """Whether tasks wait for something other than a thread, of which another worker would bring more."""
        return not self._placement.pending.count_by_wait_reason().keys() <= {"threads", "no_worker", "resources"}

    def _round(self) -> None:
        if self._is_closed:
            return
        self._taken_back.clear()
        try:
            if self._has_failed:
                self._is_due = False
            else:
                self._decide()
            if self.unmanaged:
                self.unmanaged.admit()
        except Exception as error:
            self._on_fault(error)

    def _decide(self) -> None:
        placement, now_s = self._placement, time.monotonic()
        if self._workers_changed:
            self._follow_workers()
        if self._to_renew:
            self._renew_inputs()
        if self._preparation:
            for task in self._preparation.take_prepared(time.time()):
                placement.submit(task, now_s)
        failures, self._failures = self._failures, []
        for failure in failures:
            self._fail(failure)
        failures, admitted, has_resubmitted = [], {}, False
        for decision in placement.decide(now_s):
            match decision:
                case Grant(lease):
                    if self._grant(lease, now_s):
                        admitted[lease.task.key] = lease.worker.id
                case Promote(lease):
                    self._order_for(lease, protocol.PromoteLease(lease.id))
                case Grow(lease):
                    self._order_for(lease, protocol.GrowLease(lease.id, lease.size_bytes))
                case Overflow(lease, limit_bytes):
                    self._order_for(lease, protocol.OverflowLease(lease.id, limit_bytes))
                case Restore(lease, limit_bytes):
                    self._order_for(lease, protocol.RestoreLease(lease.id, limit_bytes))
                case Trim(lease, floor_bytes):
                    self._order_for(lease, protocol.TrimLease(lease.id, floor_bytes))
                case Revoke(lease):
                    self._order_for(lease, protocol.RevokeLease(lease.task.key, lease.id))
                case Restart(lease, reason):
                    self._order_for(lease, protocol.RestartTask(lease.id, reason))
                case Refuse(lease, error):
                    self._order_for(lease, protocol.RefuseMemory(lease.id, error))
                case Spill(worker, target_bytes, keep, thorough):
                    self.order(self._registry.workers[worker.id], protocol.SpillResults(target_bytes, keep, thorough))
                case Fail(ReadyTask(lease=None, guessed_inputs=[_, *_]) as task):
                    self._resubmit_without_guesses(task)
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
        task, address = lease.task, lease.worker.id
        assert isinstance(task, ReadyTask)
        if task.key in self._restricted:
            task.allowed = self.gate.allowed_workers(self._scheduler.tasks[task.key])  # type: ignore[index]
        if not self.gate.is_running(address) or (task.allowed is not None and address not in task.allowed):
            # Dask retires workers and changes restrictions without telling its plugins.
            self._placement.ended(lease, now_s)
            self._placement.submit(task, now_s)
            self.note_workers_changed()
            return False
        task.lease = lease
        self._restricted.pop(task.key, None)
        device_ids = () if task.devices == 0 else (lease.worker.device.id, *(each.id for each in lease.other_devices))
        order = protocol.GrantLease(
            task.key,
            lease.id,
            limit_bytes=lease.size_bytes + (lease.standby.lacks_bytes if lease.standby else 0) if device_ids else None,
            paths=task.description.paths,
            device_ids=device_ids,
            has_slot=lease.has_slot,
            external=task.external,
            kind=task.kind,
            waited_s=now_s - task.ready_s,
            is_retried_by_owner=task.description.is_retried_by_owner,
            is_exclusive=lease.is_exclusive and not lease.is_probe,
            overflowing_inputs=tuple(task.inputs.keys() - lease.worker.resident_keys) if lease.inputs_overflow else (),
            standby=lease.standby,
        )
        self._order_for(lease, order)
        return True

    def _renew_inputs(self) -> None:
        """Once Dask has taken the task's error, and before the task can be placed again."""
        for key in self._to_renew.keys() - self.gate.pardoned:
            results, address = self._to_renew.pop(key)
            for dependent in {each for ts in results for each in ts.dependents}:
                if (task := self.tasks.get(dependent.key)) and task.lease and task.lease.started_s is None:
                    self._order_for(task.lease, protocol.RevokeLease(task.key, task.lease.id))
            self._send_orders()
            self.gate.drop_results(results, address)

    def _resubmit_without_guesses(self, task: ReadyTask) -> None:
        """A guess is no reason to refuse a task."""
        guessed, task.guessed_inputs = set(task.guessed_inputs), ()
        task.inputs = {key: size for key, size in task.inputs.items() if key not in guessed}
        self._placement.submit(task, task.ready_s)

    def _fail(self, failure: Fail) -> None:
        task, error = failure.task, failure.error
        assert isinstance(task, ReadyTask)
        if self.tasks.get(task.key) is task:
            if not task.is_recorded:
                self._recorder.refused(task, error)
            self.gate.fail(task.key, error)

    def _follow_workers(self) -> None:
        self._workers_changed = False
        for address, state in self._registry.workers.items():
            accepting = self.gate.is_running(address) and not state.is_poisoned
            if accepting != state.worker.accepting:
                self._placement.set_accepting(state.worker, accepting)
            if ws := self._scheduler.workers.get(address):
                state.worker.resources = ws.resources
        offers: dict[str, object] = {
            address: (ws.status, dict(ws.resources), self._registry.lack_gpuflow([address]))
            for address, ws in self._scheduler.workers.items()
        }
        if offers != self._offers:
            self._offers = offers
            self._review_restrictions()

    def _review_restrictions(self) -> None:
        # Many tasks have the same restrictions, and Dask's answer costs a walk over the workers.
        answers: dict[Hashable, frozenset[str] | None] = {}
        for key, task in self._restricted.items():
            ts: Any = self._scheduler.tasks[key]  # type: ignore[index]
            restrictions = (ts.worker_restrictions, ts.host_restrictions, (ts.resource_restrictions or {}).items())
            question = (ts.loose_restrictions, *(frozenset(each or ()) for each in restrictions))
            if question not in answers:
                answers[question] = self.gate.allowed_workers(ts)
            has_changed, task.allowed = answers[question] != task.allowed, answers[question]
            if key in self._placement.pending and self._registry.lack_gpuflow(task.allowed):
                self._placement.withdraw(key)
                self.unmanaged.add(ts)
            elif key in self._placement.pending and has_changed:
                self._placement.submit(task, task.ready_s)

    def _retry_fetch(self, dependency: Any, address: str, why: str | None) -> None:
        for ts in dependency.waiters or ():
            task = self.tasks.get(ts.key)
            if (
                task is None
                or task.lease is None
                or task.lease.worker.id != address
                or task.lease.started_s is not None
            ):
                continue
            tries = self._failed_fetches[task.key] = self._failed_fetches.get(task.key, 0) + 1
            if tries >= _FETCH_TRIES:
                message = (
                    f"worker {address} failed {tries} times to receive {dependency.key} for task {task.key}: {why}"
                )
                self.fail_when_ready(task.key, ClusterError(message), is_recorded=False)
            self._loop.call_later(_FIRST_FETCH_PAUSE_S * 2**tries, self._fetch_again, task.lease, dependency.key)

    def _fetch_again(self, lease: Lease, dependency_key: Hashable) -> None:
        if lease.id in self._placement.ledger.leases and lease.started_s is None:
            self.requeue(lease)
            self.gate.free_keys([dependency_key], lease.worker.id)

    def _order_for(self, lease: Lease, order: protocol.Order) -> None:
        if state := self._registry.workers.get(lease.worker.id):
            self.order(state, order)

    def _send_orders(self) -> None:
        for state in self._addressees:
            send_to_worker(self._scheduler, state.worker.id, protocol.pack_orders(self._run_id, state.orders))
            state.orders = []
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
