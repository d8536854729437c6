"""One script's run in a Slurm job, ended in time for the store to be sealed."""

import asyncio
import dataclasses
import math
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress

from gpuflow.cluster.requests import join_run, plugin_of
from gpuflow.devices.processes import ProcessTree
from gpuflow.errors import ClusterError, GpuflowError, GpuflowWarning
from gpuflow.launch.job_cluster import JobCluster, config_variables, job_cluster, shell_exit_code
from gpuflow.launch.job_script import JobScript
from gpuflow.launch.local import LOOPBACK
from gpuflow.launch.node import STOP_SIGNALS, NodeOptions
from gpuflow.launch.pages import make_output_private, with_token
from gpuflow.launch.slurm_job import SlurmJob
from gpuflow.settings import Settings
from gpuflow.store import StoreWriter

#: As `timeout` has it.
WALLTIME_EXIT_CODE = 124

#: Too short for anyone to notice in a job.
_POLL_S = 0.1
#: An administrator may shorten a job's limit. Asking more often would burden Slurm's controller.
_ASK_SLURM_EVERY_S = 600
#: At the last moment, a Slurm that does not answer is asked again this often, over the first half of the margin.
_LAST_TRIES = 5
#: SIGCONT ends a suspension, which moves the job's end. It also comes just ahead of Slurm's SIGTERM.
_AFTER_SIGCONT_S = 3
#: Slurm's SIGKILL follows its SIGTERM by 30 s at most sites.
_LONGEST_GRACE_S = 15
#: Twice what a cancelled program is given before it is killed.
_PROGRAMS_END_S = 4


class _Stop:
    """Whether the work must stop now, for a signal or for the walltime."""

    def __init__(self, job: SlurmJob, margin_s: float) -> None:
        self._job = job
        self.outcome: str | None = None
        self.exit_code = 0
        if (left_s := job.seconds_left()) is None:
            left_s = _seconds_left_by_first_limit()
        #: A short job keeps most of its time.
        self.margin_s = margin_s if left_s is None else min(margin_s, left_s / 2)
        self._ends_at = math.inf if left_s is None else time.monotonic() + left_s
        if left_s is None:
            _warn_of_unknown_end()
        self._should_ask = asyncio.Event()
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self.note_signal, number)
        loop.add_signal_handler(signal.SIGCONT, loop.call_later, _AFTER_SIGCONT_S, self.ask_again)
        self._clock = asyncio.create_task(self._watch_the_clock())

    def note_signal(self, number: int | None) -> None:
        if number:
            self._decide("interrupted", 128 + number)

    def ask_again(self) -> None:
        self._should_ask.set()

    async def _watch_the_clock(self) -> None:
        """Slurm is asked once more at the last moment, as the limit may have been raised or the job suspended."""
        tries_left = _LAST_TRIES
        while True:
            pause_s = self._spare_s() if tries_left == _LAST_TRIES else self.margin_s / 2 / _LAST_TRIES
            with suppress(TimeoutError):
                await asyncio.wait_for(self._should_ask.wait(), min(pause_s, _ASK_SLURM_EVERY_S))
            self._should_ask.clear()
            if (left_s := await asyncio.to_thread(self._job.seconds_left)) is not None:
                self._ends_at, tries_left = time.monotonic() + left_s, _LAST_TRIES
            elif time.monotonic() > self._ends_at:  # The job has outlived the end that was last heard of.
                self._ends_at, tries_left = math.inf, _LAST_TRIES
                _warn_of_unknown_end()
            if self._spare_s() <= 1:
                if left_s is not None or not tries_left:
                    break
                tries_left -= 1
        self._decide("walltime", WALLTIME_EXIT_CODE)

    def _spare_s(self) -> float:
        return self._ends_at - self.margin_s - time.monotonic()

    def _decide(self, outcome: str, exit_code: int) -> None:
        if self.outcome is None:
            self.outcome, self.exit_code = outcome, exit_code


