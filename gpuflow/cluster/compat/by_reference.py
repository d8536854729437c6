"""A cluster inside a script's process, to which graphs, results and errors pass as they are, as on Dask's threads."""

import contextvars
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import dask.config
import dask.threaded
import distributed.comm.inproc
import distributed.worker
from dask import _task_spec
from dask.core import flatten
from dask.local import nested_get
from distributed import Client, Worker, get_worker
from distributed.protocol import dask_deserialize, dask_serialize, to_serialize

from gpuflow.cluster.aliasing import is_held_elsewhere
from gpuflow.cluster.compat import missing_from, override, require
from gpuflow.cluster.compat.callbacks import LocalCallbacks

#: `num_workers=N` has each task take an Nth of this, which every N up to 16 divides.
POOL_RESOURCE = {"num_workers": 720_720}

#: Too short for anyone to notice as a script ends.
_POLL_S = 0.01
_NAMES = (
    "dask._task_spec:convert_legacy_graph",
    "dask._task_spec:cull",
    "dask._task_spec:GraphNode.substitute(key)",
    "distributed.client:Client._graph_to_futures(expr)",
    "distributed.client:Client._gather",
    "distributed.worker:_run_task_simple(task, data)",
    "distributed.comm.inproc:global_manager._ip",
)

#: For each such worker, the results that nothing else refers to.
_own_results: weakref.WeakKeyDictionary[Worker, set[Hashable]] = weakref.WeakKeyDictionary()


def computes_by_reference(worker: Worker) -> bool:
    return worker in _own_results


def is_scripts_own(worker: Worker, key: Hashable) -> bool:
    """Whether the result is, holds or views an object of the script's. A copy must then never take its place."""
    return computes_by_reference(worker) and key not in _own_results[worker]


def forget_result(worker: Worker, key: Hashable) -> None:
    _own_results.get(worker, set()).discard(key)


def name_process_after(host: str) -> None:
    """For its addresses, Dask would look for a route to the internet, and warn on a node that has none."""
    require(missing_from(None, _NAMES))
    manager: Any = distributed.comm.inproc.global_manager
    manager._ip = manager._ip or host


class MaterializedGraph:
    """All that the scheduler asks of an expression. One of Dask's own would hash the tasks, to name itself."""

    def __init__(self, tasks: Mapping[Any, Any], annotations: Mapping[str, Any]) -> None:
        self._tasks, self._annotations = tasks, annotations

    def __dask_graph__(self) -> Mapping[Any, Any]:
        return self._tasks

    def __dask_annotations__(self) -> Mapping[str, Any]:
        return self._annotations


def tasks_of(graph: Any, keys: list[Any]) -> dict[Any, Any]:
    """Those of an expression or a mapping that the keys need."""
    tasks = _task_spec.convert_legacy_graph(graph if isinstance(graph, Mapping) else graph.__dask_graph__())
    return dict(_task_spec.cull(tasks, keys))


