"""The workers of one node of a Slurm job. `gpuflow launch` runs this module through srun."""

import asyncio
import dataclasses
import json
import os
import signal
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from distributed import Client, Nanny
from distributed.comm.addressing import get_address_host
from distributed.utils import get_ip

from gpuflow.cluster.compat.nanny import nannies_of_class
from gpuflow.devices.discovery import find_gpus
from gpuflow.devices.node import node_limits
from gpuflow.errors import DeviceError, GpuflowError
from gpuflow.launch.gpu_node import GpuNode
from gpuflow.launch.local import LOOPBACK, gpu_threads, host_threads, import_dask_cuda
from gpuflow.launch.nanny import nanny_class
from gpuflow.launch.pages import guarded_worker

#: Under this topic each node tells the scheduler, once, that its workers have joined or why they have not.
TOPIC = "gpuflow-node"

#: A scheduler that every node of a large job calls at once is slow to answer.
_CONNECT_TIMEOUT_S = 120


@dataclass(frozen=True)
class NodeOptions:
    backend: str
    threads_per_worker: int | None = None
    interface: str | None = None
    workers_per_device: int | None = None
    mps: bool = False
    #: The script's folder, from which its tasks may import.
    import_path: str | None = None

    def command(self, scheduler: str) -> list[str]:
        return [sys.executable, "-m", "gpuflow.launch.node", scheduler, json.dumps(dataclasses.asdict(self))]


async def _serve(scheduler: str, options: NodeOptions, cleanup: ExitStack) -> int:
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    try:
        nannies = _nannies(scheduler, node, options, cleanup)
        await asyncio.gather(*nannies)
    except Exception as error:
        cause = str(error) if isinstance(error, GpuflowError) else repr(error.__cause__ or error)
        await _tell(scheduler, node=node, error=cause)
        return 1
    await _tell(scheduler, node=node, error=None)

    def close() -> None:
        closing.extend(asyncio.ensure_future(nanny.close(reason="gpuflow-job-ended")) for nanny in nannies)

    closing: list[asyncio.Future[Any]] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, close)
    await asyncio.gather(*(nanny.finished() for nanny in nannies))
    return 0


def _nannies(scheduler: str, node: str, options: NodeOptions, cleanup: ExitStack) -> list[Nanny]:
    common: dict[str, Any] = {
        # Left to itself, a worker would listen on every interface and not only on the way to the scheduler.
        **({"interface": options.interface} if options.interface else {"host": get_ip(get_address_host(scheduler))}),
        "dashboard": False,
        # A worker's HTTP server would otherwise listen on every interface.
        "dashboard_address": f"{LOOPBACK}:0",
        "death_timeout": _CONNECT_TIMEOUT_S,
        **guarded_worker({}),
    }
    gpus = [] if options.backend == "host" else find_gpus()
    if not gpus and options.backend == "cuda":
        raise DeviceError("the cuda back end needs a GPU, and the job has none there; ask for one with --gres=gpu:1")
    if not gpus:
        threads = options.threads_per_worker or host_threads()
        return [Nanny(scheduler, name=node, nthreads=threads, memory_limit=node_limits().ram_bytes, **common)]
    dask_cuda, copies = import_dask_cuda(), options.workers_per_device or 1
    gpu_node = GpuNode(gpus, len(gpus), options.workers_per_device, wants_mps=options.mps)
    cleanup.callback(gpu_node.close)
    common["nthreads"] = options.threads_per_worker or gpu_threads(options.workers_per_device)
    common["memory_limit"] = node_limits().ram_bytes // (len(gpus) * copies)
    with nannies_of_class(nanny_class(gpu_node)):
        names = [node, *(f"{node}.{copy}" for copy in range(1, copies))]
        return [nanny for name in names for nanny in dask_cuda.CUDAWorker(scheduler, name=name, **common).nannies]


async def _tell(scheduler: str, **report: str | None) -> None:
    async with Client(scheduler, asynchronous=True, set_as_default=False, timeout=_CONNECT_TIMEOUT_S) as client:
        await client.log_event(TOPIC, report)


def _main(scheduler: str, options_json: str) -> int:
    options = NodeOptions(**json.loads(options_json))
    if options.import_path:
        sys.path.insert(0, options.import_path)
    with ExitStack() as cleanup:
        return asyncio.run(_serve(scheduler, options, cleanup))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