def _seconds_left_by_first_limit() -> float | None:
    """Newer Slurms set this variable as the job starts, and never again."""
    end_time = os.environ.get("SLURM_JOB_END_TIME", "")
    return left_s if end_time.isdecimal() and (left_s := int(end_time) - time.time()) > 0 else None


def _warn_of_unknown_end() -> None:
    warnings.warn(
        "squeue does not tell when this job ends; until it does, the script is stopped only by Slurm's own signal, "
        "and not before the time limit",
        GpuflowWarning,
        stacklevel=1,
    )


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
    store = settings.with_absolute_store().store
    StoreWriter(store).close()  # Its faults should not wait for the workers to start.
    stop = _Stop(job, margin_s)
    if work.script:
        options = dataclasses.replace(options, import_path=os.path.dirname(os.path.realpath(work.script)))
        sys.path.append(str(options.import_path))  # The scheduler unpickles the script's tasks too.

    async with job_cluster(job, options, protocol) as cluster:
        describing = asyncio.ensure_future(asyncio.to_thread(work.run_row))
        await cluster.wait_for_nodes(give_up=lambda: stop.outcome)
        stop.note_signal(cluster.stop_signal)
        if stop.exit_code:
            say(f"The job ended ({stop.outcome}) before its workers had started.")
            return stop.exit_code
        run = await join_run(cluster.scheduler, settings, await describing, "launch", client_id=None, gives_way=True)
        if isinstance(run, GpuflowError):
            raise run
        size = f"{len(run['devices'])} device(s) on {len(cluster.nodes)} node(s)"
        say(f"Run {run['run_id']}: {size}, recording in {store}")
        if make_output_private():
            page = f"http://{LOOPBACK}:{cluster.scheduler.service_ports['dashboard']}/gpuflow"
            say(f"Dashboard, on this node only: {with_token(page, cluster.scheduler)}")
        else:
            say("The dashboard's address is left out, since it holds a token and others can read this output.")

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
            say("Stopped before the job's time limit. The records are saved; submit the job again to go on.")
        return stop.exit_code or exit_code


async def _supervise(work: JobScript, variables: Mapping[str, str], cluster: JobCluster, stop: _Stop) -> int:
    grace_s = min(stop.margin_s / 3, _LONGEST_GRACE_S)
    # Ctrl-C's signal is the one on which Snakemake cancels its jobs, and a script runs its `finally` blocks.
    with ProcessTree(work.argv, env={**os.environ, **variables}, stop_signal=signal.SIGINT, grace_s=grace_s) as tree:
        while not (tree.wait(0) or stop.outcome or cluster.is_stranded):
            if (plugin := plugin_of(cluster.scheduler)) and plugin.is_open:
                for node in cluster.ended_nodes():
                    plugin.warn(f"the workers of node {node} have ended; its tasks go to the nodes that are left")
            await asyncio.sleep(_POLL_S)
        has_ended = tree.wait(0)
        if has_ended and shell_exit_code(tree) and not stop.outcome:
            await cluster.settle()
        if not has_ended or shell_exit_code(tree):
            stop.note_signal(cluster.stop_signal)
        tree.stop()
        if stop.outcome and (plugin := plugin_of(cluster.scheduler)):
            await plugin.flush()  # There may be no time left for more.
        while not tree.wait(0):  # It needs the scheduler to end in order, so the loop must go on.
            await asyncio.sleep(_POLL_S)
    if not (has_ended or stop.outcome):
        raise ClusterError(f"the workers of every node have ended, so {work.name} was stopped")
    return shell_exit_code(tree)


async def _seal(cluster: JobCluster, outcome: str) -> None:
    """Dask cancels the tasks of a client that has left. Those that end soon are recorded so, and the rest as lost."""
    if plugin := plugin_of(cluster.scheduler):
        deadline = time.monotonic() + _PROGRAMS_END_S
        while plugin.snapshot()["running"] and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        await plugin.stop(outcome)
