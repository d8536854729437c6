"""The look-up side of the memory model. It runs on the scheduler's loop, so it never fits, waits or changes."""

import math
from dataclasses import dataclass
from typing import Protocol

from gpuflow.models.features import Clean, Encoding, clean
from gpuflow.models.memory.formulas import Formula
from gpuflow.models.memory.margins import Margin
from gpuflow.models.memory.novelty import Combinations, Coverage
from gpuflow.models.memory.patterns import Pattern, Shape
from gpuflow.records import Features

#: A bound must fit a 64-bit column, even when it is widened.
_LARGEST_BYTES = 2**61
_LOG_LARGEST = math.log(_LARGEST_BYTES)
#: Typical errors below which a predictor is trusted more, and a formula is true and may extrapolate freely.
_SLIGHT_NOISE, _EXACT_NOISE = 0.01, 0.001
#: How far an inexact predictor may pass the largest peak within the features' ranges.
_LEEWAY = 0.1
#: A task that was cut short is given this many times what it had reached.
ROOM_AFTER_LOWER_BOUND = 2


@dataclass(frozen=True, slots=True)
class Forecast:
    """What to expect of a task that has not run yet."""

    upper_bytes: int
    likely_bytes: int
    duration_s: float | None
    #: None where steps would save little, or the run time is too unsure to place them.
    pattern: Pattern | None
    #: For a user: the predictor, the number of attempts, and any reason for uncertainty.
    basis: str


class PeakPredictor(Protocol):
    def __call__(self, row: list[float], /) -> tuple[float, float]:
        """A centre and a relative spread, on the log scale of the peaks."""


@dataclass(frozen=True, slots=True)
class Bounder:
    """A predictor with its margin."""

    predict: PeakPredictor
    margin: Margin
    basis: str
    #: A bare formula is trusted further beyond the attempts than the other predictors.
    is_formula: bool


@dataclass(frozen=True, slots=True)
class MemoryFit:
    """All that was learned from a kind's complete attempts. Peaks are on the scale log(bytes + offset)."""

    encoding: Encoding
    coverage: Coverage
    combinations: Combinations
    offset: float
    chosen: Bounder
    #: For a task that lacks one of the `required` numbers.
    plain: Bounder
    required: tuple[int, ...]
    #: The extreme peaks, a bound that ignores the features, and the chosen predictor's typical error.
    smallest: float
    largest: float
    ceiling: float
    noise: float
    run_time: Formula | None
    shape: Shape | None

    def estimate(self, features: Clean) -> tuple[float, float, float | None, str]:
        """Likely bytes, upper bytes, seconds and the basis."""
        row = self.encoding.encode(features)
        duration_s = self.run_time.value(row) if self.run_time else None
        bounder = self.chosen
        for position in self.required:
            if row[position] != row[position]:
                bounder = self.plain
        basis = bounder.basis
        if self.largest == 0:
            return 0.0, 0.0, duration_s, basis
        centre, spread = bounder.predict(row)
        uncertainty, distance = self.coverage.uncertainty(features)
        unfamiliar = 0.0 if bounder is self.plain else self.combinations.uncertainty(row)
        upper = centre + math.hypot(bounder.margin.above(centre, spread), unfamiliar)
        limit = self.largest + _LEEWAY + self._most_growth(bounder, distance)
        if self.noise > _SLIGHT_NOISE or bounder is self.plain:
            centre = min(centre, limit)
            upper = min(upper, max(self.ceiling, centre + max(self.ceiling - self.largest, self.noise, unfamiliar)))
        elif not bounder.is_formula or self.noise > _EXACT_NOISE:
            # The plain bound says little of a kind that is predicted this well, so only wild answers are held back.
            centre, upper = min(centre, limit + 1), min(upper, limit + 1.1)
        growth = self.coverage.growth(features)
        if growth != 1:
            upper += max(0.0, math.log(growth) - uncertainty)
            basis += ", scaled by size"
        elif uncertainty > 0.01:
            basis += ", extrapolating"
        likely_bytes = max(0.0, math.exp(min(centre, _LOG_LARGEST)) - self.offset) * growth
        upper_bytes = math.exp(min(upper + uncertainty, _LOG_LARGEST)) - self.offset
        return min(likely_bytes, upper_bytes), upper_bytes, duration_s, basis

    def _most_growth(self, bounder: Bounder, distance: float) -> float:
        """Above the largest peak, for a task that far beyond the ranges: at most as the square, or the cube."""
        if bounder.is_formula:
            return (2 if self.noise > _SLIGHT_NOISE else 3) * distance
        # A slope that was fitted over a narrow range can be anything. Faster than linear must have been seen.
        return max(distance, 2 * min(distance, self.largest - self.smallest))


@dataclass(frozen=True, slots=True)
class LowerBound:
    """An attempt that was cut short above what the fit expects of it."""

    features: Clean
    reached_bytes: int
    #: It warns of every task that is expected to need this much. Infinite if such tasks have been seen to finish.
    likely_bytes: float
    #: Whether it still warns of a task with its own features.
    is_told_by_features: bool

    def warns_of(self, features: Clean, likely_bytes: float) -> bool:
        return likely_bytes >= 0.99 * self.likely_bytes or (self.is_told_by_features and features == self.features)


@dataclass(frozen=True, slots=True)
class Forecaster:
    """A kind's model at one moment. Safe to use from any thread."""

    fit: MemoryFit
    lower_bounds: tuple[LowerBound, ...] = ()
    #: Above 1 while the model rests on attempts of other code.
    widening: float = 1.0
    note: str = ""

    def forecast(self, features: Features) -> Forecast:
        cleaned = clean(features)
        likely, upper, duration_s, basis = self.fit.estimate(cleaned)
        upper *= self.widening
        lower_bounds = [lower for lower in self.lower_bounds if lower.warns_of(cleaned, likely)]
        if lower_bounds:
            reached_bytes = max(lower.reached_bytes for lower in lower_bounds)
            upper = max(upper, min(ROOM_AFTER_LOWER_BOUND * reached_bytes, _LARGEST_BYTES))
            likely = max([likely, *(lower.reached_bytes for lower in lower_bounds if lower.features == cleaned)])
            likely = min(likely, upper)
            basis += ", raised after an attempt ran out of memory"
        upper_bytes = math.ceil(upper)
        shape = self.fit.shape
        pattern = shape.pattern(upper_bytes, duration_s) if shape and duration_s and not lower_bounds else None
        return Forecast(upper_bytes, round(likely), duration_s, pattern, basis + self.note)
