"""A Gaussian process: a linear trend, bent towards the most similar rows.

scikit-learn's has no priors, without which ten rows cannot set the length scales. Its gradient takes rows x rows x
columns of time and memory, and its prediction is too slow for the scheduler's loop.
"""

import math
from operator import mul
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from gpuflow.models.arrays import Floats

#: Fitting takes time cubic in the rows, so any after these are ignored.
MAX_ROWS = 1000
#: What the plain columns share of nearness and of slope, before any row is seen. Together they explain most variance.
_NEARNESS, _SLOPES = 0.5, 0.5
#: Of a plain column's nearness. Derived columns are many, and most of them do not matter.
_DERIVED_SHARE = 0.15
#: Of the logarithms of the noise and of each nearness, from what is expected. Few rows then cannot make one extreme.
_DEVIATION = 2.0
#: These keep the covariance matrix invertible.
_LEAST_NOISE, _LOG_BOUNDS = 1e-4, (-12.0, 5.0)
#: A distance at which a row says nothing. Past it, the exponential underflows, which is slow.
_FAR = 50.0
#: Bounds the memory of a prediction for many points.
_BATCH_ROWS = 256


class Prior(NamedTuple):
    """What is expected of a quantity. The variances are for points and values of variance 1."""

    #: Matérn 5/2, or else 3/2.
    is_smooth: bool
    amplitude: float
    noise: float
    #: As `_DEVIATION`, for the amplitude and the slopes.
    deviation: float


#: A configuration's cost is measured with care, and bends gently with its parameters. A fit may have three rows.
COSTS = Prior(is_smooth=True, amplitude=2.7, noise=0.007, deviation=1.0)
#: A task's peak has steps and plateaus, and depends on data that no feature shows.
PEAKS = Prior(is_smooth=False, amplitude=0.3, noise=0.05, deviation=2.0)


