"""A run by function, by device and by wait reason: what `gpuflow show` prints, and the report builds on."""

from dataclasses import dataclass

import numpy as np

from gpuflow.analysis import vocabulary
from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import Floats, highest, mean, quantiles, ratio, total, whole
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.particulars import Particulars, largest_task
from gpuflow.analysis.runs import RunInfo
from gpuflow.records import Row

#: A cost below this share of the time that it is part of is not worth a reader's attention.
_NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True)
class FunctionSummary:
    """Medians and percentiles are of the attempts that finished. Counts, sums and the highest peak are of all."""

    function: str
    backend: str | None
    attempts: int
    statuses: dict[str, int]
    failed: int
    restarted: int
    total_s: float | None
    median_s: float | None
    median_wait_s: float | None
    mean_concurrency: float | None
    median_peak_bytes: int | None
    p99_peak_bytes: int | None
    max_peak_bytes: int | None
    #: The attempt with the highest peak was stopped, or only sampled, so it may have needed more.
    max_peak_is_lower_bound: bool
    #: Attempts that have both a prediction and a peak.
    predicted: int
    too_low: int
    worst_shortfall_bytes: int | None
    #: What the low ones cost: their stalls, and the work of those that were restarted or ran out of memory.
    low_prediction_cost_s: float
    energy_j: float | None
    #: Attempts by method, with "none" for those that were not measured.
    peak_methods: dict[str, int]
    energy_methods: dict[str, int]

    @property
    def has_costly_predictions(self) -> bool:
        return self.low_prediction_cost_s > _NEGLIGIBLE_SHARE * (self.total_s or 0)


@dataclass(frozen=True)
class DeviceSummary:
    device_id: str
    backend: str | None
    model: str | None
    host: str | None
    capacity_bytes: int | None
    attempts: int
    #: For how long it had a worker, and in how much of that it had no task. From the attempts' own times.
    allocated_s: float | None
    idle_s: float | None
    most_running: int | None
    #: The rest are from samples. `unused_byte_s` is the part of `leased_byte_s` that the tasks did not hold.
    max_used_bytes: int | None
    leased_byte_s: float | None
    unused_byte_s: float | None
    mean_utilisation: float | None
    energy_j: float | None
    idle_energy_j: float | None


@dataclass(frozen=True)
class WaitSummary:
    """The attempts that one thing held back last. Each one's whole wait is counted."""

    reason: str
    attempts: int
    total_s: float | None
    longest_s: float | None


@dataclass(frozen=True)
class RunSummary:
    run: RunInfo
    attempts: int
    failed: int
    restarted: int
    functions: list[FunctionSummary]
    devices: list[DeviceSummary]
    waits: list[WaitSummary]
    #: A sentence for each sort of figure, on how it was measured.
    methods: dict[str, str]
    #: What a reader must know before trusting the figures, and the warnings of the run itself.
    notes: list[str]
    largest_task: Particulars | None

    @property
    def was_short_of_memory(self) -> bool:
        """Otherwise an unused lease kept nothing waiting."""
        waited_s = sum(wait.total_s or 0 for wait in self.waits if wait.reason in vocabulary.MEMORY_WAITS)
        return waited_s > _NEGLIGIBLE_SHARE * (self.run.elapsed_s or 0)


def summarise(run: RecordedRun) -> RunSummary:
    functions = by_function(run.attempts)
    devices = [_device_summary(run, device) for device in run.devices.values()]
    return RunSummary(
        run=run.info,
        attempts=len(run.attempts),
        failed=sum(function.failed for function in functions),
        restarted=sum(function.restarted for function in functions),
        functions=functions,
        devices=devices,
        waits=_waits(run.attempts),
        methods=_methods(run, devices),
        notes=_notes(run),
        largest_task=largest_task(run),
    )


