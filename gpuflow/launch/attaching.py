"""Attaching to whichever clusters a script uses, and giving it one if it makes none."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from distributed import Client

from gpuflow.cluster.attach import Run, outcome_of
from gpuflow.cluster.compat.client import watching_clients
from gpuflow.cluster.provenance import run_row
from gpuflow.errors import GpuflowError
from gpuflow.launch.script import Script, keep_script_out_of_workers, run_script
from gpuflow.settings import Settings

#: After it the last figures serve, since a busy scheduler must not hold up the summary.
_REFRESH_TIMEOUT_S = 5


class AttachedScript:
    """`connect` gives the script its default client. It is called only if one is wanted and the script has made none.

    `stated` names the settings that the user gave, with which a run already on the scheduler must agree.
    """

    def __init__(
        self,
        script: Script,
        connect: Callable[[], AbstractContextManager[Client]],
        *,
        name: str | None = None,
        stated: tuple[str, ...] = (),
    ) -> None:
        self._script, self._connect, self._name, self._stated = script, connect, name, stated
        self._runs: list[Run] = []
        self._attached: dict[Any, Run] = {}
        self._provided = ExitStack()
        self._provision_lock = threading.RLock()
        self._is_providing = False
        self._setup_error: GpuflowError | None = None

    def run(self) -> BaseException | None:
        """Returns what the script raised. If that was a failure to attach, it is raised instead."""
        logging.getLogger("asyncio").addFilter(_is_not_an_abandoned_wait)  # they are logged as late as the exit
        with self._provided, watching_clients(self._attach, self._detach, self._provide):
            error = run_script(self._script)
            for client in list(self._attached):
                if client.status == "running" and not client.asynchronous:
                    client.sync(self._detach, client, error)
        if self._setup_error and (error is self._setup_error or isinstance(error, _NoCluster)):
            raise self._setup_error
        return error

    def snapshots(self) -> list[dict[str, Any]]:
        """The latest figures of each run. Any thread may ask."""
        for client, run in list(self._attached.items()):
            with suppress(OSError, RuntimeError):  # it closed meanwhile
                refresh = asyncio.run_coroutine_threadsafe(run._refresh(), client.loop.asyncio_loop)
                refresh.result(_REFRESH_TIMEOUT_S)
        return list({run_id: each for run in self._runs for run_id, each in run._snapshots.copy().items()}.values())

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
            await run._close(outcome_of(error))

    def _provide(self) -> None:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return  # Dask itself is asking, and would wait for its own loop
        with self._provision_lock:
            if self._is_providing:
                return
            self._is_providing = True
            keep_script_out_of_workers()
            try:
                self._provided.enter_context(self._connect())
            except GpuflowError as error:
                self._setup_error = error
                raise _NoCluster(str(error)) from error


def _is_not_an_abandoned_wait(record: logging.LogRecord) -> bool:
    """An interrupted `compute` leaves a wait for each of its results, and asyncio would print a traceback for each."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "AllExit")


class _NoCluster(BaseException):
    """Dask takes some errors from `default_client` to mean "compute on threads", which would hide this one."""
