"""A worker's executions, and the calls in which a task waits for the cluster."""

from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import distributed.worker
from distributed import Worker, get_worker, worker_state_machine

from gpuflow.cluster.compat import missing_from, override, require, stimulus_id
from gpuflow.cluster.protocol import BATCH_S, PLUGIN_NAME

#: For an event, a lock, a queue, a result or an actor.
DASK_WAITS = (
    "distributed.utils:sync",
    "distributed.client:as_completed.__next__",
    "distributed.actor:ActorFuture.result",
)
WORKER_METHODS = ("execute(key, stimulus_id)", "get_data(comm)", "handle_stimulus", "batched_send")
_WORKER_STATE = (
    "batched_stream.interval",
    "handlers",
    "plugins",
    "stream_handlers",
    "periodic_callbacks",
    "executors",
    "transfer_outgoing_count",
    "state.plugins",
    "state.tasks",
    "state.data",
    "memory_manager.data",
    "memory_manager.memory_limit",
)
WORKER_MODULE_NAMES = (
    *DASK_WAITS,
    "distributed.worker_state_machine:ExecuteSuccessEvent(value, nbytes)",
    "distributed.worker_state_machine:ExecuteFailureEvent(exception_text)",
    "distributed.worker_state_machine:TaskState.state",
    "distributed.worker_state_machine:FreeKeysEvent(keys)",
    "distributed.worker_state_machine:RescheduleEvent(key)",
    "distributed.worker_state_machine:TaskState.run_spec",
    "distributed.protocol.core:serialize_and_split",
    "distributed.spill:SpillBuffer._slow_uncached",
    "distributed.shuffle._core:ShuffleRun.heartbeat",
)
_USUAL_HEARTBEAT_MS = 500


def check_worker(worker: Worker) -> None:
    missing = missing_from(worker, WORKER_METHODS + _WORKER_STATE) + missing_from(None, WORKER_MODULE_NAMES)
    if shuffle := worker.plugins.get("shuffle"):
        missing += missing_from(shuffle, ["shuffle_runs._runs"])
    require(missing)


def send_to_scheduler(worker: Worker, message: dict[str, Any]) -> None:
    """On the stream of Dask's own messages, and in order with them."""
    worker.batched_send(message)


def run_in_helper_threads(worker: Worker, function: Callable[[], None]) -> None:
    """Those in which results are received and unspilled, and actors are called."""
    for name in ("offload", "actor"):
        worker.executors[name].submit(function)


def drop_plugin(worker: Worker, plugin: object) -> None:
    """Without its teardown. A later run may have put another in its place."""
    if worker.plugins.get(PLUGIN_NAME) is plugin:
        # Dask may be going through them, so they are replaced. Its state machine must hold the very same dict.
        others = {name: each for name, each in worker.plugins.items() if each is not plugin}
        worker.plugins = worker.state.plugins = others


def is_cancelled(ts: Any) -> bool:
    return bool(ts.state == "cancelled")


def cancellation_of_this_task() -> Callable[[], bool]:
    """Dask cannot stop a thread, so a task that wants to stop looks for itself. Outside a task it is never so."""
    try:
        worker = get_worker()
        ts = worker.state.tasks[worker.get_current_task()]
    except (ValueError, KeyError):
        return lambda: False
    return lambda: is_cancelled(ts) or worker.status.name in ("closing", "closed")


def add_handler(worker: Worker, op: str, handler: Callable[..., object]) -> None:
    worker.handlers[op] = handler


async def network_rate(worker: Worker, peer: str, size_bytes: int, duration: str) -> float:
    """In bytes a second, by the echo test behind `Client.benchmark_hardware`."""
    require(missing_from(None, ["distributed.worker:benchmark_network"]))
    rates = await distributed.worker.benchmark_network(peer, worker.rpc, [str(size_bytes)], duration)
    return rates[str(size_bytes)]


def rmm_pool_limit_bytes(worker: Worker) -> int | None:
    """RMM does not tell a pool's maximum, but the plugin of dask-cuda's that made the pool does."""
    limits = (getattr(p, "maximum_pool_size", None) for p in worker.plugins.values() if type(p).__name__ == "RMMSetup")
    return next((limit for limit in limits if isinstance(limit, int)), None)


class ExecutionHook:
    """Gives `around` each execution: it is passed the worker's state of the task, and Dask's own `execute` to await."""

    def __init__(self, worker: Worker, around: Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]) -> None:
        self._worker: Any = worker
        self._undo = ExitStack()
        execute = worker.execute

        async def hooked(key: Any, *, stimulus_id: str) -> Any:
            ts = worker.state.tasks.get(key)
            if ts is None:
                return await execute(key, stimulus_id=stimulus_id)
            return await around(ts, lambda: execute(key, stimulus_id=stimulus_id))

        override(self._undo, worker, "execute", hooked)
        override(self._undo, worker.batched_stream, "interval", BATCH_S)
        for key in worker.state.tasks:
            self.drop_run_spec(key)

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
        self._worker.handle_stimulus(worker_state_machine.FreeKeysEvent(keys=[key], stimulus_id=stimulus_id()))  # type: ignore[list-item]
        return True

    def drop_run_spec(self, key: Hashable) -> None:
        """Dask keeps a finished task's literal arguments, so a result that is one of them could never be freed.

        The scheduler sends the task anew if it has to run again.
        """
        if (ts := self._worker.state.tasks.get(key)) is not None and ts.state == "memory":
            ts.run_spec = None

    @staticmethod
    def rescheduling(key: Any) -> worker_state_machine.RescheduleEvent:
        return worker_state_machine.RescheduleEvent(key=key, stimulus_id=stimulus_id())

    @staticmethod
    def succeeded(event: object) -> bool:
        return isinstance(event, worker_state_machine.ExecuteSuccessEvent)

    @staticmethod
    def error_text(event: object) -> str | None:
        return event.exception_text if isinstance(event, worker_state_machine.ExecuteFailureEvent) else None

    @staticmethod
    def was_rescheduled(event: object) -> bool:
        return isinstance(event, worker_state_machine.RescheduleEvent)

    def heartbeat_slowdown(self) -> float:
        """How much Dask has slowed its heartbeats for the size of the cluster."""
        return max(1.0, float(self._worker.periodic_callbacks["heartbeat"].callback_time) / _USUAL_HEARTBEAT_MS)