class GaussianProcess:
    """Fitted once, and then safe to read from any thread.

    The kernel is Matérn with a nearness (an inverse squared length) for each column, plus a slope for each of the
    first `plain` columns, a constant and noise. Rows come in order of importance, as each limit keeps the first.
    """

    def __init__(
        self,
        points: Floats,
        values: Floats,
        prior: Prior,
        *,
        plain: int | None = None,
        start: Floats | None = None,
        evaluations: int = 30,
        tuning_rows: int = MAX_ROWS,
        variance_rows: int = MAX_ROWS,
    ) -> None:
        """Tunes for about that many `evaluations`, from the `log_settings` of another fit, or where NaN the prior's.

        A prediction's variance takes time in the square of the `variance_rows` that it rests on.
        """
        points, values = points[:MAX_ROWS], values[:MAX_ROWS]
        centre, self._scale = float(values.mean()), float(values.std()) + 1e-6
        target = (values - centre) / self._scale
        expected = _expected_log_settings(prior, points.shape[1], points.shape[1] if plain is None else plain)
        #: The logarithms of the amplitude, the noise, each nearness and each slope's variance.
        self.log_settings: Floats = expected if start is None else np.where(np.isnan(start), expected, start)
        if evaluations:
            self.log_settings = minimize(
                loss_and_gradient,
                self.log_settings,
                (points[:tuning_rows], target[:tuning_rows], expected, prior),
                jac=True,
                method="L-BFGS-B",
                bounds=[_LOG_BOUNDS] * len(expected),
                options={"maxfun": evaluations, "ftol": 1e-4},
            ).x

        kernel = _Covariance(points, self.log_settings, prior.is_smooth)
        whitener, _ = lapack.dtrtri(kernel.cholesky(), lower=True)
        weights = whitener.T @ (whitener @ target)
        first = whitener[:variance_rows, :variance_rows]
        explained = np.square(first @ kernel.matrix[:variance_rows, variance_rows:]).sum(axis=0)
        variances = np.append(1 / np.square(first).sum(axis=0), kernel.matrix.diagonal()[variance_rows:] - explained)
        #: Each value less its prediction from the other rows, and that prediction's deviation.
        self.held_out_errors: Floats = self._scale * weights / np.square(whitener).sum(axis=0)
        self.held_out_deviations: Floats = self._scale * np.sqrt(np.maximum(variances, _LEAST_NOISE))

        # For the fewest array operations in a prediction, each of these matrices takes [x, 1, x's squared length].
        ones = np.ones(len(target))
        linear = np.column_stack([kernel.slopes * points, ones, 0 * ones])
        # Rounding must not make a squared distance negative.
        self._geometry = np.vstack([(-2 * kernel.nearness * points).T, kernel.norms * (1 + 1e-9) + 1e-9, ones]).copy()
        self._trend = self._scale * weights @ linear
        self._trend[-2] += centre
        self._trend_whitener = (first @ linear[:variance_rows]).T.copy()
        self._weights = self._scale * kernel.amplitude * weights
        self._near_whitener = (kernel.amplitude * first).T.copy()
        self._nearness, self._slopes = kernel.nearness.tolist(), kernel.slopes.tolist()
        self._variance = float(kernel.amplitude + 1)
        self._noise, self._is_smooth = float(kernel.noise), prior.is_smooth

    def predict(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean at each point, and the deviation of that mean."""
        squares = np.square(points)
        extended = np.column_stack([points, np.ones(len(points)), squares @ self._nearness])
        means, variances = np.empty(len(points)), self._variance + squares @ self._slopes
        for start in range(0, len(points), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            means[batch], whitened = self._mean_and_whitened(extended[batch])
            variances[batch] -= np.square(whitened).sum(axis=1)
        return means, self._scale * np.sqrt(np.maximum(variances, 1e-12))

    def predict_one(self, point: list[float]) -> tuple[float, float]:
        """The mean, and the deviation of a new value from it, noise included."""
        squares = list(map(mul, point, point))
        mean, whitened = self._mean_and_whitened(np.array([*point, 1.0, sum(map(mul, squares, self._nearness))]))
        variance = self._variance + self._noise + sum(map(mul, squares, self._slopes)) - float(whitened.dot(whitened))
        return float(mean), self._scale * math.sqrt(max(variance, _LEAST_NOISE))

    def _mean_and_whitened(self, extended: Floats) -> tuple[Floats, Floats]:
        """The second's squared length is the variance that the rows explain."""
        distances = np.sqrt(extended.dot(self._geometry))
        closeness = _polynomial(distances, self._is_smooth) / np.exp(np.minimum(distances, _FAR))
        nearest = closeness[..., : len(self._near_whitener)]
        mean = closeness.dot(self._weights) + extended.dot(self._trend)
        return mean, nearest.dot(self._near_whitener) + extended.dot(self._trend_whitener)


def _polynomial(distances: Floats, is_smooth: bool) -> Floats:
    """The Matérn correlation is this, times exp(-distance)."""
    return (distances / 3 + 1.0) * distances + 1.0 if is_smooth else distances + 1.0


def _expected_log_settings(prior: Prior, columns: int, plain: int) -> Floats:
    nearness = [_NEARNESS / plain] * plain + [_DERIVED_SHARE * _NEARNESS / plain] * (columns - plain)
    return np.log([prior.amplitude, prior.noise, *nearness, *[_SLOPES / plain] * plain])


class _Covariance:
    def __init__(self, points: Floats, log_settings: Floats, is_smooth: bool) -> None:
        settings, columns = np.exp(log_settings), points.shape[1]
        self.amplitude, self.noise = settings[0], settings[1] + _LEAST_NOISE
        self.nearness, self.slopes = settings[2 : 2 + columns], np.zeros(columns)
        self.slopes[: len(settings) - 2 - columns] = settings[2 + columns :]
        self.norms = np.square(points) @ self.nearness
        distances = np.sqrt(np.abs((points * (-2 * self.nearness)) @ points.T + self.norms + self.norms[:, None]))
        decay = self.amplitude * np.exp(-np.minimum(distances, _FAR))
        self.local = _polynomial(distances, is_smooth) * decay
        #: How fast that falls with half the squared distance.
        self.fall = (1 + distances) / 3 * decay if is_smooth else decay
        self.matrix = self.local + (points * self.slopes) @ points.T + 1
        self.matrix.flat[:: len(points) + 1] += self.noise

    def cholesky(self) -> Floats:
        return np.linalg.cholesky(self.matrix).astype(float, copy=False)


def loss_and_gradient(
    log_settings: Floats, points: Floats, target: Floats, expected: Floats, prior: Prior
) -> tuple[float, Floats]:
    """The negative logarithm of likelihood x prior."""
    kernel = _Covariance(points, log_settings, prior.is_smooth)
    factor = kernel.cholesky()
    lower, _ = lapack.dpotri(factor, lower=True)
    inverse = lower + lower.T
    inverse.flat[:: len(points) + 1] /= 2
    weights = inverse @ target
    deviations = np.full(len(expected), prior.deviation)
    deviations[1 : 2 + points.shape[1]] = _DEVIATION
    surprise = (log_settings - expected) / deviations
    loss = (target @ weights + surprise @ surprise) / 2 + np.log(factor.diagonal()).sum()

    pull = (inverse - np.outer(weights, weights)) / 2
    near_pull = pull * kernel.fall
    # Sums over all pairs of rows, expanded so that no array of all their differences is needed.
    by_nearness = ((near_pull @ points) * points).sum(axis=0) - near_pull.sum(axis=0) @ points**2
    by_slope = ((pull @ points) * points).sum(axis=0)
    overall = [np.vdot(pull, kernel.local), pull.trace() * (kernel.noise - _LEAST_NOISE)]
    gradient = np.concatenate([overall, by_nearness * kernel.nearness, by_slope * kernel.slopes])[: len(expected)]
    return float(loss), gradient + surprise / deviations
