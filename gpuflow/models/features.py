"""From the features of tasks or configurations, whatever they hold, to columns of numbers. Every model reads these."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np

from gpuflow.errors import InputError
from gpuflow.models.arrays import Floats
from gpuflow.records import Features

#: Features in which every value is a string or a float of moderate size.
Clean: TypeAlias = dict[str, float | str]
#: A number's name, (name, label) for "has this label", or (name, None) for "has no number of this name".
Column: TypeAlias = str | tuple[str, str | None]

#: These bound the work of a fit. Rarer names are ignored, and rarer labels pass for a label never seen.
_MAX_NAMES, _MAX_LABELS_PER_NAME = 512, 64
#: The columns that a target selects. They bound the work of a prediction, which runs on the scheduler's loop.
_SELECTED_NUMBERS, _SELECTED_FLAGS = 12, 32
#: Products of several features, squared, must stay finite and above zero.
_SMALLEST, _LARGEST = 1e-12, 1e18
#: Rows that a person gives are taken as they are, so long as a product of two features does not overflow.
_LARGEST_GIVEN = 1e100
#: The first two only spare most values the slow check for an abstract class.
NUMBER_TYPES = (float, int, Real, np.bool_)
#: Logarithms that vary less than this show only rounding, which must not be scaled up.
_LEAST_SPREAD = 1e-3
#: Pairs grow with the square of the features, so only those with the most distinct values are paired.
_MAX_DERIVED_FROM = 8
#: No hardware cares whether a number divides by more than this.
_MAX_ALIGNMENT = 1024


def clean(features: Mapping[str, Any]) -> Clean:
    """A task's features without the values that say nothing: NaN, infinities, None and containers."""
    kept: Clean = {}
    for name, value in islice(features.items(), _MAX_NAMES):
        if type(value) is float and type(name) is str and _SMALLEST < value < _LARGEST:  # the usual case, made fast
            kept[name] = value
        elif isinstance(value, str):
            kept[str(name)] = value if type(value) is str else str(value)
        elif isinstance(value, NUMBER_TYPES):
            number: Any = value
            if _SMALLEST < number < _LARGEST:
                kept[str(name)] = float(number)
            elif -math.inf < number < math.inf:
                size = float(min(abs(number), _LARGEST)) if abs(number) > _SMALLEST else 0.0
                kept[str(name)] = -size if number < 0 else size
    return kept


def checked_rows(rows: Iterable[Features]) -> list[Clean]:
    """As `clean`, for rows that a person gave: None and NaN are missing values, and anything else odd is an error."""
    if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
        raise InputError(f"expected a list of rows such as [{{'size': 1024}}], not a {type(rows).__name__}")
    return [_checked_row(row, index) for index, row in enumerate(rows)]


def _checked_row(row: object, index: int) -> Clean:
    if not isinstance(row, Mapping):
        raise InputError(f"row {index} must map names to numbers or labels, but it is a {type(row).__name__}")
    checked: Clean = {}
    for name, value in row.items():
        number: Any = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, str):
            checked[str(name)] = str(value)
        elif isinstance(value, NUMBER_TYPES) and abs(number) <= _LARGEST_GIVEN:
            checked[str(name)] = float(number)
        elif value is not None and not (isinstance(value, NUMBER_TYPES) and number != number):
            raise InputError(
                f"feature {name!r} of row {index} must be a label or a number up to {_LARGEST_GIVEN:g}, "
                f"not {value!r:.60}"
            )
    return checked


@dataclass(frozen=True, slots=True)
class FeatureTable:
    """Rows of features, by name."""

    #: NaN where a row has no such number.
    numbers: dict[str, Floats]
    labels: dict[str, list[str | None]]
    length: int

    @classmethod
    def of(cls, rows: Sequence[Clean]) -> Self:
        numbers, labels = {}, {}
        commonest = Counter(chain.from_iterable(rows)).most_common(_MAX_NAMES)
        for name in sorted(name for name, _ in commonest):
            values = [row.get(name, math.nan) for row in rows]
            if str in set(map(type, values)):
                labels[name] = [value if isinstance(value, str) else None for value in values]
                values = [math.nan if isinstance(value, str) else value for value in values]
            column = np.array(values, float)
            if not np.isnan(column).all():
                numbers[name] = column
        return cls(numbers, labels, len(rows))


