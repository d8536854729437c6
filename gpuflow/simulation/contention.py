"""How a run's tasks slow each other down, and so how long each would have taken alone.

Two things are told apart. A lack of cores is measured, since the kernel counts each thread's wait for one. All else
(the GIL, memory bandwidth, a GPU's own cores) is a power of the concurrency, fitted to the kind's recent attempts.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gpuflow.analysis.columns import Floats, mean, total
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.timeline import Timeline
from gpuflow.models.interference import concurrency_exponent, is_measurable
from gpuflow.records import Row, json_object
from gpuflow.store import recent_attempts

#: The kinds with the most task time are fitted, each to its latest attempts. That bounds the cost.
_MOST_KINDS, _ROWS_PER_KIND = 24, 300
#: How far an exponent is thought to lie from its first guess. A fit with a larger error has settled nothing.
_SPREAD = 0.4
#: Shorter tasks are mostly Python, which holds the GIL.
_BRIEF_S = 0.005
#: Where threads wait this share of the time that they compute, the cores that they got are all that there were.
_CROWDED_SHARE = 0.25
_BISECTIONS = 12
#: A run of many kinds has about as many mixes of them as it has attempts.
_MIXES_KEPT = 4096
_ROUGH = "The records do not show how these tasks slow each other down, so the estimate is rough."


class _Kind(NamedTuple):
    exponent: float
    #: Its measured processor time over its time alone. Above 1 if sharing adds to it, and zero if unmeasured.
    cpu_share: float


class Contention:
    def __init__(self, run: RecordedRun) -> None:
        attempts = run.attempts
        durations_s = np.nan_to_num(attempts.duration_s, posinf=0.0).clip(0)
        unqueued_s = durations_s - np.clip(np.nan_to_num(attempts.cpu_wait_s), 0, durations_s)
        concurrency = np.fmax(attempts.concurrency, 1.0)
        if total(attempts.stalled_s):  # a co-tenant that waits for memory slows nobody
            concurrency = 1 + (concurrency - 1) * (1 - Timeline(run).stalled_share_of_others(attempts.stalled_s))
        groups = sorted(attempts.kind.groups(), key=lambda group: -durations_s[group[1]].sum())
        history = recent_attempts(run.store, per_kind=_ROWS_PER_KIND, ignore_runs=_ignored(run))
        self._kinds: dict[str, _Kind] = {}
        self._cores = _cores_per_device(run, concurrency)
        self._stretch_of = functools.lru_cache(_MIXES_KEPT)(self._stretch)
        #: By attempt, its run time with the device to itself.
        self.alone_s: Floats = np.zeros(len(attempts))
        unsettled_s = 0.0
        for rank, (kind, rows) in enumerate(groups):
            backend, is_timed = attempts.backend.at(rows[0]) or "", attempts.cpu_s[rows] > 0
            guess = _first_guess(backend, float(durations_s[rows].mean()), has_cpu_time=bool(is_timed.any()))
            if np.isnan(attempts.concurrency[rows]).all():  # as in a trace, whose times include any slowing already
                guess = 0.0
            past = history.rows(backend, kind or "") if rank < _MOST_KINDS else []
            exponent, error = _fit(past, _unqueued_s, guess)
            if len(timed := rows[is_timed]) and (typical := concurrency[timed].mean()) > 1:
                # Alone, a task still takes the processor time that it would use alone.
                slack = max(unqueued_s[timed].sum() / attempts.cpu_s[timed].sum(), 1.0)
                exponent = min(exponent, _fit(past, _cpu_s, guess)[0] + math.log(slack, typical))
            self.alone_s[rows] = alone_s = unqueued_s[rows] / concurrency[rows] ** exponent
            cpu_share = (total(attempts.cpu_s[rows]) or 0.0) / (alone_s[is_timed].sum() or 1.0)
            self._kinds[kind or ""] = _Kind(exponent, float(cpu_share))
            if error > _SPREAD and len(rows) > 1:
                unsettled_s += durations_s[rows].sum()
        is_rough = unsettled_s > durations_s.sum() / 2
        self.caveats = [_ROUGH] if is_rough else []

    def slowdown(self, kind: str, running: Mapping[str, int]) -> float:
        """A workload's `Slowdown`."""
        return self._slowdown(kind, sum(running.values()), self._stretch_of(frozenset(running.items())))

    def _slowdown(self, kind: str, count: int, stretch: float) -> float:
        return float(count ** self._kinds[kind].exponent + self._on_core(kind, count) * (stretch - 1))

    def _on_core(self, kind: str, count: int) -> float:
        """A task's processor time among so many, over its time alone. It cannot exceed its run time."""
        exponent, cpu_share = self._kinds[kind]
        return float(min(cpu_share, count**exponent))

    def _stretch(self, mix: frozenset[tuple[str, int]]) -> float:
        """How much longer processor time takes, so that these tasks together use no more cores than there are."""
        count = sum(n for _, n in mix)

        def cores_used(stretch: float) -> float:
            return sum(n * self._on_core(k, count) / self._slowdown(k, count, stretch) for k, n in mix)

        if cores_used(1.0) <= self._cores:
            return 1.0
        low, high = 1.0, count / self._cores
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if cores_used(middle) > self._cores else (low, middle)
        return high


