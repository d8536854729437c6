"""Every use of `distributed`'s private API. `check_scheduler` and `check_worker` name what a version lacks."""

import inspect
import pickle
import sys
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from importlib import import_module
from typing import Any

import distributed
from distributed import Client, Scheduler, Worker
from distributed.worker_state_machine import ExecuteSuccessEvent, FreeKeysEvent, RescheduleEvent

from gpuflow.cluster.compat.overriding import override
from gpuflow.cluster.messages import OP
from gpuflow.errors import ClusterError
from gpuflow.tasks import check_graph_api

#: Attributes, each with the arguments that are passed to it by name.
_SCHEDULER_API = {
    "is_rootish": ("ts",),
    "decide_worker_non_rootish": ("ts",),
    "bulk_schedule_unrunnable_after_adding_worker": ("ws",),
    "stimulus_task_erred": ("key", "worker"),
    "_check_unrunnable_task_timeouts": ("timestamp",),
    "_reschedule": ("key", "stimulus_id"),
    "_transition_no_worker_erred": ("cause", "exception"),
    "transition": (),
    "transitions": ("recommendations", "stimulus_id"),
    "valid_workers": ("ts",),
    "worker_send": (),
    "stream_comms": (),
    "stream_handlers": (),
    "unrunnable": (),
    "queued": (),
    "running": (),
}
_WORKER_API = {
    "execute": ("key", "stimulus_id"),
    "get_data": ("comm",),
    "handle_stimulus": (),
    "batched_send": (),
    "batched_stream.interval": (),
    "stream_handlers": (),
    "transfer_outgoing_count": (),
    "state.tasks": (),
    "state.data": (),
    "memory_manager.memory_limit": (),
}
_USUAL_HEARTBEAT_MS = 500
#: A lease's every step is a trip between worker and scheduler, so their messages are batched for less long.
_BATCH_S, _USUAL_BATCH_S = 0.001, 0.005


def check_scheduler(scheduler: Scheduler) -> None:
    _check(_missing(scheduler, "Scheduler", _SCHEDULER_API) + check_graph_api())


def check_worker(worker: Worker) -> None:
    _check(_missing(worker, "Worker", _WORKER_API))


def check_classes() -> None:
    """As much as can be told without a cluster."""
    missing = check_graph_api()
    for server, api in ((Scheduler, _SCHEDULER_API), (Worker, _WORKER_API)):
        missing += _missing(server, server.__name__, {name: arguments for name, arguments in api.items() if arguments})
    _check(missing)


def rmm_pool_limit_bytes(worker: Worker) -> int | None:
    """RMM does not tell a pool's maximum, but the plugin of dask-cuda's that made the pool does."""
    limits = (getattr(p, "maximum_pool_size", None) for p in worker.plugins.values() if type(p).__name__ == "RMMSetup")
    return next((limit for limit in limits if isinstance(limit, int)), None)


def is_read_only_once(ts: Any) -> bool:
    """Whether this is the barrier of a P2P shuffle that is kept in memory, which forgets each part as it is read."""
    return getattr(getattr(ts.run_spec, "spec", None), "disk", True) is False


def _missing(server: object, owner: str, api: Mapping[str, tuple[str, ...]]) -> list[str]:
    missing = []
    for name, arguments in api.items():
        try:
            found = reduce(getattr, name.split("."), server)
            parameters = inspect.signature(found).parameters if arguments else {}  # type: ignore[arg-type]
            missing += [f"{owner}.{name}({argument}=)" for argument in arguments if argument not in parameters]
        except (AttributeError, TypeError):
            missing.append(f"{owner}.{name}")
    return missing


def _check(missing: list[str]) -> None:
    if missing:
        raise ClusterError(
            f"gpuflow cannot work with distributed {distributed.__version__}, which lacks {', '.join(missing)}; "
            "upgrade gpuflow, or use Dask 2026.7.1"
        )


def listen(server: Scheduler | Worker, handler: Callable[..., None] | None) -> None:
    """An unknown op would close the stream, so a handler is only ever replaced, never removed."""
    server.stream_handlers[OP] = handler or (lambda **message: None)


