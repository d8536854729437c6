"""Attaching to whichever clusters a script uses, and giving it one if it makes none."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

import dask.threaded
from distributed import Client, Scheduler

from gpuflow.cluster.attach import Run, outcome_of
from gpuflow.cluster.compat.client import watching_clients
from gpuflow.cluster.provenance import run_row
from gpuflow.cluster.requests import plugin_of
from gpuflow.errors import GpuflowError
from gpuflow.launch.script import Script, run_script
from gpuflow.settings import Settings

#: After it the last figures serve, since a busy scheduler must not hold up the summary.
_REFRESH_TIMEOUT_S = 5


class StandIn(NamedTuple):
    """What a script that makes no client computes on."""

    client: Client
    #: The scheduler of its collections.
    get: Callable[..., Any]


class AttachedScript:
    """`connect` is called only if the script computes, or wants a client, and has made none.

    With `as_on_threads`, Dask's collections are not told of that client.
    `stated` names the settings that the user gave, with which a run already on the scheduler must agree.
    """

    def __init__(
        self,
        script: Script,
        connect: Callable[[], AbstractContextManager[StandIn]],
        *,
        as_on_threads: bool = False,
        name: str | None = None,
        stated: tuple[str, ...] = (),
    ) -> None:
        self._script, self._connect, self._name, self._stated = script, connect, name, stated
        self._runs: list[Run] = []
        self._attached: dict[Any, Run] = {}
        self._provided = ExitStack()
        self._provision_lock = threading.RLock()
        self._is_providing, self._as_on_threads = False, as_on_threads
        self._stand_in: StandIn | None = None
        self._setup_error: GpuflowError | None = None

    def run(self, on_sigterm: Callable[[], None] = lambda: None) -> BaseException | None:
        """Returns what the script raised. If that was a failure to attach, it is raised instead."""
        logging.getLogger("asyncio").addFilter(_is_not_an_abandoned_wait)  # they are logged as late as the exit
        compute = self._compute if self._as_on_threads else None
        try:
            with self._provided, watching_clients(self._attach, self._detach, self._client, compute):
                error = run_script(self._script, on_sigterm)
                for client in list(self._attached):
                    if client.status == "running" and not client.asynchronous:
                        client.sync(self._detach, client, error)
                if isinstance(error, KeyboardInterrupt):
                    raise error  # so that the cluster waits for no task
        except KeyboardInterrupt as interruption:
            return interruption
        if self._setup_error and (error is self._setup_error or isinstance(error, _NoCluster)):
            raise self._setup_error
        return error

    def snapshots(self) -> list[dict[str, Any]]:
        """The latest figures of each run. Any thread may ask."""
        for client, run in list(self._attached.items()):
            with suppress(OSError, RuntimeError):  # it closed meanwhile
                refresh = asyncio.run_coroutine_threadsafe(run._refresh(), client.loop.asyncio_loop)
                refresh.result(_REFRESH_TIMEOUT_S)
        return self.last_snapshots()

    def last_snapshots(self) -> list[dict[str, Any]]:
        return list({run_id: each for run in self._runs for run_id, each in run._snapshots.copy().items()}.values())

    def seal_before_death(self) -> None:
        """For the runs whose scheduler is in this process. Another scheduler seals its run when the client is gone."""
        for run in self._runs:
            scheduler = getattr(run._client.cluster, "scheduler", None)
            if isinstance(scheduler, Scheduler) and (plugin := plugin_of(scheduler)):
                plugin.seal_before_death()

    async def _attach(self, client: Any) -> None:
        if client.id.startswith("Client-worker"):  # a task made it
            return
        is_second = any(
            each.scheduler and each.scheduler.address == client.scheduler.address for each in self._attached
        )
        try:
            row = await asyncio.to_thread(run_row, self._name, self._script.path)
            run = await Run(client, Settings.load(), () if is_second else self._stated, row, gives_way=True)._start()
        except GpuflowError as error:
            self._setup_error = error
            raise
        self._attached[client] = run
        self._runs.append(run)

    async def _detach(self, client: Client, error: BaseException | None) -> None:
        if run := self._attached.pop(client, None):
            await run._close(outcome_of(error), error)

    def _client(self) -> Client | None:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return self._stand_in and self._stand_in.client  # Dask itself may be asking, and would wait for its loop
        stand_in = self._provide()
        return stand_in.client if stand_in and stand_in.client.status == "running" else None

    def _compute(self, graph: Any, keys: Any, **options: Any) -> Any:
        stand_in = self._provide()
        return (stand_in.get if stand_in else dask.threaded.get)(graph, keys, **options)

    def _provide(self) -> StandIn | None:
        with self._provision_lock:
            if not self._is_providing:
                self._is_providing = True
                try:
                    self._stand_in = self._provided.enter_context(self._connect())
                except GpuflowError as error:
                    self._setup_error = error
                    raise _NoCluster(str(error)) from error
            return self._stand_in


def _is_not_an_abandoned_wait(record: logging.LogRecord) -> bool:
    """An interrupted `compute` leaves a wait for each of its results, and asyncio would print a traceback for each."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "AllExit")


class _NoCluster(BaseException):
    """Dask takes some errors from `default_client` to mean "compute on threads", which would hide this one."""