def by_function(attempts: Attempts) -> list[FunctionSummary]:
    """The longest-running first."""
    summaries = [_function_summary(*group) for group in attempts.by_function()]
    return sorted(summaries, key=lambda summary: (-(summary.total_s or 0), -summary.attempts, summary.function))


def _function_summary(function: str, backend: str | None, attempts: Attempts) -> FunctionSummary:
    is_ok = attempts.status.is_in("ok")
    median_peak_bytes, p99_peak_bytes = quantiles(attempts.peak_bytes[is_ok], 0.5, 0.99)
    max_peak_bytes = highest(attempts.peak_bytes)
    shortfall_bytes = attempts.peak_bytes - attempts.predicted_bytes
    lost_s = np.where(attempts.status.is_in("restarted", "oom"), attempts.duration_s, 0)
    return FunctionSummary(
        function=function,
        backend=backend,
        attempts=len(attempts),
        statuses=_by_name(attempts.status.counts()),
        failed=int(attempts.has_failed.sum()),
        restarted=int(attempts.status.is_in("restarted").sum()),
        total_s=total(attempts.duration_s),
        median_s=quantiles(attempts.duration_s[is_ok], 0.5)[0],
        median_wait_s=quantiles(attempts.waited_s[is_ok], 0.5)[0],
        mean_concurrency=mean(attempts.concurrency),
        median_peak_bytes=whole(median_peak_bytes),
        p99_peak_bytes=whole(p99_peak_bytes),
        max_peak_bytes=whole(max_peak_bytes),
        max_peak_is_lower_bound=bool(attempts.peak_is_lower_bound[attempts.peak_bytes == max_peak_bytes].any()),
        predicted=int((~np.isnan(shortfall_bytes)).sum()),
        too_low=int(attempts.is_too_low.sum()),
        worst_shortfall_bytes=whole(highest(shortfall_bytes[attempts.is_too_low])),
        low_prediction_cost_s=float(np.nansum([attempts.stalled_s, lost_s], axis=0)[attempts.is_too_low].sum()),
        energy_j=total(attempts.energy_j),
        peak_methods=_by_name(attempts.peak_method.counts()),
        energy_methods=_by_name(attempts.energy_method.counts()),
    )


def _by_name(counts: dict[str | None, int]) -> dict[str, int]:
    return {name or "none": count for name, count in counts.items()}


def _device_summary(run: RecordedRun, device: Row) -> DeviceSummary:
    rows = run.positions_on(device["device_id"])
    starts_s, ends_s = run.attempts.started_at[rows], run.held_until_s[rows]
    is_timed = ends_s >= starts_s
    busy_s, most_running = _busy(starts_s[is_timed], ends_s[is_timed])
    # An import may hold only some of a device's work, and a live store lacks the attempts that are still running.
    is_complete = not run.info.is_imported and run.info.state != "running"
    allocated_s = None if run.info.is_imported else _allocated_s(run, device["device_id"])

    samples = run.samples_of(device["device_id"])
    # An idle device is sampled only when something changes, so each sample holds until the next.
    spans_s = np.diff(samples["time"], append=samples["time"][-1:])
    leased_bytes = samples["leased_bytes"] if run.info.was_placed else np.full_like(spans_s, np.nan)
    held_bytes = np.maximum(samples["used_bytes"] - np.nan_to_num(samples["resident_bytes"]), 0)
    utilisation = samples["utilisation"]
    return DeviceSummary(
        device_id=device["device_id"],
        backend=device["backend"],
        model=device["model"],
        host=device["host"],
        capacity_bytes=device["capacity_bytes"],
        attempts=len(rows),
        allocated_s=allocated_s,
        idle_s=max(allocated_s - busy_s, 0) if is_complete and allocated_s is not None else None,
        most_running=most_running if is_timed.any() or not len(rows) else None,
        max_used_bytes=whole(highest(samples["used_bytes"])),
        leased_byte_s=total(np.where(np.isnan(held_bytes), np.nan, leased_bytes) * spans_s),
        unused_byte_s=total(np.maximum(leased_bytes - held_bytes, 0) * spans_s),
        mean_utilisation=ratio(total(utilisation * spans_s), total(spans_s[~np.isnan(utilisation)])),
        energy_j=total(samples["energy_j"]),
        idle_energy_j=total(samples["idle_energy_j"]),
    )


