"""Who holds how much of each device. Every byte count changes through `Ledger`; no policy lives here."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from gpuflow.placement.work import Estimate, Task
from gpuflow.records import MemoryScope

#: A back end and a model. What is measured on one such device is taken to hold for all.
Hardware: TypeAlias = tuple[str, str | None]


class Activity(enum.IntEnum):
    """What a running task's thread has been doing for at least the policy's patience."""

    BUSY = 0
    IDLE = 1
    #: Inside one of Dask's waits: an event, a queue, another task's result.
    WAITING = 2
    #: Waiting for a Dask lock or semaphore.
    LOCKED = 3


class Spillable(enum.IntEnum):
    """What the last spill on a worker showed."""

    MAYBE = 0
    NO_RESULTS = 1
    #: Not even after collecting garbage and emptying caches.
    NOTHING = 2


@dataclass(slots=True, eq=False)
class Device:
    id: str
    capacity_bytes: int
    backend: str = "host"
    host: str = ""
    model: str | None = None
    #: The capacity only guides sharing: nothing is refused to a task alone.
    soft: bool = False
    #: The processors that a host device's tasks may use.
    cores: int | None = None
    is_mig_instance: bool = False
    #: Whether the driver meter holds up the tasks of all its workers, and their programs. Otherwise those that the
    #: meter by thread does not see are only sampled.
    meters_tasks: bool = False
    meters_programs: bool = False
    #: What each process takes of it by using it at all.
    context_bytes: int = 0
    #: It admits one process at a time.
    is_exclusive_process: bool = False

    #: The most that it has been seen to offer. It offers less while other processes hold memory.
    best_capacity_bytes: int = field(init=False, default=0)
    #: Leases, their incoming inputs, and its workers' resident bytes.
    committed_bytes: int = field(init=False, default=0)
    workers: list[Worker] = field(init=False, default_factory=list)
    #: In order of granting. A task on several devices is listed on each, and counted on its worker's.
    leases: dict[int, Lease] = field(init=False, default_factory=dict)
    #: How many of those want it to themselves, and how many follow a pattern.
    solitary_count: int = field(init=False, default=0)
    patterned_count: int = field(init=False, default=0)
    #: Rises with whatever could change the lot of a task that waits on it, other than time.
    revision: int = field(init=False, default=0)
    #: When a task last succeeded on it.
    finished_s: float = field(init=False, default=float("-inf"))

    @property
    def hardware(self) -> Hardware:
        return self.backend, self.model


@dataclass(slots=True, eq=False)
class Worker:
    id: str
    device: Device
    threads: int
    #: The most that this process can hold, where a pool bounds it.
    limit_bytes: int | None = None
    #: Dask's abstract resources.
    resources: Mapping[str, float] = field(default_factory=dict)
    #: A program that it starts may use the devices of the workers on its host that have the same one.
    allocation: str = ""

    accepting: bool = field(init=False, default=True)
    host_room_bytes: int | None = field(init=False, default=None)
    resident_bytes: int = field(init=False, default=0)
    resident_keys: set[Hashable] = field(init=False, default_factory=set)
    committed_bytes: int = field(init=False, default=0)
    leases: dict[int, Lease] = field(init=False, default_factory=dict)
    #: For each input of a lease that has not started: [how many need it, its bytes]. Those not resident are incoming.
    awaited: dict[Hashable, list[int]] = field(init=False, default_factory=dict)
    #: Leases that hold or await a thread, and the run time expected of them.
    active_count: int = field(init=False, default=0)
    active_s: float = field(init=False, default=0.0)
    #: When a thread last took up a task.
    turnover_s: float = field(init=False, default=0.0)
    spilling: bool = field(init=False, default=False)
    spillable: Spillable = field(init=False, default=Spillable.MAYBE)
    spilled_at_s: float = field(init=False, default=0.0)

    @property
    def room_bytes(self) -> int:
        """What could be leased to this worker now. Negative after an overdraft."""
        room = self.device.capacity_bytes - self.device.committed_bytes
        return room if self.limit_bytes is None else min(room, self.limit_bytes - self.committed_bytes)

    @property
    def reach_bytes(self) -> int:
        """The most that a task could ever have here."""
        best = self.device.best_capacity_bytes
        return best if self.limit_bytes is None else min(best, self.limit_bytes)

    def incoming_bytes_for(self, task: Task) -> int:
        """The room that the task's inputs would need, beyond what is resident or already reserved."""
        return sum(
            size for key, size in task.inputs.items() if key not in self.resident_keys and key not in self.awaited
        )

    def rivals(self, need_bytes: int) -> list[Worker]:
        """The workers whose memory stands between this one and that much room."""
        pool_is_short = self.limit_bytes is not None and need_bytes > self.limit_bytes - self.committed_bytes
        return [self] if pool_is_short else self.device.workers


