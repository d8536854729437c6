"""How far a task lies beyond its kind's history, and how its memory and time may grow on the way there."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.analysis.columns import Floats
from gpuflow.analysis.completion import FOLLOWS
from gpuflow.models.memory.novelty import COUNTER_NAME, size_feature
from gpuflow.models.scaling import MEMORY_ERROR, TIME_ERROR, fit_scaling, is_amount, is_data
from gpuflow.records import Features, Row

#: The least by which the power of a fitted curve may be wrong. Times meet caches and neighbours, and peaks do not.
_MEMORY_DOUBT, _TIME_DOUBT = 0.03, 0.2
#: The steepest power that is allowed for where nothing was measured: in an amount of data, and in any other number.
_STEEPEST_IN_AMOUNT, _STEEPEST = 1.5, 2.0
#: Within this factor of the history a fitted curve is seldom far wrong.
_NEAR = 10


class Factors(NamedTuple):
    """Over the figure at the edge of the history."""

    low: float = 1.0
    likely: float = 1.0
    high: float = 1.0

    def times(self, other: "Factors") -> "Factors":
        return Factors(*(min(mine * theirs, 1e30) for mine, theirs in zip(self, other, strict=True)))


class Step(NamedTuple):
    """One number that is larger than it has ever been."""

    name: str
    ratio: float
    has_varied: bool
    memory: Factors
    time: Factors


def steps_beyond(features: Features, assumed: Mapping[str, str], rows: Sequence[Row]) -> list[Step]:
    """Numbers that say the size of the data again, such as an array's shape beside its bytes, make one step."""
    peaks_bytes, output_bytes = (_column(rows, name) for name in ("peak_bytes", "output_bytes"))
    steps: dict[str, Step] = {}
    for name, value in features.items():
        sizes = _column([row["features"] for row in rows], name)
        top = float(np.nan_to_num(sizes).max(initial=0))
        if isinstance(value, str) or not 0 < top < value or COUNTER_NAME.search(name):
            continue
        if name.endswith("bytes") and not is_data(sizes, peaks_bytes) and is_data(np.array([value]), peaks_bytes):
            # What was recorded is a handle, such as a lazy chunk. The data was what the tasks made of it.
            sizes = output_bytes if is_data(output_bytes, peaks_bytes) else peaks_bytes
            top = float(np.nan_to_num(sizes).max(initial=0)) or top
        if value > top:
            steps[name] = _step(name, sizes, top, value / top, rows)
    amounts = [step for name, step in steps.items() if is_amount(name)]
    if not amounts:
        return [step for name, step in steps.items() if name not in assumed]
    chosen = steps.get("input_bytes") or max(amounts, key=lambda step: step.ratio)
    if assumed.get(chosen.name) == FOLLOWS:
        return [chosen]
    return [chosen, *(s for name, s in steps.items() if not (name in assumed or is_amount(name) or ".shape." in name))]


def edge_of(given: Features, rows: Sequence[Row]) -> dict[str, float | str]:
    """With each number held to the largest that was recorded."""
    past = [row["features"] for row in rows]
    tops = {name: float(np.fmax.reduce(_column(past, name))) for name in given}
    return {
        name: value if isinstance(value, str) else float(np.fmin(value, tops[name])) for name, value in given.items()
    }


def trust_in(steps: Sequence[Step], attempts: int) -> str:
    if not steps:
        few = ", but there are few of them" if attempts < 5 else ""
        return f"{'Fair' if few else 'Good'}: this task is no larger than recorded ones{few}."
    step = min(steps, key=lambda step: (step.has_varied, -step.ratio))
    beyond = f"{step.name} is {step.ratio:,.1f} times the largest recorded"
    if not step.has_varied:
        return f"A guess: {beyond}, and has hardly varied, so its effect is assumed. Run one task of another size."
    if math.prod(each.ratio for each in steps) <= _NEAR:
        return f"Fair: {beyond}. The trend of the smaller tasks is continued."
    return f"Low: {beyond}, and a trend seldom holds that far. Plan by the top of the range, or run one nearer in size."


def _step(name: str, sizes: Floats, top: float, ratio: float, rows: Sequence[Row]) -> Step:
    peaks_bytes, steepest = _column(rows, "peak_bytes"), _STEEPEST_IN_AMOUNT if is_amount(name) else _STEEPEST
    # A peak of just 8 * n * n shows the power of n, even if n has had one value.
    plain = size_feature({name: top}, float(np.nan_to_num(peaks_bytes).max()))
    power = plain[2] if plain else 1

    def factors(costs: Floats, most_error: float, doubt: float) -> tuple[Factors, bool]:
        scaling = fit_scaling(sizes, costs, most_error)
        if not scaling.is_measured:
            return Factors(1.0, ratio**power, ratio ** max(steepest, power)), False
        likely = float(scaling.factors(np.array([top]), np.array([ratio]))[0])
        spread = ratio ** min(doubt + scaling.error, 1.0)
        return Factors(max(likely / spread, 1.0), likely, likely * spread), True

    memory, has_peaks = factors(peaks_bytes, MEMORY_ERROR, _MEMORY_DOUBT)
    time, has_times = factors(_column(rows, "duration_s"), TIME_ERROR, _TIME_DOUBT)
    return Step(name, ratio, has_peaks or has_times, memory, time)


def _column(rows: Sequence[Mapping[str, object]], name: str) -> Floats:
    values = (row.get(name) for row in rows)
    return np.array([value if isinstance(value, int | float) else math.nan for value in values], float)
