"""The parent of one external program, which sees to it that nothing of the program outlives its owner.

It runs as a script in a bare interpreter, to start in milliseconds, so it imports little and nothing from gpuflow:

    python -I -S supervisor.py OWNER_PID REPORT_FD STOP_SIGNAL GRACE_S PROGRAM [ARGUMENT...]

It is a subreaper: a process that daemonises stays its descendant. The kernel sends it SIGTERM when its owner dies,
even by SIGKILL. It reports to the owner in lines of `name integer`.
"""

import ctypes
import os
import signal
import sys
import time

# As in linux/prctl.h.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STOP_REQUESTS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
#: What a finished program leaves behind is ended once it has done nothing for this long.
_LINGER_S = 0.5
#: A server may look busy for ever.
_LONGEST_LINGER_S = 300


class Descendants:
    """The live descendants of a subreaper. None can leave the tree, so each process is looked up only once."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._is_member: dict[int, bool] = {}

    def pids(self) -> list[int]:
        live = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        self._is_member = {pid: self._is_member[pid] for pid in live if pid in self._is_member}
        return [pid for pid in live if self._descends(pid)]

    def send(self, signal_number: int) -> None:
        for pid in self.pids():
            try:
                os.kill(pid, signal_number)
            except OSError:
                continue

    def _descends(self, pid: int) -> bool | None:
        """None where an ancestor ended under our eyes: the next look decides."""
        if pid not in self._is_member:
            if not (status := _status(pid)):
                return None
            parent = int(status[1])
            action = parent == self._root or (parent > 1 and self._descends(parent))
            if action is None:
                return None
            self._is_member[pid] = action
        return self._is_member[pid]


class _Supervisor:
    def __init__(self, report_fd: int) -> None:
        self._report_fd = report_fd
        self._tree = Descendants(os.getpid())
        self._program_pid = 0
        self._exit_code: int | None = None
        self._largest_rss_bytes = 0

    def run(self, argv: list[str], stop_signal: int, grace_s: float) -> None:
        try:
            self._program_pid = os.posix_spawnp(
                argv[0],
                argv,
                os.environ,
                setpgroup=0,  # so that its `kill 0` spares us
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, *_STOP_REQUESTS),
            )
        except OSError as error:
            self._report(errno=error.errno or 0)
            return
        self._report(pid=self._program_pid)

        stopped = False
        while self._exit_code is None and not stopped:
            stopped = signal.sigwait({signal.SIGCHLD, *_STOP_REQUESTS}) != signal.SIGCHLD
            self._reap()
        if not stopped:
            stopped = self._let_work_finish()
        if not self._all_end_within(0):
            self._end_gpu_work()
            self._tree.send(stop_signal)
            if not self._all_end_within(grace_s):
                self._end_gpu_work()
                while not self._all_end_within(0):
                    self._tree.send(signal.SIGKILL)
                    self._all_end_within(0.05)
        assert self._exit_code is not None
        self._report(exit_code=self._exit_code, largest_rss_bytes=self._largest_rss_bytes, stopped=int(stopped))

    def _let_work_finish(self) -> bool:
        """A shell does not wait for the `gzip` of `> >(gzip > out.gz)`. Returns whether we were told to stop."""
        deadline = time.monotonic() + _LONGEST_LINGER_S
        while self._reap() and time.monotonic() < deadline:
            ticks = _cpu_ticks(self._tree.pids())
            if self._all_end_within(_LINGER_S) or self._exit_code:
                break
            if signal.sigpending() & _STOP_REQUESTS:
                return True
            pids = self._tree.pids()
            if not (_is_busy(pids, ticks) or _drains_a_pipe(pids)):
                break
        return False

    def _end_gpu_work(self) -> None:
        """Under MPS, a signal to a busy client could fail the other clients."""
        import runpy

        mps = runpy.run_path(os.path.join(os.path.dirname(__file__), "mps.py"))
        mps["terminate_clients"](self._tree.pids(), os.environ)

    def _reap(self) -> bool:
        """Collect the dead. Returns whether any child lives."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self._largest_rss_bytes = max(self._largest_rss_bytes, usage.ru_maxrss * 1024)
            if pid == self._program_pid:
                self._exit_code = os.waitstatus_to_exitcode(status)

    def _all_end_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._reap():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            signal.sigtimedwait({signal.SIGCHLD}, left_s)
        return True

    def _report(self, **facts: int) -> None:
        try:
            os.write(self._report_fd, "".join(f"{name} {value}\n" for name, value in facts.items()).encode())
        except BrokenPipeError:
            return  # The owner is dead, and the tree must still be ended.


def _status(pid: int) -> list[bytes]:
    """From its state on."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _cpu_ticks(pids: list[int]) -> int:
    """Theirs, and their dead children's."""
    return sum(int(ticks) for pid in pids for ticks in _status(pid)[11:15])


def _is_busy(pids: list[int], ticks_before: int) -> bool:
    """It runs, waits for a disk, or has used more than a monitor's tenth of a core."""
    used_s = (_cpu_ticks(pids) - ticks_before) / os.sysconf("SC_CLK_TCK")
    return used_s > _LINGER_S / 10 or any(_status(pid)[:1] in ([b"R"], [b"D"]) for pid in pids)


def _drains_a_pipe(pids: list[int]) -> bool:
    """A filter whose input has no writer left ends by itself, though it may first wait for a network."""
    inputs, written = set(), set()
    for pid in pids:
        try:
            for name in os.listdir(f"/proc/{pid}/fd"):
                if (target := os.readlink(path := f"/proc/{pid}/fd/{name}")).startswith("pipe:"):
                    if os.lstat(path).st_mode & 0o200:
                        written.add(target)
                    elif name == "0":
                        inputs.add(target)
        except OSError:
            continue
    return bool(inputs - written)


def _main(owner_pid: str, report_fd: str, stop_signal: str, grace_s: str, *argv: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If inherited as ignored, no exit code could be collected.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_STOP_REQUESTS})
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    if os.getppid() == int(owner_pid):
        os.set_inheritable(int(report_fd), False)
        _Supervisor(int(report_fd)).run(list(argv), int(stop_signal), float(grace_s))


if __name__ == "__main__":
    _main(*sys.argv[1:])
