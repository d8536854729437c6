"""Whether one more task on a device pays, and which one pays most.

The advice comes from measurements, as plain data. It only ever delays a task: whatever may be waiting for a task that
has not started holds nobody back, so a graph that needs all its threads still gets them.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpuflow.placement.ledger import Activity, Device, Hardware
from gpuflow.placement.outlook import is_stuck
from gpuflow.placement.pairing import Crowd, Pairing
from gpuflow.placement.work import Policy, Task

#: Holding a shorter task back would cost more in trips to the scheduler than it could save.
LEAST_DURATION_S = 0.03
#: A task that has run this many times as long as expected may be polling for another. A crowd excuses more, up to so
#: many times the patience.
_OVERDUE = 4
_CROWDED_PATIENCE = 30
#: Host tasks that want this share of the processors may outnumber them by this factor, which covers their pauses.
_SATURATED, _OVERSUBSCRIPTION = 0.55, 1.15
#: A task that wants less of a processor than this mostly waits.
_BUSY_SHARE = 0.5


class _Company(NamedTuple):
    kinds: Crowd = ()
    #: The last of the priorities that their users gave them.
    last_priority: tuple[object, ...] = ()


class Sharing:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._limits: dict[tuple[Hardware, str], int] = {}
        self._pairings: dict[Hardware, Pairing] = {}
        self._cpu_uses: dict[str, tuple[float, float]] = {}
        #: False while there is no advice, so that the questions below need not be asked.
        self.has_advice = False
        # The current round's. Within it a device only gains leases, so their number tells a stale entry.
        self._now_s = 0.0
        self._companies: dict[Device, tuple[int, _Company]] = {}

    def set_limit(self, hardware: Hardware, kind: str, count: int) -> None:
        """The most tasks of a kind that it pays to run on one such device."""
        self._limits[hardware, kind] = count
        self.has_advice = self._policy.learn_sharing

    def set_cpu_use(self, kind: str, share: float, busy_cores: float) -> None:
        """The most of a processor that one of a kind's host tasks has wanted, and how many they want together."""
        self._cpu_uses[kind] = (share, busy_cores)

    def set_slowdowns(self, hardware: Hardware, slowdowns: Mapping[tuple[str, str], float]) -> None:
        """By (kind, neighbour's kind): time together over time alone."""
        self._pairings[hardware] = Pairing(slowdowns)
        self.has_advice = self._policy.learn_sharing

    def forget_advice(self) -> None:
        self._limits, self._pairings, self.has_advice = {}, {}, False

    def begin_round(self, now_s: float) -> None:
        self._now_s = now_s
        self._companies.clear()

    def competes(self, task: Task, device: Device, *, uses_memory: bool) -> bool:
        """A host device is also its processors, which PyTorch or plain Python can keep busy without any array."""
        if uses_memory or device.backend != "host" or task.devices == 0:
            return uses_memory
        return task.kind in self._cpu_uses and self._cpu_uses[task.kind][0] >= _BUSY_SHARE

    def is_crowded(self, task: Task, device: Device) -> bool:
        """Whether the device already runs as many of the task's kind as pays."""
        limit = self._limits.get((device.hardware, task.kind))
        share, busy_cores = self._cpu_uses.get(task.kind, (0.0, 0.0))
        if limit and device.cores and busy_cores >= _SATURATED * device.cores:
            # Run times of mixed sizes are slow to show what the processors' time shows at once.
            limit = min(limit, max(device.cores, round(_OVERSUBSCRIPTION * device.cores / share)))
        if limit is None or limit > len(device.leases) or limit >= _threads(device):
            return False
        return self._company(device).kinds.count(task.kind) >= limit

    def clashes(self, task: Task, device: Device) -> bool:
        """Whether it would lower the throughput of a device's other kinds, none of which its user put after it."""
        if not (pairing := self._pairings.get(device.hardware)):
            return False
        company = self._company(device)
        return pairing.clashes(task.kind, company.kinds) and company.last_priority <= task.priority[:1]

    def fit(self, task: Task, device: Device) -> float | None:
        """How well the task would suit those on the device; None if there are none, or nothing is known."""
        pairing = self._pairings.get(device.hardware)
        return pairing.fit(task.kind, kinds) if pairing and (kinds := self._company(device).kinds) else None

    def friction(self, task: Task, device: Device) -> float:
        """How much worse than an empty device this one suits the task; 0 is no worse."""
        pairing = self._pairings.get(device.hardware)
        return pairing.friction(task.kind, self._company(device).kinds) if pairing else 0.0

    def is_last_place(self, device: Device) -> bool:
        """Whether starting one task would keep another out. Until then there is no choice to make."""
        return len(device.leases) + 1 >= _threads(device)

    def _company(self, device: Device) -> _Company:
        entry = self._companies.get(device)
        if entry is None or entry[0] != len(device.leases):
            entry = self._companies[device] = (len(device.leases), self._at_work(device))
        return entry[1]

    def _at_work(self, device: Device) -> _Company:
        """None count once it looks as if the device's tasks wait for more to start."""
        now_s, patience_s, tasks = self._now_s, self._policy.patience_s, []
        for lease in device.leases.values():
            if lease.seceded:
                continue
            if is_stuck(lease, now_s):
                return _Company()
            duration_s = lease.duration_s
            usual_s = _OVERDUE * (duration_s or 0.0)
            allowance_s = patience_s + min(usual_s * len(device.leases), usual_s + _CROWDED_PATIENCE * patience_s)
            if lease.work_s(now_s) > allowance_s:
                if now_s - device.finished_s > allowance_s:
                    return _Company()
            elif lease.activity is Activity.BUSY and lease.wanted_bytes is None and is_sizeable(duration_s):
                tasks += [lease.task] if self.competes(lease.task, device, uses_memory=lease.uses_device) else []
        kinds = tuple(sorted(task.kind for task in tasks))
        return _Company(kinds, max((task.priority[:1] for task in tasks), default=()))


def is_sizeable(duration_s: float | None) -> bool:
    return duration_s is not None and duration_s >= LEAST_DURATION_S


def _threads(device: Device) -> int:
    return sum(worker.threads for worker in device.workers)
