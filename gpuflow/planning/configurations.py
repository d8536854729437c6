"""The best configuration of a space from few runs: measure, refit, choose the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Sized
from numbers import Real
from typing import TYPE_CHECKING

from gpuflow.errors import InputError
from gpuflow.planning.front import whole_number

if TYPE_CHECKING:
    from gpuflow.records import Features

#: The whole space is encoded in memory, at some tens of numbers for each row.
MAX_SPACE_ROWS = 1_000_000


class EveryRunFailed(InputError):
    """No configuration that was tried gave a cost."""


def check_size(rows: int) -> None:
    if not rows:
        raise InputError("the space is empty: there is no configuration to try")
    if rows > MAX_SPACE_ROWS:
        raise InputError(f"the space has {rows:,} rows or more, and the limit is {MAX_SPACE_ROWS:,}: thin it out")


def search(
    space: Sequence[Features], measure: Callable[[Features], float | None], *, max_runs: int, seed: int = 0
) -> Features:
    """The row of `space` with the least cost among those measured, in at most `max_runs` calls of `measure`.

    `measure(row)` returns the cost, or None if the run failed. A failure counts as a run, and steers the search away
    from rows like it. An exception ends the search. No row is measured twice, even if the space repeats it.
    """
    # These load NumPy and SciPy, which planning a front does not need.
    from gpuflow.models.features import checked_rows
    from gpuflow.planning.explorer import Explorer

    max_runs, seed = whole_number(max_runs, "max_runs", least=1), whole_number(seed, "seed", least=0)
    if not isinstance(space, Sized):
        raise InputError(f"the space must be a list of rows, not a {type(space).__name__}")
    check_size(len(space))
    distinct: dict[frozenset[tuple[str, float | str]], Features] = {}
    for checked, row in zip(checked_rows(space), space, strict=True):
        distinct.setdefault(frozenset(checked.items()), row)

    rows = list(distinct.values())
    explorer = Explorer([dict(items) for items in distinct], max_runs, seed) if max_runs < len(rows) else None
    costs: dict[int, float] = {}
    for run in range(min(max_runs, len(rows))):
        index = explorer.choose(costs) if explorer else run
        costs[index] = _checked_cost(measure(dict(rows[index])), rows[index])
    best = min(costs, key=costs.__getitem__)
    if costs[best] == math.inf:
        raise EveryRunFailed(f"every run failed: tried {len(costs):,} of the space's {len(rows):,} configurations")
    return rows[best]


def _checked_cost(cost: object, row: Features) -> float:
    """The cost as a float, which is infinite for a failed run."""
    if cost is None:
        return math.inf
    if isinstance(cost, bool) or not isinstance(cost, Real):
        raise InputError(f"measure must return a number, or None if the run failed, but gave {cost!r} for {dict(row)}")
    return float(cost) if math.isfinite(cost) else math.inf
