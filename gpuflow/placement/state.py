"""Tasks, devices, workers and leases, and the ledger of who holds how much.

Only `Ledger` changes a lease or a count of bytes. The other modules propose, and the ledger refuses whatever would
break a promise: a lease beyond the room that there is, or one on a device that another task holds exclusively.
"""

from __future__ import annotations

import enum
import itertools
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

from gpuflow.records import Estimate, MemoryScope, Pattern

#: A back end and a model. What is measured on one such device is taken to hold for all.
Hardware: TypeAlias = tuple[str, str | None]

#: What a task of unknown duration counts as in `Worker.active_s`: long enough that nothing queues behind it.
_UNKNOWN_DURATION_S = 3600.0
#: In multiples of the patience: how long a task is waited for that may be slow to show how it allocates.
START_UP_TIME = 30
#: In multiples of the patience: a task that is quiet for less may only be reading, and a run time or an overflow that
#: lasts this long is long.
_GRACE = 10
_UNLIMITED = 2**62


@dataclass(frozen=True, slots=True)
class Policy:
    #: How long a task that has gone quiet may hold others up. The other short waits are multiples of it.
    patience_s: float = 1.0
    #: How long a task waits behind others that look busy, if nothing shows that they will end.
    stall_timeout_s: float = 300.0
    #: Keep a task that fits no device, in case a larger one joins.
    wait_for_capacity: bool = False
    #: Whether a kind's tasks share a device only while that raises its throughput, or whenever they fit.
    learn_sharing: bool = True

    @property
    def grace_s(self) -> float:
        return _GRACE * self.patience_s


@dataclass(slots=True)
class RetryState:
    """What failed attempts have shown about a task."""

    #: It is known to need this much.
    floor_bytes: int = 0
    #: What to ask for after running out of memory: a guess, unlike the floor.
    retry_bytes: int = 0
    #: It did not fit a device of this size.
    outgrew_bytes: int = 0
    #: Its next attempt has the device to itself.
    exclusive: bool = False
    out_of_memory_count: int = 0
    #: The workers on which no more room could be made for it.
    dead_ends: set[str] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class Task:
    """A task whose inputs exist."""

    key: Hashable
    kind: str
    #: Lower goes first.
    priority: tuple[Any, ...] = ()
    #: The device bytes of each input that has any.
    inputs: Mapping[Hashable, int] = field(default_factory=dict)
    #: By worker, the bytes of inputs that need not cross the network to reach it.
    nearby_bytes: Mapping[str, int] = field(default_factory=dict)
    #: The workers that it may run on; None is any.
    allowed: frozenset[str] | None = None
    resources: Mapping[str, float] | None = None
    declared_bytes: int | None = None
    #: Where that is a sum over fused functions, the part that the task certainly needs.
    least_bytes: int | None = None
    exclusive: bool = False
    #: It may be stopped and submitted again, to make room or to move.
    restartable: bool = False
    #: None is a share of one device, 0 is no device, and more is that many whole devices of one allocation.
    devices: int | None = None
    #: An external program, whose memory belongs to a process of its own.
    external: bool = False
    #: Tasks with one identity share their retry state. It defaults to the key.
    identity: Hashable = None
    #: Other tasks wait for its result.
    has_dependents: bool = False
    #: What it declares of its node.
    threads: int = 0
    ram_bytes: int = 0
    #: A program that was not said to need a device. It starts on an empty lease, until its kind has used one.
    may_need_no_device: bool = False

    ready_s: float = field(init=False, default=0.0)
    wait_reason: str | None = field(init=False, default=None)
    retry: RetryState | None = field(init=False, default=None)

    @property
    def owns_device(self) -> bool:
        """Its user asked for whole devices. Other exclusive leases are placement's own precaution."""
        return self.exclusive or bool(self.devices)

    @property
    def input_bytes(self) -> int:
        return sum(self.inputs.values())

    @property
    def floor_bytes(self) -> int:
        """What it certainly needs: a declared size, or what an attempt really asked for."""
        return max(self.least_bytes or self.declared_bytes or 0, self.retry.floor_bytes if self.retry else 0)


class TaskPredictor(Protocol):
    """The models' side. Both calls are made often, and must be cheap."""

    def estimate(self, task: Task, device: Device) -> Estimate | None:
        """None for a kind that is unknown on this back end."""

    def transfer_s(self, size_bytes: int) -> float: ...


