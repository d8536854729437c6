"""Completes the matrix of log slowdowns, from the pairs that were measured.

Factors say how easily a kind suffers, how much it harms, and a few interactions. Their fit is variational Bayes, which
finds for itself how many interactions the data supports, and so is as safe on three pairs as on thousands. Where there
are many pairs and profiles, trees then find the thresholds that a product of factors cannot.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.models.arrays import Floats, Indices

#: These bound the work of a fit: its interactions, and its rounds of updates.
_MAX_RANK, _ROUNDS = 8, 30
#: Errors follow Student's t with tails this heavy, as timings have outliers.
_DEGREES_OF_FREEDOM = 3.0
#: Stands for a variance of zero, which has no inverse.
_TINY = 1e-9
#: How many observations the first guess at the noise is worth.
_NOISE_PRIOR_COUNT = 3
#: The least share of the variance that is expected of the victims' own effects, and of the neighbours'.
_LEAST_EFFECT = 0.25
#: Each tree has a vote, and the factors' own prediction has this many, which steadies the trees where pairs are few.
_TREES, _FACTOR_VOTES = 100, 40
#: The columns of the three strongest interactions. Weaker ones would only dilute a tree's choice of splits.
_LEADING_INTERACTIONS = slice(2, 5)


@dataclass(frozen=True)
class Factors:
    """Log slowdown = centre + the victim's row · the neighbour's row.

    Column 0 is the victim's own effect and column 1 the neighbour's; the other side holds a one there.
    """

    centre: float
    victims: Floats
    neighbours: Floats

    def predict(self, victims: Indices, neighbours: Indices) -> Floats:
        return np.asarray(self.centre + (self.victims[victims] * self.neighbours[neighbours]).sum(axis=1))


class _Role:
    """The posterior of every kind's row in one role."""

    def __init__(self, kinds: Indices, count: int, rank: int, fixed_column: int, spread: float) -> None:
        self.kinds = kinds
        self.order = np.argsort(kinds, kind="stable")
        self.seen, self.starts = np.unique(kinds[self.order], return_index=True)
        self.prior_mean = np.eye(rank + 2)[fixed_column]
        self.prior_variance = np.where(self.prior_mean, _TINY, np.r_[spread**2, spread**2, [spread] * rank])
        # Without this, a few kinds' effects are explained away as noise. Interactions must earn their place.
        self.least_variance = np.maximum(_LEAST_EFFECT * self.prior_variance * (np.arange(rank + 2) < 2), _TINY)
        self.mean = np.tile(self.prior_mean, (count, 1))
        self.moments = self.mean[:, :, None] * self.mean[:, None, :]

    def sum_by_kind(self, values: Floats) -> Floats:
        return np.asarray(np.add.reduceat(values[self.order], self.starts), dtype=float)

    def set_rows(self, means: Floats, covariances: Floats | float = 0.0) -> None:
        self.mean[self.seen] = means
        self.moments[self.seen] = covariances + means[:, :, None] * means[:, None, :]

    def update(self, other: "_Role", targets: Floats, precisions: Floats) -> None:
        evidence = self.sum_by_kind(precisions[:, None, None] * other.moments[other.kinds])
        pull = self.sum_by_kind((precisions * targets)[:, None] * other.mean[other.kinds])
        covariances = np.linalg.inv(evidence + np.diag(1 / self.prior_variance))
        means = np.einsum("kij,kj->ki", covariances, pull + self.prior_mean / self.prior_variance)
        self.set_rows(means, np.asarray(covariances, dtype=float))
        spread = (means - self.prior_mean) ** 2 + np.einsum("kii->ki", covariances)
        self.prior_variance = np.maximum(spread.mean(axis=0), self.least_variance)


