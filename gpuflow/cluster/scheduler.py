"""The scheduler plugin: one run, from attaching to sealing the store. Dask's and the workers' events come in here."""

import asyncio
import dataclasses
import logging
import pickle
import time
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, NamedTuple, assert_never

from distributed import Scheduler, SchedulerPlugin

from gpuflow.cluster import compat, dashboard, protocol
from gpuflow.cluster.calibrated import Calibrations
from gpuflow.cluster.compat.scheduler import replace_worker
from gpuflow.cluster.dispatcher import Dispatcher
from gpuflow.cluster.fitting import Fitter
from gpuflow.cluster.interference import Interference
from gpuflow.cluster.objective import Objective
from gpuflow.cluster.prediction import LivePredictor, Preparation
from gpuflow.cluster.protocol import FINAL_SNAPSHOT_TOPIC, PLUGIN_NAME, Outcome
from gpuflow.cluster.recorder import OpenRecord, Recorder
from gpuflow.cluster.registry import WorkerRegistry, detach_straggler, poll
from gpuflow.cluster.scaling import Scaler
from gpuflow.cluster.task import KnownResult, ReadyTask, ready_task
from gpuflow.cluster.waiting import DaskQueue, placed_wait_reasons
from gpuflow.cluster.worker_state import WorkerState
from gpuflow.errors import ClusterError, GpuflowWarning
from gpuflow.placement import Activity, Lease, Placement, Policy
from gpuflow.records import Row
from gpuflow.settings import Settings
from gpuflow.store import History, StoreWriter, new_run_id
from gpuflow.tasks import SharedArguments, redact_text

logger = logging.getLogger("distributed.gpuflow")