class Activity(enum.IntEnum):
    """What a running task's thread has been doing for at least the policy's patience."""

    BUSY = 0
    IDLE = 1
    #: Inside one of Dask's waits: an event, a lock, a queue, another task's result.
    WAITING = 2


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
    #: Those of them that use its memory.
    tenants: dict[int, Lease] = field(init=False, default_factory=dict)
    #: How many of them are exclusive, and how many follow a pattern.
    exclusive_count: int = field(init=False, default=0)
    patterned_count: int = field(init=False, default=0)
    #: Rises with whatever could change the lot of a task that waits on it, other than time.
    revision: int = field(init=False, default=0)
    #: When a task last succeeded on it.
    finished_s: float = field(init=False, default=float("-inf"))
    #: When its tasks were last seen to run kernels, or to allocate or free.
    computed_s: float = field(init=False, default=float("-inf"))

    @property
    def hardware(self) -> Hardware:
        return self.backend, self.model

    def meters(self, task: Task) -> bool:
        """Whether all that the task might allocate here can be held up."""
        return self.meters_programs if task.external else self.meters_tasks or self.backend == "host"

    def is_empty(self, now_s: float) -> bool:
        """Tasks that are stuck do not count: they may be waiting for the very task that wants the device."""
        return not any(
            lease.activity is not Activity.WAITING and (lease.task.owns_device or not lease.is_stuck(now_s))
            for lease in self.tenants.values()
        )

    def probe_of(self, kind: str) -> Lease | None:
        return next((lease for lease in self.leases.values() if lease.is_probe and lease.task.kind == kind), None)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Node:
    """What one job has of one machine, beside its devices."""

    id: Hashable = None
    cores: int = _UNLIMITED
    ram_bytes: int = _UNLIMITED

    #: As last measured, with what has been spilled or has overflowed since.
    used_ram_bytes: int = field(init=False, default=0)
    #: Those that claim cores or RAM.
    leases: dict[int, Lease] = field(init=False, default_factory=dict)

    @property
    def ram_room_bytes(self) -> int:
        return self.ram_bytes - self.used_ram_bytes - sum(lease.ram_to_come_bytes for lease in self.leases.values())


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
    node: Node = field(default_factory=Node)

    accepting: bool = field(init=False, default=True)
    #: The RAM that its process can still take before Dask pauses it.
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
    is_spilling: bool = field(init=False, default=False)
    #: More may have become spillable since the last spill was asked for, so its answer says nothing.
    is_spill_outdated: bool = field(init=False, default=False)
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

    @property
    def has_idle_thread(self) -> bool:
        return sum(ls.started_s is not None and not ls.has_seceded for ls in self.leases.values()) < self.threads

    def will_free_a_thread(self, now_s: float) -> bool:
        held_up = sum(
            not lease.has_seceded and (lease.state is LeaseState.BLOCKED or lease.is_stuck(now_s))
            for lease in self.leases.values()
        )
        return held_up < self.threads

    def incoming_bytes_for(self, task: Task) -> int:
        """The room that the task's inputs would need, beyond what is resident or already reserved."""
        return sum(
            size for key, size in task.inputs.items() if key not in self.resident_keys and key not in self.awaited
        )

    def could_take_inputs(self, task: Task) -> bool:
        """Those that are here already may hold far less than a copy would, as a mapped file does."""
        absent_bytes = sum(size for key, size in task.inputs.items() if key not in self.resident_keys)
        return self.device.soft or task.floor_bytes + absent_bytes <= self.reach_bytes

    def contenders(self, need_bytes: int) -> list[Worker]:
        """The workers whose memory stands between this one and that much room."""
        pool_is_short = self.limit_bytes is not None and need_bytes > self.limit_bytes - self.committed_bytes
        return [self] if pool_is_short else self.device.workers


class LeaseState(enum.IntEnum):
    #: What a task would ask of one worker. It is not in the ledger.
    PROPOSED = enum.auto()
    #: Its task waits for its inputs or for a thread.
    GRANTED = enum.auto()
    #: Its worker was asked to hand it back, unless the task has started.
    REVOKING = enum.auto()
    RUNNING = enum.auto()
    #: Its task waits in an allocation for the lease to grow.
    BLOCKED = enum.auto()
    #: Its task was told to stop, and will be submitted again.
    RESTARTING = enum.auto()
    CLOSED = enum.auto()


