"""From a predictor's past errors to an upper bound, and what that bound would have cost.

The risk is the most that a task is given: where a wider margin is cheap, it gets less. Everything here is on the log
scale of the peaks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from gpuflow.models.arrays import Floats

_Values = TypeVar("_Values", float, Floats)

#: Every bound has this margin, and after n attempts at least an nth of the second, even where no error has been seen.
_LEAST_MARGIN, _FIRST_MARGIN = 0.002, 0.2
#: The least share of the risk that a task is given. Below it, the tail is a guess.
_LEAST_SHARE = 0.1
#: n attempts say little of risks far below 1/n, and a bound for those would be absurdly wide. So the risk starts at a
#: multiple of the aim, and falls as a constant over n.
_FIRST_RISK_MULTIPLE, _RESOLUTION = 8.0, 0.6
#: A miss costs a task's reservation twice more, so a tail narrower than this is worth covering beyond the aim. Few
#: attempts understate a tail, so it is divided by the root of their number.
_CHEAP_TAIL = 0.25
#: A noisy kind whose peaks stay below this is cheap to be generous with, on any device. Its risk falls with its size.
_SMALL_BYTES, _LEAST_SHARE_IF_SMALL = 5e8, 0.25
#: The attempts that it takes to see errors grow with the prediction, and those at which that is half believed.
_LEAST_FOR_TILT, _TILT_SHRINKAGE = 12, 20


class HeldOut(NamedTuple):
    """What a predictor would have said of each recent attempt, had it not seen that one."""

    centres: Floats
    spreads: Floats
    #: Terms and lengths were chosen with every task in view, so errors on new tasks are this many times larger.
    optimism: float = 1.0


@dataclass(frozen=True, slots=True)
class Tail:
    """The largest scores: exponential above a threshold, and made heavier by the uncertainty of the scale."""

    threshold: float
    scale: float
    #: The share of scores above the threshold, and how many there were to judge the scale by.
    share: float
    degrees: float

    @classmethod
    def of(cls, scores: Floats, risk: float) -> "Tail":
        count = len(scores)
        order = np.argsort(-scores, kind="stable")
        descending, weights = scores[order], recency(count)[order]
        wanted = round(max(0.7 * math.sqrt(count), min(3 * risk, (1 + risk) / 2) * count))
        size = min(count - 1, int(np.cumsum(weights).searchsorted(wanted - 0.5)) + 1)
        weight = float(weights[:size].sum())
        scale = float(weights[:size] @ (descending[:size] - descending[size])) / weight if size else 0.0
        return cls(float(descending[size]), scale, (weight + 1) / (count + 1), weight + 2.0)

    def exceeded_with(self, risk: _Values) -> _Values:
        growth: _Values = (self.share / risk) ** (1 / self.degrees)
        return self.threshold + self.scale * self.degrees * (growth - 1)


@dataclass(frozen=True, slots=True)
class Margin:
    """How far above a prediction its bound lies."""

    tail: Tail
    risk: float
    #: The margin while no error has been seen.
    least: float
    #: Errors grow by exp(tilt) with each unit of the centre, within the range of the centres seen.
    tilt: float
    lowest: float
    highest: float
    #: The spread below which a margin is cheap.
    cheap_spread: float

    def above(self, centre: float, spread: float) -> float:
        position = min(max(centre, self.lowest), self.highest) - self.lowest
        spread *= math.exp(self.tilt * position)
        share = min(spread / self.cheap_spread, 1.0)
        factor = self.tail.exceeded_with(self.risk * max(share, _LEAST_SHARE))
        return _LEAST_MARGIN + math.hypot(self.least, spread * max(factor, 0.0))

    def above_each(self, centres: Floats, spreads: Floats) -> Floats:
        """`above` for the centres that it was calibrated on."""
        positions = centres - self.lowest
        spreads = spreads * np.exp(self.tilt * positions)
        factors = self.tail.exceeded_with(self.risk * (spreads / self.cheap_spread).clip(_LEAST_SHARE, 1))
        margins: Floats = _LEAST_MARGIN + np.hypot(self.least, spreads * np.maximum(factors, 0))
        return margins


def fit_margin(held_out: HeldOut, logs: Floats, risk: float) -> Margin:
    centres, count = held_out.centres, len(logs)
    errors = logs - centres
    lowest, highest = float(centres.min()), float(centres.max())
    tilt = _tilt(centres, errors / held_out.spreads) if highest > lowest + 0.01 and count >= _LEAST_FOR_TILT else 0.0
    spreads = held_out.spreads * np.exp(tilt * (centres - lowest))
    risk = max(risk, min(_FIRST_RISK_MULTIPLE * risk, _RESOLUTION / count))
    risk *= min(1.0, max(_LEAST_SHARE_IF_SMALL, math.sqrt(math.exp(float(logs.max())) / _SMALL_BYTES)))
    tail = Tail.of(errors / spreads * held_out.optimism, risk)
    cheap_spread = _CHEAP_TAIL / math.sqrt(count) / (tail.scale + 1e-12)
    return Margin(tail, risk, _FIRST_MARGIN / count, tilt, lowest, highest, cheap_spread)


def recency(count: int) -> Floats:
    """Weights with a mean of 1 that rise from the oldest attempt to the latest. They follow a drift too slow to see."""
    weights: Floats = np.arange(1.0, count + 1) ** 2.0
    return weights / float(weights.mean())


def _tilt(centres: Floats, errors: Floats) -> float:
    """How fast the size of the errors grows with the prediction, shrunk towards not at all."""
    sizes = np.abs(errors)
    log_sizes = np.log(sizes + 0.3 * sizes.mean() + 1e-9)
    positions = centres - centres.mean()
    slope = float(positions @ log_sizes) / float(positions @ positions)
    return slope * len(errors) / (len(errors) + _TILT_SHRINKAGE)


def reserved_byte_s(bounds: Floats, logs: Floats, weights: Floats) -> float:
    """Byte-seconds reserved, if a bound that is too low is lost whole and doubled until it fits."""
    doublings = np.ceil(np.maximum(logs - bounds, 0) / math.log(2))
    return float(weights @ (np.exp(bounds) * (2 ** (doublings + 1) - 1)))
