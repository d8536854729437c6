"""A Dask cluster that spans a Slurm job: a scheduler in this process, and workers that srun starts on every node."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import dask.config
from distributed import Scheduler
from distributed.utils import get_ip_interface

from gpuflow.devices.processes import ProcessTree
from gpuflow.errors import ClusterError, InputError
from gpuflow.launch.credentials import job_credentials, warn_of_no_key
from gpuflow.launch.local import LOOPBACK
from gpuflow.launch.node import TOPIC, NodeOptions
from gpuflow.launch.pages import guarded_scheduler
from gpuflow.launch.slurm_job import SlurmJob, step_environment

#: Too short for anyone to notice in a job.
_POLL_S = 0.1
#: A hundred nodes that import from one parallel file system can take minutes.
_START_TIMEOUT_S = 600
#: A nanny's own patience with its worker.
_WORKERS_EXIT_S = 5


@dataclass(frozen=True)
class JobCluster:
    job: SlurmJob
    scheduler: Scheduler
    #: In a process with these variables, `Client()` connects to this cluster.
    client_environment: Mapping[str, str]
    _srun: ProcessTree

    @property
    def has_lost_every_node(self) -> bool:
        return self._srun.wait(0)

    async def wait_for_nodes(self, give_up: Callable[[], object]) -> None:
        """Until the workers of every node have joined, or `give_up` says so."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not give_up():
            has_ended = self.has_lost_every_node
            reports = [report for _, report in self.scheduler.get_events(TOPIC)]
            for report in reports:
                if report["error"]:
                    raise ClusterError(f"no workers could start on node {report['node']}: {report['error']}")
            if len(reports) >= self.job.nodes:
                return
            if has_ended or time.monotonic() > deadline:
                raise ClusterError(
                    f"workers started on only {len(reports)} of {self.job.nodes} nodes, and srun "
                    + ("has ended; its messages are above" if has_ended else f"has had {_START_TIMEOUT_S} s")
                    + f". Every node must see this folder and reach {self.scheduler.address}; see --interface"
                )
            await asyncio.sleep(_POLL_S)


@asynccontextmanager
async def job_cluster(job: SlurmJob, options: NodeOptions, protocol: str) -> AsyncIterator[JobCluster]:
    """Its workers are on their way when the block begins, and every process has ended after it."""
    host = _scheduler_host(job, options.interface)
    with ExitStack() as stack:
        config = _ucx_config() if protocol == "ucx" else stack.enter_context(job_credentials(_shared_folder(), job.id))
        stack.enter_context(dask.config.set(config))
        if not (has_own_logging := dask.config.get("logging", None)):
            logging.getLogger("distributed").setLevel(logging.WARNING)
        pages = guarded_scheduler({"dashboard_address": f"{LOOPBACK}:0"})
        scheduler = await Scheduler(host=host, port=0, protocol=protocol, **pages)
        srun = None
        try:
            variables = config_variables(config)
            argv = job.on_every_node(*options.command(scheduler.address))
            quiet = {} if has_own_logging else config_variables({"logging.distributed": "warning"})
            srun = stack.enter_context(ProcessTree(argv, env=step_environment({**os.environ, **variables, **quiet})))
            yield JobCluster(job, scheduler, {**variables, "DASK_SCHEDULER_ADDRESS": scheduler.address}, srun)
        finally:
            # Workers that leave by themselves spare the job's output and accounting a cancelled step.
            with suppress(TimeoutError):
                dismissals = [
                    scheduler.rpc(worker.nanny).terminate() for worker in scheduler.workers.values() if worker.nanny
                ]
                await asyncio.wait_for(asyncio.gather(*dismissals, return_exceptions=True), _WORKERS_EXIT_S)
            await scheduler.close(reason="gpuflow-job-ended")
            if srun:
                await asyncio.to_thread(srun.wait, _WORKERS_EXIT_S)


def config_variables(config: Mapping[str, object]) -> dict[str, str]:
    """Dask config as environment variables, which Dask reads as Python literals."""
    return {f"DASK_{key.upper().replace('.', '__').replace('-', '_')}": repr(value) for key, value in config.items()}


def _ucx_config() -> Mapping[str, object]:
    warn_of_no_key("--protocol ucx")
    if find_spec("distributed_ucxx") is None:
        raise ClusterError("--protocol ucx needs the package distributed-ucxx-cu12 or distributed-ucxx-cu13")
    return {"distributed.comm.require-encryption": False, "distributed-ucxx.create-cuda-context": True}


def _shared_folder() -> Path:
    return Path.cwd() if os.access(".", os.W_OK) else Path.home()


def _scheduler_host(job: SlurmJob, interface: str | None) -> str:
    if interface:
        try:
            return str(get_ip_interface(interface))
        except ValueError as error:
            raise InputError(f"--interface: {error}") from None
    if job.is_on_this_node_alone:
        return LOOPBACK
    name = job.address_of_this_node()
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise ClusterError(f"cannot find the address of {name} ({error}); name a network with --interface") from None
