"""One script's run in a Slurm job, ended in time for the store to be sealed."""

import asyncio
import dataclasses
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from gpuflow.cluster.provenance import run_row
from gpuflow.cluster.requests import join_run, plugin_of, with_absolute_store
from gpuflow.devices.processes import ProcessTree
from gpuflow.errors import ClusterError, GpuflowError
from gpuflow.launch.job_cluster import JobCluster, config_variables, job_cluster
from gpuflow.launch.local import LOOPBACK
from gpuflow.launch.node import NodeOptions
from gpuflow.launch.pages import with_token
from gpuflow.launch.script import load_script
from gpuflow.launch.slurm_job import SlurmJob
from gpuflow.settings import Settings
from gpuflow.store import StoreWriter

#: As `timeout` has it.
WALLTIME_EXIT_CODE = 124

#: Too short for anyone to notice in a job.
_POLL_S = 0.1
#: An administrator may shorten a job's limit. Asking more often would burden Slurm's controller.
_ASK_SLURM_EVERY_S = 600
#: Slurm's SIGKILL follows its SIGTERM by 30 s at most sites.
_LONGEST_GRACE_S = 15
#: Twice what a cancelled program is given before it is killed.
_PROGRAMS_END_S = 4


@dataclass(frozen=True)
class JobScript:
    """What the job is to run. It gets a process of its own, so that it can be stopped whatever it is doing."""

    argv: tuple[str, ...]
    name: str
    #: None for a program.
    script: str | None

    @classmethod
    def of(cls, script: str, arguments: Sequence[str], name: str | None = None) -> Self:
        name = name or os.path.basename(script).removesuffix(".py")
        if not script.endswith(".py") and shutil.which(script):
            return cls((script, *arguments), name, None)
        load_script(script)
        return cls((sys.executable, "-m", "gpuflow", "run", "--", script, *arguments), name, os.path.abspath(script))


class _Stop:
    """Whether the work must stop now, for a signal or for the walltime."""

    def __init__(self, job: SlurmJob, margin_s: float) -> None:
        self._job = job
        self.outcome: str | None = None
        self.exit_code = 0
        left_s = job.seconds_left()
        #: A short job keeps most of its time.
        self.margin_s = margin_s if left_s is None else min(margin_s, left_s / 2)
        self._ends_at = math.inf if left_s is None else time.monotonic() + left_s
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._decide, "interrupted", 128 + number)
        self._clock = asyncio.create_task(self._watch_the_clock())

    async def _watch_the_clock(self) -> None:
        # Slurm is asked once more at the last moment, as the limit may have been raised.
        while (spare_s := self._ends_at - self.margin_s - time.monotonic()) > 1:
            await asyncio.sleep(min(spare_s, _ASK_SLURM_EVERY_S))
            if (left_s := await asyncio.to_thread(self._job.seconds_left)) is not None:
                self._ends_at = time.monotonic() + left_s
        self._decide("walltime", WALLTIME_EXIT_CODE)

    def _decide(self, outcome: str, exit_code: int) -> None:
        if self.outcome is None:
            self.outcome, self.exit_code = outcome, exit_code


async def run_in_job(
    job: SlurmJob,
    work: JobScript,
    given: Mapping[str, str],
    options: NodeOptions,
    *,
    protocol: str,
    margin_s: float,
    say: Callable[[str], None],
) -> int:
    """`given` holds the settings from the command line. Returns the job's exit code."""
    settings = Settings.load(**given)
    store = with_absolute_store(settings).store
    StoreWriter(store).close()  # Its faults should not wait for the workers to start.
    stop = _Stop(job, margin_s)
    if work.script:
        options = dataclasses.replace(options, import_path=os.path.dirname(os.path.realpath(work.script)))
        sys.path.append(str(options.import_path))  # The scheduler unpickles the script's tasks too.

    async with job_cluster(job, options, protocol) as cluster:
        await cluster.wait_for_nodes(give_up=lambda: stop.outcome)
        if stop.exit_code:
            say(f"The job ended ({stop.outcome}) before its workers had started.")
            return stop.exit_code
        row = await asyncio.to_thread(run_row, work.name, work.script or shutil.which(work.argv[0]))
        run = await join_run(cluster.scheduler, settings, row, "launch", client_id=None, gives_way=True)
        if isinstance(run, GpuflowError):
            raise run
        say(f"Run {run['run_id']}: {len(run['devices'])} device(s) on {job.nodes} node(s), recording in {store}")
        page = f"http://{LOOPBACK}:{cluster.scheduler.service_ports['dashboard']}/gpuflow"
        say(f"Dashboard, on this node only: {with_token(page, cluster.scheduler)}")

        config = {f"gpuflow.{key}": value for key, value in {**given, "store": store}.items()}
        outcome = "error"
        try:
            exit_code = await _supervise(
                work, {**cluster.client_environment, **config_variables(config)}, cluster, stop
            )
            outcome = stop.outcome or ("error" if exit_code else "ok")
        finally:
            await _seal(cluster, outcome)
        if stop.outcome == "walltime":
            say("Stopped ahead of the walltime. The store is sealed; submit the job again to go on.")
        return stop.exit_code or exit_code


async def _supervise(work: JobScript, variables: Mapping[str, str], cluster: JobCluster, stop: _Stop) -> int:
    grace_s = min(stop.margin_s / 3, _LONGEST_GRACE_S)
    # Ctrl-C's signal is the one on which Snakemake cancels its jobs, and a script runs its `finally` blocks.
    with ProcessTree(work.argv, env={**os.environ, **variables}, stop_signal=signal.SIGINT, grace_s=grace_s) as tree:
        while not (tree.wait(0) or stop.outcome or cluster.has_lost_every_node):
            await asyncio.sleep(_POLL_S)
        is_stranded = not (tree.wait(0) or stop.outcome)
        tree.stop()
        if stop.outcome and (plugin := plugin_of(cluster.scheduler)):
            await plugin.flush()  # There may be no time left for more.
        while not tree.wait(0):  # It needs the scheduler to end in order, so the loop must go on.
            await asyncio.sleep(_POLL_S)
    if is_stranded and not stop.outcome:
        raise ClusterError(f"the workers of every node have ended, so {work.name} was stopped")
    exit_code = tree.ending().exit_code
    return exit_code if exit_code >= 0 else 128 - exit_code


async def _seal(cluster: JobCluster, outcome: str) -> None:
    """Dask cancels the tasks of a client that has left. Those that end soon are recorded so, and the rest as lost."""
    if plugin := plugin_of(cluster.scheduler):
        deadline = time.monotonic() + _PROGRAMS_END_S
        while plugin.snapshot()["running"] and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        await plugin.stop(outcome)
