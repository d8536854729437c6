"""Hands equal chunks to unequal devices, one at a time each, learning their costs on the way (after Raca 2019).

Events go in and assignments come out. Time is an input, so the live cluster and the simulation drive the same code.
"""

import heapq
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuflow.errors import InputError
from gpuflow.planning.front import LEAST_TIME_WEIGHT, Plan, choose_plan, time_energy_front, time_weight
from gpuflow.units import format_seconds

#: Many chunks are planned in bundles, so that a plan takes milliseconds. The last ones are planned singly.
_BUNDLES, _BUNDLES_PER_DEVICE = 256, 16
#: A plan stands until this share of its chunks is left, or a device's speed is off by this factor.
_REPLAN_SHARE, _REPLAN_DRIFT = 0.95, 1.25
#: A first chunk also pays for imports and compilation, so a deadline is judged after the second.
_CHUNKS_TO_JUDGE = 2
#: Plans leave this share of the time to a deadline unused, against noise and faults.
_DEADLINE_MARGIN = 0.02
#: A few chunks give only a rough speed, so a deadline is given up early only if it is missed by more than this share.
_DEADLINE_TOLERANCE = 0.1
#: A device that the plan leaves out may have had a bad moment. Trying it again may take this share of the energy.
_TRIAL_BUDGET = 0.01
#: Its rest before a trial, in its own chunks. That doubles each time, so a hopeless device is soon left alone.
_CHUNKS_BETWEEN_TRIALS = 8
#: Enough chunks to average noise away, and few enough to follow a slow drift.
_REMEMBERED = 8
#: A chunk this many times slower or quicker than those before marks a change of speed, not noise.
_CHANGE = 2.0
#: An energy counter moves in steps, so its watts are believed once they cover this long, and forget over this long.
_LEAST_METERED_S = 0.3
_METERED_MEMORY_S = 5.0


@dataclass
class _ChunkCosts:
    """What one device's chunks cost, learned from the last few."""

    #: Stated by the user. An energy counter overrules it.
    stated_w: float | None = None
    idle_w: float = 0.0
    count: int = 0
    _recent_s: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _metered_s: float = 0.0
    _metered_j: float = 0.0

    def observe(self, seconds: float, watts: float | None = None) -> None:
        seconds = max(seconds, 1e-9)
        if (usual_s := self.chunk_s) is not None and not usual_s / _CHANGE < seconds < usual_s * _CHANGE:
            self._recent_s.clear()
        self._recent_s.append(seconds)
        self.count += 1
        if watts is not None:
            kept = _METERED_MEMORY_S / (_METERED_MEMORY_S + seconds)
            self._metered_s = kept * self._metered_s + seconds
            self._metered_j = kept * self._metered_j + seconds * watts

    @property
    def chunk_s(self) -> float | None:
        return statistics.fmean(self._recent_s) if self._recent_s else None

    @property
    def best_s(self) -> float | None:
        return min(self._recent_s, default=None)

    @property
    def spread_s(self) -> float:
        """How much longer than usual a chunk has been seen to take."""
        return max(self._recent_s) - statistics.fmean(self._recent_s) if self._recent_s else 0.0

    @property
    def busy_w(self) -> float | None:
        if self._metered_s >= _LEAST_METERED_S and self._metered_j > 0:
            return self._metered_j / self._metered_s
        return self.stated_w


@dataclass(eq=False)
class _DeviceState:
    costs: _ChunkCosts
    since_s: float
    chunk: int | None = None
    #: The chunks that the plan has yet to give it, and the speed that it assumed.
    quota: int = 0
    planned_chunk_s: float | None = None
    trials: int = 0
    is_paused: bool = False


