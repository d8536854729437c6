"""Clusters on one device, and one timed run of a graph on any of them."""

import gc
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import dask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from distributed import Client

import gpuflow
from benchmarks.side_by_side.cases import Case, Graph
from benchmarks.side_by_side.gauges import GpuGauge, HostGauge, release_caches
from gpuflow.errors import ClusterError

_RUN_TIMEOUT_S = 300
#: Dask's monitors would have the clusters that wait their turn take a quarter of a core from the one that is timed.
_QUIET = {
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.profile.enabled": False,
}
#: Workers that gpuflow is not attached to choose their array library by the devices that they see.
WITHOUT_GPUS = {"distributed.nanny.pre-spawn-environ.CUDA_VISIBLE_DEVICES": ""}


class Shape(NamedTuple):
    threads: int
    processes: int = 1


@dataclass
class Outcome:
    makespan_s: float
    #: Of the scheduler, the client and the workers together.
    cpu_s: float
    peak_bytes: int | None
    energy_j: float | None
    failure: str | None


class Rig:
    """Every cluster stays up throughout, so that starting processes and importing libraries are in no figure."""

    def __init__(self, gpu_uuid: str | None, shapes: Iterable[Shape]) -> None:
        self.gpu_uuid = gpu_uuid
        self.backend = "cuda" if gpu_uuid else "host"
        self._shapes = list(shapes)
        self._clients: dict[Shape, Client] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(dask.config.set(_QUIET))
            for shape in self._shapes:
                cluster = gpuflow.local_cluster(
                    1, shape.threads, backend=self.backend, workers_per_device=shape.processes, dashboard_address=None
                )
                stack.callback(close_cluster, cluster)
                self._clients[shape] = stack.enter_context(Client(cluster, set_as_default=False))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def warm_up(self, graph: Graph) -> None:
        """Have every worker import the libraries, compile the kernels and start its threads."""
        for client in self._clients.values():
            for worker in client.nthreads():
                future = client.get(graph.tasks, graph.output, workers=worker, sync=False)
                if failure := _attempt(partial(future.result, _RUN_TIMEOUT_S))[1]:
                    raise ClusterError(f"a small run to warm up failed: {failure}")
                future.cancel()
                _settle(client, on_gpu=self.gpu_uuid is not None)

    def run_stock(self, case: Case, graph: Graph, shape: Shape) -> Outcome:
        return timed_run(case, graph.tasks, graph.output, self._clients[shape], self.gpu_uuid)

    def run_declared(
        self, case: Case, graph: Graph, shape: Shape, sizes: Mapping[Hashable, int], capacity_bytes: int
    ) -> Outcome:
        """Stock Dask, with each task's size in `resources=`."""
        client = self._clients[shape]
        client.run(_offer_memory, capacity_bytes)
        annotations = {"resources": lambda key: {"memory": min(sizes.get(key, 0), capacity_bytes)}}
        tasks = HighLevelGraph({"all": MaterializedLayer(graph.tasks, annotations)}, {"all": set()})
        return timed_run(case, tasks, graph.output, client, self.gpu_uuid)

    def run_attached(
        self, case: Case, graph: Graph, shape: Shape, store: Path, capacity_bytes: int | None, mode: str = "place"
    ) -> Outcome:
        client = self._clients[shape]
        with gpuflow.attach(client, store, backend=self.backend, capacity=capacity_bytes, mode=mode) as run:
            outcome = timed_run(case, graph.tasks, graph.output, client, self.gpu_uuid)
        check_still_attached(store, run.id)
        return outcome


def timed_run(case: Case, tasks: Any, output: Hashable, client: Client, gpu_uuid: str | None) -> Outcome:
    if not gpu_uuid:
        gc.collect()  # or one run would pay for the garbage of those before it
    gauge = GpuGauge(gpu_uuid) if gpu_uuid else HostGauge(client)
    started_cpu_s, started_s = _cpu_s(client), time.perf_counter()
    future = client.get(tasks, output, sync=False)
    results, failure = _attempt(lambda: future.result(_RUN_TIMEOUT_S))
    makespan_s = time.perf_counter() - started_s
    cpu_s = sum(used_s - started_cpu_s.get(process, 0.0) for process, used_s in _cpu_s(client).items())
    usage = gauge.stop()
    future.cancel()
    _settle(client, on_gpu=gpu_uuid is not None)
    return Outcome(makespan_s, cpu_s, *usage, failure or _attempt(lambda: case.check(results))[1])


def check_still_attached(store: Path, run_id: str) -> None:
    if "failed" in gpuflow.read(store, "events", run=run_id)["message"].to_pylist():
        raise ClusterError("gpuflow detached during a run, so its time would be stock Dask's")


def _settle(client: Client, *, on_gpu: bool) -> None:
    """The next run uses the same keys, and must find none of them computed."""
    deadline = time.monotonic() + _RUN_TIMEOUT_S
    while client.run_on_scheduler(_scheduler_has_tasks) or any(_on_workers(client, _worker_has_tasks).values()):
        if time.monotonic() > deadline:
            raise ClusterError("a run's tasks are still on the cluster long after it was cancelled")
        time.sleep(0.01)
    _on_workers(client, release_caches, on_gpu)


def _on_workers(client: Client, call: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """gpuflow may retire a worker that it has added at any moment."""
    answers = client.run(call, *arguments, on_error="return")
    if errors := [each for each in answers.values() if isinstance(each, Exception) and not isinstance(each, OSError)]:
        raise errors[0]
    return {worker: answer for worker, answer in answers.items() if not isinstance(answer, OSError)}


def close_cluster(cluster: Any) -> None:
    # On a busy machine a killed worker can take longer to go than Dask waits.
    with suppress(TimeoutError):
        cluster.close()


def _attempt(call: Callable[[], Any]) -> tuple[Any, str | None]:
    try:
        return call(), None
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def _cpu_s(client: Client) -> dict[str, float]:
    return {"client": time.process_time(), **_on_workers(client, time.process_time)}


async def _offer_memory(capacity_bytes: int, dask_worker: Any) -> None:
    await dask_worker.set_resources(memory=capacity_bytes)


def _scheduler_has_tasks(dask_scheduler: Any) -> bool:
    return bool(dask_scheduler.tasks)


def _worker_has_tasks(dask_worker: Any) -> bool:
    return bool(dask_worker.state.tasks)
