"""How a kind's memory or time follows one size, for sizes beyond all that it has run at."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.models.arrays import Floats
from gpuflow.models.features import FeatureTable, clean
from gpuflow.models.growth import GrowthCurve, Order, fit_growth
from gpuflow.models.memory.novelty import COUNTER_NAME, LEAST_SHARE_OF_PEAK, size_feature
from gpuflow.records import Features

_ORDERS = (Order(1, 0, 1.0), Order(2, 0, 1.5), Order(3, 0, 2.0))
#: Over a narrower range of sizes than this factor, a trend is more likely noise than growth.
_LEAST_RANGE = 1.5
#: Attempts this many times smaller than the largest are edges and halos, and say nothing of growth.
_WIDEST_RANGE = 100
#: A fitted curve replaces proportion only if it leaves this share of the error.
_CLEARLY_BETTER = 0.5
#: One that grows more slowly risks advice that is too small, so its own error must also be below these.
MEMORY_ERROR, TIME_ERROR = 0.1, 0.4
#: A number is a kind's size if the logarithms of the peaks follow its own this closely.
_LEAST_CORRELATION = 0.9
#: Less is a count, a token or a handle.
_LEAST_DATA_BYTES = 2048
_AMOUNT_NAME = re.compile(r"bytes$|\.product$")


class Scaling(NamedTuple):
    #: None where the attempts show nothing better than proportion.
    curve: GrowthCurve | None = None
    #: Whether the attempts span enough sizes to show anything, and their typical error, in logarithms.
    is_measured: bool = False
    error: float = 0.0

    def factors(self, sizes: Floats, ratios: Floats) -> Floats:
        """By which the costs at these sizes change, when each size changes by its ratio."""
        if self.curve is None:
            return ratios
        logs = np.log(sizes)[:, None]
        return np.exp(self.curve.log_costs(logs + np.log(ratios)[:, None]) - self.curve.log_costs(logs))

    def typical(self, sizes: Floats, costs: Floats) -> Floats:
        """What each attempt would have cost, had nothing unusual such as an import or a compilation held it up."""
        shape = sizes if self.curve is None else np.exp(self.curve.log_costs(np.log(sizes)[:, None]))
        order = np.argsort(costs / shape)
        middle = order[np.searchsorted(np.cumsum(shape[order]), shape.sum() / 2)]
        typical: Floats = np.minimum(costs, shape * costs[middle] / shape[middle])
        return typical


def fit_scaling(sizes: Floats, costs: Floats, most_error: float) -> Scaling:
    """Pairs in which either is unknown or zero are left out. `most_error` is in logarithms."""
    is_used = (sizes > 0) & (costs > 0) & np.isfinite(sizes) & np.isfinite(costs)
    is_used &= sizes * _WIDEST_RANGE >= sizes[is_used].max(initial=0)
    log_sizes, log_costs = np.log(sizes[is_used]), np.log(costs[is_used])
    if not is_used.any() or np.ptp(log_sizes) < math.log(_LEAST_RANGE):
        return Scaling()
    # Any power passes through two sizes, so only one between them can show a bend.
    places = (log_sizes - log_sizes.min()) / np.ptp(log_sizes)
    shows_bend = (np.abs(places - 0.5) < 1 / 3).any()
    curve = fit_growth(log_sizes[:, None], log_costs, _ORDERS if shows_bend else _ORDERS[:1])
    # Small attempts show mostly overhead, so each counts by its size. The largest must not be the only voice, though.
    weights = np.exp((log_sizes - log_sizes.max()) / 2)

    def error(logs: Floats) -> float:
        errors = log_costs - logs
        return float(np.average(np.abs(errors - np.average(errors, weights=weights)), weights=weights))

    fitted, proportional = error(curve.log_costs(log_sizes[:, None])), error(log_sizes)
    if fitted > _CLEARLY_BETTER * (flat := error(np.zeros(len(log_sizes)))) and flat < most_error:
        # A slope that is within the noise would be all there is, far enough out.
        curve, fitted = curve._replace(log_fixed=0.0, log_level=-math.inf), flat
    top = np.array([[log_sizes.max()], [log_sizes.max() + 1]])
    is_steeper = np.diff(curve.log_costs(top))[0] > 1
    if fitted < _CLEARLY_BETTER * proportional and (is_steeper or fitted < most_error):
        return Scaling(curve, True, fitted)
    return Scaling(None, True, proportional)


def is_data(size_bytes: Floats, beside_bytes: Floats) -> bool:
    """Whether a kind's inputs or results are what its memory is for. A lazy array's handle, or a sum, is not."""
    most_bytes = np.nan_to_num(size_bytes).max(initial=0)
    return bool(most_bytes >= max(_LEAST_DATA_BYTES, LEAST_SHARE_OF_PEAK * np.nan_to_num(beside_bytes).max(initial=0)))


def is_amount(name: str) -> bool:
    """Whether a feature counts all of an array or file, and not one side of it."""
    return bool(_AMOUNT_NAME.search(name))


def size_among(features: Sequence[Features], peaks_bytes: Floats) -> tuple[str, bool] | None:
    """The number that sets the peaks, and whether they were seen to follow it or only its name or value says so."""
    numbers = FeatureTable.of([clean(row) for row in features]).numbers
    numbers = {name: column for name, column in numbers.items() if (column > 0).all() and not COUNTER_NAME.search(name)}
    if not (is_known := peaks_bytes > 0).any():
        return None
    logs, closeness = np.log(peaks_bytes[is_known]), {}
    for name, column in numbers.items():
        values = np.log(column[is_known])
        if np.ptp(values) >= math.log(_LEAST_RANGE) and np.ptp(logs) > 0:
            closeness[name] = float(np.corrcoef(values, logs)[0, 1])
    if close := [name for name in closeness if closeness[name] >= _LEAST_CORRELATION]:
        return max(close, key=lambda name: (is_amount(name), closeness[name])), True
    largest = int(np.nanargmax(peaks_bytes))
    steady = {name: float(column[largest]) for name, column in numbers.items() if name not in closeness}
    if found := size_feature(steady, float(peaks_bytes[largest])):
        return found[0], False
    return next(((name, False) for name in steady if name.endswith(".product")), None)
