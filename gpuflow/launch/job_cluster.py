"""A Dask cluster that spans a Slurm job: a scheduler in this process, and workers that srun starts on every node."""

import asyncio
import dataclasses
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import dask.config
from distributed import Scheduler
from distributed.core import Status

from gpuflow.cluster.dashboard import EarlyPage
from gpuflow.devices.processes import ProcessTree
from gpuflow.errors import ClusterError
from gpuflow.launch.credentials import job_credentials, warn_of_no_key
from gpuflow.launch.job_address import scheduler_host
from gpuflow.launch.job_nodes import JobNode, nodes_of
from gpuflow.launch.local import LOOPBACK
from gpuflow.launch.node import STOP_SIGNALS, TOPIC, NodeOptions
from gpuflow.launch.pages import guarded_scheduler
from gpuflow.launch.slurm_job import SlurmJob

#: Too short for anyone to notice in a job.
_POLL_S = 0.1
#: A hundred nodes that import from one parallel file system can take minutes.
_START_TIMEOUT_S = 600
#: A nanny's own patience with its worker.
_WORKERS_EXIT_S = 5
#: For workers to end, and srun to tell of it. Slurm's SIGKILL follows its SIGTERM by 30 s at most sites.
_STEPS_END_S = 25
#: Several of Dask's longest interval between heartbeats.
_HEARTBEAT_WAIT_S = 30


class JobScheduler(Scheduler):
    async def check_worker_ttl(self) -> None:
        """Slurm may just have resumed the job. Dask would restart every worker for the heartbeats that it missed."""
        for _ in range(_HEARTBEAT_WAIT_S):
            if all(time.time() - worker.last_seen <= (self.worker_ttl or 0) for worker in self.workers.values()):
                return
            await asyncio.sleep(1)
        await super().check_worker_ttl()


@dataclass(frozen=True)
class JobCluster:
    scheduler: Scheduler
    #: In a process with these variables, `Client()` connects to this cluster.
    client_environment: Mapping[str, str]
    nodes: Sequence[JobNode]
    #: For each node, its srun.
    _steps: Sequence[ProcessTree]
    #: By the node's position, in the order in which they ended.
    _exit_codes: dict[int, int] = dataclasses.field(default_factory=dict)

    def ended_nodes(self) -> list[str]:
        return [self.nodes[at].name for at in self._ended()]

    @property
    def is_stranded(self) -> bool:
        """A script may itself dismiss its workers, or shut the cluster down, and go on alone."""
        if len(self._ended()) < len(self.nodes) or self.scheduler.status != Status.running:
            return False
        # srun exits with 0 when its node has failed, too.
        return bool(any(self._ended().values()) or self.scheduler.unrunnable or self.scheduler.queued)

    @property
    def stop_signal(self) -> int | None:
        """The signal that ended the last node. Preemption and `--signal` reach a job's steps, not its batch script."""
        exit_codes = list(self._ended().values())
        return _signal_in(exit_codes[-1]) if len(exit_codes) == len(self.nodes) else None

    async def settle(self) -> None:
        """Until a worker answers or every node has ended, as a script may fail of a signal before srun tells of it."""
        deadline = time.monotonic() + _STEPS_END_S
        pings = [asyncio.ensure_future(self._answers(address)) for address in self.scheduler.workers]
        while len(self._ended()) < len(self.nodes) and time.monotonic() < deadline:
            if any(ping.done() and ping.result() for ping in pings):
                break
            await asyncio.sleep(_POLL_S)
        for ping in pings:
            ping.cancel()

    async def wait_for_nodes(self, give_up: Callable[[], object]) -> None:
        """Until the workers of every node have joined, `give_up` says so, or a signal has ended them."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not give_up():
            ended = dict(self._ended())
            reports = [report for _, report in self.scheduler.get_events(TOPIC)]
            for report in reports:
                if report["error"]:
                    raise ClusterError(f"no workers could start on node {report['node']}: {report['error']}")
            if len(reports) >= len(self.nodes) or self.stop_signal:
                return
            failed = [self.nodes[at].name for at, exit_code in ended.items() if not _signal_in(exit_code)]
            if failed or time.monotonic() > deadline:
                raise ClusterError(
                    f"workers started on only {len(reports)} of {len(self.nodes)} nodes, and srun "
                    + (f"has ended on node {failed[0]}" if failed else f"has had {_START_TIMEOUT_S} s")
                    + "; its messages are above. Every node must see this folder and reach "
                    f"{self.scheduler.address}; see --interface"
                )
            if ended:  # by a signal, which should reach the other nodes soon
                deadline = min(deadline, time.monotonic() + _STEPS_END_S)
            await asyncio.sleep(_POLL_S)

    def _ended(self) -> Mapping[int, int]:
        for at, step in enumerate(self._steps):
            if at not in self._exit_codes and step.wait(0):
                self._exit_codes[at] = shell_exit_code(step)
        return self._exit_codes

    async def _answers(self, worker: str) -> bool:
        try:
            return bool(await self.scheduler.rpc(worker).ping())
        except (OSError, RuntimeError):
            return False


@asynccontextmanager
async def job_cluster(job: SlurmJob, options: NodeOptions, protocol: str) -> AsyncIterator[JobCluster]:
    """Its workers are on their way when the block begins, and every process has ended after it."""
    nodes = await asyncio.to_thread(nodes_of, job)
    host = await asyncio.to_thread(scheduler_host, nodes, options.interface)
    with ExitStack() as stack:
        config = _ucx_config() if protocol == "ucx" else stack.enter_context(job_credentials(_shared_folder(), job.id))
        stack.enter_context(dask.config.set(config))
        if not (has_own_logging := dask.config.get("logging", None)):
            logging.getLogger("distributed").setLevel(logging.WARNING)
        pages = guarded_scheduler({"dashboard_address": f"{LOOPBACK}:0", "plugins": [EarlyPage()]})
        scheduler = await JobScheduler(host=host, port=0, protocol=protocol, **pages)
        steps: list[ProcessTree] = []
        patience_s = _WORKERS_EXIT_S  # After an error, a node may still be trying to join.
        try:
            variables = config_variables(config)
            quiet = {} if has_own_logging else config_variables({"logging.distributed": "warning"})
            for node in nodes:
                own = dataclasses.replace(options, gpu_count=node.gpu_count)
                env = node.step_environment({**os.environ, **variables, **quiet})
                steps.append(stack.enter_context(ProcessTree(node.srun(*own.command(scheduler.address)), env=env)))
            yield JobCluster(scheduler, {**variables, "DASK_SCHEDULER_ADDRESS": scheduler.address}, nodes, steps)
            patience_s = _STEPS_END_S
        finally:
            # Workers that leave by themselves spare the job's output and accounting a cancelled step.
            with suppress(TimeoutError):
                dismissals = [
                    scheduler.rpc(worker.nanny).terminate() for worker in scheduler.workers.values() if worker.nanny
                ]
                await asyncio.wait_for(asyncio.gather(*dismissals, return_exceptions=True), _WORKERS_EXIT_S)
            await scheduler.close(reason="gpuflow-job-ended")
            deadline = time.monotonic() + patience_s
            while not all(step.wait(0) for step in steps) and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_S)
            for step in steps:
                step.stop()


def shell_exit_code(tree: ProcessTree) -> int:
    exit_code = tree.ending().exit_code
    return exit_code if exit_code >= 0 else 128 - exit_code


def _signal_in(exit_code: int) -> int | None:
    return signal.Signals(exit_code - 128) if exit_code - 128 in STOP_SIGNALS else None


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