#: A revocation can come too late, a task can catch its restart, and several of a task's threads can block.
_TRANSITIONS = {
    LeaseState.PROPOSED: (LeaseState.GRANTED,),
    LeaseState.GRANTED: (LeaseState.RUNNING, LeaseState.REVOKING, LeaseState.CLOSED),
    LeaseState.REVOKING: (LeaseState.RUNNING, LeaseState.CLOSED),
    LeaseState.RUNNING: (LeaseState.BLOCKED, LeaseState.CLOSED),
    LeaseState.BLOCKED: (LeaseState.RUNNING, LeaseState.BLOCKED, LeaseState.RESTARTING, LeaseState.CLOSED),
    LeaseState.RESTARTING: (LeaseState.BLOCKED, LeaseState.CLOSED),
    LeaseState.CLOSED: (),
}


class TrimState(enum.Enum):
    NONE = enum.auto()
    ASKED = enum.auto()
    #: The task was quiet then and has done nothing since, so another trim would gain nothing.
    DONE = enum.auto()


class InvalidLeaseTransition(RuntimeError):
    """The ledger refused a change, and is as it was. It is a fault of the caller's, never of a user's."""


@dataclass(slots=True, eq=False)
class Lease:
    """One attempt's share of a device. Its arguments are what is proposed, and the ledger sets the rest."""

    task: Task
    worker: Worker
    size_bytes: int
    estimate: Estimate | None
    #: False for an empty lease, whose task is expected to allocate nothing. It is no tenant until it grows.
    uses_device: bool = True
    #: It keeps other tenants off its devices, unless it `gives_way`.
    is_exclusive: bool = False
    #: No meter limits it, so it cannot be blocked or trimmed.
    is_sampled: bool = False
    #: It is charged for what its process allocates outside the threads of other tasks.
    has_slot: bool = False
    pattern: Pattern | None = None
    #: The part of its first size that is for a program's CUDA contexts and code.
    overhead_bytes: int = 0
    #: No room is kept for its inputs, and those that are not on the device stay in the next tier.
    inputs_overflow: bool = False
    #: Its claims on its node.
    cores: int = 0
    ram_bytes: int = 0

    state: LeaseState = field(init=False, default=LeaseState.PROPOSED)
    trim: TrimState = field(init=False, default=TrimState.NONE)

    # Set by the grant.
    id: int = field(init=False, default=0)
    granted_s: float = field(init=False, default=0.0)
    first_bytes: int = field(init=False, default=0)
    #: The first of an unknown kind on its device.
    is_probe: bool = field(init=False, default=False)
    #: Those beside its worker's, of a task that takes several.
    other_devices: tuple[Device, ...] = field(init=False, default=())

    # What its worker has reported.
    started_s: float | None = field(init=False, default=None)
    #: The total that its task asks for. None unless it is blocked.
    wanted_bytes: int | None = field(init=False, default=None)
    blocked_s: float = field(init=False, default=0.0)
    #: What its task holds in the next tier or was last allowed to, and since when it has held any.
    overflow_bytes: int = field(init=False, default=0)
    overflow_since_s: float = field(init=False, default=0.0)
    held_ram_bytes: int = field(init=False, default=0)
    #: What it has been given since it overflowed, for its later blocks.
    restored_bytes: int = field(init=False, default=0)
    #: The most that it is known to have held or asked for.
    seen_bytes: int | None = field(init=False, default=None)
    scope: MemoryScope = field(init=False, default=MemoryScope.THREAD)
    activity: Activity = field(init=False, default=Activity.BUSY)
    activity_since_s: float = field(init=False, default=0.0)
    #: Either can happen in any state, and neither ends the lease.
    has_seceded: bool = field(init=False, default=False)
    is_cancelled: bool = field(init=False, default=False)

    # Its history.
    #: The largest that it has been.
    most_bytes: int = field(init=False, default=0)
    #: Granted beyond a soft capacity.
    overdrawn_bytes: int = field(init=False, default=0)
    growths: int = field(init=False, default=0)
    grown_s: float = field(init=False, default=0.0)
    #: The time that it was blocked for, in the waits that are over.
    past_stalls_s: float = field(init=False, default=0.0)
    #: The request that it was last refused, and since when it has asked for nothing else.
    refused: tuple[int, float] | None = field(init=False, default=None)
    #: At some time it was a tenant of a device together with another lease.
    had_co_tenants: bool = field(init=False, default=False)

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.worker.device, *self.other_devices

    @property
    def duration_s(self) -> float | None:
        return self.estimate.duration_s if self.estimate else None

    @property
    def is_of_unknown_kind(self) -> bool:
        return self.estimate is None or self.estimate.needs_probe

    @property
    def missing_bytes(self) -> int:
        """What a blocked lease must grow by."""
        assert self.wanted_bytes is not None
        return self.wanted_bytes - self.size_bytes

    @property
    def ram_to_come_bytes(self) -> int:
        """What it holds already is in its node's measure."""
        return max(self.ram_bytes - self.held_ram_bytes, 0)

    @property
    def awaited_inputs(self) -> Mapping[Hashable, int]:
        return {} if self.inputs_overflow else self.task.inputs

    @property
    def has_used_most(self) -> bool:
        return 2 * (self.seen_bytes or 0) > self.size_bytes

    @property
    def holds_memory(self) -> bool:
        # A task that has seceded may have gathered stored results, and lets go of them only by ending.
        may_pin_results = self.has_seceded and self.state in (LeaseState.BLOCKED, LeaseState.RESTARTING)
        return bool(self.size_bytes or self.task.inputs or may_pin_results)

    def stall_s(self, now_s: float) -> float:
        """How long it has been blocked in all, from each report of a wait until the decision that ended it."""
        return self.past_stalls_s + (0.0 if self.wanted_bytes is None else now_s - self.blocked_s)

    def work_s(self, now_s: float) -> float:
        """How long it has run, stalls left out."""
        if self.started_s is None:
            return 0.0
        return (now_s if self.wanted_bytes is None else self.blocked_s) - self.started_s - self.past_stalls_s

    def remaining_s(self, now_s: float) -> float | None:
        """Until its expected end. A task that is late is expected to be as late again."""
        return None if self.duration_s is None else abs(self.duration_s - self.work_s(now_s))

    def is_stuck(self, now_s: float) -> bool:
        """Whether it may be waiting for a task that has not run yet. A task that sleeps as long as usual is not."""
        if self.activity is Activity.BUSY:
            return False
        return self.activity is not Activity.IDLE or self.duration_s is None or self.work_s(now_s) > 2 * self.duration_s

    def has_gone_quiet(self, policy: Policy, now_s: float) -> bool:
        """For so long that waiting on costs more than an overflow."""
        is_long = self.activity is Activity.IDLE and now_s - self.activity_since_s >= policy.grace_s
        return is_long or self.activity is Activity.WAITING

    def may_be_polling(self, timeout_s: float, now_s: float) -> bool:
        """A task that polls in a busy loop looks like one that works, but leaves its device still, and is overdue."""
        device = self.worker.device
        still_s = now_s - max(self.granted_s, device.finished_s, device.computed_s)
        return still_s >= timeout_s and self.work_s(now_s) >= 2 * (self.duration_s or 0.0)

    def is_progressing(self, now_s: float) -> bool:
        """Whether it will end by itself."""
        if self.started_s is None:
            return self.state is LeaseState.REVOKING or self.worker.will_free_a_thread(now_s)
        return self.wanted_bytes is None and not self.is_stuck(now_s)

    def gives_way(self, policy: Policy, now_s: float) -> bool:
        """Whether a lease that would keep others out must let them in, since it may be waiting for one of them."""
        task, device = self.task, self.worker.device
        if self.has_seceded or self.activity is Activity.WAITING:
            return True
        if task.owns_device or self.started_s is None or (task.external and device.is_exclusive_process):
            return False
        return self.is_stuck(now_s) or (self.is_probe and self.has_had_time(policy, now_s))

    def has_had_time(self, policy: Policy, now_s: float) -> bool:
        """To show what it is. That takes longer where the memory that it may yet take cannot be held up."""
        is_open = self.scope is MemoryScope.UNKNOWN or (
            self.scope is MemoryScope.PROCESS and not self.worker.device.meters(self.task)
        )
        factor = START_UP_TIME if is_open else 1
        return self.started_s is not None and now_s - self.started_s > factor * policy.patience_s

    def pattern_step(self, now_s: float) -> int:
        assert self.pattern
        return max(0, bisect_right(self.pattern, self.work_s(now_s), key=itemgetter(0)) - 1)

    def peak_to_come_bytes(self, now_s: float) -> int:
        peak = max(level for _, level in self.pattern[self.pattern_step(now_s) :]) if self.pattern else 0
        return max(peak, self.wanted_bytes or 0)


