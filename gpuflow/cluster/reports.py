"""What the scheduler does with each event that a worker reports."""

import time
from collections.abc import Callable, Hashable
from typing import Any

from distributed import Scheduler

from gpuflow.cluster.dispatcher import Dispatcher
from gpuflow.cluster.fleet import Fleet, Member
from gpuflow.cluster.jobs import Job, Result
from gpuflow.cluster.learning import Learning
from gpuflow.cluster.messages import Outcome, Sample
from gpuflow.cluster.recorder import Execution, Recorder
from gpuflow.placement import Activity, Lease, Placement, Spillable
from gpuflow.records import MemoryScope, Row

#: A refused allocation can be of any size. This many times the device says as much, and does not skew the model.
_LARGEST_LOWER_BOUND = 2


class Reports:
    def __init__(
        self,
        scheduler: Scheduler,
        placement: Placement,
        fleet: Fleet,
        recorder: Recorder,
        learning: Learning,
        dispatcher: Dispatcher | None,
        *,
        job_of: Callable[[Hashable], Job | None],
        warn: Callable[[str], None],
        on_poisoned: Callable[[Member], None],
        observers: list[Callable[[Row], None]],
    ) -> None:
        self._scheduler, self._placement, self._fleet, self._recorder = scheduler, placement, fleet, recorder
        self._learning, self._dispatcher = learning, dispatcher
        self._job_of, self._warn, self._on_poisoned = job_of, warn, on_poisoned
        self._observers = observers
        self._leases = placement.ledger.leases
        #: What the latest attempt of each key gave, while Dask knows the key.
        self.results: dict[Hashable, Result] = {}
        self.growths = self.spilled_bytes = 0

    def started(self, member: Member, serial: int, lease_id: int | None, key: Hashable, at: float) -> None:
        lease, at = self._lease(lease_id), at + member.clock.offset_s
        job = lease.task if lease else self._job_of(key)
        if lease:
            self._placement.started(lease, max(lease.granted_s, time.monotonic() - max(0.0, time.time() - at)))
        if isinstance(job, Job):
            member.executions[serial] = self._recorder.started(job, lease, member.worker.id, member.info, at)

    def ended(self, member: Member, serial: int, fields: tuple[Any, ...] | None) -> None:
        if (execution := member.executions.pop(serial, None)) is None:
            return
        work_s = None
        if fields is None:
            self._recorder.lost(execution, "it could not be measured")
        else:
            status, error, started_at, ended_at, *rest = fields
            offset_s = member.clock.offset_s
            outcome = Outcome(status, error, started_at + offset_s, ended_at + offset_s, *rest)
            work_s = self._conclude(member, execution, outcome)
        if lease := execution.lease:
            self.growths += lease.growths
            self._placement.ended(lease, time.monotonic(), work_s)

    def returned(self, member: Member, lease_id: int, requeue: bool) -> None:
        """The lease's task never started."""
        if lease := self._lease(lease_id):
            self._placement.ended(lease, time.monotonic())
            if requeue and self._dispatcher:
                self._dispatcher.requeue(lease)

    def blocked(self, member: Member, lease_id: int, held_bytes: int, wanted_bytes: int) -> None:
        if lease := self._lease(lease_id):
            self._placement.blocked(lease, held_bytes, wanted_bytes, time.monotonic())

    def trimmed(self, member: Member, lease_id: int, size_bytes: int | None) -> None:
        if lease := self._lease(lease_id):
            self._placement.trimmed(lease, size_bytes)

    def overdrew(self, member: Member, lease_id: int, held_bytes: int) -> None:
        if lease := self._lease(lease_id):
            self._placement.overdrew(lease, held_bytes)

    def observed(self, member: Member, lease_id: int, activity: int, peak_bytes: int | None, scope: int) -> None:
        if lease := self._lease(lease_id):
            self._placement.observed(lease, Activity(activity), peak_bytes, time.monotonic())
            self._placement.set_scope(lease, MemoryScope(scope))

    def seceded(self, member: Member, lease_id: int | None) -> None:
        if lease := self._lease(lease_id):
            self._placement.seceded(lease)

    def spilled(self, member: Member, spillable: int, size_bytes: int) -> None:
        self._placement.spilled(member.worker, Spillable(spillable), time.monotonic())
        if size_bytes:
            self.spilled_bytes += size_bytes
            self._recorder.event("spill", None, member.worker.id, member.info.device_id, bytes=size_bytes)

    def sampled(self, member: Member, fields: tuple[Any, ...]) -> None:
        self._fleet.note_sample(member, Sample(fields[0] + member.clock.offset_s, *fields[1:]))

    def detached(self, member: Member) -> None:
        member.has_detached = True

    def warned(self, member: Member, message: str) -> None:
        self._warn(message)

    def poisoned(self, member: Member, suspect_key: Hashable | None) -> None:
        """An illegal access fails every task of its process, and nothing tells which of them made it."""
        for lease in member.worker.leases.values():
            if lease.started_s is not None:
                self._placement.suspect(lease.task)
        if suspect_key is not None and (job := self._job_of(suspect_key)):
            self._placement.suspect(job)
        if not member.is_poisoned:
            member.is_poisoned = True
            self._placement.set_accepting(member.worker, False)
            self._on_poisoned(member)

    def _conclude(self, member: Member, execution: Execution, outcome: Outcome) -> float | None:
        """Record and learn. Returns the run time of a success."""
        job, lease = execution.job, execution.lease
        if outcome.peak_is_lower_bound and outcome.peak_bytes and not member.worker.device.soft:
            most_bytes = _LARGEST_LOWER_BOUND * member.worker.reach_bytes
            outcome = outcome._replace(peak_bytes=min(outcome.peak_bytes, most_bytes))
        row = self._recorder.ended(execution, outcome)
        for observe in self._observers:
            observe(row)
        duration_s: float = row["duration_s"]
        self._learning.observe(job, execution.backend, outcome, duration_s, lease.estimate if lease else None)
        if outcome.status == "ok":
            if job.key in self._scheduler.tasks:
                is_guess = bool(outcome.rare and outcome.rare["size_guessed"])
                self.results[job.key] = Result(execution.id, outcome.output_device_bytes, outcome.summary, is_guess)
            return duration_s
        if lease and self._dispatcher and outcome.rare and outcome.rare["device_refused"] and outcome.status == "oom":
            self._placement.observed(lease, Activity.BUSY, outcome.peak_bytes, time.monotonic())
            error = self._placement.out_of_memory(lease, outcome.error or "")
            if error and job.reruns_itself:
                self._dispatcher.doom(job.key, error, is_recorded=True)
        return None

    def _lease(self, lease_id: int | None) -> Lease | None:
        return None if lease_id is None else self._leases.get(lease_id)
