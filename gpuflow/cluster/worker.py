"""gpuflow on a worker: runs each task under a meter, carries out the scheduler's orders, and reports."""

import asyncio
import contextvars
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import ExitStack, suppress
from typing import Any, assert_never

import psutil
from distributed import Worker, WorkerPlugin

import gpuflow
from gpuflow.access import watching
from gpuflow.cluster import attempt as attempts
from gpuflow.cluster import compat, protocol
from gpuflow.cluster.activity import Watch
from gpuflow.cluster.attempt import Attempt
from gpuflow.cluster.compat.nanny import memory_limit_bytes
from gpuflow.cluster.compat.spill import inputs_left_spilled
from gpuflow.cluster.compat.worker import (
    ExecutionHook,
    check_worker,
    drop_plugin,
    is_cancelled,
    rmm_pool_limit_bytes,
    run_in_helper_threads,
    send_to_scheduler,
)
from gpuflow.cluster.protocol import GrantLease, LeaseOrder, Order, Outcome, Sample, WorkerEvent
from gpuflow.cluster.results import StoredResults
from gpuflow.cluster.standby import StandbyGate
from gpuflow.devices import Backend, Effort, looks_out_of_memory, open_backend
from gpuflow.devices.node import node_limits, ram_used_bytes
from gpuflow.devices.ram.process import read_process_ram, resident_parts
from gpuflow.errors import ClusterError, GpuflowError
from gpuflow.placement import Spillable
from gpuflow.records import MemoryScope, Status
from gpuflow.settings import Settings
from gpuflow.tasks import describe, summarize

logger = logging.getLogger("distributed.gpuflow")

#: Most tasks end sooner than this, and their start then travels with their end.
_START_DELAY_S = 0.1
#: By then Dask has dropped a cancelled task's result.
_RELEASE_DELAY_S = 0.005
#: Tells the driver meter's waiters that the loop lives.
_HEARTBEAT_S = 1.0
#: Dask pauses a worker at this share of its memory limit.
_PAUSE_SHARE = 0.8
#: Of the loop's time, the most that goes on measuring the node's RAM.
_RAM_READING_SHARE = 0.02


class GpuflowWorkerPlugin(WorkerPlugin):
    """What the scheduler sends to every worker, those that join later included."""

    name = protocol.PLUGIN_NAME

    def __init__(self, run_id: str, settings: Settings) -> None:
        self._run_id, self._settings, self._version = run_id, settings, gpuflow.__version__
        self._agent: Agent | None = None

    def setup(self, worker: Worker) -> None:
        try:
            if gpuflow.__version__ != self._version:
                raise ClusterError(f"it has gpuflow {gpuflow.__version__}, and the scheduler {self._version}")
            check_worker(worker)
            self._agent = Agent(worker, self._run_id, self._settings, lambda: drop_plugin(worker, self))
        except Exception as error:
            cause = str(error) if isinstance(error, GpuflowError) else repr(error)
            drop_plugin(worker, self)
            compat.listen(worker, None)
            send_to_scheduler(worker, protocol.pack_events(self._run_id, [protocol.Unusable(cause)], time.time()))

    def teardown(self, worker: Worker) -> None:
        if self._agent:
            self._agent.close()

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if self._agent and (start == "memory" or finish in ("memory", "long-running")):
            self._agent.note_transition(key, start, finish)


