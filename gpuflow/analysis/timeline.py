"""When a run's attempts ran, in forms that can be summed or drawn."""

import heapq

import numpy as np
from numpy.typing import NDArray

from gpuflow.analysis.columns import Floats


def lanes(starts_s: Floats, ends_s: Floats) -> NDArray[np.int64]:
    """For each span, the lowest lane that is free when it starts."""
    assigned = np.zeros(len(starts_s), dtype=np.int64)
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for index in np.argsort(starts_s, kind="stable").tolist():
        while busy and busy[0][0] <= starts_s[index]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        assigned[index] = lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (ends_s[index], lane))
    return assigned


def levels(starts_s: Floats, ends_s: Floats, amounts: Floats) -> tuple[Floats, Floats]:
    """The times at which the sum of the running amounts changes, and the sum from each. An end precedes a start."""
    times_s, changes = np.concatenate([ends_s, starts_s]), np.concatenate([-amounts, amounts])
    order = np.argsort(times_s, kind="stable")
    return times_s[order], np.cumsum(changes[order])


def mean_running(starts_s: Floats, ends_s: Floats, edges_s: Floats) -> Floats:
    """The mean number of spans that ran between each edge and the next."""

    def time_since(moments_s: Floats) -> Floats:
        moments_s = np.sort(moments_s)
        passed = np.searchsorted(moments_s, edges_s)
        return np.asarray(passed * edges_s - np.append(0, np.cumsum(moments_s))[passed])

    return np.maximum(np.diff(time_since(starts_s) - time_since(ends_s)) / np.diff(edges_s), 0)
