"""Holding the scheduler's ready tasks, changing its workers, and adding a page to its server."""

import asyncio
import math
import pickle
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any

import dask.config
from distributed import Client, Scheduler, Worker, WorkerPlugin, active_memory_manager
from distributed.core import Status
from tornado import web
from tornado.routing import PathMatches

from gpuflow.cluster.compat import missing_from, override, require, stimulus_id
from gpuflow.cluster.compat.client import CLIENT_NAMES
from gpuflow.cluster.compat.worker import WORKER_METHODS, WORKER_MODULE_NAMES
from gpuflow.cluster.protocol import BATCH_S, PLUGIN_NAME
from gpuflow.tasks import check_graph_api

_METHODS = (
    "is_rootish(ts)",
    "decide_worker_non_rootish(ts)",
    "bulk_schedule_unrunnable_after_adding_worker(ws)",
    "stimulus_task_erred(key, worker)",
    "_check_unrunnable_task_timeouts(timestamp)",
    "_reschedule(key, stimulus_id)",
    "_transition_no_worker_erred(cause, exception)",
    "transition",
    "transitions(recommendations, stimulus_id)",
    "valid_workers(ts)",
    "worker_send",
    "handle_worker_status_change",
    "register_worker_plugin(idempotent)",
    "remove_replica",
    "adaptive_target",
    "restart_workers(on_error, stimulus_id)",
    "remove_worker(expected, stimulus_id)",
)
_STATE = (
    "handlers",
    "stream_comms",
    "stream_handlers",
    "unrunnable",
    "queued",
    "running",
    "worker_plugins",
    "no_workers_timeout",
    "validate",
)
_STEALING = ("steal_time_ratio(ts)", "key_stealable", "remove_key_from_stealable")
_MODULE_NAMES = ("distributed.active_memory_manager:RetireWorker", "distributed.shuffle._core:ShuffleSpec(disk)")
_USUAL_BATCH_S = 0.005
#: Dask keeps the last 1,000 batches to each worker, with their tasks. Short tasks go out in far larger batches here.
_LOGGED_BATCHES = 50
_POLL_S = 0.05
#: Dask would try for ever to move a result that cannot be serialised, and retire no other worker meanwhile.
_MOVING_TIMEOUT_S = 120.0


def check_scheduler(scheduler: Scheduler) -> None:
    missing = missing_from(scheduler, _METHODS + _STATE) + missing_from(None, _MODULE_NAMES) + check_graph_api()
    if stealing := scheduler.extensions.get("stealing"):
        missing += missing_from(stealing, _STEALING)
    require(missing)


def check_classes() -> None:
    """As much as can be told without a cluster."""
    owned = ((Scheduler, _METHODS), (Worker, WORKER_METHODS), (Client, CLIENT_NAMES))
    missing = [name for owner, names in owned for name in missing_from(owner, names)]
    require(missing + missing_from(None, _MODULE_NAMES + WORKER_MODULE_NAMES) + check_graph_api())


def send_to_worker(scheduler: Scheduler, address: str, message: dict[str, Any]) -> None:
    """On the stream of Dask's own messages, and in order with them."""
    if address in scheduler.workers:
        scheduler.worker_send(address, message)


def requeue(scheduler: Scheduler, key: Any, address: str) -> None:
    scheduler._reschedule(key, address, stimulus_id=stimulus_id())


async def add_worker_plugin(scheduler: Scheduler, plugin: WorkerPlugin) -> None:
    await scheduler.register_worker_plugin(None, pickle.dumps(plugin), PLUGIN_NAME, idempotent=False)


def remove_worker_plugin(scheduler: Scheduler) -> None:
    """From those that new workers get. Dask's own way would wait for every worker's answer, a frozen one's too."""
    scheduler.worker_plugins.pop(PLUGIN_NAME, None)


