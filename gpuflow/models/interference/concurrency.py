"""How many tasks of one kind it pays to run on a device, from attempts that ran at different levels of concurrency.

Pairs cannot say this: two cores run two tasks at full speed, and a third gains nothing. The answer is also the next
experiment. Uncertainty favours the higher level, which is then measured, so noise costs little sharing.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuflow.models.arrays import Floats
from gpuflow.models.features import standardised
from gpuflow.models.interference.slowdowns import robust_fit
from gpuflow.records import Row

#: The levels of concurrency that are tried. The last stands for any number.
LEVELS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 4096)
_BOUNDARIES = [math.sqrt(lower * upper) for lower, upper in pairwise(LEVELS)]

#: While tasks are held back, each end leaves a place empty for a trip to the scheduler.
_TRIP_S = 0.005
#: In log throughput: what counts as a rise, and what an untried lower level must be able to gain.
_RISE = 0.05
_WORTH_TRYING = 0.1
#: A level that was last measured this many attempts ago may be better by a factor of e, so in the end it is retried.
_STALE_ATTEMPTS = 1500
#: Past this standard error, nothing is concluded from the lower level's figure either.
_VAGUE = 0.2
#: The spread of log run times until the attempts show their own, and how many attempts that guess is worth.
_FIRST_NOISE, _FIRST_NOISE_COUNT = 0.15, 2
#: A task that uses less of a processor than this mostly waits.
_WAITING_CPU_SHARE = 0.15


class _Throughput(NamedTuple):
    size: int
    attempts: int
    log_throughput: float
    #: How much better than measured it may be, by its own attempts' noise and age.
    uncertainty: float
    column: int


def own_concurrency(row: Row) -> float:
    """The mean number of tasks of the attempt's kind on its device while it ran, itself included."""
    overlap_s = (row.get("extra") or {}).get("overlap_s") or {}
    total_s = sum(overlap_s.values())
    return float(1 + (row["concurrency"] - 1) * overlap_s.get(row["kind"], 0.0) / total_s) if total_s else 1.0


def level_of(concurrency: float) -> int:
    return LEVELS[bisect_left(_BOUNDARIES, concurrency)]


def first_limit(row: Row) -> int:
    """What to try after a kind's first attempt."""
    cpu_s = (row.get("extra") or {}).get("cpu_s")
    mostly_waits = cpu_s is not None and cpu_s < _WAITING_CPU_SHARE * row["duration_s"]
    return LEVELS[-1] if mostly_waits else level_of(4 * own_concurrency(row))


def best_limit(rows: Sequence[Row], ages: Sequence[int]) -> int:
    """The most tasks of the rows' kind to run at once. An age counts the kind's attempts since that one."""
    levels, covariance = _measure(rows, np.array(ages, dtype=float))
    if len(levels) == 1 and levels[0].size == 1:
        return first_limit(rows[int(np.argmin(ages))])
    rising = _rising(levels, covariance)
    best, is_top = rising[-1], rising[-1] is levels[-1]
    below = next((level for level in reversed(levels) if level.size < best.size), None)
    place = LEVELS.index(best.size)
    if not is_top and all(level.size != LEVELS[place + 1] for level in levels):
        return LEVELS[place + 1]
    # A top that has been measured this often is not rising for want of threads, memory or tasks.
    is_settled = not is_top or best.attempts >= min(3 * best.size + 8, 24)
    if is_settled and place and _is_worth_trying(LEVELS[place - 1], best, below, levels):
        return LEVELS[place - 1]
    if not is_top:
        return best.size
    if below is None:
        return level_of(2 * best.size)
    leader = max(levels[:-1], key=lambda level: level.log_throughput)
    if best.log_throughput < leader.log_throughput + _RISE:
        cannot_tell = best.attempts >= 2 * best.size and _error(best, leader, covariance) > _VAGUE
        return level_of(2 * best.size) if cannot_tell else best.size
    scales_well = best.log_throughput - levels[0].log_throughput > 0.75 * math.log(best.size / levels[0].size)
    return level_of((4 if scales_well else 2) * best.size)


