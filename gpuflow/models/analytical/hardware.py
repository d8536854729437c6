"""A device and its links, as curves from an amount of work to seconds, and those that a store's events describe."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

from gpuflow.errors import InputError
from gpuflow.records import Row, json_object

Way: TypeAlias = Literal["subjective", "objective", "hybrid"]

#: What each part's amounts count. `memory` is the bytes read and written together.
UNIT_OF = {
    "fp32": "flop",
    "fp64": "flop",
    "memory": "B",
    "host_to_device": "B",
    "device_to_host": "B",
    "network": "B",
}
#: The fixed cost of a call, a copy and a message, where only a rate is stated.
_LATENCY_S = {"fp32": 1e-5, "fp64": 1e-5, "memory": 1e-5, "host_to_device": 1e-5, "device_to_host": 1e-5}
_NETWORK_LATENCY_S = 2e-3
#: Orders of magnitude, for a device of which nothing is known: one core, and a data-centre GPU on PCIe 4.
_TYPICAL_RATES = {
    "host": {"fp32": 5e10, "fp64": 2.5e10, "memory": 1e10, "network": 1e9},
    "cuda": {
        "fp32": 2e13,
        "fp64": 1e13,
        "memory": 1e12,
        "host_to_device": 1e10,
        "device_to_host": 1e10,
        "network": 1e9,
    },
}
#: Straight lines between this many points follow `LinkModel` closely, without SciPy at each look-up.
_POINTS_PER_DOUBLING = 4


@dataclass(frozen=True)
class Curve:
    """Straight lines between points, the first at amount 0. The last goes on for ever. A call is a cheap look-up."""

    amounts: tuple[float, ...]
    seconds: tuple[float, ...]
    way: Way

    @classmethod
    def stated(cls, part: str, rate_per_s: float) -> "Curve":
        """A latency, plus the amount over a rate."""
        if part not in UNIT_OF:
            raise InputError(f"a device has no part {part!r}; its parts are {', '.join(UNIT_OF)}")
        if not 0 < rate_per_s < math.inf:
            raise InputError(f"the rate of {part} must be a finite number above 0, not {rate_per_s!r}")
        latency_s = _LATENCY_S.get(part, _NETWORK_LATENCY_S)
        return cls((0.0, float(rate_per_s)), (latency_s, latency_s + 1), "subjective")

    @classmethod
    def measured(cls, amounts: Sequence[float], seconds: Sequence[float]) -> "Curve":
        """`LinkModel`'s curve through timed runs. More work never takes less time, so a dip is levelled."""
        from gpuflow.models.links import LinkModel

        model = LinkModel().fit(amounts, seconds)
        least, most = max(min(amounts), 1), max(*amounts, 1)
        count = 1 + math.ceil(_POINTS_PER_DOUBLING * math.log2(most / least))
        grid = np.concatenate([[0], np.geomspace(least, most, count), [2 * most]])
        # A disturbance only ever adds time, so of two points that disagree the faster is believed.
        rising = np.minimum.accumulate(model.predict(grid)[::-1])[::-1]
        return cls(tuple(grid.tolist()), tuple(rising.tolist()), "objective")

    def __call__(self, amount: float) -> float:
        amounts, seconds = self.amounts, self.seconds
        end = bisect_left(amounts, amount, 1, len(amounts) - 1)
        share = (amount - amounts[end - 1]) / (amounts[end] - amounts[end - 1])
        return seconds[end - 1] + share * (seconds[end] - seconds[end - 1])


@dataclass(frozen=True)
class Hardware:
    """One model of device. It has a curve for every part of `UNIT_OF`, but a host has no link to itself."""

    backend: str
    #: None where nothing is known of the device, and typical rates stand in.
    model: str | None
    curves: Mapping[str, Curve]

    @staticmethod
    @cache
    def typical(backend: str) -> "Hardware":
        rates = _TYPICAL_RATES.get(backend, _TYPICAL_RATES["host"])
        return Hardware(backend, None, {part: Curve.stated(part, rate) for part, rate in rates.items()})

    def compute_s(self, traffic_bytes: float, flops: float = 0.0, *, double: bool = False) -> float:
        """The roofline: work takes as long as the slower of its arithmetic and its memory traffic."""
        memory_s = self.curves["memory"](traffic_bytes)
        return max(memory_s, self.curves["fp64" if double else "fp32"](flops)) if flops else memory_s

    def transfer_s(self, size_bytes: float) -> float:
        """From one worker's device to another's. The network is timed between hosts, so a GPU adds a copy each side."""
        parts = ("device_to_host", "network", "host_to_device")
        return sum(self.curves[part](size_bytes) for part in parts if part in self.curves)


