"""gpuflow on a worker: runs each task under a meter, carries out the scheduler's orders, and reports."""

import asyncio
import contextvars
import dataclasses
import itertools
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from types import FrameType
from typing import Any

import psutil
from distributed import Worker, WorkerPlugin

import gpuflow
from gpuflow import errors
from gpuflow.cluster import dask_internals, running
from gpuflow.cluster.activity import Watch
from gpuflow.cluster.dask_internals import WorkerTap
from gpuflow.cluster.messages import OP, PLUGIN_NAME, Sample, Terms, sendable
from gpuflow.cluster.outcomes import outcome_of
from gpuflow.cluster.running import Attempt
from gpuflow.cluster.stored import StoredResults
from gpuflow.devices import Backend, Effort, looks_out_of_memory, open_backend
from gpuflow.placement import Spillable
from gpuflow.records import MemoryScope
from gpuflow.settings import Settings
from gpuflow.tasks import describe

#: Most tasks end sooner than this, and their start then travels with their end.
_START_DELAY_S = 0.1
_RELEASE_DELAY_S = 0.005
_HEARTBEAT_S = 1.0
#: Dask pauses a worker at this share of its memory limit.
_HOST_SHARE = 0.8


class GpuflowWorkerPlugin(WorkerPlugin):
    """What the scheduler sends to every worker, those that join later included."""

    name = PLUGIN_NAME

    def __init__(self, run_id: str, settings: Settings) -> None:
        self._run_id, self._settings, self._version = run_id, settings, gpuflow.__version__
        self._agent: Agent | None = None

    def setup(self, worker: Worker) -> None:
        try:
            if gpuflow.__version__ != self._version:
                raise errors.ClusterError(f"it has gpuflow {gpuflow.__version__}, and the scheduler {self._version}")
            dask_internals.check_worker(worker)
            self._agent = Agent(worker, self._run_id, self._settings)
        except Exception as error:
            cause = str(error) if isinstance(error, errors.GpuflowError) else repr(error)
            dask_internals.listen(worker, None)
            events = [("unusable", sendable(cause))]
            worker.batched_send({"op": OP, "run": self._run_id, "events": events, "sent_at": time.time()})

    def teardown(self, worker: Worker) -> None:
        if self._agent:
            self._agent.close()

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if self._agent and (start == "memory" or finish in ("memory", "long-running")):
            self._agent.note_transition(key, start, finish)