class Encoding:
    """The columns that vary in a table: `count_of_numbers` numbers, then flags of 0 or 1.

    A *matrix* holds the values as they were given, with NaN for a missing number. Sizes and costs multiply, so most
    models read its `logarithms`, or its `points`, in which each number's logarithm has mean 0 and deviation 1.
    """

    def __init__(self, table: FeatureTable, target: Floats | None = None) -> None:
        """With a `target` for each row, only the columns that follow it most closely are kept.

        Identifiers are then dropped, and a number that is only ever 0 or 1 counts among the flags.
        """
        numbers: dict[Column, Floats] = {}
        flags: dict[Column, Floats] = {}
        for name, column in table.numbers.items():
            flags[name, None] = np.isnan(column).astype(float)
            if np.fmin.reduce(column) < np.fmax.reduce(column):
                is_switch = target is not None and bool(((column == 0) | (column == 1)).all())
                (flags if is_switch else numbers)[name] = column
        for name, labels in table.labels.items():
            counts = Counter(label for label in labels if label is not None)
            is_identifier = len(counts) > max(4, table.length // 2) or len(counts) == table.length > 2
            if target is None or not is_identifier:
                as_array = np.array(labels, object)
                for label in sorted(counts, key=lambda label: (-counts[label], label))[:_MAX_LABELS_PER_NAME]:
                    flags[name, label] = (as_array == label).astype(float)
        flags = {key: flag for key, flag in flags.items() if 0 < flag.sum() < len(flag)}
        if target is not None:
            numbers, flags = _closest(numbers, target, _SELECTED_NUMBERS), _closest(flags, target, _SELECTED_FLAGS)

        self.columns = (*numbers, *flags)
        self.count_of_numbers = len(numbers)
        #: Of the table's own rows.
        self.matrix: Floats = np.reshape([*numbers.values(), *flags.values()], (len(self.columns), table.length)).T
        self._scales = [_LogScale.of(column) for column in numbers.values()]
        self._blank = [math.nan] * len(numbers) + [0.0] * len(flags)
        self._numbers: list[tuple[str, int]] = []
        self._labels: dict[str, dict[float | str, int]] = {}
        self._flag_of_absence: list[tuple[str, int]] = []
        for position, key in enumerate(self.columns):
            if isinstance(key, str):
                self._numbers.append((key, position))
            elif key[1] is None:
                self._flag_of_absence.append((key[0], position))
            else:
                self._labels.setdefault(key[0], {})[key[1]] = position

    def encode(self, features: Clean) -> list[float]:
        """One row of a matrix."""
        row = self._blank.copy()
        for name, position in self._numbers:
            if type(value := features.get(name)) is float:
                row[position] = value
        for name, position_of_label in self._labels.items():
            if (flag := position_of_label.get(features.get(name, math.nan))) is not None:
                row[flag] = 1.0
        for name, position in self._flag_of_absence:
            row[position] = float(not isinstance(features.get(name), float))
        return row

    def filled(self, matrix: Floats) -> Floats:
        """A missing number becomes the typical one, and one that has no logarithm the least."""
        filled = matrix.copy()
        for column, scale in zip(filled.T, self._scales, strict=False):
            column[np.isnan(column)] = scale.typical
            if scale.least > 0:
                column[column <= 0] = scale.least
        return filled

    def logarithms(self, matrix: Floats) -> Floats:
        logs = self.filled(matrix)
        for column, scale in zip(logs.T, self._scales, strict=False):
            column[:] = _logarithms(column, scale.least, scale.unit)
        return logs

    def points(self, matrix: Floats) -> Floats:
        points = self.logarithms(matrix)
        for column, scale in zip(points.T, self._scales, strict=False):
            column[:] = (column - scale.centre) / scale.spread
        return points

    def point(self, row: list[float]) -> list[float]:
        """`points` for one row, in a tenth of the time that arrays would take."""
        point = row.copy()
        for position, scale in enumerate(self._scales):
            value = row[position] if row[position] == row[position] else scale.typical
            log = math.log(value if value > 0 else scale.least) if scale.least > 0 else math.asinh(value / scale.unit)
            point[position] = (log - scale.centre) / scale.spread
        return point

    def is_positive(self, position: int) -> bool:
        """Whether that column is a number that has true logarithms."""
        return position < self.count_of_numbers and self._scales[position].least > 0

    def describe(self, position: int) -> str:
        column = self.columns[position]
        if isinstance(column, str):
            return column
        return f"[no {column[0]}]" if column[1] is None else f"[{column[0]}={column[1]}]"


@dataclass(frozen=True, slots=True)
class _LogScale:
    least: float
    typical: float
    #: With zero or less among the values, asinh(value / unit) stands for the logarithm.
    unit: float
    centre: float
    spread: float

    @classmethod
    def of(cls, column: Floats) -> Self:
        values = np.sort(column[column == column])
        least, unit = float(values[0]), max(float(np.abs(values[values != 0]).min()) / 2, 1 / _LARGEST_GIVEN)
        logs = _logarithms(values, least, unit)
        return cls(least, float(values[len(values) // 2]), unit, float(logs.mean()), float(logs.std()) + _LEAST_SPREAD)


def _logarithms(values: Floats, least: float, unit: float) -> Floats:
    return np.log(values) if least > 0 else np.arcsinh(values / unit)


def _closest(columns: dict[Column, Floats], target: Floats, limit: int) -> dict[Column, Floats]:
    """Distinct columns, those whose order follows the target most closely first."""
    distinct = {column.tobytes(): key for key, column in reversed(columns.items())}
    keys = list(distinct.values())[::-1]
    if len(keys) > 1:
        values = np.arcsinh(np.nan_to_num(np.array([columns[key] for key in keys])))
        values -= values.mean(axis=1, keepdims=True)
        strength = np.abs(values @ (target - target.mean())) / (np.linalg.norm(values, axis=1) + 1e-300)
        keys = [keys[position] for position in np.argsort(-strength, kind="stable")[:limit]]
    return {key: columns[key] for key in keys}


def standardised(rows: Sequence[Features]) -> Floats:
    """A column of mean 0 and deviation 1 for each number that varies, and for each label that several rows share."""
    encoding = Encoding(FeatureTable.of([clean(row) for row in rows]))
    logs = encoding.logarithms(encoding.matrix)
    kept = [
        (column - column.mean()) / column.std()
        for key, column in zip(encoding.columns, logs.T, strict=True)
        if column.std() > 1e-9 and (isinstance(key, str) or (key[1] is not None and column.sum() > 1))
    ]
    return np.reshape(kept, (len(kept), len(rows))).T


class DerivedColumns:
    """What hardware answers to, though no single parameter shows it.

    Those are products (threads in a block), ratios (work for each thread) and powers of two (alignment). They come
    from the values alone, never from a feature's name.
    """

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        values = encoding.filled(encoding.matrix)
        positive = filter(encoding.is_positive, range(encoding.count_of_numbers))
        self._paired = sorted(positive, key=lambda position: -len(np.unique(values[:, position])))[:_MAX_DERIVED_FROM]
        self._counts = [position for position in self._paired if not (values[:, position] % 1).any()]
        derived = self._unscaled(values)
        self._kept = derived.std(axis=0) > _LEAST_SPREAD
        self._centres, self._spreads = derived.mean(axis=0)[self._kept], derived.std(axis=0)[self._kept]

    def points(self, matrix: Floats) -> Floats:
        """The encoding's own points, and after them the derived columns, on the same scale."""
        derived = self._unscaled(self._encoding.filled(matrix))[:, self._kept]
        return np.hstack([self._encoding.points(matrix), (derived - self._centres) / self._spreads])

    def _unscaled(self, values: Floats) -> Floats:
        columns = []
        for first, second in combinations(np.log(values[:, self._paired]).T, 2):
            columns += [first + second, first - second]
        for counts in values[:, self._counts].round().T:
            halvings = np.log2(np.gcd((counts % _MAX_ALIGNMENT).astype(np.int64), _MAX_ALIGNMENT))
            columns += [halvings, np.frexp(counts)[0] == 0.5]
        return np.array(columns, float).reshape(len(columns), len(values)).T
