"""The task that runs an external program on a worker: its devices, its measuring and its verdict."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from distributed import Reschedule

from gpuflow import devices
from gpuflow.cluster.attempt import Attempt, current_attempt
from gpuflow.cluster.compat.worker import cancellation_of_this_task
from gpuflow.devices.processes import Ending, Output, ProcessTree
from gpuflow.devices.tree_memory import kernel_oom_kills
from gpuflow.errors import GpuflowError, InputError
from gpuflow.programs.environment import environment_on_worker, thread_variables
from gpuflow.programs.gauge import Gauge
from gpuflow.tasks import Description, redact_argv, redact_text, stat_files

#: Short enough to see the peak of a brief program.
_POLL_S = 0.04
#: A large tree is slow to read, and is then polled less often.
_POLL_CPU_SHARE = 0.01
_LONGEST_POLL_S = 1.0
#: How much of the end of each stream and log is searched for the cause of a failure.
_EVIDENCE_CHARACTERS = 16_384
_QUOTED_CHARACTERS = 1000
#: A stream that goes to no file may be the program's result, but an endless log must not fill the worker's RAM.
_RESULT_LIMIT_BYTES = 64 * 2**20

_ENDED_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU)
#: How a shell or Python tells that a child of its own got SIGKILL.
_CHILD_KILLED = re.compile(r"\bKilled\b|SIGKILL|exit (status|code) 137")


class CommandFailed(GpuflowError, subprocess.CalledProcessError):
    """An external program ended with an exit code other than 0."""

    ran_out_of_memory = False
    #: It did so on a device that it shared, so the fault may be the sharing's.
    was_crowded_out = False
    #: gpuflow stopped it while it waited for memory, to make room or to move it. Its next attempt gets that memory.
    was_restarted = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.returncode, self.cmd, self.output, self.stderr), vars(self)

    def __repr__(self) -> str:
        return f"CommandFailed({str(self)!r})"  # Dask logs this, and the whole output may be long or secret.

    def __str__(self) -> str:
        how = f"exited with code {self.returncode}"
        if self.returncode < 0:
            how += f" ({signal.strsignal(-self.returncode)})"
        last_words = _last_words(self.stderr.strip() or self.output)
        return f"{os.path.basename(self.cmd[0])} {how}" + (f": {last_words}" if last_words else "")


class ShellCode(NamedTuple):
    written: str
    #: What is filled in may be secret.
    expanded: str


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    argv: tuple[str, ...]
    gpuflow_description: Description
    cwd: str
    #: The user's environment.
    env: Mapping[str, str]
    outputs: tuple[str, ...] = ()
    #: Files that get stdout and stderr as they come.
    copy_paths: tuple[str | None, str | None] = (None, None)
    #: Files to which it may have sent its errors instead.
    logs: tuple[str, ...] = ()
    #: The first process is a workflow manager's, which starts the work and tells it its threads.
    has_launcher: bool = False
    #: Its memory is then no part of the peak, unless it does some of the work itself.
    launcher_works: bool = False
    #: Code that the launcher quotes on any failure, and that is therefore no sign of its cause.
    quoted_code: tuple[ShellCode, ...] = ()
    #: Put on its stderr if it may need a GPU, and gets none though its node or its cluster has some.
    notice_without_gpu: str = ""
    cluster_has_gpus: bool = False
    #: For the record.
    extra: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<program {self.gpuflow_description.kind.name}>"  # Dask logs this, and arguments may be secret.

    def __call__(self, *_dependencies: object) -> subprocess.CompletedProcess[str]:
        attempt = current_attempt()
        shown_argv = redact_argv(self.argv)
        if attempt:
            attempt.extra.update({"command": shown_argv, **self.extra})
        cwd = self._directory()
        env = self._environment(attempt, self.env if cwd else {})
        stdout, stderr = (Output(path) if path else Output(None, _RESULT_LIMIT_BYTES) for path in self.copy_paths)
        may_lack_gpu = self.gpuflow_description.may_need_no_device and env.get("CUDA_VISIBLE_DEVICES") == ""
        if may_lack_gpu and (self.cluster_has_gpus or _has_gpus()):
            stderr.add(self.notice_without_gpu.encode())
        oom_kills_before = kernel_oom_kills()
        leaves_out_launcher = self.has_launcher and not self.launcher_works
        gauge = Gauge(attempt, attempt.program, leaves_out_launcher) if attempt and attempt.program else None

        with ProcessTree(self.argv, env=env, cwd=cwd, outputs=(stdout, stderr)) as tree:
            was_cancelled = _watch(tree, attempt, gauge)
        ending = tree.ending()

        if attempt:
            attempt.extra["exit_code"] = ending.exit_code
            attempt.output_files = stat_files(self.outputs)
            if ending.exit_code and not ending.stopped:
                # A kill by the kernel is for want of RAM, which is the device's memory on `host` alone.
                kernel_killed = attempt.backend == "host" and kernel_oom_kills() > oom_kills_before
                logs = dict(self._ends_of_logs())
                if logs:
                    attempt.extra["logs"] = {path: _last_words(self._as_written(text)) for path, text in logs.items()}
                evidence = self._evidence(stdout.text, stderr.text, *logs.values())
                may_be_crowded_out = attempt.backend == "cuda" and attempt.lost_room_to_sharing()
                attempt.refused_by_device = _ran_out_of_memory(ending, evidence, kernel_killed, may_be_crowded_out)
        if was_cancelled and ending.stopped:
            # Dask drops a task that is still cancelled, and runs again one that has been asked for anew meanwhile.
            raise Reschedule("it was cancelled")
        # A program that exits with 0 when it is told to stop has not done its work either.
        was_restarted = bool(attempt and attempt.restart_reason)
        if exit_code := ending.exit_code or (-signal.SIGTERM if ending.stopped or was_restarted else 0):
            tails = (self._as_written(stream.text)[-_EVIDENCE_CHARACTERS:] for stream in (stdout, stderr))
            failure = CommandFailed(int(exit_code), shown_argv, *tails)
            failure.was_restarted = was_restarted
            if attempt and attempt.refused_by_device:
                failure.ran_out_of_memory, failure.was_crowded_out = True, attempt.lost_room_to_sharing()
            raise failure
        return subprocess.CompletedProcess(shown_argv, 0, _result_text(stdout), _result_text(stderr))

    def _directory(self) -> str | None:
        """None on a worker that shares no file system with the user. It can still run a program that names no files."""
        if os.path.isdir(self.cwd):
            return self.cwd
        prefix = os.path.join(self.cwd, "")
        if any(path.startswith(prefix) for path in (*self.gpuflow_description.paths, *self.outputs)):
            raise InputError(f"{self.gpuflow_description.kind.name} has files in {self.cwd}, which its worker lacks")
        return None

    def _environment(self, attempt: Attempt | None, users: Mapping[str, str]) -> dict[str, str]:
        env, description = environment_on_worker(users), self.gpuflow_description
        if description.threads and not self.has_launcher:
            env |= thread_variables(description.threads)
        # Where gpuflow only records, a program that wants several devices gets all that its worker sees.
        if attempt and len(attempt.device_ids) >= (description.devices or 0):
            env["CUDA_VISIBLE_DEVICES"] = _visible_devices(attempt)
            if attempt.backend == "host" and env["CUDA_VISIBLE_DEVICES"]:
                env["DASK_GPUFLOW__BACKEND"] = "host"  # or a program that uses gpuflow would look for that GPU
        return attempt.program.environment(env) if attempt and attempt.program else env

    def _as_written(self, text: str) -> str:
        for code in self.quoted_code:
            text = text.replace(code.expanded, code.written)
        return text

    def _ends_of_logs(self) -> Iterator[tuple[str, str]]:
        for log in filter(os.path.isfile, self.logs):
            with suppress(OSError), open(log, "rb") as file:
                file.seek(max(os.path.getsize(log) - _EVIDENCE_CHARACTERS, 0))
                yield log, file.read(_EVIDENCE_CHARACTERS).decode(errors="replace")

    def _evidence(self, *texts: str) -> str:
        evidence = "\n".join(text[-_EVIDENCE_CHARACTERS:] for text in texts)
        for code in self.quoted_code:
            evidence = evidence.replace(code.expanded, "")
        return evidence


def _last_words(text: str) -> str:
    text = redact_text(text.strip())
    # From a whole word on: the end of a secret would not be known for one.
    return text[-_QUOTED_CHARACTERS:].split(maxsplit=1)[-1] if len(text) > _QUOTED_CHARACTERS else text


def _result_text(stream: Output) -> str:
    """A part must not pass for the whole."""
    mark = f"[gpuflow dropped the first {stream.dropped_bytes} bytes]\n" if stream.dropped_bytes else ""
    return mark + stream.text


def _watch(tree: ProcessTree, attempt: Attempt | None, gauge: Gauge | None) -> bool:
    """Measure the tree until it ends, and stop it if its task is cancelled. Returns whether it was."""
    is_unwanted = cancellation_of_this_task()
    was_cancelled, pause_s = False, _POLL_S
    while not tree.wait(pause_s):
        if not was_cancelled and (is_unwanted() or (attempt and attempt.cancelled.is_set())):
            was_cancelled = True
            tree.stop()
        elif attempt and attempt.program and attempt.program.aborted.is_set():
            attempt.program.aborted.clear()
            tree.stop()
        started_s = time.thread_time()
        pids = tree.pids()  # The tree needs this look even without a gauge, should its supervisor be killed.
        if gauge and tree.program_pid is not None:
            gauge.poll(pids, tree.program_pid)
        pause_s = min(max((time.thread_time() - started_s) / _POLL_CPU_SHARE, _POLL_S), _LONGEST_POLL_S)
    if gauge:
        gauge.finish(tree.ending())
    return was_cancelled


def _visible_devices(attempt: Attempt) -> str:
    # A host device may be named "0", which must not open a real GPU that nobody leased.
    return "" if attempt.backend == "host" and _has_gpus() else ",".join(attempt.device_ids)


@cache
def _has_gpus() -> bool:
    try:
        return bool(devices.visible_gpus())
    except GpuflowError:
        return True


def _ran_out_of_memory(ending: Ending, evidence: str, kernel_killed: bool, was_crowded: bool) -> bool:
    """A walltime or a `kill` is never taken for it, whatever the program had printed before."""
    signal_number = -ending.exit_code if ending.exit_code < 0 else ending.exit_code - 128
    if kernel_killed and (signal_number == signal.SIGKILL or _CHILD_KILLED.search(evidence)):
        return True
    looks_so = devices.may_look_out_of_memory if was_crowded else devices.looks_out_of_memory
    return signal_number not in _ENDED_FROM_OUTSIDE and looks_so(evidence)
