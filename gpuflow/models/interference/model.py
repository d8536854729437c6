"""The slowdown of a kind beside another. docs/accuracy.md has its accuracy.

A pair that was seen gets its pooled measurements, with outliers pulled in. An unseen pair gets a Bayesian factorisation
of the log slowdowns; with profiles and 100 pairs or more, extra trees share that vote. An unseen kind borrows from
kinds with similar profiles, or else is taken to be typical.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuflow.errors import InputError
from gpuflow.models.arrays import Floats, Indices
from gpuflow.models.features import NUMBER_TYPES, standardised
from gpuflow.models.interference.completion import Factors, Forests, fit_factors
from gpuflow.records import Features, Row

#: Two tasks that take turns each take twice as long: sharing neither gains nor loses.
TAKING_TURNS = 2.0

#: With fewer distinct pairs, trees do no better than the factors, and are not worth importing scikit-learn for.
_PAIRS_FOR_TREES = 100
#: In log slowdown: how far one measurement is from the truth until repeats show otherwise, and how far a pair is from
#: what the other pairs suggest.
_MEASUREMENT_NOISE = 0.02
_PAIR_SURPRISE = 0.2
#: The mean squared difference of standardised profiles over which likeness falls by a factor of e, and the likeness
#: with which the typical kind joins an unseen kind's likes.
_LIKENESS_SCALE = 0.25
_TYPICAL_LIKENESS = 0.05
#: Counters that do not grow with a kernel's size.
_INTENSIVE = ("_utilisation", "_rate", "_occupancy", "_efficiency", "_activity", "ipc")


@dataclass(frozen=True)
class _PairFit:
    #: One past the last index stands for every kind that is not here.
    index_of: dict[str, int]
    factors: Factors
    #: For pairs of which each kind was seen or has a profile.
    completion: Factors | Forests
    #: Each pair's log slowdown as measured, and the share of the prediction that this gets.
    measured: dict[tuple[int, int], tuple[float, float]]
    bounds: tuple[float, float]


class InterferenceModel:
    """Predicts a slowdown: a task's time while another shares its device, divided by its time alone.

    >>> model = InterferenceModel().fit([("fft", "fft"), ("fft", "copy")], [2.0, 1.1])
    >>> model.predict([("fft", "copy")]).round(1)
    array([1.1])
    """

    def __init__(self) -> None:
        self._is_fitted = False
        self._fit: _PairFit | None = None

    def fit(
        self,
        pairs: Iterable[Sequence[str]],
        slowdowns: ArrayLike,
        profiles: Mapping[str, Features] | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> Self:
        """Learn from `slowdowns[i]`, that of kind `pairs[i][0]` beside kind `pairs[i][1]`.

        A pair may come many times. A weight of 1 is one full measurement. `profiles` describe kinds when alone, and
        may include kinds that are in no pair.
        """
        named = _checked_pairs(pairs)
        values = _checked_numbers("slowdowns", slowdowns, len(named))
        trust = np.ones(len(named)) if weights is None else _checked_numbers("weights", weights, len(named))
        if not values.all():
            raise InputError("a slowdown is time together over time alone, so it cannot be 0")
        _check_profiles(profiles)
        repeats = defaultdict(list)
        for position, pair in enumerate(named):
            if trust[position]:
                repeats[pair].append(position)
        self._fit = _learn(repeats, np.log(values), trust, profiles or {}) if repeats else None
        self._is_fitted = True
        return self

    def predict(self, pairs: Iterable[Sequence[str]]) -> Floats:
        """The slowdown of each pair's first kind. Having seen no pair at all, it answers 2, as for taking turns."""
        if not self._is_fitted:
            raise InputError("call fit before predict")
        named, fit = _checked_pairs(pairs), self._fit
        if fit is None or not named:
            return np.full(len(named), TAKING_TURNS)
        stranger = len(fit.index_of)
        indices = [(fit.index_of.get(kind, stranger), fit.index_of.get(other, stranger)) for kind, other in named]
        victims, neighbours = np.array(indices, dtype=np.intp).T
        logs = fit.factors.predict(victims, neighbours)
        known = np.maximum(victims, neighbours) < stranger
        logs[known] = fit.completion.predict(victims[known], neighbours[known])
        measured, share = np.array([fit.measured.get(pair, (0.0, 0.0)) for pair in indices]).T
        return np.asarray(np.exp(share * measured + (1 - share) * logs.clip(*fit.bounds)))


def kind_profile(kernels: Iterable[Row]) -> Features:
    """The profile of the kind that launched these rows of `kernels`: means, each kernel weighted by its time."""
    rows = list(kernels)
    is_timed = any(row.get("duration_s") for row in rows)
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for row in rows:
        duration_s, launches = row.get("duration_s"), row.get("launches")
        weight = (duration_s or 0.0) if is_timed else 1.0
        values = {
            "launch_s": duration_s / launches if duration_s and launches else None,
            "blocks": math.prod(row["grid"]) if row.get("grid") else None,
            "threads_per_block": math.prod(row["block"]) if row.get("block") else None,
            **{name: row.get(name) for name in ("registers", "shared_memory_bytes", "theoretical_occupancy")},
            **{name: value for name, value in (row.get("counters") or {}).items() if name.endswith(_INTENSIVE)},
        }
        for name, value in values.items():
            if weight and value is not None:
                sums[name] += weight * value
                weights[name] += weight
    return {name: total / weights[name] for name, total in sums.items()}


