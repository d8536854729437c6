"""Samples of what a program's process tree holds, for its meter and its record."""

from gpuflow.cluster.attempt import Attempt
from gpuflow.devices.processes import Ending
from gpuflow.devices.programs import ProgramMeter
from gpuflow.devices.tree_memory import TreeMemory

#: Any process grows a little as it ends. More than this is real growth.
_GROWTH = 1.1


class Gauge:
    """A launcher, such as a job's Snakemake, takes from the node's RAM but tells nothing of the work's size."""

    def __init__(self, attempt: Attempt, meter: ProgramMeter, leaves_out_launcher: bool) -> None:
        self._attempt, self._meter, self._leaves_out_launcher = attempt, meter, leaves_out_launcher
        self._memory = TreeMemory()
        self._peak_bytes = 0
        #: The processes of the latest poll that showed growth, until a poll sees them all alive without it.
        self._growing: set[int] | None = None

    def poll(self, pids: list[int], first_pid: int) -> None:
        ram_bytes = self._memory.poll(pids, first_pid if self._leaves_out_launcher else None)
        if ram_bytes and ram_bytes > _GROWTH * self._peak_bytes:
            self._growing = set(pids)
        elif self._growing and self._growing.issubset(pids):
            self._growing = None
        self._note(pids, ram_bytes)

    def finish(self, ending: Ending) -> None:
        """The kernel's own figure covers what no poll saw.

        It is never below the launcher's size, though, and is then only a bound for work that ended as it grew.
        """
        largest_bytes = ending.largest_rss_bytes or 0
        has_seen_peak = self._peak_bytes and not self._growing
        may_be_launchers = largest_bytes < _GROWTH * self._memory.launcher_peak_bytes
        if largest_bytes > self._peak_bytes and not (may_be_launchers and has_seen_peak):
            self._note([], largest_bytes)

    def _note(self, pids: list[int], ram_bytes: int | None) -> None:
        self._meter.sample(pids, ram_bytes)
        self._peak_bytes = max(self._peak_bytes, ram_bytes or 0)
        if self._attempt.backend == "cuda" or self._leaves_out_launcher:
            self._attempt.host_peak_bytes = self._peak_bytes + self._memory.launcher_peak_bytes or None
