"""How a task's time grows past the largest size that was seen.

This is a rule and not a fit. Given three sizes from a shared machine, `fit_growth` takes noise or a cache's edge for a
higher power, and has twice the error on linear tasks. So growth is linear unless the attempts clearly show more, and
the calibrated roofline says where the next edges lie.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

#: The part of a fall in the device's bandwidth that a task feels, in logarithms, until its attempts show their own.
_USUAL_SENSITIVITY, _MOST_SENSITIVITY = 0.35, 0.75
#: That guess counts as much as attempts that span a fall in bandwidth of this logarithm.
_GUESS_WEIGHT = 0.3
#: Growth is of a higher power if the time rose by this logarithm more than linear growth and caches explain.
_CLEAR_EXCESS = 0.42
#: It must also have risen by this much of an exponent more from each size to the next, in much the same way.
_LEAST_STEP_EXCESS, _MOST_STEP_SPREAD = 0.2, 0.5
#: A fit runs smoothly through any noise, so the attempts must lie this close to it.
_MOST_SCATTER = 0.2
#: That of comparing all pairs. Attempts that rise a whole power faster still are taken for noise.
_MOST_EXPONENT = 2.0
#: Over a narrower range of sizes than this factor, a trend is more likely noise than growth.
_LEAST_RANGE = 1.5


class Point(NamedTuple):
    size: float
    roofline_s: float


def grown_s(seen: Sequence[tuple[Point, float]], wanted: Point, scatter: float) -> float:
    """The seconds at a larger size, from the fitted seconds at a few that were seen, in rising order.

    `scatter` is the deviation of the attempts from that fit, in logarithms.
    """
    low, (top, top_s) = seen[0][0], seen[-1]
    ratio, span = wanted.size / top.size, math.log(top.size / low.size)
    ahead = max(_slowing(top, wanted), 0.0)
    if span < math.log(_LEAST_RANGE):
        # How much of the time is fixed is unknown, but a device that is not yet full takes more work for less.
        return top_s * min(ratio * math.exp(_USUAL_SENSITIVITY * ahead), wanted.roofline_s / top.roofline_s)
    behind, excess = max(_slowing(low, top), 0.0), _excess(seen[0], seen[-1])
    # A higher power shows alike in every step. An edge shows in one, and noise in each differently.
    steps = [_excess(*step) / math.log(step[1][0].size / step[0][0].size) for step in pairwise(seen)]
    is_steady = (
        min(steps) > _LEAST_STEP_EXCESS and max(steps) - min(steps) < _MOST_STEP_SPREAD and max(steps) < _MOST_EXPONENT
    )
    if is_steady and excess - _MOST_SENSITIVITY * behind > _CLEAR_EXCESS and scatter < _MOST_SCATTER:
        exponent = 1 + (excess - _USUAL_SENSITIVITY * behind) / span
        return float(top_s * ratio ** min(max(round(2 * exponent) / 2, 1.5), _MOST_EXPONENT))
    sensitivity = (excess * behind + _USUAL_SENSITIVITY * _GUESS_WEIGHT**2) / (behind**2 + _GUESS_WEIGHT**2)
    # One disturbed size would pass for a fixed cost, so that is believed only as far as every size shows it.
    slope = max((top_s - seconds) / (top.size - point.size) for point, seconds in seen[:-1])
    growing_s = min(max(slope * top.size, 0.0), top_s)
    seconds = top_s + growing_s * (ratio * math.exp(min(max(sensitivity, 0.0), _MOST_SENSITIVITY) * ahead) - 1)
    # Time that was all overhead so far still has to pass over the data, unless the task is seen to skip it.
    return max(seconds, top_s + wanted.roofline_s - top.roofline_s) if top_s >= top.roofline_s else seconds


def _excess(smaller: tuple[Point, float], larger: tuple[Point, float]) -> float:
    """The logarithm of the factor by which the time rises faster than the size."""
    return math.log(larger[1] / smaller[1] * smaller[0].size / larger[0].size)


def _slowing(smaller: Point, larger: Point) -> float:
    """The logarithm of the factor by which the roofline rises faster than the size."""
    return math.log(larger.roofline_s / smaller.roofline_s * smaller.size / larger.size)
