"""`gpuflow.sweep`: `planning.search`, with each configuration run alone on one device of a cluster."""

import concurrent.futures
import inspect
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from distributed import Client

from gpuflow.errors import ClusterError, InputError
from gpuflow.planning.configurations import MAX_SPACE_ROWS, EveryRunFailed, check_size, search
from gpuflow.planning.front import time_weight, whole_number
from gpuflow.planning.watts import Nameplate
from gpuflow.records import Features
from gpuflow.tasks import task
from gpuflow.tuning.runner import POLL_INTERVAL_S, Runner, run_experiment
from gpuflow.tuning.timing import Timed, TrialCall

Configuration = Mapping[str, Any]

#: A worker may die of something else, so a configuration has failed only once it has lost this many.
_MOST_LOSSES = 2


def sweep(
    fn: Callable[..., Any],
    space: Iterable[Configuration] | Mapping[str, Iterable[Any]],
    *,
    max_runs: int,
    objective: str | float = "time",
    work: Callable[[Configuration], float] | None = None,
    repeats: int = 1,
    seed: int = 0,
    watts: Mapping[Any, Any] | None = None,
    workers: Iterable[object] | None = None,
    client: Client | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Any:
    """Find the best parameters for `fn` in at most `max_runs` runs. Each runs alone on the device, and is recorded.

    >>> def total(block):
    ...     return sum(sum(range(start, start + block)) for start in range(0, 2**16, block))
    >>> best = gpuflow.sweep(total, {"block": [4, 16, 64, 256, 1024]}, max_runs=3)

    Parameters
    ----------
    fn
        Takes a configuration's entries by name, or else the whole as one dict. A run that raises has failed.
    space
        A list of configurations, or a mapping from each name to its values, for every combination.
    objective
        "time", "energy", "balanced" (least time x energy), or the weight of time, from 0 (energy) to 1 (time).
    work
        The amount of work in a configuration. Costs are divided by it, so that problem sizes can be compared.
    repeats
        Calls in each run, of which the quickest counts. Use 2 or more if a first call compiles something. To read an
        energy counter, calls go on for at least a second.
    watts
        For a device without an energy counter, as in the setting `gpuflow.watts`.
    workers
        The names, addresses or device ids of the workers to choose from. One device runs all; by default a GPU.
    client, store
        By default the current client. Unless gpuflow is attached, it attaches for this call and records in `store`.
    """
    weight, repeats = time_weight(objective), whole_number(repeats, "repeats", least=1)
    whole_number(max_runs, "max_runs", least=1)
    by_features = {frozenset(_features_of(row).items()): row for row in _configurations(space)}
    if work is not None and not callable(work):
        raise InputError(f"work must be a function of a configuration, not {work!r:.60}")

    def experiment(runner: Runner) -> Configuration:
        trials = _Trials(runner, fn, weight, repeats)

        def measure(features: Features) -> float | None:
            row = by_features[frozenset(features.items())]
            amount = _checked_work(work(row), row) if work else 1.0
            cost = trials.cost_of(row)
            return None if cost is None else cost / amount

        try:
            best = search([dict(items) for items in by_features], measure, max_runs=max_runs, seed=seed)
        except EveryRunFailed as error:
            raise InputError(f"{error}; the last with {trials.last_error!r:.300}") from trials.last_error
        return dict(by_features[frozenset(best.items())])

    return run_experiment(experiment, fn, client=client, store=store, watts=watts, workers=workers)


class _Trials:
    def __init__(self, runner: Runner, fn: Callable[..., Any], weight: float, repeats: int) -> None:
        self._runner, self._fn, self._weight, self._repeats = runner, fn, weight, repeats
        self._device_id: str | None = None
        self.last_error: BaseException | None = None

    def cost_of(self, row: Configuration) -> float | None:
        for _ in range(_MOST_LOSSES):
            worker = self._worker()
            if self._weight < 1 and (error := worker.lack_of_watts(self._runner.watts)):
                raise error
            call = self._runner.start(worker, self._call_for(row, worker))
            while not concurrent.futures.wait([call], POLL_INTERVAL_S).done and worker in self._runner.workers():
                pass
            if call.cancel() or call.cancelled():
                self.last_error = ClusterError(f"worker {worker.worker_name} died")
            elif (failure := call.exception()) is None:
                return self._cost(call.result()[1], worker)
            else:
                self.last_error = failure
                self._runner.workers(fresh=True)  # an illegal memory access takes the worker with it
                break
        return None

    def _worker(self) -> Nameplate:
        """The same device throughout. If it is lost, another of its model, or itself once it is back."""
        while not (present := self._runner.workers()):
            time.sleep(POLL_INTERVAL_S)
        if self._device_id is None:
            chosen = min(present, key=lambda each: (each.backend != "cuda", each.worker_name))
            self._device_id = chosen.device_id
            self._runner.keep_to_model_of(chosen)
        return min(present, key=lambda each: (each.device_id != self._device_id, each.worker_name))

    def _call_for(self, row: Configuration, worker: Nameplate) -> Callable[[], Any]:
        call = TrialCall(self._fn, self._repeats, self._weight < 1 and worker.has_energy_counter)
        alone = task(exclusive=True)(call)
        return partial(alone, **row) if _takes_by_name(self._fn, row) else partial(alone, dict(row))

    def _cost(self, timed: Timed, worker: Nameplate) -> float | None:
        if self._weight == 1:
            return timed.seconds
        stated = worker.stated_watts(self._runner.watts)
        busy_w = timed.watts or (stated[0] if stated else None)
        if busy_w is None:
            self.last_error = ClusterError(f"the energy counter of device {worker.device_id} did not move")
            return None
        return float(timed.seconds * busy_w ** (1 - self._weight))


def _configurations(space: object) -> list[Configuration]:
    if isinstance(space, Mapping):
        axes = [_bounded(v) if isinstance(v, Iterable) and not isinstance(v, str) else [v] for v in space.values()]
        check_size(math.prod(map(len, axes)) if axes else 0)
        return [dict(zip(space, values, strict=True)) for values in itertools.product(*axes)]
    if not isinstance(space, Iterable) or isinstance(space, str):
        raise InputError(f"the space must be a list of configurations or a mapping of values, not {space!r:.60}")
    rows = _bounded(space)
    check_size(len(rows))
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"configuration {index} must map names to values, but it is a {type(row).__name__}")
    return rows


def _bounded(values: Iterable[Any]) -> list[Any]:
    return list(itertools.islice(values, MAX_SPACE_ROWS + 1))


def _features_of(row: Configuration) -> Features:
    """A shape such as (16, 8) is a number for each axis. Whatever else is not a number is a label."""
    features: dict[str, float | str] = {}
    for name, value in row.items():
        is_shape = isinstance(value, tuple | list) and value and all(isinstance(part, Real) for part in value)
        for part_name, part in ((f"{name}.{i}", v) for i, v in enumerate(value)) if is_shape else [(str(name), value)]:
            features[part_name] = float(part) if isinstance(part, Real) and math.isfinite(part) else repr(part)
    return features


def _takes_by_name(fn: Callable[..., Any], row: Configuration) -> bool:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return True
    try:
        signature.bind(**row)
    except TypeError as by_name:
        try:
            signature.bind(row)
        except TypeError:
            raise InputError(f"fn{signature} cannot take the configuration {dict(row)}: {by_name}") from None
        return False
    return True


def _checked_work(amount: object, row: Configuration) -> float:
    if not isinstance(amount, Real) or not 0 < float(amount) < math.inf:
        raise InputError(f"work must give a number above 0, but gave {amount!r:.60} for {dict(row)}")
    return float(amount)