class Agent:
    def __init__(self, worker: Worker, run_id: str, settings: Settings) -> None:
        self._worker, self._run_id, self._settings = worker, run_id, settings
        self._loop = asyncio.get_running_loop()
        # A task's context holds its meter, which the loop must not inherit.
        self._context = contextvars.copy_context()
        self._events: list[tuple[Any, ...]] = []
        self._flush_due: asyncio.Handle | None = None
        self._flush_is_urgent = self._is_closed = False
        self._reported_bytes = 0
        self._warned: set[str] = set()
        self._is_placing = settings.mode == "place"
        self._shares_device = False
        #: A result or a task has gone, whose memory a library may have kept.
        self._may_have_cached = False
        self._terms: dict[Hashable, Terms] = {}
        self._attempts: dict[Hashable, Attempt] = {}
        #: Results that are already counted, between their task's end and their storing.
        self._finished: set[Hashable] = set()
        self._watches: dict[Attempt, Watch] = {}
        self._serials = itertools.count()
        self._background: set[asyncio.Task[None]] = set()
        self._last_sample: tuple[Any, ...] = ()

        self._backend: Backend = open_backend(
            settings.backend,
            worker_name=str(worker.name),
            warn=self._warn,
            kernels=settings.kernels,
            driver_meter=settings.driver_meter,
            pool_limit_bytes=dask_internals.rmm_pool_limit_bytes(worker),
        )
        device = self._backend.device
        if device.backend == "cuda":
            # Results are received and unspilled in these threads, while tasks run.
            self._backend.exempt_thread()
            for name in ("offload", "actor"):
                worker.executors[name].submit(self._backend.exempt_thread)
        is_bounded = device.backend == "cuda" or settings.capacity_of(device.device_id) is not None
        self._stored = StoredResults(
            worker,
            self._backend,
            must_spill=self._is_placing and is_bounded,
            on_change=self._flush_soon,
            warn=self._warn,
        )
        self._tap = WorkerTap(worker, self._execute)
        for key in worker.state.tasks:
            self._tap.drop_run_spec(key)
        dask_internals.listen(worker, self._obey)
        running.open_backends.append(self._backend)
        self._events.insert(0, ("joined", dataclasses.asdict(device), tuple(self._sample())))
        self._flush()
        self._timer = self._loop.call_later(settings.sample_interval_s, self._tick)
        self._beat()

    def close(self) -> None:
        is_worker_closing = self._worker.status.name.startswith("clos")
        self._is_placing = False
        for attempt in self._attempts.values():
            if is_worker_closing:
                attempt.abandon()
            else:
                attempt.lift_limit()
        self._events += [("sampled", tuple(self._sample())), ("detached",)]
        self._flush()
        self._is_closed = True
        self._timer.cancel()
        self._heartbeat.cancel()
        self._tap.remove()
        self._stored.close()
        dask_internals.listen(self._worker, None)
        running.open_backends.remove(self._backend)
        self._backend.close()

    def note_transition(self, key: Hashable, start: str, finish: str) -> None:
        if finish == "memory":
            if key not in self._finished:
                self._stored.note_received(key)
            self._finished.discard(key)
            self._tap.drop_run_spec(key)
        elif start == "memory":
            self._stored.note_gone(key)
            self._may_have_cached = True
        elif attempt := self._attempts.get(key):
            self._report("seceded", attempt.terms.lease_id)

    # Running tasks

    async def _execute(self, ts: Any, execute: Callable[[], Awaitable[Any]]) -> Any:
        key = ts.key
        terms = self._terms.pop(key, None)
        if terms is None:
            if self._is_placing:  # it was sent before gpuflow attached, or its lease was taken back
                return self._tap.rescheduling(key)
            terms = self._terms_for_recording(ts)
        attempt = Attempt(key, ts.run_spec, terms, self._backend, self._report_from_thread)
        attempt.shares_device = self._shares_device
        if terms.device_ids:
            for other in self._attempts.values():
                if other.device_ids:
                    other.had_company = attempt.had_company = True
        self._attempts[key] = attempt
        serial, began_at = next(self._serials), time.time()
        self._events.append(("started", serial, terms.lease_id, key, began_at))
        if self._flush_due is None:
            self._flush_due = self._loop.call_later(_START_DELAY_S, self._flush, context=self._context)
        try:
            if self._tap.runs_in_thread(ts):
                with self._tap.substituted(ts, attempt):
                    event = await execute()
            else:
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
        if attempt.started_at is None and self._could_not_unspill(ts, attempt, event):
            event = self._tap.rescheduling(key)
        cancelled = ts.state == "cancelled"
        try:
            outcome = outcome_of(attempt, event, self._stored, cancelled=cancelled, span=(began_at, time.time()))
            self._events.append(("ended", serial, tuple(outcome)))
            if outcome.status == "ok":
                self._finished.add(key)
        except Exception as error:
            self._warn(f"an attempt could not be measured: {error!r}")
            self._events.append(("ended", serial, None))
        if attempt.poisoned:
            self._events.append(("poisoned", key if attempt.had_company else None))
        # Dask sends its own message from this coroutine's done-callback. So the report leaves in the same packet, and
        # just ahead: the ledger and the models know before any dependent is placed.
        self._loop.call_soon(self._flush, context=self._context)
        if cancelled:
            self._flush_later()  # its result is about to be dropped
        return event

    def _terms_for_recording(self, ts: Any) -> Terms:
        description = describe(ts.run_spec, {dependency.key: dependency.nbytes or 0 for dependency in ts.dependencies})
        device_ids = () if description.devices == 0 else (self._backend.device.device_id,)
        has_slot = not self._attempts and not description.external
        return Terms(None, None, description.paths, device_ids, has_slot, description.external)

    def _could_not_unspill(self, ts: Any, attempt: Attempt, event: Any) -> bool:
        text = getattr(event, "exception_text", None)
        if not (text and attempt.terms.lease_id and self._tap.runs_in_thread(ts) and looks_out_of_memory(text)):
            return False
        attempt.out_of_memory, attempt.restart_reason = True, f"its inputs could not be brought back: {text}"
        return attempt.backend == "cuda"

    # Orders

    def _obey(self, run: str, orders: list[tuple[Any, ...]]) -> None:
        if run == self._run_id:
            for name, *arguments in orders:
                getattr(self, f"_on_{name}")(*arguments)

    def _on_grant(self, key: Hashable, *terms: Any) -> None:
        if key in self._attempts:
            # It was cancelled and submitted again. Dask resumes the old thread, which has its own lease.
            self._report("returned", Terms(*terms).lease_id, False)
        else:
            self._terms[key] = Terms(*terms)

    def _on_grow(self, key: Hashable, lease_id: int, limit_bytes: int) -> None:
        if attempt := self._attempt_of(key, lease_id):
            attempt.grow(limit_bytes)

    def _on_trim(self, key: Hashable, lease_id: int, floor_bytes: int) -> None:
        async def trim_without_cache() -> None:
            await self._release_caches(Effort.LIBRARIES)
            if attempt := self._attempt_of(key, lease_id):
                self._report("trimmed", lease_id, attempt.trim(floor_bytes))

        if attempt := self._attempt_of(key, lease_id):
            if attempt.meter.scope is MemoryScope.PROCESS:
                self._in_background(trim_without_cache())
            else:
                self._report("trimmed", lease_id, attempt.trim(floor_bytes))

    def _on_restart(self, key: Hashable, lease_id: int, reason: str) -> None:
        if attempt := self._attempt_of(key, lease_id):
            attempt.restart(reason)

    def _on_refuse(self, key: Hashable, lease_id: int, error_type: str, message: str, abort: bool) -> None:
        if attempt := self._attempt_of(key, lease_id):
            attempt.refuse(getattr(errors, error_type)(message))
            if abort:
                attempt.meter.abort()

    def _on_cancel(self, key: Hashable, lease_id: int) -> None:
        if attempt := self._attempt_of(key, lease_id):
            attempt.cancel()
        else:
            self._drop_terms(key, lease_id)
            self._report("returned", lease_id, False)

    def _on_revoke(self, key: Hashable, lease_id: int) -> None:
        if self._drop_terms(key, lease_id):
            self._report("returned", lease_id, self._tap.take_back(key))

    def _on_spill(self, target_bytes: int, keep: tuple[Hashable, ...], thorough: bool) -> None:
        async def spill() -> None:
            before_bytes, spillable = self._resident_bytes(), Spillable.NOTHING
            try:
                spillable = await self._stored.spill(target_bytes, keep, self._release_caches, thorough=thorough)
            except Exception as error:
                self._warn(f"spilling failed: {error!r}")
            self._report("spilled", int(spillable), max(0, before_bytes - self._resident_bytes()))

        self._in_background(spill())

    def _on_share(self, shares_device: bool) -> None:
        self._shares_device = shares_device
        for attempt in self._attempts.values():
            attempt.shares_device |= shares_device
        self._flush_soon()

    def _on_detach(self) -> None:
        self._is_placing = False
        for attempt in self._attempts.values():
            attempt.lift_limit()
        self._terms.clear()

    def _attempt_of(self, key: Hashable, lease_id: int) -> Attempt | None:
        attempt = self._attempts.get(key)
        return attempt if attempt and attempt.terms.lease_id == lease_id else None

    def _drop_terms(self, key: Hashable, lease_id: int) -> bool:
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
        interval_s = self._settings.sample_interval_s * self._tap.crowding()
        if self._shares_device:  # its workers' figures add up only if they are of one moment
            interval_s = 1.5 * interval_s - (time.time() + interval_s / 2) % interval_s
        self._timer = self._loop.call_later(interval_s, self._tick)
        sample = self._sample()
        self._watch_attempts(sys._current_frames() if self._attempts else {})
        if self._may_have_cached and sample.held_bytes is not None and not self._has_users_beside_pools():
            self._may_have_cached = False
            self._in_background(self._release_caches(Effort.LIBRARIES))
        if self._attempts or sample[1:] != self._last_sample:
            self._last_sample = sample[1:]
            self._events.append(("sampled", tuple(sample)))
        self._flush()

    def _watch_attempts(self, frames: dict[int, FrameType]) -> None:
        for attempt in self._attempts.values():
            if (lease_id := attempt.terms.lease_id) is None:
                continue
            if attempt.device_ids and (held_bytes := attempt.overdraft_bytes()):
                self._events.append(("overdrew", lease_id, held_bytes))
            watch = self._watches.setdefault(attempt, Watch())
            activity = watch.look(attempt, frames, self._settings.probe_patience_s)
            state = (int(activity), attempt.meter.peak_bytes, int(attempt.meter.scope))
            if state != watch.reported:
                watch.reported = state
                self._events.append(("observed", lease_id, *state))
        frames.clear()  # this thread's own frame is among them, and a cycle would keep the tasks' arrays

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
        )

    def _host_room_bytes(self) -> int:
        room_bytes = _HOST_SHARE * psutil.virtual_memory().available
        if limit_bytes := self._worker.memory_manager.memory_limit:
            room_bytes = min(room_bytes, _HOST_SHARE * limit_bytes - psutil.Process().memory_info().rss)
        return int(room_bytes)

    def _resident_bytes(self) -> int:
        return self._backend.resident_bytes() + self._cached_bytes()

    def _cached_bytes(self) -> int:
        """CuPy's pools are free room while only this process's CuPy tasks could want it, and are taken otherwise."""
        if self._is_placing and (self._shares_device or self._has_users_beside_pools()):
            return self._backend.cached_bytes(is_shared=self._shares_device)
        return 0

    def _has_users_beside_pools(self) -> bool:
        return any(each.needs_more_than_pools for each in self._attempts.values())

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._report_from_thread("warned", sendable(message))

    def _report_from_thread(self, *event: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._report, *event, context=self._context)

    def _report(self, *event: Any) -> None:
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
        report: dict[str, Any] = {"op": OP, "run": self._run_id, "events": self._events, "sent_at": time.time()}
        resident_bytes = self._resident_bytes()
        if resident_bytes != self._reported_bytes or self._stored.has_moves:
            self._reported_bytes = resident_bytes
            report["resident"] = (resident_bytes, *self._stored.take_moves())
        elif not self._events:
            return
        self._events = []
        self._worker.batched_send(report)
