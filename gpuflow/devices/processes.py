"""External programs whose whole process tree ends with them, or with this process."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpuflow.devices import mps, supervisor
from gpuflow.errors import DeviceError, InputError

#: How much of the end of each output stream is kept by default.
OUTPUT_LIMIT_BYTES = 2**20


@dataclass(frozen=True)
class Ending:
    #: Negative for a signal, as in `subprocess`.
    exit_code: int
    #: Whether it was told to stop, by us or by a batch system.
    stopped: bool
    #: The most that any one process held, however briefly. A program that is smaller than the process which started
    #: it reads as that one's size, which is why the supervisor is small.
    largest_rss_bytes: int | None


class Output:
    """The end of a stream, and optionally a file that gets all of it as it comes."""

    def __init__(self, copy_path: str | None = None, limit_bytes: int = OUTPUT_LIMIT_BYTES) -> None:
        self.dropped_bytes = 0
        self._limit_bytes = limit_bytes
        self._tail = bytearray()
        self._copy_path = copy_path

    def add(self, chunk: bytes) -> None:
        self._tail += chunk
        self.dropped_bytes += max(len(self._tail) - self._limit_bytes, 0)
        del self._tail[: -self._limit_bytes]
        if self._copy_path:
            try:
                # Closing after each write is what shows it to other nodes on NFS.
                with open(self._copy_path, "ab") as copy:
                    copy.write(chunk)
            except OSError:
                self._copy_path = None  # A full disk costs the copy, and not the program.

    @property
    def text(self) -> str:
        return self._tail.decode(errors="replace")


class ProcessTree:
    """A program and all that it starts. Leaving the `with` block ends whatever still runs.

    The thread that makes it must outlive it: the kernel takes that thread's end for the owner's death.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        outputs: tuple[Output, Output] | None = None,
        stop_signal: int = signal.SIGTERM,
        grace_s: float = 2.0,
    ) -> None:
        """`outputs` take stdout and stderr, which are otherwise ours. `grace_s` after `stop_signal` comes SIGKILL."""
        if sys.platform != "linux":
            raise DeviceError("external programs can be run on Linux only")
        self._name = argv[0]
        self._env = os.environ if env is None else env
        self._report = Output()
        report_fd, supervisor_fd = os.pipe()
        settings = map(str, (os.getpid(), supervisor_fd, int(stop_signal), grace_s))
        stream = subprocess.PIPE if outputs else None
        try:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, *settings, *argv],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                pass_fds=[supervisor_fd],
                start_new_session=True,  # Ctrl-C, and signals to our group, are for the owner to act on.
            )
        except OSError as error:
            os.close(report_fd)
            raise InputError(f"cannot start {self._name!r}: {error}") from None
        finally:
            os.close(supervisor_fd)
        self._descendants = supervisor.Descendants(self._supervisor.pid)
        self._pipes = [open(report_fd, "rb"), self._supervisor.stdout, self._supervisor.stderr]  # noqa: SIM115
        self._selector = selectors.PollSelector()
        for pipe, output in zip(self._pipes, (self._report, *(outputs or ())), strict=False):
            assert pipe is not None
            self._selector.register(pipe, selectors.EVENT_READ, output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        while not self.wait(1.0):
            pass
        for pipe in filter(None, self._pipes):
            pipe.close()

    @property
    def program_pid(self) -> int | None:
        """None until it has started."""
        return self._facts().get("pid")

    def pids(self) -> list[int]:
        return self._descendants.pids()

    def stop(self) -> None:
        self._supervisor.terminate()

    def wait(self, timeout_s: float) -> bool:
        """Take in its output for at most this long. Returns whether every process has ended."""
        deadline = time.monotonic() + timeout_s
        while self._pipes[0] in self._open_pipes():
            self._read(max(deadline - time.monotonic(), 0))
            if time.monotonic() >= deadline:
                return False
        if self._supervisor.returncode is None or self._open_pipes():
            if self._supervisor.wait():
                # It was killed itself, and could not do this.
                mps.terminate_clients(self.pids(), self._env)
                self._descendants.send(signal.SIGKILL)
            while self._read(0):
                pass
            for pipe in self._open_pipes():
                self._selector.unregister(pipe)
        return True

    def ending(self) -> Ending:
        """How it ended, once `wait` has returned True."""
        facts = self._facts()
        if "errno" in facts:
            raise InputError(f"cannot start {self._name!r}: {os.strerror(facts['errno'])}")
        return Ending(
            exit_code=facts.get("exit_code", self._supervisor.returncode or 1),
            stopped=bool(facts.get("stopped", True)),
            largest_rss_bytes=facts.get("largest_rss_bytes"),
        )

    def _open_pipes(self) -> list[Any]:
        return [key.fileobj for key in self._selector.get_map().values()]

    def _read(self, timeout_s: float) -> bool:
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            if chunk := os.read(key.fd, 2**16):
                key.data.add(chunk)
            else:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def _facts(self) -> dict[str, int]:
        return {name: int(value) for name, value in map(str.split, self._report.text.splitlines())}
