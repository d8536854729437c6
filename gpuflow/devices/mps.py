"""NVIDIA's Multi-Process Service, through its control program.

A client that dies with work on the GPU can fail every other client of its server, so its work is ended first.

The supervisor of programs loads this file in a bare interpreter, so it imports nothing from gpuflow. Run as a script,
it keeps a daemon until it gets `STOP_SIGNAL`, and then removes the daemon and the folder:

    python -I -S mps.py FOLDER
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress

CONTROL = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
LOG_VARIABLE = "CUDA_MPS_LOG_DIRECTORY"
#: It goes to the keeper's whole process tree, in which the others ignore it and so can be ended in order.
STOP_SIGNAL = signal.SIGURG

#: NVIDIA's default.
_DEFAULT_PIPE_FOLDER = "/tmp/nvidia-mps"
#: A daemon answers at once, and one that hangs must not keep a cluster from closing.
_ANSWER_TIMEOUT_S = 5.0
#: Of the end of a log: enough for the cause, and still a readable error.
_QUOTED_BYTES = 1000


def ask(command: str, environment: Mapping[str, str]) -> str | None:
    """The answer of the daemon that a process with this environment would use; None if there is none."""
    folder = environment.get(PIPE_VARIABLE)
    try:
        owner = os.stat(os.path.join(folder or _DEFAULT_PIPE_FOLDER, "control")).st_uid
        if not folder and owner not in (0, os.getuid()):
            return None  # Any account can make the default folder.
        return subprocess.run(
            [CONTROL],
            input=f"{command}\n",
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def is_running(environment: Mapping[str, str]) -> bool:
    return ask("get_server_list", environment) is not None


def terminate_clients(pids: Collection[int] | None, environment: Mapping[str, str]) -> None:
    """End the GPU work of those of the processes that are clients, or of every client. They can then be killed."""

    def listed(command: str) -> list[int]:
        lines = (ask(command, environment) or "").splitlines()
        return [int(line) for line in lines if line.strip().isdecimal()]

    for server in listed("get_server_list"):
        for client in listed(f"get_client_list {server}"):
            if pids is None or client in pids:
                ask(f"terminate_client {server} {client}", environment)


def _keep_daemon(folder: str) -> None:
    signals = {STOP_SIGNAL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    logs = os.environ[LOG_VARIABLE]
    try:
        # Its output goes to a file, since a pipe would break with the owner's death.
        with open(os.path.join(logs, "output.log"), "wb") as output:
            redirections = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
            daemon = os.posix_spawnp(CONTROL, [CONTROL, "-f"], os.environ, file_actions=redirections, setsigmask=())
        while signal.sigwait(signals) == signal.SIGCHLD:
            if os.waitpid(daemon, os.WNOHANG)[0]:
                sys.exit(_last_words(logs))
        terminate_clients(None, os.environ)
        if ask("quit", os.environ) is not None:
            for _ in range(int(_ANSWER_TIMEOUT_S / 0.05)):
                if os.waitpid(daemon, os.WNOHANG)[0]:
                    return
                signal.sigtimedwait({signal.SIGCHLD}, 0.05)
        os.kill(daemon, signal.SIGKILL)  # The supervisor sees to its servers.
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _last_words(logs: str) -> str:
    for name in ("output.log", "control.log"):
        with suppress(OSError), open(os.path.join(logs, name), "rb") as log:
            if words := log.read()[-_QUOTED_BYTES:].decode(errors="replace").strip():
                return words
    return "it gave no reason"


if __name__ == "__main__":
    _keep_daemon(sys.argv[1])
