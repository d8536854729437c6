"""The cluster of a script that makes none: one worker, on one device, inside the script's own process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import dask.config
from distributed import Worker

from gpuflow.cluster.attempt import open_backends
from gpuflow.cluster.compat.by_reference import POOL_RESOURCE, ReferenceClient, ThreadsOnCluster, name_process_after
from gpuflow.devices.host import HostBackend
from gpuflow.launch.attaching import StandIn
from gpuflow.launch.local import (
    LOOPBACK,
    gpu_threads,
    host_threads,
    import_dask_cuda,
    local_cluster,
    require_gpus,
    uses_gpus,
)
from gpuflow.settings import Settings

_CONFIG = {
    # The process's memory is the script's too. Dask would pause for it, and spill the script's objects.
    **{f"distributed.worker.memory.{threshold}": False for threshold in ("target", "spill", "pause")},
    # Nothing is serialised, so a log of messages would keep the graphs and the errors in them alive.
    "distributed.admin.low-level-log-length": 0,
    # A task that holds the GIL stops the heartbeats, and the worker cannot be lost.
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def in_process_cluster(threads: int | None) -> Iterator[StandIn]:
    """Its client is not the default client, for which Dask and xarray would build other graphs than for threads."""
    options: dict[str, Any] = {"host": None, "protocol": "inproc", "resources": POOL_RESOURCE}
    options["scheduler_kwargs"] = {"dashboard": False}  # Dask's takes half a second to import; the live page stays
    if has_gpu := uses_gpus(Settings.load().backend):
        require_gpus()
        import_dask_cuda()
        buffer = import_module("dask_cuda.device_host_file").DeviceHostFile
        options["data"] = buffer, {"device_memory_limit": None, "memory_limit": None}
    threads = threads or (gpu_threads(1) if has_gpu else host_threads())
    name_process_after(LOOPBACK)
    with ExitStack() as stack, ExitStack() as closing_first:
        with dask.config.set(_CONFIG):
            cluster = stack.enter_context(
                local_cluster(1, threads, backend="host", processes=False, worker_class=_ScriptWorker, **options)
            )
            client = closing_first.enter_context(ReferenceClient(cluster, set_as_default=False))  # type: ignore[no-untyped-call]
        scheduler = ThreadsOnCluster(client)
        stack.enter_context(scheduler.hooked(_hand_over))

        def get(*args: Any, **options: Any) -> Any:
            if not scheduler.is_task_thread():
                _exempt_thread()
            return scheduler.get(*args, **options)

        _exempt_thread()
        yield StandIn(client, get)


def _hand_over(results: object) -> None:
    """On a GPU, what the script keeps goes on taking room."""
    for backend in open_backends:
        if isinstance(backend, HostBackend):
            backend.hand_over(results)


def _exempt_thread() -> None:
    """What the script itself allocates is no task's, and never waits for one."""
    for backend in open_backends:
        backend.exempt_thread()


class _ScriptWorker(Worker):
    def __init__(self, *args: Any, **options: Any) -> None:
        # An address inside the process has no host for its HTTP server to take.
        super().__init__(*args, **{**options, "dashboard_address": f"{LOOPBACK}:0"})
        self.metrics.pop("rmm", None)  # It would start CUDA at the first heartbeat, to report on no pool.

    async def close(self, *args: Any, **options: Any) -> Any:
        return await super().close(*args, **{**options, "executor_wait": False})