#: Well within the second of records that a kill may lose.
_TICK_S = 0.25
#: Dask changes some things about workers without a word, so they are looked at again every so many ticks.
_TICKS_PER_REVIEW = 8
#: Warnings that name a worker or a task could otherwise flood every client.
_MOST_WARNINGS = 100
#: A flush waits this many intervals for the sample that tells its attempts' energy.
_SAMPLES_AWAITED = 20
#: Attaching waits this long for the history's advice on sharing, which the first tasks would otherwise go without.
_ADVICE_PATIENCE_S = 0.3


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
        calibrations: Calibrations,
    ) -> None:
        self.scheduler, self.settings, self.writer, self._calibrations = scheduler, settings, writer, calibrations
        self.run_id = new_run_id()
        #: By the handle of each `Run`.
        self.holders: dict[str, Holder] = {}
        self.warnings: dict[str, None] = {}
        self._loop = asyncio.get_running_loop()
        self._began_s = time.monotonic()
        self._stopping: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._finish_page: Callable[[str], None] | None = None
        self._ticks = 0
        self._is_abandoned = self._has_failed = False
        #: In `record` mode, the tasks that Dask has sent to workers.
        self._recorded_tasks: dict[Hashable, ReadyTask] = {}
        self._dask_queue = DaskQueue(scheduler, time.time()) if settings.mode == "record" else None

        #: What the latest attempt of each key gave, while Dask knows the key.
        self._results: dict[Hashable, KnownResult] = {}
        self._shared_arguments = SharedArguments()
        self._growths = self._spilled_bytes = 0

        self._fitter = fitter = Fitter(self._wake_from_thread, self.warn_from_thread)
        self.predictor = LivePredictor(history, settings.risk, calibrations, fitter, self.warn)
        learns_sharing = settings.sharing == "learned"
        policy = Policy(
            settings.probe_patience_s,
            settings.stall_timeout_s,
            settings.wait_for_capacity,
            learns_sharing,
            stands_by=True,
        )
        self.placement = placement = Placement(self.predictor, policy)
        self.recorder = recorder = Recorder(writer, self.run_id)
        self.registry = registry = WorkerRegistry(scheduler, settings, placement, recorder, self.warn)
        self._objective = Objective(scheduler, settings, placement, registry, recorder)
        self._preparation = Preparation(self.predictor, registry.backends, self._wake_from_thread)
        # These are None in `record` mode.
        self.dispatcher: Dispatcher | None = None
        self._scaler: Scaler | None = None
        self._interference: Interference | None = None
        if settings.mode == "place":
            self.dispatcher = Dispatcher(
                scheduler, self.run_id, placement, registry, recorder, self._preparation, self.warn, self._give_up
            )
            self._scaler = Scaler(scheduler, settings, placement, self.predictor, registry, history, self.warn)
            if learns_sharing:
                self._interference = Interference(
                    placement, settings.store, history, fitter, self._call_from_thread, self.warn_from_thread
                )
        self._tasks = self.dispatcher.tasks if self.dispatcher else self._recorded_tasks
        compat.listen(scheduler, self._receive)
        scheduler.add_plugin(self, name=PLUGIN_NAME)

    # The run

    @property
    def is_open(self) -> bool:
        return self._stopping is None

    async def stop(self, outcome: str | None) -> None:
        """Detach and seal the store. The outcome is None for a run that never began."""
        if self._stopping is None:
            self._stopping = self._loop.create_task(self._stop(outcome and ("failed" if self._has_failed else outcome)))
            self.registry.dismiss_workers(self.run_id)
            if self.dispatcher:
                self.dispatcher.close()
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
        recorder = self.recorder
        waiting = self._dask_queue.wait_reasons() if self._dask_queue else placed_wait_reasons(self.placement)
        return {
            "run_id": self.run_id,
            "store": self.settings.store,
            "mode": self.settings.mode,
            "elapsed_s": time.monotonic() - self._began_s,
            "waiting": waiting.total(),
            "running": sum(map(len, recorder.running.values())),
            "leases": len(self.placement.ledger.leases),
            "attempts": dict(recorder.statuses),
            "growths": self._growths,
            "spilled_bytes": self._spilled_bytes,
            "wait_reasons": dict(waiting),
            "devices": self.registry.devices.describe(),
            "functions": [dataclasses.asdict(totals) for totals in recorder.functions.values()],
        }

    def warn(self, message: str) -> None:
        """Once: in the store, in the scheduler's log, and as a `GpuflowWarning` in every client."""
        if (message := redact_text(message)) in self.warnings or len(self.warnings) >= _MOST_WARNINGS:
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
        await self.registry.attach_workers(self.run_id)
        if not self.is_open:
            raise ClusterError("gpuflow failed while attaching; the scheduler's log has the cause")
        for state in self.registry.workers.values():
            if error := self._objective.lack_of_watts(state):
                raise error
        if interference := self._interference:
            await poll(lambda: interference.is_prepared, _ADVICE_PATIENCE_S)
        self.recorder.run(run_row)
        try:
            samples = self.recorder.recent_samples
            self._finish_page = dashboard.publish(self.scheduler, self.snapshot, lambda: list(samples))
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
        self._fitter.close()
        self._preparation.close()
        if self._scaler:
            self._scaler.close()
        if outcome != "scheduler_closed" and not self._has_failed:
            await self.registry.await_last_reports()
        compat.listen(self.scheduler, partial(detach_straggler, self.scheduler))
        if outcome:
            self.recorder.close(outcome)
            self.scheduler.log_event(FINAL_SNAPSHOT_TOPIC, pickle.dumps(self.snapshot()))
        if self._finish_page:
            self._finish_page(outcome or "failed")
        try:
            await asyncio.to_thread(self.writer.close)
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            self.writer.close()
        if self.writer.lost_records:
            await asyncio.sleep(_TICK_S)  # Dask batches the warning, which should reach clients before this ends
        if self.scheduler.plugins.get(PLUGIN_NAME) is self:
            self.scheduler.remove_plugin(PLUGIN_NAME)

    def _give_up(self, error: Exception) -> None:
        """A fault of gpuflow's own must cost the run its protection, not its results."""
        logger.error("gpuflow failed", exc_info=error)
        had_failed, self._has_failed = self._has_failed, True
        if self.dispatcher and self._timer and self.is_open and not had_failed:
            self.warn(f"gpuflow failed and has detached, so tasks now run one to a device, unrecorded: {error!r}")
            self.registry.dismiss_workers(self.run_id)
            self.dispatcher.give_up()
        else:
            self.warn(f"gpuflow failed and has detached, so tasks now run as on stock Dask: {error!r}")
            self._in_background(self.stop("failed"))
            self.registry.abandon()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_S, self._tick)
        self._ticks += 1
        try:
            self._review()
        except Exception as error:
            self._give_up(error)

    def _review(self) -> None:
        if self.dispatcher and self.dispatcher.unmanaged:
            self.dispatcher.wake()
        if not self._has_failed:
            self._review_parts()
        # What a dead client fired and forgot still runs under gpuflow.
        if self._is_abandoned and not self.holders and not self._has_work():
            self._in_background(self.stop("client_left"))

    def _has_work(self) -> bool:
        dispatcher = self.dispatcher
        has_tasks = dispatcher and (dispatcher.tasks or dispatcher.unmanaged)
        return bool(has_tasks or (not self._has_failed and any(self.recorder.running.values())))

    def _review_parts(self) -> None:
        self.recorder.journal_running()
        self._objective.review()
        self.registry.review()
        if self._scaler and self.is_open:
            self._scaler.review()
        dispatcher = self.dispatcher
        if dispatcher and dispatcher.tasks and self._ticks % _TICKS_PER_REVIEW == 0:
            dispatcher.note_workers_changed()
            if error := self.registry.dead_end():
                dispatcher.fail_waiting(error)

    # Dask's hooks

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == finish or self._stopping:
            return
        try:
            if self._dask_queue:
                self._dask_queue.note_transition(key, finish, time.time())
            if dispatcher := self.dispatcher:
                if finish == "no-worker" and self._has_failed:
                    dispatcher.unmanaged.add(self.scheduler.tasks[key])
                    dispatcher.wake()
                elif finish == "no-worker":
                    ts = self.scheduler.tasks[key]
                    dispatcher.note_ready(self._ready_task(ts), ts)
                elif start == "processing" or (start == "no-worker" and finish != "processing"):
                    dispatcher.note_gone(key)
                elif start == "memory":
                    self._note_released(key)
            elif finish == "processing":
                self._note_sent(self.scheduler.tasks[key])
            elif start == "processing" and finish == "memory":
                self._recorded_tasks.pop(key, None)
            if finish == "forgotten":
                self._results.pop(key, None)
                if dispatcher:
                    dispatcher.forget(key)
                elif key in self._recorded_tasks:  # it may have started just as it was cancelled
                    self._loop.call_later(
                        _TICK_S * _TICKS_PER_REVIEW, self._drop_recorded_task, self._recorded_tasks[key]
                    )
        except Exception as error:
            self._give_up(error)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.registry.expect(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        if self._has_failed:
            return
        try:
            state = self.registry.workers.get(worker)
            self.registry.forget(worker)
            if self.dispatcher:
                self.dispatcher.note_workers_changed()
                if state and len(sharers := self.registry.devices.on(state.worker.device)) == 1:
                    self.dispatcher.order(sharers[0], protocol.ShareDevice(False))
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

    def _receive(self, worker: str, run: str, events: bytes, sent_at: float) -> None:
        if worker not in self.scheduler.workers:
            return
        try:
            if self._stopping or self._has_failed or run != self.run_id:
                detach_straggler(self.scheduler, worker, run, events)
            if self._has_failed or run != self.run_id:
                return
            if state := self.registry.workers.get(worker):
                state.clock.note_report(sent_at, time.time())
            for event in protocol.unpack_events(events):
                if state:
                    self._handle(state, event)
                elif isinstance(event, protocol.Joined | protocol.Unusable):
                    state = self._greet(worker, event)
            if self.dispatcher:
                self.dispatcher.wake()
        except Exception as error:
            self._give_up(error)

    def _handle(self, state: WorkerState, event: protocol.WorkerEvent) -> None:
        match event:
            case protocol.Started():
                self._start_attempt(state, event)
            case Outcome():
                self._end_attempt(state, event)
            case protocol.Resident(size_bytes, arrived, left):
                self.placement.set_resident(state.worker, size_bytes, arrived, left)
            case protocol.UsedRam(size_bytes, held_bytes):
                self.placement.set_used_ram(state.worker, size_bytes)
                for each in state.worker.leases.values():
                    self.placement.holds_ram(each, held_bytes.get(each.id, 0))
            case protocol.Sample():
                self.registry.devices.note_sample(state, event._replace(at=event.at + state.clock.offset_s))
            case protocol.Spilled(spillable, size_bytes):
                self.placement.spilled(state.worker, spillable, time.monotonic())
                if size_bytes:
                    self._spilled_bytes += size_bytes
                    if state.info.backend == "cuda":
                        self.placement.set_used_ram(state.worker, state.worker.node.used_ram_bytes + size_bytes)
                    self.recorder.event("spill", None, state.worker.id, state.info.device_id, bytes=size_bytes)
            case protocol.Poisoned(suspect_key):
                self._replace_worker(state, suspect_key)
            case protocol.Warned(message):
                self.warn(message)
            case protocol.Failed(cause):
                raise ClusterError(f"on worker {state.worker.id}: {cause}")
            case protocol.Detached():
                state.has_detached = True
            case protocol.Joined() | protocol.Unusable():
                pass  # a worker that joins while the run starts is given the plugin twice
            case _:
                if lease := self._lease(event.lease_id):  # its worker may have been given up on meanwhile
                    self._update_lease(lease, event)

    def _update_lease(self, lease: Lease, event: protocol.LeaseEvent) -> None:
        placement, now_s = self.placement, time.monotonic()
        match event:
            case protocol.Returned():
                placement.ended(lease, now_s)
                if event.forgotten_key is not None and self.dispatcher:
                    self.dispatcher.requeue(lease)
            case protocol.Promoted():
                placement.promoted(lease, now_s)
            case protocol.Blocked():
                placement.overflowed(lease, event.overflow_bytes, now_s)
                placement.blocked(lease, event.held_bytes, event.wanted_bytes, now_s)
            case protocol.Trimmed():
                placement.trimmed(lease, event.size_bytes)
            case protocol.Overdrew():
                placement.overdrew(lease, event.held_bytes)
            case protocol.Observed():
                placement.observed(lease, event.activity, event.peak_bytes, now_s)
                placement.set_scope(lease, event.scope)
                placement.overflowed(lease, event.overflow_bytes, now_s)
            case protocol.Seceded():
                placement.seceded(lease)
            case _:
                assert_never(event)

    def _start_attempt(self, state: WorkerState, event: protocol.Started) -> None:
        lease, at = self._lease(event.lease_id), event.at + state.clock.offset_s
        task = lease.task if lease else self._tasks.get(event.key)
        if lease:
            self.placement.started(lease, max(lease.granted_s, time.monotonic() - max(0.0, time.time() - at)))
        if isinstance(task, ReadyTask):
            if self._dask_queue and (wait := self._dask_queue.remove(task.key)):
                task.wait_reason, task.ready_at = wait
            state.records[event.serial] = self.recorder.started(task, lease, state.worker.id, state.info, at)

    def _end_attempt(self, state: WorkerState, outcome: Outcome) -> None:
        if (record := state.records.pop(outcome.serial, None)) is None:
            return
        task, lease, work_s = record.task, record.lease, None
        if outcome.status == "lost":
            self.recorder.lost(record, "it could not be measured")
        else:
            row = self._record_and_learn(state, record, outcome)
            work_s = row["duration_s"] if outcome.status == "ok" else None
        if outcome.result and task.key in self.scheduler.tasks:
            self._results[task.key] = KnownResult(record.id, outcome.result, state.worker.id)
        if lease is None:
            return
        verdict = None
        if outcome.status == "oom" and outcome.refused_by_device:
            self.placement.observed(lease, Activity.BUSY, row["peak_bytes"], time.monotonic())
            verdict = self.placement.out_of_memory(lease, outcome.error or "")
        if self.dispatcher and (verdict or outcome.deserves_retry):
            self.dispatcher.retry(lease, verdict)
        self._growths += lease.growths
        self.placement.ended(lease, time.monotonic(), work_s)

    def _record_and_learn(self, state: WorkerState, record: OpenRecord, outcome: Outcome) -> Row:
        offset_s = state.clock.offset_s
        outcome = outcome._replace(started_at=outcome.started_at + offset_s, ended_at=outcome.ended_at + offset_s)
        row = {**self.recorder.ended(record, outcome), "usage": outcome.usage}
        self.predictor.observe(row, record.lease.estimate if record.lease else None)
        for learner in (self._objective, self._interference, self._scaler):
            if learner:
                learner.observe(row)
        return row

    def _lease(self, lease_id: int | None) -> Lease | None:
        return None if lease_id is None else self.placement.ledger.leases.get(lease_id)

    def _greet(self, address: str, event: protocol.Joined | protocol.Unusable) -> WorkerState | None:
        state = self.registry.greet(address, event)
        if self.dispatcher and not self._stopping:
            self.dispatcher.gate.shorten_batch_interval(address)
            self.dispatcher.note_workers_changed()
        if state is None:
            return None
        self._calibrations.note_device(state.worker.device)
        if self.registry.is_complete and (error := self._objective.lack_of_watts(state)):
            self.warn(str(error))
        if self.dispatcher and len(sharers := self.registry.devices.on(state.worker.device)) > 1:
            for sharer in sharers:
                self.dispatcher.order(sharer, protocol.ShareDevice(True))
        return state

    def _replace_worker(self, state: WorkerState, suspect_key: Hashable | None) -> None:
        suspects = [lease.task for lease in state.worker.leases.values() if lease.started_s is not None]
        for task in filter(None, [*suspects, self._tasks.get(suspect_key)]):
            self.placement.suspect(task)
        if state.is_poisoned:
            return
        state.is_poisoned, address = True, state.worker.id
        self.placement.set_accepting(state.worker, False)
        self.warn(f"an illegal memory access has left worker {address} unable to use its GPU, so it is being restarted")

        async def replace() -> None:
            await asyncio.sleep(_TICK_S)  # lets the tasks that it took down report
            await replace_worker(self.scheduler, address)

        self._in_background(replace())

    def _ready_task(self, ts: Any) -> ReadyTask:
        """Tasks that become ready in one turn of the loop share what is read from their arguments."""
        shared, was_empty = self._shared_arguments, not self._shared_arguments
        task = ready_task(ts, self._results, shared, time.time())
        if was_empty and shared:
            self._loop.call_soon(shared.clear)
        return task

    def _note_released(self, key: Hashable) -> None:
        result = self._results.get(key)
        if result and result.size.device_bytes and (worker := self.placement.ledger.workers.get(result.worker)):
            self.placement.released(worker, key, result.size.device_bytes)

    def _note_sent(self, ts: Any) -> None:
        task = self._recorded_tasks[ts.key] = self._ready_task(ts)
        if task.description.paths:
            self._preparation.hold(task)

    def _drop_recorded_task(self, task: ReadyTask) -> None:
        if self._recorded_tasks.get(task.key) is task:
            del self._recorded_tasks[task.key]

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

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
