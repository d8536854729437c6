"""`gpuflow.attach`, and the `Run` that it returns."""

import os
import pickle
import signal
import threading
import uuid
import weakref
from collections.abc import Awaitable, Callable, Generator, Mapping
from contextlib import ExitStack, suppress
from types import FrameType, TracebackType
from typing import Any, Self

from distributed import Client, Scheduler

import gpuflow
from gpuflow.cluster import requests
from gpuflow.cluster.compat.serializing import sending_gpu_values
from gpuflow.cluster.protocol import FINAL_SNAPSHOT_TOPIC
from gpuflow.cluster.provenance import run_row, tell_of_secrets, traceback_of
from gpuflow.errors import ClusterError, GpuflowError, InputError
from gpuflow.records import Row
from gpuflow.settings import Settings
from gpuflow.signals import handle_sigterm

_local_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
_runs_of: "weakref.WeakKeyDictionary[Client, weakref.WeakSet[Run]]" = weakref.WeakKeyDictionary()


def attach(
    client: Client,
    store: str | os.PathLike[str] | None = None,
    *,
    backend: str | None = None,
    capacity: int | str | Mapping[Any, int | str] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> "Run":
    """Record every task of the client's cluster, and run as many on each device as fit, until the run is closed.

    Use it as `with gpuflow.attach(client):`, or with an asynchronous client as `async with`. If the cluster already has
    a run, this joins it. If the client dies, the run ends once its tasks have. The client, the scheduler and the
    workers need the same version of gpuflow. Start workers with `threads_per_worker=8`: one thread leaves nothing to
    share.

    Parameters
    ----------
    store, backend, capacity, mode
        The settings of those names. What is left out comes from Dask's config, under `gpuflow`.
    name
        What to call the run; by default after the main module.
    """
    if not isinstance(client, Client):
        raise InputError(f"attach needs a distributed.Client, not {type(client).__name__}")
    given = {"store": store, "backend": backend, "capacity": capacity, "mode": mode}
    stated = tuple(key for key, value in given.items() if value is not None)
    run = Run(client, Settings.load(**given), stated, run_row(name))
    _seal_on_sigterm(getattr(client.cluster, "scheduler", None))
    return run if client.asynchronous else client.sync(run._start)


class Run:
    """What `attach` returns. Leaving its `with` block closes it."""

    def __init__(
        self, client: Client, settings: Settings, stated: tuple[str, ...], row: Row, *, gives_way: bool = False
    ) -> None:
        self._client, self._settings, self._stated, self._row = client, settings, stated, row
        self._gives_way = gives_way
        self._handle = uuid.uuid4().hex
        #: The latest figures of each run that this has held, in order. Only one that gives way has several.
        self._snapshots: dict[str, dict[str, Any]] = {}
        self._is_closed = False
        self._hooks = ExitStack()

    @property
    def id(self) -> str:
        """The `run_id` of its records."""
        if not self._snapshot:
            raise ClusterError("with an asynchronous client, await gpuflow.attach(...) first")
        return str(self._snapshot["run_id"])

    def flush(self) -> Any:
        """Put every record so far into Parquet, where any reader sees it."""
        return self._call(self._flush)

    def close(self) -> Any:
        """Save the records and detach. Tasks that are left go on as on stock Dask."""
        return self._end("ok")

    def __enter__(self) -> Self:
        if self._client.asynchronous:
            raise ClusterError("with an asynchronous client, write `async with gpuflow.attach(...)`")
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._end(outcome_of(error), error)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._client
        return await self._start()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._close(outcome_of(error), error)

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else "attached" if self._snapshot else "not started"
        return f"<gpuflow.Run {self._snapshot.get('run_id', '')} ({state}), store {self._snapshot.get('store')!r}>"

    def _repr_html_(self) -> str | None:
        from gpuflow.web.notebook import summary_html

        if not self._client.asynchronous:
            self._call(self._refresh)
        return summary_html(self._snapshot) if self._snapshot else None

    @property
    def _snapshot(self) -> dict[str, Any]:
        return next(reversed(self._snapshots.values()), {})

    def _note(self, snapshot: dict[str, Any] | None) -> None:
        if snapshot:
            self._snapshots[snapshot["run_id"]] = snapshot

    @property
    def _is_reachable(self) -> bool:
        return bool(self._snapshot) and not self._is_closed and self._client.status in ("running", "closing")

    def _call(self, method: Callable[..., Awaitable[None]], *arguments: object) -> Any:
        # A closed client may have no event loop left, and its scheduler has sealed the run or will.
        return self._client.sync(method, *arguments) if self._client.asynchronous or self._is_reachable else None

    def _end(self, outcome: str, error: BaseException | None = None) -> Any:
        self._hooks.close()  # even if the client is closed, and `_close` cannot run
        return self._call(self._close, outcome, error)

    async def _start(self) -> Self:
        if self._snapshot:
            return self
        if self._client.status != "running":
            raise ClusterError(f"gpuflow cannot attach through a client that is {self._client.status}")
        await _check_versions(self._client)
        await tell_of_secrets(self._client)
        answer = await self._ask(
            requests.join_run,
            settings=self._settings,
            run_row=self._row,
            handle=self._handle,
            client_id=self._client.id,
            stated=self._stated,
            gives_way=self._gives_way,
        )
        if isinstance(answer, GpuflowError):
            raise answer
        self._note(answer)
        self._hooks.enter_context(sending_gpu_values())
        # A run that is never closed ends with its client.
        weakref.finalize(self._client, self._hooks.close)
        self._listen_for_end()
        return self

    def _listen_for_end(self) -> None:
        """A client has one handler for each topic, so it serves every run of that client."""
        if self._client not in _runs_of:
            runs = _runs_of[self._client] = weakref.WeakSet()

            def note_end(event: tuple[float, bytes]) -> None:
                snapshot = pickle.loads(event[1])
                for run in runs:
                    if run._gives_way or run.id == snapshot["run_id"]:
                        run._note(snapshot)

            self._client.subscribe_topic(FINAL_SNAPSHOT_TOPIC, note_end)
        _runs_of[self._client].add(self)

    async def _flush(self) -> None:
        if self._is_reachable:
            await self._ask(requests.flush_run, handle=self._handle)

    async def _refresh(self) -> None:
        if self._is_reachable:
            self._note(await self._ask(requests.snapshot_of_run, handle=self._handle))

    async def _close(self, outcome: str, error: BaseException | None = None) -> None:
        self._hooks.close()
        if self._is_reachable:
            self._is_closed = True
            told = traceback_of(error) if error is not None and outcome == "error" else None
            with suppress(OSError):  # the scheduler is gone, and the next reader recovers its journal
                self._note(await self._ask(requests.leave_run, handle=self._handle, outcome=outcome, error=told))

    async def _ask(self, request: Callable[..., Any], **arguments: object) -> Any:
        return await self._client.run_on_scheduler(request, **arguments)


def _seal_on_sigterm(scheduler: object) -> None:
    """SIGTERM would end a scheduler in this process at once. It still does, after the store is sealed."""
    if not isinstance(scheduler, Scheduler) or threading.current_thread() is not threading.main_thread():
        return
    _local_schedulers.add(scheduler)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        handle_sigterm(_seal_and_die)


def _seal_and_die(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)
    try:
        for scheduler in _local_schedulers:
            if plugin := requests.plugin_of(scheduler):
                plugin.seal_before_death()
    finally:
        signal.raise_signal(number)


def outcome_of(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "ok"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "error"


async def _check_versions(client: Client) -> None:
    # Defined here so that it travels whole, and can run where gpuflow is missing.
    def installed_version() -> str | None:
        try:
            return str(__import__("gpuflow").__version__)
        except ImportError:
            return None

    versions = {"the scheduler": await client.run_on_scheduler(installed_version)}
    on_workers = await client.run(installed_version, on_error="ignore")
    versions.update((f"worker {address}", version) for address, version in on_workers.items())
    for where, version in versions.items():
        if version != gpuflow.__version__:
            found = "is not installed" if version is None else f"is version {version}"
            raise ClusterError(
                f"gpuflow {found} on {where}, but {gpuflow.__version__} here; install the same everywhere"
            )
