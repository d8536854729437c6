"""The fitting side of the memory model: which attempts of a kind to keep, what to borrow, and when to fit again."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from gpuflow.models.features import clean
from gpuflow.models.memory.forecaster import Forecaster, LowerBound, MemoryFit
from gpuflow.models.memory.patterns import as_curve
from gpuflow.models.memory.selection import LEAST_AFTER_FALL, LEAST_AFTER_RISE, LEAST_SHIFT, Example, ModelSelection
from gpuflow.records import Features, Row, has_overflowed

#: What is kept of a kind, which bounds the memory and the time of a fit: versions, and attempts of each.
_MAX_VERSIONS, MAX_ATTEMPTS = 4, 512
_BORROWED = ", borrowed from an earlier version"
#: Of the bound of a version that has not run yet. It fades with each attempt.
_BORROWED_WIDENING = 1.25

#: With this many attempts, a version either adopts what it borrowed or gives it up.
_SETTLED = 12
#: With this many at once, what it could borrow is not worth a fit.
_INDEPENDENT = 128
#: A fit serves until the history has grown by this share, or it is surprised.
_STALE, _STALE_IF_CONSTANT = 0.1, 0.5
#: One attempt that is this many times off is surprise enough.
_FAR_MISS = 1.5
#: Each prediction checks every lower bound, so few are kept. One whose task never finishes lapses after these attempts.
_MAX_LOWER_BOUNDS, _LOWER_BOUND_LIFE = 8, 128
#: A longer run time is a damaged record, and would overflow a fit.
_LONGEST_S = 1e12


@dataclass(slots=True)
class Observation:
    """One attempt of a task."""

    features: Features
    peak_bytes: int
    duration_s: float | None = None
    #: (seconds since the start, the most bytes held until the next point)
    usage: Sequence[tuple[float, int]] | None = None
    version: str | None = None
    #: The attempt was cut short, as by running out of memory: the task needs at least `peak_bytes`.
    is_lower_bound: bool = False


def observations_of(rows: Iterable[Row]) -> list[Observation]:
    """What rows of `attempts` say about memory, in their order. `features` is a dict, and `usage` a list of pairs.

    An attempt that ran out of memory or was restarted is a lower bound. Other failures say nothing.
    """
    observations = []
    for row in rows:
        status, peak_bytes = row["status"], row.get("peak_bytes")
        if peak_bytes is None or status not in ("ok", "oom", "restarted"):
            continue
        is_whole = status == "ok" and not row.get("peak_is_lower_bound")
        duration_s, usage = (row.get("duration_s"), row.get("usage")) if is_whole else (None, None)
        if has_overflowed(row):
            duration_s = usage = None
        features = row.get("features") or {}
        observations.append(Observation(features, peak_bytes, duration_s, usage, row.get("kind_version"), not is_whole))
    return observations


class KindLearner:
    """Learns one kind of task. Call it from one thread at a time; its forecasters may go anywhere."""

    def __init__(self, risk: float) -> None:
        self._risk = risk
        #: The version that was seen last comes last.
        self._histories: dict[str | None, _VersionHistory] = {}

    def learn(self, observations: Sequence[Observation]) -> None:
        """Take in attempts, oldest first. The work is bounded, however many there are."""
        history = None
        for observation in observations[-MAX_ATTEMPTS:]:
            history = self._history_of(observation.version)
            history.add(observation)
        if history:
            history.forecaster()

    def forecaster(self, version: str | None = None) -> Forecaster | None:
        """For that version of the code, or by default the last one seen. None before any attempt."""
        if version is not None and version in self._histories:
            return self._histories[version].forecaster()
        if not self._histories:
            return None
        latest = next(reversed(self._histories.values())).forecaster()
        return latest if version is None else replace(latest, widening=_BORROWED_WIDENING, note=_BORROWED)

    def _history_of(self, version: str | None) -> "_VersionHistory":
        history = self._histories.pop(version, None) or _VersionHistory(
            self._risk, next(reversed(self._histories.values()), None)
        )
        self._histories[version] = history
        if len(self._histories) > _MAX_VERSIONS:
            del self._histories[next(iter(self._histories))]
        return history


class _VersionHistory:
    """The recent attempts of one version of a kind."""

    def __init__(self, risk: float, predecessor: "_VersionHistory | None") -> None:
        self._risk = risk
        self._selection = ModelSelection(risk)
        self._own: deque[Example] = deque(maxlen=MAX_ATTEMPTS)
        self._borrowed: list[Example] = []
        #: The fit of the borrowed attempts alone, by which this version's own are judged.
        self._lender: MemoryFit | None = None
        #: Attempts that were cut short and have not been run to the end since, each with its `_added`.
        self._cut_short: deque[tuple[Example, int]] = deque(maxlen=_MAX_LOWER_BOUNDS)
        #: Attempts in all, since the last fit, and since the last forecaster.
        self._added = self._unfitted = self._unchecked = 0
        #: Attempts above their bound since the last fit; and those in a row well above (+) or below (-) the likely.
        self._misses = self._streak = 0
        self._fit: MemoryFit | None = None
        self._forecaster: Forecaster | None = None
        if predecessor:
            self._borrowed = [*predecessor._borrowed, *predecessor._own][-(MAX_ATTEMPTS - _SETTLED) :]
            self._lender = predecessor._fit if predecessor._own and not predecessor._unfitted else None

    def add(self, observation: Observation) -> None:
        self._forecaster = None
        self._added += 1
        attempt = _example(observation)
        if observation.is_lower_bound:
            self._cut_short.append((replace(attempt, duration_s=None, curve=None), self._added))
            return
        self._own.append(attempt)
        self._unfitted += 1
        self._unchecked += 1
        for entry in tuple(self._cut_short):
            stopped, added = entry
            has_finished = stopped.features == attempt.features and stopped.peak_bytes <= attempt.peak_bytes
            if has_finished or self._added - added > _LOWER_BOUND_LIFE:
                self._cut_short.remove(entry)

    def forecaster(self) -> Forecaster:
        if self._forecaster is None:
            self._forecaster, self._unchecked = self._next_forecaster(), 0
        return self._forecaster

    def _next_forecaster(self) -> Forecaster:
        stopped = [attempt for attempt, _ in self._cut_short]
        if not self._own and not self._borrowed:
            fit, _ = ModelSelection(self._risk).fit(stopped)
            return Forecaster(fit, _lower_bounds(fit, stopped, []))
        if self._fit is None or self._is_stale(self._fit):
            self._fit = self._refit()
            self._unfitted = self._misses = 0
        news = [attempt for attempt in stopped if _is_news(self._fit, attempt)]
        lower_bounds = _lower_bounds(self._fit, news, [*self._borrowed, *self._own]) if news else ()
        if not self._borrowed:
            return Forecaster(self._fit, lower_bounds)
        return Forecaster(self._fit, lower_bounds, 1 + (_BORROWED_WIDENING - 1) / (1 + len(self._own)) ** 2, _BORROWED)

    def _is_stale(self, fit: MemoryFit) -> bool:
        """Checks the attempts that are new since the last call against the fit."""
        is_constant = fit.noise == 0 and not fit.required and len(self._own) > _INDEPENDENT
        # A history that has long filled its window and brings no surprise needs fewer fits.
        length = self._added if len(self._own) == MAX_ATTEMPTS else len(self._own)
        if self._unfitted > min(MAX_ATTEMPTS, length * (_STALE_IF_CONSTANT if is_constant else _STALE)):
            return True
        for attempt in list(islice(reversed(self._own), self._unchecked))[::-1]:
            likely, upper, _, _ = fit.estimate(attempt.features)
            self._misses += attempt.peak_bytes > upper
            error = math.log((attempt.peak_bytes + fit.offset) / (likely + fit.offset))
            if error > 2 * fit.noise + LEAST_SHIFT:
                self._streak = max(self._streak, 0) + 1
            else:
                self._streak = min(self._streak, 0) - 1 if error < -fit.noise - LEAST_SHIFT else 0
            if not -LEAST_AFTER_FALL < self._streak < LEAST_AFTER_RISE:
                self._streak = 0
                return True
            if attempt.peak_bytes > _FAR_MISS * upper or -error > math.log(_FAR_MISS) + 4 * fit.noise:
                return True
        return self._misses > (2 + 2 * self._risk * self._unfitted if len(self._own) == MAX_ATTEMPTS else 0)

    def _refit(self) -> MemoryFit:
        borrowed = self._borrowed_to_scale()
        if len(self._own) >= _SETTLED:
            self._own = deque([*borrowed, *self._own], maxlen=MAX_ATTEMPTS)
            borrowed, self._borrowed, self._lender = [], [], None
        fit, current = self._selection.fit([*borrowed, *self._own])
        self._borrowed = self._borrowed[len(borrowed) + len(self._own) - current :] if borrowed else []
        while len(self._own) > current:
            self._own.popleft()
        return fit

    def _borrowed_to_scale(self) -> list[Example]:
        """The borrowed attempts at this version's level, or none if the two differ by more than a factor."""
        if not self._borrowed or len(self._own) >= _INDEPENDENT:
            return []
        if not self._own:
            return self._borrowed
        if self._lender is None:
            self._lender, current = self._selection.fit(self._borrowed)
            self._borrowed = self._borrowed[-current:]
        lender = self._lender
        ratios = [
            math.log((attempt.peak_bytes + lender.offset) / (lender.estimate(attempt.features)[0] + lender.offset))
            for attempt in self._own
        ]
        shift = statistics.median_high(ratios)
        outliers = sum(abs(ratio - shift) > 3 * lender.noise + 0.01 for ratio in ratios)
        if outliers > len(ratios) / 4 or lender.largest == 0:
            return []
        if len(ratios) >= _SETTLED and ModelSelection(self._risk).fit(list(self._own))[0].noise < lender.noise / 2:
            return []
        if abs(shift) <= 2 * lender.noise / math.sqrt(len(ratios)) + 0.001:
            return self._borrowed
        scale = math.exp(shift)
        return [replace(attempt, peak_bytes=attempt.peak_bytes * scale, curve=None) for attempt in self._borrowed]


