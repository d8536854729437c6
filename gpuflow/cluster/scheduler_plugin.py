"""gpuflow on the scheduler: one run, from attaching to sealing the store."""

import asyncio
import dataclasses
import logging
import pickle
import time
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, NamedTuple

from distributed import Scheduler, SchedulerPlugin

from gpuflow.cluster import dashboard, dask_internals
from gpuflow.cluster.calibrated import Calibrated
from gpuflow.cluster.dispatcher import Dispatcher
from gpuflow.cluster.enlistment import Enlistment, detach_straggler, poll
from gpuflow.cluster.fleet import Fleet, Member
from gpuflow.cluster.interference import Interference
from gpuflow.cluster.jobs import Job, job_for
from gpuflow.cluster.learning import Learning
from gpuflow.cluster.messages import FINAL_SNAPSHOT_TOPIC, PLUGIN_NAME
from gpuflow.cluster.objective import Objective
from gpuflow.cluster.preparation import Preparation
from gpuflow.cluster.recorder import Recorder
from gpuflow.cluster.reports import Reports
from gpuflow.cluster.scaling import Scaler
from gpuflow.errors import ClusterError, GpuflowWarning
from gpuflow.placement import Placement, Policy
from gpuflow.records import Row
from gpuflow.settings import Settings
from gpuflow.store import History, StoreWriter, new_run_id

logger = logging.getLogger("distributed.gpuflow")

_TICK_S = 0.25
#: Dask changes some things about workers without a word, so they are looked at again every so many ticks.
_TICKS_PER_REVIEW = 8
_MOST_WARNINGS = 100
_SAMPLES_AWAITED = 20
_PREPARATION_PATIENCE_S = 0.3


class Holder(NamedTuple):
    #: None where the scheduler itself holds the run, as after a preload.
    client_id: str | None
    gives_way: bool


