"""Which task took or gave back the RAM that no meter explains. Changes go in, and there is no I/O or clock here.

Resident memory belongs to a process, but page faults and processor time belong to threads. Memory arrives by a fault,
in the thread that first writes it, and leaves by a thread that runs.
"""

import mmap
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

#: One fault can bring this much, where the kernel has transparent huge pages.
_HUGE_PAGE_BYTES = mmap.PAGESIZE**2 // 8
#: A thread that writes this much of new pages between two samples is at work on them, and no bystander.
_BUSY_BYTES = 2**18
#: No thread clears pages faster.
_MOST_BYTES_PER_S = 20e9
#: A task frees its memory within this time of its end.
_LAST_MOMENTS_S = 0.25


class Work(NamedTuple):
    """What one thread did before a change."""

    thread_id: int
    faults: int
    #: The most that its faults can have brought into NumPy's metered blocks.
    metered_bytes: int = 0
    cpu_s: float = 0.0
    #: It waits for time to pass, and so not for another thread.
    is_asleep: bool = False


class Change(NamedTuple):
    at_s: float
    size_bytes: int
    #: What came and went besides.
    spike_bytes: int = 0
    #: NumPy's blocks that were freed, and that malloc may have kept.
    freed_bytes: int = 0
    #: Those of the threads that are neither a task's nor the worker's: the pools of libraries, and tasks' own threads.
    helper_faults: int = 0
    work: Iterable[Work] = ()


@dataclass(slots=True, eq=False)
class Holder:
    """A running task, what a kind's tasks have left behind, or the worker itself."""

    held_bytes: int = 0
    #: The most that it has held since this was last reset, spikes included.
    recent_peak_bytes: int = 0
    #: All that it has gained in its own thread, and through helper threads.
    own_gain_bytes: int = 0
    helper_gain_bytes: int = 0
    gained_at_s: float = 0.0
    #: What it takes now is the process's for good.
    is_importing: bool = False
    #: A task of its kind has run before, and took nothing.
    is_trusted: bool = False
    #: What another was not charged, or no longer, though this one may have freed it: when, to whom, and how much.
    doubts: deque[tuple[float, "Holder", int]] = field(default_factory=deque)


