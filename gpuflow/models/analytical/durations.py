"""How long one kind's tasks take: the roofline's answer, corrected by the attempts that were recorded.

The roofline knows the device, such as the size at which its caches stop helping. The attempts know the task, such as
how often it passes over its data. So the hybrid reaches sizes and devices that no attempt has seen.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from gpuflow.models.analytical.extrapolation import Point, grown_s
from gpuflow.models.analytical.hardware import Hardware, Way, object_in
from gpuflow.records import Features, Row

#: A task may declare its arithmetic and its memory traffic as features with these names.
FLOPS, TRAFFIC = "flops", "traffic_bytes"

#: The feature that stands for all those that say the size. No argument can have this name.
_SIZE = "(size)"
#: The latest attempts, and distinct sets of features among them, that are read. A fit then takes about a second.
_MOST_ATTEMPTS, _MOST_DISTINCT = 2000, 200
#: A feature whose logarithm follows that of the size this closely only says the size again.
_SAME_AS_SIZE = 0.995
#: Growth is judged at these shares of the largest size. Smaller sizes show mostly overhead.
_GROWTH_SHARES = (0.25, 0.5, 1.0)
#: The noise that matters to growth is that of this many largest sizes.
_SCATTER_ROWS = 12
#: Means add up to a graph's time, which medians do not. But compiling is no part of it, so no attempt counts for more
#: than this many medians.
_LONGEST_COUNTED = 10.0


class Duration(NamedTuple):
    seconds: float
    way: Way
    basis: str


class DurationModel:
    """`hardware` is the device on which the attempts ran. With no attempts it gives the roofline itself."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._attempt_count = 0
        self._traffic: Callable[[Features], float] | None = None
        self._features: list[Features] = []

    def fit(self, attempts: Iterable[Row]) -> Self:
        """Learn from one kind's rows of `attempts`, oldest first: their status, features, duration and peak."""
        rows = [row for row in attempts if row.get("status", "ok") == "ok" and _is_positive(row.get("duration_s"))]
        rows = rows[-_MOST_ATTEMPTS:]
        self._attempt_count, self._traffic, self._features = len(rows), None, []
        if not rows:
            return self
        groups: dict[frozenset[tuple[str, float | str]], list[Row]] = {}
        for row in rows:
            key = frozenset(_clean(object_in(row.get("features"))).items())
            groups[key] = groups.pop(key, [])
            groups[key].append(row)
        recent = list(groups.items())[-_MOST_DISTINCT:]
        features: list[Features] = [dict(key) for key, _ in recent]
        peaks = [max((row.get("peak_bytes") or 0) for row in group) for _, group in recent]
        traffic = [_number(row, "input_bytes") + peak for row, peak in zip(features, peaks, strict=True)]
        if all(traffic):
            self._traffic = _learned_by_size(features, traffic)

        self._features = features
        self._counts_flops = all(_number(row, FLOPS) for row in features)
        points = [self._point(row) for row in features]
        self._least, self._top = min(points), max(points)
        nearest = (
            min(points, key=lambda p: abs(math.log(p.size / self._top.size / share))) for share in _GROWTH_SHARES
        )
        self._milestones = list({point.size: point for point in nearest}.values())
        self._size_names = self._restatements_of_size(features, [point.size for point in points])
        restated = [self._restated(row, point) for row, point in zip(features, points, strict=True)]
        seconds = [_mean_s([row["duration_s"] for row in group]) for _, group in recent]
        self._seconds = _learned(restated, seconds)
        largest = sorted(range(len(points)), key=points.__getitem__)[-_SCATTER_ROWS:]
        errors = [math.log(max(self._seconds(restated[index]), 1e-9) / seconds[index]) for index in largest]
        self._scatter = math.sqrt(np.mean(np.square(errors)))
        return self

    def predict(self, features: Features, on: Hardware | None = None) -> Duration | None:
        """On the attempts' own device, or on another. None if there are no attempts and the features give no size."""
        features, hardware = self._completed(_clean(features)), on or self._hardware
        way = hardware.curves["memory"].way
        rates = "typical rates" if hardware.model is None else "stated rates" if way == "subjective" else "calibration"
        source = f"{rates} of {hardware.model or f'a {hardware.backend} device'}"
        traffic_bytes = self._traffic_bytes(features)
        roofline_s = _roofline_s(hardware, features, traffic_bytes)
        if not self._attempt_count:
            has_size = traffic_bytes or _number(features, FLOPS)
            return Duration(roofline_s, way, f"{source}, for one pass over the data") if has_size else None
        seconds = self._corrected_s(features) * roofline_s / _roofline_s(self._hardware, features, traffic_bytes)
        attempts = f"{self._attempt_count:,} attempt{'s' * (self._attempt_count > 1)}"
        return Duration(seconds, "hybrid", f"{source}, corrected by {attempts}")

    def _completed(self, features: Features) -> Features:
        """A person gives `n`, and not the bytes that follow from it. Those are learned from what was given."""
        if not self._features:
            return features
        features = {name: value for name, value in features.items() if any(name in row for row in self._features)}
        completed, latest = dict(features), self._features[-1]
        wanted = [name for name in ("input_bytes", FLOPS, TRAFFIC) if name in latest]
        if "input_bytes" not in wanted:
            wanted += [name for name in latest if name.endswith(("bytes", ".product", ".itemsize"))]
        for name in wanted:
            rows = [row for row in self._features if _number(row, name)] if name not in completed else []
            if rows:
                given = [{key: row[key] for key in features if key in row} for row in rows]
                completed[name] = _learned_by_size(given, [_number(row, name) for row in rows])(features)
        return completed

    def _corrected_s(self, features: Features) -> float:
        def learned_s(point: Point) -> float:
            return max(self._seconds(self._restated(features, point)), 1e-9)

        wanted = self._point(features)
        if wanted.size > self._top.size:
            return grown_s([(point, learned_s(point)) for point in self._milestones], wanted, self._scatter)
        if wanted.size < self._least.size:
            return learned_s(self._least) * wanted.roofline_s / self._least.roofline_s
        return learned_s(wanted)

    def _point(self, features: Features) -> Point:
        traffic_bytes = self._traffic_bytes(features)
        roofline_s = _roofline_s(self._hardware, features, traffic_bytes)
        return Point(roofline_s if self._counts_flops else max(traffic_bytes, 1.0), roofline_s)

    def _traffic_bytes(self, features: Features) -> float:
        """What the task reads and allocates. Until that is measured, a result as large as the input."""
        if declared := _number(features, TRAFFIC):
            return declared
        return 2 * _size(features) if self._traffic is None else self._traffic(features)

    def _restatements_of_size(self, features: Sequence[Features], sizes: Sequence[float]) -> set[str]:
        """The features that set the size or follow it. Learned beside it, they would count its growth twice."""
        names, largest = set(), features[int(np.argmax(sizes))]
        for name in {name for row in features for name in row if not name.endswith("itemsize")}:
            values = [_number(row, name) for row in features]
            if name == FLOPS or name.endswith(("bytes", ".product")) or "shape." in name:
                names.add(name)
            elif 0 < min(values) < max(values) and min(sizes) < max(sizes):
                ends = [self._point({**largest, name: value}).size for value in (min(values), max(values))]
                if ends[1] > 1.25 * ends[0] or np.corrcoef(np.log(values), np.log(sizes))[0, 1] >= _SAME_AS_SIZE:
                    names.add(name)
        return names

    def _restated(self, features: Features, point: Point) -> Features:
        return {**{name: value for name, value in features.items() if name not in self._size_names}, _SIZE: point.size}


