"""A run as work that takes a small share of its time to simulate, and at most about a second."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gpuflow.analysis.columns import highest, lowest
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.timeline import Timeline
from gpuflow.records import json_object
from gpuflow.simulation.contention import Contention
from gpuflow.simulation.recording import DEFAULT_THREADS, load_recording
from gpuflow.simulation.workload import Machine, Phase, Work, Workload

#: A run may have this many works for each of its seconds, within the bounds. If its attempts are no more, it is
#: replayed task by task. Otherwise they are merged into so many, on a few devices.
_WORKS_PER_S, _LEAST_WORKS, MOST_WORKS = 50, 300, 1500
_MOST_DEVICES = 4
#: What a worker of stock Dask spends on each task, on its one event loop.
_OVERHEAD_S = 0.001
#: Placement looks at waiting tasks many times a second, so a long run is sped up to this length.
_LONGEST_S = 60.0


@dataclass(frozen=True)
class Miniature:
    workload: Workload
    machines: list[Machine]
    #: From the first task being ready to the last one's end, in the run itself.
    measured_s: float
    #: The time that the number of tasks alone takes.
    least_s: float
    #: What the workload leaves out, and any policy pays: Dask's own delays, and the script's pauses after merging.
    pauses_s: float
    caveats: list[str]
    #: The run's seconds in one of the workload's.
    time_scale: float = 1.0


def miniature(run: RecordedRun) -> Miniature | None:
    """None if the run lacks devices or times."""
    first_s, last_s = lowest(run.attempts.ready_at), highest(run.attempts.ended_at)
    if first_s is None or last_s is None or last_s <= first_s:
        return None
    count = min(max(int(_WORKS_PER_S * (last_s - first_s)), _LEAST_WORKS), MOST_WORKS)
    model = _task_by_task(run, last_s - first_s) if len(run.attempts) <= count else _merged(run, first_s, last_s, count)
    return _sped_up(model) if model and model.machines else None


def _sped_up(model: Miniature) -> Miniature:
    scale, workload = max(model.measured_s / _LONGEST_S, 1.0), model.workload
    for work in workload.works:
        work.duration_s /= scale
        work.usage = [(at_s / scale, size_bytes) for at_s, size_bytes in work.usage]
        work.submitted_s /= scale
    phases = [Phase(phase.works, phase.pause_s / scale) for phase in workload.phases]
    workload = dataclasses.replace(workload, phases=phases, trip_s=workload.trip_s / scale)
    return dataclasses.replace(model, workload=workload, time_scale=scale)


def _task_by_task(run: RecordedRun, measured_s: float) -> Miniature | None:
    recording = load_recording(run.store, run.run_id)
    if recording.makespan_s is None:
        return None
    workload = dataclasses.replace(recording.workload, trip_s=_OVERHEAD_S)
    least_s = len(run.attempts) * _OVERHEAD_S / max(len(recording.machines), 1)
    pauses_s = _dasks_own_s(run, Timeline(run))
    return Miniature(workload, recording.machines, measured_s, least_s, pauses_s, recording.contention.caveats)


def _merged(run: RecordedRun, first_s: float, last_s: float, count: int) -> Miniature | None:
    """The task time is cut into equal slices, in order of readiness. The attempt in a slice's middle stands for it."""
    attempts, timeline, contention = run.attempts, Timeline(run), Contention(run)
    devices = [device for device in run.devices.values() if device["capacity_bytes"]]
    if not devices:
        return None
    machines = [
        Machine(
            device["device_id"],
            device["capacity_bytes"],
            _threads_of(run, device["device_id"]),
            soft=bool(json_object(device["extra"]).get("soft")),
        )
        for device in devices[:_MOST_DEVICES]
    ]
    ready_s = timeline.ready_in_running_s()
    order = np.argsort(ready_s, kind="stable")
    summed_s = np.cumsum((contention.alone_s + _OVERHEAD_S)[order] * ~attempts.status.is_in("restarted", "lost")[order])
    middles_s = (np.arange(count) + 0.5) * summed_s[-1] / count
    places, slices = np.unique(np.searchsorted(summed_s, middles_s), return_counts=True)
    slice_s = float(summed_s[-1]) / count * len(machines) / len(devices)
    works = [
        Work(
            str(row),
            attempts.kind.at(row) or "",
            slice_count * slice_s,
            [(0.0, int(np.fmax(attempts.peak_bytes[row], 0)) if attempts.device_id.at(row) else 0)],
            submitted_s=float(ready_s[row]),
        )
        for row, slice_count in zip(order[places].tolist(), slices.tolist(), strict=True)
    ]
    pauses_s = timeline.empty_s(last_s) - timeline.empty_s(first_s) + _dasks_own_s(run, timeline)
    workload = Workload([Phase(works)], contention.slowdown, trip_s=0.0)
    least_s = len(attempts) * _OVERHEAD_S / len(devices)
    return Miniature(workload, machines, last_s - first_s, least_s, pauses_s, contention.caveats)


def _dasks_own_s(run: RecordedRun, timeline: Timeline) -> float:
    """The time in which nothing ran, though gpuflow held nothing back."""
    _, shares_s = timeline.shares_of_waiting()
    is_fetching = run.attempts.fetch_s > 0  # the simulator times transfers itself
    return float(shares_s[run.attempts.wait_reason.is_in(None, "threads", "no_worker") & ~is_fetching].sum())


def _threads_of(run: RecordedRun, device_id: str) -> int:
    """Of its first worker. Those that gpuflow added later are no part of stock Dask."""
    events = run.worker_events.get(device_id)
    return (json_object(events[0]["extra"]).get("threads") if events else None) or DEFAULT_THREADS
