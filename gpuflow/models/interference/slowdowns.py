"""Slowdowns of pairs, from attempts that overlapped in part, with several neighbours, and differed in size."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuflow.models.arrays import Floats
from gpuflow.models.features import standardised
from gpuflow.records import Row

#: Mean numbers of neighbours: up to the first an attempt ran alone, and from the second it shows a slowdown.
_ALONE = 0.05
_SHARED = 0.25
#: A neighbour's least share of an attempt's overlap for the attempt to count towards that pair.
_LEAST_SHARE = 0.1
#: The variance of a size correction, in units of one measurement's, past which size cannot be told from sharing.
_CONFOUNDED = 10.0
#: Outside this, a slowdown is a fault of the timing.
_SLOWDOWN_RANGE = (0.5, 50.0)
#: Where no attempt ran alone: how many it takes for the quickest share of them to stand in.
_LEAST_WITHOUT_ALONE, _QUICKEST_SHARE = 4, 0.05
#: Rounds of reweighting, after which an outlier's weight has settled.
_ROBUST_ROUNDS = 4


class Slowdowns(NamedTuple):
    pairs: list[tuple[str, str]]
    slowdowns: list[float]
    weights: list[float]


def observed_slowdowns(attempts: Iterable[Row], *, lower_bounds: bool = False) -> Slowdowns:
    """What `InterferenceModel.fit` takes, from attempts on devices of one model.

    Each has `kind`, `duration_s`, `concurrency`, and the dicts `features` and `extra`. `extra["overlap_s"]` holds the
    seconds overlapped, summed over the neighbours of each kind. A kind that never ran alone gives nothing, or with
    `lower_bounds` is measured against its quickest attempts, which still shows which neighbours suit it.
    """
    by_kind = defaultdict(list)
    for attempt in attempts:
        is_measured = (attempt.get("duration_s") or 0) > 0 and attempt.get("concurrency") is not None
        if is_measured and attempt.get("kind") and attempt.get("status", "ok") == "ok":
            by_kind[attempt["kind"]].append(attempt)
    observed = Slowdowns([], [], [])
    for kind, rows in by_kind.items():
        for neighbour, slowdown, weight in _slowdowns_of_kind(rows, lower_bounds):
            observed.pairs.append((kind, neighbour))
            observed.slowdowns.append(slowdown)
            observed.weights.append(weight)
    return observed


def _slowdowns_of_kind(rows: list[Row], lower_bounds: bool) -> list[tuple[str, float, float]]:
    co_tenants = np.array([max(row["concurrency"] - 1, 0) for row in rows], dtype=float)
    overlaps = [(row.get("extra") or {}).get("overlap_s") or {} for row in rows]
    neighbours = sorted({kind for overlap in overlaps for kind in overlap})
    if not neighbours or (co_tenants.min() > _ALONE and not (lower_bounds and len(rows) >= _LEAST_WITHOUT_ALONE)):
        return []
    shares = np.array([[overlap.get(kind, 0) for kind in neighbours] for overlap in overlaps], dtype=float)
    shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-12)
    durations_s = np.array([row["duration_s"] for row in rows], dtype=float)
    alone_s, variance = _time_alone(rows, durations_s, co_tenants, shares)

    usable = (co_tenants >= _SHARED) & (variance < _CONFOUNDED) & shares.any(axis=1)
    if not usable.any():
        return []
    co_tenants, shares = co_tenants[usable], shares[usable]
    # An attempt with 0.4 neighbours on average had one for 40% of its time; one with 3 had three throughout.
    shared_part, at_once = np.minimum(co_tenants, 1), np.maximum(co_tenants, 1)
    progress = (alone_s[usable] / durations_s[usable] - (1 - shared_part)) / shared_part
    beside_all = 1 / np.maximum(progress, 1 / (_SLOWDOWN_RANGE[1] * at_once))
    # Each neighbour adds its own delay.
    mixed = 1 + (beside_all - 1) / at_once
    weights = shared_part**2 / (1 + variance[usable])
    each = _unmix(mixed.clip(*_SLOWDOWN_RANGE), shares, weights, in_turn=bool(np.median(at_once) < 1.5))
    return [
        (neighbours[column], float(each[row, column]), float(weights[row] * shares[row, column] ** 2))
        for row, column in np.argwhere(shares >= min(_LEAST_SHARE, shares.max()))
    ]


def _time_alone(rows: list[Row], durations_s: Floats, co_tenants: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """How long each attempt would have taken alone, and that estimate's variance in units of one measurement's.

    Few attempts run alone, so all of them teach how time grows with the features, with terms for their co-tenants.
    """
    sizes = standardised(
        [
            {**(row.get("features") or {}), "_device": str(row.get("device_id")), "_code": str(row.get("kind_version"))}
            for row in rows
        ]
    )
    is_alone = co_tenants <= _ALONE
    sharing = np.column_stack(
        [np.ones(len(rows)), ~is_alone, np.log1p(co_tenants), np.log1p(shares * co_tenants[:, None])]
    )
    design = np.hstack([sizes, sharing])
    logs, count = np.log(durations_s), sizes.shape[1]
    # A first attempt that compiled its kernels must not bend the line.
    slopes, covariance, _ = robust_fit(design, logs - logs.mean(), np.ones(len(rows)), 1e-4)
    growth = sizes @ slopes[:count]
    if not is_alone.any():
        offsets = sizes - sizes.mean(axis=0)
        variance = ((offsets @ covariance[:count, :count]) * offsets).sum(axis=1)
        return np.exp(growth + np.quantile(logs - growth, _QUICKEST_SHARE)), variance
    alone_logs = growth + np.median((logs - growth)[is_alone])
    offsets = sizes - sizes[is_alone].mean(axis=0)
    variance = ((offsets @ covariance[:count, :count]) * offsets).sum(axis=1) + 1 / is_alone.sum()

    # Attempts alone with the very same features need no assumption about how time grows.
    twins = defaultdict(list)
    for row in np.flatnonzero(is_alone).tolist():
        twins[sizes[row].tobytes()].append(logs[row])
    typical = {size: (np.median(alike), 1 / len(alike)) for size, alike in twins.items()}
    for row, size in enumerate(sizes):
        alone_logs[row], variance[row] = typical.get(size.tobytes(), (alone_logs[row], variance[row]))
    return np.exp(alone_logs), variance


def _unmix(mixed: Floats, shares: Floats, weights: Floats, *, in_turn: bool) -> Floats:
    """Split each attempt's slowdown among its neighbours' kinds, by how attempts with other mixtures fared.

    Neighbours that come in turn average an attempt's speed. Those that come together average its slowdown.
    """
    power = -1.0 if in_turn else 1.0
    values, (least, most) = mixed**power, sorted(bound**power for bound in _SLOWDOWN_RANGE)
    typical = np.median(values)
    trust = weights
    for _ in range(_ROBUST_ROUNDS):
        gram = (shares.T * trust) @ shares + 0.01 * np.eye(shares.shape[1])
        of_kind = (typical + np.linalg.solve(gram, (shares.T * trust) @ (values - typical))).clip(least, most)
        surprise = values / (shares @ of_kind)
        trust = weights * _outlier_weights(np.log(surprise))
    return np.asarray(np.outer(surprise, of_kind).clip(least, most) ** power)


def robust_fit(design: Floats, logs: Floats, weights: Floats, ridge: Floats | float) -> tuple[Floats, Floats, Floats]:
    """Ridge regression that plays down outliers: the slopes, their covariance for noise of 1, and each row's weight."""
    trust = weights
    for _ in range(_ROBUST_ROUNDS):
        covariance = np.asarray(np.linalg.inv((design.T * trust) @ design + ridge * np.eye(design.shape[1])), float)
        slopes = covariance @ (design.T * trust) @ logs
        trust = weights * _outlier_weights(logs - design @ slopes)
    return slopes, covariance, trust


def _outlier_weights(residuals: Floats) -> Floats:
    """Huber's weights, for residuals of logarithms."""
    reach = max(2 * float(np.median(np.abs(residuals))), 0.02)
    return np.asarray(reach / np.maximum(np.abs(residuals), reach))
