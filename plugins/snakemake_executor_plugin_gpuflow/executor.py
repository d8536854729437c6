"""Hands each job to a Dask cluster that gpuflow is attached to, and tells Snakemake how it ended."""

import gc
import os
import sys
import threading
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from snakemake_executor_plugin_gpuflow.command_line import argv_for, more_arguments
from snakemake_executor_plugin_gpuflow.relay import Relay
from snakemake_executor_plugin_gpuflow.resources import count_limits_in_total, names_a_gpu
from snakemake_executor_plugin_gpuflow.updates import UpdatedOutputs

if TYPE_CHECKING:
    from distributed import Future

    from gpuflow.programs.task import Program
    from snakemake_executor_plugin_gpuflow.connection import Connection

#: Set for the Snakemake process of each job.
IN_JOB = "_GPUFLOW_SNAKEMAKE_JOB"

#: How often running jobs' output is passed on. A job's end is seen at once.
_RELAY_INTERVAL_S = 0.5
#: By then the ledger has given the job a device to itself.
_MOST_RERUNS = 2


@dataclass
class _Submission:
    job: Any
    program: "Program"
    relays: tuple[Relay, Relay]
    updated: UpdatedOutputs
    future: "Future[Any]"
    reruns: int = 0


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        # The base class starts the thread that checks on jobs, so these come first.
        self._job_ended = threading.Event()
        self._submissions: dict[str, _Submission] = {}
        self._connection: Connection | None = None
        self._was_cancelled = False
        self._notices: set[str] = set()
        # Snakemake's scheduler is the caller. The workflow learns of it only later, when it has chosen its first jobs.
        count_limits_in_total(workflow, sys._getframe(1).f_locals["self"])
        super().__init__(workflow, logger)

    def __post_init__(self) -> None:
        # Nearly all that is made while Dask loads lives on, so collecting meanwhile would only cost time.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            self._connect()
        finally:
            if was_collecting:
                gc.enable()

    def _connect(self) -> None:
        from gpuflow.errors import GpuflowError
        from snakemake_executor_plugin_gpuflow.connection import Connection

        try:
            if self.workflow.remote_execution_settings.immediate_submit:
                raise GpuflowError("--immediate-submit cannot work, as Snakemake must stay to start each job")
            most_jobs = self.workflow.resource_settings.nodes
            self._connection = Connection(self.executor_settings, str(self.workflow.main_snakefile), most_jobs)
        except GpuflowError as error:
            self.shutdown()
            raise WorkflowError(f"gpuflow: {error}") from None
        self.logger.info("gpuflow records run {} in {}".format(*self._connection.records_at))
        for rule in self.workflow.rules:
            if self.workflow.is_local(rule) and not rule.norun and names_a_gpu(rule):
                self.logger.warning(
                    f"Rule {rule.name} is local, so gpuflow neither records it nor reserves GPU memory for it."
                )

    def get_python_executable(self) -> str:
        return repr(super().get_python_executable())

    def get_snakefile(self) -> str:
        return str(self.workflow.main_snakefile)  # The base class may make it relative, to the wrong directory.

    def additional_general_args(self) -> str:
        return more_arguments(self.workflow)

    def get_job_args(self, job: Any) -> str:
        # The jobs at both ends of a pipe must run at once, even on a node with fewer cores.
        has_pipe = job.is_group() and any(member.pipe_group for member in job.jobs)
        return str(super().get_job_args(job)) + (f" --cores {job.threads}" if has_pipe and self.cores == "all" else "")

    def run_job(self, job: Any) -> None:
        from gpuflow.programs.environment import users_environment
        from snakemake_executor_plugin_gpuflow.jobs import program_for

        assert self._connection
        stem = os.path.join(self.tmpdir, uuid.uuid4().hex)
        out, err = (
            Relay(f"{stem}.{name}", stream, self._notices)
            for name, stream in (("out", sys.stdout), ("err", sys.stderr))
        )
        updated = UpdatedOutputs(job, self.workflow.persistence)
        try:
            precommand = self.workflow.spawned_job_args_factory.precommand(self.common_settings)
            argv = argv_for(job, self.format_job_exec(job), precommand)
            env = {**users_environment(), **self.envvars(), IN_JOB: "1"}
            program = program_for(job, self.workflow, argv, env, (out.path, err.path), self._connection.has_gpus)
        except (WorkflowError, ValueError) as error:  # Raising it would cancel every other job.
            updated.keep_through_failure()
            self.report_job_error(SubmittedJobInfo(job), msg=str(error))
            return
        future = self._submit(job, program)
        key = str(future.key)
        self._submissions[key] = _Submission(job, program, (out, err), updated, future)
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=key))
        if future.done():
            self._job_ended.set()

    def _submit(self, job: Any, program: "Program") -> "Future[Any]":
        assert self._connection
        key = f"{program.gpuflow_description.kind.name}-{uuid.uuid4().hex}"
        future: Future[Any] = self._connection.client.submit(program, key=key, priority=min(job.priority, 2**31))
        future.add_done_callback(lambda _: self._job_ended.set())
        return future

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        for info in active_jobs:
            submission = self._submissions[info.external_jobid]
            future = submission.future
            has_ended = future.done()
            for relay in submission.relays:
                relay.pass_on()
            if not has_ended or self._rerun_if_crowded_out(submission):
                yield info
                continue
            del self._submissions[info.external_jobid]
            for relay in submission.relays:
                relay.close()
            if future.status == "finished":
                self.report_job_success(info)
            else:
                submission.updated.keep_through_failure()
                self.report_job_error(info, msg=_cause(future))

    def _rerun_if_crowded_out(self, submission: _Submission) -> bool:
        """Sharing a device was gpuflow's choice, so the failure must not use up the user's retries."""
        error = submission.future.exception() if submission.future.status == "error" else None
        was_restarted = getattr(error, "was_restarted", False)  # each time it starts with more, so this ends too
        if not (was_restarted or (getattr(error, "was_crowded_out", False) and submission.reruns < _MOST_RERUNS)):
            return False
        job = submission.job
        self.logger.warning(f"A job of {job.name} ran out of memory on a shared device. It runs again with more room.")
        submission.updated.restore()
        job.register()
        submission.reruns += not was_restarted
        submission.future = self._submit(job, submission.program)
        return True

    async def sleep(self) -> None:
        # This thread's event loop has nothing else to do, so it may block.
        self._job_ended.wait(_RELAY_INTERVAL_S)
        self._job_ended.clear()

    def print_job_error(self, job_info: SubmittedJobInfo, msg: str | None = None, **kwargs: Any) -> None:
        # The base class would refer the user to a cluster's log, which does not exist.
        job_info.job.log_error(msg, external_jobid=job_info.external_jobid, **kwargs)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        # `active_jobs` lacks the jobs that are being checked at this moment.
        self._stop_checking()
        self._was_cancelled = True
        if self._connection:
            self._connection.cancel([submission.future for submission in self._submissions.values()])
        # A failing job unmarks its outputs as incomplete before it removes them, and may have been killed in between.
        for submission in self._submissions.values():
            with suppress(OSError):
                submission.updated.restore()
                submission.job.register()

    def shutdown(self) -> None:
        self._stop_checking()
        connection, self._connection = self._connection, None
        try:
            if connection:
                connection.close(self._outcome())
        finally:
            super().shutdown()
        # Snakemake's rate limiter leaves timers, which now wake nobody and would keep the process for another second.
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and "JobScheduler." in getattr(thread.function, "__qualname__", ""):
                thread.cancel()

    def _outcome(self) -> str:
        scheduler = self.workflow.scheduler
        if scheduler.failed:
            return "error"
        return "interrupted" if self._was_cancelled or scheduler.remaining_jobs else "ok"

    def _stop_checking(self) -> None:
        with self.lock:
            self.wait = False
        self._job_ended.set()
        self.wait_thread.join()


def _cause(future: "Future[Any]") -> str:
    from gpuflow.programs.task import CommandFailed

    if future.status != "error":
        return "the Dask cluster cancelled or lost the job"
    error = future.exception()
    if isinstance(error, CommandFailed):
        if error.ran_out_of_memory:
            return "the job ran out of memory"
        return f"the job was ended by signal {-error.returncode}" if error.returncode < 0 else "see its output above"
    return f"{type(error).__name__}: {error}"