class SchedulerGate:
    """Holds every ready task in the state `no-worker` until it is admitted."""

    def __init__(
        self,
        scheduler: Scheduler,
        on_worker_ready: Callable[[], None],
        on_failed_fetch: Callable[..., None],
        lacks_room: Callable[[], bool],
    ) -> None:
        self._scheduler: Any = scheduler
        self._admitted: dict[Hashable, Any] = {}
        #: The tasks whose next error is not final.
        self.pardoned: set[Hashable] = set()
        #: The waiting tasks that no worker could take at the last look.
        self._unplaceable: set[Any] = set()
        self._undo = undo = ExitStack()
        check_timeouts, task_erred = scheduler._check_unrunnable_task_timeouts, scheduler.stimulus_task_erred
        adaptive_target = scheduler.adaptive_target

        def note_worker(ws: object) -> dict[Hashable, str]:
            on_worker_ready()
            return {}

        def time_out_only_the_unplaceable(timestamp: float, **kwargs: Any) -> Any:
            self._renew_placeable(timestamp)
            return check_timeouts(timestamp, **kwargs)

        def catch_failed_fetch(key: Any, worker: str, **message: Any) -> Any:
            # Stock Dask ignores this error, and the tasks that need the key then wait for ever.
            if (ts := scheduler.tasks.get(key)) is not None and ts.state == "memory":
                on_failed_fetch(ts, worker, message.get("exception_text"))
            elif ts is not None and key in self.pardoned and ts.run_id == message.get("run_id"):
                ts.retries += 1
            return task_erred(key=key, worker=worker, **message)

        def count_only_usable_threads(target_duration: float | None = None) -> int:
            with ExitStack() as restore:
                for ws in scheduler.workers.values() if lacks_room() else ():
                    restore.callback(setattr, ws, "nthreads", ws.nthreads)
                    ws.nthreads = min(ws.nthreads, max(len(ws.processing), 1))
                return int(adaptive_target(target_duration))

        override(undo, scheduler, "adaptive_target", count_only_usable_threads)
        undo.callback(scheduler.handlers.__setitem__, "adaptive_target", scheduler.handlers["adaptive_target"])
        scheduler.handlers["adaptive_target"] = count_only_usable_threads
        override(undo, scheduler, "is_rootish", lambda ts: False)
        override(undo, scheduler, "decide_worker_non_rootish", lambda ts: self._admitted.get(ts.key))
        override(undo, scheduler, "bulk_schedule_unrunnable_after_adding_worker", note_worker)
        override(undo, scheduler, "_check_unrunnable_task_timeouts", time_out_only_the_unplaceable)
        override(undo, scheduler, "stimulus_task_erred", catch_failed_fetch)
        if stealing := scheduler.extensions.get("stealing"):
            override(undo, stealing, "steal_time_ratio", lambda ts: (None, None))
            for ts in list(stealing.key_stealable):
                stealing.remove_key_from_stealable(ts)

    def shorten_batch_interval(self, address: str) -> None:
        stream = self._scheduler.stream_comms[address]
        stream.interval = BATCH_S
        _limit_message_log(stream, _LOGGED_BATCHES)

    def adopt_waiting(self) -> None:
        """Pass the tasks that were ready before the gate through it."""
        self._redo([*self._scheduler.queued, *self._scheduler.unrunnable])

    def remove(self) -> None:
        self._undo.close()
        for stream in self._scheduler.stream_comms.values():
            stream.interval = _USUAL_BATCH_S
            _limit_message_log(stream, sys.maxsize)
        if self._scheduler.status.name == "running":
            self._redo(self._scheduler.unrunnable)

    def allowed_workers(self, ts: Any) -> frozenset[str] | None:
        """Paused workers count, unless the restriction is loose: a task must not be refused for the lack of one."""
        scheduler, running = self._scheduler, self._scheduler.running
        if len(running) < len(scheduler.workers) and not ts.loose_restrictions:
            scheduler.running = {ws for ws in scheduler.workers.values() if ws.status.name in ("running", "paused")}
        try:
            valid = scheduler.valid_workers(ts)
        finally:
            scheduler.running = running
        if valid is None or (not valid and ts.loose_restrictions):
            return None
        return _interned(frozenset(ws.address for ws in valid))

    def is_running(self, address: str) -> bool:
        return self._scheduler.workers.get(address) in self._scheduler.running

    def admit(self, addresses: Mapping[Hashable, str]) -> None:
        """Send these tasks to their workers, in this order."""
        scheduler = self._scheduler
        self._admitted = {key: scheduler.workers[address] for key, address in addresses.items()}
        # Dask's optional self-checks hold that an actor never waits, though it works.
        if spares_checks := scheduler.validate and any(scheduler.tasks[key].actor for key in addresses):
            scheduler.validate = False
        try:
            scheduler.transitions(dict.fromkeys(reversed(self._admitted), "processing"), stimulus_id())
        finally:
            self._admitted = {}
            scheduler.validate |= spares_checks

    def free_keys(self, keys: list[Hashable], address: str) -> None:
        self._scheduler.worker_send(address, {"op": "free-keys", "keys": keys, "stimulus_id": stimulus_id()})

    def drop_results(self, results: Iterable[Any], address: str) -> None:
        """As if the worker had lost them. Tasks that hold a lease keep their copies, or hand the lease back."""
        scheduler, ws = self._scheduler, self._scheduler.workers.get(address)
        held = [ts for ts in results if ws in (ts.who_has or ())]
        for ts in held:
            scheduler.remove_replica(ts, ws)
        self.free_keys([ts.key for ts in held], address)
        lost = [ts for ts in held if not ts.who_has]
        # Dask would cancel whichever tasks it finds among the waiters, and run them again.
        spared = {ts: {each for each in ts.waiters or () if each.state == "processing"} for ts in lost}
        for ts, waiters in spared.items():
            ts.waiters = (ts.waiters or set()) - waiters
        scheduler.transitions({ts.key: "released" for ts in spared}, stimulus_id())
        for ts, waiters in spared.items():
            ts.waiters = (ts.waiters or set()) | waiters

    def fail(self, key: Hashable, error: Exception) -> None:
        ts = self._scheduler.tasks.get(key)
        if ts is None or ts.state not in ("no-worker", "processing"):
            return
        where = {"worker": ts.processing_on.address} if ts.processing_on else {}
        stimulus = stimulus_id()
        recommendations = self._scheduler.transition(
            key, "erred", stimulus, cause=key, exception=pickle.dumps(error), exception_text=repr(error), **where
        )
        self._scheduler.transitions(recommendations, stimulus)

    def _redo(self, tasks: Iterable[Any]) -> None:
        last_first = sorted(tasks, key=lambda ts: ts.priority or (), reverse=True)
        self._scheduler.transitions({ts.key: "released" for ts in last_first}, stimulus_id())

    def _renew_placeable(self, now_s: float) -> None:
        """Dask's `no-workers-timeout` is not meant for tasks that wait their turn."""
        scheduler = self._scheduler
        unplaceable = {
            ts for ts in scheduler.unrunnable if not scheduler.running or self.allowed_workers(ts) == frozenset()
        }
        # Dask takes them to be in order of time.
        for ts in [ts for ts in scheduler.unrunnable if ts not in unplaceable or ts not in self._unplaceable]:
            del scheduler.unrunnable[ts]
            scheduler.unrunnable[ts] = math.nextafter(now_s, math.inf)
        self._unplaceable = unplaceable


