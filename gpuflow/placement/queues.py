"""What admission walks: the pending tasks, the workers that could take one, and the reservations between them."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeAlias

from sortedcontainers import SortedList

from gpuflow.placement.ledger import Ledger
from gpuflow.placement.state import Task, TaskPredictor, Worker, leases_of

_Entry: TypeAlias = tuple[tuple[Any, ...], int, Task]


#: Short tasks queue behind a worker's threads, so that no thread waits a round trip to the scheduler. The queue is at
#: most this much work for each thread, and this many tasks.
QUEUE_AHEAD_S = 0.2
_QUEUE_AHEAD_PER_THREAD = 8
#: As on stock Dask, a few longer ones queue too, while a round trip is still a share of their time worth saving.
_FEW_PER_THREAD, _FEW_BELOW_S = 0.1, 1.0
#: Up to this many workers are all considered for each task; beyond that, the best few of each index.
_SCAN_ALL = 8
_SAMPLE = 3

#: A round looks past this many more blocked queues than earlier ones had to. One that looks past all is followed by a
#: rest for each, of some twenty times what a look costs.
_QUEUES_AHEAD, _REST_PER_QUEUE_S = 8, 0.0005

#: A result this small costs nothing to keep, and a task this short gains nothing by starting early.
_SMALL_RESULT_BYTES = 64 * 1024
_SHORTEST_REORDERED_S = 0.05

#: A task may backfill if this share of its run time is over when the larger one's turn comes.
_BACKFILL_SHARE = 0.8


@dataclass(slots=True, eq=False)
class KindQueue:
    """Tasks of one kind with like restrictions. Most reasons that stop one of them stop all."""

    name: Hashable
    #: When one of its tasks last started, or else when it formed.
    served_s: float
    entries: SortedList = field(default_factory=SortedList)
    #: The last reason for which it was passed over, and when.
    reason: str | None = None
    reason_at_s: float = float("-inf")
    #: Within the current walk.
    blocked_count: int = 0
    passed_over: bool = False


class PendingQueue:
    """Ready tasks in order of priority, in queues that can be passed over whole."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, KindQueue] = {}
        self._places: dict[Hashable, tuple[KindQueue, _Entry]] = {}
        self._arrivals = itertools.count()
        #: The first entry of each queue, so that a walk pays only for the queues that it reaches.
        self._firsts = SortedList()
        #: A heap of where the current walk stands in each queue that it has opened, and how many it has opened.
        self._heads: list[tuple[_Entry, KindQueue, Iterator[_Entry]]] = []
        self._opened_count = 0

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def add(self, task: Task) -> None:
        # Users give each task its own exact amount, so amounts within a factor of two share a queue.
        resources = task.resources and frozenset((name, math.frexp(size)[1]) for name, size in task.resources.items())
        name = (task.kind, task.allowed, resources or None, task.devices, task.exclusive, task.threads)
        queue = self._queues.get(name) or self._queues.setdefault(name, KindQueue(name, task.ready_s))
        entry = (task.priority, next(self._arrivals), task)
        if not queue.entries or entry < queue.entries[0]:
            if queue.entries:
                self._firsts.remove(queue.entries[0])
            self._firsts.add(entry)
        queue.entries.add(entry)
        self._places[task.key] = (queue, entry)

    def queue_of(self, task: Task) -> KindQueue:
        return self._places[task.key][0]

    def remove(self, key: Hashable) -> Task | None:
        if key not in self._places:
            return None
        queue, entry = self._places.pop(key)
        if entry is queue.entries[0]:
            del queue.entries[0]
            self._firsts.remove(entry)
            if queue.entries:
                self._firsts.add(queue.entries[0])
            else:
                del self._queues[queue.name]
        else:
            queue.entries.remove(entry)
        return entry[2]

    def walk(self) -> Iterator[tuple[Task, KindQueue]]:
        """Tasks by priority, leaving out the rest of any queue marked `passed_over`. Remove tasks only afterwards."""
        self._heads, self._opened_count = [], 0
        heads, unopened = self._heads, iter(self._firsts)
        first = next(unopened, None)
        while heads or first:
            if first and (not heads or first < heads[0][0]):
                queue = self.queue_of(first[2])
                queue.blocked_count, queue.passed_over = 0, False
                heapq.heappush(heads, (first, queue, islice(queue.entries, 1, None)))
                first = next(unopened, None)
                self._opened_count += 1
            entry, queue, rest = heads[0]
            yield entry[2], queue
            following = None if queue.passed_over else next(rest, None)
            if following is None:
                heapq.heappop(heads)
            else:
                heapq.heapreplace(heads, (following, queue, rest))

    def upcoming(self) -> Iterator[Task]:
        """During a walk, the next task of each queue that it has yet to finish; roughly the most urgent first."""
        opened = (entry for entry, _, _ in self._heads)
        return (entry[2] for entry in itertools.chain(opened, self._firsts.islice(self._opened_count)))

    def heads(self) -> Iterator[tuple[Task, int]]:
        """The first task of each queue, and the queue's length."""
        return ((queue.entries[0][2], len(queue.entries)) for queue in self._queues.values())

    def count_by_wait_reason(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for queue in self._queues.values():
            counts[queue.reason or "threads"] += len(queue.entries)
        return counts


def put_longest_first(task: Task, ledger: Ledger, predictor: TaskPredictor) -> None:
    """For a task without inputs. Its priority is the user's, the submission's, and Dask's own order.

    The last keeps few results in memory, so it is overridden only for tasks that leave next to nothing.
    """
    worker = next(iter(ledger.workers.values()), None)
    if worker is None or len(task.priority) != 3 or (worker.threads == 1 and len(ledger.workers) == 1):
        return
    estimate = predictor.estimate(task, worker.device)
    if estimate is None or estimate.output_bytes is None or estimate.output_bytes > _SMALL_RESULT_BYTES:
        return
    # In doublings, so that noise seldom reorders tasks that are alike.
    if doublings := int((estimate.duration_s or 0.0) / _SHORTEST_REORDERED_S).bit_length():
        task.priority = (*task.priority[:2], -doublings, task.priority[2])


class WalkDepth:
    """How many blocked queues a round looks past. Looking past all would make a run's cost the square of its kinds.

    A round goes a little further than any has had to. Now and then one goes to the end, and measures that anew.
    """

    def __init__(self) -> None:
        #: When the next round should go to the end, if the last one stopped short of a thread that it might have used.
        self.next_decision_s = math.inf
        self._needed_count = self._blocked_count = self._useful_count = 0
        self._full_walk_s = -math.inf
        self._is_full_walk = False

    def begin_round(self) -> None:
        self.next_decision_s, self._is_full_walk = math.inf, False
        self._blocked_count = self._useful_count = 0

    def note_useful(self) -> None:
        """A task has started, or has reserved a device, which it must do again in every round."""
        self._useful_count = self._blocked_count
        self._needed_count = max(self._needed_count, self._blocked_count)

    def stops_at_blocked_queue(self, index: "WorkerIndex", now_s: float) -> bool:
        self._blocked_count += 1
        if self._is_full_walk or self._blocked_count <= self._needed_count + _QUEUES_AHEAD:
            return False
        if index.has_free_thread:
            self._is_full_walk = now_s >= self._full_walk_s
            self.next_decision_s = math.inf if self._is_full_walk else self._full_walk_s
        return not self._is_full_walk

    def note_end(self, now_s: float) -> None:
        """The round has reached the last queue."""
        self._needed_count = self._useful_count
        if self._is_full_walk:
            self._full_walk_s = now_s + _REST_PER_QUEUE_S * self._blocked_count


class WorkerIndex:
    """The workers that could take a task, indexed so that choosing one costs the same in any size of cluster."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.workers: dict[str, Worker] = {}
        self._by_load = SortedList()
        self._by_room = SortedList()
        self._entries: dict[str, tuple[tuple[float, int, str], tuple[int, str]]] = {}
        self._unindexed: dict[str, None] = {}

    def refresh(self) -> None:
        for worker in self._ledger.changed.values():
            if worker.accepting and (worker.active_count < worker.threads or longest_queueable_s(worker)):
                self.workers[worker.id] = worker
            else:
                self.workers.pop(worker.id, None)
            self._unindexed[worker.id] = None
        self._ledger.changed.clear()

    @property
    def has_free_thread(self) -> bool:
        return any(worker.active_count < worker.threads for worker in self.workers.values())

    def candidates(self, task: Task, allowed: frozenset[str] | None, *, everywhere: bool = False) -> Iterable[Worker]:
        """Those that hold its inputs, the least loaded and the roomiest."""
        vacant = self.workers
        if allowed is not None and len(allowed) < len(vacant) and (everywhere or len(allowed) <= _SCAN_ALL):
            return [vacant[name] for name in sorted(allowed) if name in vacant]
        if everywhere or len(vacant) <= _SCAN_ALL:
            return vacant.values() if allowed is None else [w for w in vacant.values() if w.id in allowed]
        self._index()
        names = [name for name in task.nearby_bytes if name in vacant and (allowed is None or name in allowed)]
        if len(names) > _SCAN_ALL:  # as for an input that was broadcast
            nearby = task.nearby_bytes
            names = heapq.nsmallest(_SCAN_ALL, names, key=lambda name: (-nearby[name], self._entries[name][0]))
        for index in (self._by_load, self._by_room):
            names += islice((entry[-1] for entry in index if allowed is None or entry[-1] in allowed), _SAMPLE)
        return [vacant[name] for name in dict.fromkeys(names)]

    def _index(self) -> None:
        for name in self._unindexed:
            if old := self._entries.pop(name, None):
                self._by_load.remove(old[0])
                self._by_room.remove(old[1])
            if worker := self.workers.get(name):
                room = worker.room_bytes
                new = self._entries[name] = ((worker.active_count / worker.threads, -room, name), (-room, name))
                self._by_load.add(new[0])
                self._by_room.add(new[1])
        self._unindexed.clear()


def longest_queueable_s(worker: Worker) -> float:
    """The run time below which a task may wait behind the worker's threads; 0 if none may."""
    queued_count = worker.active_count - worker.threads
    if queued_count < _FEW_PER_THREAD * worker.threads and worker.active_s <= worker.threads * _FEW_BELOW_S:
        return _FEW_BELOW_S
    has_place = queued_count < worker.threads * _QUEUE_AHEAD_PER_THREAD
    return QUEUE_AHEAD_S if has_place and worker.active_s <= worker.threads * QUEUE_AHEAD_S else 0.0


@dataclass(slots=True)
class Reservation:
    """A blocked task's hold on a device: others may backfill only if they will not delay it."""

    worker: Worker
    #: When its turn was first expected. It never moves later, so backfilling comes to an end.
    turn_s: float | None = None
    #: What will be left beside it then. None where waiting will not make room, so that holding others back is useless.
    spare_bytes: int | None = 0
    #: It wants the device empty, so it holds back even the tasks that need no room.
    for_all: bool = False
    #: Its task works on results that are already there, so tasks that would only add to those must not slip past.
    has_inputs: bool = False
    #: Its task is running, and waits for its lease to grow.
    is_growth: bool = False

    def review(self, need_bytes: int, now_s: float, *, exclusive: bool = False) -> None:
        worker, self.for_all = self.worker, exclusive
        contenders = worker.contenders(need_bytes)
        ending, lasting_bytes = [], 0
        for lease in leases_of(contenders):
            if lease.has_seceded or lease.is_stuck(now_s):
                lasting_bytes += lease.size_bytes
            elif lease.uses_device and lease.wanted_bytes is None:
                left_s = lease.remaining_s(now_s)
                ending.append((float("inf") if left_s is None else left_s, lease.size_bytes))
        if lasting_bytes and need_bytes > worker.reach_bytes - lasting_bytes:
            self.spare_bytes = None
            return
        room, wait_s = worker.room_bytes, 0.0
        for left_s, size_bytes in sorted(ending):
            if room >= need_bytes and not exclusive:
                break
            room, wait_s = room + size_bytes, left_s
        self.spare_bytes = 0 if exclusive else max(0, room - need_bytes)
        if self.turn_s is None and wait_s < float("inf"):
            self.turn_s = now_s + wait_s

    def allows_backfill(self, task: Task, need_bytes: int, duration_s: float | None, now_s: float) -> bool:
        if self.spare_bytes is None or self._ends_in_time(task, duration_s, now_s):
            return True
        return self.spare_bytes > 0 and need_bytes <= self.spare_bytes

    def note_backfill(self, task: Task, need_bytes: int, duration_s: float | None, now_s: float) -> None:
        if self.spare_bytes and not self._ends_in_time(task, duration_s, now_s):
            self.spare_bytes = max(0, self.spare_bytes - need_bytes)

    def _ends_in_time(self, task: Task, duration_s: float | None, now_s: float) -> bool:
        if self.has_inputs and not task.inputs:
            return False
        return duration_s is not None and self.turn_s is not None and now_s + _BACKFILL_SHARE * duration_s < self.turn_s
