"""Whether one more task on a device pays, and which one pays most.

The advice comes from measurements, as plain data. It only ever delays a task: whatever may be waiting for a task that
has not started holds nobody back, so a graph that needs all its threads still gets them.
"""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from gpuflow.placement.state import Activity, Device, Hardware, Lease, Policy, Task

#: The kinds of some tasks, sorted.
Kinds: TypeAlias = tuple[str, ...]
#: A smaller slowdown is noise, and a smaller loss of throughput is no reason to wait.
_NEGLIGIBLE = 0.03
#: A large cluster asks about the same few mixes of kinds over and over.
_ANSWERS_KEPT = 4096


#: Holding a shorter task back would cost more in trips to the scheduler than it could save.
LEAST_DURATION_S = 0.03
#: A task that has run this many times as long as expected may be polling for another. Concurrency excuses more, up to
#: so many times the patience.
_OVERDUE = 4
_SHARED_PATIENCE = 30
#: Host tasks may want this many times the processors, which covers their pauses. Once they keep the first share of them
#: busy, they may be waiting for each other's locks, so each is taken to want the most that any has.
_SATURATED, _OVERSUBSCRIPTION = 0.55, 1.15
#: A task that wants less of a processor than this mostly waits.
_BUSY_SHARE = 0.5


class Pairing:
    """Each co-tenant adds its own delay. A pair that is not in the table counts as harmless, and so gets tried."""

    def __init__(self, slowdowns: Mapping[tuple[str, str], float]) -> None:
        self._delays = {pair: slowdown - 1 for pair, slowdown in slowdowns.items() if slowdown > 1 + _NEGLIGIBLE}
        self.clashes = functools.lru_cache(_ANSWERS_KEPT)(self._clashes)
        self.fit = functools.lru_cache(_ANSWERS_KEPT)(self._fit)

    def __bool__(self) -> bool:
        return bool(self._delays)

    def friction(self, kind: str, co_tenants: Kinds) -> float:
        """The run time that a newcomer would lose and cost its co-tenants, in units of one task's."""
        return sum(self._delays.get((kind, other), 0.0) + self._delays.get((other, kind), 0.0) for other in co_tenants)

    def _clashes(self, kind: str, co_tenants: Kinds) -> bool:
        """Whether less would get done with the newcomer than without. Among its own kind, its limit decides."""
        if set(co_tenants) <= {kind}:
            return False
        return sum(self._speeds((*co_tenants, kind)).values()) < (1 - _NEGLIGIBLE) * sum(
            self._speeds(co_tenants).values()
        )

    def _fit(self, kind: str, co_tenants: Kinds) -> float:
        """The throughput with the newcomer, where 1 is what the tasks would reach if each kept to its own kind.

        Raw throughput would pair the easy kinds with each other, and leave the hard ones to each other.
        """
        size = len(co_tenants) + 1
        return sum(
            speed * min(1.0, (1 + (size - 1) * self._delays.get((each, each), 0.0)) / size)
            for each, speed in self._speeds((*co_tenants, kind)).items()
        )

    def _speeds(self, co_tenants: Kinds) -> dict[str, float]:
        """By kind, what its tasks get done together, in units of one task alone."""
        counts, speeds = Counter(co_tenants), {}
        for kind, count in counts.items():
            delays = (self._delays.get((kind, other), 0.0) * (n - (other == kind)) for other, n in counts.items())
            speeds[kind] = count / (1 + sum(delays))
        return speeds


class CpuUse(NamedTuple):
    """What a kind's host tasks want of a processor: the most that one has, and as a rule; and how many together."""

    most_share: float
    usual_share: float
    busy_cores: float


class _CoTenants(NamedTuple):
    kinds: Kinds = ()
    #: The last of the priorities that their users gave them.
    last_priority: tuple[object, ...] = ()