def _stimulus_id() -> str:
    return f"gpuflow-{time.time()}"


@contextmanager
def watching_clients(
    after_start: Callable[[Client], Awaitable[None]],
    before_close: Callable[[Client, BaseException | None], Awaitable[None]],
    stand_in: Callable[[], None],
) -> Iterator[None]:
    """Follow every client of this process. `stand_in` is called when a default client is wanted and there is none."""
    originals: Any = (Client._start, Client.close, Client._close, distributed.default_client)
    start, close, close_on_loop, default_client = originals

    async def start_and_tell(client: Client, *args: Any, **kwargs: Any) -> Client:
        await start(client, *args, **kwargs)
        await after_start(client)
        return client

    def tell_and_close(client: Client, *args: Any, **kwargs: Any) -> Any:
        # Only this thread knows the error that is closing it, and `close` would limit the time for sealing.
        if client.status == "running" and not client.asynchronous:
            client.sync(before_close, client, sys.exception())
        return close(client, *args, **kwargs)

    async def tell_and_close_on_loop(client: Client, *args: Any, **kwargs: Any) -> None:
        await before_close(client, sys.exception())
        await close_on_loop(client, *args, **kwargs)

    def default_or_stand_in(c: Client | None = None) -> Any:
        with suppress(ValueError):
            return default_client(c)
        stand_in()
        return default_client()

    with ExitStack() as undo:
        override(undo, Client, "_start", start_and_tell)
        override(undo, Client, "close", tell_and_close)
        override(undo, Client, "_close", tell_and_close_on_loop)
        for module in ("distributed", "distributed.client", "dask.distributed"):
            override(undo, import_module(module), "default_client", default_or_stand_in)
        yield


class SchedulerGate:
    """Holds every ready task in the state `no-worker` until it is admitted."""

    def __init__(
        self, scheduler: Scheduler, on_worker_ready: Callable[[], None], on_failed_fetch: Callable[..., None]
    ) -> None:
        self._scheduler: Any = scheduler
        self._admitted: dict[Hashable, Any] = {}
        self._undo = undo = ExitStack()
        check_timeouts, task_erred = scheduler._check_unrunnable_task_timeouts, scheduler.stimulus_task_erred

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
            return task_erred(key=key, worker=worker, **message)

        override(undo, scheduler, "is_rootish", lambda ts: False)
        override(undo, scheduler, "decide_worker_non_rootish", lambda ts: self._admitted.get(ts.key))
        override(undo, scheduler, "bulk_schedule_unrunnable_after_adding_worker", note_worker)
        override(undo, scheduler, "_check_unrunnable_task_timeouts", time_out_only_the_unplaceable)
        override(undo, scheduler, "stimulus_task_erred", catch_failed_fetch)
        if stealing := scheduler.extensions.get("stealing"):
            override(undo, stealing, "steal_time_ratio", lambda ts: (None, None))
            for ts in list(stealing.key_stealable):
                stealing.remove_key_from_stealable(ts)

    def hasten(self, address: str) -> None:
        self._scheduler.stream_comms[address].interval = _BATCH_S

    def adopt_waiting(self) -> None:
        """Pass the tasks that were ready before the gate through it."""
        self._redo([*self._scheduler.queued, *self._scheduler.unrunnable])

    def remove(self) -> None:
        self._undo.close()
        for stream in self._scheduler.stream_comms.values():
            stream.interval = _USUAL_BATCH_S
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
        return None if valid is None or (not valid and ts.loose_restrictions) else frozenset(w.address for w in valid)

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
            scheduler.transitions(dict.fromkeys(reversed(self._admitted), "processing"), _stimulus_id())
        finally:
            self._admitted = {}
            scheduler.validate |= spares_checks

    def requeue(self, key: Hashable) -> None:
        self._scheduler._reschedule(key, stimulus_id=_stimulus_id())

    def clear_failed_fetch(self, key: Hashable, address: str) -> None:
        self._scheduler.worker_send(address, {"op": "free-keys", "keys": [key], "stimulus_id": _stimulus_id()})

    def fail(self, key: Hashable, error: Exception) -> None:
        ts = self._scheduler.tasks.get(key)
        if ts is None or ts.state not in ("no-worker", "processing"):
            return
        where = {"worker": ts.processing_on.address} if ts.processing_on else {}
        stimulus_id = _stimulus_id()
        recommendations = self._scheduler.transition(
            key, "erred", stimulus_id, cause=key, exception=pickle.dumps(error), exception_text=repr(error), **where
        )
        self._scheduler.transitions(recommendations, stimulus_id)

    def _redo(self, tasks: Iterable[Any]) -> None:
        last_first = sorted(tasks, key=lambda ts: ts.priority or (), reverse=True)
        self._scheduler.transitions({ts.key: "released" for ts in last_first}, _stimulus_id())

    def _renew_placeable(self, now_s: float) -> None:
        """Dask's `no-workers-timeout` is not meant for tasks that wait their turn."""
        scheduler, expired = self._scheduler, []
        for ts, since_s in scheduler.unrunnable.items():
            if now_s <= since_s + scheduler.no_workers_timeout:
                break
            expired.append(ts)
        for ts in expired:
            if scheduler.running and self.allowed_workers(ts) != frozenset():
                del scheduler.unrunnable[ts]
                scheduler.unrunnable[ts] = now_s


