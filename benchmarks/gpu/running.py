"""A command under a time limit, which shows its output as it comes and leaves no process behind."""

import os
import resource
import select
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

#: Dumping the stacks of a command that has overrun takes at most this long.
DUMPS_S = 5.0
_POLL_S = 0.1

Show = Callable[[bytes], object]


def run(
    argv: Sequence[str | Path],
    limit_s: float,
    show: Show,
    *,
    environment: Mapping[str, str],
    cwd: Path,
    stdout: IO[bytes] | None = None,
) -> str:
    """Returns "ok", "failed" or "timed out". Without `stdout`, both streams are shown."""
    # Workers, programs and daemons may leave the command's session, but they keep its environment.
    mark = f"BENCHMARK_COMMAND_{uuid.uuid4().hex}"
    variables = {**environment, mark: "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the dump of a stack ends in an abort
    reader, writer = os.pipe()

    def relay(seconds: float) -> bool:
        """Show what is printed in that time, if anything."""
        is_ready = bool(select.select([reader], [], [], seconds)[0])
        if is_ready:
            show(os.read(reader, 2**16))
        return is_ready

    process = None
    try:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout or writer, "stderr": writer}
        process = subprocess.Popen(argv, cwd=cwd, env=variables, start_new_session=True, **streams)  # type: ignore[call-overload]
        deadline_s = time.monotonic() + limit_s
        while process.poll() is None and time.monotonic() < deadline_s:
            relay(_POLL_S)
        if process.returncode is not None:
            return "failed" if process.returncode else "ok"
        show(f"\nTimed out after {limit_s:.0f} s. Each Python process now prints its stacks.\n".encode())
        _dump_stacks(_marked(mark), relay, show)
        return "timed out"
    finally:
        if process:
            # One that was left would hold the GPU through the next command.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for pid in _marked(mark):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()
        os.close(writer)
        while select.select([reader], [], [], 0)[0] and (printed := os.read(reader, 2**16)):
            show(printed)
        os.close(reader)


def _marked(mark: str) -> dict[int, bytes]:
    """The command lines of the processes that have this variable, by id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "cmdline").read_bytes().replace(b"\0", b" ")
    return dict(sorted(found.items()))


def _dump_stacks(processes: Mapping[int, bytes], relay: Callable[[float], bool], show: Show) -> None:
    """All are stopped first, so that none reacts to another's end, and then they print one at a time."""
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
    deadline_s = time.monotonic() + DUMPS_S
    # Children go first: some are killed as their parent ends.
    for pid, command in reversed(list(processes.items())):
        show(b"\nProcess %d: %s\n" % (pid, command[:200]))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGABRT)
            os.kill(pid, signal.SIGCONT)
        while time.monotonic() < deadline_s and (relay(_POLL_S / 5) or _is_running(pid)):
            pass


def _is_running(pid: int) -> bool:
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie has none
    except OSError:
        return False