def calibration_extra(
    backend: str,
    model: str,
    part: str,
    *,
    timings: Sequence[tuple[float, float]] = (),
    rate_per_s: float | None = None,
) -> Row:
    """The `extra` of one `calibration` event: pairs of amount and seconds that were measured, or a stated rate."""
    described = {"backend": backend, "model": model, "part": part, "unit": UNIT_OF[part]}
    if rate_per_s is not None:
        return {**described, "method": "stated", "rate_per_s": rate_per_s}
    amounts, seconds = zip(*timings, strict=True)
    return {**described, "method": "measured", "amounts": list(amounts), "seconds": list(seconds)}


def object_in(column: Mapping[str, Any] | str | None) -> Mapping[str, Any]:
    """A JSON column's value, whether or not it has been parsed. Anything but an object is empty."""
    return column if isinstance(column, Mapping) else json_object(column)


class Catalogue:
    """Made from rows of `events`, of any sort. For each model and part, the latest calibration stands."""

    def __init__(self, events: Iterable[Row] = ()) -> None:
        #: By back end and model, the latest last.
        self._curves: dict[tuple[str, str], dict[str, Curve]] = {}
        calibrations = [row for row in events if row.get("event") == "calibration"]
        latest: dict[tuple[str, str, str], Mapping[str, Any]] = {}
        for row in sorted(calibrations, key=lambda row: (row.get("time") is not None, row.get("time") or 0)):
            extra = object_in(row.get("extra"))
            key = (str(extra.get("backend")), str(extra.get("model")), str(extra.get("part")))
            latest.pop(key, None)
            latest[key] = extra
        for (backend, model, part), extra in latest.items():
            if part in UNIT_OF and (curve := _curve_of(part, extra)):
                self._curves[backend, model] = {**self._curves.pop((backend, model), {}), part: curve}

    def devices(self) -> list[Hardware]:
        return [self.hardware(backend, model) for backend, model in self._curves]

    def hardware(self, backend: str, model: str | None = None) -> Hardware:
        """That model, or without one the back end's latest measured. Typical rates stand in for what is unknown."""
        typical = Hardware.typical(backend)
        if model is None:
            measured = [
                name
                for (its_backend, name), curves in self._curves.items()
                if its_backend == backend and any(curve.way == "objective" for curve in curves.values())
            ]
            model = measured[-1] if measured else None
        if model is None or (backend, model) not in self._curves:
            return typical
        return Hardware(backend, model, {**typical.curves, **self._curves[backend, model]})

    def named(self, name: str) -> Hardware:
        """The model that a user means by its name or a unique part of it, in any letter case."""
        wanted = name.casefold()
        exact = [key for key in self._curves if key[1].casefold() == wanted]
        matches = exact[-1:] or [key for key in self._curves if wanted in key[1].casefold()]
        if len(matches) > 1:
            raise InputError(f"{name!r} could be any of {', '.join(model for _, model in matches)}")
        if not matches:
            known = ", ".join(model for _, model in self._curves) or "none"
            raise InputError(f"no device {name!r} is calibrated (the store has {known}); run `gpuflow calibrate`")
        return self.hardware(*matches[0])


def _curve_of(part: str, extra: Mapping[str, Any]) -> Curve | None:
    """None for an event that is damaged, or was written by a later version."""
    with suppress(KeyError, TypeError, ValueError):
        if extra["method"] == "stated":
            return Curve.stated(part, extra["rate_per_s"])
        if extra["method"] == "measured" and min(extra["seconds"]) > 0:
            return Curve.measured(extra["amounts"], extra["seconds"])
    return None