def leases_of(workers: Iterable[Worker]) -> list[Lease]:
    return [lease for worker in workers for lease in worker.leases.values()]


class Ledger:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.devices: dict[str, Device] = {}
        self.workers: dict[str, Worker] = {}
        self.leases: dict[int, Lease] = {}
        self._nodes: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
        self.unstarted: dict[int, Lease] = {}
        #: Workers whose room or load has changed since an index last looked.
        self.changed: dict[str, Worker] = {}
        #: Devices without a worker, on which a program that another worker started still runs.
        self._unattended: dict[str, Device] = {}
        self._lease_ids = itertools.count(1)

    # Workers and devices

    def add_worker(self, worker: Worker) -> None:
        """Workers that share a device share the first one's `Device`."""
        if (device := self._unattended.pop(worker.device.id, None)) is not None:
            device.capacity_bytes, worker.device = worker.device.capacity_bytes, device
        own = worker.device
        device = worker.device = self.devices.setdefault(own.id, own)
        device.meters_tasks &= own.meters_tasks
        device.meters_programs &= own.meters_programs
        device.workers.append(worker)
        worker.node = self._nodes.setdefault(worker.node.id, worker.node)
        self.workers[worker.id] = worker
        self.set_capacity(device, device.capacity_bytes)

    def remove_worker(self, worker: Worker) -> None:
        for lease in list(worker.leases.values()):
            self.close(lease)
        self.set_resident(worker, 0)
        self.set_accepting(worker, False)
        del self.workers[worker.id]
        worker.device.workers.remove(worker)
        if not worker.device.workers:
            del self.devices[worker.device.id]
            if worker.device.leases:
                self._unattended[worker.device.id] = worker.device

    def set_accepting(self, worker: Worker, accepting: bool) -> None:
        worker.accepting = accepting
        self._touch(worker.device)

    def set_capacity(self, device: Device, capacity_bytes: int, lost_for_good_bytes: int = 0) -> None:
        device.capacity_bytes = capacity_bytes
        device.best_capacity_bytes = max(device.best_capacity_bytes - lost_for_good_bytes, capacity_bytes)
        self._touch(device)

    def set_resident(
        self, worker: Worker, resident_bytes: int, arrived: Iterable[Hashable] = (), left: Iterable[Hashable] = ()
    ) -> None:
        """An awaited input that arrives stops being incoming in the same step in which it becomes resident."""
        change = resident_bytes - worker.resident_bytes
        if change > 0:
            self.forget_spill_answer(worker)
        worker.resident_bytes = resident_bytes
        for key in left:
            if key in worker.resident_keys:
                worker.resident_keys.remove(key)
                change += worker.awaited[key][1] if key in worker.awaited else 0
        for key in arrived:
            if key not in worker.resident_keys:
                worker.resident_keys.add(key)
                self.forget_spill_answer(worker)
                change -= worker.awaited[key][1] if key in worker.awaited else 0
        if change:
            self._commit(worker, change)

    def begin_spill(self, worker: Worker) -> None:
        worker.is_spilling, worker.is_spill_outdated = True, False

    def end_spill(self, worker: Worker, spillable: Spillable, now_s: float) -> None:
        worker.spillable = Spillable.MAYBE if worker.is_spill_outdated else spillable
        worker.is_spilling, worker.spilled_at_s = False, now_s
        self._touch(worker.device)

    def forget_spill_answer(self, worker: Worker) -> None:
        """The last one, and the one that may be on its way."""
        worker.spillable, worker.is_spill_outdated = Spillable.MAYBE, True

    # Exclusivity

    def exclusive_holder(self, device: Device, now_s: float) -> Lease | None:
        """The lease that keeps new tenants off the device now."""
        for lease in device.leases.values() if device.exclusive_count else ():
            if lease.is_exclusive and not lease.gives_way(self._policy, now_s):
                return lease
        return None

    def admits(self, device: Device, now_s: float, *, exclusive: bool) -> bool:
        """Whether the device can take a new tenant, memory aside."""
        return self.exclusive_holder(device, now_s) is None and (not exclusive or device.is_empty(now_s))

    # Nodes

    def node_holders(self, node: Node, now_s: float) -> list[Lease]:
        """Those worth waiting for. RAM cannot overflow, so a task that may only be reading gets the whole timeout."""
        return [
            lease
            for lease in node.leases.values()
            if not (lease.has_seceded or lease.activity is Activity.WAITING)
            and (lease.activity is Activity.BUSY or now_s - lease.activity_since_s < self._policy.stall_timeout_s)
            and (lease.started_s is not None or lease.is_progressing(now_s))
        ]

    def node_shortage(self, lease: Lease, now_s: float) -> str | None:
        """The wait reason, if its node lacks what it claims. A task alone may always run, as on stock Dask."""
        worker, node = lease.worker, lease.worker.node
        holders = self.node_holders(node, now_s)
        if lease.cores and lease.cores + sum(each.cores for each in holders) > node.cores:
            return "cores"
        if lease.ram_bytes and any(each.ram_bytes for each in holders) and lease.ram_bytes > node.ram_room_bytes:
            return "host_memory"
        if lease.ram_bytes and worker.host_room_bytes is not None and not lease.task.external:
            beside = [each.ram_to_come_bytes for each in holders if each.worker is worker and not each.task.external]
            if beside and lease.ram_bytes + sum(beside) > worker.host_room_bytes:
                return "host_memory"
        return None

    # A lease's transitions

    def grant(
        self,
        lease: Lease,
        size_bytes: int,
        now_s: float,
        *,
        is_probe: bool = False,
        other_devices: tuple[Device, ...] = (),
    ) -> None:
        task, worker, device = lease.task, lease.worker, lease.worker.device
        if len(other_devices) + 1 != (task.devices or 1) or (task.devices and not lease.is_exclusive):
            raise InvalidLeaseTransition(f"task {task.key} must have {task.devices or 1} devices to itself")
        if (lease.cores or lease.ram_bytes) and (shortage := self.node_shortage(lease, now_s)):
            raise InvalidLeaseTransition(f"task {task.key} would oversubscribe its node's {shortage}")
        if lease.uses_device and (device.exclusive_count or lease.is_exclusive):
            self._check_admission(lease, (device, *other_devices), now_s)
        change_bytes = size_bytes + (worker.incoming_bytes_for(task) if lease.awaited_inputs else 0)
        overdrawn_bytes = self._check_fit(lease, change_bytes) if change_bytes else 0
        self._transition(lease, LeaseState.GRANTED)

        lease.id, lease.granted_s, lease.overdrawn_bytes = next(self._lease_ids), now_s, overdrawn_bytes
        lease.size_bytes = lease.first_bytes = lease.most_bytes = size_bytes
        lease.is_probe, lease.other_devices = is_probe, other_devices
        if lease.has_slot or task.external:
            lease.scope = MemoryScope.PROCESS if lease.has_slot and lease.estimate else MemoryScope.UNKNOWN
        for key, size in lease.awaited_inputs.items():
            worker.awaited.setdefault(key, [0, size])[0] += 1
        if worker.active_count < worker.threads:
            worker.turnover_s = now_s
        self._count_active(lease, +1)
        self.leases[lease.id] = self.unstarted[lease.id] = worker.leases[lease.id] = lease
        if lease.cores or lease.ram_bytes:
            worker.node.leases[lease.id] = lease
        device.patterned_count += lease.pattern is not None
        for each in (device, *other_devices):
            each.leases[lease.id] = lease
            each.exclusive_count += lease.is_exclusive
            if lease.uses_device:
                self._add_tenant(lease, each)
        self._commit(worker, change_bytes)

    def revoke(self, lease: Lease) -> None:
        self._transition(lease, LeaseState.REVOKING)
        # Nothing queues there again until a thread has turned over, or the task could be sent straight back.
        lease.worker.turnover_s = float("-inf")

    def start(self, lease: Lease, now_s: float) -> None:
        if lease.started_s is not None:
            raise InvalidLeaseTransition(f"task {lease.task.key} has already started")
        self._transition(lease, LeaseState.RUNNING)
        lease.started_s = lease.worker.turnover_s = now_s
        self._stop_awaiting(lease)

    def block(self, lease: Lease, held_bytes: int, wanted_bytes: int, now_s: float) -> None:
        self._transition(lease, LeaseState.BLOCKED)
        lease.restored_bytes = 0
        lease.past_stalls_s, lease.wanted_bytes, lease.blocked_s = lease.stall_s(now_s), wanted_bytes, now_s
        if not lease.is_sampled or held_bytes > lease.size_bytes:
            self._resize(lease, held_bytes)
        self.forget_spill_answer(lease.worker)  # its thread's own caches can now be emptied
        self.observe(lease, Activity.BUSY, wanted_bytes + lease.overflow_bytes, now_s)

    def grow(self, lease: Lease, size_bytes: int, now_s: float) -> None:
        """An empty lease becomes a tenant by this, on the same terms as by a grant."""
        if not lease.uses_device:
            self._check_admission(lease, lease.devices, now_s)
        overdrawn_bytes = self._check_fit(lease, size_bytes - lease.size_bytes)
        self.unblock(lease, LeaseState.RUNNING, now_s)
        if not lease.uses_device:
            self._add_tenant(lease, lease.worker.device)
        lease.overdrawn_bytes = max(lease.overdrawn_bytes, overdrawn_bytes)
        lease.growths, lease.grown_s, lease.refused = lease.growths + 1, now_s, None
        self._resize(lease, size_bytes)

    def overflow(self, lease: Lease, now_s: float) -> None:
        """Its request is served from the next tier, which takes nothing of the device."""
        overflow_bytes = lease.overflow_bytes + lease.missing_bytes
        if lease.worker.device.backend == "cuda":
            lease.worker.node.used_ram_bytes += lease.missing_bytes
        self.unblock(lease, LeaseState.RUNNING, now_s)
        self.set_overflow(lease, overflow_bytes, now_s)
        lease.refused = None

    def restore(self, lease: Lease, change_bytes: int) -> None:
        """Room that its task has not asked for."""
        self._check_fit(lease, change_bytes)
        lease.restored_bytes += change_bytes
        self._resize(lease, lease.size_bytes + change_bytes)

    def refuse(self, lease: Lease, now_s: float) -> None:
        if lease.wanted_bytes is not None and (lease.refused is None or lease.refused[0] != lease.wanted_bytes):
            lease.refused = lease.wanted_bytes, now_s
        self.unblock(lease, LeaseState.RUNNING, now_s)

    def unblock(self, lease: Lease, state: LeaseState, now_s: float) -> None:
        if lease.state is not LeaseState.BLOCKED:
            raise InvalidLeaseTransition(f"task {lease.task.key} is not blocked")
        self._transition(lease, state)
        lease.past_stalls_s, lease.wanted_bytes = lease.stall_s(now_s), None

    def close(self, lease: Lease) -> None:
        self._transition(lease, LeaseState.CLOSED)
        worker = lease.worker
        if lease.started_s is None:
            self._stop_awaiting(lease)
        if not lease.has_seceded:
            self._count_active(lease, -1)
        del self.leases[lease.id], worker.leases[lease.id]
        worker.node.leases.pop(lease.id, None)
        self.forget_spill_answer(worker)  # its inputs are free to go
        worker.device.patterned_count -= lease.pattern is not None
        for each in (worker.device, *lease.other_devices):
            del each.leases[lease.id]
            each.tenants.pop(lease.id, None)
            each.exclusive_count -= lease.is_exclusive
        for each in lease.other_devices:
            self._touch(each)
            if not each.leases:
                self._unattended.pop(each.id, None)
        self._commit(worker, -lease.size_bytes)

    # What happens to a lease in any state

    def overdraw(self, lease: Lease, held_bytes: int) -> None:
        """Nothing could refuse this. Beside an exclusive lease it earns an empty one no right to grow."""
        device = lease.worker.device
        if not (lease.uses_device or device.exclusive_count or lease.task.devices == 0):
            self._add_tenant(lease, device)
        self._resize(lease, max(lease.size_bytes, held_bytes))

    def set_overflow(self, lease: Lease, overflow_bytes: int, now_s: float) -> None:
        if not lease.overflow_bytes:
            lease.overflow_since_s = now_s
        lease.overflow_bytes = overflow_bytes

    def shrink(self, lease: Lease, size_bytes: int) -> None:
        self._resize(lease, min(lease.size_bytes, size_bytes))

    def begin_trim(self, lease: Lease) -> None:
        lease.trim = TrimState.ASKED

    def end_trim(self, lease: Lease, size_bytes: int | None) -> None:
        lease.trim = TrimState.NONE if lease.activity is Activity.BUSY else TrimState.DONE
        self._resize(lease, lease.size_bytes if size_bytes is None else size_bytes)

    def observe(self, lease: Lease, activity: Activity, peak_bytes: int | None, now_s: float) -> None:
        if activity is not lease.activity:
            lease.activity, lease.activity_since_s = activity, now_s
            if lease.trim is TrimState.DONE:
                lease.trim = TrimState.NONE
            self._touch(lease.worker.device)
        if peak_bytes is not None:
            lease.seen_bytes = max(lease.seen_bytes or 0, peak_bytes)

    def set_scope(self, lease: Lease, scope: MemoryScope) -> None:
        if lease.scope is not MemoryScope.PROCESS:
            lease.scope = scope

    def secede(self, lease: Lease) -> None:
        if not lease.has_seceded:
            self._count_active(lease, -1)
            lease.has_seceded = True
            self.changed[lease.worker.id] = lease.worker

    def cancel(self, lease: Lease) -> None:
        lease.is_cancelled = True
        self._touch(lease.worker.device)

    def validate(self) -> None:
        """Check every running total against a recount."""
        for worker in self.workers.values():
            leases = worker.leases.values()
            awaited = {k: size for ls in leases if ls.started_s is None for k, size in ls.awaited_inputs.items()}
            assert awaited.keys() == worker.awaited.keys()
            incoming = sum(size for key, (_, size) in worker.awaited.items() if key not in worker.resident_keys)
            assert worker.committed_bytes == worker.resident_bytes + incoming + sum(ls.size_bytes for ls in leases)
            assert worker.active_count == sum(not lease.has_seceded for lease in leases)
        for device in self.devices.values():
            assert device.committed_bytes == sum(worker.committed_bytes for worker in device.workers)
            assert device.exclusive_count == sum(lease.is_exclusive for lease in device.leases.values())
            assert device.tenants == {id_: lease for id_, lease in device.leases.items() if lease.uses_device}
            assert len(device.tenants) < 2 or all(lease.had_co_tenants for lease in device.tenants.values())
        for lease in self.leases.values():
            is_unstarted = lease.state in (LeaseState.GRANTED, LeaseState.REVOKING)
            assert lease.state not in (LeaseState.PROPOSED, LeaseState.CLOSED)
            assert is_unstarted == (lease.started_s is None) == (lease.id in self.unstarted)
            assert (lease.state is LeaseState.BLOCKED) == (lease.wanted_bytes is not None)
            assert (lease.id in lease.worker.node.leases) == bool(lease.cores or lease.ram_bytes)
            assert len(set(lease.devices)) == (lease.task.devices or 1)
        assert all(device.leases and not device.workers for device in self._unattended.values())
        known = self.devices | self._unattended
        assert all(known[each.id] is each for lease in self.leases.values() for each in lease.other_devices)
        assert len(self.leases) == sum(len(worker.leases) for worker in self.workers.values())

    def _transition(self, lease: Lease, state: LeaseState) -> None:
        if state not in _TRANSITIONS[lease.state]:
            raise InvalidLeaseTransition(f"task {lease.task.key} cannot go from {lease.state.name} to {state.name}")
        lease.state = state

    def _check_admission(self, lease: Lease, devices: Iterable[Device], now_s: float) -> None:
        for device in devices:
            if not self.admits(device, now_s, exclusive=lease.is_exclusive):
                raise InvalidLeaseTransition(f"task {lease.task.key} cannot share device {device.id} with its tenants")

    def _check_fit(self, lease: Lease, change_bytes: int) -> int:
        """Returns how far that overdraws a soft capacity."""
        overdrawn_bytes = change_bytes - max(lease.worker.room_bytes, 0)
        if overdrawn_bytes <= 0:
            return 0
        if not lease.worker.device.soft:
            raise InvalidLeaseTransition(f"task {lease.task.key} would overdraw its device by {overdrawn_bytes} bytes")
        return overdrawn_bytes

    def _add_tenant(self, lease: Lease, device: Device) -> None:
        if device.tenants:
            # Where there are several, all are marked already.
            lease.had_co_tenants = next(iter(device.tenants.values())).had_co_tenants = True
        lease.uses_device, device.tenants[lease.id] = True, lease

    def _resize(self, lease: Lease, size_bytes: int) -> None:
        self._commit(lease.worker, size_bytes - lease.size_bytes)
        lease.size_bytes, lease.most_bytes = size_bytes, max(lease.most_bytes, size_bytes)

    def _commit(self, worker: Worker, change_bytes: int) -> None:
        worker.committed_bytes += change_bytes
        worker.device.committed_bytes += change_bytes
        self._touch(worker.device)

    def _touch(self, device: Device) -> None:
        device.revision += 1
        for worker in device.workers:
            self.changed[worker.id] = worker

    def _count_active(self, lease: Lease, sign: int) -> None:
        worker, duration_s = lease.worker, lease.duration_s
        worker.active_count += sign
        worker.active_s += sign * (_UNKNOWN_DURATION_S if duration_s is None else duration_s)
        if not worker.active_count:
            worker.active_s = 0.0  # sheds rounding errors

    def _stop_awaiting(self, lease: Lease) -> None:
        worker = lease.worker
        del self.unstarted[lease.id]
        for key in lease.awaited_inputs:
            entry = worker.awaited[key]
            entry[0] -= 1
            if not entry[0]:
                del worker.awaited[key]
                if key not in worker.resident_keys:
                    self._commit(worker, -entry[1])
