"""The memory model's public face."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from gpuflow.errors import InputError
from gpuflow.models.memory.forecaster import Forecast
from gpuflow.models.memory.history import KindLearner, Observation
from gpuflow.records import Features

#: Bytes are stored in 64 bits.
_LARGEST = 2**62


class MemoryModel:
    """Predicts the memory of a task from the earlier tasks of its kind.

    `risk` is the share of tasks that may exceed their upper bound: an aim, not a guarantee.

    >>> model = MemoryModel()
    >>> for n in (1000, 3000, 2000, 5000):
    ...     model.observe("solve", {"n": n}, peak_bytes=8 * n * n)
    >>> model.upper_bound("solve", {"n": 4000}) >= 8 * 4000 * 4000
    True
    """

    def __init__(self, risk: float = 0.01) -> None:
        if not isinstance(risk, Real) or not 0 < float(risk) <= 0.5:
            raise InputError(f"risk must be a number above 0 and at most 0.5, not {risk!r}")
        self._risk: float = float(risk)
        self._learners: dict[str, KindLearner] = {}

    def observe(
        self,
        kind: str,
        features: Features,
        peak_bytes: int,
        duration_s: float | None = None,
        usage: Iterable[tuple[float, int]] | None = None,
        *,
        version: str | None = None,
        is_lower_bound: bool = False,
    ) -> None:
        """Learn from one attempt.

        `usage` is [(seconds since the start, the most bytes held until the next point), ...]. `version` names the
        code that ran. `is_lower_bound` marks an attempt that was cut short, as by running out of memory.
        """
        _check_task(kind, features, version)
        observation = Observation(
            features,
            math.ceil(_amount(peak_bytes, "peak_bytes")),
            None if duration_s is None else _amount(duration_s, "duration_s"),
            None if usage is None else _points(usage),
            version,
            bool(is_lower_bound),
        )
        if kind not in self._learners:
            self._learners[kind] = KindLearner(self._risk)
        self._learners[kind].learn([observation])

    def upper_bound(self, kind: str, features: Features, *, version: str | None = None) -> int | None:
        """Bytes that the task is unlikely to exceed, or None if nothing is known of its kind."""
        forecast = self._forecast(kind, features, version)
        return forecast.upper_bytes if forecast else None

    def pattern(self, kind: str, features: Features, *, version: str | None = None) -> list[tuple[float, int]] | None:
        """Steps of (from this many seconds, bytes), of which the last holds to the end.

        None where steps would save little over the upper bound, or the run time is too unsure to place them.
        """
        forecast = self._forecast(kind, features, version)
        return list(forecast.pattern) if forecast and forecast.pattern else None

    def _forecast(self, kind: str, features: Features, version: str | None) -> Forecast | None:
        _check_task(kind, features, version)
        forecaster = self._learners[kind].forecaster(version) if kind in self._learners else None
        return forecaster.forecast(features) if forecaster else None


def _check_task(kind: object, features: object, version: object) -> None:
    if not isinstance(kind, str):
        raise InputError(f"kind must be a string, not {kind!r:.60}")
    if not isinstance(features, Mapping):
        raise InputError(f"features must map names to numbers or strings, not {features!r:.60}")
    if not isinstance(version, str | None):
        raise InputError(f"version must be a string or None, not {version!r:.60}")


def _amount(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < _LARGEST:  # type: ignore[operator]
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r:.60}")
    return float(value)


def _points(usage: Any) -> list[tuple[float, int]]:
    try:
        pairs = [(t_s, held) for t_s, held in usage]
    except (TypeError, ValueError):
        raise InputError(f"usage must be a list of (seconds, bytes), not {usage!r:.60}") from None
    return sorted((_amount(t_s, "a time in usage"), math.ceil(_amount(held, "bytes in usage"))) for t_s, held in pairs)