def _learn(
    repeats: Mapping[tuple[str, str], list[int]], logs: Floats, weights: Floats, profiles: Mapping[str, Features]
) -> _PairFit:
    seen = {kind for pair in repeats for kind in pair}
    # Sorting makes the fit independent of the order of its input.
    kinds, pairs = sorted(seen | profiles.keys(), key=str), sorted(repeats, key=str)
    index_of = {kind: index for index, kind in enumerate(kinds)}
    indices = [(index_of[kind], index_of[other]) for kind, other in pairs]
    victims, neighbours = np.array(indices, dtype=np.intp).T
    means, totals, noise = _pool([(logs[repeats[pair]], weights[repeats[pair]]) for pair in pairs])
    shares = _PAIR_SURPRISE**2 / (_PAIR_SURPRISE**2 + noise / totals)
    trust = shares / shares.mean()

    factors = fit_factors(victims, neighbours, means, trust, len(kinds) + 1)
    completion: Factors | Forests = factors
    table = standardised([profiles.get(kind, {}) for kind in kinds])
    if table.size:
        has_profile = np.array([bool(profiles.get(kind)) for kind in kinds])
        _borrow_rows(factors.victims, victims, table, has_profile)
        _borrow_rows(factors.neighbours, neighbours, table, has_profile)
    if table.size and len(pairs) >= _PAIRS_FOR_TREES:
        of_known = Factors(factors.centre, factors.victims[:-1], factors.neighbours[:-1])
        is_seen = np.array([kind in seen for kind in kinds])
        completion = Forests(table, of_known, is_seen).fit(victims, neighbours, means, trust)
    measured = dict(zip(indices, zip(means, shares, strict=True), strict=True))
    # Effects may add up beyond the worst pair seen, but a guess should not promise a speed-up that none had.
    return _PairFit(index_of, factors, completion, measured, (min(means.min(), 0.0), means.max() + np.log(2)))


def _pool(repeats: list[tuple[Floats, Floats]]) -> tuple[Floats, Floats, float]:
    """Each pair's mean with outliers pulled in, its total weight, and the variance of one measurement."""
    means, squares, freedom = [], _MEASUREMENT_NOISE**2, 1
    for logs, weights in repeats:
        if len(logs) > 2:
            middle = _weighted_median(logs, weights)
            reach = 3 * _weighted_median(np.abs(logs - middle), weights)
            logs = logs.clip(middle - reach, middle + reach)
        means.append(logs @ weights / weights.sum())
        squares += (logs - means[-1]) ** 2 @ weights
        freedom += len(logs) - 1
    return np.array(means), np.array([weights.sum() for _, weights in repeats]), float(squares / freedom)


def _weighted_median(values: Floats, weights: Floats) -> float:
    order = np.lexsort((weights, values))
    return float(np.interp(weights.sum() / 2, weights[order].cumsum() - weights[order] / 2, values[order]))


def _borrow_rows(rows: Floats, observed: Indices, table: Floats, has_profile: NDArray[np.bool_]) -> None:
    """Give each kind that was never observed in a role the rows of the kinds whose profiles are most like its own."""
    is_observed = np.isin(np.arange(len(table)), observed)
    lenders = np.flatnonzero(is_observed & has_profile)
    for kind in np.flatnonzero(~is_observed & has_profile):
        likeness = np.exp(-((table[lenders] - table[kind]) ** 2).mean(axis=1) / _LIKENESS_SCALE)
        rows[kind] = (likeness @ rows[lenders] + _TYPICAL_LIKENESS * rows[kind]) / (likeness.sum() + _TYPICAL_LIKENESS)


def _checked_pairs(pairs: Iterable[Sequence[str]]) -> list[tuple[str, str]]:
    if not isinstance(pairs, Iterable):
        raise InputError(f"pairs must be a list of (kind, neighbour kind), not {pairs!r:.60}")
    checked = []
    for pair in pairs:
        try:
            kind, neighbour = () if isinstance(pair, str) else pair
            hash((kind, neighbour))
        except (TypeError, ValueError):
            raise InputError(f"each pair must be (kind, neighbour kind), not {pair!r:.60}") from None
        checked.append((kind, neighbour))
    return checked


def _check_profiles(profiles: object) -> None:
    if not isinstance(profiles, Mapping | None):
        raise InputError(f"profiles must map each kind to its features, not be a {type(profiles).__name__}")
    for profile in (profiles or {}).values():
        if not isinstance(profile, Mapping):
            raise InputError(f"a profile must map names to numbers or labels, not be {profile!r:.60}")
        for name, value in profile.items():
            if value is not None and not isinstance(value, (str, *NUMBER_TYPES)):
                raise InputError(f"the feature {name!r} must be a number or a label, not {value!r:.60}")


def _checked_numbers(name: str, values: ArrayLike, count: int) -> Floats:
    try:
        numbers = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a list of numbers, not {values!r:.60}") from None
    if numbers.shape != (count,):
        raise InputError(f"{name} must have one number for each of the {count} pairs, not the shape {numbers.shape}")
    if len(bad := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))):
        raise InputError(f"{name}[{bad[0]}] is {numbers[bad[0]]}; it must be finite and not negative")
    return numbers
