"""A few steps that cover a kind's use of memory over time."""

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
#: Each step changes a lease, and later ones save little.
_MAX_STEPS = 5
#: Of the byte-seconds of a flat bound: what a pattern must save, and what each further step must.
_LEAST_SAVING, _LEAST_STEP_SAVING = 0.1, 0.02
#: The share of past curves that a pattern need not cover. Outgrowing a step only makes a lease grow.
_UNCOVERED = 0.05
#: How much earlier or later than before even a steady task may reach a step: in seconds, and as a share of the time.
_JITTER_S, _LEAST_STRETCH = 0.01, 0.02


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
        time_unit = duration_s if self.follows_duration else 1.0
        if time_unit <= 0:
            return None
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
    peaks = np.array([curve[1].max() for curve in curves])
    best: tuple[float, Shape | None] = ((1 - _LEAST_SAVING) * float(bounds @ durations), None)
    for follows_duration in (False, True) if np.ptp(expected) > 0.05 * expected.mean() else (False,):
        time_units = np.maximum(expected, _LEAST_DURATION_S) if follows_duration else np.ones(count)
        lives = durations / time_units
        edges = np.linspace(0, min(lives.max(), 3 * np.median(lives)), _CELLS + 1)
        held = _most_held(curves, time_units, lives, edges)
        seconds = np.diff(np.minimum(np.append(edges[:-1], np.inf), lives[:, None])) * time_units[:, None]
        for in_shares in (True, False) if np.ptp(bounds) > 0.05 * bounds.mean() else (True,):
            units = bounds if in_shares else np.ones(count)
            top = 1.0 if in_shares else float(bounds.max())
            widths = units @ seconds
            levels = np.minimum(held / units[:, None] * (1.02 + 0.25 / count), top)
            # A task's own peak stands for its bound, which has a margin of its own.
            levels[held >= 0.98 * peaks[:, None]] = top
            area, starts, heights = _staircase(_envelope(levels, widths), widths)
            if area < best[0]:
                steps = tuple(
                    (float(edges[start]), math.inf if height >= top else height)
                    for start, height in zip(starts, heights, strict=True)
                )
                best = (area, Shape(steps, follows_duration, None if in_shares else top))
    return best[1]


def _most_held(curves: Sequence[Floats], time_units: Floats, lives: Floats, edges: Floats) -> Floats:
    """Each curve's maximum in each cell, had it run a little faster or slower."""
    logs = np.log(np.maximum(lives, 1e-9))
    unsteadiness = float(np.median(np.abs(logs - np.median(logs))))
    stretch = 1 + _LEAST_STRETCH + 10 * unsteadiness / len(curves)
    spans = np.column_stack([edges[:-1] / stretch, np.append(edges[1:-1], np.inf) * stretch]).ravel()
    jitter_s, past_end = np.tile([-_JITTER_S, _JITTER_S], _CELLS), np.tile([0, 1], _CELLS)
    held = np.empty((len(curves), _CELLS))
    for row, (times, levels), time_unit in zip(held, curves, time_units, strict=True):
        points = times[1:].searchsorted(spans * time_unit + jitter_s, "right") + past_end
        row[:] = np.maximum.reduceat(np.append(levels, 0), points)[::2]
    # The last step holds until a task ends, however late, so an ended task keeps its last level.
    return held


def _envelope(levels: Floats, widths: Floats) -> Floats:
    """The highest level in each cell, without the few curves that raise it most."""
    if spared := int(_UNCOVERED * len(levels)):
        # Against the level without any `spared` curves, so that late tasks cannot hide behind each other.
        excesses = np.maximum(levels - np.partition(levels, -spared - 1, axis=0)[-spared - 1], 0) @ widths
        levels = levels[np.argsort(excesses, kind="stable")[:-spared]]
    envelope: Floats = levels.max(axis=0)
    return envelope


def _staircase(envelope: Floats, widths: Floats) -> tuple[float, list[int], list[float]]:
    """The area, first cells and heights of the cheapest few steps above an envelope."""
    ends = np.cumsum(widths)
    is_span = np.triu(np.ones((_CELLS, _CELLS), bool))
    heights = np.maximum.accumulate(np.where(is_span, envelope, 0), axis=1)
    areas = np.where(is_span, heights * (ends - (ends - widths)[:, None]), np.inf)
    least, last_starts = areas[0], []
    for _ in range(_MAX_STEPS - 1):
        totals = least[:-1, None] + areas[1:]
        last_starts.append((totals.argmin(axis=0) + 1, least[-1]))
        least = totals.min(axis=0)
    totals = np.array([area for _, area in last_starts] + [least[-1]])
    count = int((totals + _LEAST_STEP_SAVING * areas[0, -1] * np.arange(_MAX_STEPS)).argmin())
    starts = [_CELLS]
    for last_start, _ in reversed(last_starts[:count]):
        starts.insert(0, int(last_start[starts[0] - 1]))
    firsts = [0, *starts[:-1]]
    return (
        float(totals[count]),
        firsts,
        [float(heights[first, end - 1]) for first, end in zip(firsts, starts, strict=True)],
    )
