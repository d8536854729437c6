"""The workers of one node of a Slurm job. `gpuflow launch` runs this module through srun."""

import asyncio
import dataclasses
import json
import os
import signal
import socket
import sys
from dataclasses import dataclass
from typing import Any

from distributed import Client, Nanny
from distributed.comm.addressing import get_address_host
from distributed.system import MEMORY_LIMIT
from distributed.utils import get_ip

from gpuflow.devices import visible_gpus
from gpuflow.errors import DeviceError, GpuflowError
from gpuflow.launch.local import LOOPBACK, THREADS_PER_DEVICE, host_threads, import_dask_cuda

#: Under this topic each node tells the scheduler, once, that its workers have joined or why they have not.
TOPIC = "gpuflow-node"

_CONNECT_TIMEOUT_S = 120


@dataclass(frozen=True)
class NodeOptions:
    backend: str
    threads_per_worker: int | None = None
    interface: str | None = None
    #: The script's folder, from which its tasks may import.
    import_path: str | None = None

    def command(self, scheduler: str) -> list[str]:
        return [sys.executable, "-m", "gpuflow.launch.node", scheduler, json.dumps(dataclasses.asdict(self))]


async def _serve(scheduler: str, options: NodeOptions) -> int:
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    try:
        nannies = _nannies(scheduler, node, options)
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


def _nannies(scheduler: str, node: str, options: NodeOptions) -> list[Nanny]:
    common: dict[str, Any] = {
        "name": node,
        # Left to itself, a worker would listen on every interface and not only on the way to the scheduler.
        **({"interface": options.interface} if options.interface else {"host": get_ip(get_address_host(scheduler))}),
        "dashboard": False,
        # A worker's HTTP server has no authentication, and would otherwise listen on every interface.
        "dashboard_address": f"{LOOPBACK}:0",
        "death_timeout": _CONNECT_TIMEOUT_S,
    }
    gpus = [] if options.backend == "host" else visible_gpus()
    if not gpus and options.backend == "cuda":
        raise DeviceError("the cuda back end needs a GPU, and the job has none there; ask for one with --gres=gpu:1")
    if not gpus:
        threads = options.threads_per_worker or host_threads()
        return [Nanny(scheduler, nthreads=threads, memory_limit=_ram_bytes(), **common)]
    threads = options.threads_per_worker or THREADS_PER_DEVICE
    workers = import_dask_cuda().CUDAWorker(
        scheduler, nthreads=threads, memory_limit=_ram_bytes() // len(gpus), **common
    )
    return list(workers.nannies)


def _ram_bytes() -> int:
    """Dask looks for a limit only in its own cgroup, and Slurm sets it on an ancestor, if at all."""
    per_node, per_cpu, cpus = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return int(min((per_node or per_cpu * cpus) * 2**20 or MEMORY_LIMIT, MEMORY_LIMIT))


async def _tell(scheduler: str, **report: str | None) -> None:
    async with Client(scheduler, asynchronous=True, set_as_default=False, timeout=_CONNECT_TIMEOUT_S) as client:
        await client.log_event(TOPIC, report)


def _main(scheduler: str, options_json: str) -> int:
    options = NodeOptions(**json.loads(options_json))
    if options.import_path:
        sys.path.insert(0, options.import_path)
    return asyncio.run(_serve(scheduler, options))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
