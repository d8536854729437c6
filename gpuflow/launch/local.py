"""`gpuflow.local_cluster`: a cluster on this machine, with the threads that sharing needs."""

import asyncio
import copy
import logging
import socket
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from dask.system import CPU_COUNT
from distributed import LocalCluster, SchedulerPlugin, Security

from gpuflow.cluster.dashboard import EarlyPage
from gpuflow.devices import visible_gpus
from gpuflow.devices.discovery import find_gpus
from gpuflow.devices.node import node_limits
from gpuflow.devices.nvml import Gpu
from gpuflow.errors import DeviceError, GpuflowWarning, InputError
from gpuflow.launch.credentials import lend_key_to_clients, security_in_memory, warn_of_no_key
from gpuflow.launch.gpu_node import GpuNode, gpus_named
from gpuflow.launch.nanny import nanny_class
from gpuflow.launch.pages import guarded_scheduler, guarded_worker, with_token
from gpuflow.settings import Settings

#: Threads only bound the sharing: the ledger and the measured throughput decide how many are used.
THREADS_PER_DEVICE = 8

LOOPBACK = "127.0.0.1"

#: Many workers that import CUDA libraries from a parallel file system can take minutes.
_START_TIMEOUT_S = 300
#: With any of these, dask-cuda has RMM take memory, and so a context, as a worker starts.
_RMM_POOL_OPTIONS = ("rmm_pool_size", "rmm_async", "rmm_managed_memory")
#: With any of these, dask-cuda speaks UCX.
_UCX_OPTIONS = ("enable_tcp_over_ucx", "enable_infiniband", "enable_nvlink")
#: TLS, or no port at all.
_CLOSED_PROTOCOLS = ("tls", "wss", "inproc")


