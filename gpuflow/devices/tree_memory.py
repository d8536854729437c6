"""The RAM of a process tree, from procfs, with shared pages counted once."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class _Process:
    parent: int
    virtual_bytes: int
    rss_bytes: int
    high_water_bytes: int
    #: Its resident pages, each divided among the processes that map it.
    pss_bytes: int


class TreeMemory:
    """Polls one tree. The kernel's high-water marks show spikes that came and went between two polls."""

    def __init__(self) -> None:
        self._previous: dict[int, _Process] = {}
        self._seen: set[int] = set()
        self.launcher_peak_bytes = 0

    def poll(self, pids: Iterable[int], launcher: int | None = None) -> int | None:
        """The most that these processes are known to have held since the last poll. None if none could be read.

        The launcher is among them, and is counted apart.
        """
        found = {pid: process for pid in pids if (process := _read_process(pid, with_pss=pid != launcher))}
        if launcher in found:
            self.launcher_peak_bytes = max(self.launcher_peak_bytes, found[launcher].high_water_bytes)
        # A borrower is gone by the next poll. One that still looks so is a fork of a fork, and has its share.
        borrowers = {pid for pid, p in found.items() if pid not in self._seen and _borrows(p, found.get(p.parent))}
        self._seen = set(found)
        processes = {pid: p for pid, p in found.items() if pid != launcher and pid not in borrowers}
        if not processes:
            return None
        if len(processes) > 1 and any(_has_shrunk(pid, process) for pid, process in processes.items()):
            # Pages that one let go of while we read were counted again in full for the others.
            return max(process.high_water_bytes for process in processes.values())

        before, self._previous = self._previous, processes
        steady_bytes = {pid: min(p.pss_bytes, before[pid].pss_bytes) for pid, p in processes.items() if pid in before}
        steady_total_bytes = sum(steady_bytes.values())
        most_bytes = sum(process.pss_bytes for process in processes.values())
        for pid, process in processes.items():
            if pid not in before or process.high_water_bytes > before[pid].high_water_bytes:
                spike_bytes = process.pss_bytes + process.high_water_bytes - process.rss_bytes
                most_bytes = max(most_bytes, spike_bytes + steady_total_bytes - steady_bytes.get(pid, 0))
        # Pages that a process shares with others outside the tree are still its own need.
        return max(most_bytes, *(process.rss_bytes for process in processes.values()))


def kernel_oom_kills() -> int:
    """How many processes the kernel has killed for want of memory, on the machine or in any cgroup."""
    return read_numbers("/proc/vmstat").get("oom_kill", 0)


def _borrows(process: _Process, parent: _Process | None) -> bool:
    """Between `vfork` and `exec` a child shows its parent's whole address space as its own."""
    return parent is not None and (process.virtual_bytes, process.rss_bytes) == (parent.virtual_bytes, parent.rss_bytes)


def _has_shrunk(pid: int, process: _Process) -> bool:
    now = _read_process(pid, with_pss=False)
    return now is None or now.rss_bytes < 0.9 * process.rss_bytes


def _read_process(pid: int, *, with_pss: bool) -> _Process | None:
    status = read_numbers(f"/proc/{pid}/status")
    if "VmRSS" not in status:
        return None
    # Without the roll-up, as for a setuid program, the resident size errs on the safe side.
    rollup = read_numbers(f"/proc/{pid}/smaps_rollup") if with_pss else {}
    return _Process(
        parent=status["PPid"],
        virtual_bytes=status["VmSize"] * 1024,
        rss_bytes=status["VmRSS"] * 1024,
        high_water_bytes=max(status.get("VmHWM", 0), status["VmRSS"]) * 1024,
        # Never more than the size first read, or growth between the two reads would be added to a spike.
        pss_bytes=min(rollup.get("Pss", status["VmRSS"]), status["VmRSS"]) * 1024,
    )


def read_numbers(path: str) -> dict[str, int]:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            lines = [line.split() for line in file]
    except OSError:
        return {}
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}