class Supervisor:
    """Report events, then call `decide`. Call it now and then as well, as a chunk that is late is news too."""

    def __init__(self, chunks: int, objective: str | float, deadline_s: float | None = None) -> None:
        """Times count from 0, the start of the work."""
        self._weight, self._deadline_s, self._total = time_weight(objective), deadline_s, chunks
        self._waiting = list(range(chunks))
        self._devices: dict[str, _DeviceState] = {}
        self._spent_j = self._trials_j = 0.0
        self._plan: Plan | None = None
        self._planned_chunks = 0
        self._was_feasible = False
        self.finished_count = 0

    @property
    def is_done(self) -> bool:
        return self.finished_count == self._total

    @property
    def needs_watts(self) -> bool:
        return self._weight < 1

    def add_device(self, name: str, now_s: float, busy_w: float | None = None, idle_w: float = 0.0) -> None:
        self._devices[name] = _DeviceState(_ChunkCosts(busy_w, idle_w), now_s)
        self._plan = None

    def remove_device(self, name: str, now_s: float) -> None:
        """Its chunk goes to another device."""
        self.take_back(name, now_s)
        del self._devices[name]

    def take_back(self, name: str, now_s: float) -> None:
        """The device's chunk gave no result, and waits again."""
        device = self._devices[name]
        self._charge(device, now_s)
        if device.chunk is not None:
            heapq.heappush(self._waiting, device.chunk)
        device.chunk, self._plan = None, None

    def set_paused(self, name: str, is_paused: bool) -> None:
        self._devices[name].is_paused, self._plan = is_paused, None

    def finished(self, name: str, now_s: float, watts: float | None = None) -> None:
        """`watts` is the mean that the device's counter showed during the chunk."""
        device = self._devices[name]
        device.costs.observe(now_s - device.since_s, watts)
        self._charge(device, now_s)
        device.chunk = None
        self.finished_count += 1
        if device.costs.count <= _CHUNKS_TO_JUDGE:
            self._plan = None

    def decide(self, now_s: float) -> list[tuple[int, str]]:
        """The chunks to start now, each with its device. Raises `InputError` for a deadline that never could be met."""
        usable = {name: device for name, device in self._devices.items() if not device.is_paused}
        if self._deadline_s is not None and not self.is_done:
            self._judge_deadline(list(usable.values()), self._deadline_s, now_s)
        idle = {name: device for name, device in usable.items() if device.chunk is None}
        # Costs are learned by running, so a device of unknown cost always gets a chunk.
        assignments = [self._start(name, now_s) for name in idle if self._waiting and not self._is_known(idle[name])]
        idle = {name: device for name, device in idle.items() if device.chunk is None}
        if idle and self._waiting:
            if self._is_stale(list(usable.values()), now_s):
                self._replan(list(usable.values()), now_s)
            for name, device in sorted(idle.items(), key=lambda item: (not item[1].quota, item[1].costs.chunk_s)):
                if self._waiting and (device.quota or self._starts_trial(device, now_s)):
                    assignments.append(self._start(name, now_s))
        return assignments

    def _start(self, name: str, now_s: float) -> tuple[int, str]:
        device = self._devices[name]
        self._charge(device, now_s)
        chunk = device.chunk = heapq.heappop(self._waiting)
        device.quota = max(device.quota - 1, 0)
        return chunk, name

    def _charge(self, device: _DeviceState, now_s: float) -> None:
        self._spent_j += self._uncharged_j(device, now_s)
        device.since_s = now_s

    def _uncharged_j(self, device: _DeviceState, until_s: float) -> float:
        return (device.costs.idle_w if device.chunk is None else device.costs.busy_w or 0.0) * (
            until_s - device.since_s
        )

    def _is_known(self, device: _DeviceState) -> bool:
        return bool(device.costs.count) and (device.costs.busy_w is not None or not self.needs_watts)

    def _is_stale(self, devices: Sequence[_DeviceState], now_s: float) -> bool:
        if self._plan is None or len(self._waiting) <= _REPLAN_SHARE * self._planned_chunks:
            return True
        for device in filter(self._is_planned_for, devices):
            drift = _expected_s(device, now_s)[0] / (device.planned_chunk_s or math.inf)
            if not 1 / _REPLAN_DRIFT < drift < _REPLAN_DRIFT:
                return True
        return not any(device.quota for device in devices)

    def _is_planned_for(self, device: _DeviceState) -> bool:
        """With no deadline to lose, a device of unknown cost is waited for while it may yet prove the most frugal."""
        return self._is_known(device) or (not self._weight and self._deadline_s is None)

    def _replan(self, usable: Sequence[_DeviceState], now_s: float) -> None:
        devices = list(filter(self._is_planned_for, usable))
        expected = [_expected_s(device, now_s) for device in devices]
        bundle, front = self._front(devices, expected)
        # A trade-off is between the totals, of which a part is already spent or promised.
        spent_j = self._spent_j + sum(
            self._uncharged_j(device, now_s + busy_s) for device, (_, busy_s) in zip(devices, expected, strict=True)
        )
        totals = [Plan(plan.counts, now_s + plan.time_s, spent_j + plan.energy_j) for plan in front]
        if self._deadline_s is not None:
            margin_s = _DEADLINE_MARGIN * (self._deadline_s - now_s) + 2 * max(d.costs.spread_s for d in devices)
            totals = [plan for plan in totals if plan.time_s <= self._deadline_s - margin_s] or totals[:1]
        self._plan = choose_plan(totals, max(self._weight, LEAST_TIME_WEIGHT))
        self._planned_chunks = len(self._waiting)
        for device in usable:
            device.quota = 0
        for device, count, (chunk_s, _) in zip(devices, self._plan.counts, expected, strict=True):
            device.quota, device.planned_chunk_s = count * bundle, chunk_s

    def _front(
        self, devices: Sequence[_DeviceState], expected: Sequence[tuple[float, float]]
    ) -> tuple[int, list[Plan]]:
        """The chunks in a bundle, and the plans for the bundles that wait, from now."""
        bundle = max(1, len(self._waiting) // max(_BUNDLES, _BUNDLES_PER_DEVICE * len(devices)))
        costs = []
        for device, (chunk_s, _) in zip(devices, expected, strict=True):
            idle_w = device.costs.idle_w if self.needs_watts else 0.0
            busy_w = (device.costs.busy_w or idle_w) if self.needs_watts else 0.0
            costs.append((bundle * chunk_s, bundle * chunk_s * busy_w, min(idle_w, busy_w)))
        busy_s = [busy_s for _, busy_s in expected]
        return bundle, time_energy_front(math.ceil(len(self._waiting) / bundle), costs, busy_until_s=busy_s)

    def _starts_trial(self, device: _DeviceState, now_s: float) -> bool:
        chunk_s, plan = device.costs.chunk_s, self._plan
        assert chunk_s is not None and plan is not None
        chunk_j = chunk_s * (device.costs.busy_w or 0.0)
        rest_s = 0.0 if device.costs.count < _CHUNKS_TO_JUDGE else _CHUNKS_BETWEEN_TRIALS * chunk_s * 2**device.trials
        is_due = now_s - device.since_s >= rest_s and now_s + 2 * chunk_s < plan.time_s
        if not is_due or self._trials_j + chunk_j > _TRIAL_BUDGET * plan.energy_j:
            return False
        device.trials, self._trials_j = device.trials + 1, self._trials_j + chunk_j
        return True

    def _judge_deadline(self, devices: Sequence[_DeviceState], deadline_s: float, now_s: float) -> None:
        """Only a deadline that never looked possible is an error: later, results are worth more than the promise."""
        if self._was_feasible:
            return
        timed = [device for device in devices if device.costs.count]
        at_best = [(device.costs.best_s or 0.0, _expected_s(device, now_s)[1]) for device in timed]
        least_s = now_s + self._front(timed, at_best)[1][0].time_s if timed else math.inf
        self._was_feasible = least_s <= deadline_s
        # One that was left idle after its first chunk is too slow to matter.
        is_sure = bool(timed) and all(
            device.costs.count >= _CHUNKS_TO_JUDGE or (device.chunk is None and device.since_s < now_s)
            for device in devices
        )
        if now_s > deadline_s or (is_sure and least_s > (1 + _DEADLINE_TOLERANCE) * deadline_s):
            reason = f"they need about {format_seconds(least_s)}" if timed else "not one has ended in that time"
            raise InputError(
                f"a deadline of {format_seconds(deadline_s)} is impossible for {self._total:,} chunks: {reason}"
            )


def _expected_s(device: _DeviceState, now_s: float) -> tuple[float, float]:
    """The seconds for each further chunk, and until the present one ends. A late chunk is the device's new speed."""
    usual_s = device.costs.chunk_s or 1e-9
    if device.chunk is None:
        return usual_s, 0.0
    elapsed_s = now_s - device.since_s
    return max(usual_s, elapsed_s), min(abs(usual_s - elapsed_s), usual_s)
