"""Which configuration to measure next: first a few that lie far apart, then by expected improvement."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtr

from gpuflow.models.arrays import Floats, Indices
from gpuflow.models.features import Clean, DerivedColumns, Encoding, FeatureTable
from gpuflow.models.gaussian import COSTS, GaussianProcess

#: The opening, which no model guides, is this share of the runs, and enough of them to show a trend.
_OPENING_SHARE, _LEAST_OPENING_RUNS = 0.15, 3
#: Each opening run is the loneliest of this many random rows. The loneliest of all would always be a corner.
_OPENING_DRAW = 8
#: With fewer runs, derived columns fit chance.
_LEAST_RUNS_FOR_DERIVED = 12
#: The model is tuned, and a large sample of the space rated, each time that the runs grow by this factor.
#: In between, it is refitted as tuned, and only the best rated rows are rated again.
_RETUNING_GROWTH = 1.1
_SAMPLE_ROWS = 20_000
_SHORTLIST_ROWS = 300


class Explorer:
    def __init__(self, rows: Sequence[Clean], max_runs: int, seed: int) -> None:
        encoding = Encoding(FeatureTable.of(rows))
        self._x, self._plain = DerivedColumns(encoding).points(encoding.matrix), len(encoding.columns)
        # For distances, the ends of a number's range are as far apart as two labels.
        self._positions = self._x[:, : self._plain] / np.maximum(np.ptp(self._x[:, : self._plain], axis=0), 1e-9)
        self._random = np.random.default_rng(seed)
        self._opening_runs = max(_LEAST_OPENING_RUNS, int(_OPENING_SHARE * max_runs))
        self._shortlist: Indices = np.empty(0, dtype=np.intp)
        self._retune_at_runs = 0.0

    def choose(self, costs: Mapping[int, float]) -> int:
        """The index of a row that is not yet in `costs`. A failed run's cost is infinite."""
        # Cheapest first: of very many rows, the model reads only the first.
        tried = sorted(costs, key=costs.__getitem__)
        if len(tried) < self._opening_runs or costs[tried[0]] == costs[tried[-1]] or not self._plain:
            return self._far_from(tried)
        return self._most_promising(tried, _badness(np.array([costs[index] for index in tried])))

    def _untried_sample(self, tried: Sequence[int], size: int) -> Indices:
        untried = np.delete(np.arange(len(self._x)), list(tried))
        return self._random.choice(untried, min(size, len(untried)), replace=False)

    def _far_from(self, tried: Sequence[int]) -> int:
        plain = self._positions
        if not tried:
            sample = self._untried_sample(tried, _SAMPLE_ROWS)
            return int(sample[((plain[sample] - plain.mean(axis=0)) ** 2).sum(axis=1).argmin()])
        sample = self._untried_sample(tried, _OPENING_DRAW)
        distances = ((plain[sample, None] - plain[tried]) ** 2).sum(axis=2)
        return int(sample[distances.min(axis=1).argmax()])

    def _most_promising(self, tried: Sequence[int], badness: Floats) -> int:
        if len(tried) >= self._retune_at_runs or not self._shortlist.size:
            self._points = self._x if len(tried) >= _LEAST_RUNS_FOR_DERIVED else self._x[:, : self._plain]
            process = GaussianProcess(self._points[tried], badness, COSTS, plain=self._plain)
            self._log_settings = process.log_settings
            self._shortlist = self._untried_sample(tried, _SAMPLE_ROWS)
            self._retune_at_runs = len(tried) * _RETUNING_GROWTH
        else:
            points, settings = self._points[tried], self._log_settings
            process = GaussianProcess(points, badness, COSTS, plain=self._plain, start=settings, evaluations=0)
        mean, deviation = process.predict(self._points[self._shortlist])
        lead = (badness.min() - mean) / deviation
        expected_improvement = deviation * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi))
        ranked = self._shortlist[np.argsort(-expected_improvement, kind="stable")]
        self._shortlist = ranked[1:_SHORTLIST_ROWS]
        return int(ranked[0])


def _badness(costs: Floats) -> Floats:
    """Costs on a scale that parts the good runs and squeezes the bad. A failure is as bad as the worst success."""
    succeeded = np.isfinite(costs)
    successes = costs[succeeded]
    excess = np.log(successes) - np.log(successes.min()) if successes.min() > 0 else successes - successes.min()
    if not excess.any():
        return np.asarray(~succeeded, dtype=float)
    badness = np.empty(len(costs))
    badness[succeeded] = np.log1p(excess / np.median(excess[excess > 0]))
    badness[~succeeded] = badness[succeeded].max()
    return badness
