"""Did gpuflow help? A run's measured time, against the simulated time of its tasks on stock Dask."""

import dataclasses
from dataclasses import dataclass

from gpuflow.analysis.loader import RecordedRun
from gpuflow.errors import GpuflowError
from gpuflow.simulation.miniature import Miniature, miniature
from gpuflow.simulation.predictors import Unmetered
from gpuflow.simulation.simulator import Simulator
from gpuflow.store.layout import StorePath
from gpuflow.units import format_seconds, format_size

#: The estimate is not trusted to tell a smaller difference from none.
_MARGIN = 1.15
#: Nor one of less time: a run's first tasks pay for imports and connections, which are not simulated.
_RESOLUTION_S = 0.75


@dataclass(frozen=True)
class Alternative:
    """The same tasks on stock Dask, simulated."""

    threads_per_device: int
    estimated_s: float
    #: Its time over the run's.
    speed_up: float
    #: The most that tasks and their inputs would have held on one device, and whether any had no room for that.
    peak_bytes: int
    runs_out_of_memory: bool


@dataclass(frozen=True)
class Verdict:
    #: From the first task being ready to the last one's end.
    measured_s: float
    one_per_device: Alternative
    unmanaged: Alternative
    headline: str
    details: list[str]
    caveats: list[str]
    simulated: bool = True

    @property
    def sentences(self) -> list[str]:
        return [self.headline, *self.details, *self.caveats]


def verdict(store: StorePath, run_id: str) -> Verdict | None:
    """None for a run that gpuflow did not place, that is still going, or that was too brief to say anything of."""
    return verdict_on(RecordedRun(store, run_id))


def verdict_on(run: RecordedRun) -> Verdict | None:
    """For a caller that has loaded the run already."""
    if not run.info.was_placed or run.info.state == "running" or not run.attempts.status.is_in("ok").any():
        return None
    try:
        if (model := miniature(run)) is None:
            return None
        alone, unmanaged = _simulate(model, threads=1), _simulate(model, threads=None)
    except GpuflowError:  # stock Dask could not have run these tasks
        return None
    if (headline := _headline(alone, unmanaged, model.measured_s)) is None:
        return None
    details = [
        f"The tasks took {format_seconds(model.measured_s)}. Simulated on stock Dask, they take "
        f"{format_seconds(alone.estimated_s)} with one task per device{_unmanaged_words(unmanaged, model)}."
    ]
    caveats = list(model.caveats)
    if not run.info.is_whole or run.attempts.has_failed.any():
        caveats.append("The estimate covers only the work that was done before the run ended or its tasks failed.")
    return Verdict(model.measured_s, alone, unmanaged, headline, details, caveats)


def _simulate(model: Miniature, threads: int | None) -> Alternative:
    # As hosts, since placement would run each kind's first task alone on a GPU.
    machines = [dataclasses.replace(each, backend="host", threads=threads or each.threads) for each in model.machines]
    result = Simulator(model.workload, machines, Unmetered()).run()
    if result.errors:
        raise GpuflowError(next(iter(result.errors.values())))
    estimated_s = max(result.makespan_s * model.time_scale + model.pauses_s, model.least_s)
    most_threads = max(machine.threads for machine in machines)
    return Alternative(
        most_threads, estimated_s, estimated_s / model.measured_s, result.peak_bytes, result.overflows > 0
    )


def _headline(alone: Alternative, unmanaged: Alternative, measured_s: float) -> str | None:
    claims, has_speed = [], False
    if compared := _compared(alone, measured_s):
        claims, has_speed = [f"{compared} one task per device"], True
        if alone.runs_out_of_memory:
            claims[0] += ", which would have run out of memory"
    elif alone.runs_out_of_memory:
        claims.append("one task per device would have run out of memory")
    if (threads := unmanaged.threads_per_device) > 1 and unmanaged.runs_out_of_memory:
        claims.append(f"stock Dask with {threads} threads would have run out of memory")
    elif threads > 1 and (compared := _compared(unmanaged, measured_s)):
        claims, has_speed = [*claims, f"{compared} stock Dask with {threads} threads"], True
    return f"{'Estimated speed' if has_speed else 'Estimated'}: {'; '.join(claims)}." if claims else None


def _compared(other: Alternative, measured_s: float) -> str | None:
    """None if fixed delays could explain the difference, and the run is so brief that they could also hide a gain."""
    if max(abs(other.estimated_s - measured_s), (_MARGIN - 1) * measured_s) < _RESOLUTION_S:
        return None
    if other.speed_up >= _MARGIN:
        return f"{other.speed_up:.1f} times as fast as"
    return "no gain over" if other.speed_up > 1 / _MARGIN else f"{1 / other.speed_up:.1f} times as slow as"


def _unmanaged_words(unmanaged: Alternative, model: Miniature) -> str:
    if (threads := unmanaged.threads_per_device) == 1:
        return ""
    words = f", and {format_seconds(unmanaged.estimated_s)} with {threads} threads"
    if unmanaged.runs_out_of_memory:
        needed, had = map(format_size, (unmanaged.peak_bytes, min(each.capacity_bytes for each in model.machines)))
        words += f" if the device had {'a little more than' if needed == had else needed + ' instead of'} {had}"
    return words
