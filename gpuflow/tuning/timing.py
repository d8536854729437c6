"""On a worker: a call's seconds and its device's watts."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dask.utils import funcname

from gpuflow.cluster.attempt import array_module, current_attempt
from gpuflow.devices.discovery import sensors_of

#: NVML's counter moves every 20 to 100 ms, so watts are read over at least this long.
METERING_S = 1.0


@dataclass(frozen=True)
class Timed:
    seconds: float
    #: The mean by the device's energy counter; None without one.
    watts: float | None


class TimedCall:
    """Returns the function's value and a `Timed`. Through `__wrapped__` it is recorded as the function itself."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = function, funcname(function)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Timed]:
        meter = _Wattmeter()
        value, seconds = _time(self.__wrapped__, args, kwargs)
        return value, Timed(seconds, meter.watts())


class TrialCall(TimedCall):
    """One run of a sweep: the quickest of several calls. Their values are dropped on the worker."""

    def __init__(self, function: Callable[..., Any], repeats: int, meters_energy: bool) -> None:
        super().__init__(function)
        self._repeats, self._meters_energy = repeats, meters_energy

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[None, Timed]:
        calls, least_s, meter = 0, math.inf, _Wattmeter()
        while calls < self._repeats or (self._meters_energy and meter.elapsed_s < METERING_S):
            least_s = min(least_s, _time(self.__wrapped__, args, kwargs)[1])
            calls += 1
            if calls == 1 < self._repeats:
                meter = _Wattmeter()  # the first call may have compiled, with the device idle
        timed = Timed(least_s, meter.watts() if meter.elapsed_s >= METERING_S else None)
        if attempt := current_attempt():
            attempt.extra["sweep"] = {"calls": calls, "call_s": timed.seconds, "watts": timed.watts}
        return None, timed


def _time(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, float]:
    arrays = array_module()
    started_s = time.perf_counter()
    value = function(*args, **kwargs)
    if arrays.__name__ == "cupy":
        # Launching a kernel does not wait for it, and PyTorch, Numba and JAX launch on other streams than the task's.
        arrays.cuda.runtime.deviceSynchronize()
    return value, time.perf_counter() - started_s


class _Wattmeter:
    def __init__(self) -> None:
        attempt = current_attempt()
        on_gpu = attempt is not None and attempt.backend == "cuda" and attempt.device_ids
        self._sensors = sensors_of(attempt.device_ids[0]) if attempt and on_gpu else None
        self._first_j, self._started_s = self._counter_j(), time.perf_counter()

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._started_s

    def watts(self) -> float | None:
        first_j, last_j = self._first_j, self._counter_j()
        return None if first_j is None or last_j is None or last_j < first_j else (last_j - first_j) / self.elapsed_s

    def _counter_j(self) -> float | None:
        return self._sensors.energy_j() if self._sensors else None