def _ignored(run: RecordedRun) -> list[str]:
    """With the later runs, so that a run's verdict stays what it was at its end."""
    named = run.info.settings.get("ignore_runs") or ()
    return [*run.later_runs, *(name for name in named if not run.run_id.startswith(name))]


def _first_guess(backend: str, duration_s: float, *, has_cpu_time: bool) -> float:
    if duration_s < _BRIEF_S:
        return 1.0
    return 0.0 if backend == "host" and has_cpu_time else 0.5


def _unqueued_s(row: Row) -> float:
    return _number(row["duration_s"]) - _number(row["extra"].get("cpu_wait_s"))


def _cpu_s(row: Row) -> float:
    return _number(row["extra"].get("cpu_s"))


def _number(value: object) -> float:
    return value if isinstance(value, int | float) and math.isfinite(value) else 0.0


def _fit(past: list[Row], time_of: Callable[[Row], float], guess: float) -> tuple[float, float]:
    """The power of the concurrency by which a time grows, drawn towards the guess, and the fit's standard error."""
    rows = [row | {"duration_s": time_of(row), "concurrency": _number(row["concurrency"])} for row in past]
    if len(rows := list(filter(is_measurable, rows))) < 2:
        return guess, math.inf
    fitted, error = concurrency_exponent(rows)
    return min(max(guess + (fitted - guess) * _SPREAD**2 / (_SPREAD**2 + error**2), 0.0), 2.0), error


def _cores_per_device(run: RecordedRun, concurrency: Floats) -> float:
    """Its share of its node's, or what its tasks got while they waited for more, as beside other programs."""
    devices, attempts = run.devices.values(), run.attempts
    on_host = Counter(device["host"] for device in devices)
    shares = [
        cores / on_host[device["host"]]
        for device in devices
        if isinstance(cores := json_object(device["extra"]).get("node_cores"), int) and cores > 0
    ]
    cores = mean(np.array(shares, dtype=float)) or np.inf
    crowded = attempts[
        is_crowded := (attempts.cpu_wait_s > _CROWDED_SHARE * attempts.cpu_s) & (attempts.duration_s > 0)
    ]
    if (total(crowded.duration_s) or 0) > (total(attempts.duration_s) or 0) / 2:
        wanted_s = crowded.cpu_s + crowded.cpu_wait_s
        # Its co-tenants are taken to want a core for the same share of their time.
        rivals = (concurrency[is_crowded] - 1) * np.minimum(wanted_s / crowded.duration_s, 1)
        got = crowded.cpu_s.sum() / (wanted_s / (1 + rivals)).sum()
        cores = min(cores, float(got) or np.inf)
    return cores
