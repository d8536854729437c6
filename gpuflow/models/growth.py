"""How a cost grows with size: a fixed part, plus a product of powers of the sizes.

Everything here is a logarithm. The fit is for relative error, and mostly to the largest runs, since small ones show
only latency and caches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares, nnls

from gpuflow.models.arrays import Floats

#: No real cost is steeper than this.
MAX_EXPONENT = 4.0
#: Almost any order fits two or three rows, so this, over the rows cubed, is added to the error that is handicapped.
_LUCK = 0.5
#: Logarithms of ratios are kept within this, so that their exponentials are finite and above zero.
_LOG_RANGE = 100.0
#: From a fixed part that is always added, to one that larger runs hide.
_KNEES = (1.0, 2.0, 4.0)


class Order(NamedTuple):
    """size^exponent x log(size)^log_power. A rarer one must fit `handicap` times better than linear growth."""

    #: None for whichever fits best.
    exponent: float | None
    log_power: int
    handicap: float


_WHOLE_ORDERS = (Order(1, 0, 1.0), Order(2, 0, 1.75), Order(3, 0, 2.25), Order(-1, 0, 2.25))
USUAL_ORDERS = (*_WHOLE_ORDERS, Order(1, 1, 4.0), Order(0.5, 0, 4.0), Order(1.5, 0, 4.0), Order(None, 0, 16.0))


class GrowthCurve(NamedTuple):
    log_fixed: float
    #: The part that grows, at the sizes `origin`.
    log_level: float
    origin: Floats
    exponents: Floats
    #: Of the logarithm of the first size.
    log_power: int = 0
    #: The cost is the norm of this degree of its two parts: at 1 their sum, and towards infinity the larger.
    knee: float = 1.0

    def log_costs(self, log_sizes: Floats) -> Floats:
        """For rows of sizes."""
        return np.logaddexp(self.knee * self.log_fixed, self.knee * self.log_growing(log_sizes)) / self.knee

    def log_growing(self, log_sizes: Floats) -> Floats:
        logs: Floats = self.log_level + (log_sizes - self.origin) @ self.exponents
        return logs + self.log_power * np.log(np.logaddexp(0, log_sizes[:, 0])) if self.log_power else logs


def fit_growth(
    log_sizes: Floats, log_costs: Floats, orders: Sequence[Order] = (), *, may_overlap: bool = False
) -> GrowthCurve:
    """With `orders`, for one column of sizes, the one that fits best. Otherwise any exponent for each column.

    `may_overlap` is for a device's time. Work hides its latency, so the fixed part of small runs may be gone from large
    ones. Only runs near the largest show that, however many small ones there are, so each counts by its size too.
    """
    ranked = log_sizes[:, 0] if orders else log_costs
    weights = np.sort(ranked).searchsorted(ranked, "right") ** 2.0 * np.exp(may_overlap * (ranked - ranked.max()))
    weights /= weights.sum()
    if not orders:
        return _fit_exponents(log_sizes, log_costs, np.sqrt(weights))

    def fit(order: Order, knee: float) -> GrowthCurve:
        if order.exponent is None:
            return _fit_exponents(log_sizes, log_costs, weights / weights.max())
        shape = GrowthCurve(0.0, 0.0, log_sizes.max(axis=0), np.array([order.exponent]), order.log_power, knee)
        return _fit_levels(shape, log_sizes, log_costs, weights)

    def judge(order: Order) -> tuple[float, Order, float]:
        knees = _KNEES if may_overlap and order.exponent else (1.0,)
        errors = np.abs([fit(order, knee).log_costs(log_sizes) - log_costs for knee in knees]) @ weights
        # Knees differ little within the runs and much beyond them, so each counts by its fit. A tie goes to the sum.
        knee = np.exp(np.average(np.log(knees), weights=(errors + 1e-8 * np.power(knees, 4)) ** -4))
        return (errors.min() + _LUCK / len(log_costs) ** 3) * order.handicap, order, knee

    return fit(*min(map(judge, orders), key=lambda judged: judged[0])[1:])


def _fit_levels(shape: GrowthCurve, log_sizes: Floats, log_costs: Floats, weights: Floats) -> GrowthCurve:
    log_terms = shape.knee * np.column_stack([-log_costs, shape.log_growing(log_sizes) - log_costs])
    log_units = log_terms.max(axis=0)
    terms = np.exp(np.maximum(log_terms - log_units, -_LOG_RANGE))
    levels = nnls(terms * weights[:, None], weights)[0] + 1e-300
    # Least squares on ratios favours low curves, the more so the sharper the knee.
    bias = np.average(np.log(terms @ levels), weights=weights**2)
    log_fixed, log_level = (np.log(levels) - log_units - bias) / shape.knee
    return shape._replace(log_fixed=log_fixed, log_level=log_level)


def _fit_exponents(log_sizes: Floats, log_costs: Floats, weights: Floats) -> GrowthCurve:
    origin = log_sizes.mean(axis=0)
    terms = np.column_stack([np.ones(len(log_sizes)), log_sizes - origin])
    # A faint pull to zero shares an exponent among sizes that only ever changed together.
    pull = 1e-3 * np.eye(terms.shape[1] + 1)[2:]

    def residuals(found: Floats) -> Floats:
        return np.concatenate([weights * (np.logaddexp(found[0], terms @ found[1:]) - log_costs), pull @ found])

    def slopes(found: Floats) -> Floats:
        fixed_share = np.exp(found[0] - np.logaddexp(found[0], terms @ found[1:]))[:, None]
        return np.vstack([weights[:, None] * np.hstack([fixed_share, (1 - fixed_share) * terms]), pull])

    start = np.concatenate([[log_costs.min() - 2], np.linalg.lstsq(terms, log_costs, rcond=1e-6)[0]])
    found = least_squares(residuals, start, slopes, max_nfev=100).x
    return GrowthCurve(found[0], found[1], origin, found[2:])
