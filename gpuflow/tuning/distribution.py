"""`gpuflow.distribute`: the `Supervisor`'s decisions, carried out on a cluster."""

import concurrent.futures
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from distributed import Client, KilledWorker

from gpuflow.errors import ClusterError, GpuflowWarning, InputError
from gpuflow.planning.front import time_weight
from gpuflow.planning.supervisor import Supervisor
from gpuflow.planning.watts import Nameplate
from gpuflow.settings import parse_seconds
from gpuflow.tasks.hints import hints_of
from gpuflow.tuning.runner import POLL_INTERVAL_S, RemoteCall, Runner, run_experiment
from gpuflow.tuning.timing import TimedCall
from gpuflow.units import format_seconds

#: A chunk that has failed, or taken its worker with it, this often is itself at fault.
_MOST_TRIES = 3
#: A device that has failed this many chunks, which others then ran, gets no more.
_MOST_DEVICE_FAILURES = 2


def distribute(
    fn: Callable[[Any], Any],
    items: Iterable[Any],
    *,
    objective: str | float = "time",
    deadline_s: float | str | None = None,
    watts: Mapping[Any, Any] | None = None,
    workers: Iterable[object] | None = None,
    client: Client | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Any:
    """Compute `[fn(item) for item in items]` on unequal devices, for the least time or energy. Items are equal chunks.

    Each device runs one chunk at a time. Its speed and power are learned from the chunks that it runs, and the rest are
    planned again when a device joins, fails or changes speed.

    Parameters
    ----------
    deadline_s
        Keep to the plans that end within this time. If the first chunks show that none can, raises `ValueError`. If a
        later fault puts it out of reach, the rest runs as fast as it can, with a warning.
    workers
        The names, addresses or device ids of the workers to use; by default all.
    objective, watts, client, store
        As for `sweep`.
    """
    time_weight(objective)
    limit_s = None if deadline_s is None or deadline_s == math.inf else parse_seconds(deadline_s, "deadline_s")
    if not isinstance(items, Iterable):
        raise InputError(f"items must be a list of chunks, not a {type(items).__name__}")
    chunks = list(items)

    def experiment(runner: Runner) -> list[Any]:
        return _Coordinator(runner, fn, chunks, objective, limit_s).run()

    return run_experiment(experiment, fn, client=client, store=store, watts=watts, workers=workers)


class _Coordinator:
    def __init__(
        self,
        runner: Runner,
        fn: Callable[[Any], Any],
        items: list[Any],
        objective: str | float,
        deadline_s: float | None,
    ) -> None:
        self._runner, self._call, self._items, self._deadline_s = runner, TimedCall(fn), items, deadline_s
        self._supervisor = Supervisor(len(items), objective, deadline_s)
        self._may_retry = (hints := hints_of(fn)) is None or hints.restartable is not False
        self._results: list[Any] = [None] * len(items)
        self._began_s = time.monotonic()
        #: By device: the one worker through which it is used, and the chunk that it runs.
        self._workers: dict[str, Nameplate] = {}
        self._running: dict[str, tuple[int, RemoteCall]] = {}
        self._left_out: set[str] = set()
        self._tries: Counter[int] = Counter()
        self._device_failures: Counter[str] = Counter()
        #: Devices on which a chunk raised. They rest until another device shows whether the chunk is sound.
        self._suspects: dict[str, tuple[int, BaseException]] = {}

    @property
    def _now_s(self) -> float:
        return time.monotonic() - self._began_s

    def run(self) -> list[Any]:
        supervisor, runner = self._supervisor, self._runner
        for worker in runner.workers() if supervisor.needs_watts else ():
            if error := worker.lack_of_watts(runner.watts):
                raise error
        while not supervisor.is_done:
            self._follow_workers(runner.workers())
            if self._suspects and self._suspects.keys() >= self._workers.keys():
                raise min(self._suspects.values(), key=lambda failure: failure[0])[1]
            for chunk, device in supervisor.decide(self._now_s):
                self._running[device] = chunk, runner.start(self._workers[device], self._call, self._items[chunk])
            if calls := [call for _, call in self._running.values()]:
                concurrent.futures.wait(calls, POLL_INTERVAL_S, concurrent.futures.FIRST_COMPLETED)
            else:
                time.sleep(POLL_INTERVAL_S)
            for device in [device for device, (_, call) in self._running.items() if call.done()]:
                self._conclude(device)
        if self._deadline_s is not None and self._now_s > self._deadline_s:
            _warn(f"the chunks took {format_seconds(self._now_s)}, past the deadline of {self._deadline_s:g} s")
        return self._results

    def _follow_workers(self, present: list[Nameplate]) -> None:
        addresses = {worker.address for worker in present}
        for device in [device for device, worker in self._workers.items() if worker.address not in addresses]:
            self._lose(device)
        for worker in present:
            device = worker.device_id
            if device in self._workers or device in self._left_out:
                continue
            if self._supervisor.needs_watts and (error := worker.lack_of_watts(self._runner.watts)):
                if not self._workers:
                    raise error
                self._left_out.add(device)
                _warn(f"a worker that joined gets no chunks: {error}")
                continue
            self._workers[device] = worker
            stated = worker.stated_watts(self._runner.watts)
            self._supervisor.add_device(device, self._now_s, stated[0] if stated else None, self._runner.idle_w(worker))

    def _lose(self, device: str) -> None:
        worker = self._workers.pop(device)
        self._suspects.pop(device, None)
        self._supervisor.remove_device(device, self._now_s)
        if device in self._running:
            chunk, call = self._running.pop(device)
            call.cancel()
            self._tries[chunk] += 1
            if self._tries[chunk] >= _MOST_TRIES:
                name = worker.worker_name
                raise ClusterError(f"item {chunk} was tried {_MOST_TRIES} times, and worker {name} died running it")

    def _conclude(self, device: str) -> None:
        chunk, call = self._running[device]
        error = None if call.cancelled() else call.exception()
        if call.cancelled() or error is not None:
            present = {worker.address for worker in self._runner.workers(fresh=True)}
            if error is None or isinstance(error, KilledWorker) or self._workers[device].address not in present:
                self._lose(device)
            else:
                self._suspect(device, chunk, error)
            return
        del self._running[device]
        self._results[chunk], timed = call.result()
        self._supervisor.finished(device, self._now_s, timed.watts)
        for suspect in [suspect for suspect, (its_chunk, _) in self._suspects.items() if its_chunk == chunk]:
            self._blame(suspect)

    def _suspect(self, device: str, chunk: int, error: BaseException) -> None:
        del self._running[device]
        self._tries[chunk] += 1
        if self._tries[chunk] >= _MOST_TRIES or not self._may_retry:
            raise error
        self._suspects[device] = chunk, error
        self._supervisor.take_back(device, self._now_s)
        self._supervisor.set_paused(device, True)

    def _blame(self, device: str) -> None:
        chunk, error = self._suspects.pop(device)
        self._device_failures[device] += 1
        self._supervisor.set_paused(device, False)
        is_out = self._device_failures[device] >= _MOST_DEVICE_FAILURES
        if is_out:
            self._left_out.add(device)
            self._lose(device)
        verdict = ", and gets no more" if is_out else ""
        _warn(f"device {device} failed on item {chunk}, which another then ran{verdict}: {error!r:.200}")


def _warn(message: str) -> None:
    warnings.warn(message, GpuflowWarning, stacklevel=2)
