"""Seconds or joules, learned from a few measured configurations.

Each method is fitted as it is made, to a matrix of features, `x`, and the logarithms of the costs, `y`.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from gpuflow.errors import InputError
from gpuflow.models.arrays import Floats, medians_by_key, quantities
from gpuflow.models.features import Clean, DerivedColumns, Encoding, FeatureTable, checked_rows
from gpuflow.models.gaussian import COSTS, GaussianProcess
from gpuflow.models.growth import MAX_EXPONENT, USUAL_ORDERS, fit_growth
from gpuflow.records import Features

#: The largest exponential that is finite.
_LARGEST_LOG = 700.0
#: Trees find cliffs, and read the rows past a Gaussian process's limit. They do no good in fewer rows than this.
_LEAST_ROWS_FOR_TREES = 32
#: Growth in several features predicts larger sizes if its errors are at most this many times the best model's.
_GROWTH_ALLOWANCE = 1.5
#: Features are sizes only if the cost grows by this factor over their range.
_LEAST_GROWTH = 2.0
#: Timings are no more exact than this, so a growth that comes as close has fitted them.
_EXACT_FIT = 0.02
#: How fast the last row's distance from the growth in one size fades: to a third, once the cost has grown by a tenth.
_FADING = 10.0


class CostModel:
    """Predicts seconds or joules from rows of features, each a mapping of names to numbers or labels.

    >>> model = CostModel().fit([{"size": 1}, {"size": 2}, {"size": 4}], [3.0, 9.0, 33.0])
    >>> model.predict([{"size": 10}]).round()
    array([201.])

    `method` is "auto", "linear", "svm", "forest", "gp" or "scaling". Every method is deterministic.
    """

    def __init__(self, method: str = "auto") -> None:
        if not isinstance(method, str) or method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        self.method = method
        self._fit: _CostFit | None = None

    def fit(self, rows: Sequence[Features], values: ArrayLike) -> Self:
        """Learn from these rows alone. A row that repeats counts once, with the median of its values."""
        checked, costs = checked_rows(rows), quantities(values, "values")
        if costs.shape != (len(checked),):
            raise InputError(
                f"fit needs one value for each of the {len(checked)} rows, not values of shape {costs.shape}"
            )
        if not checked:
            raise InputError("fit needs at least one row")
        self._fit = _CostFit(self.method, checked, costs)
        return self

    def predict(self, rows: Sequence[Features]) -> Floats:
        """A finite cost, never negative, for each row. Features that did not vary in `fit` are ignored."""
        if self._fit is None:
            raise InputError("this CostModel has learned nothing yet: call fit before predict")
        checked = checked_rows(rows)
        return self._fit.predict(checked) if checked else np.empty(0)


class _Regressor(Protocol):
    def predict(self, x: Floats) -> Floats: ...


class _CostFit:
    """Encodes the rows for a method, and bounds what it may predict."""

    def __init__(self, method: str, rows: Sequence[Clean], costs: Floats) -> None:
        # Sorted, so that not even the last digit depends on the order of the rows.
        order = sorted(range(len(rows)), key=lambda index: repr(sorted(rows[index].items())))
        self._encoding = encoding = Encoding(FeatureTable.of([rows[index] for index in order]))
        self._median = float(np.median(costs))
        self._regressor: _Regressor | None = None
        if not encoding.columns or not np.ptp(costs):
            return
        # Zero has no logarithm. It means less than the clock can tell, and the least other cost shows how much that is.
        self._offset = 0.0 if costs.all() else costs[costs > 0].min()
        x, y = medians_by_key(encoding.filled(encoding.matrix), np.log(costs[order] + self._offset))
        self._lowest, self._highest = y.min() - np.ptp(y), y.max() + np.ptp(y)
        self._log_ranges = encoding.logarithms(np.array([x.min(axis=0), x.max(axis=0)]))
        # Gaussian processes read only the first rows of many, so those must be a fair sample.
        shuffled = np.random.default_rng(0).permutation(len(y))
        self._regressor = METHODS[method](encoding, x[shuffled], y[shuffled])

    def predict(self, rows: Sequence[Clean]) -> Floats:
        if self._regressor is None:
            return np.full(len(rows), self._median)
        x = self._encoding.filled(np.array([self._encoding.encode(row) for row in rows]))
        logs = self._encoding.logarithms(x)
        # Noise between two close values of a feature can imply any slope, but no real cost is that steep.
        reach = MAX_EXPONENT * np.abs(logs - logs.clip(*self._log_ranges)).sum(axis=1)
        y = np.clip(self._regressor.predict(x), self._lowest - reach, self._highest + reach)
        return np.asarray(np.maximum(np.exp(np.minimum(y, _LARGEST_LOG)) - self._offset, 0))


class _Linear:
    """Least squares on the values or on their logarithms, whichever leaves the smaller relative error."""

    def __init__(self, encoding: Encoding, x: Floats, y: Floats) -> None:
        self._encoding, self._centre, self._span = encoding, x.mean(axis=0), np.ptp(x, axis=0)
        self._log_least, self._log_mean = y.min(), y.mean()
        self._on_logs = np.linalg.lstsq(_with_ones(encoding.points(x)), y - self._log_mean)[0]
        relative_terms = self._value_terms(x) * np.exp(self._log_least - y)[:, None]
        self._on_values = np.linalg.lstsq(relative_terms, np.ones(len(y)))[0]
        errors = [np.abs(predict(x) - y).mean() for predict in (self._from_values, self._from_logs)]
        self._uses_values = errors[0] < errors[1] + 1e-9

    def predict(self, x: Floats) -> Floats:
        return self._from_values(x) if self._uses_values else self._from_logs(x)

    def _value_terms(self, x: Floats) -> Floats:
        return _with_ones((x - self._centre) / np.where(self._span > 0, self._span, 1))

    def _from_logs(self, x: Floats) -> Floats:
        return np.asarray(self._log_mean + _with_ones(self._encoding.points(x)) @ self._on_logs)

    def _from_values(self, x: Floats) -> Floats:
        return np.asarray(self._log_least + np.log(np.maximum(self._value_terms(x) @ self._on_values, 1e-3)))


def _with_ones(columns: Floats) -> Floats:
    return np.column_stack([np.ones(len(columns)), columns])


class _SupportVectors:
    def __init__(self, encoding: Encoding, x: Floats, y: Floats) -> None:
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import MinMaxScaler
        from sklearn.svm import SVR

        self._derived, self._mean, self._scale = DerivedColumns(encoding), y.mean(), y.std() or 1.0
        self._machine = make_pipeline(MinMaxScaler(), SVR(C=10, epsilon=0.02))
        self._machine.fit(self._derived.points(x), (y - self._mean) / self._scale)

    def predict(self, x: Floats) -> Floats:
        return np.asarray(self._mean + self._scale * self._machine.predict(self._derived.points(x)))


class _Forest:
    """Extremely randomised trees, grown on all cores."""

    def __init__(self, encoding: Encoding, x: Floats, y: Floats, *, hold_out: bool = False) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        self._derived = DerivedColumns(encoding)
        self._trees = ExtraTreesRegressor(
            64, max_features=0.5, bootstrap=hold_out, oob_score=hold_out, random_state=0, n_jobs=-1
        )
        # scikit-learn's threads race to restore the warning filters: they can empty the program's, and then warn of it.
        with warnings.catch_warnings(record=True):
            self._trees.fit(self._derived.points(x), y)
        # Threads would add up the trees in any order, and so change the last digits.
        self._trees.set_params(n_jobs=1)
        #: Each target less its prediction by the trees that did not see it.
        self.held_out_errors: Floats = y - self._trees.oob_prediction_ if hold_out else np.empty(0)

    def predict(self, x: Floats) -> Floats:
        return np.asarray(self._trees.predict(self._derived.points(x)))


class _Smooth:
    """A Gaussian process, with or without the derived columns."""

    def __init__(self, encoding: Encoding, x: Floats, y: Floats, *, derived: bool = True) -> None:
        self._columns = DerivedColumns(encoding) if derived else encoding
        self._process = GaussianProcess(self._columns.points(x), y, COSTS, plain=len(encoding.columns))
        self.held_out_errors = self._process.held_out_errors

    def predict(self, x: Floats) -> Floats:
        return self._process.predict(self._columns.points(x))[0]


class _Scaling:
    """A fixed part, plus a power of each number and a factor for each label. A lone size takes a usual order."""

    def __init__(self, encoding: Encoding, x: Floats, y: Floats) -> None:
        self._encoding = encoding
        self.has_one_size = is_one = len(encoding.columns) == 1 and encoding.is_positive(0)
        self._growth = fit_growth(encoding.logarithms(x), y, USUAL_ORDERS if is_one else (), may_overlap=is_one)

    def predict(self, x: Floats) -> Floats:
        return self._growth.log_costs(self._encoding.logarithms(x))

    def sizes(self, x: Floats) -> list[int]:
        """The numbers that the cost rises with, if together they raise a typical row's cost much."""
        logs = self._encoding.logarithms(x)
        rising = np.flatnonzero(self._growth.exponents[: self._encoding.count_of_numbers] > 0).tolist()
        ends = np.tile(logs.mean(axis=0), (2, 1))
        ends[:, rising] = logs[:, rising].min(axis=0), logs[:, rising].max(axis=0)
        smallest, largest = self._growth.log_costs(ends)
        return list(rising) if largest - smallest >= np.log(_LEAST_GROWTH) else []