@dataclass(slots=True, eq=False)
class Lease:
    task: Task
    worker: Worker
    size_bytes: int
    estimate: Estimate | None
    granted_s: float
    #: The first of an unknown kind on its device.
    is_probe: bool = False
    #: No meter limits it, so it cannot be blocked or trimmed.
    is_sampled: bool = False
    #: It is charged for what its process allocates outside the threads of other tasks.
    has_slot: bool = False
    uses_device: bool = True
    #: It wants the device to itself.
    solitary: bool = False
    pattern: tuple[tuple[float, int], ...] | None = None
    #: The other devices of a task that takes several.
    companions: tuple[Device, ...] = ()
    scope: MemoryScope = MemoryScope.THREAD

    id: int = field(init=False, default=0)
    first_bytes: int = field(init=False, default=0)
    #: The largest that it has been.
    most_bytes: int = field(init=False, default=0)
    #: Granted beyond the device's capacity.
    overdrawn_bytes: int = field(init=False, default=0)
    started_s: float | None = field(init=False, default=None)
    #: The total that its blocked thread asks for.
    wanted_bytes: int | None = field(init=False, default=None)
    blocked_s: float = field(init=False, default=0.0)
    stalled_s: float = field(init=False, default=0.0)
    growths: int = field(init=False, default=0)
    grown_s: float = field(init=False, default=0.0)
    #: The most that it is known to have held or asked for.
    seen_bytes: int | None = field(init=False, default=None)
    activity: Activity = field(init=False, default=Activity.BUSY)
    activity_since_s: float = field(init=False, default=0.0)
    seceded: bool = field(init=False, default=False)
    had_company: bool = field(init=False, default=False)
    #: A trim is under way, or was made since the task last did anything.
    trimming: bool = field(init=False, default=False)
    trimmed: bool = field(init=False, default=False)
    #: It came back to a peak that its pattern had called past, so the pattern trims it no more.
    is_off_pattern: bool = field(init=False, default=False)
    next_trim_s: float = field(init=False, default=0.0)
    cancelled: bool = field(init=False, default=False)
    #: It was told to end.
    ending: bool = field(init=False, default=False)

    @property
    def duration_s(self) -> float | None:
        return self.estimate.duration_s if self.estimate else None

    @property
    def has_used_most(self) -> bool:
        return 2 * (self.seen_bytes or 0) > self.size_bytes

    def work_s(self, now_s: float) -> float:
        """How long it has run, stalls left out."""
        if self.started_s is None:
            return 0.0
        return (now_s if self.wanted_bytes is None else self.blocked_s) - self.started_s - self.stalled_s


#: What a task of unknown duration counts as in `Worker.active_s`: long enough that nothing queues behind it.
_UNKNOWN_DURATION_S = 3600.0


