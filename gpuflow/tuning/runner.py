"""A cluster as an experiment sees it: the devices that are there now, and timed calls on a chosen one."""

import asyncio
import concurrent.futures
import inspect
import os
import threading
import time
import warnings
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from distributed import Client, Scheduler

from gpuflow.cluster.attach import attach
from gpuflow.cluster.objective import nameplate_of
from gpuflow.cluster.requests import plugin_of
from gpuflow.errors import ClusterError, GpuflowWarning, InputError
from gpuflow.planning.watts import Nameplate
from gpuflow.settings import Settings
from gpuflow.tuning.timing import Timed

T = TypeVar("T")
#: A call on a worker. Its result is the function's value and a `Timed`. Cancelling it releases the task.
RemoteCall: TypeAlias = "concurrent.futures.Future[tuple[Any, Timed]]"

#: Dask holds the task of a lost worker for ever, so the workers are polled this often.
POLL_INTERVAL_S = 0.25
#: A nanny restarts a worker sooner than this.
_QUIET_WAIT_S = 30.0


@dataclass
class WorkerSnapshot:
    """Not a tuple, as Dask would send that on as plain lists."""

    nameplates: list[Nameplate]
    #: The present power of the devices that run nothing.
    idle_w: dict[str, float]
    watts: Mapping[str, tuple[float, float]] | None


class Runner:
    """Used from one thread, which is not the client's loop."""

    def __init__(self, client: Client, settings: Settings, workers: Iterable[object] | None) -> None:
        self._client, self._settings = client, settings
        self._names = None if workers is None else {str(name) for name in workers}
        self._model: tuple[str, str | None] | None = None
        self._calls: set[RemoteCall] = set()
        self._snapshot: WorkerSnapshot | None = None
        self._by_name: dict[str, Nameplate] = {}
        self._polled_at_s = self._populated_at_s = time.monotonic()
        self._has_warned = False
        self.is_interrupted = threading.Event()

    @property
    def watts(self) -> Mapping[str, tuple[float, float]] | None:
        """The caller's, over those that the run was attached with."""
        return {**((self._snapshot and self._snapshot.watts) or {}), **(self._settings.watts or {})}

    def idle_w(self, device: Nameplate) -> float:
        stated = device.stated_watts(self.watts)
        return stated[1] if stated else self._snapshot.idle_w.get(device.device_id, 0.0) if self._snapshot else 0.0

    def workers(self, *, fresh: bool = False) -> list[Nameplate]:
        """Those that are there now. With none for as long as `stall-timeout`, it raises."""
        if self.is_interrupted.is_set():
            raise asyncio.CancelledError
        is_first, now_s = self._snapshot is None, time.monotonic()
        if self._snapshot is None or fresh or now_s - self._polled_at_s >= POLL_INTERVAL_S:
            self._snapshot, self._polled_at_s = self._wait_for(self._poll()), now_s
        everyone = self._snapshot.nameplates
        found = list(filter(self._is_wanted, everyone))
        if is_first and everyone and not found:
            names = ", ".join(each.worker_name for each in everyone)
            raise InputError(f"the cluster has none of the workers {sorted(self._names or ())}; it has {names}")
        if found:
            self._populated_at_s = now_s
        elif now_s - self._populated_at_s > self._settings.stall_timeout_s:
            raise ClusterError(f"the cluster has had no worker to use for {self._settings.stall_timeout_s:g} s")
        elif now_s - self._populated_at_s > _QUIET_WAIT_S and not self._has_warned:
            self._has_warned = True
            message = f"the cluster has no worker to use; waiting up to {self._settings.stall_timeout_s:g} s for one"
            warnings.warn(message, GpuflowWarning, stacklevel=2)
        return found

    def keep_to_model_of(self, worker: Nameplate) -> None:
        self._model = worker.backend, worker.model

    def start(self, worker: Nameplate, function: Callable[..., Any], /, *args: Any) -> RemoteCall:
        async def run() -> tuple[Any, Timed]:
            future = self._client.submit(function, *args, pure=False, workers=[worker.address])
            try:
                return await future  # type: ignore[no-any-return]
            finally:
                future.release()

        call = self._on_loop(run())
        self._calls = {each for each in self._calls if not each.done()} | {call}
        return call

    def cancel_calls(self) -> None:
        for call in self._calls:
            call.cancel()

    def _is_wanted(self, worker: Nameplate) -> bool:
        is_named = self._names is None or bool(self._names & {worker.address, worker.worker_name, worker.device_id})
        return is_named and self._model in (None, (worker.backend, worker.model))

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        waiting = self._on_loop(work)
        while not concurrent.futures.wait([waiting], POLL_INTERVAL_S).done:
            if self._client.status in ("closing", "closed"):
                raise ClusterError("the client was closed, or lost its scheduler")
        return waiting.result()

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        if self._client.status != "running":
            work.close()
            raise ClusterError(f"the client is {self._client.status}")
        return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)  # type: ignore[union-attr]

    async def _poll(self) -> WorkerSnapshot:
        snapshot: WorkerSnapshot | None = await self._client.run_on_scheduler(_take_snapshot)
        if snapshot is not None:
            self._by_name.update((each.worker_name, each) for each in snapshot.nameplates)
            return snapshot
        if self._snapshot is None:
            raise ClusterError("gpuflow was detached from the cluster before the first call")
        # The work goes on unrecorded. A worker that a nanny restarts keeps its name, and so its device.
        known = self._by_name
        addresses = await self._client.run_on_scheduler(_addresses_by_name)
        present = [known[name]._replace(address=address) for name, address in addresses.items() if name in known]
        return WorkerSnapshot(present, {}, self._snapshot.watts)


