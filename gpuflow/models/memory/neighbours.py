"""A Gaussian process over log features: a power law, bent towards the most similar past tasks."""

import math
from dataclasses import dataclass
from operator import mul
from typing import TypeAlias

import numpy as np

from gpuflow.models.memory.features import Array, Column, Encoding

_TUNING_ROWS = 192
_COLD_STEPS, _WARM_STEPS = 12, 5
_PRIOR_SPREAD = 2.0
_LEAST_NOISE = 1e-4
#: A distance at which a task says nothing. Its exponential must stay finite.
_FAR = 50.0
_SPREAD_ROWS = 96

#: Log hyperparameters by name, to start the next fit from.
Tuning: TypeAlias = dict[tuple[str, Column], float]


class Scaling:
    """Puts numbers on a log scale that also takes zero and negatives, and centres every column."""

    __slots__ = ("_numbers", "matrix")

    def __init__(self, encoding: Encoding) -> None:
        matrix, count = encoding.matrix.copy(), encoding.count_of_numbers
        sizes = np.abs(encoding.matrix[:, :count])
        units = np.where(sizes > 0, sizes, np.inf).min(axis=0, initial=1e18) / 2
        numbers = np.arcsinh(matrix[:, :count] / units)
        known = np.maximum(1, (numbers == numbers).sum(axis=0))
        centres = np.nansum(numbers, axis=0) / known
        divisors = np.sqrt(np.nansum(np.square(numbers - centres), axis=0) / known) + 1e-3
        matrix[:, :count] = np.nan_to_num((numbers - centres) / divisors)
        self._numbers = tuple(zip(units.tolist(), centres.tolist(), divisors.tolist(), strict=True))
        self.matrix = matrix

    def scale(self, row: list[float]) -> list[float]:
        numbers = [
            (math.asinh(value / unit) - centre) / divisor if value == value else 0.0
            for value, (unit, centre, divisor) in zip(row, self._numbers, strict=False)
        ]
        return numbers + row[len(numbers) :]


@dataclass(frozen=True, slots=True)
class Process:
    """A fitted process, laid out for the fewest array operations in a prediction. The latest task comes first."""

    scaling: Scaling
    nearness: tuple[float, ...]
    slopes: tuple[float, ...]
    #: Takes [x, 1, the squared length of x] to the squared distance from each past task.
    geometry: Array
    #: The mean is linear in the closeness to each past task, and in [x, 1].
    weights: Array
    trend: tuple[float, ...]
    #: These take the same two to a vector whose squared length is the variance that the latest tasks explain.
    near_whitener: Array
    trend_whitener: Array
    variance: float
    deviation: float

    def predict(self, row: list[float]) -> tuple[float, float]:
        """The mean and the standard deviation."""
        point = self.scaling.scale(row)
        squares = list(map(mul, point, point))
        point += 1.0, sum(map(mul, squares, self.nearness))
        extended = np.array(point)
        distances = np.sqrt(self.geometry.dot(extended))
        closeness = (distances + 1.0) / np.exp(np.minimum(distances, _FAR))
        whitened = self.near_whitener.dot(closeness[:_SPREAD_ROWS]) + self.trend_whitener.dot(extended)
        variance = self.variance + sum(map(mul, squares, self.slopes)) - float(whitened.dot(whitened))
        mean = float(self.weights.dot(closeness)) + sum(map(mul, point, self.trend))
        return mean, self.deviation * math.sqrt(max(variance, _LEAST_NOISE))


