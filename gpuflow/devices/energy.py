"""Apportioning a device's energy counter among the attempts that ran on it. Pure: time is an input."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

#: NVML's counter moves about this often, so a shorter attempt cannot be told from its surroundings.
MIN_MEASURABLE_S = 0.1
#: Over a longer silence the counter says too little about when the energy was drawn.
MAX_GAP_S = 30.0


@dataclass(slots=True)
class _Attempt:
    started_s: float
    ended_s: float = math.inf
    energy_j: float = 0.0
    #: Whether any of its time fell where the counter was unknown.
    has_gap: bool = False
    has_shared: bool = False

    @property
    def is_too_short(self) -> bool:
        return self.ended_s - self.started_s < MIN_MEASURABLE_S


class EnergyAccount:
    """One device's energy. The attempts' shares and the idle energy add up to the counter's rise.

    Time in which nothing ran is charged at the idle power last seen. The rest goes to the moments in which something
    ran, equally among the attempts of each moment. The part of an attempt that is too short to measure counts as idle.
    If that shows only after the attempt was given a share, the share moves to the idle energy of a later interval.
    """

    def __init__(self) -> None:
        self._attempts: dict[str, _Attempt] = {}
        self._settled: list[tuple[str, float | None, str | None]] = []
        self._sampled_at_s = -math.inf
        self._counter_j: float | None = None
        self._idle_w: float | None = None
        #: Given to attempts that then had no figure, and not yet reported as idle.
        self._returned_j = 0.0

    def started(self, attempt_id: str, at_s: float) -> None:
        self._attempts[attempt_id] = _Attempt(at_s)

    def ended(self, attempt_id: str, at_s: float) -> None:
        if attempt := self._attempts.get(attempt_id):
            attempt.ended_s = max(at_s, attempt.started_s)
        else:
            self._settled.append((attempt_id, None, None))

    def sample(self, at_s: float, counter_j: float | None) -> tuple[float, float] | None:
        """The energy since the last sample and the idle part of it, or None where that is unknown."""
        if at_s <= self._sampled_at_s:
            return None
        since_s, previous_j = self._sampled_at_s, self._counter_j
        self._sampled_at_s, self._counter_j = at_s, counter_j
        running = [attempt for attempt in self._attempts.values() if attempt.started_s < at_s]
        if counter_j is None or previous_j is None or not counter_j >= previous_j or at_s - since_s > MAX_GAP_S:
            for attempt in running:
                attempt.has_gap = True
            self._settle(until_s=at_s)
            return None
        energy_j = counter_j - previous_j
        idle_j = max(energy_j - self._share_out(energy_j, since_s, at_s, running), 0.0)
        self._settle(until_s=at_s)
        returned_j, self._returned_j = self._returned_j, 0.0
        return energy_j, idle_j + returned_j

    def settled(self) -> list[tuple[str, float | None, str | None]]:
        """(attempt id, joules, method) for each attempt that has been settled since the last call."""
        settled, self._settled = self._settled, []
        return settled

    def close(self) -> None:
        """Settle the attempts that no sample will cover."""
        for attempt in self._attempts.values():
            attempt.has_gap = True
        self._settle(until_s=math.inf)

    def _share_out(self, energy_j: float, since_s: float, until_s: float, running: list[_Attempt]) -> float:
        spans = [(max(a.started_s, since_s), min(a.ended_s, until_s), a) for a in running if a.ended_s > since_s]
        changes: Counter[float] = Counter()
        for start_s, end_s, _ in spans:
            changes[start_s] += 1
            changes[end_s] -= 1
        # Up to each moment: the seconds that an attempt running throughout would be charged, and those that it shared.
        moments = sorted(changes)
        charged_s, shared_s = dict.fromkeys(moments[:1], 0.0), dict.fromkeys(moments[:1], 0.0)
        count, busy_s = 0, 0.0
        for start_s, end_s in pairwise(moments):
            count += changes[start_s]
            length_s = end_s - start_s if count else 0.0
            busy_s += length_s
            charged_s[end_s] = charged_s[start_s] + length_s / max(count, 1)
            shared_s[end_s] = shared_s[start_s] + (length_s if count > 1 else 0.0)

        mean_w = energy_j / (until_s - since_s)
        if not busy_s:
            self._idle_w = mean_w or self._idle_w
            return 0.0
        busy_j = energy_j - min(self._idle_w or mean_w, mean_w) * (until_s - since_s - busy_s)
        given_j = 0.0
        for start_s, end_s, attempt in spans:
            attempt.has_shared |= shared_s[end_s] > shared_s[start_s]
            if attempt.has_gap or attempt.is_too_short:
                continue
            share_j = max(busy_j, 0.0) * (charged_s[end_s] - charged_s[start_s]) / busy_s
            attempt.energy_j += share_j
            given_j += share_j
        return given_j

    def _settle(self, until_s: float) -> None:
        for attempt_id in [key for key, attempt in self._attempts.items() if attempt.ended_s <= until_s]:
            attempt = self._attempts.pop(attempt_id)
            method = "nvml_apportioned" if attempt.has_shared else "nvml_counter"
            if attempt.is_too_short or attempt.has_gap or not attempt.energy_j:
                self._returned_j += attempt.energy_j
                self._settled.append((attempt_id, None, "too_short" if attempt.is_too_short else None))
            else:
                self._settled.append((attempt_id, attempt.energy_j, method))
