"""Tasks, devices, nodes, workers and leases. Only the ledger changes a lease or a count of bytes."""

from __future__ import annotations

import enum
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

from gpuflow.records import Estimate, MemoryScope, Pattern

#: A back end and a model. What is measured on one such device is taken to hold for all.
Hardware: TypeAlias = tuple[str, str | None]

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
    #: Whether a task may stand by on a worker. That saves a trip to the scheduler, so a simulation has no use for it.
    stands_by: bool = False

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
    #: The bytes of resident results that it has been told to drop. A view may keep them, so they are only a hope.
    leaving: dict[Hashable, int] = field(init=False, default_factory=dict)
    committed_bytes: int = field(init=False, default=0)
    leases: dict[int, Lease] = field(init=False, default_factory=dict)
    standby: Lease | None = field(init=False, default=None)
    #: False from a revocation until a task ends here, or a task could be sent to and fro for ever.
    takes_standby: bool = field(init=False, default=True)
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


class TrimState(enum.Enum):
    NONE = enum.auto()
    ASKED = enum.auto()
    #: The task was quiet then and has done nothing since, so another trim would gain nothing.
    DONE = enum.auto()


class Standby(NamedTuple):
    """What a task waits for on its worker."""

    #: The part of its lease that was not free.
    lacks_bytes: int
    #: Its device runs as many of its kind as pays, so one of them must end first.
    needs_place: bool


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
    #: Until it is promoted, its task does not start, and the ledger holds for it only what it does not lack.
    standby: Standby | None = None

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
    def may_wait_on_worker(self) -> bool:
        """The others would keep a device or a process from other tasks meanwhile."""
        return not (self.is_exclusive or self.is_sampled or self.has_slot or self.task.external)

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
