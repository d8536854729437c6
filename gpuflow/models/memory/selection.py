"""One fit of a kind's recent attempts: try the predictors, keep the cheapest, and add run time and pattern."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gpuflow.models.arrays import Floats
from gpuflow.models.features import Clean, Column, Encoding, FeatureTable
from gpuflow.models.memory.forecaster import Bounder, MemoryFit, PeakPredictor
from gpuflow.models.memory.formulas import Formula, fit_formula
from gpuflow.models.memory.margins import HeldOut, fit_margin, recency, reserved_byte_s
from gpuflow.models.memory.novelty import Combinations, Coverage
from gpuflow.models.memory.patterns import MAX_CURVES, Shape, fit_shape

if TYPE_CHECKING:
    from gpuflow.models.gaussian import GaussianProcess

#: A prediction works out every term of the formulas for the peak and the run time, so each has few.
_PEAK_TERMS, _TIME_TERMS = 8, 3
#: Run times are noisier than peaks, and follow the machine's load, so only the latest are used.
_TIMED_ROWS = 128
#: The fewest attempts in which similar tasks show anything, and in which a formula's errors have a shape of their own.
_LEAST_FOR_SIMILAR, _LEAST_FOR_CORRECTION = 5, 64
#: A predictor whose errors are nearly all below this leaves nothing for a costlier one to gain.
_GOOD_ENOUGH = 0.005
#: A Gaussian process is tuned briefly and on the latest rows, as each fit carries on from the one before.
_TUNING_ROWS, _FIRST_EVALUATIONS, _LATER_EVALUATIONS = 192, 20, 8
#: More would take most of the time of a prediction.
_VARIANCE_ROWS = 96
#: Of the least peak, what is taken to be held by every task, as a CUDA context is. The rest must stay above zero.
_FIXED_SHARE = 0.9
#: Above the largest peak. More would cost each task more than a miss costs one.
_MOST_ROOM = math.log(2)

#: Attempts that show a new level. Low bounds cost more than high ones, so a rise is believed sooner than a fall.
LEAST_AFTER_RISE, LEAST_AFTER_FALL = 4, 20
#: A smaller shift of level is not worth the attempts that would be forgotten.
LEAST_SHIFT = 0.03
#: In standard errors. It is high because the best of all splits is tested, at every fit.
_SIGNIFICANCE = 8


@dataclass(frozen=True, slots=True)
class Example:
    """An observation, as it is kept for fitting."""

    features: Clean
    peak_bytes: float
    duration_s: float | None
    curve: Floats | None


class _Candidate:
    """A predictor with its margin, and the errors and bounds that it would have had on the recent attempts."""

    def __init__(
        self, predict: PeakPredictor, name: str, positions: set[int], held_out: HeldOut, logs: Floats, risk: float
    ) -> None:
        margin, basis = fit_margin(held_out, logs, risk), f"{name}, {len(logs)} attempt{'s' * (len(logs) > 1)}"
        self.bounder = Bounder(predict, margin, basis, isinstance(predict, _ByFormula))
        #: The columns that it reads.
        self.positions = positions
        self.errors = logs - held_out.centres
        self.bounds = held_out.centres + margin.above_each(held_out.centres, held_out.spreads)


class ModelSelection:
    """Fits one history again and again, and keeps what one fit can pass on to the next."""

    def __init__(self, risk: float) -> None:
        self._risk = risk
        self._of_peaks, self._of_errors = _WarmStart(), _WarmStart()

    def fit(self, attempts: Sequence[Example]) -> tuple[MemoryFit, int]:
        """The fit, and how many of the latest attempts it rests on. The rest were outdated by a drift."""
        for may_forget in (True, True, False):
            table = FeatureTable.of([attempt.features for attempt in attempts])
            if may_forget and (current := _attempts_since_new_features(table)):
                attempts = attempts[-current:]
                continue
            peaks = np.array([attempt.peak_bytes for attempt in attempts])
            positive = np.sort(peaks[peaks > 0])
            # The offset lets a peak of 0 onto the log scale without making it an outlier beyond all others.
            offset = max(1.0, float(positive[len(positive) // 4]) / 100) if len(positive) else 1.0
            logs = np.log(peaks + offset)
            encoding = Encoding(table, logs)
            durations = np.array([attempt.duration_s for attempt in attempts], float)
            candidates = self._candidates(encoding, peaks, offset)
            chosen = _cheapest(candidates, logs, durations)
            if not may_forget or not (current := _attempts_since_shift(chosen.errors)):
                break
            attempts = attempts[-current:]

        plain = candidates[0]
        noise = float(np.sqrt(np.square(chosen.errors).mean()))
        used = {column for position in chosen.positions if isinstance(column := encoding.columns[position], str)}
        required = tuple(
            position for position in sorted(chosen.positions) if not np.isnan(encoding.matrix[:, position]).any()
        )
        largest = float(logs.max())
        room = max(float(plain.bounds[0]) - largest, plain.bounder.margin.above(plain.bounder.margin.lowest, 0.0))
        run_time, expected = _fit_run_time(encoding, durations)
        fit = MemoryFit(
            encoding=encoding,
            coverage=Coverage(table, logs, float(np.median(peaks)), noise, used),
            combinations=Combinations(encoding, logs),
            offset=offset,
            chosen=chosen.bounder,
            plain=plain.bounder,
            required=required,
            smallest=float(logs.min()),
            largest=largest,
            ceiling=largest + min(room, _MOST_ROOM),
            noise=noise,
            run_time=run_time,
            shape=_fit_shape(attempts, durations, expected, np.exp(np.minimum(chosen.bounds, 50)) - offset),
        )
        return fit, len(attempts)

    def _candidates(self, encoding: Encoding, peaks: Floats, offset: float) -> list[_Candidate]:
        """The plainest first. Costlier predictors are fitted only while errors remain."""
        logs, count, candidates = np.log(peaks + offset), len(peaks), []

        def add(predict: PeakPredictor, name: str, positions: set[int], held_out: HeldOut) -> None:
            candidates.append(_Candidate(predict, name, positions, held_out, logs, self._risk))

        median, ones = float(np.sort(logs)[count // 2]), np.ones(count)
        add(_Constant(median), "largest peaks", set(), HeldOut(median * ones, ones))
        if not encoding.columns or np.ptp(peaks) == 0:
            return candidates

        formula, values, leverages = fit_formula(encoding.matrix, encoding.count_of_numbers, peaks, _PEAK_TERMS)
        # Stores hold this basis, so it keeps its word for a formula.
        centres, name = np.log(values + offset), f"law in {formula.describe(encoding)}"
        choices = sum(1 + len(term) for term in formula.terms if term)
        optimism = math.exp(min(2.0, choices / max(1, count - len(formula.terms)) / 2))
        if positions := formula.positions():
            add(_ByFormula(formula, offset), name, positions, HeldOut(centres, np.sqrt(1 + leverages), optimism))
        if count < _LEAST_FOR_SIMILAR or np.sort(np.abs(logs - centres))[count * 19 // 20] < _GOOD_ENOUGH:
            return candidates

        everything = set(range(len(encoding.columns)))
        similar, means, spreads = self._of_peaks.fit(encoding, logs)
        add(similar, "similar tasks", everything, HeldOut(means, spreads, 1 + (len(everything) - 1) / count))
        if positions and count >= _LEAST_FOR_CORRECTION:
            fixed_bytes = float(peaks.min()) * _FIXED_SHARE
            shares = 1 - fixed_bytes / np.maximum(values + offset, fixed_bytes / _FIXED_SHARE)
            similar, means, spreads = self._of_errors.fit(encoding, (logs - centres) / shares)
            corrected = _ByCorrectedFormula(formula, offset, similar, fixed_bytes)
            held_out = HeldOut(centres + shares * means, shares * spreads, optimism)
            add(corrected, f"{name}, corrected by similar tasks", everything, held_out)
        return candidates


@dataclass(frozen=True, slots=True)
class _Constant:
    centre: float

    def __call__(self, row: list[float]) -> tuple[float, float]:
        return self.centre, 1.0


@dataclass(frozen=True, slots=True)
class _ByFormula:
    formula: Formula
    offset: float

    def __call__(self, row: list[float]) -> tuple[float, float]:
        value, leverage = self.formula.value_and_leverage(row)
        return math.log(value + self.offset), math.sqrt(1 + leverage)


@dataclass(frozen=True, slots=True)
class _BySimilarTasks:
    encoding: Encoding
    process: "GaussianProcess"

    def __call__(self, row: list[float]) -> tuple[float, float]:
        return self.process.predict_one(self.encoding.point(row))


@dataclass(frozen=True, slots=True)
class _ByCorrectedFormula:
    formula: Formula
    offset: float
    correction: _BySimilarTasks
    #: What every task holds. Only the rest is corrected.
    fixed_bytes: float

    def __call__(self, row: list[float]) -> tuple[float, float]:
        value = self.formula.value(row) + self.offset
        correction, spread = self.correction(row)
        share = 1 - self.fixed_bytes / max(value, self.fixed_bytes / _FIXED_SHARE)
        return math.log(value) + share * correction, share * spread


class _WarmStart:
    """Fits Gaussian processes, each from the settings of the last. Those go by name, as columns come and go."""

    def __init__(self) -> None:
        self._log_settings: dict[tuple[str, Column], float] = {}

    def fit(self, encoding: Encoding, values: Floats) -> tuple[_BySimilarTasks, Floats, Floats]:
        """The predictor, and the mean and deviation that it would have given each row without that row."""
        # SciPy takes half a second to load, which a run of exact formulas is spared.
        from gpuflow.models.gaussian import PEAKS, GaussianProcess

        ordered = np.sort(values)
        low, high = ordered[len(ordered) // 10], ordered[-1 - len(ordered) // 10]
        tamed = np.clip(values, low - (high - low), high + (high - low))
        names: list[tuple[str, Column]] = [("amplitude", ""), ("noise", "")]
        names += [(role, column) for role in ("nearness", "slope") for column in encoding.columns]
        process = GaussianProcess(
            encoding.points(encoding.matrix)[::-1],
            tamed[::-1],
            PEAKS,
            start=np.array([self._log_settings.get(name, math.nan) for name in names]),
            evaluations=_LATER_EVALUATIONS if self._log_settings else _FIRST_EVALUATIONS,
            tuning_rows=_TUNING_ROWS,
            variance_rows=_VARIANCE_ROWS,
        )
        self._log_settings = dict(zip(names, process.log_settings.tolist(), strict=True))
        means, deviations = tamed - process.held_out_errors[::-1], process.held_out_deviations[::-1]
        return _BySimilarTasks(encoding, process), means, deviations


def _cheapest(candidates: list[_Candidate], logs: Floats, durations: Floats) -> _Candidate:
    weights = recency(len(logs)) * (1.0 if np.isnan(durations).any() else durations + 1e-9)
    # A wild held-out prediction would never be used: a forecast holds it near the plain bound.
    cap = max(candidates[0].bounds[0], logs.max()) + 1.0
    return min(candidates, key=lambda candidate: reserved_byte_s(np.minimum(candidate.bounds, cap), logs, weights))


def _fit_run_time(encoding: Encoding, durations: Floats) -> tuple[Formula | None, Floats]:
    """The formula, and each attempt's expected seconds: NaN where it was not used."""
    expected = np.full(len(durations), math.nan)
    timed = np.flatnonzero(durations == durations)[-_TIMED_ROWS:]
    if not len(timed):
        return None, expected
    formula, expected[timed], _ = fit_formula(
        encoding.matrix[timed], encoding.count_of_numbers, durations[timed], _TIME_TERMS
    )
    return formula, expected