def _roofline_s(hardware: Hardware, features: Features, traffic_bytes: float) -> float:
    double = any(name.endswith(".itemsize") and _number(features, name) >= 8 for name in features)
    return max(hardware.compute_s(traffic_bytes, _number(features, FLOPS), double=double), 1e-9)


def _mean_s(seconds: Sequence[float]) -> float:
    return float(np.minimum(seconds, _LONGEST_COUNTED * np.quantile(seconds, 0.5, method="lower")).mean())


def _learned(features: Sequence[Features], values: Sequence[float]) -> Callable[[Features], float]:
    if max(values) <= 1.01 * min(values):
        constant = float(np.median(values))
        return lambda _: constant
    from gpuflow.models.cost import CostModel

    model = CostModel().fit(features, values)
    return lambda row: float(model.predict([row])[0])


def _learned_by_size(features: Sequence[Features], amounts: Sequence[float]) -> Callable[[Features], float]:
    """As multiples of the size, so that one size seen is enough to know others."""
    multiple = _learned(features, [amount / (_size(row) or 1) for row, amount in zip(features, amounts, strict=True)])
    return lambda row: multiple(row) * (_size(row) or 1)


def _size(features: Features) -> float:
    """The bytes of the inputs, or else of the largest array that the arguments describe. 0 if they describe none."""
    if input_bytes := _number(features, "input_bytes"):
        return input_bytes
    itemsize = max((_number(features, name) for name in features if name.endswith(".itemsize")), default=8)
    sizes = [_number(features, name) for name in features if name.endswith((".bytes", "_bytes"))]
    return max([0, *sizes, *(itemsize * _number(features, name) for name in features if name.endswith(".product"))])


def _clean(features: Features) -> Features:
    return {
        name: value
        for name, value in features.items()
        if isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 1e100)
    }


def _number(features: Features, name: str) -> float:
    value = features.get(name, 0.0)
    return 0.0 if isinstance(value, str) else max(float(value), 0.0)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