def _busy(starts_s: Floats, ends_s: Floats) -> tuple[float, int]:
    """The time in which any of the spans ran, and the most that ran at once."""
    starts_s, ends_s = np.sort(starts_s), np.sort(ends_s)
    if not len(starts_s):
        return 0.0, 0
    gaps_s = np.maximum(starts_s[1:] - ends_s[:-1], 0).sum()
    running = np.arange(1, len(starts_s) + 1) - np.searchsorted(ends_s, starts_s, side="right")
    return float(ends_s[-1] - starts_s[0] - gaps_s), max(int(running.max()), 1)


def _allocated_s(run: RecordedRun, device_id: str) -> float | None:
    events = run.worker_events.get(device_id)
    if run.info.elapsed_s is None or not events:
        return run.info.elapsed_s
    workers: set[str] = set()
    allocated_s, since_s = 0.0, run.start_s
    for event in events:
        at_s = min(max(event["time"].timestamp(), run.start_s), run.end_s)
        if workers:
            allocated_s += at_s - since_s
        since_s = at_s
        if event["event"] == "worker_joined":
            workers.add(event["worker"])
        else:
            workers.discard(event["worker"])
    return allocated_s + (run.end_s - since_s if workers else 0)


def _waits(attempts: Attempts) -> list[WaitSummary]:
    waited_s = attempts.waited_s
    waits = [
        WaitSummary(reason, len(rows), total(waited_s[rows]), highest(waited_s[rows]))
        for reason, rows in attempts.wait_reason.groups()
        if reason
    ]
    return sorted(waits, key=lambda wait: -(wait.total_s or 0))


def _methods(run: RecordedRun, devices: list[DeviceSummary]) -> dict[str, str]:
    attempts, methods = run.attempts, {}
    if len(attempts):
        whose = vocabulary.memory_words(attempts.backend.counts())
        peaks = vocabulary.method_counts(attempts.peak_method.counts(), vocabulary.peak_method_words)
        if run.info.is_imported:
            methods["Peaks"] = f"{vocabulary.capitalised(whose)}: {peaks}."
            methods["Times"] = "As another tool reported them."
        else:
            methods["Peaks"] = f"The most {whose} that a task held, with its result but not its inputs: {peaks}."
            methods["Times"] = "By the worker's clock, less the time that a running task waited for more memory."
    if any(device.idle_s is not None for device in devices):
        methods["Idle time"] = "Time in which a device had a worker but ran no task, by the attempts' starts and ends."
    if any(device.max_used_bytes is not None for device in devices):
        methods["Use of devices"] = "Sampled, so a brief peak may fall between two samples."
    if any(attempts.energy_method.counts()) or total(attempts.energy_j) is not None:
        energies = vocabulary.method_counts(attempts.energy_method.counts(), vocabulary.energy_method_words)
        methods["Energy"] = f"{vocabulary.capitalised(energies)}."
    return methods


def _notes(run: RecordedRun) -> list[str]:
    info, notes = run.info, []
    if info.state == "running":
        notes.append("The run is still going. Attempts that have not ended are left out.")
    elif info.state == "cut_short":
        notes.append(
            "The run has no recorded end, as when it is killed or hits a time limit. Its last second may be missing."
        )
    if info.is_imported:
        notes.append(f"Imported from {info.source}: gpuflow did not measure or schedule this run.")
    elif not info.was_placed:
        notes.append("Only measured: Dask scheduled the tasks, so there are no leases or predictions.")
    warnings = dict.fromkeys(event["message"] for event in run.events_named("warning", "stall") if event["message"])
    return notes + [f"During the run: {message}" for message in warnings]