def _limit_message_log(stream: Any, most_count: int) -> None:
    usual_count = dask.config.get("distributed.admin.low-level-log-length", None)
    if usual_count is not None and hasattr(stream, "recent_message_log"):
        stream.recent_message_log = deque(stream.recent_message_log, min(usual_count, most_count))


@lru_cache(maxsize=64)
def _interned(addresses: frozenset[str]) -> frozenset[str]:
    """Each waiting task would otherwise hold a set as large as the cluster."""
    return addresses


async def replace_worker(scheduler: Scheduler, address: str) -> None:
    """Restart it, or remove it if it has no nanny."""
    if (ws := scheduler.workers.get(address)) and ws.nanny:
        await scheduler.restart_workers([address], on_error="return", stimulus_id=stimulus_id())
    elif ws:
        await scheduler.remove_worker(address, expected=True, stimulus_id=stimulus_id())


async def retire(scheduler: Scheduler, address: str, may_abandon_tasks: Callable[[], bool]) -> bool:
    """Returns whether the worker has left. If its results cannot move, it takes tasks again."""
    if (ws := scheduler.workers.get(address)) is None:
        return True
    stimulus = stimulus_id()

    def is_here() -> bool:
        return address in scheduler.workers and scheduler.status == Status.running

    # `retire_workers` does not wait for running tasks.
    scheduler.handle_worker_status_change(Status.closing_gracefully.name, ws, stimulus)
    while is_here() and ws.processing and not may_abandon_tasks():
        await asyncio.sleep(_POLL_S)
    has_moved = False
    if is_here():
        with suppress(TimeoutError):
            async with asyncio.timeout(_MOVING_TIMEOUT_S):
                has_moved = bool(await scheduler.retire_workers([address], remove=False, stimulus_id=stimulus))
    if not is_here():
        return True
    if has_moved:
        for ts in list(ws.processing):  # or Dask would count the worker's end against them
            scheduler._reschedule(ts.key, address, stimulus_id=stimulus)
        # Its nanny sees to it that the process ends, whatever its threads do.
        with suppress(OSError):
            await scheduler.rpc(ws.nanny).terminate(reason="gpuflow-retired")
        return True
    manager: Any
    if manager := scheduler.extensions.get("amm"):
        manager.policies -= {
            each
            for each in manager.policies
            if type(each) is active_memory_manager.RetireWorker and each.address == address
        }
    scheduler.worker_send(address, {"op": "worker-status-change", "status": "running", "stimulus_id": stimulus})
    scheduler.handle_worker_status_change(Status.running.name, ws, stimulus)
    return False


def add_page(scheduler: Scheduler, name: str, handlers: Mapping[str, Any], **arguments: Any) -> None:
    """Serve `handlers`, by their patterns below the page's own path, and list the page on Dask's dashboard."""
    path = _prefix_pattern(scheduler) + name
    application = web.Application([(path + pattern, handler, arguments) for pattern, handler in handlers.items()])
    scheduler.http_application.add_application(application)
    if (tabs := _dashboard_tabs(scheduler)) is not None and name not in tabs:
        tabs.append(name)


def _prefix_pattern(scheduler: Scheduler) -> str:
    """The scheduler does not keep its `http_prefix`, so it is read back from one of Dask's own routes."""
    for rule in scheduler.http_application.wildcard_router.rules:
        pattern = rule.matcher.regex.pattern if isinstance(rule.matcher, PathMatches) else ""
        if pattern.endswith(("/health$", "/metrics$")):
            return pattern[: pattern.rindex("/") + 1]
    return "/"


def _dashboard_tabs(scheduler: Scheduler) -> list[str] | None:
    """The list behind the dashboard's navigation bar, if Dask's Bokeh dashboard is running."""
    if not any(hasattr(application, "app_paths") for application in scheduler.http_application.applications):
        return None
    from distributed.dashboard.scheduler import template_variables

    tabs: list[str] = template_variables(scheduler)["pages"]
    return tabs
