"""Measurements as arrays."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuflow.errors import InputError

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]


def quantities(values: ArrayLike, name: str) -> Floats:
    """`values` as an array of the same shape, if all are finite and none is negative."""
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    bad = np.flatnonzero(~np.isfinite(array) | (array < 0))
    if bad.size:
        raise InputError(f"{name} must be finite and 0 or more, but entry {bad[0]} is {array.flat[bad[0]]}")
    return array


def medians_by_key(keys: Floats, values: Floats) -> tuple[Floats, Floats]:
    """The distinct keys (numbers or rows) in order, and the median of the values of each."""
    distinct, group, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    ordered = values[np.lexsort((values, group.ravel()))]
    starts = np.cumsum(counts) - counts
    return distinct, ordered[starts + (counts - 1) // 2] / 2 + ordered[starts + counts // 2] / 2