def _example(observation: Observation) -> Example:
    duration_s, usage = observation.duration_s, observation.usage
    if duration_s is None or not 0 <= duration_s < _LONGEST_S:
        duration_s = (min(usage[-1][0], _LONGEST_S) or None) if usage else None
    curve = as_curve(usage, duration_s) if usage and duration_s else None
    return Example(clean(observation.features), float(max(0, observation.peak_bytes)), duration_s, curve)


def _is_news(fit: MemoryFit, stopped: Example) -> bool:
    """A task that was restarted part of the way to its expected peak teaches nothing."""
    likely, upper, _, _ = fit.estimate(stopped.features)
    return stopped.peak_bytes > max(1.001 * likely, 0.9 * upper)


def _lower_bounds(fit: MemoryFit, stopped: list[Example], finished: list[Example]) -> tuple[LowerBound, ...]:
    """A stopped attempt speaks for the tasks that look like it, unless as many of those have finished.

    One oversized task among small ones that nothing tells from it would otherwise have them all run alone.
    """
    # A task that fails in run after run is still only one.
    count, bounds = len({frozenset(attempt.features.items()) for attempt in stopped}), []
    for attempt in stopped:
        likely = fit.estimate(attempt.features)[0]
        as_large = sum(other.peak_bytes >= 0.99 * likely * math.exp(-fit.noise) for other in finished)
        same = sum(other.features == attempt.features for other in finished)
        reach = likely if as_large < count else math.inf
        bounds.append(LowerBound(attempt.features, round(attempt.peak_bytes), reach, is_told_by_features=same < 2))
    return tuple(bounds)