def run_experiment(
    experiment: Callable[[Runner], T],
    fn: object,
    *,
    client: Client | None,
    store: str | os.PathLike[str] | None,
    watts: Mapping[Any, Any] | None,
    workers: Iterable[object] | None,
) -> Any:
    """Run an experiment in the cluster's run, or in one of its own. An asynchronous client gets an awaitable."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise InputError(f"fn must be an ordinary function, not {fn!r:.60}")
    settings = Settings.load(watts=watts)
    try:
        client = Client.current() if client is None else client
    except ValueError:
        raise ClusterError("there is no Dask client; start one with Client(gpuflow.local_cluster())") from None
    if not isinstance(client, Client):
        raise InputError(f"client must be a distributed.Client, not {type(client).__name__}")
    runner = Runner(client, settings, [workers] if isinstance(workers, str | int) else workers)

    def work() -> T:
        try:
            return experiment(runner)
        finally:
            runner.cancel_calls()

    async def work_in_thread() -> T:
        async with attach(client, store):
            try:
                return await asyncio.to_thread(work)
            finally:
                runner.is_interrupted.set()

    if client.asynchronous:
        return work_in_thread()
    with attach(client, store):
        return work()


def _addresses_by_name(dask_scheduler: Scheduler) -> dict[str, str]:
    return {str(worker.name): address for address, worker in dask_scheduler.workers.items()}


def _take_snapshot(dask_scheduler: Scheduler) -> WorkerSnapshot | None:
    if (plugin := plugin_of(dask_scheduler)) is None or not plugin.is_open:
        return None
    usable = [
        worker
        for address, worker in plugin.registry.workers.items()
        if address in dask_scheduler.workers and not worker.is_poisoned
    ]
    idle_w = {
        worker.info.device_id: worker.sample.power_w
        for worker in usable
        if worker.sample.power_w is not None and not plugin.recorder.running.get(worker.info.device_id)
    }
    return WorkerSnapshot([nameplate_of(dask_scheduler, worker) for worker in usable], idle_w, plugin.settings.watts)
