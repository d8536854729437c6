"""The RAM of the processes that a task's own thread has started."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpuflow.devices.tree_memory import read_numbers


class Children:
    """Those of one thread, which runs one task after another."""

    def __init__(self, thread_id: int) -> None:
        self._thread = Path("/proc/self/task", str(thread_id))
        #: The earlier tasks', such as a pool that stays for reuse.
        self._inherited: set[int] = set()
        self._seen: set[int] = set()

    def turn_over(self) -> None:
        """The next task begins."""
        self._inherited |= self._seen
        self._seen = set()

    def poll_bytes(self) -> int:
        """What they have written and share with no other process, so that a fork is not charged for its parent."""
        own = set(_children_of([self._thread]))
        self._inherited &= own
        pids = list(own - self._inherited)
        for pid in pids:  # it grows meanwhile
            with suppress(OSError):
                pids += _children_of(Path("/proc", str(pid), "task").iterdir())
        # Between `vfork` and `exec` a child shows its parent's memory as its own, so it counts from its second poll.
        settled, self._seen = self._seen.intersection(pids), set(pids)
        return 1024 * sum(read_numbers(f"/proc/{pid}/smaps_rollup").get("Private_Dirty", 0) for pid in settled)


def _children_of(threads: Iterable[Path]) -> Iterator[int]:
    for thread in threads:
        with suppress(OSError):
            yield from map(int, (thread / "children").read_bytes().split())