class ReferenceClient(Client):
    """For a scheduler in this process."""

    def _graph_to_futures(self, expr: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._graph_to_futures(_Reference(expr), *args, **kwargs)  # type: ignore[no-untyped-call]


class _Reference:
    """Dask serialises a graph whatever the protocol. This one travels in its header, which stays in the process."""

    def __init__(self, value: object) -> None:
        self.value = value


dask_serialize.register(_Reference, lambda reference: ({"value": reference.value}, []))
dask_deserialize.register(_Reference, lambda header, frames: header["value"])


class _Carried(Exception):
    """An error such as `SystemExit`, which an event loop would take for its own."""

    error: BaseException


class _Caller(NamedTuple):
    """What a task takes from the computation that it belongs to."""

    #: As the computation knows it.
    key: Hashable
    #: It holds `numpy.errstate` and its like.
    context: contextvars.Context
    callbacks: LocalCallbacks


_NO_CALLER = _Caller(None, contextvars.Context(), LocalCallbacks({}))


class ThreadsOnCluster:
    """Dask's threaded scheduler, on the one worker of a `ReferenceClient`'s cluster."""

    def __init__(self, client: Client) -> None:
        cluster: Any = client.cluster
        self._client, self._scheduler = client, cluster.scheduler
        (self._worker,) = cluster.workers.values()
        self._lock = threading.Lock()
        #: By each key of the computations under way.
        self._callers: dict[Hashable, _Caller] = {}
        self._serials = itertools.count(2)
        #: Those that run tasks, and those that such a thread has started.
        self._task_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    @contextmanager
    def hooked(self, on_gathered: Callable[[object], None]) -> Iterator[None]:
        """Unless it is interrupted, the block ends once the running tasks have, as Python waits for Dask's threads."""
        run_task, start_thread = distributed.worker._run_task_simple, threading.Thread.start
        gather: Any = self._client._gather
        _own_results[self._worker] = set()

        def run_by_reference(task: Any, data: dict[Any, Any], *args: Any) -> Any:
            if get_worker() is not self._worker:
                return run_task(task, data, *args)
            self._task_threads.add(threading.current_thread())
            message: Any = run_task(lambda data: self._run(task, data), data, *args)  # type: ignore[arg-type]
            if (error := message.get("actual_exception")) is not None:
                message.update(exception=to_serialize(error), traceback=to_serialize(error.__traceback__))
            return message

        async def gather_and_tell(*args: Any, **kwargs: Any) -> Any:
            on_gathered(values := await gather(*args, **kwargs))
            return values

        def start_and_note(thread: threading.Thread) -> None:
            if self.is_task_thread():
                self._task_threads.add(thread)
            start_thread(thread)

        def is_news(record: logging.LogRecord) -> bool:
            """The script gets the error, and may expect it."""
            return not str(record.msg).startswith("Compute Failed")

        with ExitStack() as undo:
            override(undo, distributed.worker, "_run_task_simple", run_by_reference)
            override(undo, self._client, "_gather", gather_and_tell)
            override(undo, threading.Thread, "start", start_and_note)
            logging.getLogger("distributed.worker").addFilter(is_news)
            undo.callback(logging.getLogger("distributed.worker").removeFilter, is_news)
            yield
            while self._worker.active_threads:
                time.sleep(_POLL_S)

    def is_task_thread(self) -> bool:
        return threading.current_thread() in self._task_threads

    def get(self, graph: Any, keys: Any, num_workers: int | None = None, **options: Any) -> Any:
        """Like the threads, it ignores annotations. What a task computes is part of that task."""
        if self.is_task_thread() or self._client.status != "running":
            return dask.threaded.get(graph, keys, num_workers=num_workers, **options)
        wanted = list(flatten([keys]))
        most_at_once = num_workers or dask.config.get("num_workers", None)
        resources = {name: total // most_at_once for name, total in POOL_RESOURCE.items()} if most_at_once else None
        callbacks = LocalCallbacks(given := tasks_of(graph, wanted))
        with (
            callbacks.active(wanted, options.get("callbacks")),
            self._claiming(tasks_of(given, wanted), callbacks) as (tasks, names),
        ):
            send: Callable[..., Any] = self._client.get
            renamed = [names.get(key, key) for key in wanted]
            # An empty context has no annotations.
            futures = contextvars.Context().run(
                send, MaterializedGraph(tasks, {}), renamed, sync=False, resources=resources
            )
            try:
                values = self._client.gather(futures)
            except _Carried as carried:
                raise carried.error from carried.error.__cause__
            finally:
                for future in futures:
                    future.release()
        return nested_get(keys, dict(zip(wanted, values, strict=True)))

    @contextmanager
    def _claiming(
        self, tasks: dict[Any, Any], callbacks: LocalCallbacks
    ) -> Iterator[tuple[dict[Any, Any], dict[Any, Any]]]:
        """Yields the tasks and their new keys. A cluster would reuse another computation's task of the same key."""
        in_use = (self._callers, self._scheduler.tasks, self._worker.state.tasks)
        with self._lock:
            serial, context = next(self._serials), contextvars.copy_context()
            names = {key: _numbered(key, serial) for key in tasks if any(key in keys for keys in in_use)}
            self._callers.update({names.get(key, key): _Caller(key, context, callbacks) for key in tasks})
            if names:
                tasks = {names.get(k, k): task.substitute(names, key=names.get(k, k)) for k, task in tasks.items()}
        try:
            yield tasks, names
        finally:
            with self._lock:
                for key in tasks:
                    del self._callers[key]

    def _run(self, task: Any, data: dict[Any, Any]) -> object:
        key, own = self._worker.get_current_task(), _own_results[self._worker]
        caller = self._callers.get(key, _NO_CALLER)
        for variable, value in caller.context.items():
            variable.set(value)
        try:
            caller.callbacks.before(caller.key)
            holder = [task(data)]
            caller.callbacks.after(caller.key, holder[0])
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
                raise
            carried = _Carried(repr(error))
            carried.error = error
            raise carried from None
        is_shared = is_held_elsewhere(holder, (value for name, value in data.items() if name in own))
        (own.discard if is_shared else own.add)(key)
        return holder.pop()


def _numbered(key: Any, serial: int) -> Hashable:
    return (f"{key[0]}-{serial}", *key[1:]) if isinstance(key, tuple) else f"{key}-{serial}"