def local_cluster(
    n_workers: int | None = None,
    threads_per_worker: int | None = None,
    *,
    backend: str | None = None,
    workers_per_device: int | None = None,
    mps: bool = False,
    **kwargs: Any,
) -> LocalCluster:
    """A dask-cuda cluster on this machine's GPUs, or CPU workers where it has none.

    Other accounts cannot use it: it listens on loopback only, with its own key, which `Client(cluster)` takes from it.
    Its workers have the driver meter, and start CUDA only when a task, UCX or an RMM pool needs it.

    Parameters
    ----------
    n_workers
        The number of devices to use: by default every visible GPU, or one CPU worker.
    threads_per_worker
        The most tasks at once on a worker. By default 8, or a CPU worker's share of the cores if that is more.
    backend
        "cuda", "host", or by default the setting `gpuflow.backend`.
    workers_per_device
        A fixed number of processes on each GPU. By default there is one, and more while tasks that use PyTorch, JAX,
        cuDF or Numba wait for one. Tasks that hold the GIL share a GPU only through several.
    mps
        Start NVIDIA's MPS for the workers, so that kernels of different processes overlap.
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
    if not isinstance(mps, bool):
        raise InputError(f"mps must be True or False, not {mps!r}")
    backend = Settings.load(backend=backend).backend
    options = {
        "dashboard_address": f"{LOOPBACK}:8787" if _is_free(8787) else f"{LOOPBACK}:0",
        "worker_dashboard_address": None,
        "silence_logs": logging.ERROR,
        **({} if "interface" in kwargs else {"host": LOOPBACK}),
        **kwargs,
    }
    # Without an address of their own, Dask's HTTP servers listen on every interface.
    if options["dashboard_address"] is None:
        options["scheduler_kwargs"] = {
            "dashboard": False,
            "dashboard_address": f"{LOOPBACK}:0",
            **kwargs.get("scheduler_kwargs", {}),
        }
    scheduler_options = options.get("scheduler_kwargs") or {}
    options["scheduler_kwargs"] = {**scheduler_options, "plugins": [*scheduler_options.get("plugins", ()), EarlyPage()]}
    options = _with_key(options)
    if not uses_gpus(backend):
        if mps:
            warnings.warn("MPS is not started, since this cluster uses no GPU", GpuflowWarning, stacklevel=2)
        workers = 1 if n_workers is None else n_workers
        threads = threads_per_worker or host_threads(workers)
        return _showing_token(LocalCluster)(n_workers=workers, threads_per_worker=threads, **options)
    return _cuda_cluster(n_workers, threads_per_worker, workers_per_device, mps, options)


def uses_gpus(backend: str) -> bool:
    return backend == "cuda" or (backend == "auto" and bool(visible_gpus()))


def require_gpus() -> list[Gpu]:
    if not (gpus := find_gpus()):
        raise DeviceError("the cuda backend needs a GPU, and none is visible; `gpuflow doctor` says more")
    return gpus


def gpu_threads(workers_per_device: int | None) -> int:
    """For each of a GPU's workers."""
    return max(1, THREADS_PER_DEVICE // (workers_per_device or 1))


def host_threads(workers: int = 1) -> int:
    """For each of this machine's host workers."""
    return int(max(THREADS_PER_DEVICE, CPU_COUNT // max(workers, 1)))


def import_dask_cuda() -> ModuleType:
    if find_spec("dask_cuda") is None:
        raise DeviceError("this machine has a GPU, but dask-cuda is missing; install gpuflow[cu12] or gpuflow[cu13]")
    return import_module("dask_cuda")


def _with_key(options: dict[str, Any]) -> dict[str, Any]:
    """The user's own key stands, and so does a protocol that cannot carry one."""
    scheme, has_scheme, _ = (options.get("host") or "").partition("://")
    usual = scheme if has_scheme else "ucx" if any(map(options.get, _UCX_OPTIONS)) else "tls"
    protocol = (options.get("protocol") or usual).removesuffix("://")
    if protocol not in _CLOSED_PROTOCOLS:
        warn_of_no_key(f"the protocol {protocol}")
        return options
    security = options.get("security") or Security()
    if security is True or (
        isinstance(security, Security) and not security.get_tls_config_for_role("client")["ca_file"]
    ):
        security = security_in_memory()
    elif isinstance(security, Security) and not security.require_encryption:
        security = copy.copy(security)
        security.require_encryption = True
    lend_key_to_clients()
    scheduler_options = guarded_scheduler(options.get("scheduler_kwargs") or {})
    return guarded_worker(options) | {"protocol": protocol, "security": security, "scheduler_kwargs": scheduler_options}


@cache
def _showing_token(base: type[LocalCluster]) -> type[LocalCluster]:
    def dashboard_link(cluster: Any) -> str:
        return with_token(base.dashboard_link.fget(cluster), cluster.scheduler)  # type: ignore[attr-defined]

    return type(base.__name__, (base,), {"dashboard_link": property(dashboard_link)})


class _NodeCloser(SchedulerPlugin):
    """A cluster closes its scheduler after its workers."""

    name = "gpuflow-launch"

    def __init__(self, node: GpuNode) -> None:
        self._node = node

    async def close(self) -> None:
        try:
            await asyncio.to_thread(self._node.close)
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            self._node.close()


def _cuda_cluster(
    n_devices: int | None, threads: int | None, workers_per_device: int | None, mps: bool, options: dict[str, Any]
) -> LocalCluster:
    gpus, dask_cuda = require_gpus(), import_dask_cuda()
    if (named := options.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = gpus_named(named if isinstance(named, str) else ",".join(map(str, named)))
        if not gpus:
            raise InputError(f"CUDA_VISIBLE_DEVICES names no GPU of this machine: {named!r}")
    used_count, copies = n_devices or len(gpus), workers_per_device or 1
    has_rmm_pool = any(options.get(name) for name in _RMM_POOL_OPTIONS)
    node = GpuNode(gpus, used_count, workers_per_device, wants_mps=mps, has_rmm_pool=has_rmm_pool)
    scheduler_options = options.get("scheduler_kwargs") or {}
    options = {
        "memory_limit": node_limits().ram_bytes // (used_count * copies),
        **options,
        "worker_class": nanny_class(node, options.get("worker_class")),
        "log_spilling": False,  # dask-cuda refuses it beside a class of nanny, and otherwise ignores it.
        "scheduler_kwargs": {
            **scheduler_options,
            "plugins": [*scheduler_options.get("plugins", ()), _NodeCloser(node)],
        },
    }
    try:
        cluster: LocalCluster = _showing_token(dask_cuda.LocalCUDACluster)(
            n_workers=n_devices, threads_per_worker=threads or gpu_threads(workers_per_device), **options
        )
    except BaseException:
        node.close()
        raise
    if copies > 1:
        # dask-cuda refuses a device named twice, so each worker's specification is copied instead.
        for name, spec in list(cluster.worker_spec.items()):
            cluster.worker_spec.update({f"{name}.{serial}": spec for serial in range(1, copies)})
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
