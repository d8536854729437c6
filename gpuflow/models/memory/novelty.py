"""How far a task lies outside everything that its kind has shown."""

import math
import re
from collections import Counter

import numpy as np

from gpuflow.models.arrays import Floats
from gpuflow.models.features import Clean, Encoding, FeatureTable

#: While every attempt has had one size, only a name tells which number is a size and which only counts the tasks.
_SIZE_NAME = re.compile(r"bytes|size|length|elements|pixels|rows|(^|[^a-z])(n|len|[kmg]i?b)($|[^a-z])", re.IGNORECASE)
COUNTER_NAME = re.compile(r"seed|index|(^|[^a-z])(i|j|id|idx)($|[^a-z])", re.IGNORECASE)
#: A peak that is just this many times a number shows it to be a size: a few arrays of a usual type, or a unit of bytes.
_BYTES_PER_UNIT = (*(2**power * copies for power in range(5) for copies in (1, 3, 5)), 10**6, 2**20, 10**9, 2**30)
#: An input smaller than this beside the peak is not what the memory was for.
LEAST_SHARE_OF_PEAK = 1e-3
#: Margins, on the log scale, for a label and for a feature that are new.
_NEW_LABEL, _NEW_NAME = 0.35, 0.2
#: The log distance beyond a range that widens a bound. Further out, the predictor's own growth is all there is.
_FURTHEST = 1.4
#: With this many attempts, the uncertainty of a rare combination of labels has halved.
_FAMILIAR = 16


class Coverage:
    """Each feature's range so far, and how much uncertainty each step beyond it adds."""

    __slots__ = ("_labels", "_ranges", "_size")

    def __init__(self, table: FeatureTable, logs: Floats, typical_peak: float, noise: float, used: set[str]) -> None:
        """`used` names the numbers that the predictor reads, and `noise` is its typical error."""
        self._ranges: dict[str, tuple[float, float]] = {}
        self._labels: dict[str, tuple[frozenset[str], float]] = {}
        fixed = {}
        for name, column in table.numbers.items():
            values = np.unique(column[column == column])
            # A number may matter unseen if it has had few values, or if the noise could hide what it does.
            rate = 1 / len(values) ** 2 + min(2 * noise, _elasticity(column, values, logs))
            is_counter = name not in used and COUNTER_NAME.search(name)
            self._ranges[name] = (float(values[-1]), 0.0 if is_counter else min(1, rate))
            if len(values) == 1 and values[0] > 0:
                fixed[name] = float(values[0])
        for name, labels in table.labels.items():
            counts = Counter(label for label in labels if label is not None)
            # Where most labels occur once, a new one is no news.
            repeated = 1 - sum(count == 1 for count in counts.values()) / (counts.total() + 1)
            rate = (1 / len(counts) ** 2 + min(1, 2 * noise)) * repeated
            self._labels[name] = (frozenset(counts), _NEW_LABEL * min(1, rate))
        self._size = None if used else size_feature(fixed, typical_peak)

    def growth(self, features: Clean) -> float:
        """The task's size over that of the past tasks, if they were all of one size. Otherwise 1."""
        if self._size is None:
            return 1.0
        name, past, power = self._size
        value = features.get(name)
        return (value / past) ** power if isinstance(value, float) and value > 0 else 1.0

    def uncertainty(self, features: Clean) -> tuple[float, float]:
        """The log of the factor by which to widen the bound, and the log distance beyond the ranges."""
        uncertainties, distance = [0.0], 0.0
        for name, value in features.items():
            if isinstance(value, str):
                labels, uncertainty = self._labels.get(name) or ((), _NEW_NAME)
                if value not in labels:
                    uncertainties.append(uncertainty)
            elif (known := self._ranges.get(name)) is None:
                uncertainties.append(_NEW_NAME)
            elif value > known[0]:
                beyond = math.log(value / known[0]) if known[0] > 0 else math.log(2)
                uncertainties.append(min(beyond, _FURTHEST) * known[1])
                distance += beyond
        return max(uncertainties), distance


class Combinations:
    """Labels interact. A predictor that fits every task so far may still be wrong for a combination seldom seen."""

    __slots__ = ("_first_flag", "_if_new", "_uncertainties")

    def __init__(self, encoding: Encoding, logs: Floats) -> None:
        self._first_flag = encoding.count_of_numbers
        peaks: dict[tuple[float, ...], set[float]] = {}
        for flags, peak in zip(encoding.matrix[:, self._first_flag :].tolist(), logs.tolist(), strict=True):
            peaks.setdefault(tuple(flags), set()).add(peak)
        strangeness = 2 * _FAMILIAR / (_FAMILIAR + len(logs))
        self._if_new = min(1.0, float(logs.std())) * strangeness if len(peaks) > 1 else 0.0
        self._uncertainties = {flags: self._if_new / (1 + len(distinct)) for flags, distinct in peaks.items()}

    def uncertainty(self, row: list[float]) -> float:
        return self._uncertainties.get(tuple(row[self._first_flag :]), self._if_new)


def _elasticity(column: Floats, values: Floats, logs: Floats) -> float:
    """The power of a number that the largest peak followed over the top third of its `values`. 0 on a plateau."""
    start, top = float(values[len(values) * 2 // 3 - 1]), float(values[-1])
    if len(values) < 3 or start <= 0:
        return 1.0
    return float(logs[column <= top].max() - logs[column <= start].max()) / (math.log(top / start) + 1e-12)


def size_feature(fixed: dict[str, float], peak: float) -> tuple[str, float, int] | None:
    """The feature that plainly measures the task's size, its value, and the power of it that the peak follows."""
    candidates = {name: value for name, value in fixed.items() if not COUNTER_NAME.search(name)}
    largest_first = sorted(candidates, key=candidates.__getitem__, reverse=True)
    for power in (1, 2, 3):
        for name in largest_first:
            ratio = peak / candidates[name] ** power
            if candidates[name] > 1 and any(0.999 <= ratio / unit <= 1.005 for unit in _BYTES_PER_UNIT):
                return name, candidates[name], power
    for name in largest_first:
        is_trifle = "bytes" in name and candidates[name] < LEAST_SHARE_OF_PEAK * peak
        if _SIZE_NAME.search(name) and not is_trifle:
            return name, candidates[name], 1
    return None