def fit_factors(victims: Indices, neighbours: Indices, logs: Floats, weights: Floats, kinds: int) -> Factors:
    """Fit one observation of each pair. A kind that never had a role gets the typical row for it."""
    centre = float(np.median(logs))
    targets, spread = logs - centre, float(logs.std()) + _TINY
    rank = min(_MAX_RANK, len(logs) // (2 * len(np.union1d(victims, neighbours))))
    victim, neighbour = _Role(victims, kinds, rank, 1, spread), _Role(neighbours, kinds, rank, 0, spread)
    _seed_interactions(victim, neighbour, targets, rank)
    noise = first_noise = 0.05 * spread**2 + 1e-6
    trust = weights
    for _ in range(_ROUNDS):
        victim.update(neighbour, targets, trust / noise)
        neighbour.update(victim, targets, trust / noise)
        fitted = (victim.mean[victims] * neighbour.mean[neighbours]).sum(axis=1)
        squares = np.einsum("nij,nij->n", victim.moments[victims], neighbour.moments[neighbours])
        errors = np.maximum(targets**2 - 2 * targets * fitted + squares, 0)
        trust = weights * (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + weights * errors / noise)
        noise = (trust @ errors + _NOISE_PRIOR_COUNT * first_noise) / (len(logs) + _NOISE_PRIOR_COUNT)
    return Factors(centre, victim.mean, neighbour.mean)


def _seed_interactions(victim: _Role, neighbour: _Role, targets: Floats, rank: int) -> None:
    """Start from the matrix's leading singular vectors: from zero, the interactions would stay at zero."""
    if not rank:
        return
    matrix = np.zeros((len(victim.seen), len(neighbour.seen)))
    matrix[np.searchsorted(victim.seen, victim.kinds), np.searchsorted(neighbour.seen, neighbour.kinds)] = targets
    matrix -= matrix.mean(axis=0)
    matrix -= matrix.mean(axis=1, keepdims=True)
    left, strengths, right = np.linalg.svd(matrix, full_matrices=False)
    for side, vectors in ((victim, left), (neighbour, right.T)):
        rows = side.mean[side.seen]
        rows[:, 2:] = vectors[:, :rank] * np.sqrt(strengths[:rank])
        side.set_rows(rows)


class Forests:
    """Trees over the profiles and the factors of both kinds."""

    def __init__(self, profiles: Floats, factors: Factors, is_seen: NDArray[np.bool_]) -> None:
        self._profiles, self._factors, self._is_seen = profiles, factors, is_seen
        #: By whether the forest may look at what was learned of the victim, and of the neighbour.
        self._forests: dict[tuple[bool, bool], Any] = {}

    def fit(self, victims: Indices, neighbours: Indices, logs: Floats, weights: Floats) -> "Forests":
        from sklearn.ensemble import ExtraTreesRegressor

        views = [(True, True)]
        if not self._is_seen.all():
            # An unseen kind's factors are only borrowed from its likes, so it gets a second opinion that ignores them.
            views += [(True, False), (False, True), (False, False)]
        for view in views:
            forest = ExtraTreesRegressor(_TREES, max_features=0.4, random_state=0)
            self._forests[view] = forest.fit(self._inputs(victims, neighbours, view), logs, sample_weight=weights)
        return self

    def predict(self, victims: Indices, neighbours: Indices) -> Floats:
        logs = np.empty(len(victims))
        for view in self._forests:
            chosen = (self._is_seen[victims] == view[0]) & (self._is_seen[neighbours] == view[1])
            if not chosen.any():
                continue
            pairs = victims[chosen], neighbours[chosen]
            votes = [self._factors.predict(*pairs)] * _FACTOR_VOTES
            for voter in dict.fromkeys([(True, True), view]):
                inputs = self._inputs(*pairs, voter)
                votes += [tree.predict(inputs, check_input=False) for tree in self._forests[voter].estimators_]
            logs[chosen] = _least_relative_error(np.array(votes))
        return logs

    def _inputs(self, victims: Indices, neighbours: Indices, view: tuple[bool, bool]) -> NDArray[np.float32]:
        profiles, factors = self._profiles, self._factors
        columns = [profiles[victims], profiles[neighbours], profiles[victims] - profiles[neighbours]]
        # How easily each kind suffers, and how much it harms.
        effects = np.column_stack([factors.victims[:, 0], factors.neighbours[:, 1]])
        if view[0]:
            columns += [effects[victims], factors.victims[victims, _LEADING_INTERACTIONS]]
        if view[1]:
            columns += [effects[neighbours], factors.neighbours[neighbours, _LEADING_INTERACTIONS]]
        if all(view):
            columns.append(effects[victims] - effects[neighbours])
        return np.ascontiguousarray(np.hstack(columns), dtype=np.float32)


def _least_relative_error(votes: Floats) -> Floats:
    """For each column of log slowdowns, the one with the least mean relative error from the others."""
    votes = np.sort(votes, axis=0)
    mass = np.cumsum(np.exp(-votes), axis=0)
    return np.asarray(votes[(mass >= mass[-1] / 2).argmax(axis=0), np.arange(votes.shape[1])])
