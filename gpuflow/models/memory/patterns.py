"""A few steps that cover a kind's use of memory over time.

Outgrowing a step only makes a lease grow, so an overrun has a price and is not forbidden. The steps are those that
would have cost the latest tasks least. Each curve is blurred in time and height by the kind's own noise, which gives
the margins. Costs are shares of the byte-seconds of flat bounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gpuflow.models.arrays import Floats

#: Steps of (from this many seconds, bytes). The last holds until the task ends.
Pattern: TypeAlias = tuple[tuple[float, int], ...]

#: The latest curves that a fit reads, which bounds its work, and the fewest that show how much curves differ.
MAX_CURVES, _LEAST_CURVES = 48, 3
#: Shorter tasks end before a step could be acted on.
_LEAST_DURATION_S = 0.05
#: Steps begin at cells of about a hundredth of the run time, so a curve needs no more points than a few in each.
_CELLS, _MAX_POINTS = 96, 256
#: The heights that a step may have, as shares of the bound.
_LEVELS = np.linspace(0, 1, 49)[1:]
#: Each step changes a lease, and later ones save little. One more may follow, to reach the bound.
_MAX_STEPS, _STEP_PRICE = 4, 0.025
#: An overrun costs this share of a usual task's flat bound, and its own peak twice over for the rest of its run.
_OVERRUN_PRICE = 0.3
#: What a pattern must save after those prices, and the most that its overruns may cost, however much it saves.
_LEAST_SAVING, _MOST_FOR_OVERRUNS = 0.1, 0.2
#: The blur of even a steady kind: in seconds, as a share of the time, and of the height after one curve.
_JITTER_S, _LEAST_STRETCH, _FIRST_MARGIN = 0.003, 0.005, 0.05


def as_curve(usage: Sequence[tuple[float, int]], duration_s: float) -> Floats | None:
    """Two rows, of seconds and of bytes, starting at 0 s. A long series is thinned, keeping its maxima."""
    if duration_s < _LEAST_DURATION_S:
        return None
    times, levels = np.array(usage, float).T
    kept = np.arange(0, len(times), math.ceil(len(times) / _MAX_POINTS))
    curve = np.array([times[kept], np.maximum.reduceat(levels, kept)])
    curve[0, 0] = 0
    return curve


@dataclass(frozen=True, slots=True)
class Shape:
    """Steps in seconds or in shares of the expected run time, and in bytes or in shares of the upper bound."""

    steps: tuple[tuple[float, float], ...]
    follows_duration: bool
    #: Levels in bytes hold for bounds up to this, and scale with larger ones. None if they are shares.
    largest_bound: float | None

    def pattern(self, upper_bytes: int, duration_s: float) -> Pattern | None:
        if not upper_bytes:
            return None
        time_unit = duration_s if self.follows_duration else 1.0
        unit = upper_bytes if self.largest_bound is None else max(1.0, upper_bytes / self.largest_bound)
        steps: list[tuple[float, int]] = []
        for start, level in self.steps:
            held = upper_bytes if level * unit >= upper_bytes else math.ceil(level * unit)
            if not steps or held != steps[-1][1]:
                steps.append((start * time_unit, held))
        return tuple(steps) if len(steps) > 1 else None


def fit_shape(curves: Sequence[Floats], durations: Floats, expected: Floats, bounds: Floats) -> Shape | None:
    """`expected` and `bounds` are the run time and the upper bound that each curve's task would be given."""
    count = len(curves)
    if count < _LEAST_CURVES or bounds.min() <= 0:
        return None
    stretch = _LEAST_STRETCH + _bandwidth(durations / np.maximum(expected, _LEAST_DURATION_S))
    best: tuple[float, Shape | None] = (1 - _LEAST_SAVING, None)
    for follows_duration in (False, True) if np.ptp(expected) > 0.05 * expected.mean() else (False,):
        time_units = np.maximum(expected, _LEAST_DURATION_S) if follows_duration else np.ones(count)
        lives = durations / time_units
        edges = min(lives.max(), 4 * np.sort(lives)[count // 2]) / _CELLS * np.arange(_CELLS + 1)
        widths = np.diff(np.minimum(np.append(edges[:-1], np.inf), lives[:, None]))
        widths *= time_units[:, None] / (bounds @ durations)
        held = np.minimum(_most_held(curves, np.outer(time_units, edges[1:-1])), bounds[:, None])
        if np.vdot(held, widths) > best[0]:
            continue
        prices = _OVERRUN_PRICE / count + 2 * held.max(axis=1)[:, None] * widths[:, ::-1].cumsum(axis=1)[:, ::-1]
        # Row by row, the chances that what is in a cell was in each other cell, in a slower or faster run.
        middles = edges[:-1, None] + edges[1] / 2
        blur = middles * stretch + _JITTER_S / time_units.mean()
        shifts = np.diff(np.tanh((edges[1:-1] - middles) / (2 * blur)), prepend=-1, append=1) / 2
        for in_shares in (True, False) if np.ptp(bounds) > 0.05 * bounds.mean() else (True,):
            top = 1.0 if in_shares else float(bounds.max())
            units = bounds[:, None] if in_shares else np.full((count, 1), top)
            areas = widths.T @ np.minimum(units * _LEVELS, bounds[:, None])
            above, rises = shifts @ _overruns(held / units, widths, prices * (widths > 0))
            cost, shares = _staircase(areas, above, rises, limit=best[0])
            if cost < best[0]:
                steps = tuple((float(edges[cell]), math.inf if share == 1 else share * top) for cell, share in shares)
                best = (cost, Shape(steps, follows_duration, None if in_shares else top))
    return best[1]


def _most_held(curves: Sequence[Floats], ends_s: Floats) -> Floats:
    """Each curve's maximum in each cell, given the ends of all cells but the last."""
    levels = np.concatenate([curve[1] for curve in curves])
    firsts = np.cumsum([0, *(curve.shape[1] for curve in curves[:-1])])[:, None]
    points = firsts + [curve[0, 1:].searchsorted(ends, "right") for curve, ends in zip(curves, ends_s, strict=True)]
    held = np.maximum.reduceat(levels, np.hstack([firsts, points]).ravel()).reshape(-1, _CELLS)
    return np.hstack([np.maximum(held[:, :-1], levels[points]), held[:, -1:]])


def _bandwidth(values: Floats) -> float:
    """Of a logistic kernel on the logarithms: a part of their quartiles' distance, and less the more there are."""
    logs = np.sort(np.log(values + 1e-9))
    return float(0.3 * (logs[len(logs) * 3 // 4] - logs[len(logs) // 4]) / len(logs) ** (1 / 3))


def _overruns(shares: Floats, widths: Floats, prices: Floats) -> Floats:
    """By cell and level: the prices of the curves that are above it there, and of all rises through it until then."""
    usual, size = (shares * widths).sum(axis=0) / (widths.sum(axis=0) + 1e-300), len(_LEVELS)
    blur = _bandwidth((shares * widths).sum(axis=1) / (widths @ usual + 1e-300)) / 2 + _FIRST_MARGIN / len(shares)
    exceeds = (1 + np.tanh(np.log((_LEVELS[:, None] - 0.5 / size) / _LEVELS) / blur / 2)) / 2 * (_LEVELS < 1)
    bins = np.minimum(shares * size, size - 1).astype(int)
    above, stayed = (
        np.bincount((each + size * np.arange(_CELLS)).ravel(), prices.ravel(), size * _CELLS).reshape(_CELLS, size)
        for each in (bins, np.minimum(bins, np.hstack([bins[:, :1], bins[:, :-1]])))
    )
    return np.asarray(np.array([above, (above - stayed).cumsum(axis=0)]) @ exceeds)


def _staircase(areas: Floats, above: Floats, rises: Floats, limit: float) -> tuple[float, list[tuple[int, float]]]:
    """The cost, first cells and levels of the cheapest few steps. A step costs its `opening` plus its `closing`."""
    closing = areas.cumsum(axis=0) + rises
    opening = above + areas - closing + _STEP_PRICE
    least, rounds = np.append(-_STEP_PRICE, np.full(_CELLS, np.inf)), []
    for _ in range(_MAX_STEPS):
        opened = least[:-1, None] + opening
        closed = np.minimum.accumulate(opened) + closing
        if closed[-1].min() >= least[-1]:
            break
        least[1:] = closed.min(axis=1)
        rounds.append((opened, closed))
    if least[-1] >= limit:
        return math.inf, []
    starts, levels = [_CELLS], list[int]()
    while starts[0]:
        opened, closed = rounds.pop()
        levels = [int(closed[starts[0] - 1].argmin()), *levels]
        starts = [int(opened[: starts[0], levels[0]].argmin()), *starts]
    planned = areas[np.arange(_CELLS), np.repeat(levels, np.diff(starts))]
    if least[-1] - planned.sum() - _STEP_PRICE * (len(levels) - 1) > _MOST_FOR_OVERRUNS:
        return math.inf, []
    # Placement keeps room for a pattern's top, so that must be the bound: in the highest step, or else after the last.
    highest = levels.index(max(levels))
    raising = (areas[:, -1] - planned)[starts[highest] : starts[highest + 1]].sum()
    levels = [*levels[:highest], -1, *levels[highest + 1 :]] if raising < _STEP_PRICE else [*levels, -1]
    return least[-1] + min(raising, _STEP_PRICE), list(zip(starts, _LEVELS[levels].tolist(), strict=False))