class Attribution:
    def __init__(self) -> None:
        #: By thread.
        self.tasks: dict[int, Holder] = {}
        #: By kind.
        self.leftovers: dict[str, Holder] = {}
        #: Stored results, and what the threads of the worker and of a script have taken.
        self.worker = Holder()
        #: What stored results that have died have yet to give back.
        self.dying_bytes = 0

    def note(self, change: Change) -> None:
        work, helpers = list(change.work), Holder()
        evidence: dict[Holder, float] = {}
        #: What each could have got in huge pages. Whoever is busy with small pages or NumPy's blocks is less likely to.
        likely: dict[Holder, float] = {}
        possible: dict[Holder, float] = {}
        for each in work:
            if each.faults:
                holder, small_bytes = self.tasks.get(each.thread_id, self.worker), each.faults * mmap.PAGESIZE
                most_bytes = min(each.faults * _HUGE_PAGE_BYTES - each.metered_bytes, each.cpu_s * _MOST_BYTES_PER_S)
                is_busy = holder.is_trusted or max(small_bytes, each.metered_bytes) >= _BUSY_BYTES
                _add(evidence, holder, small_bytes - each.metered_bytes)
                _add(possible if is_busy else likely, holder, min(most_bytes, change.size_bytes))
        _add(evidence, helpers, change.helper_faults * mmap.PAGESIZE)
        _add(likely, helpers, min(change.helper_faults * _HUGE_PAGE_BYTES, change.size_bytes))

        gains = _shared_out(change.size_bytes, evidence)
        for limits in (likely, possible):
            gains += _shared_out(change.size_bytes - gains.total() - change.freed_bytes, limits)
        spikes = _shared_out(change.spike_bytes, evidence)
        for holder in gains.keys() | spikes.keys():
            takers = self._suspects(work) if holder is helpers else [holder]
            gain_bytes, spike_bytes = gains[holder] // len(takers), spikes[holder] // len(takers)
            for taker in takers:
                _gain(taker, gain_bytes, spike_bytes, change.at_s, by_helpers=holder is helpers)
        runners = {self.tasks.get(each.thread_id, self.worker) for each in work if each.cpu_s > 0}
        for task in self.tasks.values():
            # Its faults brought more than the process has gained, so somebody freed the rest.
            if not task.is_importing and (lost_bytes := int(evidence.get(task, 0)) - gains[task]) >= _BUSY_BYTES:
                self._doubt(runners, task, lost_bytes, change.at_s)
        if change.size_bytes < 0:
            self._fall(-change.size_bytes, change.at_s, work, runners, evidence)

    def settle(self, holder: Holder, at_s: float, result_bytes: int = 0) -> None:
        """An ended task that seems to hold more than its result has freed what another was thought to."""
        for doubted_at_s, other, size_bytes in reversed(holder.doubts):
            if at_s - doubted_at_s <= _LAST_MOMENTS_S:
                size_bytes = min(size_bytes, max(holder.held_bytes - result_bytes, 0))
                holder.held_bytes -= size_bytes
                other.held_bytes += size_bytes
                other.recent_peak_bytes = max(other.recent_peak_bytes, other.held_bytes)
        holder.doubts.clear()

    def _suspects(self, work: list[Work]) -> list[Holder]:
        """The tasks that helper threads most likely work for. One that has handed out work waits, or works too."""
        ranks = {
            task: (
                each.is_asleep,
                task.is_trusted,
                each.cpu_s > 0 and each.faults * mmap.PAGESIZE <= each.metered_bytes,
            )
            for each in work
            if (task := self.tasks.get(each.thread_id))
        }
        best = min(ranks.values(), default=None)
        return [task for task, rank in ranks.items() if rank == best] or [self.worker]

    def _fall(
        self, size_bytes: int, at_s: float, work: list[Work], runners: set[Holder], evidence: Mapping[Holder, float]
    ) -> None:
        """Of those that ran, the last to have gained gives first, unless it is still gaining."""
        expected_bytes = min(size_bytes, self.dying_bytes)
        self.dying_bytes -= expected_bytes
        self.worker.held_bytes = max(self.worker.held_bytes - expected_bytes, 0)
        size_bytes -= expected_bytes
        asleep = {self.tasks.get(each.thread_id) for each in work if each.is_asleep} - runners
        leftovers = set(self.leftovers.values())

        def rank(holder: Holder) -> tuple[bool, bool, float]:
            has_helpers = holder.helper_gain_bytes > holder.own_gain_bytes and holder not in asleep
            could_free = holder in runners or holder in leftovers or has_helpers
            return not could_free, evidence.get(holder, 0) >= _BUSY_BYTES, -holder.gained_at_s

        for holder in sorted([*self.tasks.values(), *leftovers, self.worker], key=rank):
            if (taken_bytes := min(size_bytes, holder.held_bytes)) > 0:
                holder.held_bytes -= taken_bytes
                size_bytes -= taken_bytes
                self._doubt(runners, holder, taken_bytes, at_s)

    def _doubt(self, runners: set[Holder], holder: Holder, size_bytes: int, at_s: float) -> None:
        for other in runners - {holder, self.worker}:
            while other.doubts and at_s - other.doubts[0][0] > _LAST_MOMENTS_S:
                other.doubts.popleft()
            other.doubts.append((at_s, holder, size_bytes))


def _add(weights: dict[Holder, float], holder: Holder, size_bytes: float) -> None:
    if size_bytes > 0:
        weights[holder] = weights.get(holder, 0) + size_bytes


def _shared_out(size_bytes: int, limits: Mapping[Holder, float]) -> Counter[Holder]:
    """In proportion to their limits, and within them."""
    if size_bytes <= 0 or not limits:
        return Counter()
    share = min(size_bytes / sum(limits.values()), 1.0)
    return Counter({holder: int(share * limit) for holder, limit in limits.items()})


def _gain(holder: Holder, size_bytes: int, spike_bytes: int, at_s: float, *, by_helpers: bool) -> None:
    if holder.is_importing:
        return
    holder.held_bytes += size_bytes
    holder.recent_peak_bytes = max(holder.recent_peak_bytes, holder.held_bytes + spike_bytes)
    holder.gained_at_s = at_s
    if by_helpers:
        holder.helper_gain_bytes += size_bytes
    else:
        holder.own_gain_bytes += size_bytes