def _fit_shape(attempts: Sequence[Example], durations: Floats, expected: Floats, bounds: Floats) -> Shape | None:
    latest = range(-min(len(attempts), MAX_CURVES), 0)
    curves = {row: curve for row in latest if (curve := attempts[row].curve) is not None and expected[row] >= 0}
    rows = list(curves)
    return fit_shape(list(curves.values()), durations[rows], expected[rows], bounds[rows]) if rows else None


def _attempts_since_shift(errors: Floats) -> int | None:
    """How many of the latest errors follow a clear and lasting change of level, if there is one."""
    count = len(errors)
    if count < 2 * LEAST_AFTER_RISE or np.ptp(errors) < LEAST_SHIFT:
        return None
    before = np.arange(1, count)
    after = count - before
    sums = np.cumsum(errors - errors.mean())[:-1]
    shifts = -sums * count / (before * after)
    explained = shifts * shifts * before * after / count
    explained[after < np.where(shifts > 0, LEAST_AFTER_RISE, LEAST_AFTER_FALL)] = 0
    split = int(explained.argmax())
    variance = (errors.var() * count - explained[split]) / (count - 2)
    if explained[split] <= _SIGNIFICANCE**2 * variance:
        return None
    # A few outliers move the mean too. A change of level moves nearly every later error.
    older, newer = (np.sign(shifts[split]) * part for part in np.split(errors, [split + 1]))
    gap = np.quantile(newer, 0.2, method="lower") - np.median(older)
    return len(newer) if gap > LEAST_SHIFT else None


def _attempts_since_new_features(table: FeatureTable) -> int | None:
    """How many of the latest attempts all have, or all lack, a number that sets them apart from every earlier one.

    What that number explains would pass for noise in the attempts without it, and widen every bound.
    """
    for column in table.numbers.values():
        changes = np.flatnonzero(np.diff(np.isnan(column))) + 1
        if len(changes) == 1 and LEAST_AFTER_RISE <= changes[0] <= table.length - LEAST_AFTER_RISE:
            return table.length - int(changes[0])
    return None
