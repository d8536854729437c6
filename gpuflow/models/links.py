"""How long a transfer takes, from a few timed ones.

Real links are no single line of latency plus bytes over bandwidth: they switch protocols and buffers as messages grow.
"""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import PchipInterpolator

from gpuflow.errors import InputError
from gpuflow.models.arrays import Floats, medians_by_key, quantities

#: Sizes that are closer than this differ more by noise than by size, and are pooled.
_BINS_PER_DOUBLING = 4
#: A smaller rise in time than this may be noise, and shows no bandwidth.
_CLEAR_RISE = 1.1


class LinkModel:
    """Predicts the seconds of a transfer from its bytes, with a curve through the median time of each size.

    >>> LinkModel().fit([0, 1e6], [0.001, 0.002]).predict([5e5, 3e6])
    array([0.0015, 0.004 ])
    """

    def __init__(self) -> None:
        self._knots: tuple[Floats, Floats] | None = None

    def fit(self, nbytes: ArrayLike, seconds: ArrayLike) -> Self:
        """Learn from transfers of these sizes and times."""
        sizes, times = quantities(nbytes, "nbytes"), quantities(seconds, "seconds")
        if sizes.ndim != 1 or sizes.shape != times.shape:
            raise InputError(f"fit needs two lists of equal length, not the shapes {sizes.shape} and {times.shape}")
        if not sizes.size:
            raise InputError("fit needs at least one transfer")
        bins = np.round(_BINS_PER_DOUBLING * np.log2(1 + sizes))
        self._knots = medians_by_key(bins, sizes)[1], medians_by_key(bins, times)[1]
        return self

    def predict(self, nbytes: ArrayLike) -> Floats:
        """Seconds, in the shape of `nbytes`."""
        if self._knots is None:
            raise InputError("this LinkModel has learned nothing yet: call fit before predict")
        wanted = quantities(nbytes, "nbytes")
        sizes, times = self._knots
        inside = wanted.clip(sizes[0], sizes[-1])
        seconds = np.interp(inside, sizes, times)
        if len(sizes) > 2:
            # Between two probes a link may keep one bandwidth (a line) or change regime (a bend), so hedge.
            seconds = (seconds + PchipInterpolator(sizes, times)(inside)) / 2
        slopes = np.where(wanted > inside, _slope_above(sizes, times), _slope_below(sizes, times))
        return np.asarray(np.maximum(seconds + slopes * (wanted - inside), 0))


def _slope_above(sizes: Floats, times: Floats) -> float:
    """Seconds for each byte past the largest probe: the last bandwidth seen, or else as if there were no latency."""
    without_latency = times[-1] / max(sizes[-1], 1)
    clearly_smaller = np.flatnonzero((2 * sizes[:-1] <= sizes[-1]) & (_CLEAR_RISE * times[:-1] < times[-1]))
    if not clearly_smaller.size:
        return float(without_latency)
    start = clearly_smaller[-1]
    return float(min((times[-1] - times[start]) / (sizes[-1] - sizes[start]), without_latency))


def _slope_below(sizes: Floats, times: Floats) -> float:
    """Seconds saved for each byte short of the smallest probe, such that the latency is not negative."""
    if len(sizes) < 2 or not sizes[0]:
        return 0.0
    return float(np.clip((times[1] - times[0]) / (sizes[1] - sizes[0]), 0, times[0] / sizes[0]))