class WorkerTap:
    """Gives `around` each execution: it is passed the worker's state of the task, and Dask's own `execute` to await."""

    def __init__(self, worker: Worker, around: Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]) -> None:
        self._worker: Any = worker
        self._undo = ExitStack()
        execute = worker.execute

        async def tapped(key: Any, *, stimulus_id: str) -> Any:
            ts = worker.state.tasks.get(key)
            if ts is None:
                return await execute(key, stimulus_id=stimulus_id)
            return await around(ts, lambda: execute(key, stimulus_id=stimulus_id))

        override(self._undo, worker, "execute", tapped)
        override(self._undo, worker.batched_stream, "interval", _BATCH_S)

    def remove(self) -> None:
        self._undo.close()

    def runs_in_thread(self, ts: Any) -> bool:
        """Coroutines share the event loop, and a process pool would be sent a copy of the meter."""
        executor = self._worker.executors.get(
            ts.annotations.get("executor", "default") if ts.annotations else "default"
        )
        return not ts.run_spec.is_coro and "ThreadPoolExecutor" in type(executor).__name__

    @staticmethod
    @contextmanager
    def substituted(ts: Any, callable_spec: object) -> Iterator[None]:
        original, ts.run_spec = ts.run_spec, callable_spec
        try:
            yield
        finally:
            if ts.run_spec is callable_spec:
                ts.run_spec = original

    def take_back(self, key: Hashable) -> bool:
        """Forget a task that is waiting to start. Returns whether there was one."""
        ts = self._worker.state.tasks.get(key)
        if ts is None or ts.state not in ("waiting", "ready", "constrained"):
            return False
        self._worker.handle_stimulus(FreeKeysEvent(keys=[key], stimulus_id=_stimulus_id()))  # type: ignore[list-item]
        return True

    def drop_run_spec(self, key: Hashable) -> None:
        """Dask keeps a finished task's literal arguments, so a result that is one of them could never be freed.

        The scheduler sends the task anew if it has to run again.
        """
        if (ts := self._worker.state.tasks.get(key)) is not None and ts.state == "memory":
            ts.run_spec = None

    @staticmethod
    def rescheduling(key: Any) -> RescheduleEvent:
        return RescheduleEvent(key=key, stimulus_id=_stimulus_id())

    @staticmethod
    def succeeded(event: object) -> bool:
        return isinstance(event, ExecuteSuccessEvent)

    @staticmethod
    def was_rescheduled(event: object) -> bool:
        return isinstance(event, RescheduleEvent)

    def crowding(self) -> float:
        """How much Dask has slowed its heartbeats for the size of the cluster."""
        return max(1.0, float(self._worker.periodic_callbacks["heartbeat"].callback_time) / _USUAL_HEARTBEAT_MS)