class Ledger:
    def __init__(self) -> None:
        self.devices: dict[str, Device] = {}
        self.workers: dict[str, Worker] = {}
        self.leases: dict[int, Lease] = {}
        self.unstarted: dict[int, Lease] = {}
        #: Workers whose room or load has changed since an index last looked.
        self.changed: dict[str, Worker] = {}
        #: Devices without a worker, on which a program that another worker started still runs.
        self._unattended: dict[str, Device] = {}
        self._lease_ids = itertools.count(1)

    def add_worker(self, worker: Worker) -> None:
        """Workers that share a device share the first one's `Device`."""
        if (device := self._unattended.pop(worker.device.id, None)) is not None:
            device.capacity_bytes, worker.device = worker.device.capacity_bytes, device
        own = worker.device
        device = worker.device = self.devices.setdefault(own.id, own)
        device.meters_tasks &= own.meters_tasks
        device.meters_programs &= own.meters_programs
        device.workers.append(worker)
        self.workers[worker.id] = worker
        self.set_capacity(device, device.capacity_bytes)

    def remove_worker(self, worker: Worker) -> None:
        for lease in list(worker.leases.values()):
            self.close(lease)
        self.set_resident(worker, 0)
        worker.accepting = False
        self.touch(worker.device)
        del self.workers[worker.id]
        worker.device.workers.remove(worker)
        if not worker.device.workers:
            del self.devices[worker.device.id]
            if worker.device.leases:
                self._unattended[worker.device.id] = worker.device

    def set_capacity(self, device: Device, capacity_bytes: int, lost_for_good_bytes: int = 0) -> None:
        device.capacity_bytes = capacity_bytes
        device.best_capacity_bytes = max(device.best_capacity_bytes - lost_for_good_bytes, capacity_bytes)
        self.touch(device)

    def set_resident(
        self, worker: Worker, resident_bytes: int, arrived: Iterable[Hashable] = (), left: Iterable[Hashable] = ()
    ) -> None:
        """An awaited input that arrives stops being incoming in the same step in which it becomes resident."""
        change = resident_bytes - worker.resident_bytes
        if change > 0:
            worker.spillable = Spillable.MAYBE
        worker.resident_bytes = resident_bytes
        for key in left:
            if key in worker.resident_keys:
                worker.resident_keys.remove(key)
                change += worker.awaited[key][1] if key in worker.awaited else 0
        for key in arrived:
            if key not in worker.resident_keys:
                worker.resident_keys.add(key)
                change -= worker.awaited[key][1] if key in worker.awaited else 0
        if change:
            self._commit(worker, change)

    def open(self, lease: Lease) -> None:
        worker, device = lease.worker, lease.worker.device
        lease.id = next(self._lease_ids)
        lease.first_bytes = lease.most_bytes = lease.size_bytes
        change = lease.size_bytes
        for key, size in lease.task.inputs.items():
            entry = worker.awaited.setdefault(key, [0, size])
            change += size if not entry[0] and key not in worker.resident_keys else 0
            entry[0] += 1
        if worker.active_count < worker.threads:
            worker.turnover_s = lease.granted_s
        self._count_active(lease, +1)
        self.leases[lease.id] = self.unstarted[lease.id] = worker.leases[lease.id] = lease
        device.patterned_count += lease.pattern is not None
        for each in (device, *lease.companions):
            each.leases[lease.id] = lease
            each.solitary_count += lease.solitary
        self._commit(worker, change)

    def start(self, lease: Lease, now_s: float) -> None:
        lease.started_s = lease.worker.turnover_s = now_s
        self._stop_awaiting(lease)

    def resize(self, lease: Lease, size_bytes: int) -> None:
        self._commit(lease.worker, size_bytes - lease.size_bytes)
        lease.size_bytes, lease.most_bytes = size_bytes, max(lease.most_bytes, size_bytes)

    def secede(self, lease: Lease) -> None:
        if not lease.seceded:
            self._count_active(lease, -1)
            lease.seceded = True
            self.changed[lease.worker.id] = lease.worker

    def close(self, lease: Lease) -> None:
        """Closing twice is harmless."""
        if self.leases.pop(lease.id, None) is None:
            return
        worker = lease.worker
        if lease.started_s is None:
            self._stop_awaiting(lease)
        if not lease.seceded:
            self._count_active(lease, -1)
        del worker.leases[lease.id]
        worker.spillable = Spillable.MAYBE
        worker.device.patterned_count -= lease.pattern is not None
        for each in (worker.device, *lease.companions):
            del each.leases[lease.id]
            each.solitary_count -= lease.solitary
        for each in lease.companions:
            self.touch(each)
            if not each.leases:
                self._unattended.pop(each.id, None)
        self._commit(worker, -lease.size_bytes)

    def touch(self, device: Device) -> None:
        device.revision += 1
        for worker in device.workers:
            self.changed[worker.id] = worker

    def validate(self) -> None:
        """Check every running total against a recount."""
        for worker in self.workers.values():
            leases = worker.leases.values()
            awaited = {k: size for ls in leases if ls.started_s is None for k, size in ls.task.inputs.items()}
            assert awaited.keys() == worker.awaited.keys()
            incoming = sum(size for key, (_, size) in worker.awaited.items() if key not in worker.resident_keys)
            assert worker.committed_bytes == worker.resident_bytes + incoming + sum(ls.size_bytes for ls in leases)
            assert worker.active_count == sum(not lease.seceded for lease in leases)
        for device in self.devices.values():
            assert device.committed_bytes == sum(worker.committed_bytes for worker in device.workers)
            assert device.solitary_count == sum(lease.solitary for lease in device.leases.values())
        assert all(device.leases and not device.workers for device in self._unattended.values())
        known = self.devices | self._unattended
        assert all(known[each.id] is each for lease in self.leases.values() for each in lease.companions)
        assert len(self.leases) == sum(len(worker.leases) for worker in self.workers.values())

    def _commit(self, worker: Worker, change_bytes: int) -> None:
        worker.committed_bytes += change_bytes
        worker.device.committed_bytes += change_bytes
        self.touch(worker.device)

    def _count_active(self, lease: Lease, sign: int) -> None:
        worker, duration_s = lease.worker, lease.duration_s
        worker.active_count += sign
        worker.active_s += sign * (_UNKNOWN_DURATION_S if duration_s is None else duration_s)
        if not worker.active_count:
            worker.active_s = 0.0  # sheds rounding errors

    def _stop_awaiting(self, lease: Lease) -> None:
        worker = lease.worker
        del self.unstarted[lease.id]
        for key in lease.task.inputs:
            entry = worker.awaited[key]
            entry[0] -= 1
            if not entry[0]:
                del worker.awaited[key]
                if key not in worker.resident_keys:
                    self._commit(worker, -entry[1])