def concurrency_exponent(rows: Sequence[Row]) -> tuple[float, float]:
    """The `a` for which run time grows as concurrency to the power `a`, and its standard error."""
    log_concurrency = np.log([max(row["concurrency"], 1.0) for row in rows])
    logs = np.log([row["duration_s"] for row in rows])
    slopes, covariance, _ = _regress(
        logs, np.column_stack([log_concurrency, np.ones(len(rows))]), rows, np.ones(len(rows))
    )
    return float(slopes[0]), math.sqrt(covariance[0, 0])


def _rising(levels: list[_Throughput], covariance: Floats) -> list[_Throughput]:
    """The levels that beat all smaller ones, or may. Past a fall, a level no longer counts on its uncertainty."""
    rising, is_hopeful = [levels[0]], True
    for level in levels[1:]:
        leader = max(rising, key=lambda each: each.log_throughput)
        rise, error = level.log_throughput - leader.log_throughput, _error(level, leader, covariance)
        uncertainty = max(level.uncertainty, error if error > _VAGUE else 0.0) if is_hopeful else 0.0
        if rise + uncertainty >= _RISE:
            rising.append(level)
        is_hopeful = rise >= _RISE or (rising[-1] is level and rise > -_RISE)
    return rising


def _error(one: _Throughput, other: _Throughput, covariance: Floats) -> float:
    """Of the difference between their log throughputs."""
    block = covariance[np.ix_([one.column, other.column], [one.column, other.column])]
    return math.sqrt(max(0.0, block[0, 0] + block[1, 1] - 2 * block[0, 1]))


def _is_worth_trying(size: int, best: _Throughput, below: _Throughput | None, levels: list[_Throughput]) -> bool:
    """Whether a lower level could beat the best, if it were no slower than the next smaller one that was measured."""
    if below is None:
        return True
    # Trips to the scheduler leave a kind short of its limit, so its attempts may have counted for smaller ones.
    nearby_attempts = sum(level.attempts for level in levels if best.size / 2.1 < level.size < best.size)
    if below.size == size or nearby_attempts >= min(8 + 2 * size, 24):
        return False
    return below.log_throughput + math.log(size / below.size) > best.log_throughput + _WORTH_TRYING


def _measure(rows: Sequence[Row], ages: Floats) -> tuple[list[_Throughput], Floats]:
    """The throughput of each level for tasks of equal features, smallest first, and their covariance."""
    concurrencies = np.array([own_concurrency(row) for row in rows])
    sizes, columns = np.unique([level_of(concurrency) for concurrency in concurrencies], return_inverse=True)
    members = np.eye(len(sizes))[columns]
    newest = np.array([ages[columns == column].min() for column in range(len(sizes))])
    weights = 0.5 ** ((ages - newest[columns]) / (32 + 4 * sizes[columns]))
    logs = np.log(concurrencies / (np.array([row["duration_s"] for row in rows]) + _TRIP_S))
    slopes, covariance, noise = _regress(logs, members, rows, weights, other_kinds=True)
    uncertainties = noise / np.sqrt(weights @ members) + newest / _STALE_ATTEMPTS
    return [
        _Throughput(
            int(size), int(members[:, column].sum()), float(slopes[column]), float(uncertainties[column]), column
        )
        for column, size in enumerate(sizes)
    ], covariance


def _regress(
    logs: Floats, effects: Floats, rows: Sequence[Row], weights: Floats, *, other_kinds: bool = False
) -> tuple[Floats, Floats, float]:
    """Slopes for the effects, allowing for the tasks' features and, if asked, for neighbours of other kinds.

    Also their covariance, which is large where size cannot be told from concurrency, and the noise of one attempt.
    """
    others = [standardised([{**(row.get("features") or {}), "_code": str(row.get("kind_version"))} for row in rows])]
    if other_kinds:
        others.append(np.log1p([[max(0.0, row["concurrency"] - own_concurrency(row))] for row in rows]))
    design = np.hstack([effects, *others])
    ridge = np.where(np.arange(design.shape[1]) < effects.shape[1], 1e-6, 0.02)
    slopes, _, trust = robust_fit(design, logs, weights, ridge)
    residuals = logs - design @ slopes
    freedom = max(0.0, weights.sum() - design.shape[1]) + _FIRST_NOISE_COUNT
    variance = (trust @ residuals**2 + _FIRST_NOISE_COUNT * _FIRST_NOISE**2) / freedom
    return slopes, variance * np.linalg.inv((design.T * weights) @ design + np.diag(ridge)), math.sqrt(variance)