class Agent:
    """One run on one worker. All of it runs on the worker's event loop."""

    def __init__(self, worker: Worker, run_id: str, settings: Settings, on_close: Callable[[], None]) -> None:
        self._worker, self._run_id, self._settings, self._on_close = worker, run_id, settings, on_close
        self._loop = asyncio.get_running_loop()
        # A task's context holds its meter, which the loop must not inherit.
        self._context = contextvars.copy_context()
        self._events: list[WorkerEvent] = []
        self._flush_due: asyncio.Handle | None = None
        self._flush_is_urgent = self._is_closed = False
        self._reported_bytes = 0
        self._warned: set[str] = set()
        self._is_placing = settings.mode == "place"
        self._shares_device = False
        #: A result or a task has gone, whose memory a library may have kept.
        self._may_have_cached = False
        self._terms: dict[Hashable, GrantLease] = {}
        self._standby = StandbyGate()
        self._attempts: dict[Hashable, Attempt] = {}
        #: Results that are already counted, between their task's end and their storing.
        self._finished: set[Hashable] = set()
        #: Those of them that lie partly in the next tier, where they would slow every task that uses them.
        self._overflowed: set[Hashable] = set()
        self._watches: dict[Attempt, Watch] = {}
        self._serials = itertools.count()
        self._background: set[asyncio.Task[None]] = set()
        self._had_claims, self._ram_due_s = False, 0.0
        self._last_sample: tuple[Any, ...] = ()

        with ExitStack() as self._undo:  # a start that fails leaves the worker as it was
            self._start()
            self._undo = self._undo.pop_all()

    def _start(self) -> None:
        worker, settings, undo = self._worker, self._settings, self._undo
        self._backend: Backend = open_backend(
            settings.backend,
            worker_name=str(worker.name),
            warn=self._warn,
            kernels=settings.kernels,
            driver_meter=settings.driver_meter,
            pool_limit_bytes=rmm_pool_limit_bytes(worker),
            overflow_folder=worker.local_directory,
        )
        undo.callback(self._backend.close)
        device = self._backend.device
        # Results are received and unspilled in these threads, while tasks run.
        self._backend.exempt_thread()
        run_in_helper_threads(worker, self._backend.exempt_thread)
        is_bounded = device.backend == "cuda" or settings.capacity_of(device.device_id) is not None
        self._stored = StoredResults(
            worker,
            self._backend,
            must_spill=self._is_placing and is_bounded,
            on_change=self._flush_soon,
            warn=self._warn,
        )
        undo.callback(self._stored.close)
        undo.enter_context(watching())
        self._hook = ExecutionHook(worker, self._execute)
        undo.callback(self._hook.remove)
        compat.listen(worker, self._receive)
        undo.callback(compat.listen, worker, None)
        attempts.open_backends.append(self._backend)
        undo.callback(attempts.open_backends.remove, self._backend)
        undo.callback(setattr, self, "_is_closed", True)
        self._send([protocol.Joined(device, self._sample(), node_limits()), protocol.UsedRam(ram_used_bytes(), {})])
        self._flush()
        self._beat()
        self._timer = self._loop.call_later(settings.sample_interval_s, self._tick)

    def close(self) -> None:
        if self._is_closed:
            return
        self._on_close()
        is_worker_closing = self._worker.status.name.startswith("clos")
        self._is_placing = False
        self._standby.open()
        for attempt in self._attempts.values():
            if is_worker_closing:
                attempt.abandon()
            else:
                attempt.lift_limit()
        self._timer.cancel()
        self._heartbeat.cancel()
        with self._undo:
            self._events += [self._sample(), protocol.Detached()]
            self._flush()

    def _fail(self, error: Exception) -> None:
        """A fault of gpuflow's own must cost the run its protection, not its results or this worker."""
        logger.error("gpuflow failed", exc_info=error)
        self._send([protocol.Failed(repr(error))])
        with suppress(Exception):  # its last report may be what fails
            self.close()

    def note_transition(self, key: Hashable, start: str, finish: str) -> None:
        if finish == "memory":
            if key not in self._finished:
                self._stored.note_received(key)
            self._finished.discard(key)
            if key in self._overflowed:
                self._overflowed.remove(key)
                self._stored.evict(key)
            self._hook.drop_run_spec(key)
        elif start == "memory":
            self._stored.note_gone(key)
            self._may_have_cached = True
        elif attempt := self._attempts.get(key):
            self._report(protocol.Seceded(attempt.terms.lease_id))

    # Running tasks

    async def _execute(self, ts: Any, execute: Callable[[], Awaitable[Any]]) -> Any:
        key = ts.key
        if self._standby.holds(key):
            await self._standby.wait(key)
            if is_cancelled(ts) or self._worker.status.name != "running":  # Dask would not start it now
                return self._hook.rescheduling(key)
        if self._is_closed:  # since Dask chose to run it, so nobody would answer its meter
            return self._hook.rescheduling(key)
        terms = self._terms.pop(key, None)
        if terms is None and self._is_placing:  # it was sent before gpuflow attached, or its lease was taken back
            return self._hook.rescheduling(key)
        try:
            terms = terms or self._terms_for_recording(ts)
            attempt = Attempt(next(self._serials), ts.run_spec, terms, self._backend, self._report_from_thread)
        except Exception as error:
            self._fail(error)
            return await execute()
        attempt.shares_device = self._shares_device
        if terms.device_ids:
            for other in self._attempts.values():
                if other.device_ids:
                    other.had_co_tenants = attempt.had_co_tenants = True
        self._attempts[key] = attempt
        self._events.append(protocol.Started(attempt.serial, terms.lease_id, key, attempt.queued_at))
        if self._flush_due is None:
            self._flush_due = self._loop.call_later(_START_DELAY_S, self._flush, context=self._context)
        try:
            if not self._hook.runs_in_thread(ts):
                event = await execute()
            elif terms.overflowing_inputs:
                for input_key in terms.overflowing_inputs:  # one that has just been fetched lies on the device
                    self._stored.evict(input_key)
                with self._hook.substituted(ts, attempt), inputs_left_spilled():
                    event = await execute()
            else:
                with self._hook.substituted(ts, attempt):
                    event = await execute()
        except asyncio.CancelledError:  # a closing worker does this before it tears its plugins down
            attempt.abandon()
            raise
        finally:
            del self._attempts[key]
            self._watches.pop(attempt, None)
        if self._is_closed:
            attempt.close()
            return event
        self._may_have_cached = True
        if terms.limit_bytes is not None and not terms.external:  # a program's lease may shrink without its knowing
            self._standby.note_end(terms.kind, attempt.meter.limit_bytes)
        if attempt.started_at is None and self._could_not_unspill(ts, attempt, event):
            event = self._hook.rescheduling(key)
        cancelled = is_cancelled(ts)
        try:
            self._events.append(self._outcome(attempt, event, was_cancelled=cancelled))
        except Exception as error:
            self._warn(f"an attempt could not be measured: {error!r}")
            self._events.append(Outcome(attempt.serial, "lost", attempt.queued_at, time.time()))
        if attempt.poisoned:
            self._events.append(protocol.Poisoned(key if attempt.had_co_tenants else None))
        # Dask sends its own message from this coroutine's done-callback. So the report leaves in the same packet, and
        # just ahead: the ledger and the models know before any dependent is placed.
        self._loop.call_soon(self._flush, context=self._context)
        if cancelled:
            self._flush_later()  # its result is about to be dropped
        return event

    def _terms_for_recording(self, ts: Any) -> GrantLease:
        description = describe(ts.run_spec, {dependency.key: dependency.nbytes or 0 for dependency in ts.dependencies})
        device_ids = () if description.devices == 0 else (self._backend.device.device_id,)
        has_slot = not self._attempts and not description.external
        return GrantLease(
            ts.key,
            None,
            None,
            description.paths,
            device_ids,
            has_slot,
            description.external,
            kind=description.kind.name,
        )

    def _could_not_unspill(self, ts: Any, attempt: Attempt, event: Any) -> bool:
        text = self._hook.error_text(event)
        if not (text and attempt.terms.lease_id and self._hook.runs_in_thread(ts) and looks_out_of_memory(text)):
            return False
        attempt.refused_by_device, attempt.restart_reason = True, f"its inputs could not be brought back: {text}"
        return attempt.backend == "cuda"

    def _outcome(self, attempt: Attempt, event: Any, *, was_cancelled: bool) -> Outcome:
        if not self._hook.succeeded(event):
            error = attempt.restart_reason or attempt.error_text or self._hook.error_text(event)
            return attempt.outcome(
                "cancelled" if was_cancelled else self._failure(attempt, event), error, has_returned=False
            )
        if was_cancelled:
            return attempt.outcome("cancelled", has_returned=True)
        retained_bytes = attempt.live_bytes + attempt.meter.overflow_bytes
        if attempt.meter.overflow_bytes:
            self._overflowed.add(attempt.terms.key)
        outcome = attempt.outcome("ok", has_returned=True)
        device_bytes, is_guess = self._stored.note_result(
            attempt.terms.key, event.value, retained_bytes, attempt.hidden_result_bytes
        )
        self._finished.add(attempt.terms.key)
        result = protocol.ResultSize(device_bytes, summarize(event.value, event.nbytes), is_guess)
        return outcome._replace(output_bytes=event.nbytes, result=result)

    def _failure(self, attempt: Attempt, event: Any) -> Status:
        if attempt.refused_by_device or (attempt.refused_by_meter and attempt.restart_reason is None):
            return "oom"
        return "restarted" if attempt.restart_reason or self._hook.was_rescheduled(event) else "error"

    # Orders

    def _receive(self, run: str, orders: bytes) -> None:
        try:
            for order in protocol.unpack_orders(orders) if run == self._run_id else ():
                self._obey(order)
        except Exception as error:
            self._fail(error)

    def _obey(self, order: Order) -> None:
        match order:
            case GrantLease(key, lease_id) if key in self._attempts:
                # It was cancelled and submitted again. Dask resumes the old thread, which has its own lease.
                self._report(protocol.Returned(lease_id))
            case GrantLease():
                self._terms[order.key] = order
                if order.standby:
                    self._standby.hold(order)
            case protocol.PromoteLease(lease_id):
                self._standby.open(lease_id)
            case protocol.CancelTask(key, lease_id):
                if attempt := self._attempt_of(lease_id):
                    attempt.cancel()
                else:
                    self._drop_terms(key, lease_id)
                    self._report(protocol.Returned(lease_id))
            case protocol.RevokeLease(key, lease_id):
                if self._drop_terms(key, lease_id):
                    self._report(protocol.Returned(lease_id, key if self._hook.take_back(key) else None))
            case protocol.SpillResults():
                self._in_background(self._spill(order))
            case protocol.ShareDevice(is_shared):
                self._shares_device = is_shared
                for attempt in self._attempts.values():
                    attempt.shares_device |= is_shared
                self._flush_soon()
            case protocol.Detach():
                self.close()
            case _:
                if attempt := self._attempt_of(order.lease_id):
                    self._steer(attempt, order)

    def _steer(self, attempt: Attempt, order: LeaseOrder) -> None:
        match order:
            case protocol.GrowLease():
                attempt.grow(order.limit_bytes)
            case protocol.OverflowLease():
                attempt.overflow(order.limit_bytes)
            case protocol.RestoreLease():
                attempt.restore(order.limit_bytes)
            case protocol.TrimLease() if attempt.meter.scope is MemoryScope.PROCESS:
                self._in_background(self._trim_without_cache(order))
            case protocol.TrimLease():
                self._report(protocol.Trimmed(order.lease_id, attempt.trim(order.floor_bytes)))
            case protocol.RestartTask():
                attempt.restart(order.reason)
            case protocol.RefuseMemory():
                attempt.refuse(order.error)
            case _:
                assert_never(order)

    async def _trim_without_cache(self, order: protocol.TrimLease) -> None:
        await self._release_caches(Effort.LIBRARIES)
        if attempt := self._attempt_of(order.lease_id):
            self._report(protocol.Trimmed(order.lease_id, attempt.trim(order.floor_bytes)))

    async def _spill(self, order: protocol.SpillResults) -> None:
        before_bytes, spillable = self._resident_bytes(), Spillable.NOTHING
        try:
            spillable = await self._stored.spill(
                order.target_bytes, order.keep, self._release_caches, thorough=order.thorough
            )
        except Exception as error:
            self._warn(f"spilling failed: {error!r}")
        self._report(protocol.Spilled(spillable, max(0, before_bytes - self._resident_bytes())))

    def _attempt_of(self, lease_id: int) -> Attempt | None:
        return next((each for each in self._attempts.values() if each.terms.lease_id == lease_id), None)

    def _drop_terms(self, key: Hashable, lease_id: int) -> bool:
        self._standby.open(lease_id)
        return key in self._terms and self._terms[key].lease_id == lease_id and bool(self._terms.pop(key))

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        task = self._loop.create_task(work, context=self._context.copy())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def _release_caches(self, effort: Effort) -> int:
        """Returns what is resident then. On a GPU it may wait for kernels or a library's lock, as the loop must not."""
        if effort is Effort.POOLS and not self._cached_bytes():
            effort = Effort.LIBRARIES
        if self._backend.device.backend == "cuda":
            await asyncio.to_thread(self._backend.release_caches, effort)
        else:
            self._backend.release_caches(effort)
            await asyncio.sleep(0)
        return self._resident_bytes()

    # Reports

    def _beat(self) -> None:
        self._backend.beat()
        self._heartbeat = self._loop.call_later(_HEARTBEAT_S, self._beat)

    def _tick(self) -> None:
        interval_s = self._settings.sample_interval_s * self._hook.heartbeat_slowdown()
        if self._shares_device:  # its workers' figures add up only if they are of one moment
            # To the multiple of the interval on the wall clock that is nearest to one interval from now.
            interval_s = 1.5 * interval_s - (time.time() + interval_s / 2) % interval_s
        self._timer = self._loop.call_later(interval_s, self._tick)
        try:
            self._review()
        except Exception as error:
            self._timer.cancel()
            self._fail(error)

    def _review(self) -> None:
        sample = self._sample()
        self._watch_attempts()
        self._report_ram()
        if self._may_have_cached and sample.held_bytes is not None and not self._has_users_beside_pools():
            self._may_have_cached = False
            self._in_background(self._release_caches(Effort.LIBRARIES))
        if self._attempts or sample[1:] != self._last_sample:
            self._last_sample = sample[1:]
            self._events.append(sample)
        self._flush()

    def _watch_attempts(self) -> None:
        for attempt in self._attempts.values():
            if (lease_id := attempt.terms.lease_id) is None:
                continue
            if attempt.device_ids and (held_bytes := attempt.overdraft_bytes()):
                self._events.append(protocol.Overdrew(lease_id, held_bytes))
            watch, meter = self._watches.setdefault(attempt, Watch()), attempt.meter
            activity = watch.look(attempt, self._settings.probe_patience_s)
            observed = protocol.Observed(lease_id, activity, meter.peak_bytes, meter.scope, meter.overflow_bytes)
            if observed != watch.reported or observed.overflow_bytes:
                watch.reported = observed
                self._events.append(observed)

    def _sample(self) -> Sample:
        reading, on_gpu = self._backend.read(), self._backend.device.backend == "cuda"
        on_device = [attempt for attempt in self._attempts.values() if attempt.device_ids]
        used_bytes = self._backend.resident_bytes() + sum(attempt.live_bytes for attempt in on_device)
        return Sample(
            time.time(),
            used_bytes,
            reading.free_bytes,
            reading.held_bytes,
            self._host_room_bytes() if on_gpu else None,
            reading.power_w,
            reading.utilisation,
            reading.energy_j,
            reading.extra,
            *(read_process_ram() or ()),
        )

    def _host_room_bytes(self) -> int | None:
        limit_bytes = memory_limit_bytes(self._worker)
        return int(_PAUSE_SHARE * limit_bytes - psutil.Process().memory_info().rss) if limit_bytes else None

    def _report_ram(self) -> None:
        """Only where leases claim RAM. Without a cgroup it takes a walk over the node's processes."""
        has_claims = self._backend.device.backend == "cuda" or any(each.program for each in self._attempts.values())
        if (
            not (self._is_placing and (has_claims or self._had_claims))
            or (began_s := time.monotonic()) < self._ram_due_s
        ):
            return
        leased = {lease_id: each for each in self._attempts.values() if (lease_id := each.terms.lease_id) is not None}
        held_bytes = resident_parts({lease_id: attempt.meter.ram_bytes for lease_id, attempt in leased.items()})
        self._events.append(protocol.UsedRam(ram_used_bytes(), held_bytes))
        self._had_claims, self._ram_due_s = has_claims, began_s + (time.monotonic() - began_s) / _RAM_READING_SHARE

    def _resident_bytes(self) -> int:
        return self._backend.resident_bytes() + self._cached_bytes()

    def _cached_bytes(self) -> int:
        """CuPy's pools are free room while only this process's CuPy tasks could want it, and are taken otherwise."""
        has_pools = self._is_placing and self._backend.device.backend == "cuda"
        if has_pools and (self._shares_device or self._has_users_beside_pools()):
            return self._backend.cached_bytes(is_shared=self._shares_device)
        return 0

    def _has_users_beside_pools(self) -> bool:
        return any(each.needs_more_than_pools for each in self._attempts.values())

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._report_from_thread(protocol.Warned(message))

    def _report_from_thread(self, event: WorkerEvent) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._report, event, context=self._context)

    def _report(self, event: WorkerEvent) -> None:
        self._events.append(event)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_is_urgent:
            self._flush_is_urgent = True
            self._loop.call_soon_threadsafe(self._flush, context=self._context)

    def _flush_later(self) -> None:
        self._loop.call_later(_RELEASE_DELAY_S, self._flush, context=self._context)

    def _flush(self) -> None:
        self._flush_is_urgent = False
        if self._flush_due is not None:
            self._flush_due.cancel()
            self._flush_due = None
        if self._is_closed:
            return
        events, self._events = self._events, []
        resident_bytes = self._resident_bytes()
        may_promote = not any(attempt.is_blocked for attempt in self._attempts.values())
        if lease_id := self._standby.promote(resident_bytes - self._reported_bytes, may_promote=may_promote):
            events.append(protocol.Promoted(lease_id))
        if resident_bytes != self._reported_bytes or self._stored.has_moves:
            self._reported_bytes = resident_bytes
            events.insert(0, protocol.Resident(resident_bytes, *self._stored.take_moves()))
        if events:
            self._send(events)

    def _send(self, events: list[WorkerEvent]) -> None:
        send_to_scheduler(self._worker, protocol.pack_events(self._run_id, events, time.time()))
