"""`gpuflow.local_cluster`: a cluster on this machine, with the threads that sharing needs."""

import logging
import socket
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from dask.system import CPU_COUNT
from distributed import LocalCluster

from gpuflow.devices import visible_gpus
from gpuflow.errors import DeviceError, InputError
from gpuflow.settings import Settings

#: Threads only bound the sharing: the ledger and the measured throughput decide how many are used.
THREADS_PER_DEVICE = 8

LOOPBACK = "127.0.0.1"

_START_TIMEOUT_S = 300


def local_cluster(
    n_workers: int | None = None,
    threads_per_worker: int | None = None,
    *,
    backend: str | None = None,
    workers_per_device: int = 1,
    **kwargs: Any,
) -> LocalCluster:
    """A dask-cuda cluster on this machine's GPUs, or host workers where it has none. It listens on loopback only.

    Parameters
    ----------
    n_workers
        The number of devices to use: by default every visible GPU, or one host worker.
    threads_per_worker
        The most tasks that a worker may run at once.
    backend
        "cuda", "host", or by default the setting `gpuflow.backend`.
    workers_per_device
        Processes on each GPU. Tasks that hold the GIL, or use PyTorch, JAX or cuDF, share a GPU only through several.
    kwargs
        Passed to `LocalCUDACluster` or `LocalCluster`.
    """
    for name, count, least in (
        ("n_workers", n_workers, 0),  # a cluster may start empty, and be scaled
        ("threads_per_worker", threads_per_worker, 1),
        ("workers_per_device", workers_per_device, 1),
    ):
        if count is not None and (not isinstance(count, int) or count < least):
            raise InputError(f"{name} must be a whole number of at least {least}, not {count!r}")
    backend = Settings.load(backend=backend).backend
    options = {
        "dashboard_address": f"{LOOPBACK}:8787" if _is_free(8787) else f"{LOOPBACK}:0",
        "worker_dashboard_address": None,
        "silence_logs": logging.ERROR,
        **({} if "interface" in kwargs else {"host": LOOPBACK}),
        **kwargs,
    }
    if kwargs.get("processes") is False and not kwargs.get("security"):
        options.setdefault("protocol", "tcp://")  # Dask's own choice for such workers takes no host
    # Without an address of their own, Dask's HTTP servers listen on every interface.
    if options["dashboard_address"] is None:
        options["scheduler_kwargs"] = {
            "dashboard": False,
            "dashboard_address": f"{LOOPBACK}:0",
            **kwargs.get("scheduler_kwargs", {}),
        }
    if backend == "host" or (backend == "auto" and not visible_gpus()):
        workers = 1 if n_workers is None else n_workers
        threads = threads_per_worker or host_threads(workers)
        return LocalCluster(n_workers=workers, threads_per_worker=threads, **options)
    threads = threads_per_worker or max(1, THREADS_PER_DEVICE // workers_per_device)
    return _cuda_cluster(n_workers, threads, workers_per_device, options)


def host_threads(workers: int = 1) -> int:
    """For each of this machine's host workers."""
    return int(max(THREADS_PER_DEVICE, CPU_COUNT // max(workers, 1)))


def import_dask_cuda() -> ModuleType:
    if find_spec("dask_cuda") is None:
        raise DeviceError("this machine has a GPU, but dask-cuda is missing; install gpuflow[cu12] or gpuflow[cu13]")
    return import_module("dask_cuda")


def _cuda_cluster(
    n_devices: int | None, threads: int, workers_per_device: int, options: dict[str, Any]
) -> LocalCluster:
    if not visible_gpus():
        raise DeviceError("the cuda back end needs a GPU, and none is visible; `gpuflow doctor` says more")
    if workers_per_device > 1:
        devices = n_devices or len(visible_gpus())
        options.setdefault("memory_limit", 1 / (devices * workers_per_device))
    cluster: LocalCluster = import_dask_cuda().LocalCUDACluster(
        n_workers=n_devices, threads_per_worker=threads, **options
    )
    if workers_per_device > 1:
        # dask-cuda refuses a device named twice, so each worker's specification is copied instead.
        for name, spec in list(cluster.worker_spec.items()):
            cluster.worker_spec.update({f"{name}.{copy}": spec for copy in range(1, workers_per_device)})
        cluster.scale(len(cluster.worker_spec))
        if not cluster.asynchronous:
            cluster.wait_for_workers(len(cluster.worker_spec), timeout=_START_TIMEOUT_S)
    return cluster


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