def fit_process(
    scaling: Scaling, columns: tuple[Column, ...], values: Array, tuning: Tuning
) -> tuple[Process, Array, Array]:
    """The process, and the mean and deviation that it would have given each row without that row. Updates `tuning`."""
    points = scaling.matrix
    ordered = np.sort(values)
    low, high = ordered[len(ordered) // 10], ordered[-1 - len(ordered) // 10]
    tamed = np.clip(values, low - (high - low), high + (high - low))
    mean, deviation = float(tamed.mean()), float(tamed.std()) + 1e-6
    target = (tamed - mean) / deviation

    names = [("amplitude", ""), ("noise", ""), *((role, column) for role in ("near", "slope") for column in columns)]
    prior = np.log([0.3, 0.05, *[0.5 / len(columns)] * len(columns), *[0.5 / len(columns)] * len(columns)])
    start = np.array([tuning.get(name, usual) for name, usual in zip(names, prior.tolist(), strict=True)])
    settings = _tune(points[-_TUNING_ROWS:], target[-_TUNING_ROWS:], start, prior, is_warm=bool(tuning))
    tuning.clear()
    tuning.update(zip(names, settings.tolist(), strict=True))

    process, errors, variances = _condition(_Kernel(points[::-1], settings), scaling, target[::-1], mean, deviation)
    return process, tamed - deviation * errors[::-1], deviation * np.sqrt(variances[::-1])


def _condition(
    kernel: "_Kernel", scaling: Scaling, target: Array, mean: float, deviation: float
) -> tuple[Process, Array, Array]:
    """The process given the rows, and each row's error and variance given the others."""
    whitener = _invert_lower(np.linalg.cholesky(kernel.covariance))
    weights = whitener.T @ (whitener @ target)
    errors = weights / np.einsum("ij,ij->j", whitener, whitener)

    # A variance costs the square of the rows that it is given, so it is given only the latest.
    latest = whitener[:_SPREAD_ROWS, :_SPREAD_ROWS]
    explained = np.square(latest @ kernel.covariance[:_SPREAD_ROWS, _SPREAD_ROWS:]).sum(axis=0)
    variances = np.append(1 / np.square(latest).sum(axis=0), kernel.covariance.diagonal()[_SPREAD_ROWS:] - explained)

    points, ones = kernel.points, np.ones(len(target))
    linear = np.column_stack([kernel.slopes * points, ones, 0 * ones])
    trend = deviation * weights @ linear
    trend[-2] += mean
    # Rounding must not make a squared distance negative.
    geometry = np.column_stack([-2 * kernel.nearness * points, kernel.norms * (1 + 1e-9) + 1e-9, ones])
    process = Process(
        scaling=scaling,
        nearness=tuple(kernel.nearness.tolist()),
        slopes=tuple(kernel.slopes.tolist()),
        geometry=np.asfortranarray(geometry),
        weights=deviation * kernel.amplitude * weights,
        trend=tuple(trend.tolist()),
        near_whitener=kernel.amplitude * latest,
        trend_whitener=latest @ linear[:_SPREAD_ROWS],
        variance=float(kernel.amplitude + kernel.noise + 1),
        deviation=deviation,
    )
    return process, errors, np.maximum(variances, _LEAST_NOISE)


class _Kernel:
    """Matérn 3/2 with a length for each column, plus a slope for each, a constant and noise."""

    def __init__(self, points: Array, settings: Array) -> None:
        values = np.exp(settings)
        self.points = points
        self.amplitude, self.noise = values[0], values[1] + _LEAST_NOISE
        self.nearness, self.slopes = values[2:].reshape(2, -1)
        self.norms = np.square(points) @ self.nearness
        distances = np.sqrt(np.abs((points * (-2 * self.nearness)) @ points.T + self.norms + self.norms[:, None]))
        self.decay = self.amplitude * np.exp(-distances)
        self.local = (1 + distances) * self.decay
        self.covariance = self.local + (points * self.slopes) @ points.T + 1
        self.covariance.flat[:: len(points) + 1] += self.noise

    def gradient(self, target: Array) -> Array:
        """Of the log marginal likelihood, by the log settings."""
        whitener = _invert_lower(np.linalg.cholesky(self.covariance))
        inverse = whitener.T @ whitener
        weights = inverse @ target
        pull = 0.5 * (np.outer(weights, weights) - inverse)
        near_pull = pull * self.decay
        by_nearness = ((near_pull @ self.points) * self.points).sum(axis=0) - near_pull.sum(axis=0) @ self.points**2
        by_slope = ((pull @ self.points) * self.points).sum(axis=0)
        overall = [np.vdot(pull, self.local), np.trace(pull) * self.noise]
        return np.concatenate([overall, by_nearness * self.nearness, by_slope * self.slopes])


def _tune(points: Array, target: Array, settings: Array, prior: Array, is_warm: bool) -> Array:
    """A fixed, small number of resilient gradient steps. Successive fits carry the work on."""
    strides = np.full(len(settings), 0.25 if is_warm else 0.6)
    previous = np.zeros(len(settings))
    for _ in range(_WARM_STEPS if is_warm else _COLD_STEPS):
        gradient = _Kernel(points, settings).gradient(target) - (settings - prior) / _PRIOR_SPREAD**2
        strides *= np.where(gradient * previous < 0, 0.5, 1.2)
        settings = np.clip(settings + strides * np.tanh(3 * gradient), -12, 5)
        previous = gradient
    return settings


def _invert_lower(lower: Array) -> Array:
    """NumPy has no triangular solver, and its general inverse does several times the work."""
    if len(lower) <= 32:
        return np.linalg.inv(lower).astype(np.float64, copy=False)
    half = len(lower) // 2
    inverse = np.zeros_like(lower)
    first = inverse[:half, :half] = _invert_lower(lower[:half, :half])
    second = inverse[half:, half:] = _invert_lower(lower[half:, half:])
    inverse[half:, :half] = -second @ (lower[half:, :half] @ first)
    return inverse