class Sharing:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._limits: dict[tuple[Hardware, str], int] = {}
        self._pairings: dict[Hardware, Pairing] = {}
        self._cpu_uses: dict[str, CpuUse] = {}
        #: The kinds that have had a sizeable task, and no very brief one since.
        self._slow_kinds: set[str] = set()
        #: False while there is no advice, so that the questions below need not be asked.
        self.has_advice = False
        # The current round's. Within it a device only gains leases, so their number tells a stale entry.
        self._now_s = 0.0
        self._co_tenants_by_device: dict[Device, tuple[int, _CoTenants]] = {}

    def set_limit(self, hardware: Hardware, kind: str, count: int) -> None:
        """The most tasks of a kind that it pays to run on one such device."""
        self._limits[hardware, kind] = count
        self.has_advice = self._policy.learn_sharing

    def set_cpu_use(self, kind: str, use: CpuUse) -> None:
        self._cpu_uses[kind] = use

    def set_slowdowns(self, hardware: Hardware, slowdowns: Mapping[tuple[str, str], float]) -> None:
        """By (kind, co-tenant's kind): time together over time alone."""
        self._pairings[hardware] = Pairing(slowdowns)
        self.has_advice = self._policy.learn_sharing

    def note_end(self, kind: str, work_s: float) -> None:
        if is_sizeable(work_s):
            self._slow_kinds.add(kind)
        elif work_s < LEAST_DURATION_S / 3:  # otherwise it may be brief only because it is held back
            self._slow_kinds.discard(kind)

    def may_hold_back(self, lease: Lease) -> bool:
        """A task that is expected to be brief is not believed while its kind is slow, as it may be in company."""
        return is_sizeable(lease.duration_s) or (lease.duration_s is not None and lease.task.kind in self._slow_kinds)

    def forget_advice(self) -> None:
        self._limits, self._pairings, self.has_advice = {}, {}, False

    def begin_round(self, now_s: float) -> None:
        self._now_s = now_s
        self._co_tenants_by_device.clear()

    def competes(self, task: Task, device: Device, *, uses_memory: bool) -> bool:
        """A host device is also its processors, which PyTorch or plain Python can keep busy without any array."""
        if uses_memory or device.backend != "host" or task.devices == 0:
            return uses_memory
        return task.kind in self._cpu_uses and self._cpu_uses[task.kind].most_share >= _BUSY_SHARE

    def excess_count(self, task: Task, device: Device) -> int:
        """With this task, how many more of its kind the device would run than pays."""
        limit = self._limits.get((device.hardware, task.kind))
        if limit and device.cores and (use := self._cpu_uses.get(task.kind)) and use.usual_share:
            # Run times of mixed sizes are slow to show what the processors' time shows at once.
            share = use.most_share if use.busy_cores >= _SATURATED * device.cores else use.usual_share
            limit = min(limit, max(device.cores, round(_OVERSUBSCRIPTION * device.cores / share)))
        if limit is None or limit > len(device.leases) or limit >= _threads(device):
            return 0
        return max(self._co_tenants(device).kinds.count(task.kind) + 1 - limit, 0)

    def clashes(self, task: Task, device: Device) -> bool:
        """Whether it would lower the throughput of a device's other kinds, none of which its user put after it."""
        if not (pairing := self._pairings.get(device.hardware)):
            return False
        co_tenants = self._co_tenants(device)
        return pairing.clashes(task.kind, co_tenants.kinds) and co_tenants.last_priority <= task.priority[:1]

    def fit(self, task: Task, device: Device) -> float | None:
        """How well the task would suit those on the device; None if there are none, or nothing is known."""
        pairing = self._pairings.get(device.hardware)
        return pairing.fit(task.kind, kinds) if pairing and (kinds := self._co_tenants(device).kinds) else None

    def friction(self, task: Task, device: Device) -> float:
        """How much worse than an empty device this one suits the task; 0 is no worse."""
        pairing = self._pairings.get(device.hardware)
        return pairing.friction(task.kind, self._co_tenants(device).kinds) if pairing else 0.0

    def is_last_place(self, device: Device) -> bool:
        """Whether starting one task would keep another out. Until then there is no choice to make."""
        return len(device.leases) + 1 >= _threads(device)

    def _co_tenants(self, device: Device) -> _CoTenants:
        entry = self._co_tenants_by_device.get(device)
        if entry is None or entry[0] != len(device.leases):
            entry = self._co_tenants_by_device[device] = (len(device.leases), self._at_work(device))
        return entry[1]

    def _at_work(self, device: Device) -> _CoTenants:
        """None count once it looks as if the device's tasks wait for more to start."""
        now_s, patience_s, tasks = self._now_s, self._policy.patience_s, []
        for lease in device.leases.values():
            if lease.has_seceded or lease.standby:
                continue
            if lease.is_stuck(now_s):
                return _CoTenants()
            duration_s = lease.duration_s
            usual_s = _OVERDUE * (duration_s or 0.0)
            allowance_s = patience_s + min(usual_s * len(device.leases), usual_s + _SHARED_PATIENCE * patience_s)
            if lease.work_s(now_s) > allowance_s:
                if now_s - device.finished_s > allowance_s:
                    return _CoTenants()
            elif lease.activity is Activity.BUSY and lease.wanted_bytes is None and self.may_hold_back(lease):
                tasks += [lease.task] if self.competes(lease.task, device, uses_memory=lease.uses_device) else []
        kinds = tuple(sorted(task.kind for task in tasks))
        return _CoTenants(kinds, max((task.priority[:1] for task in tasks), default=()))


def is_sizeable(duration_s: float | None) -> bool:
    return duration_s is not None and duration_s >= LEAST_DURATION_S


def _threads(device: Device) -> int:
    return sum(worker.threads for worker in device.workers)