class GpuflowPlugin(SchedulerPlugin):
    name = PLUGIN_NAME

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        writer: StoreWriter,
        history: History | None,
        calibrated: Calibrated,
    ) -> None:
        self.scheduler, self.settings, self.writer, self._calibrated = scheduler, settings, writer, calibrated
        self.run_id = new_run_id()
        #: By the handle of each `Run`.
        self.holders: dict[str, Holder] = {}
        self.warnings: dict[str, None] = {}
        self._loop = asyncio.get_running_loop()
        self._began_s = time.monotonic()
        self._stopping: asyncio.Task[None] | None = None
        self._chores: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._withdraw_dashboard: Callable[[], None] | None = None
        self._ticks = 0
        self._is_abandoned = False
        #: In `record` mode, the tasks that Dask has sent to workers.
        self._recorded_jobs: dict[Hashable, Job] = {}

        self.learning = Learning(
            history, settings.risk, calibrated, on_learned=self._wake_from_thread, warn=self.warn_from_thread
        )
        policy = Policy(
            settings.probe_patience_s,
            settings.stall_timeout_s,
            settings.wait_for_capacity,
            settings.sharing == "learned",
        )
        self.placement = Placement(self.learning, policy)
        self.recorder = Recorder(writer, self.run_id)
        self.fleet = Fleet(settings, self.placement, self.recorder)
        self._enlistment = Enlistment(scheduler, self.fleet, self.placement, self.warn)
        self._objective = Objective(scheduler, settings, self.placement, self.fleet, self.recorder)
        self._preparation = Preparation(self.learning, self.fleet.backends, self._wake_from_thread)
        self.dispatcher: Dispatcher | None = None
        if settings.mode == "place":
            self.dispatcher = Dispatcher(
                scheduler,
                self.run_id,
                self.placement,
                self.fleet,
                self.recorder,
                self._preparation,
                is_answer_near=self.learning.is_first_fit_near,
                warn=self.warn,
                on_fault=self._give_up,
            )
        self._interference: Interference | None = None
        if self.dispatcher and settings.sharing == "learned":
            self._interference = Interference(
                self.placement,
                settings.store,
                history,
                on_loop=self._call_from_thread,
                on_learned=self._wake_from_thread,
                warn=self.warn_from_thread,
            )
        self._scaler: Scaler | None = None
        if self.dispatcher:
            self._scaler = Scaler(scheduler, settings, self.placement, self.learning, self.fleet, history, self.warn)
        self._reports = Reports(
            scheduler,
            self.placement,
            self.fleet,
            self.recorder,
            self.learning,
            self.dispatcher,
            job_of=(self.dispatcher.jobs if self.dispatcher else self._recorded_jobs).get,
            warn=self.warn,
            on_poisoned=self._replace_worker,
            observers=[each.observe for each in (self._objective, self._interference, self._scaler) if each],
        )
        dask_internals.listen(scheduler, self._receive)
        scheduler.add_plugin(self, name=PLUGIN_NAME)

    # The run

    @property
    def is_open(self) -> bool:
        return self._stopping is None

    async def stop(self, outcome: str | None) -> None:
        """Detach and seal the store. The outcome is None for a run that never began."""
        if self._stopping is None:
            if self.dispatcher:
                self.dispatcher.close()
            self._stopping = self._loop.create_task(self._stop(outcome))
        await asyncio.shield(self._stopping)

    async def flush(self) -> None:
        self.recorder.journal_running()
        ended, awaiting = set(self.recorder.awaiting_energy), self.recorder.awaiting_energy
        await poll(lambda: ended.isdisjoint(awaiting), _SAMPLES_AWAITED * self.settings.sample_interval_s)
        await asyncio.to_thread(self.writer.flush, seal=True)

    def seal_before_death(self) -> None:
        """For a signal handler, which may call it from any thread."""
        if self.is_open:
            self.recorder.event("run_ended", "interrupted", outcome="interrupted")
        self.writer.close()

    def snapshot(self) -> dict[str, Any]:
        recorder, backlog = self.recorder, self.placement.backlog
        return {
            "run_id": self.run_id,
            "store": self.settings.store,
            "mode": self.settings.mode,
            "elapsed_s": time.monotonic() - self._began_s,
            "waiting": len(backlog),
            "running": sum(map(len, recorder.running.values())),
            "leases": len(self.placement.ledger.leases),
            "attempts": dict(recorder.statuses),
            "growths": self._reports.growths,
            "spilled_bytes": self._reports.spilled_bytes,
            "wait_reasons": dict(backlog.count_by_reason()),
            "devices": self.fleet.describe(),
            "functions": [dataclasses.asdict(totals) for totals in recorder.functions.values()],
        }

    def warn(self, message: str) -> None:
        """Once: in the store, in the scheduler's log, and as a `GpuflowWarning` in every client."""
        if message in self.warnings or len(self.warnings) >= _MOST_WARNINGS:
            return
        self.warnings[message] = None
        self.recorder.event("warning", message)
        logger.info("gpuflow: %s", message)
        self.scheduler.log_event("warn", {"message": pickle.dumps(message), "category": pickle.dumps(GpuflowWarning)})

    def warn_from_thread(self, message: str) -> None:
        self._call_from_thread(self.warn, message)

    async def begin(self, run_row: Row) -> None:
        if not self.dispatcher:
            for ts in [ts for ws in self.scheduler.workers.values() for ts in ws.processing]:
                self._note_sent(ts)
        await self._enlistment.enlist(self.run_id, self.settings)
        if not self.is_open:
            raise ClusterError("gpuflow failed while attaching; the scheduler's log has the cause")
        for member in self.fleet.members.values():
            if error := self._objective.lack_of_watts(member):
                raise error
        if interference := self._interference:
            await poll(lambda: interference.is_prepared, _PREPARATION_PATIENCE_S)
        self.writer.append("runs", {**run_row, "run_id": self.run_id, "source": "live", "started_at": time.time()})
        try:
            samples = self.recorder.recent_samples
            self._withdraw_dashboard = dashboard.publish(self.scheduler, self.snapshot, lambda: list(samples))
        except Exception as error:
            self.warn(f"the dashboard page could not be added: {error!r}")
        if self.dispatcher:
            self.dispatcher.gate.adopt_waiting()
            gpus = [device for device in self.placement.ledger.devices.values() if device.backend == "cuda"]
            if any(sum(worker.threads for worker in gpu.workers) == 1 for gpu in gpus):
                self.warn("a GPU with one worker thread cannot be shared; start workers with threads_per_worker=8")
        self._tick()

    async def _stop(self, outcome: str | None) -> None:
        if self._timer:
            self._timer.cancel()
        if self._withdraw_dashboard:
            self._withdraw_dashboard()
        self.learning.close()
        self._preparation.close()
        if self._interference:
            self._interference.close()
        if self._scaler:
            self._scaler.close()
        try:
            if outcome != "scheduler_closed":
                await self._enlistment.dismiss()
        except (OSError, TimeoutError) as error:
            logger.info("gpuflow could not reach a worker while detaching: %r", error)
        dask_internals.listen(self.scheduler, partial(detach_straggler, self.scheduler))
        if outcome:
            self.recorder.close(outcome)
            self.scheduler.log_event(FINAL_SNAPSHOT_TOPIC, self.snapshot())
        try:
            await asyncio.to_thread(self.writer.close)
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            self.writer.close()
        self.scheduler.plugins.pop(PLUGIN_NAME, None)

    def _give_up(self, error: Exception) -> None:
        """A fault of gpuflow's own must cost the run its protection, not its results."""
        logger.error("gpuflow failed", exc_info=error)
        self.warn(f"gpuflow failed and has detached, so tasks now run as on stock Dask: {error!r}")
        self._start_chore(self.stop("failed"))
        self._enlistment.abandon()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_S, self._tick)
        self._ticks += 1
        try:
            self._review()
        except Exception as error:
            self._give_up(error)

    def _review(self) -> None:
        self.recorder.journal_running()
        self._objective.review()
        self._enlistment.review()
        if self._scaler and self.is_open:
            self._scaler.review()
        dispatcher = self.dispatcher
        if dispatcher and dispatcher.jobs and self._ticks % _TICKS_PER_REVIEW == 0:
            dispatcher.note_workers_changed()
            if error := self._enlistment.dead_end():
                dispatcher.fail_waiting(error)
        # What a dead client fired and forgot still runs under gpuflow.
        has_work = (dispatcher and dispatcher.jobs) or any(self.recorder.running.values())
        if self._is_abandoned and not self.holders and not has_work:
            self._start_chore(self.stop("client_left"))

    # Dask's hooks

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == finish or self._stopping:
            return
        try:
            if dispatcher := self.dispatcher:
                if finish == "no-worker":
                    ts = self.scheduler.tasks[key]
                    dispatcher.note_ready(job_for(ts, self._reports.results, time.time()), ts)
                elif start == "processing" or (start == "no-worker" and finish != "processing"):
                    dispatcher.note_gone(key)
            elif finish == "processing":
                self._note_sent(self.scheduler.tasks[key])
            elif start == "processing" and finish == "memory":
                self._recorded_jobs.pop(key, None)
            if finish == "forgotten":
                self._reports.results.pop(key, None)
                if dispatcher:
                    dispatcher.forget(key)
                elif key in self._recorded_jobs:  # it may have started just as it was cancelled
                    self._loop.call_later(
                        _TICK_S * _TICKS_PER_REVIEW, self._drop_recorded_job, self._recorded_jobs[key]
                    )
        except Exception as error:
            self._give_up(error)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._enlistment.expect(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        try:
            member = self.fleet.members.get(worker)
            self._enlistment.forget(worker)
            if self.dispatcher:
                self.dispatcher.note_workers_changed()
                if member and len(sharers := self.fleet.on(member.worker.device)) == 1:
                    self.dispatcher.order(sharers[0], "share", False)
        except Exception as error:
            self._give_up(error)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for handle in [handle for handle, holder in self.holders.items() if holder.client_id == client]:
            del self.holders[handle]
            self._is_abandoned = True

    def log_event(self, topic: str, msg: Any) -> None:
        if self.dispatcher and isinstance(msg, dict) and msg.get("action") == "worker-status-change":
            self.dispatcher.note_workers_changed()

    async def before_close(self) -> None:
        await self.stop("scheduler_closed")

    # Workers

    def _receive(
        self, worker: str, run: str, events: list[Any], sent_at: float, resident: tuple[Any, ...] | None = None
    ) -> None:
        if run != self.run_id or worker not in self.scheduler.workers:
            return
        try:
            if self._stopping:
                detach_straggler(self.scheduler, worker, run, events)
            member = self.fleet.members.get(worker) or (self._greet(worker, *events[0]) if events else None)
            if member is None:
                return
            member.clock.note_report(sent_at, time.time())
            if resident:
                self.placement.set_resident(member.worker, *resident)
            for name, *arguments in events:
                if name != "joined":
                    getattr(self._reports, name)(member, *arguments)
            if self.dispatcher:
                self.dispatcher.wake()
        except Exception as error:
            self._give_up(error)

    def _greet(self, address: str, *first_event: Any) -> Member | None:
        member = self._enlistment.greet(address, *first_event)
        if self.dispatcher and not self._stopping:
            self.dispatcher.gate.hasten(address)
            self.dispatcher.note_workers_changed()
        if member is None:
            return None
        self._calibrated.note_device(member.worker.device)
        if self._enlistment.is_complete and (error := self._objective.lack_of_watts(member)):
            self.warn(str(error))
        if self.dispatcher and len(sharers := self.fleet.on(member.worker.device)) > 1:
            for sharer in sharers:
                self.dispatcher.order(sharer, "share", True)
        return member

    def _replace_worker(self, member: Member) -> None:
        address = member.worker.id
        self.warn(f"an illegal memory access has left worker {address} unable to use its GPU, so it is being restarted")

        async def replace() -> None:
            await asyncio.sleep(_TICK_S)  # lets the tasks that it took down report
            stimulus_id = f"gpuflow-poisoned-{time.time()}"
            if (ws := self.scheduler.workers.get(address)) and ws.nanny:
                await self.scheduler.restart_workers([address], on_error="return", stimulus_id=stimulus_id)
            elif ws:
                await self.scheduler.remove_worker(address, expected=True, stimulus_id=stimulus_id)

        self._start_chore(replace())

    def _note_sent(self, ts: Any) -> None:
        job = self._recorded_jobs[ts.key] = job_for(ts, self._reports.results, time.time())
        if job.description.paths:
            self._preparation.holds(job)

    def _drop_recorded_job(self, job: Job) -> None:
        if self._recorded_jobs.get(job.key) is job:
            del self._recorded_jobs[job.key]

    def _start_chore(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def _wake_from_thread(self) -> None:
        self._call_from_thread(self._wake)

    def _wake(self) -> None:
        if self.dispatcher:
            self.dispatcher.wake()
        else:
            self._preparation.take_prepared(time.time())

    def _call_from_thread(self, function: Callable[..., object], *arguments: object) -> None:
        try:
            self._loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            logger.debug("The scheduler's loop has closed")