class _Blend:
    """The method `auto`: a blend by held-out errors among the sizes that were measured, and `scaling` beyond them."""

    def __init__(self, encoding: Encoding, x: Floats, y: Floats) -> None:
        learners: list[_Smooth | _Forest] = [_Smooth(encoding, x, y, derived=derived) for derived in (False, True)]
        rows = len(learners[0].held_out_errors)
        if len(y) >= _LEAST_ROWS_FOR_TREES:
            learners.append(_Forest(encoding, x, y, hold_out=True))
        errors = np.column_stack([learner.held_out_errors[:rows] for learner in learners])
        self._scaling = _Scaling(encoding, x, y)
        scaling_errors = self._scaling_errors(encoding, x, y, errors[:, 0])[:rows]
        competes = np.linalg.norm(scaling_errors) <= _GROWTH_ALLOWANCE * np.linalg.norm(errors, axis=0).min()
        sizes = [0] if self._scaling.has_one_size else self._scaling.sizes(x) if competes else []
        self._caps = np.full(x.shape[1], np.inf)
        self._caps[sizes] = x.max(axis=0)[sizes]
        # Where nothing is a size, `scaling` is only a curve with a steep end, which goes wild between few rows.
        self._members: list[_Regressor] = [*learners, self._scaling] if sizes else [*learners]
        self._shares = _best_shares(np.column_stack([errors, scaling_errors]) if sizes else errors)

    def predict(self, x: Floats) -> Floats:
        capped = np.minimum(x, self._caps)
        blended = self._shares @ np.array([member.predict(capped) for member in self._members])
        grown, at_cap = self._scaling.predict(x), self._scaling.predict(capped)
        # With one feature, the blend's distance from `scaling` is the noise of the last rows, and says little of larger
        # sizes. With several, it is what the other features do, and holds at any size.
        kept = np.exp(-_FADING * np.abs(grown - at_cap)) if self._scaling.has_one_size else 1
        return np.asarray(grown + kept * (blended - at_cap))

    def _scaling_errors(self, encoding: Encoding, x: Floats, y: Floats, others_errors: Floats) -> Floats:
        """An estimate of its held-out errors: its residuals, enlarged for the terms that it fitted."""
        points = encoding.points(x)
        spare_rows = len(y) - 2 - np.linalg.matrix_rank(points - points.mean(axis=0), rtol=1e-6)
        residuals = y - self._scaling.predict(x)
        if spare_rows > 0:
            return np.asarray(residuals * len(y) / spare_rows)
        # Such rows tell nothing of a growth that fits them. Between two or three sizes it is still the best guess;
        # otherwise rate it a little below the other models.
        is_exact = self._scaling.has_one_size and np.abs(residuals).max() < _EXACT_FIT
        return residuals if is_exact else (1 + _GROWTH_ALLOWANCE) / 2 * others_errors


def _best_shares(errors: Floats) -> Floats:
    """The shares of the columns, none negative and 1 in all, whose mixture has the least squared error."""
    scaled = errors / (np.abs(errors).max() or 1.0)
    # The last equation sets only the length of the solution, so dividing by the sum gives the exact optimum.
    shares, _ = nnls(np.vstack([scaled, np.ones(errors.shape[1])]), np.append(np.zeros(len(errors)), 1))
    return np.asarray(shares / shares.sum())


METHODS: dict[str, Callable[[Encoding, Floats, Floats], _Regressor]] = {
    "auto": _Blend,
    "linear": _Linear,
    "svm": _SupportVectors,
    "forest": _Forest,
    "gp": _Smooth,
    "scaling": _Scaling,
}
