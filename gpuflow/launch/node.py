"""The workers of one node of a Slurm job. `gpuflow launch` runs this module through srun."""

import asyncio
import dataclasses
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

import dask.config
from distributed import Client, Nanny, Worker, WorkerPlugin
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
#: What Slurm sends to end a job, and what people choose for its warning with `--signal`.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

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
    #: How many Slurm has allocated on the node.
    gpu_count: int = 0

    def command(self, scheduler: str) -> list[str]:
        return [sys.executable, "-m", "gpuflow.launch.node", scheduler, json.dumps(dataclasses.asdict(self))]


class _QuietEnding(WorkerPlugin):
    def teardown(self, worker: Worker) -> None:
        """A closing worker may cut off its own heartbeat, and would print a traceback at the end of a healthy job."""
        logging.getLogger("distributed.worker").addFilter(lambda record: "during heartbeat" not in str(record.msg))


async def _serve(scheduler: str, options: NodeOptions, cleanup: ExitStack) -> int:
    """After a signal the exit code is a shell's for that signal, as it is if the signal comes before its handler."""
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    try:
        client = await Client(scheduler, asynchronous=True, set_as_default=False, timeout=_CONNECT_TIMEOUT_S)
    except (OSError, ValueError) as error:
        print(f"gpuflow: node {node} cannot reach the scheduler: {error}", file=sys.stderr)
        return 1
    async with client:
        try:
            nannies = _nannies(scheduler, node, options, cleanup)
            await asyncio.gather(*nannies)
        except Exception as error:
            cause = str(error) if isinstance(error, GpuflowError) else repr(error.__cause__ or error)
            await client.log_event(TOPIC, {"node": node, "error": cause})
            return 1

        def close(number: int) -> None:
            exit_codes.append(128 + number)
            closing.extend(asyncio.ensure_future(nanny.close(reason="gpuflow-job-ended")) for nanny in nannies)

        exit_codes = [0]
        closing: list[asyncio.Future[Any]] = []
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, close, number)
        await client.log_event(TOPIC, {"node": node, "error": None})
    await asyncio.gather(*(nanny.finished() for nanny in nannies))
    return exit_codes[-1]


def _nannies(scheduler: str, node: str, options: NodeOptions, cleanup: ExitStack) -> list[Nanny]:
    # A worker that is killed leaves what it has spilled, and the next job on the node may be someone else's.
    scratch = tempfile.TemporaryDirectory(prefix="gpuflow-", dir=_scratch_parent(), ignore_cleanup_errors=True)
    common: dict[str, Any] = {
        "local_directory": cleanup.enter_context(scratch),
        # Left to itself, a worker would listen on every interface and not only on the way to the scheduler.
        **({"interface": options.interface} if options.interface else {"host": get_ip(get_address_host(scheduler))}),
        "dashboard": False,
        # A worker's HTTP server would otherwise listen on every interface.
        "dashboard_address": f"{LOOPBACK}:0",
        "death_timeout": _CONNECT_TIMEOUT_S,
        **guarded_worker({}),
    }
    gpus = [] if options.backend == "host" else find_gpus()
    if options.backend != "host" and len(gpus) < options.gpu_count:
        raise DeviceError(
            f"Slurm has allocated {options.gpu_count} GPU(s) there, and {len(gpus)} can be used; "
            f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}"
        )
    if not gpus and options.backend == "cuda":
        raise DeviceError("the cuda backend needs a GPU, and the job has none there; ask for one with --gres=gpu:1")
    if not gpus:
        threads = options.threads_per_worker or host_threads()
        common["plugins"] = (_QuietEnding(),)
        return [Nanny(scheduler, name=node, nthreads=threads, memory_limit=node_limits().ram_bytes, **common)]
    dask_cuda, copies = import_dask_cuda(), options.workers_per_device or 1
    gpu_node = GpuNode(gpus, len(gpus), options.workers_per_device, wants_mps=options.mps)
    cleanup.callback(gpu_node.close)
    common["nthreads"] = options.threads_per_worker or gpu_threads(options.workers_per_device)
    common["memory_limit"] = node_limits().ram_bytes // (len(gpus) * copies)
    with nannies_of_class(nanny_class(gpu_node)):
        names = [node, *(f"{node}.{copy}" for copy in range(1, copies))]
        return [nanny for name in names for nanny in dask_cuda.CUDAWorker(scheduler, name=name, **common).nannies]


def _scratch_parent() -> str | None:
    if folder := dask.config.get("temporary-directory", None):
        os.makedirs(folder, exist_ok=True)
    return folder or None


def _main(scheduler: str, options_json: str) -> int:
    options = NodeOptions(**json.loads(options_json))
    if options.import_path:
        sys.path.insert(0, options.import_path)
    # Slurm signals every process of a step. Python's tracker would die of it, and its successor print tracebacks.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with ExitStack() as cleanup:
        return asyncio.run(_serve(scheduler, options, cleanup))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
